"""One model's loss on one batch, and what is reported with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe, is_readable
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

    @classmethod
    def of(cls, deferred: list[tuple[Any, _indices.Limit]], batch: Batch) -> "Limits":
        leaves = list(enumerate(jax.tree.leaves(batch)))
        return cls(tuple((i, limit) for x, limit in deferred for i, leaf in leaves if leaf is x))

    def enforce(self, batch: Batch) -> None:
        leaves = jax.tree.leaves(batch) if self.found else []
        for position, limit in self.found:
            leaf = leaves[position]
            # One process that raised alone would leave the others waiting. They all get NaN.
            if is_readable(leaf):
                limit.enforce(leaf)

    def weight(self, batch: Batch) -> jax.Array:
        """What the batch counts for in a mean: its labels that are not ignored, or its length."""
        leaves = jax.tree.leaves(batch)
        for position, limit in self.found:
            if limit.ignored is not None and position == len(leaves) - 1:
                return jnp.sum(leaves[position].astype(int) != limit.ignored, dtype=jnp.int32)
        return jnp.asarray(size_of(batch), jnp.int32)


class Report(NamedTuple):
    values: Values  # the loss and the metrics
    weight: jax.Array
    limits: Limits


def measure(trainer: Any, model: Any, batch: Batch, metrics: Metrics) -> Report:
    """Run the trainer's loss or objective on a draft of the model."""
    with _indices.deferring() as deferred:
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
    limits = Limits.of(deferred, batch)
    return Report({"loss": loss, **values}, limits.weight(batch), limits)


def _require_a_target_each(batch: Batch, output: Any) -> None:
    """A user's own loss might broadcast a loader's one target against many outputs."""
    inputs, target = batch[0], batch[-1]
    arrays = all(getattr(each, "ndim", 0) for each in (inputs, target, output))
    if arrays and len(inputs) == len(output) != len(target):
        raise ValueError(
            f"The arrays of a batch differ in length: {len(inputs)} inputs and {len(target)} "
            "targets. Give each one row an example."
        )
