"""Reading a classifier's output and target: where the classes are, and which examples count."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet._base import (
    as_array,
    check_int,
    current_notes,
    describe,
    gathered,
    is_inexact,
    is_readable,
    widened,
)

Shape = tuple[int, ...]

# How far from 1 the sum of a row of probabilities may be. bfloat16 needs most of this.
SUM_TOLERANCE = 0.01


class Examples(NamedTuple):
    """A batch with one example in each row, whatever axes it came with."""

    scores: jax.Array  # (examples, classes) in at least float32, or one column if binary
    labels: jax.Array  # (examples,) in int32, always a valid class
    counts: jax.Array  # (examples,), False for an example that is ignored
    is_undefined: jax.Array  # a scalar: whether an example that counts has NaN or a bad label

    @property
    def is_binary(self) -> bool:
        return self.scores.shape[1] == 1

    @property
    def classes(self) -> int:
        return max(2, self.scores.shape[1])


def check_axis(axis: Any) -> int | None:
    return None if axis is None else check_int(axis, "axis", least=-64)


def check_label(ignore_index: Any) -> int:
    return check_int(ignore_index, "ignore_index", least=-(2**31))


def real_array(value: Any, name: str) -> jax.Array:
    """`value` as an array that is whole along any Explicit mesh axes, so that we can index it."""
    array: jax.Array = gathered(as_array(value, name))
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is {describe(array)}, but a metric takes real numbers. Use abs.")
    return array


def read_examples(
    who: str, output: Any, target: Any, axis: int | None, ignore_index: int
) -> Examples:
    """The examples of a batch. `who` is the metric, for messages."""
    scores, given = widened(real_array(output, "The output")), real_array(target, "The target")
    if scores.ndim <= 1 and given.ndim == 0:  # This is one example, as under `jax.vmap`.
        scores, given, axis = scores.reshape(1, -1), given[None], 1
    elif scores.ndim == 1 and given.shape in (scores.shape, (*scores.shape, 1)):
        scores, axis = scores[:, None], 1
    axis = _class_axis(who, output, scores.shape, given.shape, axis)
    columns = scores.shape[axis]
    if columns == 1:
        labels, counts, is_bad = _binary_labels(who, given.ravel(), ignore_index)
    elif given.shape == scores.shape:
        labels, counts, is_bad = _one_hot_labels(_as_rows(given, axis), ignore_index)
    else:
        labels, counts, is_bad = _class_labels(who, given.ravel(), columns, ignore_index)
    scores = _as_rows(scores, axis)
    is_undefined = (counts & (is_bad | jnp.isnan(scores).any(1))).any()
    labels = jnp.where(counts & ~is_bad, labels, 0).astype(jnp.int32)
    return Examples(scores, labels, counts, is_undefined)


def _as_rows(array: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _class_axis(who: str, output: Any, shape: Shape, target_shape: Shape, axis: int | None) -> int:
    rank, notes = len(shape), current_notes()
    if axis is not None and not -rank <= axis < rank:
        raise ValueError(
            f"{who} has axis={axis}, but an output of shape {shape} has no such axis. "
            "Name the axis that holds the classes."
        )
    choices = [axis % rank] if axis is not None else sorted({1, rank - 1}) if rank > 1 else []
    fitting = [
        each
        for each in choices
        if shape[each] > 0 and target_shape in (shape, shape[:each] + shape[each + 1 :])
    ]
    if not fitting:
        raise _mismatch(who, shape, target_shape, axis)
    if shape[fitting[0]] == 1:
        return fitting[0]
    is_noted = any(output is scores for scores in notes.class_scores)
    if target_shape == shape and notes.binary_logits and not is_noted:
        if shape[fitting[-1]] == 1:
            return fitting[-1]
        raise ValueError(
            f"The loss reads an output of shape {shape} as several binary logits an example, but "
            f"{who} does not support several labels an example. If each logit is an example of its "
            "own, give the output and the target an axis 1 of length 1."
        )
    if len(fitting) > 1 and not is_noted:
        raise ValueError(
            f"{who} cannot tell whether an output of shape {shape} with a target of shape "
            f"{target_shape} has its classes on axis 1 or on the last. Pass axis=1 or axis=-1."
        )
    return fitting[0]


def _mismatch(who: str, shape: Shape, target_shape: Shape, axis: int | None) -> ValueError:
    if len(shape) > 1 and target_shape == (*shape[:-1], 1):
        fix = "Use target.squeeze(-1)."
    else:
        fix = "Give a score for each class and a label for each example, and check axis=."
    where = "" if axis is None else f", with classes on axis {axis},"
    return ValueError(
        f"{who} cannot compare an output of shape {shape}{where} with a target of shape "
        f"{target_shape}. {fix}"
    )


# Each of the next three gives the labels, which of them count, and which of them are not valid.
_Labels = tuple[jax.Array, jax.Array, jax.Array]


def _binary_labels(who: str, target: jax.Array, ignore_index: int) -> _Labels:
    target = _comparable(target)
    counts = target != ignore_index
    is_outside = counts & ((target < 0) | (target > 1))
    if (bad := _first_where(is_outside, target)) is not None:
        raise ValueError(
            f"{who} reads one output an example as binary, so the target must be from 0 to 1, not "
            f"{bad}. Use 0 and 1, or pass ignore_index= if that value marks examples to leave out."
        )
    return target > 0.5, counts, is_outside | jnp.isnan(target)


def _one_hot_labels(rows: jax.Array, ignore_index: int) -> _Labels:
    rows = widened(rows)
    is_distribution = (abs(rows.sum(1) - 1) < SUM_TOLERANCE) & (rows >= 0).all(1)
    labels = rows.argmax(1)
    return labels, (labels != ignore_index) | ~is_distribution, ~is_distribution


def _class_labels(who: str, labels: jax.Array, classes: int, ignore_index: int) -> _Labels:
    labels = _comparable(labels)
    counts = ~(labels < 0)  # Unlike `labels >= 0`, this keeps a NaN, which must show in the result.
    # The loss has run already, and has noted which label it ignores.
    noted = {valid.ignored for _, valid in current_notes().checks if valid.what == "label"}
    for ignored in sorted({ignore_index, *(label for label in noted if label is not None)}):
        counts &= labels != ignored
    is_no_class = counts & ((labels >= classes) | (labels > jnp.floor(labels)))
    if (bad := _first_where(is_no_class, labels)) is not None:
        raise ValueError(
            f"The label {bad} is out of range for {who}: there are {classes} classes, so each must "
            f"be a whole number from 0 to {classes - 1}. Renumber them, or pass ignore_index=."
        )
    return labels, counts, is_no_class | jnp.isnan(labels)


def _comparable(labels: jax.Array) -> jax.Array:
    """The labels in a dtype in which a Python int, such as -100 or 1000, keeps its value."""
    if is_inexact(labels):
        return widened(labels)
    if labels.dtype.itemsize < 4:
        return labels.astype(jnp.int32)
    if jnp.issubdtype(labels.dtype, jnp.unsignedinteger):
        return jnp.minimum(labels, jnp.iinfo(jnp.int32).max).astype(jnp.int32)
    return labels


def _first_where(is_bad: jax.Array, values: jax.Array) -> float | None:
    """The first bad value, or None if there is none or if the values are traced."""
    if not is_readable(is_bad) or not is_bad.any():
        return None
    first: float = values[is_bad.argmax()].item()
    return first
