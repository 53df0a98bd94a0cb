"""A formula of several arrays, element by element, in one pass that ignores their shape."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from pytreenet.kernels.llvm import functions
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Vector, ceil_div

_ELEMENTS_IN_A_TASK = 16_384


def _square(x: Any) -> Any:
    return x * x


# The keys are the names of JAX's primitives. The functions work on arrays and on vectors alike.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "square": _square,
}
ON_ARRAYS = _ARITHMETIC | {"sqrt": lax.sqrt, "rsqrt": lax.rsqrt}
_ON_VECTORS = _ARITHMETIC | {"sqrt": functions.sqrt, "rsqrt": lambda x: 1.0 / functions.sqrt(x)}


@dataclass(frozen=True)
class Formula:
    """Values are numbered: first the inputs, and then the value of each term in turn.

    A term is an operation's name and the numbers of its operands. A result is the number of its
    value, and that of an input whose memory it may take over, or None.
    """

    terms: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[tuple[int, int | None], ...]

    def evaluate(self, inputs: Sequence[Any], operations: dict[str, Callable[..., Any]]) -> Any:
        values = list(inputs)
        for name, operands in self.terms:
            values.append(operations[name](*(values[number] for number in operands)))
        return [values[number] for number, _ in self.results]


def _division_by(scalars: Sequence[Vector]) -> Callable[[Vector, Vector], Vector]:
    """Division is slow, so a product with the reciprocal stands in for that by one of `scalars`.

    XLA does the same to the formula in JAX.
    """
    reciprocals = {scalar.name: 1.0 / scalar for scalar in scalars}
    return lambda x, y: x * reciprocals[y.name] if y.name in reciprocals else x / y


def elementwise(p: Program, *inputs: Buffer, formula: Formula) -> None:
    """The formula's results. Each input is a scalar, or an array with the shape of the results."""
    array = next(each for each in inputs if each.shape)
    results = [
        p.output(array.shape, reuse=None if old is None else inputs[old])
        for _, old in formula.results
    ]
    cycles = 2 * len(formula.terms) * array.size / p.width
    with p.tasks(ceil_div(array.size, _ELEMENTS_IN_A_TASK), cycles=cycles) as (task,):
        scalars = {number: x.broadcast() for number, x in enumerate(inputs) if not x.shape}
        operations = _ON_VECTORS | {"div": _division_by([*scalars.values()])}
        for first, length in p.block(task, array.size, _ELEMENTS_IN_A_TASK):
            for at, lanes in p.blocks(length, p.width):
                values = [
                    x.load(first + at, lanes) if x.shape else scalars[number]
                    for number, x in enumerate(inputs)
                ]
                found = formula.evaluate(values, operations)
                for result, value in zip(results, found, strict=True):
                    result.store(first + at, value, lanes)
