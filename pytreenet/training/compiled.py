"""The compiled work on one batch: an update, an evaluation or a prediction."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from pytreenet._base import collect_notes
from pytreenet.core import Mode, Module, running, with_ordered_dicts, with_plain_dicts
from pytreenet.training import members
from pytreenet.training.data import Batch
from pytreenet.training.loss import Criterion, IndexChecks, Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.sharding import ShardingPlan, run_on_mesh

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

AnyTrainer = TypeVar("AnyTrainer", bound="Trainer")

Gradients = dict[str, jax.Array]

# This takes a model, a batch and a key, and gives the gradients, the next model and the report.
Differentiate = Callable[[Module, Batch, jax.Array], tuple[Gradients, Module, Report]]


class Compiled:
    """One trainer's jitted functions, which it hands on to its successors.

    A cache shared by all trainers would give a new one the code from before an edit to `forward`.
    All instances are equal, so that trainers made alike still have one structure. With a `plan`,
    each method shards its batch over the mesh.

    Pickles of a trainer name this class. Those of the release construct it with no argument.
    """

    __slots__ = ("_evaluate", "_predict", "_update", "_update_in_place", "plan")

    def __init__(self, plan: ShardingPlan | None = None) -> None:
        def update(trainer: "Trainer", batch: Batch, metrics: Metrics) -> Any:
            return run_on_mesh(plan, functools.partial(_update, plan, metrics), trainer, batch)

        def evaluate(trainer: "Trainer", batch: Batch, index: int, metrics: Metrics) -> Any:
            return run_on_mesh(plan, functools.partial(_evaluate, metrics), trainer, batch, index)

        def predict(trainer: "Trainer", batch: Batch, index: int) -> Any:
            return run_on_mesh(plan, _predict, trainer, batch, index)

        self.plan = plan
        self._update = jax.jit(update, static_argnums=2)
        self._update_in_place = jax.jit(update, static_argnums=2, donate_argnums=0)
        self._evaluate = jax.jit(evaluate, static_argnums=3)
        self._predict = jax.jit(predict)

    def update(self, trainer: AnyTrainer, batch: Batch) -> tuple[AnyTrainer, Report]:
        result: tuple[AnyTrainer, Report] = self._update(trainer, self._sharded(batch), ())
        return result

    def update_in_place(
        self, trainer: "Trainer", batch: Batch, metrics: Metrics
    ) -> tuple["Trainer", Report]:
        """An update that donates the buffers of `trainer`, which cannot be used afterwards."""
        result: tuple[Trainer, Report] = self._update_in_place(
            trainer, self._sharded(batch), metrics
        )
        return result

    def evaluate(self, trainer: "Trainer", batch: Batch, index: int, metrics: Metrics) -> Report:
        """The report on the batch number `index` of a data set."""
        report: Report = self._evaluate(trainer, self._sharded(batch), index, metrics)
        return report

    def predict(self, trainer: "Trainer", batch: Batch, index: int) -> tuple[Any, IndexChecks]:
        result: tuple[Any, IndexChecks] = self._predict(trainer, self._sharded(batch), index)
        return result

    def trace_update(self, trainer: "Trainer", batch: Batch, metrics: Metrics) -> IndexChecks:
        """Trace `update_in_place` and run nothing. The first real call reuses the trace."""
        report: Report = self._update_in_place.eval_shape(trainer, self._sharded(batch), metrics)[1]
        return report.index_checks

    def trace_evaluate(self, trainer: "Trainer", batch: Batch, metrics: Metrics) -> IndexChecks:
        """Trace `evaluate` and run nothing. The first real call reuses the trace."""
        report: Report = self._evaluate.eval_shape(trainer, self._sharded(batch), 0, metrics)
        return report.index_checks

    def _sharded(self, batch: Batch) -> Batch:
        return batch if self.plan is None else self.plan.shard_batch(batch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.plan,)


# A run asks for a trainer's functions as it goes, because a callback may swap in another trainer.
CompiledOf = Callable[["Trainer"], Compiled]


def criterion_of(trainer: "Trainer") -> Criterion:
    return Criterion(trainer.loss, trainer.objective, trainer.accumulate)


def require_one_trainer(trainer: "Trainer") -> None:
    if trainer.steps.ndim:
        raise ValueError("This is a stack of trainers. Step it with jax.vmap(ptn.Trainer.step).")


def step_key(rng: jax.Array, steps: jax.Array) -> jax.Array:
    """The key for the model's draws in the step that follows `steps` earlier ones."""
    return jax.random.fold_in(rng, steps)


