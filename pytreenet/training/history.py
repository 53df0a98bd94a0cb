"""What `fit` reports: its history, and the error that stops it."""

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pytreenet.display import plot_history

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pytreenet.training.trainer import Trainer


class History(dict[str, list[Any]]):
    """One value for each finished epoch, by name: "loss", the metrics, and each with "val_".

    `step_losses` has the loss of every step, and `interrupted` tells whether Ctrl-C ended the run.
    A value is a float, or for an `nn.Ensemble` a NumPy array with one for each member.
    """

    def __init__(self) -> None:
        super().__init__(loss=[])
        self.step_losses: list[Any] = []
        self.interrupted = False

    def copy(self) -> Self:
        """A shallow copy, as of a dict, that keeps `step_losses` and `interrupted`."""
        return copy.copy(self)

    def plot(self) -> "Figure":
        """A matplotlib figure: the loss at each step, and each value by epoch, with validation."""
        return plot_history(self, self.step_losses)


def record_epoch(history: History, epoch: int, values: Mapping[str, Any]) -> None:
    """Make `values` the entries number `epoch` of the history's lists.

    A list may be too short, if a resumed run has added a metric. It is then padded with NaN. A list
    may have this entry already, if the run was stopped in its callback and now ends the epoch
    again. The entry is then replaced.
    """
    missing = values["loss"] * math.nan  # For an ensemble, this has a NaN for each member.
    lists = {}
    for name, value in values.items():
        earlier = list(history.get(name, ()))[:epoch]
        padding = [missing] * (epoch - len(earlier))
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
