"""One training step, as it is traced: the gradients, and then the optimizer's rule."""

from typing import TYPE_CHECKING

import jax
import optax

from pytreenet.core import Module
from pytreenet.training import members
from pytreenet.training.data import Batch
from pytreenet.training.gradients import (
    Gradients,
    criterion_of,
    gradients,
    require_one_trainer,
    step_key,
)
from pytreenet.training.loss import Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.sharding import ShardingPlan

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def update_trainer(
    plan: ShardingPlan | None, metrics: Metrics, trainer: "Trainer", batch: Batch
) -> tuple["Trainer", Report]:
    require_one_trainer(trainer)

    def run(model: Module, batch: Batch, rng: jax.Array) -> tuple[Gradients, Module, Report]:
        key = step_key(rng, trainer.steps)
        return gradients(criterion_of(trainer), plan, metrics, model, batch, key)

    grads, after, report = members.for_each(run, trainer.model, batch, trainer.rng)
    grads = members.by_model_names(trainer.model, grads)
    model = members.with_stack(trainer.model, after)
    # A rule such as reduce_on_plateau needs the loss. Other rules that take extras ignore it.
    takes_extras = isinstance(trainer.optimizer.tx, optax.GradientTransformationExtraArgs)
    extra = {"value": report.values["loss"]} if takes_extras else {}
    optimizer, model = trainer.optimizer.step(model, grads, **extra)
    return trainer.replace(model=model, optimizer=optimizer, steps=trainer.steps + 1), report


def model_for_evaluation(trainer: "Trainer") -> Module:
    """The model that validation, `evaluate` and `predict` run."""
    model: Module = trainer.model.eval()
    return model
