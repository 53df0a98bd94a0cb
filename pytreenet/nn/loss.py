"""Losses. Each computes in at least float32, and refuses a target that would only broadcast."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytreenet._base import describe, is_array, is_inexact, nan_where, widened
from pytreenet.extend import (
    Buffer,
    Module,
    as_array,
    check_choice,
    check_number,
    loss_mean,
    loss_sum,
    note_binary_logits,
    note_class_scores,
    require_indices,
)
from pytreenet.nn._inputs import broadcasts_to, require_rank


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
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
    target_probs = _weight_by_class(target_probs, weight, axis)
    # A masked class that has no probability adds nothing, where 0 * -inf would be NaN.
    log_probs = jnp.where((target_probs == 0) & jnp.isneginf(log_probs), 0, log_probs)
    return _reduce(-jnp.sum(target_probs * log_probs, axis), reduction)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> jax.Array:
    """`-weight[target] * input[target]`: `cross_entropy` for an input of log-probabilities."""
    log_probs, axis = _class_scores(input)
    return _loss_for_labels(log_probs, axis, target, weight, ignore_index, reduction, 0.0)


def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> jax.Array:
    """`-weight * (pos_weight * y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x)))`."""
    x, y = _input_and_target(input, target)
    note_binary_logits()
    positive = _scale_by(y, pos_weight, "pos_weight") * jax.nn.log_sigmoid(x)
    losses = -(positive + (1 - y) * jax.nn.log_sigmoid(-x))
    return _reduce(_scale_by(losses, weight, "weight"), reduction)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> jax.Array:
    """`abs(input - target) ** 2`."""
    x, y = _input_and_target(input, target)
    error = jnp.subtract(x, y)
    return _reduce(jnp.square(jnp.abs(error) if jnp.iscomplexobj(error) else error), reduction)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> jax.Array:
    """`abs(input - target)`. An exact prediction gets no gradient."""
    x, y = _input_and_target(input, target)
    error = jnp.subtract(x, y)
    # JAX gives abs a slope of 1 at zero, and the `where` makes that slope 0.
    return _reduce(jnp.abs(jnp.where(error == 0, 0, error)), reduction)


def smooth_l1_loss(
    input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0
) -> jax.Array:
    """For an error `d`: `d**2 / (2 * beta)` within `beta` of zero, else `abs(d) - beta / 2`."""
    _check_beta(beta)
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction, beta) / beta


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> jax.Array:
    """For an error `d`: `d**2 / 2` within `delta` of zero, else `delta * (abs(d) - delta / 2)`."""
    _check_delta(delta)
    x, y = _input_and_target(input, target)
    error = jnp.subtract(x, y)
    clipped = jnp.where(jnp.abs(error) < delta, error, delta * jnp.sign(error))
    return _reduce(clipped * (error - clipped / 2), reduction)


def masked_mean(values: Any, mask: Any) -> jax.Array:
    """`sum(mask * values) / sum(mask)`: the mean of the values where `mask` is true.

    `Trainer` gives the same result for it at any batch size and with `accumulate`. `mask` may also
    hold weights. It has as many axes as `values`, each of the same length or of length one. A value
    that is masked out may be NaN. If all are masked out, the mean is NaN.

    >>> float(F.masked_mean(jnp.array([1.0, 3.0, 8.0]), jnp.array([True, True, False])))
    2.0
    """
    values, mask = widened(as_array(values, "values")), as_array(mask, "mask")
    if mask.ndim != values.ndim or not broadcasts_to(mask.shape, values.shape):
        raise ValueError(
            f"Expected a mask of the values' shape, {values.shape}, got {mask.shape}. For an axis "
            "that the mask lacks, add one of length one, as in mask[..., None]."
        )
    weights = jnp.broadcast_to(widened(mask), values.shape)
    return loss_mean(jnp.sum(jnp.where(weights != 0, values, 0) * weights), jnp.sum(weights))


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
    """The negative log-likelihood of integer labels, with the classes along `axis`.

    A boolean mask selects each label's log-probability. A gather would do too, but its gradient is
    a scatter, which does not fuse with the softmax's gradient. With 3 classes, for example:

        label    kept    out_of_range    selected    loss
        2        yes     no              0 0 1       -log_probs[2]
        -100     no      yes             0 0 0       0
        7        yes     yes             1 1 1       NaN
    """
    labels = _check_labels(target, log_probs.shape, axis, ignore_index)
    num_classes = log_probs.shape[axis]
    bounds = np.iinfo(labels.dtype)
    if bounds.min <= ignore_index <= bounds.max:
        kept = labels != labels.dtype.type(ignore_index)
    else:  # No label of this dtype can equal `ignore_index`.
        kept = jnp.ones_like(labels, bool)
    out_of_range = (labels < 0) | (labels >= num_classes)

    classes = _expand_along(jnp.arange(num_classes, dtype=labels.dtype), axis, log_probs.ndim)
    selected = (jnp.expand_dims(labels, axis) == classes) | jnp.expand_dims(out_of_range, axis)
    selected &= jnp.expand_dims(kept, axis)
    log_probs = _weight_by_class(log_probs, weight, axis)
    losses = -jnp.sum(jnp.where(selected, log_probs, 0), axis)
    if smoothing:
        uniform = jnp.where(kept, -jnp.mean(log_probs, axis), 0)
        losses = (1 - smoothing) * losses + smoothing * uniform
    # A label out of range selects every class, so this NaN also reaches the gradient.
    losses = nan_where(kept & out_of_range, losses)
    if reduction != "mean":
        return _reduce(losses, reduction)
    label_weights = kept if weight is None else _weight_by_class(selected, weight, axis)
    return loss_mean(losses.sum(), jnp.sum(label_weights, dtype=losses.dtype))


def _check_labels(target: Any, shape: tuple[int, ...], axis: int, ignore_index: int) -> jax.Array:
    """Check `target` against scores of this shape, and return it as 32-bit or wider ints."""
    labels = as_array(target, "The target")
    expected = shape[:axis] + shape[axis + 1 :]
    if labels.shape != expected:
        if labels.shape == (*expected, 1):
            fix = "Use target.squeeze(-1)."
        elif labels.shape == shape:
            fix = f"For one-hot rows, use target.argmax({axis})."
        elif labels.shape == shape[:-1]:
            fix = "The classes go on axis 1: use jnp.moveaxis(input, -1, 1)."
        else:
            fix = "Give one label for each example."
        raise ValueError(
            f"Expected labels of shape {expected} for an input of shape {shape}, "
            f"got {labels.shape}. {fix}"
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"Labels must be integers, not {describe(labels)}. Use target.astype(int).")
    require_indices(target if is_array(target) else labels, "label", shape[axis], ignore_index)
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels


def _expand_along(vector: jax.Array, axis: int, rank: int) -> jax.Array:
    """Reshape `vector` to `rank` axes, with its values along `axis`, so that it broadcasts."""
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis])


def _weight_by_class(values: jax.Array, weight: Any, axis: int) -> jax.Array:
    """Multiply `values` by one weight for each class along `axis`, unless `weight` is None."""
    if weight is None:
        return values
    weight = as_array(weight, "weight")
    require_rank(weight, 1, "class weights")
    if weight.shape != (values.shape[axis],):
        raise ValueError(
            f"Expected a weight for each of {values.shape[axis]} classes, got {len(weight)}."
        )
    return values * _expand_along(widened(weight), axis, values.ndim)


def _input_and_target(input: Any, target: Any) -> tuple[jax.Array, jax.Array]:
    """Return both arrays in at least float32. Their shapes must be equal."""
    x, y = as_array(input), as_array(target, "The target")
    if x.shape != y.shape:
        if x.size == y.size:
            fix = "target.reshape(input.shape)"
        else:
            fix = "jnp.broadcast_to(target, input.shape)"
        raise ValueError(
            f"Expected a target of the input's shape, {x.shape}, got {y.shape}. "
            f"If that is meant, use {fix}."
        )
    return widened(x), widened(y)


def _scale_by(values: jax.Array, factor: Any, name: str) -> jax.Array:
    """Multiply `values` by a `factor` that broadcasts to their shape, unless `factor` is None."""
    if factor is None:
        return values
    factor = widened(as_array(factor, name))
    if not broadcasts_to(factor.shape, values.shape):
        raise ValueError(
            f"Expected a {name} that broadcasts to the input's shape, {values.shape}, "
            f"got {factor.shape}."
        )
    return values * lax.expand_dims(factor, range(values.ndim - factor.ndim))


def _reduce(losses: jax.Array, reduction: str) -> jax.Array:
    _check_reduction(reduction)
    if reduction == "none":
        return losses
    if reduction == "mean":
        return jnp.mean(losses)
    return loss_sum(losses)


def _check_reduction(reduction: str) -> None:
    check_choice(reduction, "reduction", ("mean", "sum", "none"))


def _check_beta(beta: float) -> None:
    if not 0 <= check_number(beta, "beta") < math.inf:
        raise ValueError(f"beta must be finite and at least 0, not {beta}.")


def _check_delta(delta: float) -> None:
    if not 0 < check_number(delta, "delta") < math.inf:
        raise ValueError(f"delta must be finite and above 0, not {delta}.")


def _as_weight_buffer(weight: Any, name: str) -> jax.Array:
    """A loss module's weights, as a floating buffer."""
    if weight is not None:
        weight = as_array(weight, name)
        weight = weight if is_inexact(weight) else widened(weight)
    return Buffer(weight)


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        _check_reduction(reduction)
        self.reduction = reduction


