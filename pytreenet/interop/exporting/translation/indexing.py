"""Gathers, scatters, and slices whose start is computed.

A gather or a scatter treats its operand as a table. The axes that the indices choose along are
flattened into rows, and the other axes stay whole. For `x[:, i, j]` with x `(2, 3, 4)`, the table
is `(12, 2)`, and the row numbers are `4 * i + j`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.interop.exporting.sizes import Shape
from pytreenet.interop.exporting.translation.graph import Graph, Value
from pytreenet.interop.exporting.translation.interpreter import composite, in_jax, rule
from pytreenet.interop.exporting.translation.moves import (
    cut_axis,
    expand,
    pad,
    reshape,
    transpose,
    untranspose,
)
from pytreenet.interop.exporting.unsupported import Unsupported

_SCATTERS = {
    "scatter": "none",
    "add": "add",
    "sub": "add",
    "mul": "mul",
    "min": "min",
    "max": "max",
}


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Where the windows of a gather or a scatter lie in an operand of this `shape`.

    Each window has the size `window`, of which the `dropped` axes are left out of the result. The
    indices give its start along the `indexed` axes. `paired` maps each of the operand's batching
    axes to the axis of the indices that runs along with it.
    """

    shape: Shape
    window: Shape
    dropped: Sequence[int]
    indexed: Sequence[int]
    paired: dict[int, int]

    @property
    def row_axes(self) -> list[int]:
        """The axes that are flattened into the table's rows."""
        return [
            axis
            for axis, (size, taken) in enumerate(zip(self.shape, self.window, strict=True))
            if axis in self.indexed or axis in self.dropped or size != taken
        ]

    @property
    def whole_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.row_axes]

    @property
    def spanned_axes(self) -> list[int]:
        """The row axes along which a window has an axis in the result."""
        return [axis for axis in self.row_axes if axis not in self.dropped]

    def table(self, graph: Graph, x: Value) -> Value:
        rows = math.prod(self.shape[axis] for axis in self.row_axes)
        x = transpose(graph, x, self.row_axes + self.whole_axes)
        return reshape(graph, x, (rows, *(self.shape[axis] for axis in self.whole_axes)))

    def rows(self, indices: Array) -> tuple[Array, Array]:
        """The row numbers, `(*batch, *spanned)`, and whether each window was within the operand.

        A window that was not is moved inside, as JAX's mode "clip" does.
        """
        spanned = self.spanned_axes
        shape = (*indices.shape[:-1], *(self.window[axis] for axis in spanned))
        batch_rank = indices.ndim - 1
        indices = indices.astype(int)
        rows, is_inside = None, jnp.ones((), bool)
        for axis in self.row_axes:
            terms = [] if rows is None else [rows * self.shape[axis]]
            if axis in self.indexed:
                start = lax.index_in_dim(indices, list(self.indexed).index(axis), -1, False)
                start = lax.expand_dims(start, range(batch_rank, len(shape)))
                last = jnp.asarray(self.shape[axis] - self.window[axis], start.dtype)
                terms.append(lax.clamp(jnp.zeros_like(last), start, last))
                fits = terms[-1] == start
                is_inside = fits if rows is None else is_inside & fits
            if axis in self.paired:
                terms.append(lax.broadcasted_iota(int, shape, self.paired[axis]))
            if axis in spanned:
                terms.append(lax.broadcasted_iota(int, shape, batch_rank + spanned.index(axis)))
            rows = functools.reduce(jnp.add, terms) if terms else None
        rows = jnp.zeros((), int) if rows is None else rows
        return jnp.broadcast_to(rows, shape), jnp.broadcast_to(is_inside, shape)

    def order(self, window_places: Sequence[int], rank: int) -> list[int]:
        """Where each axis of `(*batch, *spanned, *whole)` lies in the result or the updates."""
        kept = [axis for axis in range(len(self.shape)) if axis not in self.dropped]
        place_of = dict(zip(kept, window_places, strict=True))
        batch = [place for place in range(rank) if place not in window_places]
        return batch + [place_of[axis] for axis in self.spanned_axes + self.whole_axes]


