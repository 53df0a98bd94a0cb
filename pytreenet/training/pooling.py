"""Choosing the formula by which each of a batch's values is combined with other batches'."""

from collections.abc import Mapping
from typing import Any

from pytreenet._base import warn_user
from pytreenet.training import formulas
from pytreenet.training.batch_axis import Batch, BatchAxis
from pytreenet.training.formulas import Step
from pytreenet.training.tally import Tally
from pytreenet.training.terms import Term
from pytreenet.training.tracing import Measure, follow

# A smaller divisor that equals the batch's size does so by chance, as in `total / 2`.
_LEAST_BATCH_SIZE = 8


def tallies_of(
    found: Mapping[str, Term],
    measure: Measure[Any],
    batch: Batch,
    batch_axis: BatchAxis,
    knows_examples: bool = True,
) -> dict[str, Tally]:
    """A tally for each term that `follow` has found in `measure(batch)`.

    One trace cannot tell which numbers and loops follow the batch's size. So for any formula but
    the plainest, we trace `measure` on a doubled batch too. That proves nothing without
    `knows_examples`, which is false if the batch axis seems to be time.
    """
    doubled: dict[str, Term] = {}
    if knows_examples and not all(formulas.is_plain(_first_choice(t)) for t in found.values()):
        batch_axis.trace_doubled(lambda other: doubled.update(follow(measure, other)[0]), batch)
    examples = batch_axis.count(batch)
    return {
        name: formulas.tally_of(_formula(term, doubled.get(name), examples), examples)
        for name, term in found.items()
    }


def _first_choice(term: Term) -> Step:
    return term.as_total or term.on_whole_data()


def _formula(term: Term, doubled: Term | None, examples: int) -> Step:
    if formulas.is_plain(_first_choice(term)):
        return _first_choice(term)
    formula = term.on_whole_data()
    if doubled is None:  # We then trust only the means that losses have declared.
        is_in_doubt = _has_sum_by_hand(formula) or term.as_total
        return Step("averaged", value=term.value) if is_in_doubt else formula
    if term.as_total and doubled.as_total:
        total = _total(term.as_total, doubled.as_total, examples)
        if total is not None:
            return total
    other = doubled.on_whole_data()
    return formulas.for_any_size(formula, other) or formulas.unchanged_terms(formula, other)


def _total(formula: Step, doubled: Step, examples: int) -> Step | None:
    """The formula for a value with a summed loss in it, unless that is better averaged."""
    if not formulas.are_alike(formula, doubled) and _has_sum_by_hand(formula):
        return None  # The summed loss was made a mean, so a sum beside it may be one as well.
    general = formulas.for_any_size(formula, doubled)
    if (
        general
        and examples >= _LEAST_BATCH_SIZE
        and examples in formulas.constant_divisors(general)
    ):
        warn_user(
            f'A loss with reduction="sum" is divided by the constant {examples}, which we take for '
            "the batch's size, so a batch of another size counts wrongly. Divide by len(x)."
        )
        return None
    return general


def _has_sum_by_hand(formula: Step | None) -> bool:
    return formula is not None and any(step.is_by_hand for step in formulas.in_order(formula))
