"""The compiled work on one batch: an update, an evaluation, a prediction."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.core.arrays import describe, is_traced
from pytreenet.core.calling import entered
from pytreenet.core.drafts import Mode
from pytreenet.nn import _indices
from pytreenet.training.batching import Batch, size_of
from pytreenet.training.metrics import Metrics

Values = dict[str, jax.Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Limits:
    """The ranges that tracing found for a batch's labels and ids, by position among its leaves.

    Compiled code cannot raise, so it hands these back to a caller that can see the values.
    """

    found: tuple[tuple[int, _indices.Limit], ...]

    def enforce(self, batch: Batch) -> None:
        leaves = jax.tree.leaves(batch) if self.found else []
        for position, limit in self.found:
            if not is_traced(leaves[position]):
                limit.enforce(leaves[position])

    def weight(self, batch: Batch) -> int:
        """What the batch counts for in a mean: its labels that are not ignored, or its length."""
        leaves = jax.tree.leaves(batch)
        for position, limit in self.found:
            if limit.ignored is not None and position == len(leaves) - 1:
                return int((np.asarray(leaves[position]).astype(int) != limit.ignored).sum())
        return size_of(batch)


def _limits(deferred: list[tuple[Any, _indices.Limit]], batch: Batch) -> Limits:
    leaves = list(enumerate(jax.tree.leaves(batch)))
    return Limits(tuple((i, limit) for x, limit in deferred for i, leaf in leaves if leaf is x))


def _measure(
    trainer: Any, model: Any, batch: Batch, key: jax.Array, metrics: Metrics
) -> tuple[jax.Array, tuple[Any, Values, Limits]]:
    """The loss, with the next model and every value to report."""
    with _indices.deferring() as deferred, entered(model, Mode.STEP, key) as model:
        if trainer.objective is not None:
            result = trainer.objective(model, *batch)
            paired = isinstance(result, tuple) and len(result) == 2
            loss, reported = result if paired else (result, {})
            if not isinstance(reported, Mapping) or "loss" in reported:
                raise TypeError(
                    "objective must return the loss, or (loss, metrics) where metrics is a dict "
                    f"with no key 'loss'. It returned {describe(result)}."
                )
        elif len(batch) < 2:
            raise ValueError(
                f"With loss=, a batch is a tuple of inputs and then the target, not "
                f"{describe(batch)}. Pass (xs, ys); for any other shape, use objective=."
            )
        else:
            output = model(*batch[:-1])
            _require_a_target_each(batch, output)
            loss = trainer.loss(output, batch[-1])
            reported = {name: metric.value(output, batch[-1]) for name, metric in metrics}
    if getattr(loss, "shape", None) != ():
        raise ValueError(f"The loss must be a scalar array, not {describe(loss)}. Return its mean.")
    values = {name: jnp.mean(jnp.asarray(v, jnp.float32)) for name, v in reported.items()}
    return loss, (model, {"loss": loss, **values}, _limits(deferred, batch))


def _require_a_target_each(batch: Batch, output: Any) -> None:
    """A user's own loss might broadcast a loader's one target against many outputs."""
    inputs, target = batch[0], batch[-1]
    if all(getattr(each, "ndim", 0) for each in (inputs, target, output)) and len(inputs) == len(
        output
    ) != len(target):
        raise ValueError(
            f"The arrays of a batch differ in length: {len(inputs)} inputs and {len(target)} "
            "targets. Give each one row an example."
        )


def _update(trainer: Any, batch: Batch, metrics: Metrics) -> tuple[Any, Values, Limits]:
    if trainer.steps.ndim:
        raise ValueError("This is a stack of trainers. Step it with jax.vmap(ptn.Trainer.step).")
    key = jax.random.fold_in(trainer.rng, trainer.steps)

    def loss_of(parameters: dict[str, jax.Array]) -> Any:
        return _measure(trainer, trainer.model.with_arrays(parameters), batch, key, metrics)

    parameters = trainer.model.trainable_parameters()
    grads, (model, values, limits) = jax.grad(loss_of, has_aux=True)(parameters)
    optimizer, model = trainer.optimizer.step(model, grads)
    trainer = trainer.replace(model=model, optimizer=optimizer, steps=trainer.steps + 1)
    return trainer, values, limits


def _inference_key(trainer: Any, index: Any) -> jax.Array:
    """For a model that draws in evaluation mode too. No training step has this key."""
    return jax.random.fold_in(jax.random.fold_in(trainer.rng, jnp.uint32(2**32 - 1)), index)


def _evaluate(trainer: Any, batch: Batch, index: int, metrics: Metrics) -> tuple[Values, Limits]:
    key = _inference_key(trainer, index)
    _, (_, values, limits) = _measure(trainer, trainer.model.eval(), batch, key, metrics)
    return values, limits


def _predict(trainer: Any, batch: Batch, index: int) -> tuple[Any, Limits]:
    key = _inference_key(trainer, index)
    with _indices.deferring() as deferred, entered(trainer.model.eval(), Mode.STEP, key) as model:
        output = model(*batch)
    return output, _limits(deferred, batch)


class Compiled:
    """One trainer's jitted functions, handed on to its successors.

    A cache shared by all trainers would give a new one the code from before an edit to `forward`.
    All instances are equal, so that trainers made alike still have one structure.
    """

    __slots__ = ("evaluate", "predict", "update", "update_in_place")

    def __init__(self) -> None:
        def update(trainer: Any, batch: Batch, metrics: Metrics) -> Any:
            return _update(trainer, batch, metrics)

        self.update = jax.jit(update, static_argnums=2)
        self.update_in_place = jax.jit(update, static_argnums=2, donate_argnums=0)
        self.evaluate = jax.jit(lambda *args: _evaluate(*args), static_argnums=3)
        self.predict = jax.jit(lambda *args: _predict(*args))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, ()


def update_in_place(trainer: Any, batch: Batch, metrics: Metrics) -> tuple[Any, Values, Limits]:
    """An update that uses up `trainer`'s buffers."""
    return trainer._compiled.update_in_place(trainer, batch, metrics)  # type: ignore[no-any-return]
