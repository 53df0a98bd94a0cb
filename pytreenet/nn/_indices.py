"""Range checks for class labels and embedding ids, which JAX would clamp or wrap without a word."""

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


@dataclasses.dataclass
class Notes:
    """What the layers and losses of one traced call have to tell its caller."""

    trace: Any
    checks: list[tuple[Any, Limit]] = dataclasses.field(default_factory=list)
    counts: list[Any] = dataclasses.field(default_factory=list)


_notes = contextvars.ContextVar[Notes | None]("notes", default=None)


def check(values: Any, limit: Limit) -> None:
    """Raise if `values` can be seen and break `limit`. If traced, the caller must give NaN."""
    if not is_traced(values):
        limit.enforce(values)
    elif notes := _notes.get():
        notes.checks.append((values, limit))


def averaging(kept: Any) -> None:
    """Note which labels a mean is over, so that several batches' means can be combined."""
    if (notes := _notes.get()) and notes.trace == get_opaque_trace_state():
        notes.counts.append(kept.sum(dtype=np.int32))


@contextlib.contextmanager
def noting() -> Iterator[Notes]:
    """Collect the checks that tracing put off, for a caller that holds the real values."""
    token = _notes.set(notes := Notes(get_opaque_trace_state()))
    try:
        yield notes
    finally:
        _notes.reset(token)
