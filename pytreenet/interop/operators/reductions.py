"""Sums, extremes, moments and norms over axes, and their running forms."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.arithmetic import absolute, power, sub
from pytreenet.interop.operators.operands import (
    Dims,
    DType,
    Scalar,
    Size,
    Tensor,
    also_for_scalars,
    axes_of,
    axis_of,
    cast,
    floating,
    index_dtype,
    is_complex,
    is_empty,
    is_exact,
    wide,
)
from pytreenet.interop.operators.table import implements


def _accumulated(function: Callable[[Tensor], Tensor], x: Tensor, dtype: DType) -> Tensor:
    """Apply a sum or a product, in the widest integer or in at least 32 bits of float."""
    if dtype is None:
        dtype = index_dtype() if is_exact(x.dtype) else x.dtype
    x = cast(x, dtype)
    return cast(function(cast(x, index_dtype() if is_exact(dtype) else wide(dtype))), dtype)


def _count(x: Tensor, axes: Sequence[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


@implements("sum.default", "sum.dim_IntList")
def total(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    return _accumulated(lambda x: x.sum(axes_of(dim, x.ndim), keepdims=keepdim), x, dtype)


@implements("prims.sum")
def sum_of_axes(x: Tensor, dims: Sequence[int], *, output_dtype: DType = None) -> Tensor:
    return total(x, dims, dtype=output_dtype) if dims else x


@implements("nansum")
def nansum(x: Tensor, dim: Dims, keepdim: bool, *, dtype: DType = None) -> Tensor:
    return total(jnp.where(jnp.isnan(x), jnp.zeros_like(x), x), dim, keepdim, dtype=dtype)


@implements("mean.default", "mean.dim")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    return _accumulated(lambda x: x.mean(axes_of(dim, x.ndim), keepdims=keepdim), x, dtype)


@implements("prod.default", "prod.dim_int")
def prod(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    return _accumulated(lambda x: x.prod(axes_of(dim, x.ndim), keepdims=keepdim), x, dtype)


@implements("count_nonzero")
def count_nonzero(x: Tensor, dim: Dims) -> Tensor:
    return total(cast(x, bool), dim)


def _of_truth(name: str, function: Callable[..., Tensor]) -> None:
    @implements(f"{name}.default", f"{name}.dim", f"{name}.dims")
    def reduce(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        axes = () if dim == [] else axes_of(dim, x.ndim)
        truth = function(cast(x, bool), axes, keepdims=keepdim)
        return cast(truth, x.dtype) if x.dtype == "uint8" else truth


_of_truth("all", jnp.all)
_of_truth("any", jnp.any)


def _extreme(function: Callable[..., Tensor], x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Ties share the gradient. XLA's reductions may drop a NaN, so this puts it back."""
    axes = axes_of(dim, x.ndim)
    y = function(x, axes, keepdims=keepdim)
    return (
        y if is_exact(x.dtype) else jnp.where(jnp.isnan(x).any(axes, keepdims=keepdim), jnp.nan, y)
    )


@implements("amax", "max.default")
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(jnp.max, x, dim, keepdim)


@implements("amin", "min.default")
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(jnp.min, x, dim, keepdim)


