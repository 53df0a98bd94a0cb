"""Primitives that compute each element alone, and that ONNX has an operator for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.interop.exporting.translation.graph import Graph, Value
from pytreenet.interop.exporting.translation.interpreter import in_jax, rule
from pytreenet.interop.exporting.translation.moves import expand, unexpanded

_ARITHMETIC = {
    "add": "Add", "add_any": "Add", "sub": "Sub", "mul": "Mul", "max": "Max", "min": "Min",
    "abs": "Abs", "neg": "Neg", "sign": "Sign", "floor": "Floor", "ceil": "Ceil",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "erf": "Erf", "logistic": "Sigmoid",
    "sin": "Sin", "cos": "Cos", "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan",
    "sinh": "Sinh", "cosh": "Cosh", "tanh": "Tanh",
    "asinh": "Asinh", "acosh": "Acosh", "atanh": "Atanh",
}  # fmt: skip
_COMPARISONS = {
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}  # fmt: skip
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}


def each(
    graph: Graph, operator: str, *inputs: Value, dtype: Any = None, **attributes: Any
) -> Value:
    """An operator on inputs that broadcast. ONNX does that itself, so none is expanded first."""
    small = [unexpanded(x) for x in inputs]
    y = graph.op(operator, *small, shape=_broadcast_shape(small), dtype=dtype, **attributes)
    return expand(graph, y, _broadcast_shape(inputs))


def _broadcast_shape(inputs: Any) -> tuple[Any, ...]:
    return tuple(jnp.broadcast_shapes(*(x.shape for x in inputs)))


def _wide(graph: Graph, x: Value) -> Value:
    return expand(graph, graph.widened(unexpanded(x)), x.shape) if x.dtype.kind in "biu" else x


def _arithmetic(operator: str, graph: Graph, out: Any, *inputs: Value, **_: Any) -> Value:
    # A product may be asked for in a wider dtype than that of its factors.
    inputs = tuple(x if x.dtype == out.dtype else graph.cast(x, out.dtype) for x in inputs)
    return each(graph, operator, *(_wide(graph, x) for x in inputs))


def _comparison(operator: str, graph: Graph, out: Any, *inputs: Value) -> Value:
    return each(graph, operator, *(_wide(graph, x) for x in inputs), dtype=bool)


def _logic(operator: str, graph: Graph, out: Any, *inputs: Value) -> Value:
    if out.dtype == bool:
        return each(graph, operator, *inputs)
    return each(graph, f"Bitwise{operator}", *inputs)


_Family = tuple[dict[str, str], Callable[..., Value]]
_FAMILIES: list[_Family] = [
    (_ARITHMETIC, _arithmetic),
    (_COMPARISONS, _comparison),
    (_LOGIC, _logic),
]
for _operators, _function in _FAMILIES:
    for _primitive, _operator in _operators.items():
        rule(_primitive)(functools.partial(_function, _operator))


@rule("ne")
def _not_equal(graph: Graph, out: Any, x: Value, y: Value) -> Value:
    if x.name == y.name and jnp.issubdtype(x.dtype, jnp.floating):  # This is `jnp.isnan`.
        return each(graph, "IsNaN", x, dtype=bool)
    return each(graph, "Not", _comparison("Equal", graph, out, x, y))


@rule("select_n")
def _select(graph: Graph, out: Any, which: Value, *cases: Value) -> Value:
    chosen = _wide(graph, cases[0])
    for number, case in enumerate(cases[1:], 1):
        is_case = which
        if which.dtype != bool:
            is_case = _comparison(
                "GreaterOrEqual", graph, out, which, graph.scalar(number, which.dtype)
            )
        chosen = each(graph, "Where", is_case, _wide(graph, case), chosen, dtype=chosen.dtype)
    return expand(graph, chosen, out.shape)


@rule("clamp")
def _clamp(graph: Graph, out: Any, low: Value, x: Value, high: Value) -> Value:
    lowest, highest = unexpanded(low).known, unexpanded(high).known
    if lowest is None or highest is None or lowest.ndim or highest.ndim or not lowest <= highest:
        return _arithmetic("Min", graph, out, _arithmetic("Max", graph, out, x, low), high)
    if lowest == 0 and highest == np.inf:
        return graph.op("Relu", x)
    return graph.op("Clip", *(graph.widened(v) for v in (x, unexpanded(low), unexpanded(high))))


@rule("convert_element_type")
def _convert(graph: Graph, out: Any, x: Value, **_: Any) -> Value:
    y = unexpanded(x)
    if jnp.issubdtype(y.dtype, jnp.floating) and jnp.issubdtype(out.dtype, jnp.integer):
        y = _saturated(graph, y, out.dtype)
    elif out.dtype == jnp.bfloat16 and y.dtype != out.dtype:  # The float32 in the file is rounded.
        narrow = graph.op("Cast", y, to=out.dtype)
        y = graph.op("Cast", narrow, dtype=out.dtype, to=np.dtype(np.float32))
    elif y.dtype != out.dtype:
        y = dataclasses.replace(graph.cast(y, out.dtype), origin=None)
    return expand(graph, y, out.shape)


def _saturated(graph: Graph, x: Value, dtype: Any) -> Value:
    """A float as an integer: the nearest that fits, and 0 for NaN. ONNX leaves these open."""
    bounds = jnp.iinfo(dtype)
    x = graph.cast(x, jnp.promote_types(x.dtype, np.float32))

    def within(x: Array) -> tuple[Array, Array]:
        is_large = x >= float(bounds.max)
        return jnp.where(is_large | jnp.isnan(x), 0, jnp.maximum(x, float(bounds.min))), is_large

    fitting, is_large = in_jax(graph, within, x)
    cases = graph.cast(fitting, dtype), graph.scalar(bounds.max, dtype)
    return graph.cast(_select(graph, x, is_large, *cases), dtype)


@rule("div")
def _divide(graph: Graph, out: Any, x: Value, y: Value) -> Value:
    if jnp.issubdtype(out.dtype, jnp.floating):
        return each(graph, "Div", x, y)
    divisor = unexpanded(y).known
    if divisor is not None and divisor.all():
        return _arithmetic("Div", graph, out, x, y)
    # A runtime would stop at a division by zero, for which JAX sets all bits.
    safe, is_zero = in_jax(graph, lambda y: (jnp.where(y == 0, 1, y), y == 0), y)
    quotient = graph.cast(_arithmetic("Div", graph, out, x, safe), out.dtype)
    return _select(graph, out, is_zero, quotient, graph.constant(~np.zeros((), out.dtype)))


@rule("rem")
def _remainder(graph: Graph, out: Any, x: Value, y: Value) -> Value:
    if jnp.issubdtype(out.dtype, jnp.floating):
        return each(graph, "Mod", x, y, fmod=1)
    quotient = graph.cast(_divide(graph, out, x, y), out.dtype)
    return in_jax(graph, lambda x, y, quotient: x - y * quotient, x, y, quotient)  # type: ignore[no-any-return]


@rule("pow")
def _power(graph: Graph, out: Any, x: Value, y: Value) -> Value:
    return _arithmetic("Pow", graph, out, x, y)


@rule("rsqrt")
def _rsqrt(graph: Graph, out: Any, x: Value, **_: Any) -> Value:
    return each(graph, "Reciprocal", each(graph, "Sqrt", x))


@rule("round")
def _round(graph: Graph, out: Any, x: Value, *, rounding_method: Any) -> Value:
    even = each(graph, "Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even

    def away_from_zero(x: Array, even: Array) -> Array:
        return jnp.where(abs(x - even) == 0.5, x + 0.5 * lax.sign(x), even)

    return in_jax(graph, away_from_zero, x, even)  # type: ignore[no-any-return]


def _shift(direction: str, graph: Graph, out: Any, x: Value, by: Value) -> Value:
    """ONNX shifts only unsigned integers, and only by less than their width."""
    bits = 8 * out.dtype.itemsize
    unsigned = [graph.cast(graph.cast(v, f"uint{bits}"), f"uint{max(bits, 32)}") for v in (x, by)]
    shifted = graph.cast(each(graph, "BitShift", *unsigned, direction=direction), out.dtype)
    return in_jax(graph, lambda y, by: jnp.where((by < 0) | (by >= bits), 0, y), shifted, by)  # type: ignore[no-any-return]


rule("shift_left")(functools.partial(_shift, "LEFT"))
rule("shift_right_logical")(functools.partial(_shift, "RIGHT"))
