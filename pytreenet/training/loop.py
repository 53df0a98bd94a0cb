"""The training loop.

The loop only takes steps and keeps the history. It announces events to its listeners, and
`listeners.py` has those that save, validate, show progress and call the user's callback.
`ending.py` has what happens once the loop is left, for whatever reason.
"""

import dataclasses
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pytreenet.training.compiled import Compiled, CompiledOf
from pytreenet.training.data import Source
from pytreenet.training.ending import Ending
from pytreenet.training.history import History, record_epoch
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.position import Position
from pytreenet.training.signals import Signals
from pytreenet.training.window import Step, Window

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


class Listener:
    """The events of a run, in the order in which they come. A subclass overrides those it needs.

    Each event goes to the listeners in the order of their list. `on_interrupt`, `on_error` and
    `close` come with signals held, and come again if they raise.
    """

    def on_start(self, run: "Run") -> None:
        """The run is about to take its first step, or to go on from a checkpoint."""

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
    epochs: int
    metrics: Metrics
    listeners: Sequence[Listener]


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
        self._window = Window(trainer, compiled_of, job.metrics)
        self._unannounced: tuple[Report, ...] = ()
        self._mark: _Mark | None = None
        self._should_stop = False
        self._last_trainer: Trainer | None = None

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
    def steps_queued(self) -> int:
        return len(self._window.queued)

    def resumable_trainer(self) -> "Trainer":
        """`trainer`, with the position within the epoch in its field `place`."""
        return self.position.store_cursor_in(self.trainer)

    def replace_trainer(self, trainer: "Trainer") -> None:
        """Go on with another trainer. No step may be queued."""
        before: object = jax.tree.structure(self.trainer)
        after: object = jax.tree.structure(trainer)
        if before != after:
            self.position.structure_changed = True
        self._window.trainer = trainer

    def stop(self) -> None:
        """End the run after this epoch."""
        self._should_stop = True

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
        while not self.position.is_finished(self.job.epochs):
            self._take_steps()
            self._end_epoch()

    def _take_steps(self) -> None:
        window, listeners = self._window, self.job.listeners
        for batch in self.position.rest_of_epoch(self.job.source, self.trainer):
            # We wait before a step and not after it, so that the batch has loaded while the device
            # was working.
            pausing = [listener for listener in listeners if listener.wants_pause(self)]
            if pausing or len(window.queued) >= window.capacity:
                self.accept_queued_steps()
                for listener in pausing:
                    listener.on_pause(self)
            window.queue_step(batch)
        self.accept_queued_steps()

    def _end_epoch(self) -> None:
        values = self.position.tallies.result()
        for listener in self.job.listeners:
            values.update(listener.measure_epoch(self))
        record_epoch(self.history, self.position.epoch, values)
        self.position.keep_history_for_file()
        self._begin_change()  # A resumed run ends this epoch again, unless all listeners are done.
        for listener in self.job.listeners:
            listener.on_epoch_end(self, values)
        self.position.next_epoch(stopped_with_epochs=self.job.epochs if self._should_stop else 0)
        self._mark = None
        for listener in self.job.listeners:
            listener.between_epochs(self)

    def accept_queued_steps(self) -> None:
        self.undo_unfinished_change()
        while self._window.queued:
            after, steps = self._window.good_steps()
            self._begin_change()
            for batch, report in steps:
                self.position.record_step(batch, report)
            self._unannounced += tuple(report for _, report in steps)
            self._window.accept(after, steps)
            self._mark = None
        reports, self._unannounced = self._unannounced, ()
        if reports:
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
