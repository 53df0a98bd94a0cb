"""Formulas for a value on the whole data, while they are still made of traced scalars."""

import dataclasses
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.training.tally import PLAIN_MEAN, Tally, scalar_function

_DEEPEST = 100  # Two functions here recurse, and a loss may add thousands of terms.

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
    origin: Hashable = None  # how the factors in `value` were made, if `scaled` has put any in
    is_by_hand: bool = False  # whether this is a sum that no loss has declared
    order: int = dataclasses.field(default_factory=_counter.__next__)


def in_order(last: Step) -> list[Step]:
    """All steps that lead to `last`, each after its operands."""
    found, to_visit = {last}, [last]
    while to_visit:
        new = set(to_visit.pop().operands) - found
        found |= new
        to_visit += new
    return sorted(found, key=lambda step: step.order)


def is_plain(last: Step) -> bool:
    """Whether the formula is one scalar of the batch, or one sum over another, with no factor."""
    steps = in_order(last)
    if any(step.origin for step in steps):
        return False
    operations = [step.operation for step in steps]
    return len(operations) == 1 or operations == ["summed", "summed", "div"]


def scaled(step: Step, factor: Any, origin: Hashable, depth: int = 0) -> Step | None:
    """The formula times a factor that may differ from batch to batch, if it can be had.

    Such a factor, as mixup draws one, belongs to its own batch. So it goes into that batch's sums.
    """
    if step.operation == "number":
        return Step("averaged", value=step.value * factor)
    if not step.operands:
        value, origin = step.value * factor, (step.origin, origin)
        return Step(step.operation, (), value, origin, step.is_by_hand)
    if step.operation in ("add", "sub", "neg"):
        positions = list(range(len(step.operands)))
    elif step.operation in ("mul", "div"):
        starts_with_number = step.operation == "mul" and step.operands[0].operation == "number"
        positions = [1 if starts_with_number else 0]
    else:
        return None
    operands = list(step.operands)
    for position in positions:
        is_too_deep = depth == _DEEPEST
        result = None if is_too_deep else scaled(operands[position], factor, origin, depth + 1)
        if result is None:
            return None
        operands[position] = result
    return Step(step.operation, tuple(operands))


def for_any_size(last: Step, doubled: Step) -> Step | None:
    """The formula for any number of examples, from those for a batch and for one twice its size.

    In `total / 32`, the 32 may be a constant or `len(x)`. In the second case the doubled batch has
    64 there, and the number is in truth a sum. The result is None if the two formulas differ in
    any other way, as when the loss has a Python loop over the examples.
    """
    steps, others = in_order(last), in_order(doubled)
    if _outline(steps) != _outline(others):
        return None
    new: dict[Step, Step] = {}
    for step, other in zip(steps, others, strict=True):
        if step.operands:
            new[step] = Step(step.operation, tuple(new[operand] for operand in step.operands))
        elif step.operation != "number" or repr(step.value) == repr(other.value):
            new[step] = step
        elif math.isclose(other.value, 2 * step.value, rel_tol=1e-6):
            new[step] = Step("summed", value=step.value)
        elif math.isclose(other.value, step.value / 2, rel_tol=1e-6):
            one, inverse = Step("number", value=1.0), Step("summed", value=1 / step.value)
            new[step] = Step("div", (one, inverse))
        else:
            return None
    return new[last]


def unchanged_terms(step: Step, doubled: Step, depth: int = 0) -> Step:
    """For a formula that has no form for any size: average only those of its terms that change.

    The loss may be a cross-entropy plus a term with a loop over the examples.
    """
    if are_alike(step, doubled):
        return step
    if step.operation == doubled.operation and depth < _DEEPEST:
        pairs = list(zip(step.operands, doubled.operands, strict=True))
        factors = {"mul": pairs, "div": pairs[1:]}.get(step.operation, [])
        has_constant = any(
            own.operation == other.operation == "number" and own.value == other.value
            for own, other in factors
        )
        if step.operation in ("add", "sub", "neg") or has_constant:
            operands = tuple(unchanged_terms(*pair, depth + 1) for pair in pairs)
            # Terms that are all averaged become one, so that any length of loop has one formula.
            if any(operand.operands for operand in operands):
                return Step(step.operation, operands)
    results: dict[Step, Any] = {}
    for each in in_order(step):
        values = [results[operand] for operand in each.operands]
        results[each] = scalar_function(each.operation, jnp)(*values) if values else each.value
    return Step("averaged", value=results[step])


def are_alike(first: Step, second: Step) -> bool:
    """Whether two formulas have the same steps and the same numbers."""
    steps, others = in_order(first), in_order(second)
    return _outline(steps) == _outline(others) and _numbers(steps) == _numbers(others)


def _numbers(steps: list[Step]) -> list[str]:
    return [repr(step.value) for step in steps if step.operation == "number"]


def _outline(steps: list[Step]) -> list[Hashable]:
    position = {step: index for index, step in enumerate(steps)}
    return [(step.operation, step.origin, *map(position.get, step.operands)) for step in steps]


def constant_divisors(last: Step) -> set[float]:
    divisors = (step.operands[1] for step in in_order(last) if step.operation == "div")
    return {step.value for step in divisors if step.operation == "number"}


def tally_of(last: Step, examples: int) -> Tally:
    """The tally of the formula that ends in `last`, on a batch of that many examples."""
    count = Step("summed", value=examples)
    if last.operation == "averaged":
        return {PLAIN_MEAN: (_as_sum(last, examples), _as_sum(count, examples))}

    steps = in_order(last)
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
