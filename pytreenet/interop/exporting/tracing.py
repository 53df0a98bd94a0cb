"""Tracing the model on symbolic sizes.

Python cannot decide `t <= 1024` for a symbolic `t`, and JAX raises an error that quotes the
comparison. The side that the example takes then becomes a *limit*, and the model is traced again.
A file refuses sizes outside its limits.
"""

import dataclasses
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pytreenet import kernels
from pytreenet.interop.exporting.call import Call, named_outputs
from pytreenet.interop.exporting.free_axes import FreeAxes
from pytreenet.interop.exporting.sizes import evaluate

_MOST_BYTES = 2**31 - 2**24  # Both formats count bytes in 31 bits, and the operations need some.
_MOST_LIMITS = 64
_COMPARISON = re.compile(r"comparison '([^']+)' ([<>]=?) '([^']+)' is inconclusive")
_SMALLER_OR_LARGER = re.compile(r"\b(?:min|max)\(")
_HOLDS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Limit(NamedTuple):
    """Says that `low <= high`."""

    low: str
    high: str

    def __str__(self) -> str:
        return f"{self.low} <= {self.high}"

    def holds(self, values: dict[str, int]) -> bool:
        return evaluate(self.low, values) <= evaluate(self.high, values)


@dataclasses.dataclass(frozen=True)
class Program:
    """The traced model. `jaxpr` takes the call's inputs, and gives the outputs named `outputs`.

    `places` has the structure of the model's output, with each array's place in `outputs`.
    """

    jaxpr: Any
    inputs: list[jax.ShapeDtypeStruct]
    outputs: list[str]
    places: Any
    limits: list[Limit]

    def require_room(self) -> None:
        """Raise if the weights are more than the format of either kind of file can hold."""
        size = sum(array.nbytes for array in self.weights())
        if size > _MOST_BYTES:
            raise ValueError(
                f"The weights take {size / 1e9:.2f} GB, and a file holds at most "
                f"{_MOST_BYTES / 1e9:.2f} GB. Export model.half(), or each part of the model alone."
            )

    def weights(self) -> list[Any]:
        """The arrays that the program holds. Newer JAX keeps them in the equations."""
        variables = (v for each in equations(self.jaxpr.jaxpr) for v in each.invars)
        arrays = [*self.jaxpr.consts, *(v.val for v in variables if isinstance(v, Literal))]
        return list({id(array): array for array in arrays if np.ndim(array)}.values())

    def is_narrow(self) -> bool:
        """Whether it computes anything in 16 bits, or fewer."""
        variables = (v for each in equations(self.jaxpr.jaxpr) for v in each.outvars)
        dtypes = {getattr(v.aval, "dtype", bool) for v in variables}
        return any(jnp.issubdtype(d, jnp.floating) and d.itemsize < 4 for d in dtypes)  # type: ignore[union-attr]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, also those in calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def trace(call: Call, axes: FreeAxes) -> Program:
    """The model's program for all sizes that take the example's way through its Python code."""
    limits: list[Limit] = []
    while True:
        scope = jax.export.SymbolicScope([str(limit) for limit in limits])
        inputs = [
            jax.ShapeDtypeStruct(
                jax.export.symbolic_shape(", ".join(shape), scope=scope), each.example.dtype
            )
            for each, shape in zip(call.inputs, axes.shapes, strict=True)
        ]
        try:
            return program_of(lambda arrays: call.run(call.module, arrays), inputs, limits)
        except Exception as error:
            limit = next((x for x in _limits_in(str(error), axes.example) if x not in limits), None)
            if limit is None or len(limits) == _MOST_LIMITS:
                error.add_note(_advice(call, axes))
                raise
            limits.append(limit)


def program_of(
    run: Callable[[Sequence[Any]], Any], inputs: list[jax.ShapeDtypeStruct], limits: list[Limit]
) -> Program:
    """Trace `run(arrays)`, with none of our primitives."""
    names: list[str] = []
    places = None

    def flat(*arrays: Any) -> list[Any]:
        nonlocal places
        outputs, places = named_outputs(run(arrays))
        names.extend(outputs)
        return list(outputs.values())

    with kernels.use_portable():
        # `lojax` spells out the functions that JAX keeps as one step, such as `searchsorted`.
        jaxpr = jax.jit(flat).trace(*inputs).lojax.jaxpr
    return Program(jaxpr, inputs, names, places, limits)


def _limits_in(message: str, example: dict[str, int]) -> Iterator[Limit]:
    """The limits that hold for the example, and that might get the trace past this error."""
    if found := _COMPARISON.search(message):
        left, relation, right = found.groups()
        holds = _HOLDS[relation](evaluate(left, example), evaluate(right, example))
        low, high = (left, right) if holds == relation.startswith("<") else (right, left)
        is_strict = holds != relation.endswith("=")
        if not is_strict:
            yield Limit(low, high)
        elif high.isdigit():
            yield Limit(low, str(int(high) - 1))
        else:
            yield Limit(str(int(low) + 1) if low.isdigit() else f"{low} + 1", high)
        return
    # A slice such as `table[:t]` has the size `min(t, 512)`, which then fits no axis of size `t`.
    for found in _SMALLER_OR_LARGER.finditer(message):
        pair = _arguments(message[found.end() :])
        try:
            (_, low), (_, high) = sorted(
                ((evaluate(size, example), size.isdigit()), size) for size in pair
            )
        except (ValueError, SyntaxError, KeyError):  # This `min(` was no part of a size.
            continue
        yield Limit(low, high)


def _arguments(text: str) -> list[str]:
    """For "a, f(b, c)) and more", the arguments before the bracket closes: "a" and "f(b, c)"."""
    arguments, depth = [""], 0
    for character in text:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if depth < 0:
            break
        if character == "," and depth == 0:
            arguments.append("")
        else:
            arguments[-1] += character
    return [each.strip() for each in arguments]


def _advice(call: Call, axes: FreeAxes) -> str:
    pairs = zip(call.inputs, axes.shapes, strict=True)
    shapes = ", ".join(f"{each.name} as ({', '.join(shape)})" for each, shape in pairs)
    return (
        f"export traced the model with {shapes}. A free size is no Python int, so it cannot go to "
        'len, range or NumPy. To keep an axis at the size of the example, write "_" for it in '
        'shapes=. If the batch is a later axis, as in a recurrent state, write "_, batch".'
    )
