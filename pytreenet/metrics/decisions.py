"""What the metrics share that count a classifier's decisions: its threshold, and counting."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import (
    check_number,
    current_notes,
    describe,
    detach,
    is_inexact,
    is_traced,
    nan_where,
)
from pytreenet.core import stateful
from pytreenet.metrics.reading import Examples, check_axis, check_label, read_examples, real_array
from pytreenet.metrics.summaries import Summed, empty_buffer

_GIVE_THRESHOLD = "Pass threshold=0.5 for probabilities or predictions, or threshold=0 for logits."

# Rounding can carry a probability this far outside the range from 0 to 1.
_ROUNDING = 0.01


class Decisions(Summed, init=False):
    """A metric of the class that a model picks for each example."""

    threshold: float | None
    axis: int | None
    ignore_index: int
    # For a binary output with no threshold, these count the examples and the sure logits among
    # them. One batch of logits may well lie between 0 and 1, so only `compute` can judge.
    evidence: jax.Array | None

    def __init__(
        self, *, threshold: float | None = None, axis: int | None = None, ignore_index: int = -100
    ) -> None:
        self.threshold = None if threshold is None else check_number(threshold, "threshold")
        self.axis = check_axis(axis)
        self.ignore_index = check_label(ignore_index)
        super().__init__()
        self.evidence = empty_buffer()

    @stateful
    def update(self, output: Any, target: Any) -> None:
        """The metric that has also seen this batch."""
        examples = self._read(output, target)
        self._add(self._summary_of_examples(examples))
        if examples.is_binary and self.threshold is None and not current_notes().binary_logits:
            score = detach(examples.scores[:, 0])
            is_logit = ~((score >= -_ROUNDING) & (score <= 1 + _ROUNDING))
            seen = jnp.stack([examples.counts.any(), (examples.counts & is_logit).any()])
            evidence = seen.astype(jnp.float32)
            self.evidence = evidence if self.evidence is None else self.evidence + evidence

    def compute(self) -> Any:
        """The result for all the batches so far."""
        result = super().compute()
        if self.evidence is None:
            return result
        evidence = self.evidence if is_traced(self.evidence) else np.asarray(self.evidence)
        is_ambiguous = (evidence[..., 0] > 0) & (evidence[..., 1] == 0)
        if is_traced(is_ambiguous):
            result = jnp.asarray(result)
            new_axes = range(is_ambiguous.ndim, result.ndim)
            return nan_where(jnp.expand_dims(is_ambiguous, tuple(new_axes)), result)
        if is_ambiguous.any():
            raise ValueError(
                f"{type(self).__name__} reads one output an example as a logit, but every output "
                f"was from 0 to 1, as a probability is. {_GIVE_THRESHOLD}"
            )
        return result

    def _summary(self, output: Any, target: Any) -> jax.Array:
        return self._summary_of_examples(self._read(output, target))

    def _summary_of_examples(self, examples: Examples) -> jax.Array:
        return nan_where(examples.is_undefined, self._count(examples).astype(float))

    def _count(self, examples: Examples) -> jax.Array:
        """The summary as integers."""
        raise NotImplementedError

    def _predictions(self, examples: Examples) -> jax.Array:
        if examples.is_binary:
            return (examples.scores[:, 0] > (self.threshold or 0.0)).astype(jnp.int32)
        return examples.scores.argmax(1)

    def _read(self, output: Any, target: Any) -> Examples:
        who, notes = type(self).__name__, current_notes()
        examples = read_examples(who, output, target, self.axis, self.ignore_index)
        if self.threshold is not None and not examples.is_binary:
            raise ValueError(
                f"threshold= is for one output an example, but {who} got scores for "
                f"{examples.classes} classes, of which it picks the highest. Leave threshold= out."
            )
        if self.threshold is None and examples.is_binary:
            if notes.is_collected and not notes.binary_logits:
                raise ValueError(
                    f"{who} cannot tell whether the one output is a logit or a probability, since "
                    f"the loss is not F.binary_cross_entropy_with_logits. {_GIVE_THRESHOLD}"
                )
            if not is_inexact(given := real_array(output, "The output")):
                raise ValueError(
                    f"{who} reads one output an example as a logit, but {describe(given)} is no "
                    f"float. {_GIVE_THRESHOLD}"
                )
        return examples


def count_by_index(indices: jax.Array, counts: jax.Array, size: int) -> jax.Array:
    """How often each of `range(size)` is among the `indices` at which `counts` is True."""
    return jnp.zeros(size, jnp.int32).at[indices].add(counts.astype(jnp.int32))
