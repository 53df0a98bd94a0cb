"""Casts, views, and the other operators that only move an array's elements."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytreenet.interop.operators.operands import (
    DType,
    Size,
    Tensor,
    along,
    axis_of,
    cast,
    equals,
    is_complex,
    is_empty,
    is_number,
)
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


@implements("alias", "alias_copy", "clone", "contiguous", "positive", "lift", "lift_fresh")
@implements("lift_fresh_copy", "resolve_conj", "resolve_neg", "_lazy_clone", "prims.view_of")
def same(x: Tensor) -> Tensor:
    return x


@implements("detach", "detach_copy", "data")
def detach(x: Tensor) -> Tensor:
    return lax.stop_gradient(x)


@implements("to.dtype", "to.device", "to.dtype_layout", "_to_copy", "prims.convert_element_type")
def to(x: Tensor, dtype: DType = None, copy: bool = False) -> Tensor:
    return x if dtype is None else cast(x, dtype)


@implements("to.other", "type_as")
def type_as(x: Tensor, other: Tensor, copy: bool = False) -> Tensor:
    return cast(x, other.dtype)


@implements("view.default", "view_copy.default", "reshape", "_unsafe_view", "_reshape_copy")
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return jnp.reshape(x, tuple(shape))


@implements("view.dtype", "view_copy.dtype")
def view_bits(x: Tensor, dtype: DType) -> Tensor:
    return x.view(dtype)


@implements("view_as", "reshape_as")
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@implements("flatten.using_ints", "ravel")
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@implements("unflatten.int")
def unflatten(x: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
    axis = axis_of(dim, x.ndim)
    known = math.prod(size for size in sizes if not equals(size, -1))
    sizes = [x.shape[axis] // known if equals(size, -1) else size for size in sizes]
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


@implements("squeeze", "squeeze_copy", "prims.squeeze")
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """An axis whose size is not 1 stays."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return lax.squeeze(x, [dim for dim in dims if x.ndim and equals(x.shape[dim], 1)])


@implements("unsqueeze", "unsqueeze_copy")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return jnp.expand_dims(x, dim)


@implements("expand", "expand_copy", "broadcast_to")
def expand(x: Tensor, size: Sequence[Size], *, implicit: bool = False) -> Tensor:
    old = (1,) * (len(size) - x.ndim) + x.shape
    sizes = zip(old, size, strict=True)
    return jnp.broadcast_to(x, tuple(old if equals(new, -1) else new for old, new in sizes))


