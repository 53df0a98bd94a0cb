"""The callbacks that keep the best weights: to go back to them, or to save them."""

import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytreenet._base import check_flag, check_int, printable
from pytreenet.callbacks.logs import explaining
from pytreenet.callbacks.watching import Watching
from pytreenet.checkpoint import PathLike, as_path, is_orbax_path, require_usable_path, save
from pytreenet.training import (
    Run,
    Trainer,
    learned_arrays,
    members_that_differ,
    model_for_evaluation,
    rate_factor_of,
    scaled_by,
    with_learning_of,
)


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

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._best_factor: Any = rate_factor_of(run.trainer)

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        improved = self._has_improved(run, values)
        if self.restore_best:
            self._keep(run.validated, improved)
            self._best_factor = np.where(improved, rate_factor_of(run.validated), self._best_factor)
        has_given_up = ~improved & (self.waited >= self.patience)
        if has_given_up.ndim:
            self.waited = np.where(has_given_up, 0, self.waited)  # A callback may bring it back.
            run.retire(has_given_up & ~_just_replaced(run))
        elif has_given_up:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self._kept is None or not self.restore_best:
            return
        has_a_best = self.best != (np.inf if self.mode == "min" else -np.inf)
        trainer = with_learning_of(run.trainer, self._kept, has_a_best)
        if (rate_factor_of(trainer) != self._best_factor).any():
            trainer = scaled_by(trainer, self._best_factor)
        run.trainer = trainer

    def close(self) -> None:
        self._run = self._kept = None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "factor": self._best_factor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._best_factor = state["factor"]


def _just_replaced(run: Run) -> np.ndarray:
    """The members to which an earlier callback has given new weights, which the values are not of.

    A callback that changes every member, as pruning does, replaces none.
    """
    if run.trainer is run.validated:
        return np.asarray(False)
    changed = members_that_differ(run.validated, run.trainer)
    return np.asarray(changed & ~changed.all())


class SaveBest(_KeepingBest):
    """Saves the model whenever a value is the best so far. `ptn.load(path, model)` opens it.

    The file has the model that was validated, which is the moving average if there is one. For an
    ensemble it has each member at its own best. `monitor`, `min_delta` and `mode` are as for
    `EarlyStopping`. If a later `fit` goes on from where this callback's last run ended, that run's
    best still counts.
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
        self._steps_so_far = 0  # the trainer's count after the last step that this has seen

    def on_start(self, run: Run) -> None:
        members = rate_factor_of(run.trainer).shape
        goes_on = 0 < self._steps_so_far == run.trainer.steps and self.best.shape == members
        if goes_on:
            self._run = run
        else:
            super().on_start(run)
        if run.checkpoint is not None and run.checkpoint.resolve() == self.path.resolve():
            raise ValueError(
                f"SaveBest and checkpoint= both name {printable(self.path)}, where the last model "
                "would replace the best. Give each its own file."
            )
        require_usable_path(self.path)
        if self.path.is_dir() and not is_orbax_path(self.path):
            example = self.path / "best.safetensors"
            raise IsADirectoryError(printable(f"{self.path} is a folder. Name a file: {example}"))
        with explaining("SaveBest", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        improved = self._has_improved(run, values)
        if improved.any():
            best = self._keep(run.validated, improved) if improved.ndim else run.validated
            save(self.path, model_for_evaluation(best))

    def on_step(self, run: Run, step: int, values: Mapping[str, Any]) -> None:
        self._steps_so_far = step

    def close(self) -> None:
        self._run = None
