"""Looking inside the next training step: for `Trainer.inspect`, and to explain a NaN."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import detach
from pytreenet.core import (
    Module,
    array_entries,
    draft_of,
    split_arrays,
    using_rng,
    with_plain_dicts,
)
from pytreenet.inspection import Globs, Inspection, Outcome, as_net, gather, origin
from pytreenet.training import gradients, members
from pytreenet.training.data import Batch
from pytreenet.training.history import NonFiniteError
from pytreenet.training.loss import Criterion, Report
from pytreenet.training.metrics import on_host
from pytreenet.training.sharding import ShardingPlan, run_on_mesh

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def inspect_step(
    trainer: "Trainer",
    plan: ShardingPlan | None,
    batch: Batch,
    patch: Mapping[str, Any],
    only: Globs,
    lean: bool = False,
) -> Inspection:
    """What the trainer's next step computes, with the same random draws. `lean` is `gather`'s."""

    def run(trainer: "Trainer", batch: Batch) -> Inspection:
        def inspect_one(
            model: Module, batch: Batch, rng: jax.Array, patch: Mapping[str, Any]
        ) -> Inspection:
            key = gradients.step_key(rng, trainer.steps)
            return _inspect(gradients.criterion_of(trainer), model, batch, key, patch, only, lean)

        gradients.require_one_trainer(trainer)
        return members.for_each_with_patch(inspect_one, trainer.model, batch, trainer.rng, patch)

    if plan is None:
        return run(trainer, batch)
    jitted = jax.jit(lambda *args: run_on_mesh(plan, run, *args))
    net: Inspection = jitted(trainer, plan.shard_batch(batch))
    return net


def _inspect(
    criterion: Criterion,
    model: Module,
    batch: Batch,
    key: jax.Array,
    patch: Mapping[str, Any],
    only: Globs,
    lean: bool,
) -> Inspection:
    """The microbatches run in a Python loop, so that each one is a further call of each layer."""
    microbatches = _microbatches_and_keys(batch, key, criterion.microbatches)

    def program(draft: Module) -> Outcome:
        reports = []
        for microbatch, microbatch_key in microbatches:
            with using_rng(draft_of(draft), microbatch_key):
                reports.append(criterion.measure(draft, microbatch, ()))
            _detach_buffers(draft)
        report = reports[0]
        if len(reports) > 1:
            report = gradients.mean_report(jax.tree.map(lambda *parts: jnp.stack(parts), *reports))
        return Outcome(None, report.values["loss"], report.values)

    findings = gather(model, program, patch, only, differentiate=True, lean=lean)
    outputs = [found.data for found in findings.found if found.is_root]
    outcome = findings.outcome._replace(output=_output_of_batch(outputs, len(microbatches)))
    return as_net(findings._replace(outcome=outcome), program, patch, None)


def _microbatches_and_keys(
    batch: Batch, key: jax.Array, count: int
) -> list[tuple[Batch, jax.Array]]:
    if count == 1:
        return [(batch, key)]
    pairs, start = [], 0
    for index, length in enumerate(gradients.microbatch_lengths(batch, count)):
        pairs.append((gradients.take_rows(batch, start, length), jax.random.fold_in(key, index)))
        start += length
    return pairs


def _detach_buffers(draft: Module) -> None:
    """In a real step, no gradient flows through a buffer from one microbatch to an earlier one."""
    for entry in array_entries(draft).values():
        if entry.slot.role.buffer:
            entry.value = detach(entry.value)


def _output_of_batch(outputs: list[Any], microbatches: int) -> Any:
    """The model's outputs joined, if each microbatch gave one. Otherwise the first, if any."""
    if not outputs:
        return None
    if microbatches == 1 or len(outputs) != microbatches:
        return outputs[0]

    def join(*parts: jax.Array) -> jax.Array:
        return jnp.concatenate(parts) if parts[0].ndim else jnp.stack(parts)

    first, *others = map(split_arrays, outputs)
    return first.map(join, *(other.arrays for other in others))


def nonfinite_error(
    trainer: "Trainer", plan: ShardingPlan | None, batch: Batch, report: Report, bad_update: Any
) -> NonFiniteError:
    """The error for the step that `trainer` took on `batch`, with the layer where it went wrong.

    `bad_update` tells whether that step made an array of the model non-finite. Like the values of
    `report`, it has an entry for each member of an ensemble.
    """
    step = int(trainer.steps) + 1
    layer, where = _first_nonfinite_layer(trainer, plan, batch)
    error = NonFiniteError(
        f"{_symptom(report, bad_update)} at step {step}. {where}{_advice(step, batch, report)} "
        "The last good trainer is this error's .trainer: "
        "look inside with error.trainer.inspect(*error.batch)."
    )
    error.step, error.batch, error.layer = step, with_plain_dicts(batch), layer
    return error


def _symptom(report: Report, bad_update: Any) -> str:
    loss = on_host(report.values["loss"])
    bad_loss = ~np.isfinite(loss)
    if bad_loss.any():
        subject, value = members.describe_loss(loss, bad_loss)
        return f"{subject} is {value}"
    subject, value = members.describe_loss(loss, bad_update)
    return f"{subject} is {value:.4g}, but the update is not finite,"


def _advice(step: int, batch: Batch, report: Report) -> str:
    if not all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(batch)):
        return "Its batch is not finite: clean the data."
    if not np.all(report.weights["loss"]):
        return "Every label of its batch is ignored: drop such examples."
    if step == 1:
        return "This is the first step, so the learning rate is not the cause. Check that layer."
    return "Try a lower learning rate."


def _first_nonfinite_layer(
    trainer: "Trainer", plan: ShardingPlan | None, batch: Batch
) -> tuple[str | None, str]:
    """The layer's name, and a sentence about it for the message."""
    try:
        found = origin(inspect_step(trainer, plan, batch, {}, None, lean=True))
    except Exception as error:
        # The blobs may not fit in memory, for example. The user must still get the last trainer.
        return None, f"Inspecting that step failed ({type(error).__name__}). "
    if found is None:
        return None, ""
    return found.name, f"It starts in {found}. "