def _inference_key(rng: jax.Array, batch_index: int) -> jax.Array:
    """The key for a model that draws in evaluation mode too. No training step has this key."""
    return jax.random.fold_in(jax.random.fold_in(rng, jnp.uint32(2**32 - 1)), batch_index)


def _update(
    plan: ShardingPlan | None, metrics: Metrics, trainer: "Trainer", batch: Batch
) -> tuple["Trainer", Report]:
    require_one_trainer(trainer)
    differentiate = functools.partial(_differentiate, criterion_of(trainer), metrics)

    def run(model: Module, batch: Batch, rng: jax.Array) -> tuple[Gradients, Module, Report]:
        key = step_key(rng, trainer.steps)
        if trainer.accumulate == 1:
            return differentiate(model, batch, key)
        return _accumulate(differentiate, trainer.accumulate, plan, model, batch, key)

    grads, after, report = members.for_each(run, trainer.model, batch, trainer.rng)
    grads = members.by_model_names(trainer.model, grads)
    model = members.with_stack(trainer.model, after)
    # A rule such as reduce_on_plateau needs the loss. Other rules that take extras ignore it.
    takes_extras = isinstance(trainer.optimizer.tx, optax.GradientTransformationExtraArgs)
    extra = {"value": report.values["loss"]} if takes_extras else {}
    optimizer, model = trainer.optimizer.step(model, grads, **extra)
    return trainer.replace(model=model, optimizer=optimizer, steps=trainer.steps + 1), report


def _differentiate(
    criterion: Criterion, metrics: Metrics, model: Module, batch: Batch, key: jax.Array
) -> tuple[Gradients, Module, Report]:
    def loss_of(parameters: dict[str, jax.Array]) -> tuple[jax.Array, tuple[Module, Report]]:
        with running(model.with_arrays(parameters), Mode.STEP, key) as draft:
            report = criterion.measure(draft, batch, metrics)
        return report.values["loss"], (draft, report)

    grads, (after, report) = jax.grad(loss_of, has_aux=True)(model.trainable_parameters())
    return grads, after, report


def _evaluate(metrics: Metrics, trainer: "Trainer", batch: Batch, index: int) -> Report:
    def run(model: Module, batch: Batch, rng: jax.Array) -> Report:
        with running(model, Mode.STEP, _inference_key(rng, index)) as draft:
            return criterion_of(trainer).measure(draft, batch, metrics)

    require_one_trainer(trainer)
    return members.for_each(run, trainer.model.eval(), batch, trainer.rng)


def _predict(trainer: "Trainer", batch: Batch, index: int) -> tuple[Any, IndexChecks]:
    def run(model: Any, batch: Batch, rng: jax.Array) -> tuple[Any, IndexChecks]:
        key = _inference_key(rng, index)
        with collect_notes() as notes, running(model, Mode.STEP, key) as draft:
            output = draft(*with_plain_dicts(batch))
        return with_ordered_dicts(output), IndexChecks.from_notes(notes, batch)

    require_one_trainer(trainer)
    return members.for_each(run, trainer.model.eval(), batch, trainer.rng)


# Gradient accumulation