@implements("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return jnp.broadcast_to(x, other.shape)


@implements("broadcast_tensors")
def broadcast_tensors(arrays: Sequence[Tensor]) -> list[Tensor]:
    return list(jnp.broadcast_arrays(*arrays))


@implements("prims.broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[Size], dims: Sequence[int]) -> Tensor:
    return lax.broadcast_in_dim(x, shape, dims)


def _at_least(rank: int, function: Any) -> None:
    implements(f"atleast_{rank}d")(lambda arrays: jax.tree.map(function, arrays))


_at_least(1, jnp.atleast_1d)
_at_least(2, jnp.atleast_2d)
_at_least(3, jnp.atleast_3d)


@implements("permute", "permute_copy", "prims.transpose")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return jnp.transpose(x, dims)


@implements("transpose", "transpose_copy", "swapaxes", "swapdims")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@implements("t", "t_copy", "numpy_T")
def reverse_axes(x: Tensor) -> Tensor:
    return x.T


@implements("mT")
def transpose_matrices(x: Tensor) -> Tensor:
    return transpose(x, -1, -2)


@implements("mH", "adjoint", "matrix_H")
def adjoint(x: Tensor) -> Tensor:
    return transpose_matrices(x.conj() if is_complex(x.dtype) else x)


@implements("movedim", "moveaxis")
def movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    return jnp.moveaxis(x, source, destination) if x.ndim else x


def slice_bounds(size: Size, start: Size, end: Size) -> tuple[Size, Size]:
    """Where a slice starts and ends on an axis of this size, as Python's slices count."""

    def position(index: Size) -> Size:
        if isinstance(index, jax.Array):
            raise NotImplementedError("the bounds of the slice depend on data")
        if is_number(index) and index >= 2**31 - 1 and not is_number(size):
            return size  # PyTorch writes an open end as the largest integer.
        return jax.core.min_dim(index, size) if index >= 0 else jax.core.max_dim(index + size, 0)

    first = 0 if start is None else position(start)
    return first, size if end is None else jax.core.max_dim(position(end), first)


@implements("slice.Tensor", "slice_copy.Tensor")
def slice_axis(x: Tensor, dim: int, start: Size, end: Size, step: Size = 1) -> Tensor:
    axis = axis_of(dim, x.ndim)
    start, end = slice_bounds(x.shape[axis], start, end)
    if equals(step, 1) and end - start == x.shape[axis]:
        return x
    return lax.slice_in_dim(x, start, end, step, axis)


@implements("narrow.default", "narrow_copy")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    start, _ = slice_bounds(x.shape[dim], start, None)
    return lax.slice_in_dim(x, start, start + length, axis=axis_of(dim, x.ndim))


@implements("flip", "prims.rev")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return jnp.flip(x, tuple(dims)) if x.ndim else x


@implements("roll")
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    if is_empty(x):
        return x
    if not dims:
        return roll(x.ravel(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = jnp.concatenate([slice_axis(x, dim, cut, None), slice_axis(x, dim, 0, cut)], dim)
    return x


@implements("repeat", "tile")
def repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    rank = max(x.ndim, len(repeats))
    counts = (1,) * (rank - len(repeats)) + tuple(repeats)
    pairs = list(zip(counts, (1,) * (rank - x.ndim) + x.shape, strict=True))
    spread = [size for pair in pairs for size in pair]
    copies = lax.broadcast_in_dim(x, spread, range(2 * (rank - x.ndim) + 1, 2 * rank, 2))
    return copies.reshape([count * size for count, size in pairs])


@implements("repeat_interleave.self_int")
def repeat_each(x: Tensor, repeats: Size, dim: int | None, *, output_size: Size = None) -> Tensor:
    if dim is None or x.ndim == 0:
        x, dim = x.ravel(), 0
    axis = axis_of(dim, x.ndim)
    shape = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return flatten(jnp.broadcast_to(jnp.expand_dims(x, axis + 1), shape), axis, axis + 1)


@implements("diagonal.default", "diagonal_copy", "linalg_diagonal")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return x[..., *diagonal_indices(x.shape[-2], x.shape[-1], offset)]


def diagonal_indices(rows: Size, columns: Size, offset: int) -> tuple[Tensor, Tensor]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = jnp.arange(jax.core.max_dim(jax.core.min_dim(rows - row, columns - column), 0))
    return steps + row, steps + column


@implements("diag_embed")
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = x.shape[-1] + abs(offset)
    zeros = jnp.zeros((*x.shape[:-1], size, size), x.dtype)
    matrices = zeros.at[..., *diagonal_indices(size, size, offset)].set(x)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


@implements("diag")
def diag(x: Tensor, offset: int) -> Tensor:
    return diag_embed(x, offset) if x.ndim == 1 else diagonal(x, offset)


def _distance_above_diagonal(x: Tensor) -> Tensor:
    rows, columns = (along(jnp.arange(x.shape[axis]), axis, x.ndim) for axis in (-2, -1))
    return columns - rows


@implements("tril")
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return jnp.where(_distance_above_diagonal(x) <= diagonal, x, np.zeros((), x.dtype))


@implements("triu")
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return jnp.where(_distance_above_diagonal(x) >= diagonal, x, np.zeros((), x.dtype))


@implements("unfold", "unfold_copy")
def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    """Windows along an axis. The position within a window is a new last axis."""
    if x.ndim == 0:
        return x[None][:size]
    axis = axis_of(dim, x.ndim)
    count = (x.shape[axis] - size) // step + 1
    if size == step:
        windows = unflatten(narrow(x, axis, 0, count * size), axis, [count, size])
    else:
        positions = jnp.arange(count)[:, None] * step + jnp.arange(size)[None]
        windows = jnp.take(x, positions, axis, mode="clip")
    return jnp.moveaxis(windows, axis + 1, -1)


implements("pixel_shuffle")(F.pixel_shuffle)
implements("pixel_unshuffle")(F.pixel_unshuffle)
implements("channel_shuffle", "native_channel_shuffle")(F.channel_shuffle)
