"""One model's loss on one batch, and what is reported with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet._base import IndexRange, Notes, collect_notes, describe, is_readable
from pytreenet.core import with_plain_dicts
from pytreenet.training.batching import Batch, size_of
from pytreenet.training.metrics import Metrics

Values = dict[str, jax.Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Limits:
    """The ranges that tracing found for a batch's labels and ids, by position among its leaves.

    Compiled code cannot raise, so it hands these back to a caller that can see the values.
    """

    found: tuple[tuple[int, IndexRange], ...]

    @classmethod
    def of(cls, deferred: list[tuple[Any, IndexRange]], batch: Batch) -> "Limits":
        leaves = list(enumerate(jax.tree.leaves(batch)))
        return cls(tuple((i, limit) for x, limit in deferred for i, leaf in leaves if leaf is x))

    def enforce(self, batch: Batch) -> None:
        leaves = jax.tree.leaves(batch) if self.found else []
        for position, limit in self.found:
            leaf = leaves[position]
            # One process that raised alone would leave the others waiting. They all get NaN.
            if is_readable(leaf):
                limit.enforce(leaf)


class Report(NamedTuple):
    values: Values  # the loss and the metrics
    weights: Values  # how much each counts in a mean over batches
    limits: Limits


def measure(trainer: Any, model: Any, batch: Batch, metrics: Metrics) -> Report:
    """Run the trainer's loss or objective on a draft of the model."""
    given = with_plain_dicts(batch)
    with collect_notes() as notes:
        if trainer.objective is not None:
            result = trainer.objective(model, *given)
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
            output, target = model(*given[:-1]), given[-1]
            _require_a_target_each(batch, output)
            loss = trainer.loss(output, target)
            _refuse_broadcast(trainer.loss, "The loss", output, target)
            reported = {name: _metric(name, each.value, output, target) for name, each in metrics}
    if getattr(loss, "shape", None) != ():
        raise ValueError(f"The loss must be a scalar array, not {describe(loss)}. Return its mean.")
    if trainer.accumulate > 1 and any(loss is total for total in notes.sums):
        raise ValueError('accumulate averages the microbatches\' losses. Use reduction="mean".')
    values = {name: jnp.mean(jnp.asarray(v, jnp.float32)) for name, v in reported.items()}
    weights = _weights(notes, {"loss": loss, **reported}, size_of(batch))
    return Report({"loss": loss, **values}, weights, Limits.of(notes.checks, batch))


def _weights(notes: Notes, values: Mapping[str, Any], size: int) -> Values:
    """A mean over labels counts by its own divisor, which makes the mean over batches exact.

    A loss of several terms counts by the batch's size: one term's divisor would drop the others
    wherever that term's labels are ignored. Other metrics count by the loss's labels.
    """
    means = {name: notes.mean_of(value) for name, value in values.items()}
    usual = means["loss"].count if means["loss"] else size
    return {n: jnp.asarray(m.weight if m else usual, jnp.float32) for n, m in means.items()}


def _metric(name: str, metric: Any, output: Any, target: Any) -> Any:
    try:
        value = metric(output, target)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(f"The metric {name!r} runs under jit. Write it with jax.numpy.")
        raise
    _refuse_broadcast(metric, f"The metric {name!r}", output, target)
    return value


def _require_a_target_each(batch: Batch, output: Any) -> None:
    """A user's own loss might broadcast a loader's one target against many outputs."""
    inputs, target = batch[0], batch[-1]
    arrays = all(getattr(each, "ndim", 0) for each in (inputs, target, output))
    if arrays and len(inputs) == len(output) != len(target):
        raise ValueError(
            f"The arrays of a batch differ in length: {len(inputs)} inputs and {len(target)} "
            "targets. Give each one row an example."
        )


def _refuse_broadcast(loss: Any, what: str, output: Any, target: Any) -> None:
    """`(n, 1)` against `(n,)` makes `(n, n)` in a user's own loss, and a plausible wrong number."""
    shapes = {getattr(each, "shape", ()) for each in (output, target)}
    n = max((shape[0] for shape in shapes if shape), default=0)
    if n < 2 or shapes != {(n,), (n, 1)}:
        return

    def is_square(*pair: Any) -> bool:
        try:
            equations = jax.make_jaxpr(lambda *args: loss(*args))(*pair).eqns
        except (TypeError, ValueError, IndexError):  # it wants the shapes that it was given
            return True
        return any(getattr(v.aval, "shape", ()) == (n, n) for e in equations for v in e.outvars)

    with collect_notes():  # a pairwise loss is square for two flat arrays as well
        if is_square(output, target) and not is_square(output.ravel(), target.ravel()):
            raise ValueError(
                f"{what} compares every output with every target, because their shapes are "
                f"{output.shape} and {target.shape}. Give the target the output's shape."
            )
