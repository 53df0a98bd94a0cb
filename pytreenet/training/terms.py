"""What each scalar in a loss is, as far as the examples go: a mean, a sum, a constant.

`tracing.py` runs a loss one primitive at a time, and `scalar_term` works out what each result is
from what its operands are. For `cross_entropy(...) + 0.1 * mse_loss(...)`:

| scalar | kind | its value on the whole data |
|---|---|---|
| the cross-entropy | EXACT | the sum of all batches' totals, over the sum of their divisors |
| the squared errors' sum | SUM | |
| that sum over their number | MEAN | |
| 0.1 times that mean | MEAN | its average, in which each batch counts by its examples |
| the loss | EXACT | the first of these two values plus the second |

The average is right for a mean over the examples, and is the best that we can do for the unknown.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pytreenet.training.formulas import Step, scaled
from pytreenet.training.tally import OPERATIONS, scalar_function

_COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}

# The divisor of a masked mean is often kept from zero with one of these.
_GUARDS = {"max", "min", "select_n", *_COMPARISONS}


class Kind(enum.Enum):
    FIXED = "does not depend on the examples, as a number or a weight penalty does not"
    SUM = "is linear in sums that depend on the examples"
    MEAN = "is linear in such sums over a number"
    EXACT = "has a formula that gives its value on the whole data"
    UNKNOWN = "depends on the examples in any other way"


@dataclasses.dataclass(eq=False)
class Term:
    """A value that a loss computes, and what we know of it. An array is FIXED or UNKNOWN.

    | field | meaning |
    |---|---|
    | `exact` | the formula of an EXACT term, or of a plain number |
    | `from_sums` | if it is made of sums, the formula on the whole data's sums |
    | `as_total` | if it is linear in a loss with `reduction="sum"`, the formula that adds that up |
    | `origin` | for a FIXED term, a hash of how it was made |
    | `elements` | for a vector that was stacked from scalars, those scalars |
    """

    value: Any
    kind: Kind
    exact: Step | None = None
    from_sums: Step | None = None
    as_total: Step | None = None
    origin: Hashable = None
    elements: tuple["Term", ...] | None = None

    @property
    def may_vary(self) -> bool:
        """Whether this is FIXED, but may differ between batches, as a draw or a parameter does."""
        return self.kind is Kind.FIXED and self.exact is None

    def on_whole_data(self) -> Step:
        return self.exact or Step("averaged", value=self.value)


def number(value: Any) -> Term:
    """A number that is known while tracing."""
    if jnp.iscomplexobj(value):
        return Term(value, Kind.FIXED, origin=complex(value))
    return Term(value, Kind.FIXED, Step("number", value=float(value)), origin=repr(float(value)))


def declared_mean(value: Any, total: Term, divisor: Term) -> Term:
    """The result of `extend.loss_mean`."""
    sums = Step("summed", value=total.value), Step("summed", value=divisor.value)
    return Term(value, Kind.EXACT, Step("div", sums))


def sum_of_array(value: Any, is_declared: bool) -> Term:
    """A sum over an array that depends on the examples. `extend.loss_sum` declares its own.

    Any other sum could be a mean in disguise, as `(losses / len(losses)).sum()` is, so we add it up
    over the batches only where it is divided by another sum, or is beside a declared one.
    """
    summed = Step("summed", value=value, is_by_hand=not is_declared)
    return Term(value, Kind.SUM, from_sums=summed, as_total=summed if is_declared else None)


def fixed_term(value: Any, operation: str, operands: Sequence[Term]) -> Term:
    """The term for an operation on FIXED scalars. Numbers give a number."""
    if operation in OPERATIONS and not any(operand.may_vary for operand in operands):
        numbers = [operand.on_whole_data().value for operand in operands]
        with np.errstate(all="ignore"):
            return dataclasses.replace(
                number(scalar_function(operation, np)(*numbers)), value=value
            )
    return Term(value, Kind.FIXED, origin=hash((operation, *(each.origin for each in operands))))


def scalar_term(value: Any, operation: str, operands: Sequence[Term]) -> Term:
    """The term for an operation on real scalars."""
    kinds = {operand.kind for operand in operands} - {Kind.FIXED}
    if not kinds:
        return fixed_term(value, operation, operands)
    if operation not in OPERATIONS:
        return Term(value, Kind.UNKNOWN)
    is_linear = _is_linear(operation, operands)
    from_sums = _formula(operation, operands, _on_whole_sums)

    # This is a masked mean that was written by hand, such as `(mask * losses).sum() / mask.sum()`.
    is_quotient = operation == "div" and all(operand.from_sums for operand in operands)
    if is_quotient and kinds != {Kind.MEAN}:
        return Term(value, Kind.EXACT, from_sums)

    term = Term(value, Kind.UNKNOWN)
    if is_linear or operation in _GUARDS:
        term.from_sums = from_sums
    if is_linear and any(operand.as_total for operand in operands):
        term.as_total = _formula(operation, operands, _beside_total)

    if is_linear and Kind.EXACT not in kinds:
        term.kind = _kind_of_linear(operation, kinds)
    elif is_linear or kinds <= {Kind.EXACT, Kind.MEAN}:
        term.exact = _formula(operation, operands, Term.on_whole_data)
    elif operation in _COMPARISONS and any(map(_is_zero, operands)):
        term.exact = from_sums  # This asks whether anything has counted, as in `mask.sum() > 0`.
    if term.exact is not None:
        term.kind = Kind.EXACT
    return term


def _is_linear(operation: str, operands: Sequence[Term]) -> bool:
    is_fixed = [operand.kind is Kind.FIXED for operand in operands]
    if operation == "mul":
        return any(is_fixed)
    if operation == "div":
        return is_fixed[1]
    if operation == "select_n":  # The step count may switch a term on, for example.
        return is_fixed[0]
    return operation in ("add", "sub", "neg", "stop_gradient")


def _kind_of_linear(operation: str, kinds: set[Kind]) -> Kind:
    if kinds == {Kind.SUM}:
        return Kind.MEAN if operation == "div" else Kind.SUM
    return Kind.MEAN if kinds == {Kind.MEAN} else Kind.UNKNOWN


def _formula(
    operation: str, operands: Sequence[Term], step_of: Callable[[Term], Step | None]
) -> Step | None:
    """The operation on the operands' steps, or None if that is not its value on the whole data."""
    if not any(each.may_vary for each in operands) or operation in ("add", "sub"):
        return _step(operation, [step_of(operand) for operand in operands])

    def times(term: Term, factor: Any, source: Term) -> Step | None:
        step = step_of(term)
        return step and scaled(step, factor, source.origin)

    first, last = operands[0], operands[-1]
    if operation == "mul":
        term, factor = (last, first) if first.may_vary else (first, last)
        return times(term, factor.value, factor)
    if operation == "div" and last.may_vary:
        return times(first, 1 / last.value, last)
    if operation == "select_n" and first.may_vary:
        is_on = jnp.asarray(first.value, float)
        return _step("add", [times(operands[1], 1 - is_on, first), times(last, is_on, first)])
    return None


def _step(operation: str, operands: list[Step | None]) -> Step | None:
    known = tuple(operand for operand in operands if operand is not None)
    return Step(operation, known) if len(known) == len(operands) else None


def _on_whole_sums(operand: Term) -> Step | None:
    return operand.exact if operand.kind is Kind.FIXED else operand.from_sums


def _beside_total(operand: Term) -> Step:
    """A sum that is added to a loss with `reduction="sum"` is a sum over the examples too."""
    own_sum = operand.from_sums if operand.kind is Kind.SUM else None
    return operand.as_total or own_sum or operand.on_whole_data()


def _is_zero(term: Term) -> bool:
    return term.exact is not None and term.exact.operation == "number" and term.exact.value == 0
