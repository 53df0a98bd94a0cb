"""Convolution and its transpose."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

Ints = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


def _add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(1, -1, *[1] * (y.ndim - 2))


@partial(jax.jit, static_argnames=("stride", "padding", "dilation", "groups"))
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints,
    padding: Pairs,
    dilation: Ints,
    groups: int,
) -> Array:
    """Cross-correlate x `(N, in, *size)` with weight `(out, in/groups, *kernel)`."""
    y = lax.conv_general_dilated(x, weight, stride, padding, None, dilation, None, groups)
    return _add_bias(y, bias)


@partial(jax.jit, static_argnames=("stride", "padding", "output_padding", "dilation", "groups"))
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints,
    padding: Pairs,
    output_padding: Ints,
    dilation: Ints,
    groups: int,
) -> Array:
    """The transpose of `conv` in x, for weight `(in, out/groups, *kernel)`."""
    inputs, per_group, *kernel = weight.shape
    weight = weight.reshape(groups, inputs // groups, per_group, *kernel).swapaxes(1, 2)
    weight = jnp.flip(weight.reshape(groups * per_group, -1, *kernel), range(2, x.ndim))
    edges = [
        (d * (k - 1) - low, d * (k - 1) - high + extra)
        for k, d, (low, high), extra in zip(kernel, dilation, padding, output_padding, strict=True)
    ]
    y = lax.conv_general_dilated(
        x, weight, [1] * len(kernel), edges, stride, dilation, None, groups
    )
    return _add_bias(y, bias)
