"""The gradients of a trainer's loss on one batch, taken whole or in microbatches."""

from typing import TYPE_CHECKING

import jax

from pytreenet.core import Module
from pytreenet.training.accumulation import Gradients, accumulated
from pytreenet.training.batch_axis import Batch, BatchAxis
from pytreenet.training.frozen import frozen_parameters
from pytreenet.training.loss import Criterion, Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.sharding import ShardingPlan
from pytreenet.training.tracing import Values

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

__all__ = ["Gradients", "criterion_of", "gradients", "require_one_trainer", "step_key"]


def criterion_of(trainer: "Trainer") -> Criterion:
    batch_axis = BatchAxis(trainer.batch_axis)
    return Criterion(trainer.loss, trainer.objective, trainer.accumulate, batch_axis)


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
    written: set[str] = set()
    criterion = criterion._replace(metrics=metrics, written=written)
    if criterion.microbatches > 1:
        grads, after, report = accumulated(criterion, plan, model, batch, key, loss_scale)
    else:
        grads, after, report = _of_whole_batch(criterion, model, batch, key, loss_scale)
    # Frozen parameters become the very objects that came in, so a step need not copy them.
    kept = {name: each for name, each in frozen_parameters(model).items() if name not in written}
    return grads, after.with_arrays(kept) if kept else after, report


def _of_whole_batch(
    criterion: Criterion, model: Module, batch: Batch, key: jax.Array, loss_scale: jax.Array | None
) -> tuple[Gradients, Module, Report]:
    def loss_of(parameters: Gradients, batch: Batch) -> tuple[jax.Array, tuple[Values, Module]]:
        values, after = criterion.measure_model(model.with_arrays(parameters), batch, key)
        loss = values["loss"] if loss_scale is None else values["loss"] * loss_scale
        return loss, (values, after)

    def measure(batch: Batch) -> tuple[Values, tuple[Gradients, Module]]:
        parameters = model.trainable_parameters()
        grads, (values, after) = jax.grad(loss_of, has_aux=True)(parameters, batch)
        return values, (grads, after)

    report, (grads, after) = criterion.report(measure, model, batch, key)
    return grads, after, report
