"""What `fit` reports: its history, and the error that stops it."""

from typing import TYPE_CHECKING, Any

from pytreenet.display import plot_history

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(dict[str, list[Any]]):
    """One value for each finished epoch, by name: "loss", the metrics, and their "val_" twins.

    `step_losses` has the loss of every step, and `interrupted` tells whether Ctrl-C ended the run.
    A value is a float, or for an `nn.Ensemble` a NumPy array with one for each member.
    """

    def __init__(self) -> None:
        super().__init__(loss=[])
        self.step_losses: list[Any] = []
        self.interrupted = False

    def plot(self) -> "Figure":
        """A matplotlib figure: the loss at each step, and each value by epoch beside its twin."""
        return plot_history(self, self.step_losses)


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity.

    `step` is the step at which it did, counted from 1 over the trainer's life. `trainer` is the
    trainer from just before that step, `batch` is the step's batch, and `history` the run so far.
    `layer` is what `first_nonfinite` gives for that step, or None.
    """

    step: int
    layer: str | None
    trainer: Any
    batch: tuple[Any, ...]
    history: History
