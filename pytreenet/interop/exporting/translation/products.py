"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

from pytreenet.interop.exporting.sizes import Shape, Size, is_fixed
from pytreenet.interop.exporting.translation.graph import Graph, Value
from pytreenet.interop.exporting.translation.interpreter import rule
from pytreenet.interop.exporting.translation.moves import (
    cut,
    flip,
    pad,
    reshape,
    transpose,
    untranspose,
)
from pytreenet.interop.exporting.unsupported import Unsupported

Edges = Sequence[tuple[Size, Size]]


@rule("dot_general")
def _dot(graph: Graph, out: Any, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    """As `(*batch, rows, depth) @ (*batch, depth, columns)`. Without a batch, x keeps its axes."""
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]
    batch, rows = _sizes(x, x_batch), _sizes(x, x_free)
    depth, columns = math.prod(_sizes(x, x_summed)), math.prod(_sizes(y, y_free))
    if batch or not rows:
        rows = (math.prod(rows),)

    x, y = (graph.widened(graph.cast(v, out.dtype)) for v in (x, y))
    x = reshape(graph, transpose(graph, x, [*x_batch, *x_free, *x_summed]), (*batch, *rows, depth))
    y = transpose(graph, y, [*y_batch, *y_summed, *y_free])
    y = reshape(graph, y, (*batch, depth, columns))
    return reshape(graph, graph.op("MatMul", x, y, shape=(*batch, *rows, columns)), out.shape)


def _sizes(x: Value, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[axis] for axis in axes)


@rule("conv_general_dilated")
def _conv(graph: Graph, out: Any, x: Value, weight: Value, **params: Any) -> Value:
    if params["batch_group_count"] != 1:
        raise Unsupported("with groups of examples")
    groups, strides = params["feature_group_count"], params["window_strides"]
    if not is_fixed(groups, *strides, *params["lhs_dilation"], *params["rhs_dilation"]):
        raise Unsupported("with a free number of groups, stride or dilation")
    x_order, weight_order, out_order = params["dimension_numbers"]
    x = transpose(graph, graph.cast(x, out.dtype), x_order)
    weight = transpose(graph, graph.cast(weight, out.dtype), weight_order)
    shape = tuple(out.shape[axis] for axis in out_order)
    attributes = {"group": groups, "dilations": params["rhs_dilation"]}
    if is_fixed(*weight.shape[2:]):
        attributes["kernel_shape"] = weight.shape[2:]

    edges, spread = params["padding"], params["lhs_dilation"]
    if max(spread) > 1 or (weight.made_by("flip") and max(strides) == 1):
        y = _conv_transpose(graph, x, weight, spread, edges, attributes)
        y = cut(graph, y, (0,) * y.ndim, y.shape, (1, 1, *strides))
    else:
        if not all(is_fixed(edge) and edge >= 0 for pair in edges for edge in pair):
            x, edges = _padded(graph, x, edges), [(0, 0)] * len(edges)
        pads = flat_edges(edges)
        y = graph.op("Conv", x, weight, shape=shape, strides=strides, pads=pads, **attributes)
    return untranspose(graph, y, out_order)


def _conv_transpose(
    graph: Graph, x: Value, weight: Value, spread: Shape, edges: Edges, attributes: dict[str, Any]
) -> Value:
    """The convolution with stride 1 of an input that has `spread - 1` zeros between its pixels.

    That is a transposed convolution with the mirrored weight. Its full result is that of padding
    by a whole window less one, so `edges` says how much to crop, or how many zeros to add.
    """
    (outputs, inputs, *kernel), groups = weight.shape, attributes["group"]
    weight = flip(graph, weight, range(2, weight.ndim))
    weight = reshape(graph, weight, (groups, outputs // groups, inputs, *kernel))
    weight = transpose(graph, weight, (0, 2, 1, *range(3, weight.ndim)))
    weight = reshape(graph, weight, (groups * inputs, outputs // groups, *kernel))

    crops, additions, size = [], [], []
    axes = zip(x.shape[2:], kernel, spread, attributes["dilations"], edges, strict=True)
    for length, taps, stride, dilation, pair in axes:
        reach = dilation * (taps - 1)
        low, high = (max(reach - edge, 0) if is_fixed(reach, edge) else 0 for edge in pair)
        crops.append((low, high))
        additions.append((pair[0] - reach + low, pair[1] - reach + high))
        size.append((length - 1) * stride + reach + 1 - low - high)
    shape, pads = (x.shape[0], outputs, *size), flat_edges(crops)
    y = graph.op("ConvTranspose", x, weight, shape=shape, strides=spread, pads=pads, **attributes)
    return _padded(graph, y, additions)


def _padded(graph: Graph, x: Value, edges: Edges) -> Value:
    return pad(graph, x, graph.scalar(0, x.dtype), [(0, 0), (0, 0), *edges])


def flat_edges(edges: Edges) -> list[int]:
    """ONNX lists all the low edges, and then all the high ones."""
    return [int(low) for low, _ in edges] + [int(high) for _, high in edges]
