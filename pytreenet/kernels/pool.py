"""Maxima and sums over sliding windows."""

from functools import partial

import jax
import numpy as np
from jax import Array, lax

Ints = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


@partial(jax.jit, static_argnames=("window", "stride", "padding", "dilation"))
def max_pool(x: Array, *, window: Ints, stride: Ints, padding: Pairs, dilation: Ints) -> Array:
    """The largest value of each window of x `(N, C, *size)`."""
    y: Array = lax.reduce_window(
        x,
        np.array(-np.inf, x.dtype),
        lax.max,
        (1, 1, *window),
        (1, 1, *stride),
        ((0, 0), (0, 0), *padding),
        None,
        (1, 1, *dilation),
    )
    return y


@partial(jax.jit, static_argnames=("window", "stride", "padding"))
def sum_pool(x: Array, *, window: Ints, stride: Ints, padding: Pairs) -> Array:
    """The sum of each window of x `(N, C, *size)`, padded with zeros."""
    y: Array = lax.reduce_window(
        x,
        np.array(0, x.dtype),
        lax.add,
        (1, 1, *window),
        (1, 1, *stride),
        ((0, 0), (0, 0), *padding),
    )
    return y
