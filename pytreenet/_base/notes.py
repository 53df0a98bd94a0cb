"""Notes that layers and losses leave for the `Trainer` that traces them.

Compiled code cannot raise, so a layer notes which inputs must be checked, and the trainer checks
them on the host. A loss notes how it was reduced, so that the trainer can combine several batches.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from pytreenet._base.arrays import is_traced


class IndexRange(NamedTuple):
    """The valid labels or ids: each must be in `range(size)`, or equal `ignored`."""

    what: str  # "label" or "id", for the message
    size: int
    ignored: int | None = None

    def enforce(self, values: Any) -> None:
        values = np.asarray(values)
        bad = (values < 0) | (values >= self.size)
        if self.ignored is not None:
            bad &= values.astype(np.int64) != self.ignored
        if bad.any():
            raise ValueError(
                f"The {self.what} {values[bad].flat[0]} is out of range: there are {self.size}, "
                f"so each must be from 0 to {self.size - 1}. Renumber them, or widen the layer."
            )


class Mean(NamedTuple):
    """`result` is a sum over `count` labels, divided by `weight`."""

    result: Any
    weight: Any
    count: Any


@dataclasses.dataclass
class Notes:
    """What the layers and losses of one traced call have to tell its caller."""

    trace: Any  # the JAX trace of the caller, or None if no caller collects these notes
    checks: list[tuple[Any, IndexRange]] = dataclasses.field(default_factory=list)
    means: list[Mean] = dataclasses.field(default_factory=list)
    sums: list[Any] = dataclasses.field(default_factory=list)
    binary_logits: bool = False  # whether a loss has read the output as binary logits

    def mean_of(self, value: Any) -> Mean | None:
        return next((mean for mean in self.means if mean.result is value), None)


_notes = contextvars.ContextVar[Notes | None]("notes", default=None)


@contextlib.contextmanager
def collect_notes() -> Iterator[Notes]:
    """Collect the notes of everything that runs inside this block."""
    notes = Notes(get_opaque_trace_state())
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def current_notes() -> Notes:
    """The notes that a caller is collecting. With no such caller, notes that nobody will read."""
    return _notes.get() or Notes(None)


def require_indices(values: Any, what: str, size: int, ignored: int | None = None) -> None:
    """Raise if a class label or an id is not in `range(size)`. JAX would clamp or wrap it silently.

    `what` names one value in the message, as in "label". A value equal to `ignored` is allowed.
    Traced values cannot be checked here. `Trainer` checks them if they are an array of its batch,
    and in any other traced code your layer should give NaN for a bad index.

    >>> extend.require_indices(jnp.array([0, 7]), "id", size=5)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: The id 7 is out of range: there are 5, ...
    """
    valid = IndexRange(what, size, ignored)
    if is_traced(values):
        current_notes().checks.append((values, valid))
    else:
        valid.enforce(values)


def loss_mean(total: jax.Array, weight: jax.Array, kept: jax.Array) -> jax.Array:
    """`total / weight`, for a loss or metric that averages over only some of a batch's labels.

    `kept` is a boolean array that marks those labels. If a loss returns this result, `Trainer`
    counts the batch by `weight` and not by its size, so the mean over batches is exact.

    >>> losses, kept = jnp.array([1.0, 3.0, 8.0]), jnp.array([True, True, False])
    >>> float(extend.loss_mean(jnp.where(kept, losses, 0).sum(), kept.sum(), kept))
    2.0
    """
    result = total / weight
    notes = current_notes()
    if notes.trace == get_opaque_trace_state():  # A value of an inner transform would leak.
        notes.means.append(Mean(result, weight, kept.sum(dtype=np.int32)))
    return result


def loss_sum(losses: jax.Array) -> jax.Array:
    """The sum of `losses`. `Trainer` then knows not to average the result over microbatches."""
    total = jnp.sum(losses)
    current_notes().sums.append(total)
    return total


def note_binary_logits() -> None:
    """Say that the running loss reads the output as binary logits, so that "accuracy" can too."""
    current_notes().binary_logits = True
