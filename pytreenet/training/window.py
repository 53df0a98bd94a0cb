"""Running steps without waiting for each one, and without losing any.

A window is a series of steps that are queued on the device, each donating its buffers to the next.
We wait for the device once for each window, and then accept its steps. Until then we keep the
trainer from before the window, and the window's batches, so that we can replay the steps.

Say that step 8 was accepted, steps 9 to 12 are queued, and step 11 gives NaN. `finish` sees the
NaN, and runs the steps again one at a time from the trainer of step 8. It accepts steps 9 and 10,
and raises `NonFiniteError` at step 11. A Ctrl-C that cuts a step short is mended by a replay too.
"""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_inexact
from pytreenet.core import Module, walk_arrays
from pytreenet.training import members
from pytreenet.training.compiled import CompiledOf
from pytreenet.training.data import Batch
from pytreenet.training.debug import nonfinite_error
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.sharding import ShardingPlan, run_on_mesh
from pytreenet.training.tally import on_host

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

_TARGET_SECONDS = 0.5
_FEWEST_STEPS, _MOST_STEPS = 4, 64
_MOST_BATCH_BYTES = 2**28  # This limits the batches that are kept for a replay.


class Window:
    """The steps that are queued, and the trainer from before them.

    `trainer` has taken only accepted steps. Its buffers are never donated, so it is always safe to
    hand out. `on_accept` gets the report of each accepted step, in order and on the host.
    """

    def __init__(
        self,
        trainer: "Trainer",
        compiled_of: CompiledOf,
        metrics: Metrics,
        on_accept: Callable[[Report], None],
    ) -> None:
        self.trainer = trainer
        self.queued: list[tuple[Batch, Report]] = []
        self.capacity = _FEWEST_STEPS
        self._compiled_of, self._metrics, self._on_accept = compiled_of, metrics, on_accept
        # This is the trainer after the queued steps, or None if the last step was cut short.
        self._latest: Trainer | None = None
        self._start_time = 0.0

    def queue_step(self, batch: Batch) -> None:
        if not self.queued:
            self._latest = _copy(self.trainer)
            self._start_time = time.perf_counter()
        # The step uses up this trainer's buffers, so we must not keep it if the step is cut short.
        donated, self._latest = self._latest, None
        assert donated is not None
        after, report = self._compiled_of(donated).update_in_place(donated, batch, self._metrics)
        report.checks.enforce(batch)
        self.queued.append((batch, report))
        self._latest = after

    def finish(self) -> None:
        """Wait for the queued steps, and accept them or raise `NonFiniteError`."""
        queued, after = self.queued, self._latest
        if not queued:
            return
        if after is None:
            self._replay()
            return
        reports, bad_update = self._wait_for([report for _, report in queued], after)
        if bad_update.any() or not _losses_are_finite(reports):
            self._replay()
            return
        self._accept(after, reports)
        # Every process must wait at the same steps, and their clocks differ.
        if jax.process_count() == 1:
            self._adapt_capacity(len(queued), first_batch=queued[0][0])

    def _replay(self) -> None:
        queued, self.queued = self.queued, []
        compiled = self._compiled_of(self.trainer)
        for batch, _ in queued:
            after, report = compiled.update_in_place(_copy(self.trainer), batch, self._metrics)
            reports, bad_update = self._wait_for([report], after)
            if bad_update.any() or not _losses_are_finite(reports):
                raise nonfinite_error(self.trainer, compiled.plan, batch, reports[0], bad_update)
            self._accept(after, reports)

    def _wait_for(self, reports: list[Report], after: "Trainer") -> tuple[list[Report], Any]:
        """The reports on the host, and whether an array has stopped being finite in `after`."""
        plan = self._compiled_of(self.trainer).plan
        reports, bad_update = jax.device_get((reports, _is_bad_update(plan, self.trainer, after)))
        return reports, bad_update

    def _accept(self, after: "Trainer", reports: list[Report]) -> None:
        with _ctrl_c_deferred():  # The trainer and the records of its steps must move on together.
            self.trainer, self.queued = after, []
            for report in reports:
                self._on_accept(report)

    def _adapt_capacity(self, steps: int, first_batch: Batch) -> None:
        seconds_per_step = (time.perf_counter() - self._start_time) / steps
        bytes_per_batch = sum(leaf.nbytes for leaf in jax.tree.leaves(first_batch))
        by_time = _TARGET_SECONDS / max(seconds_per_step, 1e-9)
        by_memory = _MOST_BATCH_BYTES / max(bytes_per_batch, 1)
        self.capacity = int(np.clip(min(by_time, by_memory), _FEWEST_STEPS, _MOST_STEPS))


@jax.jit
def _copy_leaves(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


def _copy(trainer: "Trainer") -> "Trainer":
    """A trainer that is safe to donate: no buffer is the caller's, and no two leaves share one."""
    leaves, structure = jax.tree.flatten(trainer)
    copy: Trainer = jax.tree.unflatten(structure, _copy_leaves(leaves))
    return copy


def _losses_are_finite(reports: list[Report]) -> bool:
    return bool(np.isfinite([on_host(report.values["loss"]) for report in reports]).all())


@functools.partial(jax.jit, static_argnums=0)
def _is_bad_update(plan: ShardingPlan | None, before: "Trainer", after: "Trainer") -> jax.Array:
    def compare(before: "Trainer", after: "Trainer") -> jax.Array:
        return members.compare_each(_became_nonfinite, before.model, after.model)

    return run_on_mesh(plan, compare, before, after)


def _became_nonfinite(before: Module, after: Module) -> jax.Array:
    """Whether a value that was finite is no longer so. A buffer may become -inf, as masks do."""
    old_arrays = {path: array for path, _, array in walk_arrays(before)}
    flags = [jnp.array(False)]
    for path, role, new in walk_arrays(after):
        old = old_arrays.get(path)
        if is_inexact(new) and old is not None and old.shape == new.shape:
            is_allowed = jnp.isfinite(new)
            if role.buffer:
                is_allowed |= new == -jnp.inf
            flags.append((jnp.isfinite(old) & ~is_allowed).any())
    return jnp.stack(flags).any()


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Hold back a Ctrl-C until the end of the block."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or not signal.getsignal(signal.SIGINT):
        yield  # No Python handler can interrupt this block.
        return
    received: list[int] = []
    usual_handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual_handler)
        if received:
            signal.raise_signal(signal.SIGINT)
