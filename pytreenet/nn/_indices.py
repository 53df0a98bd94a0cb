"""What layers and losses tell the `Trainer` that traces them.

They check class labels and embedding ids, which JAX would clamp or wrap without a word, and say how
a loss was reduced, so that the losses of several batches can be combined.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import get_opaque_trace_state

from pytreenet.core.arrays import is_traced


class Limit(NamedTuple):
    """Each `what` must be in `range(size)`, or equal `ignored`."""

    what: str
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

    trace: Any
    checks: list[tuple[Any, Limit]] = dataclasses.field(default_factory=list)
    means: list[Mean] = dataclasses.field(default_factory=list)
    sums: list[Any] = dataclasses.field(default_factory=list)
    binary_logits: bool = False  # whether a loss took an output for such

    def mean_of(self, value: Any) -> Mean | None:
        return next((mean for mean in self.means if mean.result is value), None)


_notes = contextvars.ContextVar[Notes | None]("notes", default=None)


def check(values: Any, limit: Limit) -> None:
    """Raise if `values` can be seen and break `limit`. If traced, the caller must give NaN."""
    if not is_traced(values):
        limit.enforce(values)
    else:
        current().checks.append((values, limit))


def current() -> Notes:
    """The notes of the caller that listens, or else ones that nobody reads."""
    return _notes.get() or Notes(None)


def averaged(total: Any, weight: Any, kept: Any) -> Any:
    """`total / weight`, noted as a mean over the labels that are `kept`."""
    result, notes = total / weight, current()
    if notes.trace == get_opaque_trace_state():
        notes.means.append(Mean(result, weight, kept.sum(dtype=np.int32)))
    return result


@contextlib.contextmanager
def noting() -> Iterator[Notes]:
    """Collect the checks that tracing put off, for a caller that holds the real values."""
    token = _notes.set(notes := Notes(get_opaque_trace_state()))
    try:
        yield notes
    finally:
        _notes.reset(token)
