"""The compiled work on one batch: an update, an evaluation or a prediction."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from pytreenet._base import is_traced
from pytreenet.kernels import update_hints
from pytreenet.training import members
from pytreenet.training.checks import Checks
from pytreenet.training.data import Batch
from pytreenet.training.eval_mode import warn_if_in_eval_mode
from pytreenet.training.inference import Writes, evaluate_batch, predict_batch
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.sharding import ShardingPlan, run_on_mesh
from pytreenet.training.update import update_trainer

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")


class Compiled:
    """One trainer's jitted functions, which it hands on to its successors.

    A cache shared by all trainers would give a new one the code from before an edit to `forward`.
    All instances are equal, so that trainers made alike still have one structure. With a `plan`,
    each method shards its batch over the mesh.

    Pickles of a trainer name this class. Those of the release construct it with no argument.
    """

    __slots__ = ("_evaluate", "_predict", "_update", "_update_in_place", "plan")

    def __init__(self, plan: ShardingPlan | None = None) -> None:
        def update(trainer: "Trainer", batch: Batch, in_place: bool) -> Any:
            with _hints_for(trainer, donated=in_place):
                return run_on_mesh(
                    plan, functools.partial(update_trainer, plan, ()), trainer, batch
                )

        def update_in_fit(trainer: "Trainer", batch: Batch, metrics: Metrics) -> Any:
            def run(trainer: "Trainer", batch: Batch) -> Any:
                warn_if_in_eval_mode(trainer, batch)
                return update_trainer(plan, metrics, trainer, batch)

            with _hints_for(trainer, donated=True):
                return run_on_mesh(plan, run, trainer, batch)

        def evaluate(trainer: "Trainer", batch: Batch, index: int, metrics: Metrics) -> Any:
            return run_on_mesh(
                plan, functools.partial(evaluate_batch, metrics), trainer, batch, index
            )

        def predict(trainer: "Trainer", batch: Batch, index: int) -> Any:
            return run_on_mesh(plan, predict_batch, trainer, batch, index)

        self.plan = plan
        self._update = jax.jit(update, static_argnums=2)
        self._update_in_place = jax.jit(update_in_fit, static_argnums=2, donate_argnums=0)
        self._evaluate = jax.jit(evaluate, static_argnums=3)
        self._predict = jax.jit(predict)

    def update(self, trainer: AnyTrainer, batch: Batch) -> tuple[AnyTrainer, Report]:
        # A step inside the user's own program is usually in a scan, or has its trainer donated.
        in_place = is_traced(trainer.steps)
        result: tuple[AnyTrainer, Report] = self._update(trainer, self._sharded(batch), in_place)
        return result

    def update_in_place(
        self, trainer: "Trainer", batch: Batch, metrics: Metrics
    ) -> tuple["Trainer", Report]:
        """An update that donates the buffers of `trainer`, which cannot be used afterwards."""
        result: tuple[Trainer, Report] = self._update_in_place(
            trainer, self._sharded(batch), metrics
        )
        return result

    def evaluate(
        self, trainer: "Trainer", batch: Batch, index: int, metrics: Metrics
    ) -> tuple[Report, Writes]:
        """The report on the batch number `index` of a data set."""
        result: tuple[Report, Writes] = self._evaluate(
            trainer, self._sharded(batch), index, metrics
        )
        return result

    def predict(self, trainer: "Trainer", batch: Batch, index: int) -> tuple[Any, Checks, Writes]:
        result: tuple[Any, Checks, Writes] = self._predict(trainer, self._sharded(batch), index)
        return result

    def trace_update(self, trainer: "Trainer", batch: Batch, metrics: Metrics) -> Report:
        """Trace `update_in_place` and run nothing. The first real call reuses the trace."""
        report: Report = self._update_in_place.eval_shape(trainer, self._sharded(batch), metrics)[1]
        return report

    def trace_evaluate(self, trainer: "Trainer", batch: Batch, metrics: Metrics) -> Report:
        """Trace `evaluate` and run nothing. The first real call reuses the trace."""
        report: Report = self._evaluate.eval_shape(trainer, self._sharded(batch), 0, metrics)[0]
        return report

    def trace_predict(self, trainer: "Trainer", batch: Batch) -> Any:
        """The shapes of `predict`'s output, for a batch that may itself be only shapes."""
        return self._predict.eval_shape(trainer, batch, 0)[0]

    def _sharded(self, batch: Batch) -> Batch:
        return batch if self.plan is None else self.plan.shard_batch(batch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.plan,)


def _hints_for(trainer: "Trainer", donated: bool) -> AbstractContextManager[None]:
    return update_hints(donated=donated, members=members.count(trainer.model) or 1)


# A run asks for a trainer's functions as it goes, because a callback may swap in another trainer.
CompiledOf = Callable[["Trainer"], Compiled]