@implements("aminmax")
def aminmax(x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _first_extreme(name: str, find: Callable[..., Tensor]) -> None:
    """Enter `argmax` and `max.dim`, or their opposites. The first of a tie gets the gradient."""

    @implements(f"arg{name}")
    @also_for_scalars
    def position(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        return find(x, dim, keepdims=keepdim)

    @implements(f"{name}.dim")
    @also_for_scalars
    def value_and_position(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        return picked(x, find(x, dim, keepdims=True), dim, keepdim)


def picked(x: Tensor, index: Tensor, dim: int, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    """The values at positions along an axis, which must be in range, and those positions."""
    values = jnp.take_along_axis(x, index, dim, mode="promise_in_bounds")
    index = cast(index, index_dtype())
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


_first_extreme("max", jnp.argmax)
_first_extreme("min", jnp.argmin)


@implements("logsumexp.default", "special_logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dtype, axes = floating(x.dtype), axes_of(dim, x.ndim)
    return cast(jax.nn.logsumexp(cast(x, wide(dtype)), axes, keepdims=keepdim), dtype)


def _squared_magnitude(x: Tensor) -> Tensor:
    return x.real**2 + x.imag**2 if is_complex(x.dtype) else x * x


def _root(x: Tensor, order: float = 2) -> Tensor:
    """The root of a sum of powers. Its derivative at 0 counts as 0."""
    return jnp.where(x == 0, 0, power(jnp.where(x == 0, 1, x), 1 / order))


def _moments(name: str, finish: Callable[[Tensor], Tensor]) -> None:
    """Enter the overloads of `var` and `var_mean`, or of `std` and `std_mean`."""

    @implements(f"{name}_mean.correction")
    def both(x: Tensor, dim: Dims, *, correction: Scalar, keepdim: bool) -> tuple[Tensor, Tensor]:
        axes, values = axes_of(dim, x.ndim), cast(x, wide(x.dtype))
        centre = values.mean(axes, keepdims=True)
        squares = _squared_magnitude(values - centre).sum(axes, keepdims=keepdim)
        count = cast(_count(x, axes), squares.dtype)
        spread = finish(squares / jnp.maximum(count - (1 if correction is None else correction), 0))
        return cast(spread, x.real.dtype), cast(centre.reshape(spread.shape), x.dtype)

    @implements(f"{name}_mean.dim")
    def both_along(x: Tensor, dim: Dims, unbiased: bool, keepdim: bool) -> tuple[Tensor, Tensor]:
        return both(x, dim, correction=int(unbiased), keepdim=keepdim)

    @implements(f"{name}_mean.default")
    def both_of_all(x: Tensor, unbiased: bool) -> tuple[Tensor, Tensor]:
        return both_along(x, None, unbiased, False)

    @implements(f"{name}.correction")
    def spread(x: Tensor, dim: Dims, *, correction: Scalar, keepdim: bool) -> Tensor:
        return both(x, dim, correction=correction, keepdim=keepdim)[0]

    @implements(f"{name}.dim")
    def spread_along(x: Tensor, dim: Dims, unbiased: bool, keepdim: bool) -> Tensor:
        return both_along(x, dim, unbiased, keepdim)[0]

    @implements(f"{name}.default")
    def spread_of_all(x: Tensor, unbiased: bool) -> Tensor:
        return both_of_all(x, unbiased)[0]


_moments("var", lambda variance: variance)
_moments("std", _root)


@implements("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype")
@implements("norm.ScalarOpt_dim_dtype")
def vector_norm(
    x: Tensor, order: Scalar = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType = None
) -> Tensor:
    x = x if dtype is None else cast(x, dtype)
    values, order = cast(x, wide(x.dtype)), 2 if order is None else order
    if order == 2:
        norm = _root(total(_squared_magnitude(values), dim, keepdim))
    elif order == 0:
        norm = total(values != 0, dim, keepdim)
    elif order == 1 or is_empty(x):
        norm = total(absolute(values), dim, keepdim)
    elif math.isinf(order):
        norm = (amax if order > 0 else amin)(absolute(values), dim, keepdim)
    else:
        powers = power(jnp.abs(jnp.where(values == 0, 1, values)), order)
        powers = jnp.where(values == 0, 0 if order > 0 else jnp.inf, powers)
        sums = total(powers, dim, keepdim)
        norm = _root(sums, order) if order > 0 else power(sums, 1 / order)
    return cast(norm, x.real.dtype)


@implements("dist")
def dist(x: Tensor, other: Tensor, order: Scalar) -> Tensor:
    return vector_norm(sub(x, other), order)


@implements("cumsum.default")
@also_for_scalars
def cumsum(x: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
    return _accumulated(lambda x: lax.cumsum(x, axis_of(dim, x.ndim)), x, dtype)


@implements("cumprod.default")
@also_for_scalars
def cumprod(x: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
    return _accumulated(lambda x: lax.cumprod(x, axis_of(dim, x.ndim)), x, dtype)


@implements("logcumsumexp.default", "_logcumsumexp")
@also_for_scalars
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    if is_complex(x.dtype):
        raise NotImplementedError("complex numbers are not supported")
    return _accumulated(lambda x: lax.cumlogsumexp(x, axis_of(dim, x.ndim)), x, None)


def _running_extreme(name: str, running: Callable[..., Tensor]) -> None:
    @implements(f"{name}.default")
    @also_for_scalars
    def scan(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The last of a tie wins, and a NaN wins over every number."""
        axis, is_nan = axis_of(dim, x.ndim), jnp.isnan(x)
        values = cast(x, "int32") if x.dtype == bool else lax.stop_gradient(x)
        follows_nan = lax.cumsum(cast(is_nan, "int32"), axis) > 0
        is_record = jnp.where(follows_nan, is_nan, values == running(values, axis))
        positions = lax.broadcasted_iota(index_dtype(), x.shape, axis)
        return picked(x, lax.cummax(jnp.where(is_record, positions, 0), axis), axis)


_running_extreme("cummax", lax.cummax)
_running_extreme("cummin", lax.cummin)
