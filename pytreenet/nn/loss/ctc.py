"""Connectionist temporal classification (Graves et al., 2006).

A path gives a class to each time step. It spells the labels that remain when repeats are merged and
blanks are dropped, so `a a - a b` spells `a a b`. The loss is the negative log of the total
probability of the paths that spell the target.

`optax.ctc_loss` normalises its input again and has a large finite number for an impossible target,
so it could give neither PyTorch's values nor `zero_infinity`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import is_traced, nan_where, widened
from pytreenet.extend import as_array, check_flag, check_int
from pytreenet.nn._inputs import known_integers, namespace_of, require_values
from pytreenet.nn.loss._reduction import Loss, reduce_losses


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> jax.Array:
    """`nn.CTCLoss` as a function, for `log_probs` of shape `(time, batch, classes)`.

    >>> log_probs = jnp.log(jnp.full((2, 1, 2), 0.5))  # Three of the four paths spell the label 1.
    >>> round(float(jnp.exp(-F.ctc_loss(log_probs, jnp.array([[1]]), [2], [1]))), 3)
    0.75
    """
    scores = widened(as_array(log_probs, "log_probs"))
    if scores.ndim not in (2, 3):
        raise ValueError(f"Expected log_probs of shape (time, batch, classes), got {scores.shape}.")
    is_batched = scores.ndim == 3
    scores = scores if is_batched else scores[:, None]
    steps, batch, num_classes = scores.shape
    if check_int(blank, "blank", 0) >= num_classes:
        raise ValueError(f"blank must be one of the {num_classes} classes, not {blank}.")

    labels = known_integers(targets, "targets")
    if not is_batched and labels.ndim == 1:
        labels = labels[None]
    if labels.ndim not in (1, 2) or (labels.ndim == 2 and labels.shape[0] != batch):
        raise ValueError(
            f"Expected targets of shape ({batch}, length) for log_probs of shape "
            f"{scores.shape}, got {labels.shape}. log_probs has time first, then the batch."
        )
    frames, bad_frames = _check_lengths(input_lengths, "input_lengths", batch, steps)
    lengths, is_bad = _check_lengths(target_lengths, "target_lengths", batch, labels.shape[-1])
    if labels.ndim == 1:
        labels, bad_total = _split_targets(labels, lengths, steps)
        is_bad = is_bad | bad_total
    labels, bad_labels = _check_labels(labels, lengths, blank, num_classes)

    losses = -_log_likelihood(scores, labels, frames, lengths, blank)
    if check_flag(zero_infinity, "zero_infinity"):
        losses = jnp.where(jnp.isposinf(losses), 0, losses)
    losses = nan_where(is_bad | bad_frames | bad_labels, losses)
    if reduction == "mean":
        losses /= jnp.maximum(lengths, 1)
    return reduce_losses(losses if is_batched else losses[0], reduction)


def _check_lengths(value: Any, name: str, batch: int, most: int) -> tuple[jax.Array, jax.Array]:
    """Return one length for each example, and which of them are out of range."""
    lengths = known_integers(value, name).ravel()
    if lengths.shape != (batch,):
        raise ValueError(
            f"Expected {name} of shape ({batch},), got {lengths.shape}. log_probs has time first, "
            "then the batch."
        )
    return lengths, require_values(
        lengths, lambda n: (n < 0) | (n > most), name, f"from 0 to {most}."
    )


def _split_targets(
    joined: jax.Array, lengths: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    """Cut targets that lie end to end into padded rows, and say whether the lengths are wrong."""
    size = joined.shape[0]
    is_bad = lengths.sum() != size
    if not is_traced(is_bad) and is_bad:
        raise ValueError(
            f"target_lengths add up to {lengths.sum()}, but targets has {size} labels. Give padded "
            "targets the shape (batch, length)."
        )
    # A target that is longer than the input is impossible, so no row needs more labels than that.
    width = min(size, steps) if is_traced(lengths) else int(lengths.max(initial=0))
    xp = namespace_of(joined, lengths)
    starts = xp.cumsum(lengths) - lengths
    return xp.take(joined, starts[:, None] + xp.arange(width)[None], mode="clip"), is_bad


def _check_labels(
    labels: jax.Array, lengths: jax.Array, blank: int, num_classes: int
) -> tuple[jax.Array, jax.Array]:
    """Return the labels with blanks for their padding, and which rows have a bad label."""
    is_label = namespace_of(labels, lengths).arange(labels.shape[1])[None] < lengths[:, None]
    is_bad = require_values(
        labels,
        lambda y: is_label & ((y < 0) | (y >= num_classes) | (y == blank)),
        "targets",
        f"from 0 to {num_classes - 1}, and not the blank, {blank}. Renumber the labels.",
    )
    return jnp.where(is_label & ~is_bad, labels, blank), is_bad.any(1)


def _log_likelihood(
    scores: jax.Array, labels: jax.Array, frames: jax.Array, lengths: jax.Array, blank: int
) -> jax.Array:
    """For each example, the log of the total probability of the paths that spell its labels.

    The labels `a b` have the states `- a - b -`. At each step a path stays in its state, moves to
    the next, or skips the blank between two different labels. `alpha` has the log-probability of
    the paths so far that end in each state. All of it starts in the first state.
    """
    states = lax.pad(labels, jnp.array(blank, labels.dtype), [(0, 0, 0), (1, 1, 1)])
    if labels.shape[1] == 0:  # There is only the one blank.
        states = states[:, :1]
    may_skip = states != _shifted(states, 2, blank)
    position = lax.broadcasted_iota(lengths.dtype, states.shape, 1)

    def step(alpha: jax.Array, each: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        time, frame = each
        skipping = jnp.where(may_skip, _shifted(alpha, 2, -jnp.inf), -jnp.inf)
        arriving = _log_sum(jnp.stack([alpha, _shifted(alpha, 1, -jnp.inf), skipping]), 0)
        emitted = jnp.take_along_axis(frame, states, 1, mode="promise_in_bounds")
        return jnp.where((time < frames)[:, None], arriving + emitted, alpha), None

    # The zeros take the sharding of the scores, as the carry of the scan must.
    zeros = jnp.zeros_like(scores.sum((0, 2)))[:, None] + jnp.zeros_like(states, scores.dtype)
    start = jnp.where(position == 0, zeros, -jnp.inf)
    alpha, _ = lax.scan(step, start, (jnp.arange(scores.shape[0]), scores))
    last = 2 * lengths[:, None]
    is_final = ((position == last) | (position == last - 1)) & (last < states.shape[1])
    return _log_sum(jnp.where(is_final, alpha, -jnp.inf), 1)


def _shifted(rows: jax.Array, places: int, fill: float) -> jax.Array:
    return lax.pad(rows, jnp.array(fill, rows.dtype), [(0, 0, 0), (places, -places, 0)])


def _log_sum(logs: jax.Array, axis: int) -> jax.Array:
    """`logsumexp`, whose gradient is zero and not NaN where every term is `-inf`."""
    is_empty = jnp.isneginf(logs).all(axis, keepdims=True)
    total = jax.nn.logsumexp(jnp.where(is_empty, 0, logs), axis)
    return jnp.where(is_empty.squeeze(axis), -jnp.inf, total)


class CTCLoss(Loss):
    """The loss of a sequence of labels whose places in time are unknown, as in speech recognition.

        loss = -log(sum(probability(path) for path in paths if spelling(path) == target))

    A path gives a class to each time step, and spells what remains when repeats are merged and
    blanks are dropped. A call takes:

    | argument | shape | holds |
    |---|---|---|
    | `log_probs` | `(time, batch, classes)` | the output of a log-softmax |
    | `targets` | `(batch, length)` or `(total,)` | labels, padded with any value or end to end |
    | `input_lengths` | `(batch,)` | the number of time steps that each example has |
    | `target_lengths` | `(batch,)` | the number of labels that each example has |

    One example may come without the batch axis. A length or a label out of range, or a blank among
    the labels, raises an error, or gives NaN under `jit`.

    Arguments:

    - `blank`: the class that stands for no label.
    - `reduction`: "mean" divides each loss by its target's length and then averages, "sum" adds
      the losses, and "none" gives them separately.
    - `zero_infinity`: whether a target that no path spells has a loss of 0, and not infinity.

    >>> log_probs = jnp.log(jnp.full((2, 2), 0.5))  # Two steps cannot spell "1 1".
    >>> nn.CTCLoss()(log_probs, jnp.array([1, 1]), 2, 2).tolist()
    inf
    """

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank = check_int(blank, "blank", 0)
        self.zero_infinity = check_flag(zero_infinity, "zero_infinity")

    def forward(
        self, log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any
    ) -> jax.Array:
        options = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
