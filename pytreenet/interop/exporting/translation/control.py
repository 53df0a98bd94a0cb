"""Calls, which are inlined, and branches and loops, which become ONNX's `If` and `Loop`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pytreenet.interop.exporting.sizes import Size
from pytreenet.interop.exporting.translation.formulas import is_negative
from pytreenet.interop.exporting.translation.graph import Graph, Value
from pytreenet.interop.exporting.translation.interpreter import in_jax, rule, translate
from pytreenet.interop.exporting.translation.moves import expand, flip, reshape


@rule("jit", "call", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
def _call(graph: Graph, out: Any, *inputs: Value, **params: Any) -> Any:
    jaxpr = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
    if params.get("name") == "signbit" and len(inputs) == 1:  # JAX's reads the float's bits.
        return in_jax(graph, is_negative, *inputs)
    return translate(graph, jaxpr, inputs)


@rule("platform_index")
def _platform_index(graph: Graph, out: Any, *, platforms: Sequence[Any]) -> Value:
    """Choose the default of `lax.platform_dependent`, or else its branch for the CPU."""
    choices = [i for i, names in enumerate(platforms) if names is None or "cpu" in names]
    return graph.scalar(choices[-1] if choices else 0, out.dtype)


@rule("cond")
def _cond(
    graph: Graph, out: Any, index: Value, *inputs: Value, branches: Sequence[Any], **_: Any
) -> list[Value]:
    if index.known is not None:
        return translate(graph, branches[int(index.known)], inputs)

    def from_branch(number: int) -> list[Value]:
        """The outputs if the index is at least `number`."""
        if number == len(branches) - 1:
            return translate(graph, branches[number], inputs)
        with graph.inner():
            outputs = translate(graph, branches[number], inputs)
            chosen = graph.body([], outputs)
        with graph.inner():
            others = graph.body([], from_branch(number + 1))
        is_chosen = graph.op("Equal", index, graph.scalar(number, index.dtype))
        names = graph.node("If", [is_chosen], len(outputs), then_branch=chosen, else_branch=others)
        return _named(names, outputs)

    return from_branch(0)


@rule("scan")
def _scan(
    graph: Graph, out: Any, *inputs: Value, jaxpr: Any, length: Size, reverse: bool, **params: Any
) -> list[Value]:
    fixed_count, carry_count = _scan_counts(params)
    fixed, start = inputs[:fixed_count], inputs[fixed_count : fixed_count + carry_count]
    stacks = inputs[fixed_count + carry_count :]
    if length == 0:
        kinds = jaxpr.out_avals[carry_count:]
        return [*start, *(expand(graph, graph.scalar(0, y.dtype), (0, *y.shape)) for y in kinds)]

    with graph.inner():
        step, going, *carry = arguments = _loop_arguments(graph, start)
        place = graph.op("Sub", graph.count(length - 1), step) if reverse else step
        rows = [graph.op("Gather", x, place, shape=x.shape[1:], axis=0) for x in stacks]
        outputs = translate(graph, jaxpr, [*fixed, *carry, *rows])
        body = graph.body(arguments, [going, *outputs])
    loop_inputs = [graph.count(length), graph.scalar(True, bool), *start]
    names = graph.node("Loop", loop_inputs, len(outputs), body=body)
    results = _named(names[:carry_count], start)
    for name, row in zip(names[carry_count:], outputs[carry_count:], strict=True):
        stack = Value(name, (length, *row.shape), row.dtype)
        results.append(flip(graph, stack, [0]) if reverse else stack)
    return results


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are the same at each step, and how many are carried."""
    if "num_carry" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


@rule("while")
def _while(
    graph: Graph,
    out: Any,
    *inputs: Value,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Value]:
    for_test, inputs = inputs[:cond_nconsts], inputs[cond_nconsts:]
    for_body, start = inputs[:body_nconsts], inputs[body_nconsts:]

    def goes_on(carry: Sequence[Value]) -> Value:
        return translate(graph, cond_jaxpr, [*for_test, *carry])[0]

    def any_goes_on(carry: Sequence[Value]) -> Value:
        return in_jax(graph, lambda each: each.any(), goes_on(carry))  # type: ignore[no-any-return]

    with graph.inner():
        _, _, *carry = arguments = _loop_arguments(graph, start)
        outputs = translate(graph, body_jaxpr, [*for_body, *carry])
        if cond_jaxpr.out_avals[0].ndim:  # Under vmap, each member stops in its own time.
            running = goes_on(carry)
            outputs = [_where(graph, running, *pair) for pair in zip(outputs, carry, strict=True)]
        body = graph.body(arguments, [any_goes_on(outputs), *outputs])
    return _named(
        graph.node("Loop", [None, any_goes_on(start), *start], len(start), body=body), start
    )


def _where(graph: Graph, running: Value, new: Value, old: Value) -> Value:
    running = reshape(graph, running, (*running.shape, *(1,) * (new.ndim - running.ndim)))
    return in_jax(graph, jnp.where, running, new, old)  # type: ignore[no-any-return]


def _loop_arguments(graph: Graph, start: Sequence[Value]) -> list[Value]:
    """A body takes the step's number, whether the loop goes on, and the carried values."""
    carried = [graph.placeholder(x.shape, x.dtype) for x in start]
    return [graph.placeholder((), np.int64), graph.placeholder((), bool), *carried]


def _named(names: Sequence[str], like: Sequence[Value]) -> list[Value]:
    return [Value(name, x.shape, x.dtype) for name, x in zip(names, like, strict=True)]
