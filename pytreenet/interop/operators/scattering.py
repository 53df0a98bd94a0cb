"""Writing elements by their indices, each into a copy.

An index that is out of range raises where its value is known. In compiled code it makes the whole
result NaN, or the least integer, as no single element would show the lost write.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.arithmetic import scaled
from pytreenet.interop.operators.comparisons import where
from pytreenet.interop.operators.gathering import (
    checked_index,
    checked_indices,
    index_by_arrays,
    indices_along,
    is_mask,
)
from pytreenet.interop.operators.operands import (
    Scalar,
    Size,
    Tensor,
    along,
    also_for_scalars,
    axis_of,
    cast,
    equals,
    fill_value,
    is_empty,
    is_exact,
    spoiled,
)
from pytreenet.interop.operators.shapes import diagonal_indices, slice_bounds
from pytreenet.interop.operators.table import implements

Key = tuple[Any, ...]  # what goes between the brackets of `x[...]`


def _write(
    x: Tensor, key: Key, values: Tensor, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    """Put values at checked indices, or combine them with what is there."""
    indices = [
        (index, size)
        for index, size in zip(key, x.shape, strict=False)
        if not isinstance(index, slice)
    ]
    if is_empty(x) or any(is_empty(index) for index, _ in indices):
        return x
    values = fill_value(values, x.dtype)
    if reduce is None:
        y = _overwrite(x, [None if isinstance(index, slice) else index for index in key], values)
    elif x.dtype == bool:
        y = _combine(cast(x, "int32"), key, cast(values, "int32"), reduce, include_self) != 0
    else:
        y = _combine(x, key, values, reduce, include_self)
    is_bad = [(index >= size).any() for index, size in indices]
    return spoiled(functools.reduce(jnp.logical_or, is_bad), y) if is_bad else y


def _as_key(indices: Sequence[Tensor]) -> Key:
    return tuple(slice(None) if index is None else index for index in indices)


@jax.custom_jvp
def _overwrite(x: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    return x.at[_as_key(indices)].set(values, mode="drop")


@_overwrite.defjvp
def _overwrite_jvp(primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    """As in PyTorch, each of the values that share an index gets the whole gradient."""
    (x, indices, values), (dx, _, d_values) = primals, tangents
    y, key = _overwrite(x, indices, values), _as_key(indices)
    if is_exact(x.dtype):
        return y, dx
    is_written = jnp.zeros(x.shape, bool).at[key].set(True, mode="drop")
    return y, jnp.where(is_written, 0, dx).at[key].add(d_values, mode="drop")


def _combine(x: Tensor, key: Key, values: Tensor, reduce: str, include_self: bool) -> Tensor:
    if not include_self:
        x = x.at[key].set(cast(_neutral(reduce, x.dtype), x.dtype), mode="drop")
    if reduce in ("prod", "multiply"):
        return _multiply_at(x, key, values)
    if reduce == "amax":
        return x.at[key].max(values, mode="drop")
    if reduce == "amin":
        return x.at[key].min(values, mode="drop")
    total = x.at[key].add(values, mode="drop")
    if reduce != "mean":
        return total
    counts = jnp.full(x.shape, int(include_self)).at[key].add(1, mode="drop")
    counts = cast(jnp.maximum(counts, 1), x.dtype)
    return total // counts if is_exact(x.dtype) else total / counts


def _neutral(reduce: str, dtype: Any) -> Scalar:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if is_exact(dtype):
        return jnp.iinfo(dtype).min if reduce == "amax" else jnp.iinfo(dtype).max
    return -math.inf if reduce == "amax" else math.inf


def _multiply_at(x: Tensor, key: Key, values: Tensor) -> Tensor:
    """`x.at[key].multiply(values)`, which JAX cannot differentiate if an index may repeat."""
    if is_exact(x.dtype):
        return x.at[key].multiply(values, mode="drop")
    positions = jnp.arange(x.size).reshape(x.shape).at[key].get(mode="fill", fill_value=x.size)
    factors = jnp.broadcast_to(values, positions.shape)
    return x * _products(x.size, positions.ravel(), factors.ravel()).reshape(x.shape)


def _products(size: Size, positions: Tensor, factors: Tensor) -> Tensor:
    """For each position below `size`, the product of the factors that have that position."""

    def extend_run(left: Any, right: Any) -> Any:
        return right[0], jnp.where(left[0] == right[0], left[1] * right[1], right[1])

    order = jnp.argsort(positions)
    positions, running = lax.associative_scan(extend_run, (positions[order], factors[order]))
    ends_run = jnp.append(positions[1:] != positions[:-1], True)
    ends = jnp.where(ends_run, positions, size)
    return jnp.ones(size, factors.dtype).at[ends].set(running, mode="drop")


@implements("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    values = fill_value(values, x.dtype)
    while values.ndim and equals(values.shape[0], 1):
        values = values[0]
    if not any(map(is_mask, indices)):
        return _write(x, checked_indices(x, indices), values, "sum" if accumulate else None)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if len(axes) > 1:
        raise NotImplementedError("a mask is combined with another index. Use torch.where")
    return _put_by_mask(x, axes[0], cast(indices[axes[0]], bool), values, accumulate)


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`x[:, mask] = values`, where the mask's axes start at `axis`."""
    rows = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    mask, values = mask.ravel(), lax.broadcast_to_rank(values, rows.ndim)
    count = values.shape[axis]
    if equals(count, 0):
        return spoiled(mask.any(), x)
    if not equals(count, 1):
        values = jnp.take(values, jnp.cumsum(mask) - 1, axis, mode="clip")
    chosen = lax.broadcast_in_dim(mask, rows.shape, [axis])
    y = jnp.where(chosen, jnp.add(rows, values) if accumulate else values, rows).reshape(x.shape)
    return y if equals(count, 1) else spoiled(mask.sum() != count, y)