def _accumulate(
    differentiate: Differentiate,
    microbatches: int,
    plan: ShardingPlan | None,
    model: Module,
    batch: Batch,
    key: jax.Array,
) -> tuple[Gradients, Module, Report]:
    """`differentiate` for a batch that is cut into microbatches, which run one after another.

    The weighted mean of their gradients is the gradient of the whole batch. A scan needs equal
    shapes, so each length of microbatch gets its own scan. Ten examples in four microbatches have
    the lengths [3, 3, 2, 2]: one scan runs over rows 0 to 5 as (2, 3, ...), and a second scan over
    rows 6 to 9 as (2, 2, ...).
    """

    def add_microbatch(
        carry: tuple[Gradients, Module], numbered: tuple[Batch, jax.Array]
    ) -> tuple[tuple[Gradients, Module], Report]:
        (sums, model), (microbatch, index) = carry, numbered
        grads, model, report = differentiate(model, microbatch, jax.random.fold_in(key, index))
        weight = report.weights["loss"]
        sums = jax.tree.map(lambda total, grad: total + _weighted(grad, weight), sums, grads)
        return (sums, model), report

    parameters = model.trainable_parameters()
    sums = {name: jnp.zeros(each.shape, _sum_dtype(each)) for name, each in parameters.items()}
    lengths = microbatch_lengths(batch, microbatches)
    reports = []
    for length in sorted(set(lengths), reverse=True):
        first, count = lengths.index(length), lengths.count(length)
        rows = take_rows(batch, sum(lengths[:first]), count * length)
        stacked = jax.tree.map(functools.partial(_as_microbatches, count, plan), rows)
        indices = first + jnp.arange(count)
        (sums, model), report = jax.lax.scan(add_microbatch, (sums, model), (stacked, indices))
        reports.append(report)

    report = mean_report(jax.tree.map(lambda *parts: jnp.concatenate(parts), *reports))
    divisor = jnp.where(report.weights["loss"] > 0, report.weights["loss"], 1)
    grads = {name: (sums[name] / divisor).astype(each.dtype) for name, each in parameters.items()}
    return grads, model, report


def microbatch_lengths(batch: Batch, microbatches: int) -> list[int]:
    """The lengths are as equal as they can be. The longer ones come first, and none is zero."""
    sizes = {len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"accumulate cuts a batch along its first axis, but its arrays have the lengths "
            f"{sorted(sizes)}. Give each array one row for each example."
        )
    shortest, left_over = divmod(sizes.pop(), microbatches)
    lengths = [shortest + 1 if index < left_over else shortest for index in range(microbatches)]
    return [length for length in lengths if length > 0]


def take_rows(batch: Batch, start: int, count: int) -> Batch:
    """`count` examples of the batch. A scalar belongs to all examples, and stays as it is."""
    rows: Batch = jax.tree.map(lambda x: x[start : start + count] if jnp.ndim(x) else x, batch)
    return rows


def mean_report(stacked: Report) -> Report:
    """One report from a report whose arrays have a first axis of microbatches."""
    totals = {name: weights.sum() for name, weights in stacked.weights.items()}
    means = {
        name: _weighted(values, stacked.weights[name]).sum() / totals[name]
        for name, values in stacked.values.items()
    }
    return Report(means, totals, stacked.index_checks)


def _as_microbatches(count: int, plan: ShardingPlan | None, array: jax.Array) -> Any:
    """The array with a first axis of `count` microbatches, each sharded as a batch is."""
    if not jnp.ndim(array):
        return jnp.broadcast_to(array, (count,))
    array = array.reshape(count, len(array) // count, *array.shape[1:])
    if plan is None:
        return array
    spec = PartitionSpec(None, *plan.batch_array_spec(array.shape[1:]))
    return jax.lax.with_sharding_constraint(array, spec)


def _weighted(value: jax.Array, weight: jax.Array) -> jax.Array:
    """A microbatch whose labels are all ignored has NaN for its mean, and counts for nothing."""
    return jnp.where(weight > 0, value.astype(_sum_dtype(value)) * weight, 0)


def _sum_dtype(array: jax.Array) -> Any:
    return jnp.promote_types(array.dtype, jnp.float32)
