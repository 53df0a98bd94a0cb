"""Running steps without waiting for each, and without losing one.

Steps are queued in windows and donate their buffers, and the device is waited for once a window.
The trainer from the window's start is kept, with the window's batches, so that after a NaN or a
Ctrl-C the steps can be replayed to just the right point. Nothing is added to the compiled step.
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

from pytreenet.core import walking
from pytreenet.core.arrays import is_inexact
from pytreenet.training import steps
from pytreenet.training.batching import Batch
from pytreenet.training.history import NonFiniteError
from pytreenet.training.metrics import Metrics

Record = Callable[[dict[str, Any], int], None]  # told each accepted step's values and size

_WINDOW_SECONDS = 0.5
_WINDOW_STEPS = 4, 64
_WINDOW_BYTES = 2**28  # of batches kept for a replay


_copy_leaves = jax.jit(lambda leaves: [jnp.copy(leaf) for leaf in leaves])


def _copy(trainer: Any) -> Any:
    """Buffers that are safe to donate: not the caller's, and one for each leaf."""
    leaves, treedef = jax.tree.flatten(trainer)
    return jax.tree.unflatten(treedef, _copy_leaves(leaves))


@jax.jit
def _spoiled(before: Any, after: Any) -> jax.Array:
    """Whether a finite value has stopped being so. A buffer may turn -inf, as masks do."""
    was = {path: value for path, _, value in walking.leaves(before)}
    flags = [jnp.array(False)]
    for path, role, new in walking.leaves(after):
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
        self.window: list[tuple[Batch, steps.Values, int]] = []
        self.length, self.opened = _WINDOW_STEPS[0], 0.0

    def advance(self, batch: Batch) -> None:
        if not self.window:
            self.live, self.opened = _copy(self.good), time.perf_counter()
        live, self.live = self.live, None
        live, values, limits = steps.update_in_place(live, batch, self.metrics)
        limits.enforce(batch)
        self.window.append((batch, values, limits.weight(batch)))
        self.live = live

    def check(self) -> None:
        """Wait for the window's steps, and accept them or raise `NonFiniteError`."""
        window = self.window
        if not window:
            return
        if self.live is None:
            return self._replay()
        values, spoiled = jax.device_get(
            ([v for _, v, _ in window], _spoiled(self.good.model, self.live.model))
        )
        if spoiled or not all(np.isfinite(np.float64(each["loss"])) for each in values):
            return self._replay()
        with _uninterrupted():
            self.good, self.window = self.live, []
            for (_, _, size), each in zip(window, values, strict=True):
                self.record(each, size)
        pace = (time.perf_counter() - self.opened) / len(window)
        weight = sum(leaf.nbytes for leaf in jax.tree.leaves(window[0][0]))
        fitting = min(_WINDOW_SECONDS / max(pace, 1e-9), _WINDOW_BYTES / max(weight, 1))
        self.length = int(np.clip(fitting, *_WINDOW_STEPS))
        return None

    def _replay(self) -> None:
        window, self.window = self.window, []
        for batch, _, size in window:
            after, values, _ = steps.update_in_place(_copy(self.good), batch, self.metrics)
            loss = float(values["loss"])
            if not np.isfinite(loss):
                raise self._failure(f"The loss is {loss}", batch)
            if _spoiled(self.good.model, after.model):
                raise self._failure(f"The loss is {loss:.4g}, but the update is not finite,", batch)
            with _uninterrupted():
                self.good = after
                self.record(jax.device_get(values), size)

    def _failure(self, cause: str, batch: Batch) -> NonFiniteError:
        step = int(self.good.steps) + 1
        clean = all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(batch))
        fix = "Try a lower learning rate." if clean else "Its batch is not finite: clean the data."
        error = NonFiniteError(
            f"{cause} at step {step}. {fix} The last good trainer is this error's .trainer."
        )
        error.step, error.batch = step, batch
        return error
