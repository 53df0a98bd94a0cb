"""The base of callbacks, and what a callback sees of a run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pytreenet._base import describe
from pytreenet.core import Module
from pytreenet.training.history import History, record_entry
from pytreenet.training.learned import member_indices
from pytreenet.training.tally import on_host

if TYPE_CHECKING:
    from pytreenet.training import loop
    from pytreenet.training.trainer import Trainer


class Callback:
    """The base of what `fit` takes as `callbacks=`. A subclass overrides the events that it needs.

    A callback is a plain Python object, which may change its own attributes. With `checkpoint=`
    those are saved with the run, so a resumed run goes on as an unbroken one would.

    >>> class CountSteps(callbacks.Callback):
    ...     def on_start(self, run):
    ...         self.count = 0
    ...     def on_step(self, run, step, values):
    ...         self.count += 1
    >>> counter, xs = CountSteps(), jnp.ones((8, 1))
    >>> trainer = ptn.Trainer(nn.Linear(1, 1).init(0), optax.sgd(0.1), loss=F.mse_loss)
    >>> trainer, history = trainer.fit((xs, xs), steps=5, callbacks=[counter])
    >>> counter.count
    5
    """

    def on_start(self, run: "Run") -> None:
        """`fit` is about to train. In a resumed run, `load_state_dict` comes right after this."""

    def on_step(self, run: "Run", step: int, values: Mapping[str, Any]) -> None:
        """The trainer's step number `step`, from 1, gave this loss and these metrics.

        Each accepted step comes once and in order, but up to 64 steps late, so that the device
        never waits. Metrics that are modules have no value for a single step.
        """

    def on_epoch_end(self, run: "Run", values: Mapping[str, Any]) -> None:
        """The history has a new entry, `values`: after an epoch, or `validate_every` steps."""

    def on_end(self, run: "Run") -> None:
        """The run has finished or was stopped by a callback. `fit` will return `run.trainer`."""

    def close(self) -> None:
        """`fit` is over, even if by an error or Ctrl-C. Release what `on_start` has opened."""

    def state_dict(self) -> dict[str, Any]:
        """What to save with the run: by default every attribute but functions and paths.

        A file holds numbers, strings, arrays, and lists, tuples, sets and dicts of those.
        """

        def is_setting(value: Any) -> bool:
            is_function = callable(value) and not isinstance(value, Module)
            return is_function or isinstance(value, os.PathLike)

        return {name: value for name, value in vars(self).items() if not is_setting(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        vars(self).update(state)


class Run:
    """What a callback sees of a call of `fit`, and its ways to steer it."""

    def __init__(self, run: "loop.Run", is_resumed: bool) -> None:
        self._run, self._is_resumed = run, is_resumed
        self._event = "on_start"
        self._step: int | None = None  # the step of `on_step`
        self._values: dict[str, Any] = {}  # those of `on_epoch_end`
        self._validated: Any = None

    @property
    def trainer(self) -> "Trainer":
        """The current trainer. `on_epoch_end` and `on_end` may assign it. `on_step` has none."""
        self._require_event("Using run.trainer", "on_epoch_end", "on_start", "on_end")
        return self._run.progress()[0] if self._event == "on_end" else self._run.trainer

    @trainer.setter
    def trainer(self, trainer: "Trainer") -> None:
        self._require_event("Assigning run.trainer", "on_epoch_end", "on_end")
        if not isinstance(trainer, type(self._run.trainer)):
            raise TypeError(f"run.trainer must be a Trainer, not {describe(trainer)}.")
        if self._event == "on_end":
            self._run.finish_with(trainer)
        else:
            self._run.replace_trainer(trainer)

    @property
    def validated(self) -> "Trainer":
        """In `on_epoch_end`, the trainer that the values are of, whatever was assigned since."""
        self._require_event("Using run.validated", "on_epoch_end")
        return cast("Trainer", self._validated)

    @property
    def checkpoint(self) -> Path | None:
        """The run's own file, if it has one."""
        return self._run.job.checkpoint

    @property
    def history(self) -> History:
        """The history so far."""
        return self._run.history

    @property
    def is_resumed(self) -> bool:
        """Whether the checkpoint has a state for this callback."""
        return self._is_resumed

    def stop(self) -> None:
        """End the run. From `on_step`, it ends 64 steps after that one, or at an earlier entry."""
        self._run.stop(self._step if self._event == "on_step" else None)

    def retire(self, members: Any) -> None:
        """Hold these members of an ensemble still. The run ends once all have retired."""
        self._require_event("run.retire", "on_epoch_end")
        indices = member_indices(self.trainer.model, members, "retire")
        self._run.position.retire(indices.tolist())
        if len(self._run.position.retired) == len(self.trainer.model):
            self.stop()

    def log(self, name: str, value: Any) -> None:
        """Add a number or an array to the history's newest entry. Later callbacks see it too."""
        self._require_event("run.log", "on_epoch_end")
        self._values[name] = on_host(value)
        entry = len(self._run.position.entry_steps)
        record_entry(self.history, entry, {name: self._values[name]})

    def _require_event(self, action: str, *events: str) -> None:
        if self._event not in events:
            raise RuntimeError(
                f"{action} is not possible in {self._event}. Do it in {events[0]}, where no step "
                "is under way, and pass validate_every= to have that come more often."
            )
