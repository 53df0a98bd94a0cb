"""The compiled work on one batch: an update, an evaluation or a prediction."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import is_traced
from pytreenet.kernels import update_hints
from pytreenet.training import frozen, members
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

    __slots__ = ("_evaluate", "_frozen", "_predict", "_update", "_update_in_place", "plan")

    def __init__(self, plan: ShardingPlan | None = None) -> None:
        def update(trainer: "Trainer", kept: list[Any], batch: Batch, in_place: bool) -> Any:
            run = functools.partial(update_trainer, plan, ())
            return _updated(plan, run, trainer, kept, batch, donated=in_place)

        def update_in_fit(
            trainer: "Trainer", kept: list[Any], batch: Batch, metrics: Metrics
        ) -> Any:
            def run(trainer: "Trainer", batch: Batch) -> Any:
                warn_if_in_eval_mode(trainer, batch)
                return update_trainer(plan, metrics, trainer, batch)

            return _updated(plan, run, trainer, kept, batch, donated=True)

        def evaluate(trainer: "Trainer", batch: Batch, index: int, metrics: Metrics) -> Any:
            return run_on_mesh(
                plan, functools.partial(evaluate_batch, metrics), trainer, batch, index
            )

        def predict(trainer: "Trainer", batch: Batch, index: int) -> Any:
            return run_on_mesh(plan, predict_batch, trainer, batch, index)

        self.plan = plan
        self._frozen = frozen.Splitter()
        self._update = jax.jit(update, static_argnums=3)
        self._update_in_place = jax.jit(update_in_fit, static_argnums=3, donate_argnums=0)
        self._evaluate = jax.jit(evaluate, static_argnums=3)
        self._predict = jax.jit(predict)

    def update(self, trainer: AnyTrainer, batch: Batch) -> tuple[AnyTrainer, Report]:
        # A step inside the user's own program is usually in a scan, or has its trainer donated.
        in_place = is_traced(trainer.steps)
        rest, kept = self._frozen.split(trainer)
        after, report = self._update(rest, kept, self._sharded(batch), in_place)
        return frozen.filled_in(after, kept), report

    def copy_to_donate(self, trainer: "Trainer") -> "Trainer":
        """A trainer for `update_in_place`. No buffer that it gives up is held anywhere else."""
        rest, kept = self._frozen.split(trainer)
        leaves, structure = jax.tree.flatten(rest)
        copy: Trainer = jax.tree.unflatten(structure, _copies(leaves))
        return frozen.filled_in(copy, kept)

    def update_in_place(
        self, trainer: "Trainer", batch: Batch, metrics: Metrics
    ) -> tuple["Trainer", Report]:
        """An update that donates the buffers of `trainer`, which cannot be used afterwards."""
        rest, kept = self._frozen.split(trainer)
        after, report = self._update_in_place(rest, kept, self._sharded(batch), metrics)
        return frozen.filled_in(after, kept), report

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
        arguments = *self._frozen.split(trainer), self._sharded(batch), metrics
        report: Report = self._update_in_place.eval_shape(*arguments)[1]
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


def _updated(
    plan: ShardingPlan | None,
    update: Callable[["Trainer", Batch], tuple["Trainer", Report]],
    rest: "Trainer",
    kept: list[Any],
    batch: Batch,
    donated: bool,
) -> tuple["Trainer", Report]:
    """`update` of a trainer that `Splitter` has split. What it leaves of `kept` stays out again."""
    trainer = frozen.filled_in(rest, kept)
    positions = frozen.find_frozen(trainer, dict(enumerate(kept)))
    unchanged: dict[int, int] = {}  # for a leaf of the next trainer, its position in `kept`

    def run(inside: "Trainer", batch: Batch) -> tuple["Trainer", Report]:
        # On a mesh, the arrays inside are other objects than those in `kept`.
        leaves = jax.tree.leaves(inside)
        kept_inside = {position: leaves[index] for index, position in positions.items()}
        after, report = update(inside, batch)
        unchanged.update(frozen.find_frozen(after, kept_inside))
        return after, report

    with update_hints(donated=donated, members=members.count(trainer.model) or 1):
        after, report = run_on_mesh(plan, run, trainer, batch)
    return frozen.with_kept(after, unchanged), report


@jax.jit
def _copies(leaves: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


# A run asks for a trainer's functions as it goes, because a callback may swap in another trainer.
CompiledOf = Callable[["Trainer"], Compiled]
