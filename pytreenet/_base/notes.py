"""Notes that layers and losses leave for the `Trainer` that traces them.

Compiled code cannot raise, so a layer notes which inputs must be checked, and the trainer checks
them on the host. A loss marks how it was reduced, so that the trainer can combine several batches.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base.arrays import is_traced, pieces_of

# These name scopes mark the last operation of a loss in a jaxpr, also inside the user's own `jit`.
MEAN_SCOPE, SUM_SCOPE = "pytreenet_loss_mean", "pytreenet_loss_sum"


class IndexRange(NamedTuple):
    """The valid labels or ids: each must be in `range(size)`, or equal `ignored`."""

    what: str  # "label" or "id", for the message
    size: int
    ignored: int | None = None

    def enforce(self, values: Any) -> None:
        for piece in pieces_of(np.asarray(values)):
            bad = (piece < 0) | (piece >= self.size)
            if self.ignored is not None:
                bad &= piece.astype(np.int64) != self.ignored
            if bad.any():
                raise ValueError(
                    f"The {self.what} {piece[bad][0]} is out of range: there are {self.size}, so "
                    f"each must be from 0 to {self.size - 1}. Renumber them, or widen the layer."
                )


class Sequences(NamedTuple):
    """The input of a layer that reads along time."""

    layer: str
    steps: int
    batch: int
    has_state: bool  # whether the caller gave the state to start from


@dataclasses.dataclass
class Notes:
    """What the layers and losses of one traced call have to tell its caller."""

    is_collected: bool
    checks: list[tuple[Any, IndexRange]] = dataclasses.field(default_factory=list)
    sequences: list[Sequences] = dataclasses.field(default_factory=list)
    class_scores: list[Any] = dataclasses.field(default_factory=list)  # with classes on axis 1
    binary_logits: bool = False  # whether a loss has read the output as binary logits
    has_written: bool = False  # whether the model has changed one of its arrays


_notes = contextvars.ContextVar[Notes | None]("notes", default=None)


@contextlib.contextmanager
def collect_notes() -> Iterator[Notes]:
    """Collect the notes of everything that runs inside this block."""
    notes = Notes(is_collected=True)
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def current_notes() -> Notes:
    """The notes that a caller is collecting. With no such caller, notes that nobody will read."""
    return _notes.get() or Notes(is_collected=False)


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


def loss_mean(total: jax.Array, weight: jax.Array) -> jax.Array:
    """`total / weight`, where each is a scalar that adds up over the examples.

    `Trainer` adds each of the two over all batches and divides once, so the result is the same
    however the data is cut. `F.masked_mean` is this for a sum over one array.

    >>> losses, kept = jnp.array([1.0, 3.0, 8.0]), jnp.array([True, True, False])
    >>> float(extend.loss_mean(jnp.where(kept, losses, 0).sum(), kept.sum()))
    2.0
    """
    with jax.named_scope(MEAN_SCOPE):
        return jnp.divide(total, weight)


def loss_sum(losses: jax.Array) -> jax.Array:
    """The sum of the examples' `losses`, which `Trainer` adds over batches and does not average."""
    with jax.named_scope(SUM_SCOPE):
        return jnp.sum(losses)


def note_sequences(layer: str, steps: int, batch: int, has_state: bool = False) -> None:
    """Say that a layer reads `batch` sequences of that many `steps`.

    `Trainer` then warns if the axis along which it cuts the data is this layer's time axis.
    `has_state` tells that the layer goes on from a state that its caller gave it.
    """
    current_notes().sequences.append(Sequences(layer, steps, batch, has_state))


def note_class_scores(scores: Any) -> None:
    """Say that a loss reads the classes of `scores` on axis 1, so that "accuracy" can too."""
    current_notes().class_scores.append(scores)


def note_binary_logits() -> None:
    """Say that the running loss reads the output as binary logits, so that "accuracy" can too."""
    current_notes().binary_logits = True
