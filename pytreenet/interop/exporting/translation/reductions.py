"""Primitives that combine or order the elements along an axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.interop.exporting.sizes import Size
from pytreenet.interop.exporting.translation.graph import Graph, Value
from pytreenet.interop.exporting.translation.interpreter import composite, rule
from pytreenet.interop.exporting.translation.moves import expand
from pytreenet.interop.exporting.unsupported import Unsupported

_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_and": "ReduceMin",
}
_RUNNING: dict[str, Callable[[Array, Array], Array]] = {
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}


def _reduce(
    primitive: str, graph: Graph, out: Any, x: Value, *, axes: Sequence[int], **_: Any
) -> Value:
    if not axes:
        return x
    if primitive in ("reduce_or", "reduce_and"):
        if x.dtype != bool:
            raise Unsupported("on integers")
        if any(x.shape[axis] == 0 for axis in axes):
            return expand(graph, graph.scalar(primitive == "reduce_and", bool), out.shape)
    along = graph.vector(axes)
    y = graph.op(_REDUCTIONS[primitive], graph.widened(x), along, keepdims=0)
    if primitive in ("reduce_max", "reduce_min") and jnp.issubdtype(x.dtype, jnp.floating):
        # onnxruntime's maximum skips a NaN. The sum of the magnitudes is NaN only if there is one.
        total = graph.op("ReduceL1", x, along, keepdims=0)
        y = graph.op("Where", graph.op("IsNaN", total), total, y, dtype=x.dtype)
    return y


def _place(
    operator: str, graph: Graph, out: Any, x: Value, *, axes: Sequence[int], **_: Any
) -> Value:
    """The first extreme along an axis. As in JAX, a NaN wins."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = _ordered(graph, x, nan_is_largest=operator == "ArgMax")
    return graph.op(operator, graph.widened(x), dtype=np.int64, axis=axes[0], keepdims=0)


def _ordered(graph: Graph, x: Value, nan_is_largest: bool = True) -> Value:
    """Numbers in the order of x's, with a number in place of each NaN, which ONNX does not order.

    They are float64, so that there is room for NaN beyond the infinities of float32.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return graph.widened(x)
    wide, largest = graph.cast(x, np.float64), np.finfo(np.float64).max
    finite = graph.op("Clip", wide, *(graph.scalar(v, np.float64) for v in (-largest, largest)))
    nan = graph.scalar(np.inf if nan_is_largest else -np.inf, np.float64)
    return graph.op("Where", graph.op("IsNaN", x), nan, finite, dtype=np.float64)


def _running(
    combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool
) -> Array:
    """A cumulative operation for which ONNX has no operator, as a loop."""

    def step(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        is_first, so_far = carry
        so_far = jnp.where(is_first, row, combine(so_far, row))
        return (jnp.array(False), so_far), so_far

    rows = jnp.moveaxis(x, axis, 0)
    start = jnp.array(True), jnp.zeros(rows.shape[1:], x.dtype)
    return jnp.moveaxis(lax.scan(step, start, rows, reverse=reverse)[1], 0, axis)


for _primitive in _REDUCTIONS:
    rule(_primitive)(functools.partial(_reduce, _primitive))
for _primitive, _combine in _RUNNING.items():
    composite(_primitive)(functools.partial(_running, _combine))
rule("argmax")(functools.partial(_place, "ArgMax"))
rule("argmin")(functools.partial(_place, "ArgMin"))


@rule("cumsum")
def _cumsum(graph: Graph, out: Any, x: Value, *, axis: int, reverse: bool) -> Value:
    return graph.op("CumSum", graph.widened(x), graph.count(axis), reverse=int(reverse))


def _ranking(graph: Graph, x: Value, count: Size, axis: int, largest: bool) -> Value:
    """The places of the `count` largest or smallest elements. Equal ones keep their order."""
    inputs = _ordered(graph, x), graph.vector([count])
    _, places = graph.node("TopK", inputs, 2, axis=axis, largest=int(largest))
    return Value(places, x.shape, np.dtype(np.int64))


@rule("top_k")
def _top_k(graph: Graph, out: Any, x: Value, *, k: Size, axis: int = -1, **_: Any) -> list[Value]:
    places = _ranking(graph, x, k, axis, largest=True)
    return [graph.op("GatherElements", x, places, axis=axis), places]


@rule("sort")
def _sort(
    graph: Graph, out: Any, *arrays: Value, dimension: int, num_keys: int, **_: Any
) -> list[Value]:
    """A stable sort by each key in turn, from the last key to the first."""
    for key in reversed(range(num_keys)):
        places = _ranking(graph, arrays[key], out.shape[dimension], dimension, largest=False)
        arrays = tuple(graph.op("GatherElements", x, places, axis=dimension) for x in arrays)
    return list(arrays)


@composite("lt_to")
def _sorts_before(x: Array, y: Array) -> Array:
    """`x < y` in the order of a sort, which `searchsorted` uses."""
    return (x < y) | (jnp.isnan(y) & ~jnp.isnan(x))


@composite("le_to")
def _sorts_no_later(x: Array, y: Array) -> Array:
    return (x <= y) | jnp.isnan(y)


@composite("eq_to")
def _sorts_alike(x: Array, y: Array) -> Array:
    return (x == y) | (jnp.isnan(x) & jnp.isnan(y))
