"""The exponential moving average of a model.

After `t` steps with the decay `d`, the weights of step `k` count by `d ** (t - k)`, and the sum is
divided by the sum of those factors. So the weights from before the first step do not count.

Averaged weights give other activations than any of the weights that went into them, so neither the
trained model's running statistics nor their average would fit. The average keeps its own, by
running on the training batches.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import check_number, dotted, widened
from pytreenet.core import Buffer, Module, walk_arrays
from pytreenet.training import members
from pytreenet.training.rules import Arrays

M = TypeVar("M", bound=Module)

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"

# A young average moves quickly, so its statistics follow at every step. Later they follow about a
# hundred times within the span of the average, but at least at every eighth step.
_YOUNG_FOR_STEPS, _MEASURES_PER_SPAN, _LONGEST_INTERVAL = 1000, 100, 8


class _Averages(NamedTuple):
    """Files name these fields, and pickles name the class. The names inside are a member's."""

    weights: Arrays
    statistics: Arrays
    updates: jax.Array


class Average(Module):
    """The averages of a model's trainable parameters, in at least 32 bits, and their statistics."""

    def __init__(self, model: Module, decay: float, place: Callable[[Any], Any]) -> None:
        """`place` puts a new array on the model's devices."""
        self.decay = check_number(decay, "ema", 0, 1)
        if self.decay in (0, 1):
            raise ValueError(f"ema must be between 0 and 1, such as 0.999, not {decay}.")
        weights = members.by_member_names(model, model.trainable_parameters())
        arrays = _Averages(
            weights=jax.tree.map(lambda weight: jnp.copy(widened(weight)), weights),
            statistics=jax.tree.map(jnp.copy, _statistics_of(members.called_module(model))),
            updates=place(jnp.zeros(members.shape_of(model), jnp.int32)),
        )
        self.arrays: Any = Buffer(arrays, cast=False)

    def applied_to(self, model: M) -> M:
        """`model`, or a member of it, with the averaged weights and their statistics."""
        prefix = members.name_prefix(model)
        own = {dotted(path): array for path, _, array in walk_arrays(model)}
        averages = self.arrays.weights | self.arrays.statistics
        for name, array in averages.items():
            if getattr(own.get(prefix + name), "shape", None) != array.shape:
                raise ValueError(
                    f"The moving average has {name} of shape {array.shape}, and the model no "
                    "longer does. Make a new Trainer from the model."
                )
        return model.with_arrays(
            {prefix + name: a.astype(own[prefix + name].dtype) for name, a in averages.items()}
        )

    def updated(
        self, weights: Arrays, model: Module, run: Callable[[Module], Module], steps: jax.Array
    ) -> Self:
        """One member's average after a step, which has given it these `weights`.

        `run` calls a model on the step's batch, and gives it back with its next buffers.
        """
        old, updates = self.arrays, self.arrays.updates + 1
        share = (1 - self.decay) / -jnp.expm1(updates * math.log(self.decay))
        averaged = {
            name: mean + (share * (weights[name] - mean)).astype(mean.dtype)
            for name, mean in old.weights.items()
        }
        average = self.replace(arrays=old._replace(weights=averaged, updates=updates))
        if not old.statistics:
            return average

        def measured() -> Arrays:
            found = _statistics_of(run(average.applied_to(model)))
            return {name: found[name].astype(each.dtype) for name, each in old.statistics.items()}

        interval = round(1 / (1 - self.decay) / _MEASURES_PER_SPAN)
        interval = min(max(interval, 1), _LONGEST_INTERVAL)
        is_due = (steps < _YOUNG_FOR_STEPS) | (steps % interval == 0)
        statistics = jax.lax.cond(is_due, measured, lambda: old.statistics)
        return average.replace(arrays=average.arrays._replace(statistics=statistics))

    def __repr__(self) -> str:
        return f"Average(decay={self.decay})"


def _statistics_of(model: Module) -> Arrays:
    return {
        dotted(path): array
        for path, role, array in walk_arrays(model)
        if role.buffer and path[-1] in _STATISTICS
    }
