"""Noticing that `fit` was given a model that is still in evaluation mode."""

from typing import TYPE_CHECKING

import jax

from pytreenet._base import collect_notes, warn_user
from pytreenet.core import Module
from pytreenet.training import members
from pytreenet.training.batch_axis import Batch
from pytreenet.training.gradients import criterion_of

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def warn_if_in_eval_mode(trainer: "Trainer", batch: Batch) -> None:
    """Warn if all of the model is in evaluation mode, and it would compute otherwise in training.

    A model with only some parts in evaluation mode is taken to be so on purpose.
    """
    model = trainer.model
    if model.training or any(module.training for module in model.modules()):
        return
    operations = _operations(trainer, model, batch)
    try:
        mode_matters = _operations(trainer, model.train(), batch) != operations
    except ValueError:  # BatchNorm cannot train on a batch of one example.
        mode_matters = True
    if mode_matters:
        warn_user(
            "The whole model is in evaluation mode, so fit will apply no dropout and update no "
            "running statistics. Pass the trainer model.train(). If you mean to keep some layers "
            "as they are, put only those in evaluation mode."
        )


def _operations(trainer: "Trainer", model: Module, batch: Batch) -> list[str]:
    """The names of the operations that the loss of `model` is made of."""

    def run(batch: Batch) -> None:
        members.for_each(criterion_of(trainer).measure_model, model, batch, trainer.rng)

    with collect_notes():
        return [equation.primitive.name for equation in jax.make_jaxpr(run)(batch).eqns]
