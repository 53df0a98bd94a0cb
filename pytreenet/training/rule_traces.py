"""What an optax rule computes, read from its jaxpr. `blocks.py` chooses a view by that."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Literal

from pytreenet.training import rules

T = TypeVar("T")


class Trace(NamedTuple):
    """A rule's update. `inputs` and `outputs` have the path of each of the jaxpr's."""

    jaxpr: Any
    inputs: list[Any]
    outputs: list[Any]


def trace_rule(tx: Any, parameters: Any, disputed: frozenset[str] = frozenset()) -> Trace | None:
    """The update for parameters of these shapes, or None if the rule cannot take them.

    A user's rule may miss a keyword, or refuse one. We then try again with that keyword
    `disputed`: it gets a number if it was missing, and is left out otherwise.
    """

    def loss_of(parameters: Any) -> Any:
        return sum(jnp.sum(jnp.abs(leaf) ** 2) for leaf in jax.tree.leaves(parameters))

    def update(grads: Any, state: Any, parameters: Any) -> Any:
        extra = rules.loss_keywords(tx, state, jnp.ones(()), loss_of)
        extra = {key: extra.get(key, jnp.ones(())) for key in extra.keys() ^ disputed}
        if rules.searches_a_line(state):
            extra["grad"] = grads
        if rules.needs_gradient_per_example(state):
            grads = jax.tree.map(lambda grad: grad[None], grads)
        updates, state = tx.update(grads, state, parameters, **extra)
        return optax.apply_updates(parameters, updates), state

    try:
        inputs = parameters, jax.eval_shape(tx.init, parameters), parameters
        traced, outputs = jax.make_jaxpr(update, return_shape=True)(*inputs)
    except Exception as error:  # A rule can fail in any way. A real step will show how.
        if not (isinstance(error, KeyError) or "keyword" in str(error)):
            return None
        named = set(re.findall(r"'(\w+)'", str(error))) - disputed
        return trace_rule(tx, parameters, disputed | named) if named else None
    if _shapes(outputs[0]) != _shapes(parameters):
        return None
    return Trace(traced.jaxpr, _paths(inputs), _paths(outputs))


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _paths(tree: Any) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


def _interpret(
    jaxpr: Any,
    inputs: Sequence[T],
    constant: Callable[[Any], T],
    operation: Callable[[str, Any, list[T]], T],
) -> list[T]:
    """Run a jaxpr on stand-ins for its arrays, also through its calls and its conditionals.

    `constant` gets a literal's value, or None for a captured array. `operation` gets a primitive's
    name, the type of its first result, and its operands.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> T:
        if isinstance(var, Literal):
            return constant(var.val)
        if var in values:
            return values[var]
        return constant(None if var.aval.shape else "a scalar")

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [read(var) for var in eqn.invars]
        if name in ("jit", "custom_jvp_call"):
            inner = eqn.params["jaxpr" if name == "jit" else "call_jaxpr"]
            results = _interpret(inner, operands, constant, operation)
        elif name == "cond":
            index, *operands = operands
            cases = [_interpret(b, operands, constant, operation) for b in eqn.params["branches"]]
            choices = zip(eqn.outvars, *cases, strict=True)
            results = [operation("select_n", var.aval, [index, *each]) for var, *each in choices]
        else:
            results = [operation(name, var.aval, operands) for var in eqn.outvars[:1]]
            results *= len(eqn.outvars)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def formulas(trace: Trace) -> list[int]:
    """A hash of the formula of each output, in which shapes play no part.

    Two inputs with one path, which are two blocks of one parameter, are one symbol.
    """

    def operation(name: str, result: Any, operands: list[int]) -> int:
        changes_no_value = name in ("broadcast_in_dim", "convert_element_type")
        return operands[0] if changes_no_value else hash((name, *operands))

    numbers: dict[str, int] = {}
    symbols = [
        numbers.setdefault(jax.tree_util.keystr(path), len(numbers)) for path in trace.inputs
    ]
    return _interpret(trace.jaxpr, symbols, lambda value: hash(str(value)), operation)


def treats_blocks_alike(trace: Trace) -> bool:
    """Whether all outputs with one path have one formula."""
    paths = [jax.tree_util.keystr(path) for path in trace.outputs]
    return len(set(zip(paths, formulas(trace), strict=True))) == len(set(paths))


def reads_positions(trace: Trace) -> bool:
    """Whether the rule picks rows of an array, or has a table with a value for each."""

    def operation(name: str, result: Any, operands: list[bool]) -> bool:
        return any(operands) or name.startswith(("iota", "scatter", "dynamic_update_slice"))

    def is_table(value: Any) -> bool:
        return value is None or jnp.ndim(value) > 0

    return any(_interpret(trace.jaxpr, [False] * len(trace.inputs), is_table, operation))


# fmt: off
_ELEMENTWISE = {
    "abs", "add", "add_any", "and", "atan2", "cbrt", "ceil", "clamp", "complex", "conj",
    "convert_element_type", "copy", "cos", "div", "eq", "erf", "exp", "exp2", "expm1", "floor",
    "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max",
    "min", "mul", "ne", "neg", "not", "or", "pow", "real", "reduce_precision", "rem", "round",
    "rsqrt", "select_n", "sharding_constraint", "sign", "sin", "sqrt", "square", "stop_gradient",
    "sub", "tanh", "xor",
}
# fmt: on
_REDUCTIONS = {"reduce_sum", "reduce_and", "reduce_or"}
_GATHERING_FLAGS = {"and", "or", "broadcast_in_dim", "concatenate", "stack"}


class _Origin(NamedTuple):
    """The parameters that a value was computed from, and in which way."""

    names: frozenset[Hashable] = frozenset()
    is_total: bool = False  # whether it is a sum, or an `any` or `all`, over those whole arrays
    mixes_blocks: bool = False


def is_blind_to_blocks(trace: Trace, shapes: dict[str, Any], stacked: Collection[str]) -> bool:
    """Whether it makes no difference to the rule where one block of a stack ends.

    That is so if it works element by element, apart from totals over several parameters. The norm
    of all gradients is such a total. The norm of one stacked array is not, since it mixes blocks.
    """

    def operation(name: str, result: Any, operands: list[_Origin]) -> _Origin:
        if any(each.mixes_blocks for each in operands):
            return _Origin(mixes_blocks=True)
        is_flag = result.dtype == bool
        gathers = name in ("add", "convert_element_type") or (is_flag and name in _GATHERING_FLAGS)
        has_only_totals = all(each.is_total for each in operands if each.names)
        if result.shape == () and name in _REDUCTIONS:
            return _Origin(operands[0].names, is_total=True)
        if gathers and has_only_totals and (is_flag or result.shape == ()):
            return _Origin(frozenset().union(*(each.names for each in operands)), is_total=True)

        names: frozenset[Hashable] = frozenset()
        for each in operands:
            if each.is_total and len(each.names) != 1:
                continue  # All blocks share this number, as plain layers would.
            if not each.names.isdisjoint(stacked) and (each.is_total or name not in _ELEMENTWISE):
                return _Origin(mixes_blocks=True)
            names |= each.names
        return _Origin(names)

    inputs = []
    for path, var in zip(trace.inputs, trace.jaxpr.invars, strict=True):
        names = [step.key for step in path if getattr(step, "key", None) in shapes][-1:]
        is_total = any(var.aval.shape != shapes[name].shape for name in names)
        inputs.append(_Origin(frozenset(names), is_total))
    outputs = _interpret(trace.jaxpr, inputs, lambda _: _Origin(), operation)
    return not any(each.mixes_blocks for each in outputs)
