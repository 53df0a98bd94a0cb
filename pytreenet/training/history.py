"""What `fit` reports: its history, and the error that stops it."""

from typing import Any


class History(dict[str, list[float]]):
    """One value for each finished epoch, by name: "loss", the metrics, and their "val_" twins.

    `step_losses` has the loss of every step, and `interrupted` tells whether Ctrl-C ended the run.
    """

    def __init__(self) -> None:
        super().__init__(loss=[])
        self.step_losses: list[float] = []
        self.interrupted = False


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity.

    `step` is the step at which it did, counted from 1 over the trainer's life. `trainer` is the
    trainer from just before that step, `batch` is the step's batch, and `history` the run so far.
    """

    step: int
    trainer: Any
    batch: tuple[Any, ...]
    history: History