@rule("gather")
def _gather(
    graph: Graph,
    out: Any,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Value:
    axes = dimension_numbers
    paired = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    dropped = (*axes.collapsed_slice_dims, *paired)
    windows = _Windows(x.shape, slice_sizes, dropped, axes.start_index_map, paired)
    rows, is_inside = in_jax(graph, windows.rows, indices)
    table = windows.table(graph, x)
    y = graph.op("Gather", table, rows, shape=(*rows.shape, *table.shape[1:]), axis=0)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = reshape(graph, is_inside, (*rows.shape, *(1,) * (table.ndim - 1)))
        y = in_jax(graph, jnp.where, is_inside, y, graph.scalar(fill_value, x.dtype))
    return untranspose(graph, y, windows.order(axes.offset_dims, out.ndim))


def _scatter(
    kind: str,
    graph: Graph,
    out: Any,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: Any,
    update_jaxpr: Any,
    **_: Any,
) -> Value:
    """The table gets a spare last row, which takes the updates that JAX drops.

    This is ScatterElements, since onnxruntime's ScatterND loses updates to a repeated index.
    """
    if kind == "scatter" and update_jaxpr is not None and update_jaxpr.eqns:
        raise Unsupported("with a function to apply")
    axes = dimension_numbers
    paired = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    dropped = (*axes.inserted_window_dims, *paired)
    sizes = (updates.shape[place] for place in axes.update_window_dims)
    window = tuple(1 if axis in dropped else next(sizes) for axis in range(x.ndim))
    windows = _Windows(x.shape, window, dropped, axes.scatter_dims_to_operand_dims, paired)

    # ONNX's reductions in a scatter have no kernels for 16 bits.
    wide = (
        jnp.promote_types(x.dtype, np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
    )
    table, updates = (
        graph.widened(graph.cast(v, wide)) for v in (windows.table(graph, x), updates)
    )
    count, *whole = table.shape
    spare = [(0, 1), *[(0, 0)] * len(whole)]
    table = pad(graph, table, graph.scalar(0, table.dtype), spare)

    def flat_rows(indices: Array) -> Array:
        rows, is_inside = windows.rows(indices)
        if mode != lax.GatherScatterMode.CLIP:
            rows = jnp.where(is_inside, rows, count)
        return rows.reshape(rows.size, *(1,) * len(whole))

    rows = in_jax(graph, flat_rows, indices)
    updates = transpose(graph, updates, windows.order(axes.update_window_dims, updates.ndim))
    updates = reshape(graph, updates, (rows.shape[0], *whole))
    if kind == "sub":
        updates = graph.op("Neg", updates)
    rows = expand(graph, rows, updates.shape)
    table = graph.op("ScatterElements", table, rows, updates, axis=0, reduction=_SCATTERS[kind])

    order = windows.row_axes + windows.whole_axes
    y = reshape(graph, cut_axis(graph, table, 0, 0, count), tuple(x.shape[axis] for axis in order))
    return untranspose(graph, y, order)


for _kind in _SCATTERS:
    _names = ["scatter"] if _kind == "scatter" else [f"scatter-{_kind}", f"scatter_{_kind}"]
    rule(*_names)(functools.partial(_scatter, _kind))


@rule("dynamic_slice")
def _dynamic_slice(graph: Graph, out: Any, x: Value, *starts: Value, slice_sizes: Shape) -> Value:
    axes = [axis for axis in range(x.ndim) if x.shape[axis] != slice_sizes[axis]]
    if not axes:
        return x
    wanted = [reshape(graph, graph.cast(starts[axis], np.int64), (1,)) for axis in axes]
    first = graph.op("Max", graph.op("Concat", *wanted, axis=0), graph.count(0))
    first = graph.op("Min", first, graph.vector(x.shape[axis] - slice_sizes[axis] for axis in axes))
    stop = graph.op("Add", first, graph.vector(slice_sizes[axis] for axis in axes))
    return graph.op("Slice", x, first, stop, graph.vector(axes))


@composite("dynamic_update_slice")
def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    axes = tuple(axis for axis in range(x.ndim) if x.shape[axis] != update.shape[axis])
    if not axes:
        return update
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), axes)
    return lax.scatter(x, jnp.stack([starts[axis] for axis in axes]), update, numbers, mode="clip")
