"""What a run does about a step that is not finite, and about members that have retired.

The compiled step knows nothing of this, and so costs the same in every mode. A bad step is taken
and then undone. A retired member goes on computing beside the others, which it cannot affect, and
gets its arrays back whenever steps are accepted.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import check_choice, is_inexact, warn_user
from pytreenet.core import Module, walk_arrays
from pytreenet.training import members, rules
from pytreenet.training.history import NonFiniteError
from pytreenet.training.learned import with_learning_of
from pytreenet.training.length import MOST_QUEUED_STEPS
from pytreenet.training.loss import Report
from pytreenet.training.members import fill_rows
from pytreenet.training.optimizers import each_optimizer
from pytreenet.training.position import Position
from pytreenet.training.sharding import ShardingPlan, run_on_mesh
from pytreenet.training.tally import on_host

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

MOST_SKIPS_IN_A_ROW = 100


def checked_mode(mode: Any, model: Module) -> str:
    check_choice(mode, "nonfinite", ("raise", "skip", "retire"))
    if mode == "retire" and not members.is_ensemble(model):
        raise ValueError(
            'nonfinite="retire" stops one member of an ensemble, and this is a single model. '
            'Use "skip" or "raise".'
        )
    return str(mode)


class Guard:
    """Applies `fit`'s `nonfinite=`. A mask has a bool for each member, or is one bool."""

    def __init__(self, mode: str, position: Position) -> None:
        self._mode, self._position = mode, position
        self._explain_last_skip: Callable[[], NonFiniteError] = self._explain_stored_skip

    def bad_update(self, plan: ShardingPlan | None, before: "Trainer", after: "Trainer") -> Any:
        """The mask, on the device, of those in which an array has stopped being finite."""
        return _is_bad_update(plan, self._mode != "raise", before, after)

    def failed(self, reports: list[Report], bad_update: np.ndarray) -> np.ndarray:
        """The mask of those that are still training, and that these steps have gone wrong for."""
        losses = np.array([report.values["loss"] for report in reports], np.float64)
        is_bad = bad_update | ~np.isfinite(losses).all(0)
        return np.asarray(is_bad & ~self.retired(bad_update.shape))

    def retired(self, shape: tuple[int, ...]) -> np.ndarray:
        mask = np.zeros(shape, bool)
        if self._position.retired:
            mask[list(self._position.retired)] = True
        return mask

    def require_tolerable(self, failed: np.ndarray, explain: Callable[[], NonFiniteError]) -> None:
        """Raise `explain()` unless the run can go on after a step that has `failed`."""
        if self._mode == "raise":
            raise explain()
        if self._mode == "retire" and failed.sum() + len(self._position.diverged) == failed.size:
            raise _with_reason(explain(), "No member of the ensemble has stayed finite.")
        if self._mode == "skip":
            self._explain_last_skip = explain
            earlier = self._position.history.step_losses[1 - MOST_SKIPS_IN_A_ROW :]
            if len(earlier) + 1 == MOST_SKIPS_IN_A_ROW and (failed & _all_nan(earlier)).any():
                reason = (
                    f"That makes {MOST_SKIPS_IN_A_ROW} bad steps in a row, so skipping is no help."
                )
                raise _with_reason(explain(), reason)

    def undone(
        self, before: "Trainer", after: "Trainer", reports: list[Report], failed: np.ndarray
    ) -> tuple["Trainer", list[Report]]:
        """`after` and the reports, without what the steps did to the failed and the retired."""
        left_out = failed | self.retired(failed.shape)
        if not left_out.any():
            return after, reports
        reports = [_without(left_out, report) for report in reports]
        if left_out.ndim == 0:
            return before.replace(steps=after.steps), reports
        return with_learning_of(after, before, left_out), reports

    def note_step(self, report: Report, step: int) -> None:
        """Record what was done about a step that the position has just recorded."""
        if report.left_out is None:
            return
        failed = report.left_out & ~self.retired(report.left_out.shape)
        if self._mode == "retire":
            position, diverged = self._position, np.flatnonzero(failed).tolist()
            position.retire(diverged)
            position.diverged += tuple(diverged)
            if len(position.retired) == failed.size:  # The others had stopped early.
                position.ask_to_stop(position.steps + MOST_QUEUED_STEPS)
        elif failed.any():
            self._position.skip(step)

    def blanked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """An entry's training values, with NaN for whoever has had no step since the last entry."""
        position = self._position
        if not (position.retired or position.skipped):
            return dict(values)
        is_idle = _all_nan(position.history.step_losses[position.steps_at_last_entry :])
        return {name: on_host(fill_rows(is_idle, np.nan, value)) for name, value in values.items()}

    def _explain_stored_skip(self) -> NonFiniteError:
        step = self._position.skipped[-1]
        error = NonFiniteError(
            f"Step {step} of the checkpoint's run was not finite. Name another file to see why."
        )
        error.step, error.batch, error.layer = step, (), None
        return error

    def finish(self) -> None:
        """The run has come to its end. Say what it has skipped, or raise if that was all of it."""
        position = self._position
        if not position.skipped:
            return
        if _all_nan(position.history.step_losses).any():
            raise _with_reason(self._explain_last_skip(), "Every step of the run was skipped.")
        warn_user(
            f"fit skipped {len(position.skipped)} of {position.steps} steps, which were not "
            "finite. history.skipped lists them."
        )


def _all_nan(losses: list[Any]) -> np.ndarray:
    """The history has NaN for the loss of a step that was left out."""
    return np.asarray(np.isnan(losses).all(0))


def _with_reason(error: NonFiniteError, reason: str) -> NonFiniteError:
    error.args = (f"{error.args[0]} {reason}",)
    return error


def _without(left_out: np.ndarray, report: Report) -> Report:
    return report._replace(
        values={name: fill_rows(left_out, np.nan, on_host(v)) for name, v in report.values.items()},
        tallies=jax.tree.map(functools.partial(fill_rows, left_out, 0), report.tallies),
        left_out=left_out,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _is_bad_update(plan: ShardingPlan | None, with_optimizer: bool, *trainers: "Trainer") -> Any:
    """A gradient's square may overflow in Adam's state alone, after which a weight never moves."""

    def compare(before: "Trainer", after: "Trainer") -> jax.Array:
        is_bad = members.compare_each(_became_nonfinite, before.model, after.model)
        if not with_optimizer:
            return is_bad
        check = jax.vmap(_became_nonfinite) if is_bad.ndim else _became_nonfinite
        pairs = zip(each_optimizer(before.optimizer), each_optimizer(after.optimizer), strict=True)
        for old, new in pairs:
            # A line search keeps infinities in its state on purpose.
            if jax.tree.leaves(old) and not rules.searches_a_line(old.state):
                is_bad |= check(old, new)
        return is_bad

    return run_on_mesh(plan, compare, *trainers)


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
