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

# These are pairs of a name and a function. They are hashable, to be a static argument of `jit`.
Metrics = tuple[tuple[str, Static], ...]


def accuracy(output: jax.Array, target: jax.Array) -> jax.Array:
    """The share of right answers, from logits with classes on axis 1, or one binary logit.

    Negative labels and cross-entropy's `ignore_index` do not count. A target shaped like
    the logits must be one-hot or probabilities; with several labels a row, the result is NaN.
    The result is also NaN if an example that counts has NaN in its logits or its target.
    """
    if output.shape == target.shape:
        if output.ndim == 1 or output.shape[1] == 1:
            return _binary_accuracy(output, target)
        return _one_hot_accuracy(output, target)
    shape_without_classes = output.shape[:1] + output.shape[2:]
    if target.shape != shape_without_classes or output.shape[1] == 1:
        raise ValueError(
            f"accuracy cannot compare an output of shape {output.shape} with a target of shape "
            f"{target.shape}. Pass your own function as metrics={{name: fn}}."
        )
    return _label_accuracy(output, target)


def _binary_accuracy(logit: jax.Array, target: jax.Array) -> jax.Array:
    notes = current_notes()
    is_in_trainer = notes.trace is not None
    if is_in_trainer and not notes.binary_logits:
        raise ValueError(
            "accuracy cannot tell whether the one output is a logit or a probability, since "
            "the loss is not F.binary_cross_entropy_with_logits. Give the threshold yourself: "
            'metrics={"accuracy": lambda output, target: (output > 0.5) == target}.'
        )
    has_nan = jnp.isnan(logit) | jnp.isnan(target)
    return jnp.mean(jnp.where(has_nan, jnp.nan, (logit > 0) == (target > 0.5)))


def _one_hot_accuracy(logits: jax.Array, target: jax.Array) -> jax.Array:
    rows_sum_to_one = (abs(target.sum(1) - 1) < 0.01).all()
    is_defined = rows_sum_to_one & ~jnp.isnan(logits).any()
    return jnp.where(is_defined, jnp.mean(logits.argmax(1) == target.argmax(1)), jnp.nan)


def _label_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    kept = ~(labels < 0)  # Unlike `labels >= 0`, this keeps a NaN, which must show in the result.
    # The loss has run already, and has noted which label it ignores.
    label_ranges = [valid for _, valid in current_notes().checks if valid.what == "label"]
    for ignored in {valid.ignored for valid in label_ranges}:
        kept &= labels.astype(jnp.int32) != ignored
    has_nan = jnp.isnan(logits).any(1) | jnp.isnan(labels)
    right = jnp.where(has_nan, jnp.nan, logits.argmax(1) == labels)
    return loss_mean(jnp.where(kept, right, 0).sum(), kept.sum(), kept)


_BY_NAME = {"accuracy": accuracy}


def as_metrics(metrics: MetricsArgument) -> Metrics:
    pairs = _with_names(metrics)
    names = [name for name, _ in pairs]
    checked = []
    for name, metric in pairs:
        if isinstance(metric, str):
            if metric not in _BY_NAME:
                raise ValueError(f"There is no metric {metric!r}.{nearest(metric, _BY_NAME)}")
            metric = _BY_NAME[metric]
        if not callable(metric):
            raise TypeError(f"The metric {name!r} must be a function of (output, target).")
        is_nameless = name.startswith("<")  # A lambda's name is "<lambda>".
        if name == "loss" or is_nameless or names.count(name) > 1:
            raise ValueError(f"A metric needs a name of its own, not {name!r}. Pass {{name: fn}}.")
        checked.append((name, Static(metric)))
    return tuple(checked)


def _with_names(metrics: MetricsArgument) -> list[tuple[str, Metric]]:
    if isinstance(metrics, Mapping):
        return list(metrics.items())
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    return [(_name_of(metric), metric) for metric in metrics or ()]


def _name_of(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "<>")


def on_host(value: Any) -> Any:
    """A float, or for an ensemble an array with one for each member."""
    array = np.asarray(value, np.float64)
    return array if array.ndim else float(array)


@dataclasses.dataclass
class RunningMeans:
    """Weighted means of per-batch means: for each name, a weighted sum and the sum of weights."""

    sums: dict[str, Any] = dataclasses.field(default_factory=lambda: {"loss": 0.0})
    weights: dict[str, Any] = dataclasses.field(default_factory=lambda: {"loss": 0})

    def add(self, values: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        for name, value in values.items():
            weight = on_host(weights[name])
            # A batch whose labels are all ignored has a weight of zero, and NaN for its means.
            weighted = np.where(weight, on_host(value), 0.0) * weight
            self.sums[name] = on_host(np.add(self.sums.get(name, 0), weighted))
            self.weights[name] = on_host(np.add(self.weights.get(name, 0), weight))

    def result(self) -> dict[str, Any]:
        """The mean for each name, or NaN where nothing has counted."""
        means = {}
        for name, total in self.sums.items():
            weight = self.weights[name]
            means[name] = on_host(np.divide(total, np.where(weight, weight, np.nan)))
        return means
