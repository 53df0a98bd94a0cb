"""The training loop: epochs, validation, callbacks and checkpoints."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pytreenet._base import describe
from pytreenet.training import inference, resuming
from pytreenet.training.batching import Arrays, Source
from pytreenet.training.history import History, NonFiniteError
from pytreenet.training.metrics import Metrics
from pytreenet.training.progress import Progress
from pytreenet.training.stepping import Stepper
from pytreenet.training.steps import placed

_SAVE_SECONDS = 60


@dataclasses.dataclass
class Fit:
    """One call of `Trainer.fit`."""

    source: Source
    validation: Source | None
    epochs: int
    shuffle: bool
    metrics: Metrics
    callback: Callable[[Any, History], Any] | None
    progress: bool | None
    checkpoint: Path | None
    checkpoint_every: int | None

    def run(self, trainer: Any) -> tuple[Any, History]:
        _vet(trainer, self.source, self.validation, self.metrics)
        trainer, self.place = resuming.start(
            trainer, self.source, self.validation, self.shuffle, self.checkpoint, self.epochs
        )
        self.stepper = Stepper(trainer, self.metrics, self.place.record)
        self.saved = time.monotonic(), len(self.place.history.step_losses)
        history = self.place.history
        try:
            try:
                self._loop()
            except BaseException as error:
                if not _is_ctrl_c(error):
                    raise
                history.interrupted = True
            finally:
                self.stepper.check()
        except Exception as error:
            if history.step_losses or isinstance(error, NonFiniteError):
                vars(error).update(trainer=self._trainer(), history=history)
            if history.step_losses and not isinstance(error, NonFiniteError):
                error.add_note(
                    f"The trainer after step {self._trainer().steps} is this error's .trainer."
                )
            raise
        if history.interrupted:
            self._save()
        return self._trainer(), history

    def _loop(self) -> None:
        place, stepper = self.place, self.stepper
        if self.checkpoint is not None and not resuming.exists(self.checkpoint):
            self._save()  # a path that cannot be written should fail now, not after an epoch
        with contextlib.closing(Progress(self.progress, self.epochs, self.source.length())) as bar:
            while place.epoch < self.epochs and not place.stopped:
                for batch in place.batches(self.source, stepper.good, self.shuffle):
                    # Before the step and not after it, so that loading overlaps the device's work.
                    due = self._save_is_due()
                    if due or len(stepper.window) >= stepper.length:
                        stepper.check()
                        bar.show(place.epoch, len(place.history.step_losses), place.latest)
                        if due:
                            self._save()
                    stepper.advance(batch)
                stepper.check()
                self._end_epoch(bar)

    def _end_epoch(self, bar: Progress) -> None:
        place, history = self.place, self.place.history
        means = place.means.result()
        if self.validation is not None:
            measured = inference.evaluate(self.stepper.good, self.validation, self.metrics)
            means |= {f"val_{name}": value for name, value in measured.items()}
        # Padded for a name that a resumed run adds, and cut for a run that was stopped within its
        # callback and so ends this epoch again.
        gap = [means["loss"] * math.nan] * place.epoch
        history.update(
            {n: [*[*history.get(n, ()), *gap][: place.epoch], v] for n, v in means.items()}
        )
        bar.show(place.epoch, len(history.step_losses), means)
        answer = None if self.callback is None else self.callback(self.stepper.good, history)
        if isinstance(answer, type(self.stepper.good)):
            structures = [jax.tree.structure(each) for each in (answer, self.stepper.good)]
            place.restructured |= structures.count(structures[0]) == 1
            self.stepper.good, answer = answer, None
        elif not (isinstance(answer, bool | None) or getattr(answer, "dtype", None) == np.bool_):
            raise TypeError(
                f"The callback returned {describe(answer)}. "
                "Return None to go on, True to stop, or a trainer to go on with."
            )
        place.next_epoch(stopped=self.epochs if answer else 0)
        self._save()

    def _trainer(self) -> Any:
        return self.place.mark(self.stepper.good)

    def _save_is_due(self) -> bool:
        if self.checkpoint is None:
            return False
        if self.checkpoint_every is None:  # processes save together, and their clocks differ
            return jax.process_count() == 1 and time.monotonic() - self.saved[0] >= _SAVE_SECONDS
        taken = len(self.place.history.step_losses) + len(self.stepper.window)
        return taken - self.saved[1] >= self.checkpoint_every

    def _save(self) -> None:
        if self.checkpoint is not None:
            resuming.save(self.checkpoint, self._trainer(), self.place)
            self.saved = time.monotonic(), len(self.place.history.step_losses)


def _is_ctrl_c(error: BaseException | None) -> bool:
    """JAX wraps an interrupt that lands in one of its callbacks in an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None


def _vet(trainer: Any, source: Source, validation: Source | None, metrics: Metrics) -> None:
    """Find what is wrong with whole arrays before the first step, not after an epoch.

    The traces made here are the ones that the steps then use.
    """

    def update(rows: int) -> Any:
        assert isinstance(source, Arrays)
        batch = placed(trainer, source.take(slice(rows)))
        return trainer._compiled.update_in_place.eval_shape(trainer, batch, metrics)[1]

    if isinstance(source, Arrays):
        update(source.batch_size).limits.enforce(source.columns)
        left = source.size % source.batch_size
        if 0 < left < 2 * trainer.accumulate and source.size > left:
            try:
                update(left)
            except ValueError:  # BatchNorm cannot train on one example
                source.join_last()
    if isinstance(validation, Arrays):
        batch = placed(trainer, validation.take(slice(validation.batch_size)))
        report = trainer._compiled.evaluate.eval_shape(trainer, batch, 0, metrics)
        report.limits.enforce(validation.columns)
