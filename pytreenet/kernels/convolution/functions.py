"""Convolution and its transpose, in PyTorch's layouts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pytreenet.kernels import portable
from pytreenet.kernels.backends import is_portable
from pytreenet.kernels.convolution.causality import time_axes
from pytreenet.kernels.convolution.primitives import bind
from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.convolution.registry import Name, choose
from pytreenet.kernels.convolution.settings import Settings
from pytreenet.kernels.geometry import (
    Geometry,
    Ints,
    Pairs,
    channels_first,
    channels_last,
    taps_first,
)
from pytreenet.kernels.nans import checkable
from pytreenet.kernels.origins import note_convolved, noted_padding
from pytreenet.kernels.sharding import batch_parallel


class ConvAlgorithms(NamedTuple):
    """The algorithm for each of a convolution's three maps."""

    forward: Name
    input_grad: Name
    weight_grad: Name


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
    """Cross-correlate x `(N, in, *size)` with weight `(out, in/groups, *kernel)`.

    `y[n, o, p] = bias[o] + sum(x[n, i, stride * p + dilation * t - low] * weight[o, i, t])`, over
    the taps t and the inputs i of o's group. `conv_algorithms` tells how it will be computed. The
    result is within 1e-4 of its largest value in float32; narrower types accumulate in float32.
    """
    g = Geometry(x.shape[2:], weight.shape[2:], stride, padding, dilation, groups)
    if x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise ValueError(_shape_error(x, weight, g))
    y: Array = _forward(_with_time_axes(g, noted_padding(x)), x, weight, bias)
    return note_convolved(y, x, g)


@partial(jax.jit, static_argnums=0)
def _forward(g: Geometry, x: Array, weight: Array, bias: Array | None) -> Array:
    return _apply("forward", g, x, weight, bias)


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
    """The input gradient of `conv`, for x `(N, in, *size)` and weight `(in, out/groups, *kernel)`.

    Each axis grows to `(size - 1) * stride + dilation * (kernel - 1) + 1 - low - high +
    output_padding`. Its algorithms and error are those of that `conv`.
    """
    # Output padding is less cropping at the high edge, which leaves exactly `size` windows.
    edges = tuple(
        (low, high - extra) for (low, high), extra in zip(padding, output_padding, strict=True)
    )
    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, edges, strict=True)
    size = tuple((n - 1) * s + d * (k - 1) + 1 - low - high for n, k, s, d, (low, high) in axes)
    g = Geometry(size, weight.shape[2:], stride, edges, dilation, groups)
    if x.shape[1] != weight.shape[0] or weight.shape[0] % groups:
        raise ValueError(_shape_error(x, weight, g))
    return _apply("input_grad", _with_time_axes(g), x, weight, bias)


def conv_algorithms(
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    *,
    stride: Ints,
    padding: Pairs,
    dilation: Ints,
    groups: int,
    dtype: DTypeLike = "float32",
    platform: str | None = None,
) -> ConvAlgorithms:
    """The algorithms that `conv` and its gradients use here for these shapes and arguments.

    It heeds `use_backend`, `use_conv_algorithm` and `jax.default_matmul_precision`. The platform
    is `"cpu"`, `"gpu"` or `"tpu"`; by default JAX's own. The answer is for an input of unknown
    origin, which the caller may have padded.
    """
    outputs, inputs, *kernel = weight_shape
    g = Geometry(tuple(x_shape[2:]), tuple(kernel), stride, padding, dilation, groups)
    g = _with_time_axes(g)
    platform = platform or jax.default_backend()
    settings, sizes = Settings.current(), (x_shape[0], inputs, outputs // groups)
    target = settings.target if platform == "cpu" else None
    problem = Problem(g, *sizes, jnp.dtype(dtype), platform, target, settings.precision)
    roles = ConvAlgorithms._fields
    return ConvAlgorithms(*(choose(role, problem, settings.override).name for role in roles))


def _with_time_axes(g: Geometry, earlier: Pairs | None = None) -> Geometry:
    """g with the axes that may be time. A user who asks for Winograd gets its fastest tiles."""
    if Settings.current().override == "winograd":
        return g
    return replace(g, time_axes=time_axes(g, earlier))


def _shape_error(x: Array, weight: Array, g: Geometry) -> str:
    return (
        f"A weight of shape {weight.shape} with groups={g.groups} and dilation {g.dilation} does "
        f"not fit an input of shape {x.shape}."
    )


def _apply(role: str, g: Geometry, x: Array, weight: Array, bias: Array | None) -> Array:
    if x.dtype != weight.dtype:
        raise TypeError(f"Expected x and weight of one dtype, got {x.dtype} and {weight.dtype}.")
    if is_portable():
        plain = portable.conv if role == "forward" else portable.conv_transpose
        return plain(x, weight, bias, g)

    def run(x: Array, weight: Array, bias: Array | None) -> Array:
        w = taps_first(weight)
        y = checkable(bind(role, channels_last(x), w, geometry=g, settings=Settings.current()))
        return channels_first(y if bias is None else _add_bias(y, bias))

    return batch_parallel(run, x, weight, bias)


def _add_bias(y: Array, bias: Array) -> Array:
    # The bias is added to whole rows of the image. The gradient of a plain broadcast is a sum that
    # XLA moves in front of the transpose to channels last, where the sum costs a transposed copy.
    rows = y.reshape(y.shape[0] * math.prod(y.shape[1:-2]), y.shape[-2] * y.shape[-1])
    return (rows + jnp.tile(bias, y.shape[-2])[None]).reshape(y.shape)
