"""Convolutions, pools and batch norms as an exported file holds them: in PyTorch's layout, and each
as the one operation of `lax` that other runtimes know. `backends.use_portable` turns these on.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.pool_slices import lowest


def conv(x: Array, weight: Array, bias: Array | None, g: Geometry) -> Array:
    y = lax.conv_general_dilated(x, weight, g.stride, g.padding, None, g.dilation, None, g.groups)
    return y if bias is None else y + _per_channel(bias, y)


def conv_transpose(x: Array, weight: Array, bias: Array | None, g: Geometry) -> Array:
    """Spread x out by the stride, and convolve it with the mirrored weight.

    `g` belongs to the convolution that this one is the transpose of.
    """
    inputs, outputs, *kernel = weight.shape
    weight = weight.reshape(g.groups, inputs // g.groups, outputs, *kernel).swapaxes(1, 2)
    weight = weight.reshape(g.groups * outputs, inputs // g.groups, *kernel)
    weight = lax.rev(weight, range(2, weight.ndim))
    ones, edges = (1,) * g.rank, g.mirrored().padding
    y = lax.conv_general_dilated(x, weight, ones, edges, g.stride, g.dilation, None, g.groups)
    return y if bias is None else y + _per_channel(bias, y)


def max_pool(x: Array, g: Geometry) -> Array:
    y: Array = lax.reduce_window(x, np.array(lowest(x), x.dtype), lax.max, *_windows(g))
    return y


def sum_pool(x: Array, g: Geometry) -> Array:
    y: Array = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *_windows(g))
    return y


def batch_norm(
    x: Array, mean: Array, var: Array, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    """Written in sums and products, which a runtime merges into the convolution before them."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    scale = lax.rsqrt(var.astype(wide) + eps)
    if weight is not None:
        scale *= weight.astype(wide)
    y = (x.astype(wide) + _per_channel(-mean.astype(wide), x)) * _per_channel(scale, x)
    if bias is not None:
        y += _per_channel(bias.astype(wide), x)
    return y.astype(x.dtype)


def _windows(g: Geometry) -> tuple[Any, ...]:
    """The arguments of `reduce_window` that follow its function."""
    edges = ((0, 0), (0, 0), *g.padding)
    return (1, 1, *g.kernel), (1, 1, *g.stride), edges, None, (1, 1, *g.dilation)


def _per_channel(v: Array, x: Array) -> Array:
    return lax.expand_dims(v, (0, *range(2, x.ndim)))
