"""The layers as functions of arrays. Each is defined beside its layer."""

from pytreenet.nn.linear import linear
from pytreenet.nn.loss import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "l1_loss",
    "linear",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]
