"""Hands the loop's events to the user's callbacks, and keeps their state with the run."""

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytreenet._base import describe, nearest, warn_user
from pytreenet.core import signature_of
from pytreenet.training import callback, members, stored_state
from pytreenet.training.callback import Callback
from pytreenet.training.data import Batch
from pytreenet.training.history import record_entry
from pytreenet.training.loop import Listener, Run
from pytreenet.training.loss import Report
from pytreenet.training.scores import shape_of_result
from pytreenet.training.tally import on_host


def checked_callbacks(given: Any) -> dict[str, Callback]:
    """Each callback under its name in a checkpoint, such as "CSVLogger" and then "CSVLogger 2"."""
    by_name: dict[str, Callback] = {}
    counts = collections.Counter[str]()
    if not isinstance(given, Iterable):
        given = [] if given is None else [given]
    for each in given:
        if isinstance(each, type):
            raise TypeError(f"callbacks has the class {each.__name__}. Use {each.__name__}().")
        if not isinstance(each, Callback):
            raise TypeError(
                f"callbacks has {describe(each)}, which is no callbacks.Callback. Subclass that, "
                "or pass a function of (trainer, history) as callback=."
            )
        name = type(each).__name__
        counts[name] += 1
        by_name[name if counts[name] == 1 else f"{name} {counts[name]}"] = each
    return by_name


