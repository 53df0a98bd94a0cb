"""Primitives that move or make values, and compute nothing.

A move that undoes the one before it leaves no node, so a weight reaches `Conv` as it is stored.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import max_dim

from pytreenet.interop.exporting.sizes import Shape, Size, is_fixed
from pytreenet.interop.exporting.translation.graph import Graph, Origin, Value
from pytreenet.interop.exporting.translation.interpreter import rule

_BEFORE_THE_START = -(2**63)


def reshape(graph: Graph, x: Value, shape: Shape) -> Value:
    shape = tuple(shape)
    if x.shape != shape and (origin := x.made_by("reshape")):
        x = origin.source
    if x.shape == shape:
        return x
    free = [size for size in shape if not is_fixed(size)]
    if len(free) == 1 and 0 not in shape:  # A constant shape is easier for a runtime to optimise.
        sizes = graph.vector(size if is_fixed(size) else -1 for size in shape)
        y = graph.op("Reshape", x, sizes, shape=shape)
    else:
        y = graph.op("Reshape", x, graph.vector(shape), shape=shape, allowzero=1)
    return dataclasses.replace(y, origin=Origin("reshape", x))


def transpose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    order = tuple(map(int, order))
    if order == tuple(range(x.ndim)):
        return x
    if origin := x.made_by("transpose"):
        return transpose(graph, origin.source, [origin.axes[axis] for axis in order])
    y = graph.op("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=order)
    return dataclasses.replace(y, origin=Origin("transpose", x, order))


def untranspose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    """The inverse of `transpose` with this order."""
    return transpose(graph, x, np.argsort(order).tolist())


def expand(graph: Graph, x: Value, shape: Shape) -> Value:
    """Broadcast x, as NumPy does."""
    if x.shape == tuple(shape):
        return x
    if 0 in shape:  # onnxruntime's optimiser drops an Expand from one element to none.
        empty = graph.op("ConstantOfShape", graph.vector(shape), shape=shape, dtype=np.float32)
        return graph.cast(empty, x.dtype)
    x = unexpanded(x)
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    counts = [1 if have == want else want for have, want in zip(sizes, shape, strict=True)]
    y = graph.op("Expand", x, graph.vector(counts), shape=shape)
    return dataclasses.replace(y, origin=Origin("expand", x))


def unexpanded(x: Value) -> Value:
    """x as it was before it was broadcast, if it was."""
    origin = x.made_by("expand")
    return x if origin is None else origin.source


def flip(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    axes = tuple(axis for axis in sorted(axes) if x.shape[axis] != 1)
    if not axes:
        return x
    if (origin := x.made_by("flip")) and origin.axes == axes:
        return origin.source
    last, stop = (graph.vector([n] * len(axes)) for n in (-1, _BEFORE_THE_START))
    y = graph.op("Slice", x, last, stop, graph.vector(axes), last)
    return dataclasses.replace(y, origin=Origin("flip", x, axes))


def cut(graph: Graph, x: Value, starts: Shape, stops: Shape, steps: Shape | None = None) -> Value:
    """`x[start:stop:step]` along every axis."""
    ranges = list(zip(starts, stops, steps or (1,) * x.ndim, strict=True))
    axes = [axis for axis, each in enumerate(ranges) if each != (0, x.shape[axis], 1)]
    if not axes:
        return x
    first, last, step = (graph.vector(ranges[axis][i] for axis in axes) for i in range(3))
    shape = tuple((stop - start + step - 1) // step for start, stop, step in ranges)
    return graph.op("Slice", x, first, last, graph.vector(axes), step, shape=shape)


def cut_axis(graph: Graph, x: Value, axis: int, start: Size, stop: Size) -> Value:
    starts = tuple(start if i == axis else 0 for i in range(x.ndim))
    return cut(graph, x, starts, (*x.shape[:axis], stop, *x.shape[axis + 1 :]))


def pad(graph: Graph, x: Value, fill: Value, edges: Sequence[tuple[Size, Size]]) -> Value:
    """Pad every axis by `(low, high)`. A negative edge crops."""
    shape = tuple(size + low + high for size, (low, high) in zip(x.shape, edges, strict=True))
    lows, highs = [low for low, _ in edges], [high for _, high in edges]
    added = [max_dim(edge, 0) for edge in (*lows, *highs)]
    if any(edge != 0 for edge in added):
        grown = tuple(size + added[i] + added[x.ndim + i] for i, size in enumerate(x.shape))
        y = graph.op("Pad", graph.widened(x), graph.vector(added), graph.widened(fill), shape=grown)
        x = graph.cast(y, x.dtype)
    starts = tuple(max_dim(-low, 0) for low in lows)
    stops = tuple(start + size for start, size in zip(starts, shape, strict=True))
    return dataclasses.replace(cut(graph, x, starts, stops), shape=shape)


@rule("reshape", "squeeze", "expand_dims")
def _reshape(graph: Graph, out: Any, x: Value, **params: Any) -> Value:
    if "new_sizes" in params and params["dimensions"] is not None:
        x = transpose(graph, x, params["dimensions"])
    return reshape(graph, x, out.shape)


@rule("transpose")
def _transpose(graph: Graph, out: Any, x: Value, *, permutation: Sequence[int]) -> Value:
    return transpose(graph, x, permutation)


@rule("broadcast_in_dim")
def _broadcast(
    graph: Graph, out: Any, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any
) -> Value:
    x = transpose(graph, x, np.argsort(broadcast_dimensions).tolist())
    if unexpanded(x).ndim == 0:
        return expand(graph, unexpanded(x), out.shape)
    sizes = dict(zip(sorted(broadcast_dimensions), x.shape, strict=True))
    x = reshape(graph, x, tuple(sizes.get(axis, 1) for axis in range(out.ndim)))
    return expand(graph, x, out.shape)


@rule("rev")
def _rev(graph: Graph, out: Any, x: Value, *, dimensions: Sequence[int]) -> Value:
    return flip(graph, x, dimensions)


@rule("slice")
def _slice(
    graph: Graph, out: Any, x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Any
) -> Value:
    return cut(graph, x, start_indices, limit_indices, strides)


@rule("split")
def _split(graph: Graph, out: Any, x: Value, *, sizes: Shape, axis: int) -> list[Value]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [cut_axis(graph, x, axis, start, stop) for start, stop in bounds]


@rule("unstack")
def _unstack(graph: Graph, out: Any, x: Value, *, axis: int) -> list[Value]:
    return [graph.op("Gather", x, graph.count(i), axis=axis) for i in range(x.shape[axis])]


@rule("concatenate")
def _concatenate(graph: Graph, out: Any, *parts: Value, dimension: int) -> Value:
    filled = [part for part in parts if part.shape[dimension] != 0] or parts[:1]
    return graph.op("Concat", *filled, axis=dimension) if len(filled) > 1 else filled[0]


@rule("stack")
def _stack(graph: Graph, out: Any, *parts: Value, axis: int) -> Value:
    rows = [graph.op("Unsqueeze", part, graph.vector([axis])) for part in parts]
    return graph.op("Concat", *rows, axis=axis)


@rule("tile")
def _tile(graph: Graph, out: Any, x: Value, *, reps: Shape) -> Value:
    return graph.op("Tile", graph.widened(x), graph.vector(reps))


@rule("pad")
def _pad(
    graph: Graph, out: Any, x: Value, fill: Value, *, padding_config: Sequence[Shape]
) -> Value:
    edges = []
    for axis, (low, high, between) in enumerate(padding_config):
        if between != 0 and x.shape[axis] != 0:
            # Each element gets a row of its own, which is padded. The last row's padding is extra.
            before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
            rows = reshape(graph, x, (*before, 1, *after))
            gaps = [(0, between if i == axis + 1 else 0) for i in range(rows.ndim)]
            spread = (*before[:-1], before[-1] * (between + 1), *after)
            x, high = reshape(graph, pad(graph, rows, fill, gaps), spread), high - between
        edges.append((low, high))
    return pad(graph, x, fill, edges)


@rule("iota")
def _iota(graph: Graph, out: Any, *, dimension: int, **_: Any) -> Value:
    size = out.shape[dimension]
    numbers = graph.op("Range", graph.count(0), graph.count(size), graph.count(1), shape=(size,))
    shape = tuple(size if axis == dimension else 1 for axis in range(out.ndim))
    return expand(graph, reshape(graph, graph.cast(numbers, out.dtype), shape), out.shape)


@rule("empty", "empty2")
def _empty(graph: Graph, out: Any, **_: Any) -> Value:
    return expand(graph, graph.scalar(0, out.dtype), out.shape)


@rule("dim_as_value")
def _size(graph: Graph, out: Any, *, dim: Size) -> Value:
    return graph.count(dim)


@rule("copy", "device_put", "name", "optimization_barrier", "stage", "stop_gradient")
@rule("mesh_cast", "reshard", "sharding_constraint")
def _identity(graph: Graph, out: Any, *inputs: Value, **_: Any) -> list[Value]:
    return list(inputs)
