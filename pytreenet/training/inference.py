"""Evaluating and predicting on one batch, as they are traced.

A model may change its buffers in evaluation mode too, as a recurrent one that keeps its state does.
Each function here gives those `Writes` beside its result, and the next batch goes on from them.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet.core import Module, draft_of, with_ordered_dicts, with_plain_dicts
from pytreenet.training import members
from pytreenet.training.batch_axis import Batch, BatchAxis
from pytreenet.training.checks import Checks, with_checks
from pytreenet.training.gradients import criterion_of, require_one_trainer
from pytreenet.training.loss import Report, stepping
from pytreenet.training.metrics import Metrics
from pytreenet.training.update import model_for_evaluation

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

T = TypeVar("T")

# This is the next model, with a `_Kept` for each array that it did not write. It is None if the
# model wrote nothing.
Writes = Module | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Kept:
    """Stands for the model's leaf at this position, which compiled code would have to copy."""

    position: int


def evaluate_batch(
    metrics: Metrics, trainer: "Trainer", batch: Batch, index: int
) -> tuple[Report, Writes]:
    criterion = criterion_of(trainer)._replace(metrics=metrics).in_eval_mode()

    def run(model: Module, batch: Batch, rng: jax.Array) -> tuple[Report, Writes]:
        key = _inference_key(rng, index)
        measure = functools.partial(_with_writes, model, key, criterion.measure)
        return criterion.report(measure, model, batch, key)

    require_one_trainer(trainer)
    return members.for_each(run, model_for_evaluation(trainer), batch, trainer.rng)


def predict_batch(trainer: "Trainer", batch: Batch, index: int) -> tuple[Any, Checks, Writes]:
    def call(draft: Any, batch: Batch) -> Any:
        return draft(*with_plain_dicts(batch))

    def run(model: Module, batch: Batch, rng: jax.Array) -> tuple[Any, Checks, Writes]:
        predict = functools.partial(_with_writes, model, _inference_key(rng, index), call)
        (output, writes), checks = with_checks(predict, batch, BatchAxis(trainer.batch_axis))
        return with_ordered_dicts(output), checks, writes

    require_one_trainer(trainer)
    return members.for_each(run, model_for_evaluation(trainer), batch, trainer.rng)


def _with_writes(
    model: Module, key: jax.Array, function: Callable[[Any, Batch], T], batch: Batch
) -> tuple[T, Writes]:
    """`function(draft, batch)`, and what that wrote."""
    with stepping(model, key) as draft:
        before = jax.tree.leaves(copy.copy(draft))
        result = function(draft, batch)
        if not draft_of(draft).scope.writes:
            return result, None
    kept = {id(leaf): _Kept(position) for position, leaf in enumerate(before)}
    return result, jax.tree.map(lambda leaf: kept.get(id(leaf), leaf), draft)


def carried_on(trainer: "Trainer", writes: Writes) -> "Trainer":
    """The trainer for the next batch, after a batch with these writes."""
    if writes is None:
        return trainer
    before = jax.tree.leaves(members.called_module(trainer.model))
    after = jax.tree.map(
        lambda leaf: before[leaf.position] if isinstance(leaf, _Kept) else leaf,
        writes,
        is_leaf=lambda node: isinstance(node, _Kept),
    )
    return trainer.replace(model=members.with_stack(trainer.model, after))


def _inference_key(rng: jax.Array, batch_index: int) -> jax.Array:
    """The key for a model that draws in evaluation mode too. No training step has this key."""
    return jax.random.fold_in(jax.random.fold_in(rng, jnp.uint32(2**32 - 1)), batch_index)
