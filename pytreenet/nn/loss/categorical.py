"""The cross-entropy of examples that each belong to one of several classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_inexact, nan_where, widened
from pytreenet.extend import as_array, check_number, loss_mean, note_class_scores
from pytreenet.nn.loss._reduction import Loss, choose_reduction, reduce_losses
from pytreenet.nn.loss._targets import as_weight_buffer, check_labels, expand_along, weight_by_class


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> jax.Array:
    """`-weight[target] * log_softmax(input)[target]`, for logits `(batch, classes, ...)`.

    `target` holds integer labels `(batch, ...)`, or probabilities shaped like `input`. One example
    may come without the batch axis. With labels, the mean divides by the total weight of the labels
    that are not `ignore_index`. A label out of range raises an error, or gives NaN under `jit`.

    >>> round(float(F.cross_entropy(jnp.zeros((2, 4)), jnp.array([0, 3]))), 4)
    1.3863
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    label_smoothing = check_number(label_smoothing, "label_smoothing", 0, 1)
    logits, axis = _class_scores(input)
    log_probs = jax.nn.log_softmax(logits, axis)
    given = as_array(target, "The target")
    is_probabilities = is_inexact(given) and given.shape == logits.shape
    if not is_probabilities:
        return _loss_for_labels(
            log_probs, axis, target, weight, ignore_index, reduction, label_smoothing
        )
    if ignore_index >= 0:
        raise ValueError("ignore_index needs integer labels. Set those probabilities to zero.")
    if logits.shape[axis] == 1 and logits.size > 1:
        raise ValueError(
            f"An input of shape {logits.shape} has one class, so its cross-entropy is always 0. "
            "For one logit an example, use binary_cross_entropy_with_logits."
        )
    target_probs = widened(given) * (1 - label_smoothing) + label_smoothing / logits.shape[axis]
    target_probs = weight_by_class(target_probs, weight, axis)
    # A masked class that has no probability adds nothing, where 0 * -inf would be NaN.
    log_probs = jnp.where((target_probs == 0) & jnp.isneginf(log_probs), 0, log_probs)
    return reduce_losses(-jnp.sum(target_probs * log_probs, axis), reduction)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`-weight[target] * input[target]`: `cross_entropy` for an input of log-probabilities."""
    reduction = choose_reduction(size_average, reduce, reduction)
    log_probs, axis = _class_scores(input)
    return _loss_for_labels(log_probs, axis, target, weight, ignore_index, reduction, 0.0)


def _class_scores(input: Any) -> tuple[jax.Array, int]:
    """Return the scores in at least float32, and the class axis: 1, or 0 for a single example."""
    note_class_scores(input)
    scores = widened(as_array(input))
    if scores.ndim == 0:
        raise ValueError("Expected an input of shape (batch, classes, ...), got a scalar.")
    return scores, min(1, scores.ndim - 1)


def _loss_for_labels(
    log_probs: jax.Array,
    axis: int,
    target: Any,
    weight: Any,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> jax.Array:
    """The negative log-likelihood of integer labels, with the classes along `axis`."""
    labels = check_labels(target, log_probs.shape, axis, ignore_index)
    losses, weights = label_losses(log_probs, axis, labels, weight, ignore_index, smoothing)
    return reduce_label_losses(losses, weights, reduction)


def label_losses(
    log_probs: jax.Array,
    axis: int,
    labels: jax.Array,
    weight: Any,
    ignore_index: int | None,
    smoothing: float,
) -> tuple[jax.Array, jax.Array]:
    """Each checked label's loss, and its weight in the mean. The classes are along `axis`.

    A boolean mask selects each label's log-probability. A gather would do too, but its gradient is
    a scatter, which does not fuse with the softmax's gradient. With 3 classes, for example:

        label    kept    out_of_range    selected    loss
        2        yes     no              0 0 1       -log_probs[2]
        -100     no      yes             0 0 0       0
        7        yes     yes             1 1 1       NaN
    """
    num_classes = log_probs.shape[axis]
    bounds = np.iinfo(labels.dtype)
    if ignore_index is not None and bounds.min <= ignore_index <= bounds.max:
        kept = labels != labels.dtype.type(ignore_index)
    else:  # No label of this dtype can equal `ignore_index`.
        kept = jnp.ones_like(labels, bool)
    out_of_range = (labels < 0) | (labels >= num_classes)

    classes = expand_along(jnp.arange(num_classes, dtype=labels.dtype), axis, log_probs.ndim)
    selected = (jnp.expand_dims(labels, axis) == classes) | jnp.expand_dims(out_of_range, axis)
    selected &= jnp.expand_dims(kept, axis)
    log_probs = weight_by_class(log_probs, weight, axis)
    losses = -jnp.sum(jnp.where(selected, log_probs, 0), axis)
    if smoothing:
        uniform = jnp.where(kept, -jnp.mean(log_probs, axis), 0)
        losses = (1 - smoothing) * losses + smoothing * uniform
    # A label out of range selects every class, so this NaN also reaches the gradient.
    losses = nan_where(kept & out_of_range, losses)
    return losses, kept if weight is None else weight_by_class(selected, weight, axis).sum(axis)


def reduce_label_losses(losses: jax.Array, weights: jax.Array, reduction: str) -> jax.Array:
    if reduction != "mean":
        return reduce_losses(losses, reduction)
    return loss_mean(losses.sum(), jnp.sum(weights, dtype=losses.dtype))


def check_ignore_index(ignore_index: Any) -> int:
    if isinstance(ignore_index, bool) or not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an int, not {ignore_index!r}.")
    return int(ignore_index)


class _LabelLoss(Loss):
    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.ignore_index = check_ignore_index(ignore_index)
        self.weight = as_weight_buffer(weight, "weight")
        if weight is not None and self.weight.ndim != 1:
            raise ValueError(f"Expected one weight for each class, got shape {self.weight.shape}.")


class NLLLoss(_LabelLoss):
    """The negative log-likelihood of integer labels, given log-probabilities.

        loss = -weight[target] * input[target]

    The input is `(batch, classes, ...)` and the target is `(batch, ...)`. One example may come
    without the batch axis. The mean divides by the sum of `weight[target]`. A label out of range
    raises an error, or gives NaN under `jit`.

    Arguments:

    - `weight`: one factor for each class, stored as a buffer. None means all ones.
    - `ignore_index`: a label whose examples add nothing to the loss and do not count in the mean.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> log_probs = jnp.array([[-1.0, -0.5], [-2.0, -0.125]])
    >>> nn.NLLLoss()(log_probs, jnp.array([1, 0])).tolist()
    1.25
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class NLLLoss2d(NLLLoss, init=False):
    """`NLLLoss` under the name that older PyTorch code uses for images.

        loss = -weight[target] * input[target]

    The input is `(batch, classes, height, width)` and the target is `(batch, height, width)`.

    Arguments:

    - `weight`, `size_average`, `ignore_index`, `reduce`, `reduction`: as for `NLLLoss`.

    >>> nn.NLLLoss2d()(jnp.full((1, 2, 3, 4), -0.5), jnp.zeros((1, 3, 4), int)).tolist()
    0.5
    """