class _LabelLoss(_Loss):
    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        if isinstance(ignore_index, bool) or not hasattr(ignore_index, "__index__"):
            raise TypeError(f"ignore_index must be an int, not {ignore_index!r}.")
        self.ignore_index = int(ignore_index)
        self.weight = _as_weight_buffer(weight, "weight")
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

    >>> log_probs = jnp.array([[-1.0, -0.5], [-2.0, -0.125]])
    >>> nn.NLLLoss()(log_probs, jnp.array([1, 0])).tolist()
    1.25
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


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
    - `label_smoothing`: the share of the target that is spread evenly over all classes, from 0 to
      1.

    >>> loss = nn.CrossEntropyLoss()(jnp.zeros((2, 4)), jnp.array([0, 3]))
    >>> round(float(loss), 3)  # Four equal logits give log(4).
    1.386
    """

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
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


class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy between the sigmoid of logits `x` and targets `y` from 0 to 1.

        loss = -weight * (pos_weight * y * log(sigmoid(x)) + (1 - y) * log(sigmoid(-x)))

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `weight`: a factor on each loss, which broadcasts to the input's shape. It is stored as a
      buffer.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `pos_weight`: a factor on the term for positive targets, which also broadcasts and is also a
      buffer.

    >>> loss = nn.BCEWithLogitsLoss()(jnp.zeros(2), jnp.array([0.0, 1.0]))
    >>> round(float(loss), 3)  # A logit of 0 gives log(2) for any target.
    0.693
    """

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight = _as_weight_buffer(weight, "weight")
        self.pos_weight = _as_weight_buffer(pos_weight, "pos_weight")

    def forward(self, input: Any, target: Any) -> jax.Array:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class MSELoss(_Loss):
    """The squared error between an input and a target.

        loss = abs(input - target) ** 2

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.

    >>> nn.MSELoss()(jnp.array([1.0, 3.0]), jnp.zeros(2)).tolist()
    5.0
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute error between an input and a target.

        loss = abs(input - target)

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`. An exact prediction gets no gradient.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.

    >>> nn.L1Loss()(jnp.array([1.0, -3.0]), jnp.zeros(2)).tolist()
    2.0
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """An absolute error that is quadratic near zero. It equals `HuberLoss` divided by `beta`.

        d = abs(input - target)
        loss = d**2 / (2 * beta) if d < beta else d - beta / 2

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `beta`: the error at which the loss becomes linear. With 0, this is `L1Loss`.

    >>> loss = nn.SmoothL1Loss(reduction="none", beta=2.0)
    >>> loss(jnp.array([1.0, 4.0]), jnp.zeros(2)).tolist()
    [0.25, 3.0]
    """

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        _check_beta(beta)
        self.beta = float(beta)

    def forward(self, input: Any, target: Any) -> jax.Array:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """A squared error that is linear for large errors, so that outliers count for less.

        d = abs(input - target)
        loss = d**2 / 2 if d < delta else delta * (d - delta / 2)

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `delta`: the error at which the loss becomes linear. It must be above 0.

    >>> loss = nn.HuberLoss(reduction="none", delta=2.0)
    >>> loss(jnp.array([1.0, 4.0]), jnp.zeros(2)).tolist()
    [0.5, 6.0]
    """

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        _check_delta(delta)
        self.delta = float(delta)

    def forward(self, input: Any, target: Any) -> jax.Array:
        return huber_loss(input, target, self.reduction, self.delta)
