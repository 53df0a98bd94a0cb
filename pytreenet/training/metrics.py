"""What `metrics=` takes, and the metric "accuracy"."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet import metrics as stock
from pytreenet._base import collect_notes, current_notes, loss_mean, nan_where, nearest, warn_user
from pytreenet.core import Module, Static

Metric = str | Module | Callable[[Any, Any], Any]
MetricsArgument = Metric | Iterable[Metric] | Mapping[str, Metric] | None

# These are pairs of a name and a function. They are hashable, to be a static argument of `jit`.
Metrics = tuple[tuple[str, Static], ...]

_OWN_ACCURACY = (
    'metrics={"accuracy": lambda output, y: F.masked_mean(output.argmax(axis=-1) == y, y >= 0)}'
)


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
    if target.shape == output.shape[:-1] != shape_without_classes:
        raise ValueError(
            f"accuracy takes the classes on axis 1, but an output of shape {output.shape} with a "
            f"target of shape {target.shape} has them on the last axis. Pass {_OWN_ACCURACY}."
        )
    if target.shape != shape_without_classes or output.shape[1] == 1:
        raise ValueError(
            f"accuracy cannot compare an output of shape {output.shape} with a target of shape "
            f"{target.shape}. Pass your own function as metrics={{name: fn}}."
        )
    return _label_accuracy(output, target)


def _binary_accuracy(logit: jax.Array, target: jax.Array) -> jax.Array:
    notes = current_notes()
    if notes.is_collected and not notes.binary_logits:
        raise ValueError(
            "accuracy cannot tell whether the one output is a logit or a probability, since "
            "the loss is not F.binary_cross_entropy_with_logits. Give the threshold yourself: "
            'metrics={"accuracy": lambda output, target: (output > 0.5) == target}.'
        )
    has_nan = jnp.isnan(logit) | jnp.isnan(target)
    return jnp.mean(_right_or_nan((logit > 0) == (target > 0.5), has_nan))


def _one_hot_accuracy(logits: jax.Array, target: jax.Array) -> jax.Array:
    rows_sum_to_one = (abs(target.sum(1) - 1) < 0.01).all()
    is_defined = rows_sum_to_one & ~jnp.isnan(logits).any()
    return jnp.mean(_right_or_nan(logits.argmax(1) == target.argmax(1), ~is_defined))


def _label_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    kept = ~(labels < 0)  # Unlike `labels >= 0`, this keeps a NaN, which must show in the result.
    # The loss has run already, and has noted which label it ignores.
    label_ranges = [valid for _, valid in current_notes().checks if valid.what == "label"]
    for ignored in {valid.ignored for valid in label_ranges}:
        kept &= labels.astype(jnp.int32) != ignored
    has_nan = jnp.isnan(logits).any(1) | jnp.isnan(labels)
    right = _right_or_nan(logits.argmax(1) == labels, has_nan)
    return loss_mean(jnp.where(kept, right, 0).sum(), kept.sum())


def _right_or_nan(is_right: jax.Array, has_nan: jax.Array) -> jax.Array:
    return nan_where(has_nan, is_right.astype(jnp.float32))


def require_classes_on_axis_one(loss: Callable[[Any, Any], Any], output: Any, target: Any) -> None:
    """Raise if "accuracy" would take the time axis of `(batch, time, classes)` for the classes.

    The shapes do not tell if both have one length. The loss does: either it gave the output to a
    cross-entropy as it is, or it still works with one more class on axis 1, but not on the last.
    If it does not tell either, we only warn.
    """
    shape, target_shape = getattr(output, "shape", ()), getattr(target, "shape", ())
    is_ambiguous = len(shape) > 2 and shape[:1] + shape[2:] == target_shape == shape[:-1]
    if not is_ambiguous or any(output is scores for scores in current_notes().class_scores):
        return

    def takes_longer(axis: int) -> bool:
        longer = list(shape)
        longer[axis] += 1
        try:
            with collect_notes():  # The notes of this extra trace must not reach the trainer.
                jax.eval_shape(lambda x: loss(x, target), jnp.zeros(longer, output.dtype))
        except (TypeError, ValueError, IndexError):
            return False
        return True

    on_axis_one, on_last_axis = takes_longer(1), takes_longer(-1)
    if on_axis_one and not on_last_axis:
        return
    message = (
        f"accuracy takes the classes on axis 1, but in an output of shape {shape} they may be on "
        f"the last axis. Name the axis yourself: {_OWN_ACCURACY}."
    )
    is_flattened = any(jnp.ndim(scores) == 2 for scores in current_notes().class_scores)
    if not on_axis_one and (on_last_axis or is_flattened):
        raise ValueError(message)
    warn_user(message)


_BY_NAME: dict[str, Callable[[], Metric]] = {
    "accuracy": lambda: accuracy,
    "precision": stock.Precision,
    "recall": stock.Recall,
    "f1": stock.F1,
    "auroc": stock.AUROC,
    "confusion_matrix": stock.ConfusionMatrix,
    "perplexity": stock.Perplexity,
    "mae": stock.MAE,
    "rmse": stock.RMSE,
    "r2": stock.R2,
}


def has_state(metric: Any) -> bool:
    """Whether a metric is a module with `update` and `compute`, and not a function of a batch."""
    methods = [getattr(type(metric), name, None) for name in ("update", "compute")]
    return isinstance(metric, Module) and all(map(callable, methods))


def in_eval_mode(metrics: Metrics) -> Metrics:
    return tuple(
        (name, Static(each.value.eval()) if isinstance(each.value, Module) else each)
        for name, each in metrics
    )


def as_metrics(metrics: MetricsArgument) -> Metrics:
    pairs = _with_names(metrics)
    names = [name for name, _ in pairs]
    checked = []
    for name, metric in pairs:
        if isinstance(metric, str):
            if metric not in _BY_NAME:
                raise ValueError(f"There is no metric {metric!r}.{nearest(metric, _BY_NAME)}")
            metric = _BY_NAME[metric]()
        if isinstance(metric, type):
            raise TypeError(f"The metric {name!r} is a class. Use {metric.__name__}().")
        if not callable(metric):
            raise TypeError(f"The metric {name!r} must be a function of (output, target).")
        is_nameless = name.startswith("<")  # A lambda's name is "<lambda>".
        if name == "loss" or is_nameless or names.count(name) > 1:
            raise ValueError(f"A metric needs a name of its own, not {name!r}. Pass {{name: fn}}.")
        checked.append((name, _as_static(metric)))
    return tuple(checked)


def _as_static(metric: Any) -> Static:
    """A module compares by identity, so each new `F1()` would have the step compiled again."""
    leaves, structure = jax.tree.flatten(metric)
    is_stock = has_state(metric) and type(metric).__module__.startswith(stock.__name__)
    return _one_static_for(structure) if is_stock and not leaves else Static(metric)


@functools.lru_cache(maxsize=128)
def _one_static_for(structure: Any) -> Static:
    return Static(jax.tree.unflatten(structure, []))


def _with_names(metrics: MetricsArgument) -> list[tuple[str, Metric]]:
    if isinstance(metrics, Mapping):
        return list(metrics.items())
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    return [(_name_of(metric), metric) for metric in metrics or ()]


def _name_of(metric: Any) -> str:
    if has_state(metric):
        return stock.name_of(metric)
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "<>")
