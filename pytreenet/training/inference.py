"""Evaluating and predicting on one batch, as they are traced."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from pytreenet._base import collect_notes
from pytreenet.core import Mode, Module, running, with_ordered_dicts, with_plain_dicts
from pytreenet.training import members
from pytreenet.training.data import Batch
from pytreenet.training.gradients import criterion_of, require_one_trainer
from pytreenet.training.loss import IndexChecks, Report
from pytreenet.training.metrics import Metrics
from pytreenet.training.update import model_for_evaluation

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def evaluate_batch(metrics: Metrics, trainer: "Trainer", batch: Batch, index: int) -> Report:
    def run(model: Module, batch: Batch, rng: jax.Array) -> Report:
        with running(model, Mode.STEP, _inference_key(rng, index)) as draft:
            return criterion_of(trainer).measure(draft, batch, metrics)

    require_one_trainer(trainer)
    return members.for_each(run, model_for_evaluation(trainer), batch, trainer.rng)


def predict_batch(trainer: "Trainer", batch: Batch, index: int) -> tuple[Any, IndexChecks]:
    def run(model: Any, batch: Batch, rng: jax.Array) -> tuple[Any, IndexChecks]:
        key = _inference_key(rng, index)
        with collect_notes() as notes, running(model, Mode.STEP, key) as draft:
            output = draft(*with_plain_dicts(batch))
        return with_ordered_dicts(output), IndexChecks.from_notes(notes, batch)

    require_one_trainer(trainer)
    return members.for_each(run, model_for_evaluation(trainer), batch, trainer.rng)


def _inference_key(rng: jax.Array, batch_index: int) -> jax.Array:
    """The key for a model that draws in evaluation mode too. No training step has this key."""
    return jax.random.fold_in(jax.random.fold_in(rng, jnp.uint32(2**32 - 1)), batch_index)
