"""XLA's own convolution, for any shape, dtype and platform. Its error is that of direct arithmetic.

All three maps are issued as plain NHWC by HWIO convolutions of explicitly transposed operands.
XLA's CPU backend brings other layouts to that form only outside loops: inside `lax.scan` the
weight gradient that autodiff emits falls to a scalar loop, 10 to 80 times slower.
"""

import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels.geometry import Geometry, flipped


def _layout(rank: int) -> lax.ConvDimensionNumbers:
    data = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)


def forward(x: Array, w: Array, g: Geometry) -> Array:
    return lax.conv_general_dilated(
        x, w, g.stride, g.padding, None, g.dilation, _layout(g.rank), g.groups
    )


def input_grad(y: Array, w: Array, g: Geometry) -> Array:
    """Spread y out by the stride, with zeros between, and convolve it with the flipped weight."""
    axes = zip(g.size, g.out, g.span, g.stride, g.padding, strict=True)
    edges = [(span - 1 - low, n + low - (out - 1) * s - 1) for n, out, span, s, (low, _) in axes]
    return lax.conv_general_dilated(
        y,
        flipped(w, g.groups),
        window_strides=(1,) * g.rank,
        padding=edges,
        lhs_dilation=g.stride,
        rhs_dilation=g.dilation,
        dimension_numbers=_layout(g.rank),
        feature_group_count=g.groups,
    )


def weight_grad(x: Array, y: Array, g: Geometry) -> Array:
    """Convolve x with y as the kernel. Batch and channels swap, and so do stride and dilation."""
    axes = zip(g.size, g.out, g.span, g.stride, g.padding, strict=True)
    edges = [(low, (out - 1) * s + span - n - low) for n, out, span, s, (low, _) in axes]
    x, y = jnp.swapaxes(x, 0, -1), jnp.moveaxis(y, 0, -2)
    w = lax.conv_general_dilated(
        x, y, g.dilation, edges, None, g.stride, _layout(g.rank), batch_group_count=g.groups
    )
    return jnp.moveaxis(w, 0, -2)
