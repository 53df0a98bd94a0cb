"""What reacts to the events of the training loop. `loop.Listener` lists those events."""

import importlib.util
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pytreenet._base import describe, printable, warn_user
from pytreenet.training import members, resume
from pytreenet.training.checks import TimeFirstWatch
from pytreenet.training.data import Batch, Loader, Source
from pytreenet.training.evaluation import evaluate
from pytreenet.training.history import History, NonFiniteError, is_number
from pytreenet.training.loop import Listener, Run
from pytreenet.training.loss import Report
from pytreenet.training.position import Position
from pytreenet.training.record import Interleaved, is_list
from pytreenet.training.signals import ENDING_SIGNALS

_SECONDS_BETWEEN_SAVES = 60
_MOST_SHAPES = 8


class Saving(Listener):
    """Saves the run after each epoch, every minute or `every_steps` steps, and when it is ended."""

    def __init__(self, path: Path, every_steps: int | None) -> None:
        self._path, self._every_steps = path, every_steps
        self._time_of_last_save, self._steps_at_last_save = 0.0, 0
        self._epoch_at_last_save: int | None = None

    def on_start(self, run: Run) -> None:
        self._start_counting(run)
        run.signals.catch(ENDING_SIGNALS, fatal_too=True)
        if not resume.exists(self._path):
            self._save(run)  # A path that cannot be written should fail now, not after an epoch.

    def wants_pause(self, run: Run) -> bool:
        if run.signals.save_is_due:
            return True
        if self._every_steps is not None:
            steps = run.steps_accepted + run.steps_queued
            return steps - self._steps_at_last_save >= self._every_steps
        if jax.process_count() > 1:
            return False  # Processes must save together, and their clocks differ.
        return time.monotonic() - self._time_of_last_save >= _SECONDS_BETWEEN_SAVES

    def on_pause(self, run: Run) -> None:
        self._save(run)

    def between_epochs(self, run: Run) -> None:
        self._save(run)

    def on_interrupt(self, run: Run) -> None:
        self._save(run)

    def on_error(self, run: Run, errors: Sequence[BaseException]) -> None:
        if jax.process_count() > 1:
            return  # Processes must save together, and the others may have met no error.
        if any(isinstance(error, NonFiniteError) for error in errors):
            return  # The weights just before a NaN have often diverged, so the file's are better.
        saved = self._epoch_at_last_save, self._steps_at_last_save
        if saved[0] is not None and saved != (run.position.epoch, run.steps_accepted):
            self._save(run)

    def _save(self, run: Run) -> None:
        def save() -> None:
            run.signals.save_is_due = False
            for listener in run.job.listeners:
                listener.before_save(run)
            resume.save(self._path, run.resumable_trainer(), run.position)
            self._start_counting(run)

        run.signals.hold_during(save)

    def _start_counting(self, run: Run) -> None:
        self._time_of_last_save, self._steps_at_last_save = time.monotonic(), run.steps_accepted
        self._epoch_at_last_save = run.position.epoch


class CatchingUp(Listener):
    """Brings the loaders of a resumed run to where they were. The loop must read `source`.

    Two loaders may draw from one generator, so each validation is repeated after the same batch of
    the training loader as before.
    """

    def __init__(self, source: Source, validation: Source | None, position: Position) -> None:
        self.source, self._validation, self._record = source, validation, position.record
        self._entries = len(position.entry_steps)
        self._entry_at = {steps: entry for entry, steps in enumerate(position.entry_steps)}
        steps_before_epoch = position.steps - position.batches_done
        self._is_by_epoch = (
            self._entries == position.epoch and steps_before_epoch == position.steps_at_last_entry
        )
        if not self._is_by_epoch and isinstance(source, Loader) and not is_list(source):
            self.source = Interleaved(source, self._repeat_validation)

    def on_start(self, run: Run) -> None:
        if self._record is None or run.position.is_finished(run.job.length):
            return
        validation = self._validation if self._is_by_epoch else None
        self._record.catch_up(run.position.epoch, self.source, validation)
        if not self._is_by_epoch and not isinstance(self.source, Interleaved):
            for steps in self._entry_at:
                self._repeat_validation(steps)

    def _repeat_validation(self, steps: int) -> None:
        if self._record is not None and steps in self._entry_at:
            self._record.repeat_validation(self._entry_at[steps], self._entries, self._validation)


