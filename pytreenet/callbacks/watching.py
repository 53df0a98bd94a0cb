"""Following one value of the history, to tell when it has improved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytreenet._base import check_choice, check_number, nearest
from pytreenet.training import Callback, Run, is_number

_LOWER_IS_BETTER = {"loss", "error", "mae", "mse", "rmse", "perplexity"}
_HIGHER_IS_BETTER = {"accuracy", "precision", "recall", "f1", "auroc", "r2"}


class Watching(Callback):
    """The base of the callbacks that monitor a value.

    `best` is the best value so far, and `waited` counts the entries since. For an ensemble, each
    has one number for each member.
    """

    def __init__(self, monitor: str, mode: str, min_delta: float) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f'monitor must be a name, such as "val_loss", not {monitor!r}.')
        self.monitor = monitor
        self.mode = check_choice(mode, "mode", ("auto", "min", "max"))
        if mode == "auto":
            self.mode = _mode_for(monitor)
        self.min_delta = check_number(min_delta, "min_delta", 0)
        self._forget()

    def _forget(self) -> None:
        self.best: Any = np.asarray(np.inf if self.mode == "min" else -np.inf)
        self.waited: Any = np.asarray(0)

    def on_start(self, run: Run) -> None:
        self._forget()

    def _has_improved(self, run: Run, values: Mapping[str, Any]) -> np.ndarray:
        """Take in an entry of the history. NaN is never an improvement."""
        value = self._value_in(values)
        members = (len(run.trainer.model),) if value.ndim else ()
        if value.shape != members or self.best.shape not in ((), members):
            raise ValueError(
                f"{type(self).__name__} follows each member, and their number has changed. Stop "
                "the run, select the members, and call fit again."
            )
        if self.mode == "min":
            improved = np.asarray(value < self.best - self.min_delta)
        else:
            improved = np.asarray(value > self.best + self.min_delta)
        self.best = np.where(improved, value, self.best)
        self.waited = np.where(improved, 0, self.waited + 1)
        return improved

    def _value_in(self, values: Mapping[str, Any]) -> np.ndarray:
        subject = f"{type(self).__name__} monitors {self.monitor!r}"
        if self.monitor not in values:
            hint = nearest(self.monitor, values)
            raise ValueError(f"{subject}, and the history has only {list(values)}.{hint}")
        value = values[self.monitor]
        if not is_number(value, values["loss"]):
            raise ValueError(f"{subject}, which has the shape {np.shape(value)}. Monitor a number.")
        return np.broadcast_to(value, np.shape(values["loss"]))

    def state_dict(self) -> dict[str, Any]:
        return {"watched": (self.monitor, self.mode), "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        monitor, mode = state["watched"]
        if (monitor, mode) != (self.monitor, self.mode):
            raise ValueError(
                f"In the checkpoint's run, {type(self).__name__} had monitor={monitor!r} "
                f"and mode={mode!r}. Pass the same, or name another file."
            )
        self.best, self.waited = state["best"], state["waited"]


def _mode_for(monitor: str) -> str:
    last_word = monitor.rpartition("_")[2]
    if last_word in _LOWER_IS_BETTER:
        return "min"
    if last_word in _HIGHER_IS_BETTER:
        return "max"
    hint = nearest(last_word, _LOWER_IS_BETTER | _HIGHER_IS_BETTER)
    raise ValueError(
        f"It is not known whether a lower or a higher {monitor!r} is better. "
        f'Pass mode="min" or mode="max".{hint}'
    )
