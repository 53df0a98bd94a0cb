"""Looking inside the next training step: for `Trainer.inspect`, and to explain a NaN."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import collect_notes, detach
from pytreenet.core import (
    Lift,
    Module,
    array_entries,
    draft_of,
    split_arrays,
    using_rng,
    with_plain_dicts,
)
from pytreenet.inspection import Globs, Inspection, Outcome, as_net, gather, origin
from pytreenet.training import gradients, members
from pytreenet.training.accumulation import microbatches_and_keys, whole_report
from pytreenet.training.checks import Checks
from pytreenet.training.data import Batch
from pytreenet.training.history import NonFiniteError
from pytreenet.training.loss import Criterion, Report
from pytreenet.training.sharding import ShardingPlan, run_on_mesh
from pytreenet.training.tally import Tally, has_mean_of_nothing, on_host
from pytreenet.training.tracing import Values, follow
from pytreenet.training.update import trainer_of_part, update_part

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer


def inspect_step(
    trainer: "Trainer",
    plan: ShardingPlan | None,
    batch: Batch,
    patch: Mapping[str, Any],
    only: Globs,
    lean: bool = False,
    part: str | None = None,
) -> Inspection:
    """What the trainer's next step computes, with the same random draws. `lean` is `gather`'s.

    With several optimizers, `part` is the path of one. Without it, their objectives are added.
    """

    def run(trainer: "Trainer", batch: Batch) -> Inspection:
        if part is not None:
            for earlier in trainer.optimizer.paths[: trainer.optimizer.index_of(part)]:
                trainer, _ = update_part(plan, trainer, earlier, batch)
            trainer = trainer_of_part(trainer, part)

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
    microbatches = [(batch, key)]
    if criterion.microbatches > 1:
        microbatches = microbatches_and_keys(criterion.for_batch(model, batch, key), batch, key)

    def program(draft: Module) -> Outcome:
        with collect_notes():
            if criterion.microbatches == 1:
                with using_rng(draft_of(draft), key):
                    values = criterion.measure(draft, batch)
            else:
                parts = [_tallies(criterion, model, draft, *each) for each in microbatches]
                values = whole_report(parts, Checks()).values
        return Outcome(None, values["loss"], values)

    findings = gather(model, program, patch, only, differentiate=True, lean=lean)
    outputs = [found.data for found in findings.found if found.is_root]
    outcome = findings.outcome._replace(output=_output_of_batch(criterion, outputs, microbatches))
    return as_net(findings._replace(outcome=outcome), program, patch, None)


def _tallies(
    criterion: Criterion, model: Module, draft: Module, microbatch: Batch, key: jax.Array
) -> dict[str, Tally]:
    """One microbatch's tallies. Finding them takes a trace, which the draft enters by a lift."""
    with using_rng(draft_of(draft), key):
        lift = Lift(draft)

        def measure(batch: Batch) -> tuple[Values, Any]:
            return lift.run(lift.arrays, lambda inner: criterion.measure(inner, batch))

        found, changes = follow(measure, microbatch)
        lift.finish(changes)
    _detach_buffers(draft)
    return criterion.tallies(found, model, microbatch, key)


def _detach_buffers(draft: Module) -> None:
    """In a real step, no gradient flows through a buffer from one microbatch to an earlier one."""
    for entry in array_entries(draft).values():
        if entry.slot.role.buffer:
            entry.value = detach(entry.value)


def _output_of_batch(
    criterion: Criterion, outputs: list[Any], microbatches: list[tuple[Batch, jax.Array]]
) -> Any:
    """The model's outputs joined, if each microbatch gave one. Otherwise the first, if any."""
    if not outputs:
        return None
    if len(microbatches) == 1 or len(outputs) != len(microbatches):
        return outputs[0]
    axis = criterion.batch_axis.first
    lengths = [(criterion.batch_axis.count(microbatch),) for microbatch, _ in microbatches]

    def join(*parts: jax.Array) -> jax.Array:
        if not parts[0].ndim:
            return jnp.stack(parts)
        has_examples_there = [part.shape[axis : axis + 1] for part in parts] == lengths
        return jnp.concatenate(parts, axis if has_examples_there else 0)

    first, *others = map(split_arrays, outputs)
    return first.map(join, *(other.arrays for other in others))


def nonfinite_error(
    trainer: "Trainer", plan: ShardingPlan | None, batch: Batch, report: Report, failed: Any
) -> NonFiniteError:
    """The error for the step that `trainer` took on `batch`, with the layer where it went wrong.

    `failed` tells whether the step's loss or its update was not finite. Like the values of
    `report`, it has an entry for each member of an ensemble.
    """
    step = int(trainer.steps) + 1
    layer, cause = _cause(trainer, plan, batch, _advice(step, batch, report))
    error = NonFiniteError(
        f"{_symptom(report, failed)} at step {step}. {cause} "
        "The last good trainer is this error's .trainer: "
        "look inside with error.trainer.inspect(*error.batch)."
    )
    error.step, error.batch, error.layer = step, with_plain_dicts(batch), layer
    return error


def _symptom(report: Report, failed: Any) -> str:
    loss = on_host(report.values["loss"])
    bad_loss = ~np.isfinite(loss) & failed
    if bad_loss.any():
        subject, value = members.describe_loss(loss, bad_loss)
        return f"{subject} is {value}"
    subject, value = members.describe_loss(loss, failed)
    return f"{subject} is {value:.4g}, but the update is not finite,"


def _advice(step: int, batch: Batch, report: Report) -> str:
    if not all(bool(jnp.isfinite(leaf).all()) for leaf in jax.tree.leaves(batch)):
        return "Its batch is not finite: clean the data."
    if has_mean_of_nothing(report.tallies["loss"]):
        return "Every label of its batch is ignored: drop such examples."
    if step == 1:
        return "This is the first step, so the learning rate is not the cause. Check that layer."
    return "Try a lower learning rate."


def _cause(
    trainer: "Trainer", plan: ShardingPlan | None, batch: Batch, advice: str
) -> tuple[str | None, str]:
    """The name of the first layer that is not finite, and what the message says of the cause."""
    try:
        found = origin(inspect_step(trainer, plan, batch, {}, None, lean=True))
    except ValueError as error:
        # Compiled code gives NaN for a value out of range. Here the value is known, so it raises.
        return None, f"Without jit, that step raises an error: {error}"
    except Exception as error:
        # The blobs may not fit in memory, for example. The user must still get the last trainer.
        return None, f"Inspecting that step failed ({type(error).__name__}). {advice}"
    if found is None:
        return None, advice
    return found.name, f"It starts in {found}. {advice}"
