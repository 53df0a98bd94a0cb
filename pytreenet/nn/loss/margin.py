"""Hinge losses, which want the right classes to score above the others by a margin."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, is_array, nan_where, widened
from pytreenet.extend import as_array, check_number, note_class_scores, require_indices
from pytreenet.nn._inputs import require_rank
from pytreenet.nn.loss._reduction import Loss, choose_reduction, reduce_losses
from pytreenet.nn.loss._targets import as_weight_buffer, check_labels, expand_along, weight_by_class


def multi_margin_loss(
    input: Any,
    target: Any,
    p: int = 1,
    margin: float = 1.0,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`weight[y] * sum(max(0, margin - x[y] + x[c]) ** p for c != y) / classes`, for labels `y`.

    The input is `(batch, classes)` or `(classes,)`. A label out of range raises an error, or gives
    NaN under `jit`.
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    p, margin = _check_power(p), check_number(margin, "margin")
    note_class_scores(input)
    x = _as_scores(input)
    if x.ndim == 1 and as_array(target, "The target").shape == (1,):
        x = x[None]
    axis = x.ndim - 1
    labels = check_labels(target, x.shape, axis, None)
    is_label = labels[..., None] == expand_along(
        jnp.arange(x.shape[axis], dtype=labels.dtype), axis, x.ndim
    )
    label_scores = jnp.where(is_label, x, 0).sum(axis, keepdims=True)
    shortfalls = _positive_part(margin - label_scores + x) ** p
    losses = jnp.where(is_label, 0, shortfalls).mean(axis)
    if weight is not None:
        losses *= weight_by_class(is_label, weight, axis).sum(axis)
    return reduce_losses(nan_where(~is_label.any(axis), losses), reduction)


def multilabel_margin_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`sum(max(0, 1 - x[y] + x[c]) for y in labels for c not in labels) / classes`.

    The input and the target are both `(batch, classes)` or `(classes,)`. A row of the target lists
    the example's labels, up to its first -1. A label out of range raises an error, or gives NaN
    under `jit`.
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    x, labels = _as_scores(input), jnp.atleast_1d(as_array(target, "The target"))
    if labels.shape != x.shape:
        raise ValueError(
            f"Expected a target of the input's shape, {x.shape}, got {labels.shape}. Fill each "
            "example's list of labels up with -1."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"Labels must be integers, not {describe(labels)}. For rows of 0 and 1, use "
            "multilabel_soft_margin_loss."
        )
    num_classes = x.shape[-1]
    require_indices(target if is_array(target) else labels, "label", num_classes, -1)
    labels = labels.astype(int)
    is_listed = jnp.cumsum(labels < 0, -1) == 0
    # In the arrays with one more axis, the last runs over all classes.
    matches = labels[..., None] == expand_along(jnp.arange(num_classes), x.ndim, x.ndim + 1)
    times_listed = (matches & is_listed[..., None]).sum(-2)
    shortfalls = _positive_part(1 - x[..., :, None] + x[..., None, :])
    is_compared = (times_listed > 0)[..., :, None] & (times_listed == 0)[..., None, :]
    losses = (jnp.where(is_compared, shortfalls, 0).sum(-1) * times_listed).mean(-1)
    is_bad = ((labels < -1) | (labels >= num_classes)).any(-1)
    return reduce_losses(nan_where(is_bad, losses), reduction)


def _as_scores(input: Any) -> jax.Array:
    x: jax.Array = jnp.atleast_1d(widened(as_array(input)))
    if x.ndim > 2:
        raise ValueError(f"Expected an input of shape (batch, classes), got {x.shape}.")
    return x


def _positive_part(x: jax.Array) -> jax.Array:
    """`max(x, 0)`, which keeps NaN and has no slope at zero."""
    return jnp.where(x <= 0, 0, x)


def _check_power(p: Any) -> int:
    if check_number(p, "p") not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}.")
    return int(p)


class MultiMarginLoss(Loss):
    """The hinge loss of examples that each belong to one class `y`.

        loss = weight[y] * sum(max(0, margin - x[y] + x[c]) ** p for c != y) / classes

    The input is `(batch, classes)` and the target holds integer labels `(batch,)`. One example may
    come without the batch axis. The mean divides by the number of examples, also with weights. A
    label out of range raises an error, or gives NaN under `jit`.

    Arguments:

    - `p`: the power of each term, 1 or 2.
    - `margin`: the lead over each other class at which the loss reaches zero.
    - `weight`: one factor for each class, stored as a buffer. None means all ones.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> nn.MultiMarginLoss()(jnp.array([[2.0, 1.5, 0.0, 1.5]]), jnp.array([0])).tolist()
    0.25
    """

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Any = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.p, self.margin = _check_power(p), check_number(margin, "margin")
        self.weight = as_weight_buffer(weight, "weight")
        require_rank(self.weight, 1, "class weights")

    def forward(self, input: Any, target: Any) -> jax.Array:
        return multi_margin_loss(
            input, target, self.p, self.margin, self.weight, reduction=self.reduction
        )


class MultiLabelMarginLoss(Loss, init=False):
    """The hinge loss of examples that may each belong to several classes.

        loss = sum(max(0, 1 - x[y] + x[c]) for y in labels for c not in labels) / classes

    The input and the target are both `(batch, classes)`, and one example may come without the batch
    axis. A row of the target lists the example's labels, up to its first -1. A label out of range
    raises an error, or gives NaN under `jit`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> scores = jnp.array([[2.0, 1.5, 0.0, 3.0]])
    >>> nn.MultiLabelMarginLoss()(scores, jnp.array([[3, 0, -1, -1]])).tolist()
    0.125
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return multilabel_margin_loss(input, target, reduction=self.reduction)
