"""A loss or a metric in a form that adds up over batches, so that no cut of the data changes it.

Means do not add up, but their numerators and divisors do. So we keep a value as a formula and the
sums that the formula reads. `0.5 * F.cross_entropy(...)` on a batch of 8, whose 5 kept labels have
losses that add up to 7, is

    {"number 0.5; sum 0; sum 1; div 1 2; mul 0 3": (7.0, 5.0, 8.0)}

Each step of a formula names an operation, and then the earlier steps that are its operands. The
tallies of two batches are added sum by sum, and the formula then gives the value on both together.

A tally has several formulas only if the loss computes differently on some batches. Each of them
then counts by its last sum, which is the divisor of a plain mean and otherwise the examples.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tally = dict[str, tuple[Any, ...]]

PLAIN_MEAN = "sum 0; sum 1; div 0 1"

# The operations of a formula have the names of JAX's primitives. NumPy has these under the name on
# the right, and so does jax.numpy.
_FUNCTION_NAMES = {
    "abs": "abs",
    "add": "add",
    "div": "divide",
    "eq": "equal",
    "exp": "exp",
    "exp2": "exp2",
    "expm1": "expm1",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "log": "log",
    "log1p": "log1p",
    "lt": "less",
    "max": "maximum",
    "min": "minimum",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "pow": "power",
    "sqrt": "sqrt",
    "square": "square",
    "sub": "subtract",
    "tanh": "tanh",
}
OPERATIONS = {*_FUNCTION_NAMES, "logistic", "rsqrt", "select_n", "stop_gradient"}


def scalar_function(operation: str, numpy: ModuleType) -> Callable[..., Any]:
    if operation == "select_n":
        return lambda which, if_false, if_true: numpy.where(which, if_true, if_false)
    if operation == "logistic":
        return lambda x: (1 + numpy.tanh(x / 2)) / 2
    if operation == "rsqrt":
        return lambda x: 1 / numpy.sqrt(x)
    if operation == "stop_gradient":
        return jax.lax.stop_gradient if numpy is jnp else np.asarray
    function: Callable[..., Any] = getattr(numpy, _FUNCTION_NAMES[operation])
    return function


def _steps(formula: str) -> list[list[str]]:
    return [step.split() for step in formula.split("; ")]


def _results(formula: str, sums: tuple[Any, ...], numpy: ModuleType) -> list[Any]:
    """The result of each step. A comparison gives 0.0 or 1.0, so that all of them are floats."""
    results: list[Any] = []
    for operation, *arguments in _steps(formula):
        if operation == "sum":
            result = sums[int(arguments[0])]
        elif operation == "number":
            result = float(arguments[0])
        else:
            result = scalar_function(operation, numpy)(*(results[int(step)] for step in arguments))
        results.append(result * 1.0)
    return results


def value_of(tally: Tally, numpy: ModuleType = jnp) -> Any:
    """The value that a tally stands for. It is NaN for a mean over nothing."""
    values = [_results(formula, sums, numpy)[-1] for formula, sums in tally.items()]
    if len(values) == 1:
        return values[0]
    weights = [sums[-1] for sums in tally.values()]
    pairs = zip(values, weights, strict=True)
    total = sum(numpy.where(weight == 0, 0, value) * weight for value, weight in pairs)
    return total / sum(weights)


def added(first: Tally, second: Tally) -> Tally:
    """The tally of two batches together."""
    both = {**first, **second}
    for formula in first.keys() & second.keys():
        both[formula] = tuple(map(operator.add, first[formula], second[formula]))
    return both


def tally_of_sum(first: Tally, second: Tally) -> Tally:
    """The tally of the sum of two values of one batch."""
    (left, left_sums), (right, right_sums) = _as_one_formula(first), _as_one_formula(second)
    offset, steps = len(_steps(left)), [left]
    for operation, *arguments in _steps(right):
        if operation != "number":
            shift = len(left_sums) if operation == "sum" else offset
            arguments = [str(int(argument) + shift) for argument in arguments]
        steps.append(" ".join([operation, *arguments]))
    steps.append(f"add {offset - 1} {offset + len(_steps(right)) - 1}")
    return {"; ".join(steps): (*left_sums, *right_sums)}


def _as_one_formula(tally: Tally) -> tuple[str, tuple[Any, ...]]:
    if len(tally) == 1:
        return next(iter(tally.items()))
    weight = sum(sums[-1] for sums in tally.values())
    return PLAIN_MEAN, (value_of(tally) * weight, weight)


def has_mean_of_nothing(tally: Tally) -> bool:
    """Whether a formula divides zero by zero, as when all of a batch's labels are ignored."""
    for formula, sums in _in_float64(tally).items():
        with np.errstate(all="ignore"):
            results = _results(formula, sums, np)
        for operation, *operands in _steps(formula):
            if operation == "div":
                total, divisor = (results[int(step)] for step in operands)
                if np.any((total == 0) & (divisor == 0)):
                    return True
    return False


def on_host(value: Any) -> Any:
    """A float, or for an ensemble an array with one for each member."""
    array = np.asarray(value, np.float64)
    return array if array.ndim else float(array)


def _in_float64(tally: Mapping[str, Any]) -> Tally:
    return {formula: tuple(map(on_host, sums)) for formula, sums in tally.items()}


@dataclasses.dataclass
class RunningTallies:
    """The tallies of the batches so far, by the value's name. They are on the host, in float64."""

    by_name: dict[str, Tally] = dataclasses.field(default_factory=lambda: {"loss": {}})

    def add(self, tallies: Mapping[str, Mapping[str, Any]]) -> None:
        for name, tally in tallies.items():
            self.by_name[name] = added(self.by_name.get(name, {}), _in_float64(tally))

    def result(self) -> dict[str, Any]:
        """The value for each name, or NaN where nothing has counted."""
        with np.errstate(all="ignore"):
            return {
                name: on_host(value_of(tally, np) if tally else np.nan)
                for name, tally in self.by_name.items()
            }

    def as_plain_means(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A sum and a divisor for each name, whose quotient is its result."""
        totals, divisors = {}, {}
        for name, result in self.result().items():
            tally = self.by_name[name]
            if list(tally) == [PLAIN_MEAN]:
                totals[name], divisors[name] = tally[PLAIN_MEAN]
            else:
                divisors[name] = sum(sums[-1] for sums in tally.values())
                totals[name] = on_host(np.where(divisors[name], result, 0) * divisors[name])
        return totals, divisors