@implements("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = jnp.broadcast_arrays(x, cast(mask, bool))
    if is_empty(source):
        return spoiled(mask.any(), x)
    positions = jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0).reshape(x.shape)
    return jnp.where(mask, cast(source, x.dtype).ravel().at[positions].get(mode="fill"), x)


@implements("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return index_put(x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


@implements("scatter_reduce.two")
@also_for_scalars
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None, *, include_self: bool
) -> Tensor:
    if is_empty(index):
        return x
    axis, index = axis_of(dim, x.ndim), jnp.atleast_1d(index)
    if isinstance(source, jax.Array) and source.ndim:
        source = lax.slice(source, [0] * source.ndim, index.shape)
    key = indices_along(checked_index(index, x.shape[axis]), axis)
    return _write(x, key, source, reduce, include_self)


@implements("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, reduce: str | None = None
) -> Tensor:
    return scatter_reduce(x, dim, index, source, reduce, include_self=True)


@implements("scatter_add.default")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, reduce="sum")


@implements("index_reduce")
@also_for_scalars
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None, *, include_self: bool
) -> Tensor:
    axis = axis_of(dim, x.ndim)
    key = (*[slice(None)] * axis, checked_index(index.ravel(), x.shape[axis]))
    return _write(x, key, source, reduce, include_self)


@implements("index_add.default")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    source = scaled(cast(source, x.dtype), alpha)
    return index_reduce(x, dim, index, source, "sum", include_self=True)


@implements("index_copy.default")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_reduce(x, dim, index, source, None, include_self=True)


@implements("index_fill.int_Scalar", "index_fill.int_Tensor")
@also_for_scalars
def index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """An index that repeats counts once in the gradient of `value`."""
    marks = index_put(jnp.zeros(x.shape[dim]), [index.ravel()], 1, False)
    y = jnp.where(along(marks == 1, dim, x.ndim), fill_value(value, x.dtype), x)
    return spoiled(jnp.isnan(marks).any(), y)


def _clamped(x: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(indices, x.shape, strict=False)
    return [None if index is None else jnp.clip(index, -size, size - 1) for index, size in pairs]


@implements("_unsafe_masked_index")
def masked_index(x: Tensor, mask: Tensor, indices: Sequence[Tensor], fill: Scalar) -> Tensor:
    """Where the mask is false, an index may be out of range. PyTorch clamps it too."""
    return where(mask, index_by_arrays(x, _clamped(x, indices)), fill_value(fill, x.dtype))


@implements("_unsafe_masked_index_put_accumulate")
def masked_index_add(x: Tensor, mask: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    return index_put(x, _clamped(x, indices), where(mask, values, cast(0, values.dtype)), True)


@implements("slice_scatter")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: Size, end: Size, step: Size = 1
) -> Tensor:
    axis, source = axis_of(dim, x.ndim), cast(source, x.dtype)
    if is_empty(source):
        return x
    start, end = slice_bounds(x.shape[axis], start, end)
    if not equals(step, 1):
        positions = start + step * jnp.arange(source.shape[axis])
        return x.at[(*[slice(None)] * axis, positions)].set(source, unique_indices=True)
    before = lax.slice_in_dim(x, 0, start, axis=axis)
    after = lax.slice_in_dim(x, end, None, axis=axis)
    return jnp.concatenate([part for part in (before, source, after) if not is_empty(part)], axis)


@implements("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    if isinstance(index, jax.Array):
        return index_put(x, [None] * axis + [index], source, False)
    start = index if index >= 0 else index + x.shape[axis]
    return slice_scatter(x, jnp.expand_dims(source, axis), axis, start, start + 1)


@implements("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    matrices = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    rows, columns = diagonal_indices(x.shape[dim1], x.shape[dim2], offset)
    matrices = matrices.at[..., rows, columns].set(cast(source, x.dtype), unique_indices=True)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@implements("fill_diagonal_")
def fill_diagonal(x: Tensor, value: Scalar, wrap: bool) -> Tensor:
    if wrap and x.ndim == 2:
        on_diagonal = (jnp.arange(x.size) % (x.shape[1] + 1) == 0).reshape(x.shape)
    else:
        first, *others = (lax.broadcasted_iota("int32", x.shape, axis) for axis in range(x.ndim))
        on_diagonal = functools.reduce(jnp.logical_and, [first == other for other in others])
    return jnp.where(on_diagonal, fill_value(value, x.dtype), x)
