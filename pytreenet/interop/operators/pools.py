"""Pools, and undoing a max pool."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.interop.operators.convolutions import Sizes, per_axis
from pytreenet.interop.operators.operands import Tensor, cast
from pytreenet.interop.operators.scattering import scatter, scatter_add
from pytreenet.interop.operators.shapes import flatten
from pytreenet.interop.operators.table import find_operator, implements
from pytreenet.nn import functional as F


def _pools(rank: int) -> None:
    """Enter the pools over this many axes. An empty stride means the size of the window."""

    @implements(f"max_pool{rank}d")
    def max_pool(
        x: Tensor,
        window: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
        return_indices: bool = False,
    ) -> Any:
        sizes = [per_axis(each, rank) for each in (window, stride or window, padding, dilation)]
        return getattr(F, f"max_pool{rank}d")(x, *sizes, ceil_mode, return_indices)

    @implements(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(x: Tensor, *options: Any) -> Any:
        return max_pool(x, *options, return_indices=True)  # type: ignore[misc]

    @implements(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Tensor, size: Sizes) -> Any:
        return getattr(F, f"adaptive_max_pool{rank}d")(x, per_axis(size, rank), True)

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


@implements("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(x: Tensor, window: Sizes, size: Sizes, samples: Tensor) -> Any:
    rank = samples.shape[-1]
    pool = getattr(F, f"fractional_max_pool{rank}d")
    return pool(x, per_axis(window, rank), per_axis(size, rank), None, True, samples)


@implements("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, size: Sizes, *stride_and_padding: Sizes) -> Tensor:
    """Only the output's size matters, as each index counts through a whole channel."""
    planes = x.shape[: -len(size)]
    zeros = flatten(jnp.zeros((*planes, *size), x.dtype), len(planes))
    y = scatter(zeros, -1, flatten(indices, len(planes)), flatten(x, len(planes)))
    return y.reshape(*planes, *size)


def _backward(name: str, pool: Any) -> None:
    """Enter the gradient of a pool with respect to its input."""

    @implements(f"{name}_backward")
    def backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
        return jax.vjp(lambda x: pool(x, *(options or [gradient.shape[-2:]])), x)[1](gradient)[0]


_backward("avg_pool2d", find_operator("aten.avg_pool2d"))
_backward("_adaptive_avg_pool2d", find_operator("aten._adaptive_avg_pool2d"))


@implements("max_pool2d_with_indices_backward")
def max_pool_backward(gradient: Tensor, x: Tensor, *options_and_indices: Any) -> Tensor:
    zeros, indices = flatten(jnp.zeros_like(x), -2), flatten(options_and_indices[-1], -2)
    return scatter_add(zeros, -1, indices, flatten(gradient, -2)).reshape(x.shape)
