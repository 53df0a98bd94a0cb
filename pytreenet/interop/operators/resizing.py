"""Resizing images, and sampling them on a grid."""

from typing import Any

from pytreenet.interop.operators.convolutions import Sizes
from pytreenet.interop.operators.operands import Tensor, is_exact
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


def _resize(name: str, mode: str, antialias: bool = False) -> None:
    """Enter the overload that takes either sizes or factors, and the one that takes both."""

    def interpolate(x: Tensor, size: Sizes | None, align_corners: Any, factors: Any) -> Tensor:
        if is_exact(x.dtype) and not mode.startswith("nearest"):
            raise NotImplementedError("PyTorch blends integers in fixed point. Use x.float()")
        return F.interpolate(x, size, factors, mode, align_corners, antialias=antialias)

    def copy_nearest(x: Tensor, size: Sizes | None, factors: Any) -> Tensor:
        return interpolate(x, size, None, factors)

    def interpolate_to_size(x: Tensor, size: Sizes, align_corners: Any, *factors: Any) -> Tensor:
        if all(factor is None for factor in factors):
            return interpolate(x, size, align_corners, None)
        if None not in factors:
            y = interpolate(x, None, align_corners, factors)
            if y.shape[2:] == tuple(size):
                return y
        raise NotImplementedError("the scale factors do not lead to the output size")

    def copy_nearest_to_size(x: Tensor, size: Sizes, *factors: Any) -> Tensor:
        return interpolate_to_size(x, size, None, *factors)

    is_nearest = mode.startswith("nearest")
    implements(f"{name}.vec")(copy_nearest if is_nearest else interpolate)
    implements(f"{name}.default")(copy_nearest_to_size if is_nearest else interpolate_to_size)


for _rank in (1, 2, 3):
    _resize(f"upsample_nearest{_rank}d", "nearest")
    _resize(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
_resize("upsample_linear1d", "linear")
_resize("upsample_bilinear2d", "bilinear")
_resize("upsample_bicubic2d", "bicubic")
_resize("upsample_trilinear3d", "trilinear")
_resize("_upsample_bilinear2d_aa", "bilinear", antialias=True)
_resize("_upsample_bicubic2d_aa", "bicubic", antialias=True)
_resize("_upsample_lanczos2d_aa", "lanczos", antialias=True)


@implements("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@implements("affine_grid_generator")
def affine_grid(theta: Tensor, size: Sizes, align_corners: bool) -> Tensor:
    return F.affine_grid(theta, size, align_corners)
