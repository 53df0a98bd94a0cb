"""Losses, which `nn.functional` computes."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from pytreenet._base import widened
from pytreenet.extend import loss_sum
from pytreenet.interop.operators.operands import Tensor, along, is_exact
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F

_REDUCTIONS = ("none", "mean", "sum")  # ATen gives the position in this tuple.


@implements("cross_entropy_loss")
def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    if logits.ndim == 1 and is_exact(target.dtype):
        target = target.reshape(())
    return F.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignored,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=smoothing,
    )


@implements("torch_nn._linear_cross_entropy_batch_chunked")
def linear_cross_entropy(
    x: Tensor,
    matrix: Tensor,
    target: Tensor,
    bias: Tensor,
    weight: Tensor,
    reduction: str,
    ignored: int,
    smoothing: float,
    *chunking: Any,
) -> tuple[Tensor, ...]:
    """The other three results only serve PyTorch's backward pass, and are None."""
    position = _REDUCTIONS.index(reduction)
    loss = cross_entropy(F.linear(x, matrix, bias), target, weight, position, ignored, smoothing)
    return loss, None, None, None


@implements("torch_nn._linear_cross_entropy_batch_chunked_no_reduction")
def linear_cross_entropy_of_each(
    x: Tensor,
    matrix: Tensor,
    target: Tensor,
    bias: Tensor,
    weight: Tensor,
    ignored: int,
    *chunking: Any,
) -> Tensor:
    return linear_cross_entropy(x, matrix, target, bias, weight, "none", ignored, 0.0)[0]


@implements("nll_loss_nd", "nll_loss", "nll_loss2d")
def nll_loss(
    scores: Tensor, target: Tensor, weight: Tensor, reduction: int, ignored: int
) -> Tensor:
    target = target.reshape(()) if scores.ndim == 1 else target
    return F.nll_loss(
        scores, target, weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction]
    )


@implements("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    logits: Tensor, target: Tensor, weight: Tensor, pos_weight: Tensor, reduction: int
) -> Tensor:
    return F.binary_cross_entropy_with_logits(
        logits, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )


@implements("mse_loss")
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    x, target = jnp.broadcast_arrays(x, target)
    return F.mse_loss(x, target, reduction=_REDUCTIONS[reduction])


@implements("l1_loss")
def l1_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    x, target = jnp.broadcast_arrays(x, target)
    return F.l1_loss(x, target, reduction=_REDUCTIONS[reduction])


@implements("smooth_l1_loss")
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    x, target = jnp.broadcast_arrays(x, target)
    return F.smooth_l1_loss(x, target, reduction=_REDUCTIONS[reduction], beta=beta)


@implements("huber_loss")
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    x, target = jnp.broadcast_arrays(x, target)
    return F.huber_loss(x, target, _REDUCTIONS[reduction], delta)


@implements("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor, reduction: int) -> Tensor:
    return F.binary_cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction])


@implements("soft_margin_loss")
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    x, target = jnp.broadcast_arrays(x, target)
    return F.soft_margin_loss(x, target, reduction=_REDUCTIONS[reduction])


@implements("multi_margin_loss")
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor, reduction: int
) -> Tensor:
    return F.multi_margin_loss(x, target, int(p), margin, weight, reduction=_REDUCTIONS[reduction])


@implements("multilabel_margin_loss")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return F.multilabel_margin_loss(x, target, reduction=_REDUCTIONS[reduction])


@implements("ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    """PyTorch's gradient is larger than the true one by the probabilities, so this adds them.

    A `log_softmax` before the loss cancels that term.
    """
    lengths = input_lengths, target_lengths
    losses = F.ctc_loss(log_probs, targets, *lengths, blank, "none", zero_infinity)
    frames, labels = (jnp.reshape(jnp.asarray(each), losses.shape) for each in lengths)
    is_read = along(jnp.arange(log_probs.shape[0]), 0, losses.ndim + 1) < frames[None]
    is_read &= losses[None] != 0 if zero_infinity else True
    mass = jnp.exp(jnp.where(is_read[..., None], widened(log_probs), -jnp.inf)).sum((0, -1))
    losses += mass - lax.stop_gradient(mass)
    if _REDUCTIONS[reduction] == "mean":
        return jnp.mean(losses / jnp.maximum(labels, 1))
    return loss_sum(losses) if _REDUCTIONS[reduction] == "sum" else losses
