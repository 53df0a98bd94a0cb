"""Sorting, order statistics, searching and counting. NaN counts as the largest value."""

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.arithmetic import lerp
from pytreenet.interop.operators.operands import (
    Scalar,
    Size,
    Tensor,
    also_for_scalars,
    axis_of,
    cast,
    index_dtype,
    is_empty,
    is_exact,
    result_dtype,
    spoiled,
)
from pytreenet.interop.operators.reductions import amax, amin, picked
from pytreenet.interop.operators.table import implements

ValuesAndIndices = tuple[Tensor, Tensor]


@implements("argsort.default", "argsort.stable")
@also_for_scalars
def argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """Ties always keep their order."""
    order = jnp.argsort(lax.stop_gradient(x), dim, stable=True, descending=descending)
    return cast(order, index_dtype())


@implements("sort.default", "sort.stable")
@also_for_scalars
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = True
) -> ValuesAndIndices:
    return picked(x, argsort(x, dim, descending), dim)


@implements("topk.default")
@also_for_scalars
def topk(x: Tensor, k: Size, dim: int, largest: bool, in_order: bool) -> ValuesAndIndices:
    keys = jnp.moveaxis(lax.stop_gradient(x), dim, -1)
    if is_exact(x.dtype):
        keys = keys if largest else ~keys
    else:  # `top_k` orders a NaN by its sign bit, and puts -0.0 below 0.0.
        keys = jnp.where(jnp.isnan(keys), jnp.nan, keys)
        keys = keys if largest else -keys
    return picked(x, jnp.moveaxis(lax.top_k(keys, k)[1], -1, dim), dim)


@implements("kthvalue.default")
@also_for_scalars
def kthvalue(x: Tensor, k: Size, dim: int, keepdim: bool) -> ValuesAndIndices:
    index = lax.slice_in_dim(argsort(x, dim), k - 1, k, axis=axis_of(dim, x.ndim))
    return picked(x, index, dim, keepdim)


def _medians(name: str, skips_nan: bool) -> None:
    @implements(f"{name}.dim")
    @also_for_scalars
    def along_axis(x: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
        """Of two middle values, the lower is the median."""
        numbers = (~jnp.isnan(x)).sum(dim, keepdims=True)
        rank = jnp.maximum(numbers - 1, 0) // 2
        if not skips_nan:
            rank = jnp.where(numbers < x.shape[dim], numbers, rank)  # the first NaN
        return picked(x, jnp.take_along_axis(argsort(x, dim), rank, dim), dim, keepdim)

    @implements(f"{name}.default")
    def of_all(x: Tensor) -> Tensor:
        """Ties share the gradient."""
        if is_empty(x):
            return spoiled(True, jnp.zeros((), x.dtype))
        median, _ = along_axis(lax.stop_gradient(x).ravel(), 0, False)
        if is_exact(x.dtype):
            return median
        is_tied = (x == median) & jnp.isfinite(x)
        zeros = jnp.where(is_tied, x - lax.stop_gradient(x), 0)
        return median + zeros.sum() / cast(jnp.maximum(is_tied.sum(), 1), x.dtype)


_medians("median", skips_nan=False)
_medians("nanmedian", skips_nan=True)


@implements("mode.default")
@also_for_scalars
def mode(x: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    """The least of the most frequent values, and the last place where it stands."""
    axis = axis_of(dim, x.ndim)
    values, order = sort(x, axis)
    positions = lax.broadcasted_iota(index_dtype(), x.shape, axis)
    starts_run = values != jnp.roll(values, 1, axis)
    run_so_far = positions - lax.cummax(jnp.where(starts_run, positions, 0), axis)
    index = jnp.take_along_axis(order, run_so_far.argmax(axis, keepdims=True), axis)
    return picked(x, index, axis, keepdim)


def _quantiles(name: str, skips_nan: bool) -> None:
    @implements(name)
    def quantile(
        x: Tensor, q: Tensor, dim: int | None, keepdim: bool, *, interpolation: str
    ) -> Tensor:
        rows = x.ravel() if dim is None or x.ndim == 0 else jnp.moveaxis(x, dim, -1)
        rows, q = sort(rows)[0], cast(q, x.dtype)
        numbers = (~jnp.isnan(rows)).sum(-1, keepdims=True)
        ranks = lax.broadcast_to_rank(q, rows.ndim) * cast(jnp.maximum(numbers - 1, 0), x.dtype)
        if not skips_nan:
            ranks = jnp.where(numbers < rows.shape[-1], rows.shape[-1] - 1, ranks)

        def at(ranks: Tensor) -> Tensor:
            return jnp.take_along_axis(rows, cast(ranks, index_dtype()), -1, mode="clip")

        roundings = {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.round}
        if interpolation in roundings:
            y = at(roundings[interpolation](ranks))
        else:
            share = 0.5 if interpolation == "midpoint" else ranks - jnp.floor(ranks)
            y = lerp(at(jnp.floor(ranks)), at(jnp.ceil(ranks)), share)
        y = spoiled(lax.broadcast_to_rank((q < 0) | (q > 1), y.ndim), y)
        shape = amax(x, dim, keepdim).shape
        return jnp.moveaxis(y, -1, 0).reshape(q.shape + shape)


_quantiles("quantile", skips_nan=False)
_quantiles("nanquantile", skips_nan=True)


@implements("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    boundaries: Tensor,
    values: Tensor,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor = None,
) -> Tensor:
    dtype = result_dtype(boundaries, values)
    boundaries, values = lax.stop_gradient((cast(boundaries, dtype), cast(values, dtype)))
    if sorter is not None:
        boundaries = jnp.take_along_axis(boundaries, sorter, -1)
    is_short = isinstance(boundaries.shape[-1], int) and boundaries.shape[-1] <= 256
    method = "compare_all" if is_short else "scan_unrolled"

    def search(boundaries: Tensor, values: Tensor) -> Tensor:
        if boundaries.ndim > 1:
            return jax.vmap(search)(boundaries, values)
        on_side = "right" if right or side == "right" else "left"
        found = jnp.searchsorted(boundaries, values, on_side, method=method)
        return jnp.where(jnp.isnan(values), boundaries.shape[0], found)

    return cast(search(boundaries, values), "int32" if out_int32 else index_dtype())


@implements("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Tensor, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, values, out_int32=out_int32, right=right)


@implements("histc")
def histc(x: Tensor, bins: int, low: Scalar, high: Scalar) -> Tensor:
    """Equal limits mean those of the data. Values outside the limits are not counted."""
    dtype, x = x.dtype, cast(lax.stop_gradient(x).ravel(), result_dtype(x, 1.0))
    if low == high and not is_empty(x):
        low, high = amin(x), amax(x)
        low, high = jnp.where(low == high, low - 1, low), jnp.where(low == high, high + 1, high)
    index = jnp.minimum(cast((x - low) * bins / (high - low), index_dtype()), bins - 1)
    index = jnp.where((x >= low) & (x <= high), index, bins)
    return cast(jnp.zeros(bins, index_dtype()).at[index].add(1, mode="drop"), dtype)
