"""Views that address an array's memory, which JAX's arrays do not show.

These take `source_layout`: the strides that the input has in PyTorch, and its storage offset.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pytreenet.interop.operators.operands import Size, Tensor, along, cast, equals, is_empty
from pytreenet.interop.operators.table import implements

Layout = tuple[Sequence[Size], Size]


def _axes_in_memory_order(x: Tensor, source_layout: Layout | None) -> list[int]:
    """The axes from the slowest to the fastest, for an array that fills its memory."""
    if source_layout is None:
        raise NotImplementedError("the result depends on how the input lies in memory")
    strides = source_layout[0]
    order = [axis for axis, size in enumerate(x.shape) if equals(size, 1)]
    covered: Size = 1
    while len(order) < x.ndim:
        matching = [
            axis for axis in range(x.ndim) if axis not in order and strides[axis] == covered
        ]
        if not matching:
            raise NotImplementedError("the input has gaps in memory. Use x.contiguous() first")
        order.insert(0, matching[0])
        covered *= x.shape[matching[0]]
    return order


def _positions(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], offset: Size, source_offset: Size
) -> Tensor:
    """Where each element of the view lies, counted from the input's first element."""
    start = 0 if offset is None else offset - source_offset
    last = start + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if start < 0 or (isinstance(last - x.size, int) and last >= x.size):
        raise NotImplementedError("the view reaches memory outside its input")
    positions = jnp.full(size, start)
    for axis, (length, step) in enumerate(zip(size, stride, strict=True)):
        positions += along(jnp.arange(length) * step, axis, len(size))
    return positions


@implements("as_strided", "as_strided_copy")
def as_strided(
    x: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    offset: Size,
    *,
    source_layout: Layout | None = None,
) -> Tensor:
    if any(equals(length, 0) for length in size):
        return jnp.zeros(size, x.dtype)
    memory = x.transpose(_axes_in_memory_order(x, source_layout)).ravel()
    assert source_layout is not None
    return memory.at[_positions(x, size, stride, offset, source_layout[1])].get(mode="fill")


@implements("as_strided_scatter")
def as_strided_scatter(
    x: Tensor,
    source: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    offset: Size,
    *,
    source_layout: Layout | None = None,
) -> Tensor:
    if is_empty(source):
        return x
    order = _axes_in_memory_order(x, source_layout)
    assert source_layout is not None
    positions, stored = _positions(x, size, stride, offset, source_layout[1]), x.transpose(order)
    memory = stored.ravel().at[positions].set(cast(source, x.dtype))
    return memory.reshape(stored.shape).transpose(np.argsort(order).tolist())
