"""The gradients of a trainer's loss on one batch, taken whole or in microbatches."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from pytreenet.core import Mode, Module, running
from pytreenet.training.data import Batch
from pytreenet.training.loss import Criterion, Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.sharding import ShardingPlan

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

Gradients = dict[str, jax.Array]

# This takes a model, a batch and a key, and gives the gradients, the next model and the report.
Differentiate = Callable[[Module, Batch, jax.Array], tuple[Gradients, Module, Report]]


def criterion_of(trainer: "Trainer") -> Criterion:
    return Criterion(trainer.loss, trainer.objective, trainer.accumulate)


def require_one_trainer(trainer: "Trainer") -> None:
    if trainer.steps.ndim:
        raise ValueError("This is a stack of trainers. Step it with jax.vmap(ptn.Trainer.step).")


def step_key(rng: jax.Array, steps: jax.Array) -> jax.Array:
    """The key for the model's draws in the step that follows `steps` earlier ones."""
    return jax.random.fold_in(rng, steps)


def gradients(
    criterion: Criterion,
    plan: ShardingPlan | None,
    metrics: Metrics,
    model: Module,
    batch: Batch,
    key: jax.Array,
    loss_scale: jax.Array | None = None,
) -> tuple[Gradients, Module, Report]:
    """One model's gradients on a batch, the model with its next buffers, and the report.

    The gradients are those of the loss times `loss_scale`. The report has the loss itself.
    """
    differentiate = functools.partial(_differentiate, criterion, metrics, loss_scale)
    if criterion.microbatches == 1:
        return differentiate(model, batch, key)
    return _accumulate(differentiate, criterion.microbatches, plan, model, batch, key)


def _differentiate(
    criterion: Criterion,
    metrics: Metrics,
    loss_scale: jax.Array | None,
    model: Module,
    batch: Batch,
    key: jax.Array,
) -> tuple[Gradients, Module, Report]:
    def loss_of(parameters: dict[str, jax.Array]) -> tuple[jax.Array, tuple[Module, Report]]:
        with running(model.with_arrays(parameters), Mode.STEP, key) as draft:
            report = criterion.measure(draft, batch, metrics)
        loss = report.values["loss"]
        return loss if loss_scale is None else loss * loss_scale, (draft, report)

    grads, (after, report) = jax.grad(loss_of, has_aux=True)(model.trainable_parameters())
    return grads, after, report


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
