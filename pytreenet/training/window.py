"""Running steps without waiting for each one, and without losing any.

A window is a series of steps that are queued on the device, each donating its buffers to the next.
We wait for the device once for each window, and then accept its steps. Until then we keep the
trainer from before the window, and the window's batches, so that we can replay the steps.

Say that step 8 was accepted, steps 9 to 12 are queued, and step 11 gives NaN. `good_steps` sees the
NaN, and from then on runs one step at each call, from the trainer of step 8. It gives steps 9 and
10, and at step 11 does what the `Guard` says: it raises `NonFiniteError`, or undoes that step. A
step that was cut short is mended by a replay too.
"""

import functools
import time
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pytreenet.training.compiled import CompiledOf
from pytreenet.training.data import Batch
from pytreenet.training.debug import nonfinite_error
from pytreenet.training.length import MOST_QUEUED_STEPS
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.nonfinite import Guard

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

Step = tuple[Batch, Report]

_TARGET_SECONDS = 0.5
_FEWEST_STEPS = 4
_MOST_BATCH_BYTES = 2**28  # This limits the batches and the reports that a window keeps.


class Window:
    """The steps that are queued, and the trainer from before them.

    `trainer` has taken only accepted steps. Its buffers are never donated, so it is always safe to
    hand out.
    """

    def __init__(
        self, trainer: "Trainer", compiled_of: CompiledOf, metrics: Metrics, guard: Guard
    ) -> None:
        self.trainer = trainer
        self.queued: list[Step] = []
        self.capacity = _FEWEST_STEPS
        self._compiled_of, self._metrics, self._guard = compiled_of, metrics, guard
        # This is the trainer after the queued steps, or None if they must be replayed.
        self._latest: Trainer | None = None
        self._start_time = 0.0

    def queue_step(self, batch: Batch) -> None:
        if not self.queued:
            self._latest = self._compiled_of(self.trainer).copy_to_donate(self.trainer)
            self._start_time = time.perf_counter()
        # The step uses up this trainer's buffers, so we must not keep it if the step is cut short.
        donated, self._latest = self._latest, None
        assert donated is not None
        after, report = self._compiled_of(donated).update_in_place(donated, batch, self._metrics)
        report.checks.enforce(batch)
        self.queued.append((batch, report))
        self._latest = after

    def good_steps(self) -> tuple["Trainer", list[Step]]:
        """Wait for the queue. Give one or more of its first steps, and the trainer after them.

        Their reports are on the host. If the first step raises, the queue is dropped.
        """
        if self._latest is not None:
            try:
                reports, failed = self._wait_for([each for _, each in self.queued], self._latest)
            except Exception:  # A step failed on the device, and those before it may be good.
                self._latest = None
                raise
            if not failed.any():
                batches = [batch for batch, _ in self.queued]
                # Every process must wait at the same steps, and their clocks differ.
                if jax.process_count() == 1:
                    self._adapt_capacity(len(batches), first_step=self.queued[0])
                after, reports = self._guard.undone(self.trainer, self._latest, reports, failed)
                return after, list(zip(batches, reports, strict=True))
            self._latest = None
        return self._replay_first_step()

    def accept(self, after: "Trainer", steps: list[Step]) -> None:
        """Move past what `good_steps` gave."""
        self.trainer, self.queued = after, self.queued[len(steps) :]

    def _replay_first_step(self) -> tuple["Trainer", list[Step]]:
        compiled, batch = self._compiled_of(self.trainer), self.queued[0][0]
        donated = compiled.copy_to_donate(self.trainer)
        after, report = compiled.update_in_place(donated, batch, self._metrics)
        reports, failed = self._wait_for([report], after)
        if failed.any():
            queued, self.queued = self.queued, []
            facts = self.trainer, compiled.plan, batch, reports[0], failed
            self._guard.require_tolerable(failed, functools.partial(nonfinite_error, *facts))
            self.queued = queued
        after, reports = self._guard.undone(self.trainer, after, reports, failed)
        return after, [(batch, reports[0])]

    def _wait_for(self, reports: list[Report], after: "Trainer") -> tuple[list[Report], Any]:
        """The reports on the host, and the mask of the members for which these steps failed."""
        plan = self._compiled_of(self.trainer).plan
        bad_update = self._guard.bad_update(plan, self.trainer, after)
        # We wait for the last result first. Waking for each step would take a core from the steps.
        bad_update = jax.device_get(bad_update)
        reports = _on_host(reports)
        return reports, self._guard.failed(reports, bad_update)

    def _adapt_capacity(self, steps: int, first_step: Step) -> None:
        seconds_per_step = (time.perf_counter() - self._start_time) / steps
        bytes_per_step = sum(leaf.nbytes for leaf in jax.tree.leaves(first_step))
        by_time = _TARGET_SECONDS / max(seconds_per_step, 1e-9)
        by_memory = _MOST_BATCH_BYTES / max(bytes_per_step, 1)
        self.capacity = int(np.clip(min(by_time, by_memory), _FEWEST_STEPS, MOST_QUEUED_STEPS))


def _on_host(reports: list[Report]) -> list[Report]:
    """`jax.device_get`, which on a CPU takes several times as long for each small array."""

    def fetched(leaf: jax.Array) -> Any:
        is_key = not isinstance(leaf.dtype, np.dtype)  # A user's metric gets the model's output.
        return jax.device_get(leaf) if is_key else np.asarray(leaf)

    is_cpu = jax.default_backend() == "cpu"
    found: list[Report] = jax.tree.map(fetched, reports) if is_cpu else jax.device_get(reports)
    return found
