"""What `metrics=` takes, and the averaging of per-batch values."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.errors import nearest
from pytreenet.core.static import Static

Metric = str | Callable[[Any, Any], Any]
MetricsArgument = Metric | Iterable[Metric] | Mapping[str, Metric] | None
Metrics = tuple[tuple[str, Static], ...]  # hashable, so that it can be a static argument


def accuracy(output: jax.Array, target: jax.Array) -> jax.Array:
    """The share of right answers, from logits with classes on axis 1, or one binary logit.

    Negative labels, such as cross-entropy's `ignore_index`, do not count. A target shaped like
    the logits must be one-hot or probabilities; with several labels a row, the result is NaN.
    """
    if output.shape == target.shape and (output.ndim == 1 or output.shape[1] == 1):
        return jnp.mean((output > 0) == (target > 0.5))
    if output.shape == target.shape:
        exclusive = (abs(target.sum(1) - 1) < 0.01).all()
        return jnp.where(exclusive, jnp.mean(output.argmax(1) == target.argmax(1)), jnp.nan)
    if output.shape[:1] + output.shape[2:] != target.shape or output.shape[1] == 1:
        raise ValueError(
            f"accuracy cannot compare an output of shape {output.shape} with a target of shape "
            f"{target.shape}. Pass your own function as metrics={{name: fn}}."
        )
    return jnp.sum(output.argmax(1) == target) / jnp.maximum(jnp.sum(target >= 0), 1)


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


@dataclasses.dataclass
class Means:
    """Per-example means of per-batch means."""

    sums: dict[str, float] = dataclasses.field(default_factory=lambda: {"loss": 0.0})
    examples: int = 0

    def add(self, values: Mapping[str, Any], size: int) -> None:
        if not size:  # every label was ignored, so the batch's own means are NaN
            values = dict.fromkeys(values, 0.0)
        self.sums |= {name: self.sums.get(name, 0) + float(v) * size for name, v in values.items()}
        self.examples += size

    def result(self) -> dict[str, float]:
        return {name: total / (self.examples or math.nan) for name, total in self.sums.items()}
