"""Walking a jaxpr, and the table of rules that turn its primitives into nodes.

A rule is `rule(graph, out, *inputs, **params)`. `out` is the type of the primitive's first output,
and the rule returns a `Value`, or a list of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from pytreenet.interop.exporting.translation.graph import Graph, Value
from pytreenet.interop.exporting.unsupported import Unsupported, blaming

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(*primitives: str) -> Callable[[F], F]:
    """Register a function as the rule of these primitives."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def composite(*primitives: str) -> Callable[[F], F]:
    """Register a JAX function of `(*inputs, **params)` that computes these primitives by others."""

    def register(function: F) -> F:
        def apply(graph: Graph, out: Any, *inputs: Value, **params: Any) -> Any:
            return in_jax(graph, functools.partial(function, **params), *inputs)

        rule(*primitives)(apply)
        return function

    return register


def in_jax(graph: Graph, function: Callable[..., Any], *inputs: Value) -> Any:
    """Add the nodes that compute a JAX function. Each array of its output becomes a `Value`."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        jaxpr, output = jax.make_jaxpr(function, return_shape=True)(*types)
    return jax.tree.unflatten(jax.tree.structure(output), translate(graph, jaxpr, inputs))


def translate(graph: Graph, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
    """Add the nodes that compute a jaxpr, which may be closed over constants."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    stored = dict(zip(jaxpr.constvars, constants, strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return graph.constant(_array_of(variable))
        return values[variable] if variable in values else graph.constant(stored[variable])

    for equation in _needed_equations(jaxpr):
        with blaming(equation):
            apply = _rule_for(equation)
            types = [variable.aval for variable in equation.outvars]
            found = apply(graph, types[0], *map(read, equation.invars), **equation.params)
        results = [found] if isinstance(found, Value) else found
        for variable, kind, result in zip(equation.outvars, types, results, strict=True):
            values[variable] = dataclasses.replace(graph.cast(result, kind.dtype), shape=kind.shape)
    return [read(variable) for variable in jaxpr.outvars]


def _array_of(literal: Any) -> Any:
    """The literal's own array, whose `id` may tell a weight's name, or its number as an array."""
    return literal.val if literal.aval.ndim else np.asarray(literal.val, literal.aval.dtype)


def _needed_equations(jaxpr: Any) -> list[Any]:
    """Those that lead to an output. The others need no rule."""
    needed, kept = {id(variable) for variable in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in needed for variable in equation.outvars):
            kept.append(equation)
            needed.update(map(id, equation.invars))
    return kept[::-1]


def _rule_for(equation: Any) -> Callable[..., Any]:
    if equation.primitive.name not in RULES:
        raise Unsupported
    if equation.primitive.name == "jit":
        return RULES["jit"]  # The error names the primitive inside.
    for variable in (*equation.invars, *equation.outvars):
        if jnp.issubdtype(variable.aval.dtype, jax.dtypes.extended):
            raise Unsupported("on random keys")
        if jnp.issubdtype(variable.aval.dtype, jnp.complexfloating):
            raise Unsupported("on complex numbers")
    return RULES[equation.primitive.name]
