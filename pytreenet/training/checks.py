"""What tracing finds out about a batch, for the host to act on. Compiled code cannot raise."""

import dataclasses
from collections.abc import Callable
from typing import Self, TypeVar

import jax

from pytreenet._base import IndexRange, Notes, Sequences, collect_notes, is_readable, warn_user
from pytreenet.training.batch_axis import Batch, BatchAxis

T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Checks:
    """The ranges that a batch's labels and ids must be in, and any doubt about its batch axis."""

    ranges: tuple[tuple[int, IndexRange], ...] = ()  # Each has its position among the leaves.
    time_first: Sequences | None = None  # a layer whose time axis we take for the examples

    @classmethod
    def joined(cls, parts: list["Checks"]) -> Self:
        """The checks of several objectives on one batch."""
        ranges = dict.fromkeys(each for part in parts for each in part.ranges)
        return cls(
            tuple(ranges), next((part.time_first for part in parts if part.time_first), None)
        )

    def enforce(self, batch: Batch) -> None:
        """Raise if a label or an id is out of range."""
        if not self.ranges:
            return
        leaves = jax.tree.leaves(batch)
        for position, valid in self.ranges:
            # We skip an array that is split among processes, because a process that raised alone
            # would leave the others waiting. A bad index then gives NaN in every process.
            if is_readable(leaves[position]):
                valid.enforce(leaves[position])

    def warn_if_time_first(self) -> None:
        """Call this wherever we cut, join or count along the axis that we take for the examples."""
        if found := self.time_first:
            warn_user(
                f"The trainer takes axis 0 of the data for the examples, but {found.layer} reads "
                f"that axis as time: {found.steps} steps in a batch of {found.batch}. Pass "
                "Trainer(batch_axis=1) if the data has time first, or give the layer "
                "batch_first=True. If this is meant, pass batch_axis=0."
            )


class TimeFirstWatch:
    """Warns once if a loader's batches differ in size, and we count them by their time axis.

    Batches of one shape count alike along any axis, so they need no warning.
    """

    def __init__(self) -> None:
        self._seen: set[Sequences] = set()

    def add(self, checks: Checks) -> None:
        if checks.time_first and len(self._seen) < 2:
            self._seen.add(checks.time_first)
            if len(self._seen) == 2:
                checks.warn_if_time_first()


def with_checks(
    function: Callable[[Batch], T], batch: Batch, batch_axis: BatchAxis
) -> tuple[T, Checks]:
    """`function(batch)`, and the checks that follow from the notes of its layers and losses."""
    with collect_notes() as notes:
        result = function(batch)
    leaves = jax.tree.leaves(batch)
    ranges = tuple(
        (position, valid)
        for checked, valid in notes.checks
        for position, leaf in enumerate(leaves)
        if leaf is checked
    )
    return result, Checks(ranges, _time_first_layer(notes, function, batch, batch_axis))


def _time_first_layer(
    notes: Notes, function: Callable[[Batch], object], batch: Batch, batch_axis: BatchAxis
) -> Sequences | None:
    """The first layer that gets twice the time steps from a batch of twice the examples."""
    examples = batch_axis.count(batch)
    if batch_axis.given is not None or all(each.steps != examples for each in notes.sequences):
        return None
    with collect_notes() as other_notes:
        batch_axis.trace_doubled(function, batch)
    for first, second in zip(notes.sequences, other_notes.sequences, strict=False):
        # A model that keeps its state from batch to batch means to be cut in time.
        is_streaming = first.has_state and notes.has_written
        if (first.steps, second.steps) == (examples, 2 * examples) and not is_streaming:
            return first
    return None
