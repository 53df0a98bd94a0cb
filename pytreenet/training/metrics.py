"""What `metrics=` takes, and the averaging of per-batch values."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import current_notes, loss_mean, nearest
from pytreenet.core import Static

Metric = str | Callable[[Any, Any], Any]
MetricsArgument = Metric | Iterable[Metric] | Mapping[str, Metric] | None
Metrics = tuple[tuple[str, Static], ...]  # hashable, so that it can be a static argument


def accuracy(output: jax.Array, target: jax.Array) -> jax.Array:
    """The share of right answers, from logits with classes on axis 1, or one binary logit.

    Negative labels and cross-entropy's `ignore_index` do not count. A target shaped like
    the logits must be one-hot or probabilities; with several labels a row, the result is NaN.
    It is NaN too if a logit or a target that counts is.
    """
    notes = current_notes()
    if output.shape == target.shape and (output.ndim == 1 or output.shape[1] == 1):
        if notes.trace is not None and not notes.binary_logits:
            raise ValueError(
                "accuracy cannot tell whether the one output is a logit or a probability, since "
                "the loss is not F.binary_cross_entropy_with_logits. Give the threshold yourself: "
                'metrics={"accuracy": lambda output, target: (output > 0.5) == target}.'
            )
        missing = jnp.isnan(output) | jnp.isnan(target)
        return jnp.mean(jnp.where(missing, jnp.nan, (output > 0) == (target > 0.5)))
    if output.shape == target.shape:
        exclusive = (abs(target.sum(1) - 1) < 0.01).all() & ~jnp.isnan(output).any()
        return jnp.where(exclusive, jnp.mean(output.argmax(1) == target.argmax(1)), jnp.nan)
    if output.shape[:1] + output.shape[2:] != target.shape or output.shape[1] == 1:
        raise ValueError(
            f"accuracy cannot compare an output of shape {output.shape} with a target of shape "
            f"{target.shape}. Pass your own function as metrics={{name: fn}}."
        )
    kept = ~(target < 0)
    for ignored in {limit.ignored for _, limit in notes.checks if limit.what == "label"}:
        kept &= target.astype(jnp.int32) != ignored
    missing = jnp.isnan(output).any(1) | jnp.isnan(target)
    right = jnp.where(kept, jnp.where(missing, jnp.nan, output.argmax(1) == target), 0)
    mean: jax.Array = loss_mean(right.sum(), kept.sum(), kept)
    return mean


_BY_NAME = {"accuracy": accuracy}


def as_metrics(metrics: MetricsArgument) -> Metrics:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
        pairs = [(m if isinstance(m, str) else getattr(m, "__name__", "<>"), m) for m in listed]
    names = [name for name, _ in pairs]
    for name, metric in pairs:
        if isinstance(metric, str) and metric not in _BY_NAME:
            raise ValueError(f"There is no metric {metric!r}.{nearest(metric, _BY_NAME)}")
        if not isinstance(metric, str) and not callable(metric):
            raise TypeError(f"The metric {name!r} must be a function of (output, target).")
        if name == "loss" or name.startswith("<") or names.count(name) > 1:
            raise ValueError(f"A metric needs a name of its own, not {name!r}. Pass {{name: fn}}.")
    return tuple((name, Static(_BY_NAME[m] if isinstance(m, str) else m)) for name, m in pairs)


def on_host(value: Any) -> Any:
    """A float, or for an ensemble an array with one for each member."""
    array = np.asarray(value, np.float64)
    return array if array.ndim else float(array)


@dataclasses.dataclass
class Means:
    """Weighted means of per-batch means."""

    sums: dict[str, Any] = dataclasses.field(default_factory=lambda: {"loss": 0.0})
    examples: Any = 0  # the sum of the loss's weights
    weights: dict[str, Any] = dataclasses.field(default_factory=dict)  # and of each metric's

    def add(self, values: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        for name, value in values.items():
            weight = on_host(weights[name])
            # A batch whose labels are all ignored has NaN for its own means.
            share = np.where(weight, on_host(value), 0.0) * weight
            self.sums[name] = on_host(np.add(self.sums.get(name, 0), share))
            if name == "loss":
                self.examples = on_host(np.add(self.examples, weight))
            else:
                self.weights[name] = on_host(np.add(self.weights.get(name, 0), weight))

    def result(self) -> dict[str, Any]:
        weights = {"loss": self.examples, **self.weights}
        return {
            name: on_host(np.divide(total, np.where(weights[name], weights[name], np.nan)))
            for name, total in self.sums.items()
        }
