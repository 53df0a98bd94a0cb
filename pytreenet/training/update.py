"""One training step, as it is traced: the gradients, and then the optimizer's rule."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from pytreenet._base import collect_notes, dotted, warn_user, widened
from pytreenet.core import Module, Static, settings_of, walk_arrays, walk_nodes
from pytreenet.training import loss_scale, members, rules
from pytreenet.training.accumulation import microbatches_and_keys
from pytreenet.training.average import Average
from pytreenet.training.checks import Checks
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
from pytreenet.training.objectives import Objectives, with_path
from pytreenet.training.optimizer import Optimizer, has_field
from pytreenet.training.optimizers import Optimizers, only_training
from pytreenet.training.sharding import ShardingPlan
from pytreenet.training.tally import Tally, tally_of_sum

if TYPE_CHECKING:
    from pytreenet.training.trainer import Trainer

# `gradients` on this step's batch and key. It takes a model, and optionally `loss_scale=`.
Differentiate = Callable[..., tuple[Gradients, Module, Report]]


def update_trainer(
    plan: ShardingPlan | None, metrics: Metrics, trainer: "Trainer", batch: Batch
) -> tuple["Trainer", Report]:
    require_one_trainer(trainer)
    if isinstance(trainer.optimizer, Optimizers):
        trainer, report = _update_each_part(plan, trainer, batch)
    else:
        trainer, report = _update_model(plan, metrics, trainer, batch)
    if trainer.average is not None:
        trainer = trainer.replace(average=_next_average(trainer, batch))
    return trainer.replace(steps=trainer.steps + 1), report


def _update_model(
    plan: ShardingPlan | None, metrics: Metrics, trainer: "Trainer", batch: Batch
) -> tuple["Trainer", Report]:
    """The update of a trainer that has one optimizer."""
    _check_optimizer(trainer.optimizer, trainer.model)

    is_scaled = has_field(trainer.optimizer, "loss_scale") and _can_scale(trainer.model)

    def run(
        model: Module, batch: Batch, rng: jax.Array, optimizer: Optimizer
    ) -> tuple[Optimizer, Module, Report]:
        key = step_key(rng, trainer.steps)

        def differentiate(model: Module, loss_scale: jax.Array | None = None) -> Any:
            return gradients(criterion_of(trainer), plan, metrics, model, batch, key, loss_scale)

        return (_scaled_update if is_scaled else _update)(differentiate, optimizer, model)

    # Under `for_each`, an ensemble's optimizer has the state of one member, and gets that member.
    for_one = trainer.optimizer.replace(_per_member=False)
    optimizer, after, report = members.for_each(run, trainer.model, batch, trainer.rng, for_one)
    optimizer = optimizer.replace(_per_member=members.is_ensemble(trainer.model))
    model = members.with_stack(trainer.model, after)
    members.require_still_shared(trainer.model, model)
    return trainer.replace(model=model, optimizer=optimizer), report


def model_for_evaluation(trainer: "Trainer") -> Module:
    """The model that validation, `evaluate` and `predict` run."""
    if trainer.average is not None:
        return trainer.average.applied_to(trainer.model).eval()  # type: ignore[no-any-return]
    model: Module = trainer.optimizer.evaluation_model(trainer.model)
    return model


def _next_average(trainer: "Trainer", batch: Batch) -> Average:
    def update(
        model: Module, batch: Batch, rng: jax.Array, average: Average, weights: Gradients
    ) -> Average:
        criterion, key = criterion_of(trainer), step_key(rng, trainer.steps)

        def run(averaged: Module) -> Module:
            examples = batch
            with collect_notes():  # The step itself has left these notes already.
                if criterion.microbatches > 1:
                    cutter = criterion.for_batch(model, batch, key)
                    examples = microbatches_and_keys(cutter, batch, key)[0][0]
                return criterion.measure_model(averaged, examples, key)[1]

        return average.updated(weights, model, run, trainer.steps)

    found = trainer.optimizer.evaluation_model(trainer.model).trainable_parameters()
    weights = members.by_member_names(trainer.model, found)
    return members.for_each(update, trainer.model, batch, trainer.rng, trainer.average, weights)


# Several optimizers


def trainer_of_part(trainer: "Trainer", path: str) -> "Trainer":
    """A trainer with one part's optimizer and objective, in whose model all else is frozen."""
    index = trainer.optimizer.index_of(path)
    optimizer, objectives = trainer.optimizer.parts[index], trainer.objective
    assert isinstance(objectives, Objectives)
    return trainer.replace(
        model=only_training(trainer.model, optimizer.names),
        optimizer=optimizer,
        objective=Static(objectives.functions[index]),
        rng=jax.random.fold_in(trainer.rng, index),
    )


def update_part(
    plan: ShardingPlan | None, trainer: "Trainer", path: str, batch: Batch
) -> tuple["Trainer", Report]:
    after, report = _update_model(plan, (), trainer_of_part(trainer, path), batch)
    model = after.model.requires_grad_(True, at=trainer.model.trainable_parameters())
    optimizer = trainer.optimizer.with_part(path, after.optimizer)
    return trainer.replace(model=model, optimizer=optimizer), report


