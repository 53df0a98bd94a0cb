"""Following how a loss and its metrics are computed.

We trace the user's function to a jaxpr, and run that one equation at a time. The program that
comes out is the same, but on the way we learn which scalars are sums and means: see `terms.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from pytreenet._base import MEAN_SCOPE, SUM_SCOPE, is_readable, is_traced
from pytreenet.training import terms
from pytreenet.training.batch_axis import Batch
from pytreenet.training.tally import OPERATIONS, scalar_function
from pytreenet.training.terms import Kind, Term

T = TypeVar("T")

Values = dict[str, jax.Array]

# This takes a batch, and gives scalars by name and any other result.
Measure = Callable[[Batch], tuple[Values, T]]

_MOST_AXES = 8

# These leave a single number as it is.
_KEEPS_A_NUMBER = {"broadcast_in_dim", "copy", "copy_p", "reduce_sum", "reshape", "squeeze"}


def follow(measure: Measure[T], batch: Batch) -> tuple[dict[str, Term], T]:
    """`measure(batch)`, with a term in the place of each value."""
    names: list[str] = []
    structures = []

    def flat_measure(batch: Batch) -> list[Any]:
        values, other = measure(batch)
        leaves, structure = jax.tree.flatten(other)
        names.extend(values)
        structures.append(structure)
        return [*values.values(), *leaves]

    jaxpr = jax.make_jaxpr(flat_measure)(batch)
    # A scalar in a batch belongs to all examples.
    inputs = [Term(x, Kind.UNKNOWN if np.ndim(x) else Kind.FIXED) for x in jax.tree.leaves(batch)]
    outputs = _run(jaxpr, inputs)
    other = jax.tree.unflatten(structures[0], [term.value for term in outputs[len(names) :]])
    return dict(zip(names, outputs, strict=False)), other


def _run(closed_jaxpr: Any, inputs: Sequence[Term]) -> list[Term]:
    jaxpr = closed_jaxpr.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, map(_constant, closed_jaxpr.consts), strict=True))

    def read(variable: Any) -> Term:
        return _constant(variable.val) if isinstance(variable, Literal) else known[variable]

    for equation in jaxpr.eqns:
        source = equation.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=name_stack):
            results = _run_equation(equation, [read(variable) for variable in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _constant(value: Any) -> Term:
    if not is_traced(value) and np.ndim(value) == 0 and _is_number(value):
        return terms.number(value)
    if _is_short_vector(value) and _is_number(value):
        return Term(value, Kind.FIXED, origin=np.asarray(value).tobytes())  # It may be a shape.
    return Term(value, Kind.FIXED, origin=np.shape(value))


def _is_short_vector(value: Any) -> bool:
    return np.ndim(value) == 1 and len(value) <= _MOST_AXES and is_readable(value)


def _are_fixed(operands: Sequence[Term]) -> bool:
    return all(operand.kind is Kind.FIXED for operand in operands)


def _is_number(value: Any) -> bool:
    """It may also be a key, or the gradient of an integer."""
    dtype = jax.typeof(value).dtype
    return bool(jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, jnp.bool_))


def _run_equation(equation: JaxprEqn, operands: list[Term]) -> list[Term]:
    primitive = equation.primitive
    shapes = [getattr(variable.aval, "shape", None) for variable in equation.outvars]
    if primitive.name == "jit" and () in shapes:  # The loss may be jitted, as much of jnp is.
        return _run(equation.params["jaxpr"], operands)

    with equation.ctx.manager:
        values = [operand.value for operand in operands]
        result = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    results = result if primitive.multiple_results else [result]

    if not primitive.multiple_results and (term := _known_term(equation, result, operands)):
        return [term]
    if _are_fixed(operands):
        origin = hash((primitive.name, *shapes, *(operand.origin for operand in operands)))
        return [Term(value, Kind.FIXED, origin=origin) for value in results]
    return [Term(value, Kind.UNKNOWN) for value in results]


def _known_term(equation: JaxprEqn, value: Any, operands: list[Term]) -> Term | None:
    """The term for an equation's result, if there is more to say than whether it is FIXED."""
    if not operands or np.ndim(value) > 1 or not _is_number(value) or jnp.iscomplexobj(value):
        return None
    operation, first = equation.primitive.name, operands[0]
    if _keeps_numbers(operation, value, first):
        return _with_value(first, value)
    if any(operand.elements for operand in operands) or operation == "stack":
        if operation == "slice" and first.elements:
            (start,), (stop,) = equation.params["start_indices"], equation.params["limit_indices"]
            (stride,) = equation.params["strides"] or (1,)
            return _stacked(value, first.elements[start:stop:stride])
        return _term_of_vectors(operation, value, operands)
    if np.ndim(value) > 0:
        return None

    scopes = str(equation.source_info.name_stack)
    if operation == "div" and MEAN_SCOPE in scopes:
        return terms.declared_mean(value, *operands)
    if any(np.ndim(operand.value) for operand in operands):
        is_sum = operation in ("reduce_sum", "dot_general") and not _are_fixed(operands)
        return terms.sum_of_array(value, is_declared=SUM_SCOPE in scopes) if is_sum else None
    if operation == "integer_pow":
        return terms.scalar_term(value, "pow", [first, terms.number(equation.params["y"])])
    is_integer_division = operation in ("div", "pow") and not _is_float(value)
    is_many_way_choice = operation == "select_n" and len(operands) != 3
    if is_integer_division or is_many_way_choice:
        return None
    return terms.scalar_term(value, operation, operands)


