"""Caffe's two loss layers, on the library's losses."""

import jax
import jax.numpy as jnp

import pytreenet as ptn
from pytreenet.nn import functional as F


class SoftmaxLoss(ptn.Module):
    """Cross-entropy over axis 1, averaged over the labels that are not -1."""

    def forward(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        labels = labels.reshape(len(scores), *scores.shape[2:])
        return F.cross_entropy(scores, labels, ignore_index=-1)


class SmoothL1Loss(ptn.Module):
    """For `d = inside * error`: `(sigma d)^2 / 2` under `1 / sigma^2`, and linear beyond.

    The terms are weighted by `outside`, summed, and divided by the size of axis 0.
    """

    sigma: float

    def forward(
        self, predicted: jax.Array, targets: jax.Array, inside: jax.Array, outside: jax.Array
    ) -> jax.Array:
        terms = F.smooth_l1_loss(
            inside * predicted, inside * targets, reduction="none", beta=self.sigma**-2
        )
        return jnp.sum(outside * terms) / len(predicted)