def _settings_of(each: Callback, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that hold a plain argument of the constructor, which no run has changed.

    They are not saved while they stay so, and a resumed run can then be given other values.
    """
    if type(each).state_dict is not Callback.state_dict:
        return {}
    arguments = signature_of(type(each).__init__).parameters
    return {
        name: value
        for name, value in vars(each).items()
        if name.lstrip("_") in arguments and name not in stored and np.isscalar(value)
    }


def _is_stock(each: Callback) -> bool:
    return type(each).__module__.startswith("pytreenet.")


def _require_number(run: Run, batch: Batch, monitor: str, asker: str) -> None:
    """Of the values in a history, only that of a metric which is a module may be an array."""
    metrics = {name: each.value for name, each in run.job.metrics}
    name = monitor if monitor in metrics else monitor.removeprefix("val_")
    summaries = run.compiled.trace_update(run.trainer, batch, run.job.metrics).summaries or {}
    if name not in summaries:
        return
    of_members = members.shape_of(run.trainer.model)
    if shape := shape_of_result(metrics[name], summaries[name][0], len(of_members)):
        raise ValueError(
            f"{asker} monitors {monitor!r}, which has the shape {(*of_members, *shape)}. "
            "Monitor a number."
        )


class _Unseen(NamedTuple):
    """An accepted step that a callback has yet to see. It is saved if the run ends before that."""

    callback: str
    step: int
    values: dict[str, Any]


class Callbacks(Listener):
    def __init__(self, callbacks: Mapping[str, Callback], has_validation: bool) -> None:
        self._callbacks, self._has_validation = callbacks, has_validation
        self._watching_steps = [
            name for name, each in callbacks.items() if type(each).on_step is not Callback.on_step
        ]
        self._views: dict[str, callback.Run] = {}
        self._unseen = collections.deque[_Unseen]()
        self._has_started = self._has_failed = self._has_checked_names = False
        self._entries_at_snapshot: int | None = None
        self._warned_of: set[tuple[str, str]] = set()
        self._settings: dict[str, dict[str, Any]] = {}
        self._logged: set[str] = set()  # the names that callbacks have added to the history
        # A stock callback's state stays here until an event may have changed it.
        self._current_states: dict[str, dict[str, Any]] = {}

    def on_start(self, run: Run) -> None:
        stored = run.position.callbacks
        states = stored.get("states", {})
        for name, each in self._callbacks.items():
            self._views[name] = callback.Run(run, is_resumed=name in states)
            self._settings[name] = _settings_of(each, states.get(name, {}))
            each.on_start(self._views[name])
            if name in states:
                each.load_state_dict(stored_state.copied(states[name]))
        dropped = [name for name in states if states[name] and name not in self._callbacks]
        if dropped and not run.position.is_finished(run.job.length):
            warn_user(
                f"The checkpoint's run had the callbacks {', '.join(dropped)}, whose state is "
                "dropped. Pass the same callbacks, or name another file."
            )
        unseen = (_Unseen(*each) for each in stored.get("unseen", ()))
        self._unseen.extend(each for each in unseen if each.callback in self._callbacks)
        self._logged = set(stored.get("logged", ()))
        self._has_started = True
        run.signals.hold_during(self._show_steps)

    def on_batch(self, run: Run, batch: Batch) -> None:
        """Before the first step, check that each callback's `monitor` will be a number.

        A user's callback may log any name, so this stops at the first of those.
        """
        if self._has_checked_names:
            return
        self._has_checked_names = True
        logged: list[str] = []
        for each in self._callbacks.values():
            if not _is_stock(each):
                return
            monitor = getattr(each, "monitor", None)
            if monitor is not None and monitor not in logged:
                self._require_name(run, batch, monitor, type(each).__name__)
                _require_number(run, batch, monitor, type(each).__name__)
            logged += getattr(each, "_logs", ())

    def _require_name(self, run: Run, batch: Batch, name: str, asker: str) -> None:
        arguments = run.trainer, batch, run.job.metrics
        known = run.compiled.trace_update(*arguments).names()
        if self._has_validation:
            known += [f"val_{each}" for each in known]
        if name in known:
            return
        if self._has_validation:  # An objective may report more in evaluation mode.
            known += [f"val_{each}" for each in run.compiled.trace_evaluate(*arguments).names()]
        if name not in known:
            needs_data = name.startswith("val_") and not self._has_validation
            fix = " Pass validation=." if needs_data else nearest(name, known)
            raise ValueError(
                f"{asker} monitors {name!r}, and the history will have only "
                f"{list(dict.fromkeys(known))}.{fix}"
            )

    def on_steps(self, run: Run, reports: Sequence[Report]) -> None:
        if not self._watching_steps:
            return
        for step, report in enumerate(reports, run.step_number - len(reports) + 1):
            if report.left_out is None or not report.left_out.all():
                values = {name: on_host(value) for name, value in report.values.items()}
                self._unseen += [_Unseen(name, step, values) for name in self._watching_steps]
        self._show_steps()

    def _show_steps(self) -> None:
        while self._unseen and not self._has_failed:
            name, step, values = self._unseen[0]
            self._has_failed = True  # This stays if the callback raises.
            view = self._view(name, "on_step")
            view._step = step
            self._callbacks[name].on_step(view, step, values)
            self._has_failed = False
            self._unseen.popleft()

    def measure_epoch(self, run: Run) -> Mapping[str, Any]:
        """A run that stops within `on_epoch_end` is saved as it was before, and ends it again."""
        if run.position.record is not None:
            self.before_save(run)
            self._entries_at_snapshot = len(run.position.entry_steps)
        return {}

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        with_logged, validated = dict(values), run.trainer
        for name, each in self._callbacks.items():
            view = self._view(name, "on_epoch_end")
            view._values, view._validated = with_logged, validated
            each.on_epoch_end(view, with_logged)
            view._validated = None  # This would hold a copy of the trainer in memory.
        self._logged |= with_logged.keys() - values.keys()
        missing = {name: run.history[name][-1] * np.nan for name in self._logged - {*with_logged}}
        record_entry(run.history, len(run.position.entry_steps), missing)

    def before_save(self, run: Run) -> None:
        if self._has_started and self._entries_at_snapshot != len(run.position.entry_steps):
            run.position.callbacks = {
                "states": {name: self._state_of(name) for name in self._callbacks},
                "unseen": [tuple(each) for each in self._unseen],
                "logged": sorted(self._logged),
            }

    def _state_of(self, name: str) -> dict[str, Any]:
        if name in self._current_states:
            return self._current_states[name]
        state, settings = {}, self._settings[name]
        for key, value in self._callbacks[name].state_dict().items():
            if key in settings and settings[key] is value:
                continue
            try:
                state[key] = stored_state.copied(value)
            except TypeError as error:
                if (name, key) not in self._warned_of:
                    self._warned_of.add((name, key))
                    warn_user(
                        f"{name}'s {key!r} is not saved with the run, because {error}. Override "
                        "state_dict, to give numbers and arrays for it or to leave it out."
                    )
        if _is_stock(self._callbacks[name]):
            self._current_states[name] = state
        return state

    def on_finish(self, run: Run) -> None:
        for name, each in self._callbacks.items():
            each.on_end(self._view(name, "on_end"))

    def close(self) -> None:
        """Each callback that has started is closed once, even if another raises."""
        started, self._views = self._views, {}
        with contextlib.ExitStack() as stack:
            for name in reversed(started):
                stack.callback(self._callbacks[name].close)

    def _view(self, name: str, event: str) -> callback.Run:
        """What to hand to a callback for an event. A user's may change the other callbacks too."""
        if _is_stock(self._callbacks[name]):
            self._current_states.pop(name, None)
        else:
            self._current_states.clear()
        view = self._views[name]
        view._event = event
        return view
