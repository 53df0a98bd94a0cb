"""Losses for outputs that each answer one question with yes or no."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import nan_where
from pytreenet.extend import note_binary_logits
from pytreenet.nn._inputs import require_values
from pytreenet.nn.loss._reduction import Loss, choose_reduction, reduce_losses
from pytreenet.nn.loss._targets import (
    as_weight_buffer,
    broadcast_operands,
    input_and_target,
    scale_by,
)


def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> jax.Array:
    """`-weight * (pos_weight * y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x)))`."""
    reduction = choose_reduction(size_average, reduce, reduction)
    x, y = input_and_target(input, target)
    note_binary_logits()
    losses = _cross_entropy_of_logits(x, y, pos_weight)
    return reduce_losses(scale_by(losses, weight, "weight"), reduction)


def binary_cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`-weight * (y * log(p) + (1 - y) * log(1 - p))`, with each logarithm at least -100.

    The input `p` and the target `y` must be from 0 to 1. Another value raises an error, or gives
    NaN under `jit`.

    >>> round(float(F.binary_cross_entropy(jnp.array([0.5]), jnp.array([1.0]))), 3)
    0.693
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    p, y = input_and_target(input, target)
    fix = "For logits, use binary_cross_entropy_with_logits."
    bad_input = require_values(input, _is_not_probability, "The input", f"from 0 to 1. {fix}")
    bad_target = require_values(target, _is_not_probability, "The target", "from 0 to 1.")
    losses = nan_where(bad_input | bad_target, _cross_entropy_of_probabilities(p, y))
    return reduce_losses(scale_by(losses, weight, "weight"), reduction)


def multilabel_soft_margin_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`binary_cross_entropy_with_logits` for each example, averaged over the last axis."""
    reduction = choose_reduction(size_average, reduce, reduction)
    x, y = input_and_target(input, target)
    if x.ndim == 0:
        raise ValueError("Expected an input of shape (batch, classes), got a scalar.")
    note_binary_logits()
    losses = scale_by(_cross_entropy_of_logits(x, y, None), weight, "weight")
    return reduce_losses(losses.mean(-1), reduction)


def soft_margin_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`log(1 + exp(-target * input))`, for targets of 1 and -1."""
    reduction = choose_reduction(size_average, reduce, reduction)
    x, y = broadcast_operands(input=input, target=target)
    note_binary_logits()
    return reduce_losses(jax.nn.softplus(-y * x), reduction)


def _cross_entropy_of_logits(x: jax.Array, y: jax.Array, pos_weight: Any) -> jax.Array:
    positive = scale_by(y, pos_weight, "pos_weight") * jax.nn.log_sigmoid(x)
    return -(positive + (1 - y) * jax.nn.log_sigmoid(-x))


def _is_not_probability(values: Any) -> Any:
    return (values < 0) | (values > 1)


def _bounded_logs(p: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`log(p)` and `log(1 - p)`, each at least -100."""
    return jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)


@jax.custom_jvp
def _cross_entropy_of_probabilities(p: jax.Array, y: jax.Array) -> jax.Array:
    log_yes, log_no = _bounded_logs(p)
    return -(y * log_yes + (1 - y) * log_no)


@_cross_entropy_of_probabilities.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """As in PyTorch, a wrong `p` of exactly 0 or 1 gets a large finite slope, and not NaN or 0."""
    (p, y), (p_change, y_change) = primals, tangents
    log_yes, log_no = _bounded_logs(p)
    p_slope = (p - y) / jnp.maximum(p * (1 - p), 1e-12)
    change = p_slope * p_change + (log_no - log_yes) * y_change
    return _cross_entropy_of_probabilities(p, y), change


class BCEWithLogitsLoss(Loss):
    """The binary cross-entropy between the sigmoid of logits `x` and targets `y` from 0 to 1.

        loss = -weight * (pos_weight * y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x)))

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `weight`: a factor on each loss, which broadcasts to the input's shape. It is stored as a
      buffer.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.
    - `pos_weight`: a factor on the term for positive targets, which also broadcasts and is also a
      buffer.

    >>> loss = nn.BCEWithLogitsLoss()(jnp.zeros(2), jnp.array([0.0, 1.0]))
    >>> round(float(loss), 3)  # A logit of 0 gives log(2) for any target.
    0.693
    """

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Any = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.weight = as_weight_buffer(weight, "weight")
        self.pos_weight = as_weight_buffer(pos_weight, "pos_weight")

    def forward(self, input: Any, target: Any) -> jax.Array:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class _WeightedLoss(Loss):
    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.weight = as_weight_buffer(weight, "weight")


class BCELoss(_WeightedLoss, init=False):
    """The binary cross-entropy between probabilities `p` and targets `y`.

        loss = -weight * (y * max(log(p), -100) + (1 - y) * max(log(1 - p), -100))

    The input and the target have one shape, and hold values from 0 to 1. Another value raises an
    error, or gives NaN under `jit`. After a sigmoid, `BCEWithLogitsLoss` is more accurate.

    Arguments:

    - `weight`: a factor on each loss, which broadcasts to the input's shape. It is stored as a
      buffer.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> nn.BCELoss(reduction="none")(jnp.array([0.0, 1.0]), jnp.array([1.0, 0.0])).tolist()
    [100.0, 100.0]
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class MultiLabelSoftMarginLoss(_WeightedLoss, init=False):
    """The binary cross-entropy of examples that may each belong to several classes.

        loss = -mean(weight * (y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x))), axis=-1)

    The logits `x` and the targets `y` of 0 or 1 are both `(batch, classes)`. There is one loss for
    each example.

    Arguments:

    - `weight`: one factor for each class, stored as a buffer. None means all ones.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> loss = nn.MultiLabelSoftMarginLoss()(jnp.zeros((1, 3)), jnp.array([[1.0, 0.0, 1.0]]))
    >>> round(float(loss), 3)
    0.693
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)


class SoftMarginLoss(Loss, init=False):
    """The logistic loss between logits and targets of 1 and -1.

        loss = log(1 + exp(-target * input))

    The input and the target may have any shape. For targets of 1 and 0, use `BCEWithLogitsLoss`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> round(float(nn.SoftMarginLoss()(jnp.array([2.0, -2.0]), jnp.array([1.0, -1.0]))), 3)
    0.127
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return soft_margin_loss(input, target, reduction=self.reduction)
