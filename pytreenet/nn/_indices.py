"""Range checks for class labels and embedding ids, which JAX would clamp or wrap without a word."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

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


_deferred = contextvars.ContextVar[list[tuple[Any, Limit]] | None]("deferred", default=None)


def check(values: Any, limit: Limit) -> None:
    """Raise if `values` can be seen and break `limit`. If traced, the caller must give NaN."""
    if not is_traced(values):
        limit.enforce(values)
    elif (deferred := _deferred.get()) is not None:
        deferred.append((values, limit))


@contextlib.contextmanager
def deferring() -> Iterator[list[tuple[Any, Limit]]]:
    """Collect the checks that tracing put off, for a caller that holds the real values."""
    deferred: list[tuple[Any, Limit]] = []
    token = _deferred.set(deferred)
    try:
        yield deferred
    finally:
        _deferred.reset(token)
