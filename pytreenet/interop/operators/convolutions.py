"""Convolutions, pools and resizing."""

from collections.abc import Sequence
from typing import Any

from pytreenet.interop.operators.operands import Size, Tensor, cast, is_exact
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


def _pools(rank: int) -> None:
    """Enter the pools over this many axes. An empty stride means the size of the window."""

    @implements(f"max_pool{rank}d")
    def max_pool(
        x: Tensor, window: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> Tensor:
        sizes = [per_axis(each, rank) for each in (window, stride or window, padding, dilation)]
        return getattr(F, f"max_pool{rank}d")(x, *sizes, ceil_mode=ceil_mode)

    @implements(f"avg_pool{rank}d")
    def avg_pool(
        x: Tensor,
        window: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None = None,
    ) -> Tensor:
        sizes = [per_axis(each, rank) for each in (window, stride or window, padding)]
        pool = getattr(F, f"avg_pool{rank}d")
        y = pool(x, *sizes, ceil_mode, count_include_pad, divisor and abs(divisor))
        return cast(-y if divisor and divisor < 0 else y, x.dtype)

    @implements(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Tensor, size: Sizes) -> Tensor:
        return getattr(F, f"adaptive_avg_pool{rank}d")(x, per_axis(size, rank))


for _rank in (1, 2, 3):
    _pools(_rank)


def _resize(name: str, mode: str, antialias: bool = False) -> None:
    """Enter the overload that `F.interpolate` calls, which has either sizes or factors."""

    def interpolate(x: Tensor, size: Sizes | None, align_corners: Any, factors: Any) -> Tensor:
        if is_exact(x.dtype) and not mode.startswith("nearest"):
            raise NotImplementedError("PyTorch blends integers in fixed point. Use x.float()")
        return F.interpolate(x, size, factors, mode, align_corners, antialias=antialias)

    def copy_nearest(x: Tensor, size: Sizes | None, factors: Any) -> Tensor:
        return interpolate(x, size, None, factors)

    implements(f"{name}.vec")(copy_nearest if mode.startswith("nearest") else interpolate)


for _rank in (1, 2, 3):
    _resize(f"upsample_nearest{_rank}d", "nearest")
    _resize(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
_resize("upsample_linear1d", "linear")
_resize("upsample_bilinear2d", "bilinear")
_resize("upsample_bicubic2d", "bicubic")
_resize("upsample_trilinear3d", "trilinear")
_resize("_upsample_bilinear2d_aa", "bilinear", antialias=True)
_resize("_upsample_bicubic2d_aa", "bicubic", antialias=True)
