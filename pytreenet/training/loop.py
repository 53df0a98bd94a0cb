"""The training loop.

The loop only takes steps and keeps the history. It announces events to its listeners, and
`listeners.py` has those that save, validate, show progress and call the user's callback.
`ending.py` has what happens once the loop is left, for whatever reason.
"""

import dataclasses
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from pytreenet.training import learned, members
from pytreenet.training.compiled import Compiled, CompiledOf
from pytreenet.training.data import Batch, Source
from pytreenet.training.ending import Ending
from pytreenet.training.history import History, record_entry
from pytreenet.training.length import MOST_QUEUED_STEPS, Length
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.nonfinite import Guard
from pytreenet.training.position import Position
from pytreenet.training.rate_factor import rate_factor_of, scaled_by
from pytreenet.training.signals import Signals
from pytreenet.training.window import Step, Window

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


class Listener:
    """The events of a run, in the order in which they come. A subclass overrides those it needs.

    Each event goes to the listeners in the order of their list. `on_interrupt`, `on_error` and
    `close` come with signals held, and come again if they raise. `on_steps` has them held too.

    The three events that name an epoch come for each entry of the history, so with
    `validate_every` they come at each validation. `between_epochs` also follows every real epoch.
    """

    def on_start(self, run: "Run") -> None:
        """The run is about to take its first step, or to go on from a checkpoint."""

    def on_batch(self, run: "Run", batch: Batch) -> None:
        """A batch has been loaded for the next step. This must be quick."""

    def wants_pause(self, run: "Run") -> bool:
        """Whether `on_pause` should come before the next step. A pause waits for the device.

        The loop asks before every step, so this must be quick.
        """
        return False

    def on_steps(self, run: "Run", reports: Sequence[Report]) -> None:
        """Some steps were accepted. Each step's report comes once, in order and on the host."""

    def on_pause(self, run: "Run") -> None:
        """This listener asked for a pause. No step is queued, so `run.trainer` is up to date."""

    def measure_epoch(self, run: "Run") -> Mapping[str, Any]:
        """The epoch's last step was accepted. Give any further values for the history."""
        return {}

    def on_epoch_end(self, run: "Run", values: Mapping[str, Any]) -> None:
        """The history has the epoch's `values`. A listener may stop the run or swap its trainer."""

    def between_epochs(self, run: "Run") -> None:
        """The position has moved to the start of the next epoch, which may never run."""

    def before_save(self, run: "Run") -> None:
        """The position is about to be saved. Put into it whatever a resumed run will need."""

    def on_finish(self, run: "Run") -> None:
        """The run has reached its length, or was stopped by a listener."""

    def on_interrupt(self, run: "Run") -> None:
        """Ctrl-C has ended the run, which is about to return its progress."""

    def on_error(self, run: "Run", errors: Sequence[BaseException]) -> None:
        """These errors have ended the run. `run.trainer` is the last good trainer."""

    def close(self) -> None:
        """The run is over, for whatever reason. This comes even if `on_start` did not."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What one call of `Trainer.fit` asks of the loop."""

    source: Source
    length: Length
    metrics: Metrics
    listeners: Sequence[Listener]
    nonfinite: str = "raise"
    checkpoint: Path | None = None


class _Mark(NamedTuple):
    """A run as it was before a change that must be made whole or not at all."""

    trainer: "Trainer"
    queued: list[Step]
    unannounced: tuple[Report, ...]
    position: Position


