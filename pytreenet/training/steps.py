"""The compiled work on one batch: an update, an evaluation, a prediction."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from pytreenet._base import collect_notes
from pytreenet.core import Mode, running, with_ordered_dicts, with_plain_dicts
from pytreenet.training import accumulating, members, sharding
from pytreenet.training.batching import Batch
from pytreenet.training.measuring import Limits, Report, measure
from pytreenet.training.metrics import Metrics


def step_key(trainer: Any, rng: jax.Array) -> jax.Array:
    return jax.random.fold_in(rng, trainer.steps)


def _inference_key(rng: jax.Array, index: Any) -> jax.Array:
    """For a model that draws in evaluation mode too. No training step has this key."""
    return jax.random.fold_in(jax.random.fold_in(rng, jnp.uint32(2**32 - 1)), index)


def _differentiate(
    trainer: Any, metrics: Metrics, model: Any, batch: Batch, key: jax.Array
) -> tuple[Any, Any, Report]:
    def loss_of(parameters: dict[str, jax.Array]) -> Any:
        with running(model.with_arrays(parameters), Mode.STEP, key) as draft:
            report = measure(trainer, draft, batch, metrics)
        return report.values["loss"], (draft, report)

    grads, (after, report) = jax.grad(loss_of, has_aux=True)(model.trainable_parameters())
    return grads, after, report


def _update(metrics: Metrics, trainer: Any, batch: Batch) -> tuple[Any, Report]:
    learn: accumulating.Differentiate = functools.partial(_differentiate, trainer, metrics)
    if trainer.accumulate > 1:
        learn = functools.partial(
            accumulating.accumulated, learn, trainer.accumulate, trainer._plan
        )
    grads, model, report = members.for_each(
        trainer, trainer.model, batch, lambda m, b, rng: learn(m, b, step_key(trainer, rng))
    )
    if members.is_ensemble(trainer.model):
        grads = {f"members.{name}": grad for name, grad in grads.items()}
        model = trainer.model.replace(members=model)
    # Such rules as reduce_on_plateau need the loss, and the rest of their kind ignore it.
    takes_more = isinstance(trainer.optimizer.tx, optax.GradientTransformationExtraArgs)
    extra = {"value": report.values["loss"]} if takes_more else {}
    optimizer, model = trainer.optimizer.step(model, grads, **extra)
    return trainer.replace(model=model, optimizer=optimizer, steps=trainer.steps + 1), report


def _evaluate(metrics: Metrics, trainer: Any, batch: Batch, index: int) -> Report:
    def run(model: Any, batch: Batch, rng: jax.Array) -> Report:
        with running(model, Mode.STEP, _inference_key(rng, index)) as draft:
            return measure(trainer, draft, batch, metrics)

    return members.for_each(trainer, trainer.model.eval(), batch, run)  # type: ignore[no-any-return]


def _predict(trainer: Any, batch: Batch, index: int) -> Any:
    def run(model: Any, batch: Batch, rng: jax.Array) -> tuple[Any, Limits]:
        key = _inference_key(rng, index)
        with collect_notes() as notes, running(model, Mode.STEP, key) as draft:
            output = draft(*with_plain_dicts(batch))
        return with_ordered_dicts(output), Limits.of(notes.checks, batch)

    return members.for_each(trainer, trainer.model.eval(), batch, run)


def on_mesh(function: Callable[..., Any], trainer: Any, *args: Any) -> Any:
    """A trainer among the results follows its rules, and the rest is whole on every device."""
    plan = trainer._plan
    if plan is None:
        return function(trainer, *args)

    def specs(result: Any) -> Any:
        return jax.tree.map(
            lambda part: plan.of_trainer(part) if is_trainer(part) else sharding.WHOLE,
            result,
            is_leaf=is_trainer,
        )

    def is_trainer(part: Any) -> bool:
        return isinstance(part, type(trainer))

    return plan.run(function, specs, trainer, *args)


def placed(trainer: Any, batch: Batch) -> Batch:
    return batch if trainer._plan is None else trainer._plan.placed(batch)


class Compiled:
    """One trainer's jitted functions, handed on to its successors.

    A cache shared by all trainers would give a new one the code from before an edit to `forward`.
    All instances are equal, so that trainers made alike still have one structure.
    """

    __slots__ = ("evaluate", "predict", "update", "update_in_place")

    def __init__(self) -> None:
        def update(trainer: Any, batch: Batch, metrics: Metrics) -> Any:
            return on_mesh(functools.partial(_update, metrics), trainer, batch)

        def evaluate(trainer: Any, batch: Batch, index: int, metrics: Metrics) -> Any:
            return on_mesh(functools.partial(_evaluate, metrics), trainer, batch, index)

        self.update = jax.jit(update, static_argnums=2)
        self.update_in_place = jax.jit(update, static_argnums=2, donate_argnums=0)
        self.evaluate = jax.jit(evaluate, static_argnums=3)
        self.predict = jax.jit(lambda *args: on_mesh(_predict, *args))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, ()


def update_in_place(trainer: Any, batch: Batch, metrics: Metrics) -> tuple[Any, Report]:
    """An update that uses up `trainer`'s buffers."""
    return trainer._compiled.update_in_place(trainer, placed(trainer, batch), metrics)  # type: ignore[no-any-return]
