"""What `fit` reports: its history, and the error that stops it."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pytreenet.display import plot_history

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pytreenet.training.trainer import Trainer


class History(dict[str, list[Any]]):
    """One value for each finished epoch, by name: "loss", the metrics, and each with "val_".

    With `validate_every`, it has one for each validation instead. A value is a float, or for an
    `nn.Ensemble` a NumPy array with one for each member.

    - `steps`: the trainer's step count at each of those entries.
    - `step_losses`: the loss of every step. It is NaN for a step that was skipped or not taken.
    - `skipped`: the steps that `nonfinite="skip"` has undone, for the model or for any member.
    - `retired`: the members of an ensemble that have stopped, in order.
    - `interrupted`: whether Ctrl-C ended the run.
    """

    def __init__(self) -> None:
        super().__init__(loss=[])
        self.steps: list[int | None] = []
        self.step_losses: list[Any] = []
        self.skipped: list[int] = []
        self.retired: list[int] = []
        self.interrupted = False
        self._is_by_epoch = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks some attributes."""
        vars(self).update(vars(History()) | state)

    def copy(self) -> Self:
        """A shallow copy, as of a dict, that keeps the attributes."""
        return copy.copy(self)

    def plot(self) -> "Figure":
        """A matplotlib figure: the loss at each step, and each value by epoch, with validation."""
        return figure_of(self)


def figure_of(history: History, with_bands: bool = False) -> "Figure":
    steps = None if history._is_by_epoch else history.steps
    curves = {
        name: values
        for name, values in history.items()
        if len(values) and is_number(values[-1], history["loss"][-1] if history["loss"] else 0)
    }
    return plot_history(curves, history.step_losses, steps, with_bands)


def is_number(value: Any, loss: Any) -> bool:
    """Whether `value` is one number or, as `loss` is, one for each member. A matrix is not."""
    return np.shape(value) in ((), np.shape(loss))


def record_entry(history: History, entry: int, values: Mapping[str, Any]) -> None:
    """Make `values` the items number `entry` of the history's lists.

    A list may be too short, if a resumed run has added a metric. It is then padded with NaN. A list
    may have this item already, if the run was stopped in its callback and now ends the epoch
    again. The item is then replaced.
    """
    lists = {}
    for name, value in values.items():
        earlier = list(history.get(name, ()))[:entry]
        padding = [value * np.nan] * (entry - len(earlier))  # This has the shape of the value.
        lists[name] = [*earlier, *padding, value]
    history.update(lists)  # This is one call, so that Ctrl-C cannot leave half an epoch.


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity.

    `step` is the step at which it did, counted from 1 over the trainer's life. `trainer` is the
    trainer from just before that step, `batch` is the step's batch, and `history` the run so far.
    `layer` is what `first_nonfinite` gives for that step, or None.

    The error pickles. If its trainer does not, the copy has None for it, and a note that says why.
    """

    step: int
    layer: str | None
    trainer: "Trainer"
    batch: tuple[Any, ...]
    history: History