class Run:
    """The training loop. A listener may use its attributes, and its methods down to `stop`.

    An exception may come between any two lines. So the trainer and the position change only while
    `_mark` holds what they were, and `undo_unfinished_change` can go back to that.
    """

    def __init__(
        self, job: Job, trainer: "Trainer", position: Position, compiled_of: CompiledOf
    ) -> None:
        self.job, self.position = job, position
        self.signals = Signals()
        self._compiled_of = compiled_of
        self._guard = Guard(job.nonfinite, position)
        self._window = Window(trainer, compiled_of, job.metrics, self._guard)
        self._batches: Iterator[Batch] | None = None  # the rest of the epoch, once it has begun
        self._steps_before_run = int(trainer.steps) - position.steps
        self._unannounced: tuple[Report, ...] = ()
        self._mark: _Mark | None = None
        self._last_trainer: Trainer | None = None
        position.history._is_by_epoch = job.length.has_only_whole_epochs

    @property
    def trainer(self) -> "Trainer":
        """The trainer after the last accepted step."""
        return self._window.trainer

    @property
    def compiled(self) -> Compiled:
        return self._compiled_of(self.trainer)

    @property
    def history(self) -> History:
        return self.position.history

    @property
    def steps_accepted(self) -> int:
        """The steps since the start of the run, including those from before a resume."""
        return self.position.steps

    @property
    def step_number(self) -> int:
        """`trainer.steps`, without a question to the device."""
        return self._steps_before_run + self.position.steps

    @property
    def steps_queued(self) -> int:
        return len(self._window.queued)

    def resumable_trainer(self) -> "Trainer":
        """`trainer`, with the position within the epoch in its field `place`."""
        return self.position.store_cursor_in(self.trainer)

    def replace_trainer(self, trainer: "Trainer") -> None:
        """Go on with another trainer. No step may be queued.

        A retired member that has new parameters, as after `select`, trains again.
        """
        sizes = [members.count(each.model) for each in (self.trainer, trainer)]
        if sizes[0] != sizes[1] and (self.position.record is not None or self.position.retired):
            raise ValueError(
                f"A callback changed the number of members from {sizes[0]} to {sizes[1]}, which a "
                "run's checkpoint and its retired members cannot follow. Stop the run, select the "
                "members, and call fit again."
            )
        if _structure(self.trainer) != _structure(trainer):
            self.position.structure_changed = True
        if self.position.retired:
            self.position.revive(np.flatnonzero(learned.members_that_differ(self.trainer, trainer)))
        self._window.trainer = trainer
        self._steps_before_run = int(trainer.steps) - self.position.steps

    def finish_with(self, trainer: "Trainer") -> None:
        """Have the finished run return this trainer. A checkpoint keeps the one that can go on."""
        self._last_trainer = self.position.store_cursor_in(trainer)

    def stop(self, because_of_step: int | None = None) -> None:
        """End the run now. After a step, others may be queued, so it ends a fixed number later."""
        latest = self.position.steps
        if because_of_step is not None:
            latest = because_of_step - self._steps_before_run + MOST_QUEUED_STEPS
        self.position.ask_to_stop(latest)

    def train(self) -> tuple["Trainer", History]:
        return Ending(self).train()

    def progress(self) -> tuple["Trainer", History]:
        """The last good trainer and its history, once the loop has been left."""
        if self._last_trainer is None:
            try:
                self._last_trainer = self.resumable_trainer()
            except Exception:  # The device has failed, and cannot even store the cursor.
                return self.trainer, self.history
        return self._last_trainer, self.history

    def train_epochs(self) -> None:
        self.signals.catch([signal.SIGINT])
        for listener in self.job.listeners:
            listener.on_start(self)
        while not self.position.is_finished(self.job.length):
            self._reach(is_end_of_epoch=self._take_steps())
        self._guard.finish()
        for listener in self.job.listeners:
            listener.on_finish(self)

    def _take_steps(self) -> bool:
        """Go on until the history is due an entry. The result is true if the epoch ends first."""
        window, listeners = self._window, self.job.listeners
        if self._batches is None:
            self._batches = self.position.rest_of_epoch(self.job.source, self.trainer)
        while not self._has_reached_entry():
            batch = next(self._batches, None)
            if batch is None:
                self._batches = None
                break
            for listener in listeners:
                listener.on_batch(self, batch)
            # We wait before a step and not after it, so that the batch has loaded while the device
            # was working.
            pausing = [listener for listener in listeners if listener.wants_pause(self)]
            if pausing or len(window.queued) >= window.capacity:
                self.accept_queued_steps()
                for listener in pausing:
                    listener.on_pause(self)
            window.queue_step(batch)
        self.accept_queued_steps()
        return self._batches is None

    def _has_reached_entry(self) -> bool:
        steps = self.steps_accepted + self.steps_queued
        if self.position.stop_at is not None and steps >= self.position.stop_at:
            return True
        return steps > self.position.steps_at_last_entry and self.job.length.has_entry_at(steps)

    def _reach(self, is_end_of_epoch: bool) -> None:
        """Give the history its entry if one is due, and move the position on."""
        position, length = self.position, self.job.length
        has_entry = position.steps > position.steps_at_last_entry and (
            not is_end_of_epoch or length.has_entry_after_epoch(position.epoch + 1)
        )
        values = self._record_entry() if has_entry else {}
        self._begin_change()  # A resumed run ends this entry again, unless all listeners are done.
        if has_entry:
            for listener in self.job.listeners:
                listener.on_epoch_end(self, values)
            position.next_entry()
        if position.steps == position.steps_at_last_entry:
            position.stop_if_asked(length)
        if is_end_of_epoch:
            position.next_epoch()
        self._mark = None
        for listener in self.job.listeners:
            listener.between_epochs(self)

    def _record_entry(self) -> dict[str, Any]:
        values = self._guard.blanked(self.position.training_values())
        for listener in self.job.listeners:
            values.update(listener.measure_epoch(self))
        entry = len(self.position.entry_steps)
        record_entry(self.history, entry, values)
        self.history.steps[entry:] = [self.step_number]
        self.position.keep_history_for_file()
        return values

    def accept_queued_steps(self) -> None:
        self.undo_unfinished_change()
        while self._window.queued:
            after, steps = self._window.good_steps()
            self._begin_change()
            for batch, report in steps:
                self.position.record_step(batch, report)
                self._guard.note_step(report, self.step_number)
            self._unannounced += tuple(report for _, report in steps)
            self._window.accept(after, steps)
            self._mark = None
        if self._unannounced:
            self.signals.hold_during(self._announce_steps)

    def _announce_steps(self) -> None:
        reports, self._unannounced = self._unannounced, ()
        for listener in self.job.listeners:
            listener.on_steps(self, reports)

    def _begin_change(self) -> None:
        window = self._window
        self._mark = _Mark(window.trainer, window.queued, self._unannounced, self.position.copy())

    def undo_unfinished_change(self) -> None:
        if self._mark is not None:
            self._window.trainer, self._window.queued, self._unannounced, position = self._mark
            self.position.go_back_to(position)
            self._mark = None


def _structure(trainer: "Trainer") -> object:
    """All of a trainer that a file does not hold. It does hold a factor of the rate."""
    return jax.tree.structure(scaled_by(trainer, rate_factor_of(trainer)))