class CrossEntropyLoss(_LabelLoss):
    """The cross-entropy between the softmax of logits and a target.

        loss = -sum(weight[c] * q[c] * log_softmax(input)[c] for c in classes)
        q = (1 - label_smoothing) * p + label_smoothing / classes

    The input is `(batch, classes, ...)`, and one example may come without the batch axis. The
    target is either probabilities `p` of the same shape, or integer labels `(batch, ...)`, for
    which `p` is one-hot. With labels, the mean divides by the sum of `weight[target]`, and with
    probabilities by the number of losses. A label out of range raises an error, or gives NaN under
    `jit`.

    Arguments:

    - `weight`: one factor for each class, stored as a buffer. None means all ones.
    - `ignore_index`: a label whose examples add nothing to the loss and do not count in the mean.
      It applies only to integer labels.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.
    - `label_smoothing`: the share of the target that is spread evenly over all classes, from 0 to
      1.

    >>> loss = nn.CrossEntropyLoss()(jnp.zeros((2, 4)), jnp.array([0, 3]))
    >>> round(float(loss), 3)  # Four equal logits give log(4).
    1.386
    """

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction)
        self.label_smoothing = check_number(label_smoothing, "label_smoothing", 0, 1)

    def forward(self, input: Any, target: Any) -> jax.Array:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
