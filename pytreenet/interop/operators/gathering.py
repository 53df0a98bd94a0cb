"""Reading elements by their indices.

An index that is out of range raises where its value is known. Compiled code cannot raise, so there
the element is NaN, or the least integer, which in turn is out of range as an index.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytreenet._base import is_traced
from pytreenet.extend import require_indices
from pytreenet.interop.operators.operands import (
    Size,
    Tensor,
    along,
    also_for_scalars,
    axis_of,
    cast,
    index_dtype,
    is_empty,
    is_number,
)
from pytreenet.interop.operators.table import implements


def checked_index(index: Tensor, size: Size, from_end: bool = False) -> Tensor:
    """The index counted from 0. One that is out of range comes out as `size` or more.

    A negative index is in range only with `from_end`.
    """
    if not is_traced(index) and is_number(size):
        values = np.asarray(index)
        bad = values[(values < (-size if from_end else 0)) | (values >= size)]
        if bad.size:
            raise IndexError(f"The index {bad[0]} is out of range for an axis of size {size}.")
    elif not from_end and is_number(size):
        require_indices(index, "index", size)
    index = cast(index, index_dtype())
    if from_end:
        index = jnp.where(index < 0, index + size, index)
    return jnp.where(index < 0, size, index)


def is_mask(index: Tensor) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def checked_indices(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """What goes between the brackets of `x[...]`, for ATen's list in which None is a whole axis."""
    return tuple(
        slice(None) if index is None else checked_index(index, size, from_end=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


def indices_along(index: Tensor, axis: int) -> tuple[Tensor, ...]:
    """What goes between the brackets to use `index` on one axis, and each position on the rest."""
    return tuple(
        index if other == axis else along(jnp.arange(size), other, index.ndim)
        for other, size in enumerate(index.shape)
    )


def _read(x: Tensor, key: tuple[Tensor, ...]) -> Tensor:
    return x.at[key].get(mode="fill", wrap_negative_indices=False)


@implements("select.int", "select_copy.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    if isinstance(index, jax.Array):
        return index_by_arrays(x, [None] * axis + [index])
    start = index if index >= 0 else index + x.shape[axis]
    return lax.squeeze(lax.slice_in_dim(x, start, start + 1, axis=axis), [axis])


@implements("index.Tensor", "_unsafe_index.Tensor")
def index_by_arrays(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    if any(map(is_mask, indices)):
        raise NotImplementedError("the shape of x[mask] depends on data. Use torch.where")
    return _read(x, checked_indices(x, indices))


@implements("index_select.default")
@also_for_scalars
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return _read(x, (*[slice(None)] * axis, checked_index(index.ravel(), x.shape[axis])))


@implements("gather.default")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if is_empty(index):
        return jnp.zeros(index.shape, x.dtype)
    x, positions = jnp.atleast_1d(x), jnp.atleast_1d(index)
    axis = axis_of(dim, x.ndim)
    sizes = [*positions.shape[:axis], x.shape[axis], *positions.shape[axis + 1 :]]
    x = lax.slice(x, [0] * x.ndim, sizes)
    positions = checked_index(positions, x.shape[axis])
    return jnp.take_along_axis(x, positions, axis, mode="fill").reshape(index.shape)


@implements("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return index_by_arrays(x.ravel(), [index])


@implements("take_along_dim")
def take_along_dim(x: Tensor, index: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        x, index, dim = x.ravel(), index.ravel(), 0
    index = checked_index(index, x.shape[dim], from_end=True)
    return jnp.take_along_axis(x, index, dim, mode="fill")


@implements("repeat_interleave.Tensor")
def repeat_positions(repeats: Tensor, *, output_size: Size = None) -> Tensor:
    """Each position as often as `repeats` says. A wrong `output_size` makes them out of range."""
    if output_size is None:
        raise NotImplementedError("the result's length depends on data. Pass output_size=")
    positions = jnp.repeat(jnp.arange(len(repeats)), repeats, total_repeat_length=output_size)
    is_right = (repeats.sum() == output_size) & (repeats >= 0).all()
    return jnp.where(is_right, positions, jnp.iinfo(positions.dtype).min)


@implements("repeat_interleave.self_Tensor")
def repeat_by_counts(
    x: Tensor, repeats: Tensor, dim: int | None, *, output_size: Size = None
) -> Tensor:
    if dim is None:
        x, dim = x.ravel(), 0
    repeats = jnp.broadcast_to(repeats, (x.shape[dim],))
    return index_select(x, dim, repeat_positions(repeats, output_size=output_size))


@implements("nonzero_static")
def nonzero_static(x: Tensor, *, size: Size, fill_value: int) -> Tensor:
    if x.ndim == 0 or is_empty(x):
        return jnp.full((size, x.ndim), fill_value)
    return jnp.argwhere(x, size=size, fill_value=fill_value)
