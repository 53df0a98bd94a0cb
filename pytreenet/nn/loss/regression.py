"""Losses on the difference between an input and a target of the same shape."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.extend import as_array, check_number, loss_mean
from pytreenet.nn.loss._reduction import Loss, choose_reduction, reduce_losses
from pytreenet.nn.loss._targets import input_and_target


def mse_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> jax.Array:
    """`weight * abs(input - target) ** 2`.

    `weight` has the input's shape, and the mean divides by its sum.
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    x, y = input_and_target(input, target)
    error = jnp.subtract(x, y)
    losses = jnp.square(jnp.abs(error) if jnp.iscomplexobj(error) else error)
    return _reduce_weighted(losses, weight, reduction)


def l1_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> jax.Array:
    """`weight * abs(input - target)`. An exact prediction gets no gradient.

    `weight` has the input's shape, and the mean divides by its sum.
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    x, y = input_and_target(input, target)
    error = jnp.subtract(x, y)
    # JAX gives abs a slope of 1 at zero, and the `where` makes that slope 0.
    return _reduce_weighted(jnp.abs(jnp.where(error == 0, 0, error)), weight, reduction)


def smooth_l1_loss(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> jax.Array:
    """For an error `d`: `d**2 / (2 * beta)` within `beta` of zero, else `abs(d) - beta / 2`."""
    reduction = choose_reduction(size_average, reduce, reduction)
    _check_beta(beta)
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction, beta) / beta


def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> jax.Array:
    """For an error `d`: `d**2 / 2` within `delta` of zero, else `delta * (abs(d) - delta / 2)`.

    `weight` has the input's shape and scales each loss. As in PyTorch, and unlike in `mse_loss`,
    the mean still divides by the number of losses.
    """
    _check_delta(delta)
    x, y = input_and_target(input, target)
    error = jnp.subtract(x, y)
    clipped = jnp.where(jnp.abs(error) < delta, error, delta * jnp.sign(error))
    losses = clipped * (error - clipped / 2)
    if weight is not None:
        losses *= _as_weights(weight, losses)
    return reduce_losses(losses, reduction)


def _reduce_weighted(losses: jax.Array, weight: Any, reduction: str) -> jax.Array:
    if weight is None:
        return reduce_losses(losses, reduction)
    weights = _as_weights(weight, losses)
    if reduction == "mean":
        return loss_mean(jnp.sum(losses * weights), jnp.sum(weights))
    return reduce_losses(losses * weights, reduction)


def _as_weights(weight: Any, losses: jax.Array) -> jax.Array:
    weights: jax.Array = widened(as_array(weight, "weight"))
    if weights.shape != losses.shape:
        raise ValueError(
            f"Expected a weight of the input's shape, {losses.shape}, got {weights.shape}. "
            "Use jnp.broadcast_to(weight, input.shape)."
        )
    return weights


def _check_beta(beta: float) -> None:
    if not 0 <= check_number(beta, "beta") < math.inf:
        raise ValueError(f"beta must be finite and at least 0, not {beta}.")


def _check_delta(delta: float) -> None:
    if not 0 < check_number(delta, "delta") < math.inf:
        raise ValueError(f"delta must be finite and above 0, not {delta}.")


class MSELoss(Loss, init=False):
    """The squared error between an input and a target.

        loss = abs(input - target) ** 2

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> nn.MSELoss()(jnp.array([1.0, 3.0]), jnp.zeros(2)).tolist()
    5.0
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(Loss, init=False):
    """The absolute error between an input and a target.

        loss = abs(input - target)

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`. An exact prediction gets no gradient.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> nn.L1Loss()(jnp.array([1.0, -3.0]), jnp.zeros(2)).tolist()
    2.0
    """

    def forward(self, input: Any, target: Any) -> jax.Array:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Loss):
    """An absolute error that is quadratic near zero. It equals `HuberLoss` divided by `beta`.

        d = abs(input - target)
        loss = d**2 / (2 * beta) if d < beta else d - beta / 2

    The input and the target must have the same shape, which is also the shape of the result with
    `reduction="none"`.

    Arguments:

    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.
    - `beta`: the error at which the loss becomes linear. With 0, this is `L1Loss`.

    >>> loss = nn.SmoothL1Loss(reduction="none", beta=2.0)
    >>> loss(jnp.array([1.0, 4.0]), jnp.zeros(2)).tolist()
    [0.25, 3.0]
    """

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        _check_beta(beta)
        self.beta = float(beta)

    def forward(self, input: Any, target: Any) -> jax.Array:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Loss):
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
