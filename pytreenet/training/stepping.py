"""Running steps without waiting for each, and without losing one.

Steps are queued in windows and donate their buffers, and the device is waited for once a window.
The trainer from the window's start is kept, with the window's batches, so that after a NaN or a
Ctrl-C the steps can be replayed to just the right point.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_inexact
from pytreenet.core import walk_arrays
from pytreenet.training import steps
from pytreenet.training.batching import Batch
from pytreenet.training.diagnosing import failure
from pytreenet.training.measuring import Report
from pytreenet.training.members import is_ensemble
from pytreenet.training.metrics import Metrics, on_host

Record = Callable[[Report], None]  # told of each accepted step

_WINDOW_SECONDS = 0.5
_WINDOW_STEPS = 4, 64
_WINDOW_BYTES = 2**28  # of batches kept for a replay


_copy_leaves = jax.jit(lambda leaves: [jnp.copy(leaf) for leaf in leaves])


def _copy(trainer: Any) -> Any:
    """Buffers that are safe to donate: not the caller's, and one for each leaf."""
    leaves, treedef = jax.tree.flatten(trainer)
    return jax.tree.unflatten(treedef, _copy_leaves(leaves))


@jax.jit
def _spoiled(before: Any, after: Any) -> Any:
    return steps.on_mesh(lambda was, now: _has_turned(was.model, now.model), before, after)


def _has_turned(before: Any, after: Any) -> jax.Array:
    """Whether a finite value has stopped being so. A buffer may turn -inf, as masks do."""
    if is_ensemble(before):
        return jax.vmap(_has_turned)(before.members, after.members)
    was = {path: value for path, _, value in walk_arrays(before)}
    flags = [jnp.array(False)]
    for path, role, new in walk_arrays(after):
        if is_inexact(new) and path in was and was[path].shape == new.shape:
            fine = jnp.isfinite(new) | (role.buffer & (new == -jnp.inf))
            flags.append((jnp.isfinite(was[path]) & ~fine).any())
    return jnp.stack(flags).any()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, so that the trainer and its records move on together."""
    held: list[int] = []
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(
        signal.SIGINT
    ):
        yield
        return
    usual = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            signal.raise_signal(signal.SIGINT)


class Stepper:
    """The trainer's way through the batches. `good` is always safe to hand out."""

    def __init__(self, trainer: Any, metrics: Metrics, record: Record) -> None:
        self.good, self.metrics, self.record = trainer, metrics, record
        self.live: Any = None  # the trainer after the window, unless a step was cut short
        self.window: list[tuple[Batch, Report]] = []
        self.length, self.opened = _WINDOW_STEPS[0], 0.0

    def advance(self, batch: Batch) -> None:
        if not self.window:
            self.live, self.opened = _copy(self.good), time.perf_counter()
        live, self.live = self.live, None
        live, report = steps.update_in_place(live, batch, self.metrics)
        report.limits.enforce(batch)
        self.window.append((batch, report))
        self.live = live

    def check(self) -> None:
        """Wait for the window's steps, and accept them or raise `NonFiniteError`."""
        window = self.window
        if not window:
            return
        if self.live is None:
            return self._replay()
        reports, spoiled = jax.device_get(
            ([report for _, report in window], _spoiled(self.good, self.live))
        )
        if spoiled.any() or not np.isfinite([on_host(r.values["loss"]) for r in reports]).all():
            return self._replay()
        with _uninterrupted():
            self.good, self.window = self.live, []
            for report in reports:
                self.record(report)
        if jax.process_count() > 1:  # every process must wait at the same steps
            return None
        pace = (time.perf_counter() - self.opened) / len(window)
        weight = sum(leaf.nbytes for leaf in jax.tree.leaves(window[0][0]))
        fitting = min(_WINDOW_SECONDS / max(pace, 1e-9), _WINDOW_BYTES / max(weight, 1))
        self.length = int(np.clip(fitting, *_WINDOW_STEPS))
        return None

    def _replay(self) -> None:
        window, self.window = self.window, []
        for batch, _ in window:
            after, report = steps.update_in_place(_copy(self.good), batch, self.metrics)
            report, spoiled = jax.device_get((report, _spoiled(self.good, after)))
            loss = on_host(report.values["loss"])
            if spoiled.any() or not np.isfinite(loss).all():
                raise failure(self.good, batch, report, spoiled)
            with _uninterrupted():
                self.good = after
                self.record(report)
