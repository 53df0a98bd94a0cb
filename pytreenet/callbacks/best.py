"""The callbacks that keep the best weights: to go back to them, or to save them."""

import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytreenet._base import check_flag, check_int, printable
from pytreenet.callbacks.logs import explaining
from pytreenet.callbacks.watching import Watching
from pytreenet.checkpoint import PathLike, as_path, is_orbax_path, require_usable_path, save
from pytreenet.training import Run, Trainer, learned_arrays, model_for_evaluation, with_learning_of


class _KeepingBest(Watching):
    """Holds a trainer in which each member is as it was at its own best entry."""

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._run: Run | None = run
        self._kept: Trainer | None = None

    def _keep(self, trainer: Trainer, improved: np.ndarray) -> Trainer:
        if self._kept is None or improved.all():
            self._kept = trainer
        elif improved.any():
            self._kept = with_learning_of(trainer, self._kept, ~improved)
        return self._kept

    def state_dict(self) -> dict[str, Any]:
        kept = None if self._kept is None else learned_arrays(self._kept)
        return {**super().state_dict(), "kept": kept}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if state["kept"] is not None and self._run is not None:
            own = learned_arrays(self._run.trainer)
            shapes = {name: array.shape for name, array in own.items()}  # A buffer may have grown.
            fitting = {n: a for n, a in state["kept"].items() if shapes.get(n) == a.shape}
            self._kept = self._run.trainer.with_arrays(fitting)

    def close(self) -> None:
        self._run = self._kept = None


class EarlyStopping(_KeepingBest):
    """Ends the run once a value has not improved for `patience` entries of the history.

    Each member of an ensemble retires on its own, and the run ends when all have.

    Arguments:

    - `monitor`: the value's name in the history.
    - `patience`: how many entries in a row may fail to improve on the best one.
    - `restore_best`: whether `fit` returns the model, the optimizer state and the moving average of
      the best entry, also if the run reaches its full length. That takes a copy of them in memory.
    - `min_delta`: by how much a value must be better, to count as an improvement.
    - `mode`: "min" or "max". "auto" knows each name that ends in "loss" or in a stock metric.

    >>> xs = jnp.ones((8, 1))
    >>> trainer = ptn.Trainer(nn.Linear(1, 1).init(0), optax.sgd(0.0), loss=F.mse_loss)
    >>> stopping = callbacks.EarlyStopping("loss", patience=2)
    >>> len(trainer.fit((xs, xs), epochs=100, callbacks=[stopping])[1]["loss"])
    3
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        restore_best: bool = False,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = check_int(patience, "patience", 0)
        self.restore_best = check_flag(restore_best, "restore_best")

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        improved = self._has_improved(values)
        if self.restore_best:
            self._keep(run.trainer, improved)
        has_given_up = ~improved & (self.waited >= self.patience)
        if has_given_up.ndim:
            run.retire(has_given_up)
        elif has_given_up:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self._kept is not None and self.restore_best:
            has_a_best = self.best != (np.inf if self.mode == "min" else -np.inf)
            run.trainer = with_learning_of(run.trainer, self._kept, has_a_best)


class SaveBest(_KeepingBest):
    """Saves the model whenever a value is the best so far. `ptn.load(path, model)` opens it.

    The file has the model that was validated, which is the moving average if there is one. For an
    ensemble it has each member at its own best. `monitor`, `min_delta` and `mode` are as for
    `EarlyStopping`.
    """

    def __init__(
        self,
        path: PathLike,
        monitor: str = "val_loss",
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.path = as_path(path)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        require_usable_path(self.path)
        if self.path.is_dir() and not is_orbax_path(self.path):
            example = self.path / "best.safetensors"
            raise IsADirectoryError(printable(f"{self.path} is a folder. Name a file: {example}"))
        with explaining("SaveBest", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        improved = self._has_improved(values)
        if improved.any():
            best = self._keep(run.trainer, improved) if improved.ndim else run.trainer
            save(self.path, model_for_evaluation(best))