def _update_each_part(
    plan: ShardingPlan | None, trainer: "Trainer", batch: Batch
) -> tuple["Trainer", Report]:
    """Each objective sees the model that the update before it has left. "loss" is their sum."""
    trainer.optimizer.require_all_covered(trainer.model)
    reports = []
    values: dict[str, Any] = {}
    tallies: dict[str, Tally] = {}
    for path in trainer.optimizer.paths:
        trainer, report = update_part(plan, trainer, path, batch)
        reports.append(report)
        values |= with_path(path, report.values)
        tallies |= with_path(path, report.tallies)
    values["loss"] = sum(report.values["loss"] for report in reports)
    tallies["loss"] = functools.reduce(tally_of_sum, (each.tallies["loss"] for each in reports))
    return trainer, Report(values, tallies, Checks.joined([each.checks for each in reports]))


# One optimizer


def _check_optimizer(optimizer: Optimizer, model: Module) -> None:
    if rules.needs_gradient_per_example(optimizer.state):
        raise ValueError(
            "dpsgd and differentially_private_aggregate need each example's gradient, and Trainer "
            "has only the batch's. Use ptn.Optimizer, and give its step jax.vmap(jax.grad(...))."
        )
    if not has_field(optimizer, "loss_scale") and loss_scale.computes_in_float16(model):
        warn_user(
            "The model computes in float16, and this trainer has no loss scale, so small gradients "
            "are rounded to zero. Make a new Trainer from the float16 model."
        )


def _update(
    differentiate: Differentiate, optimizer: Optimizer, model: Module
) -> tuple[Optimizer, Module, Report]:
    grads, after, report = differentiate(model)
    return *_apply_rule(differentiate, optimizer, model, (grads, after, report)), report


def _apply_rule(
    differentiate: Differentiate,
    optimizer: Optimizer,
    model: Module,
    differentiated: tuple[Gradients, Module, Report],
) -> tuple[Optimizer, Module]:
    grads, after, report = differentiated
    loss_of = _loss_function(differentiate, model)
    extra = rules.loss_keywords(optimizer.tx, optimizer.state, report.values["loss"], loss_of)
    return optimizer.step(after, grads, **extra)


def _loss_function(differentiate: Differentiate, model: Module) -> Callable[[Gradients], jax.Array]:
    """The loss of this step's batch and key at other parameters, for rules that look around.

    Its derivative comes from `differentiate` too, so it is accumulated and scaled like the step's.
    """

    def loss_and_gradients(parameters: Gradients) -> tuple[jax.Array, Gradients]:
        own = model.trainable_parameters()
        if not isinstance(parameters, dict):
            raise ValueError("sophia, sam and line searches cannot be inside flatten. Remove it.")
        # Inside `optax.masked`, a rule has only some parameters, and the others stay as they are.
        given = {name: each for name, each in parameters.items() if hasattr(each, "dtype")}
        cast = {name: each.astype(own[name].dtype) for name, each in given.items()}
        grads, _, report = differentiate(model.with_arrays(cast))
        return widened(report.values["loss"]), {name: grads[name] for name in given}

    @jax.custom_jvp
    def loss_of(parameters: Gradients) -> jax.Array:
        return loss_and_gradients(parameters)[0]

    @loss_of.defjvp
    def slope_of(primals: tuple[Gradients], tangents: tuple[Gradients]) -> tuple[Any, Any]:
        loss, grads = loss_and_gradients(*primals)
        slopes = [jnp.sum(grad * tangents[0][name]).real for name, grad in grads.items()]
        return loss, jnp.stack(slopes).sum().astype(loss.dtype)

    return loss_of


# Loss scaling


def _can_scale(model: Module) -> bool:
    """A backward hook would see the scaled gradients, and one that clips would then stop them."""
    hooks = [hook for _, node in walk_nodes(model) for hook in settings_of(node).hooks]
    if not any(hook.when.startswith("backward") for hook in hooks):
        return True
    warn_user(
        "The model has a backward hook, so its float16 loss is not scaled, and small gradients are "
        "rounded to zero. Remove the hook, or use autocast(jnp.bfloat16)."
    )
    return False


def _scaled_update(
    differentiate: Differentiate, optimizer: Optimizer, model: Module
) -> tuple[Optimizer, Module, Report]:
    """`_update` with a scaled loss. If a gradient overflows, only the scale changes."""
    scale = loss_scale.current_scale(optimizer.loss_scale, lambda s: differentiate(model, s)[0])
    unscaled = functools.partial(_unscaled, differentiate, scale)
    grads, after, report = unscaled(model)
    stepped, after = _apply_rule(unscaled, optimizer, model, (grads, after, report))
    next_scale, skips = loss_scale.after_step(optimizer.loss_scale, scale, grads)
    stepped = _unless(skips, stepped, optimizer).replace(loss_scale=next_scale)
    return stepped, _unless(skips, after, model), report


def _unscaled(
    differentiate: Differentiate, scale: jax.Array, model: Module
) -> tuple[Gradients, Module, Report]:
    grads, after, report = differentiate(model, scale)
    return {name: widened(grad) / scale for name, grad in grads.items()}, after, report


def _unless(skips: jax.Array, after: Any, before: Module) -> Any:
    """`after`, or `before` if the step is skipped. A buffer that the step has reshaped stays."""
    old_arrays = {path: array for path, _, array in walk_arrays(before)}
    chosen = {}
    for path, _, new in walk_arrays(after):
        old = old_arrays.get(path)
        if old is not None and old is not new and (old.shape, old.dtype) == (new.shape, new.dtype):
            chosen[dotted(path)] = jnp.where(skips, old, new)
    return after.with_arrays(chosen)
