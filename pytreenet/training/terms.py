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
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.training.tally import OPERATIONS, PLAIN_MEAN, Tally

_COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}

# The divisor of a masked mean is often kept from zero with one of these.
_GUARDS = {"max", "min", "select_n", *_COMPARISONS}

_counter = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A step of a formula, which leads to all the steps before it through its operands.

    Three steps have no operands, but a `value`: a "number", and a batch's scalar that is either
    "summed" or "averaged" over the batches.
    """

    operation: str
    operands: tuple["Step", ...] = ()
    value: Any = None
    order: int = dataclasses.field(default_factory=_counter.__next__)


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
    | `origin` | for a FIXED term, a hash of how it was made; with `as_total`, that of its factors |
    | `elements` | for a vector that was stacked from scalars, those scalars |
    """

    value: Any
    kind: Kind
    exact: Step | None = None
    from_sums: Step | None = None
    as_total: Step | None = None
    origin: Hashable = None
    elements: tuple["Term", ...] | None = None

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
    summed = Step("summed", value=value)
    return Term(value, Kind.SUM, from_sums=summed, as_total=summed if is_declared else None)


def scalar_term(value: Any, operation: str, operands: Sequence[Term]) -> Term:
    """The term for an operation on real scalars, at least one of which is not FIXED."""
    if operation not in OPERATIONS:
        return Term(value, Kind.UNKNOWN)
    kinds = {operand.kind for operand in operands} - {Kind.FIXED}
    is_linear = _is_linear(operation, operands)
    from_sums = _from_sums(operation, operands)

    # This is a masked mean that was written by hand, such as `(mask * losses).sum() / mask.sum()`.
    is_quotient = operation == "div" and all(operand.from_sums for operand in operands)
    if is_quotient and kinds != {Kind.MEAN}:
        return Term(value, Kind.EXACT, from_sums)

    term = Term(value, Kind.UNKNOWN)
    if is_linear or operation in _GUARDS:
        term.from_sums = from_sums
    if is_linear and any(operand.as_total for operand in operands):
        term.as_total = Step(operation, tuple(map(_beside_total, operands)))
        term.origin = _origin_of_factors(operation, operands)

    if is_linear and Kind.EXACT not in kinds:
        term.kind = _kind_of_linear(operation, kinds)
    elif is_linear or kinds <= {Kind.EXACT, Kind.MEAN}:
        term.kind = Kind.EXACT
        term.exact = Step(operation, tuple(operand.on_whole_data() for operand in operands))
    elif operation in _COMPARISONS and from_sums and any(map(_is_zero, operands)):
        # This asks whether anything has counted, as in `where(mask.sum() > 0, mean, 0)`.
        term.kind, term.exact = Kind.EXACT, from_sums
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


def _from_sums(operation: str, operands: Sequence[Term]) -> Step | None:
    steps = []
    for operand in operands:
        step = operand.on_whole_data() if operand.kind is Kind.FIXED else operand.from_sums
        if step is None:
            return None
        steps.append(step)
    return Step(operation, tuple(steps))


def _beside_total(operand: Term) -> Step:
    """A sum that is added to a loss with `reduction="sum"` is a sum over the examples too."""
    own_sum = operand.from_sums if operand.kind is Kind.SUM else None
    return operand.as_total or own_sum or operand.on_whole_data()


def _origin_of_factors(operation: str, operands: Sequence[Term]) -> Hashable:
    """None, for as long as no declared sum has been scaled."""
    scales = operation in ("mul", "div")
    origins = [operand.origin for operand in operands if scales or operand.as_total]
    has_no_factor = not scales and all(origin is None for origin in origins)
    return None if has_no_factor else hash((operation, *origins))


def _is_zero(term: Term) -> bool:
    return term.exact is not None and term.exact.operation == "number" and term.exact.value == 0


def tally_of(last: Step, examples: int) -> Tally:
    """The tally of the formula that ends in `last`, on a batch of that many examples."""
    count = Step("summed", value=examples)
    if last.operation == "averaged":
        return {PLAIN_MEAN: (_as_sum(last, examples), _as_sum(count, examples))}

    steps = _in_order(last)
    if [step.operation for step in steps] == ["summed", "summed", "div"]:
        return {PLAIN_MEAN: tuple(_as_sum(step, examples) for step in last.operands)}

    batch_steps = [step for step in steps if step.operation in ("summed", "averaged")]
    sum_index = {step: index for index, step in enumerate([*batch_steps, count])}
    lines: list[str] = []
    line_of: dict[Step, int] = {}
    for step in steps:
        if step.operation == "number":
            lines.append(f"number {step.value!r}")
        elif step in sum_index:
            lines.append(f"sum {sum_index[step]}")
            if step.operation == "averaged":
                lines += [f"sum {sum_index[count]}", f"div {len(lines) - 1} {len(lines)}"]
        else:
            operands = [str(line_of[operand]) for operand in step.operands]
            lines.append(" ".join([step.operation, *operands]))
        line_of[step] = len(lines) - 1
    return {"; ".join(lines): tuple(_as_sum(step, examples) for step in sum_index)}


def _as_sum(step: Step, examples: int) -> Any:
    value = widened(jnp.asarray(step.value))
    return value * examples if step.operation == "averaged" else value


def _in_order(last: Step) -> list[Step]:
    """All steps that lead to `last`. We do not recurse, since a loss may add thousands of terms."""
    found, to_visit = {last}, [last]
    while to_visit:
        new = set(to_visit.pop().operands) - found
        found |= new
        to_visit += new
    return sorted(found, key=lambda step: step.order)