def _keeps_numbers(operation: str, value: Any, operand: Term) -> bool:
    """Whether the result holds the same scalar, or stacked scalars, as the operand."""
    if np.ndim(operand.value) > 0 and not operand.elements:
        return False
    if operation == "convert_element_type":
        return _is_float(value) or not _is_float(operand.value)
    return operation in _KEEPS_A_NUMBER and np.size(value) == np.size(operand.value)


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(value).dtype, jnp.floating))


def _with_value(term: Term, value: Any) -> Term:
    """The same scalars in another dtype, or with an axis of length one added or taken away."""
    scalars = term.elements or (term,)
    if np.ndim(value) == 0:
        return dataclasses.replace(scalars[0], value=value)
    return _stacked(value, scalars)


# A loss of several terms is often written as `(weights * jnp.stack(losses)).sum()`.


def _term_of_vectors(operation: str, value: Any, operands: list[Term]) -> Term | None:
    if operation == "stack":
        return _stacked(value, operands)
    if _are_fixed(operands) or not all(map(_has_known_scalars, operands)):
        return None
    if operation == "concatenate":
        return _stacked(value, [scalar for each in operands for scalar in _scalars(each)])
    if operation == "reduce_sum" and np.ndim(value) == 0:
        return _total(value, _scalars(operands[0]))
    if operation == "dot_general" and np.ndim(value) == 0:
        return _total(value, _elementwise("mul", operands))
    if operation in OPERATIONS and _is_float(value):
        return _stacked(value, _elementwise(operation, operands))
    return None


def _has_known_scalars(term: Term) -> bool:
    is_fixed_vector = np.ndim(term.value) == 1 and term.kind is Kind.FIXED
    return np.ndim(term.value) == 0 or is_fixed_vector or bool(term.elements)


def _stacked(value: Any, scalars: Sequence[Term]) -> Term:
    if _are_fixed(scalars):
        origin = hash(tuple(scalar.origin for scalar in scalars))
        return Term(value, Kind.FIXED, origin=origin, elements=tuple(scalars))
    return Term(value, Kind.UNKNOWN, elements=tuple(scalars))


def _scalars(vector: Term) -> Sequence[Term]:
    return vector.elements or [dataclasses.replace(vector, value=each) for each in vector.value]


def _elementwise(operation: str, operands: Sequence[Term]) -> list[Term]:
    length = max(np.size(operand.value) for operand in operands)
    columns = [_scalars(each) if np.ndim(each.value) else [each] for each in operands]
    columns = [list(column) * length if len(column) == 1 else column for column in columns]
    return [_computed(operation, row) for row in zip(*columns, strict=True)]


def _total(value: Any, scalars: Sequence[Term]) -> Term:
    total = functools.reduce(lambda *pair: _computed("add", pair), scalars)
    return dataclasses.replace(total, value=value)


def _computed(operation: str, operands: Sequence[Term]) -> Term:
    """A scalar that the user's function computes only as part of a vector."""
    value = scalar_function(operation, jnp)(*(operand.value for operand in operands))
    return terms.scalar_term(value, operation, operands)