class Validation(Listener):
    """Adds the loss and the metrics on the validation data to each epoch's values."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def measure_epoch(self, run: Run) -> Mapping[str, Any]:
        source, record = self._source, run.position.record
        if record is not None and isinstance(source, Loader):
            source = record.watched_validation(len(run.position.entry_steps), source)
        scores = evaluate(run.trainer, run.compiled, source, run.job.metrics)
        return {f"val_{name}": value for name, value in scores.items()}


class WatchingAxis(Listener):
    """Warns if a loader's batches count by their time steps, and that makes a difference."""

    def __init__(self) -> None:
        self._watch = TimeFirstWatch()

    def on_steps(self, run: Run, reports: Sequence[Report]) -> None:
        for report in reports:
            self._watch.add(report.checks)


class WatchingShapes(Listener):
    """Warns once if a loader's batches come in many shapes, each of which is compiled anew."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], None] = {}

    def on_batch(self, run: Run, batch: Batch) -> None:
        if len(self._seen) > _MOST_SHAPES:
            return
        self._seen[tuple(np.shape(leaf) for leaf in jax.tree.leaves(batch))] = None
        if len(self._seen) > _MOST_SHAPES:
            *_, before, now = self._seen
            example = _first_change(batch, before, now)
            warn_user(
                f"The batches have had {len(self._seen)} different shapes, and the step is "
                f"compiled again for each{printable(example)}. Pad them to a few sizes, such as "
                "powers of two."
            )


def _first_change(batch: Batch, before: Sequence[Any], now: Sequence[Any]) -> str:
    """Words about the first of the batch's arrays whose shape is not what it was, if any."""
    for (path, _), old, new in zip(jax.tree.leaves_with_path(batch), before, now, strict=False):
        if old != new:
            return f": batch{jax.tree_util.keystr(path)} was {old} and is now {new}"
    return ""


class ProgressBar(Listener):
    """One bar for the whole run, with the latest value of the loss and of each metric."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._shown: dict[str, str] = {}

    @staticmethod
    def is_wanted(progress: bool | None) -> bool:
        """With `progress=None`, the bar shows only in terminals and notebooks."""
        if progress is not None:
            return bool(progress)
        return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())

    def on_start(self, run: Run) -> None:
        has_widgets = _in_notebook() and importlib.util.find_spec("ipywidgets") is not None
        tqdm = importlib.import_module("tqdm.auto" if has_widgets else "tqdm").tqdm
        length, steps_per_epoch = run.job.length, run.job.source.length()
        total = length.steps
        if length.epochs is not None and steps_per_epoch is not None:
            total = length.epochs * steps_per_epoch
        self._bar = tqdm(total=total, unit="step", file=sys.stdout if _in_notebook() else None)

    def on_steps(self, run: Run, reports: Sequence[Report]) -> None:
        self._show(run, reports[-1].values)

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        self._show(run, values)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, run: Run, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if is_number(value, values["loss"]):
                self._shown[printable(name)] = members.short_text(value)
        if run.history.skipped:
            self._shown["skipped"] = str(len(run.history.skipped))
        if run.job.length.epochs is not None:
            epoch = f"epoch {run.position.epoch + 1}/{run.job.length.epochs}"
            self._bar.set_description(epoch, refresh=False)
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update(run.steps_accepted - self._bar.n)


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


class UserCallback(Listener):
    """Calls the `callback=` of `fit` after each epoch, and does what its answer says."""

    def __init__(self, callback: Callable[[Any, History], Any]) -> None:
        self._callback = callback

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        answer = self._callback(run.trainer, run.history)
        if isinstance(answer, type(run.trainer)):
            run.replace_trainer(answer)
        elif isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_:
            if answer:
                run.stop()
        elif answer is not None:
            raise TypeError(
                f"The callback returned {describe(answer)}. "
                "Return None to go on, True to stop, or a trainer to go on with."
            )
