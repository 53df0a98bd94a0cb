"""The training loop.

The loop only takes steps and keeps the history. It announces events to its listeners, and
`listeners.py` has those that save, validate, show progress and call the user's callback.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from pytreenet.training.compiled import Compiled, CompiledOf
from pytreenet.training.data import Source
from pytreenet.training.history import History, NonFiniteError, record_epoch
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.resume import Position
from pytreenet.training.window import Window

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


class Listener:
    """The events of a run, in the order in which they come. A subclass overrides those it needs.

    Each event goes to the listeners in the order of their list.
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

    def close(self) -> None:
        """The run is over, for whatever reason. This comes even if `on_start` did not."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What one call of `Trainer.fit` asks of the loop."""

    source: Source
    epochs: int
    metrics: Metrics
    listeners: Sequence[Listener]


class Run:
    """The training loop. Its public attributes and methods are what a listener may use."""

    def __init__(
        self, job: Job, trainer: "Trainer", position: Position, compiled_of: CompiledOf
    ) -> None:
        self.job, self.position = job, position
        self._compiled_of = compiled_of
        self._window = Window(trainer, compiled_of, job.metrics, self._record)
        self._unannounced: list[Report] = []
        self._should_stop = False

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
        return len(self.position.history.step_losses)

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
        try:
            self._train_until_ctrl_c()
        except Exception as error:
            self._attach_progress(error)
            raise
        else:
            if self.history.interrupted:
                for listener in self.job.listeners:
                    listener.on_interrupt(self)
        finally:
            for listener in self.job.listeners:
                listener.close()
        return self.resumable_trainer(), self.history

    def _train_until_ctrl_c(self) -> None:
        try:
            for listener in self.job.listeners:
                listener.on_start(self)
            while not self.position.is_finished(self.job.epochs):
                self._take_steps()
                self._end_epoch()
        except BaseException as error:
            if not _is_ctrl_c(error):
                raise
            self.history.interrupted = True
        finally:
            self._accept_queued_steps()

    def _take_steps(self) -> None:
        window, listeners = self._window, self.job.listeners
        for batch in self.position.rest_of_epoch(self.job.source, self.trainer):
            # We wait before a step and not after it, so that the batch has loaded while the device
            # was working.
            pausing = [listener for listener in listeners if listener.wants_pause(self)]
            if pausing or len(window.queued) >= window.capacity:
                self._accept_queued_steps()
                for listener in pausing:
                    listener.on_pause(self)
            window.queue_step(batch)
        self._accept_queued_steps()

    def _end_epoch(self) -> None:
        values = self.position.means.result()
        for listener in self.job.listeners:
            values.update(listener.measure_epoch(self))
        record_epoch(self.history, self.position.epoch, values)
        for listener in self.job.listeners:
            listener.on_epoch_end(self, values)
        self.position.next_epoch(stopped_with_epochs=self.job.epochs if self._should_stop else 0)
        for listener in self.job.listeners:
            listener.between_epochs(self)

    def _accept_queued_steps(self) -> None:
        self._window.finish()
        reports, self._unannounced = self._unannounced, []
        if reports:
            for listener in self.job.listeners:
                listener.on_steps(self, reports)

    def _record(self, report: Report) -> None:
        """The window calls this while it holds back Ctrl-C, so the listeners are told later."""
        self.position.record_step(report)
        self._unannounced.append(report)

    def _attach_progress(self, error: Exception) -> None:
        """Give the error `.trainer` and `.history`, so that the work so far is not lost."""
        is_nonfinite = isinstance(error, NonFiniteError)
        if not is_nonfinite and self.steps_accepted == 0:
            return
        trainer = self.resumable_trainer()
        vars(error).update(trainer=trainer, history=self.history)
        if not is_nonfinite:  # A `NonFiniteError` says so in its own message.
            error.add_note(f"The trainer after step {trainer.steps} is this error's .trainer.")


def _is_ctrl_c(error: BaseException | None) -> bool:
    """JAX wraps an interrupt that lands in one of its callbacks in an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None
