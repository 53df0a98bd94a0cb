"""Convolutions, and cutting an image into their windows."""

from collections.abc import Sequence
from typing import Any

import jax

from pytreenet.interop.operators.operands import Size, Tensor
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F

Sizes = Sequence[Size]


def per_axis(sizes: Any, rank: int) -> Any:
    """ATen lets one size stand for all axes."""
    if isinstance(sizes, str):
        return sizes
    sizes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return sizes * rank if len(sizes) == 1 else sizes


@implements("conv1d", "conv2d", "conv3d")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    sizes = [per_axis(each, rank) for each in (stride, padding, dilation)]
    return getattr(F, f"conv{rank}d")(x, weight, bias, *sizes, groups)


@implements("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    rank = weight.ndim - 2
    sizes = [per_axis(each, rank) for each in (stride, padding, output_padding)]
    function = getattr(F, f"conv_transpose{rank}d")
    return function(x, weight, bias, *sizes, groups, per_axis(dilation, rank))


@implements("convolution", "_convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *cudnn_flags: bool,
) -> Tensor:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@implements("convolution_backward")
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_size: Sizes | None, *options: Any
) -> tuple[Tensor, ...]:
    """The gradients of the input, the weight and the bias. Those that are not wanted are None."""
    *geometry, wanted = options
    _, pull_back = jax.vjp(lambda x, weight: convolution(x, weight, None, *geometry), x, weight)
    gradients = *pull_back(gradient), gradient.sum((0, *range(2, gradient.ndim)))
    return tuple(each if keep else None for each, keep in zip(gradients, wanted, strict=True))


@implements("im2col")
def unfold(x: Tensor, window: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    return F.unfold(x, *(per_axis(each, 2) for each in (window, dilation, padding, stride)))


@implements("col2im")
def fold(
    x: Tensor, size: Sizes, window: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    return F.fold(x, *(per_axis(each, 2) for each in (size, window, dilation, padding, stride)))
