"""Losses for an output that describes a distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import nan_where, widened
from pytreenet.extend import Module, as_array, check_flag, check_number
from pytreenet.nn._inputs import broadcasts_to, require_values, with_equal_ranks
from pytreenet.nn.loss._reduction import REDUCTIONS, Loss, choose_reduction, reduce_losses
from pytreenet.nn.loss._targets import broadcast_operands

_KL_REDUCTIONS = ("batchmean", *REDUCTIONS)


def kl_div(
    input: Any,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> jax.Array:
    """`target * (log(target) - input)`, for an input of log-probabilities.

    The divergence of an average example is `reduction="batchmean"`, which divides the sum by the
    length of axis 0. With `log_target`, the target holds log-probabilities too.

    >>> q, p = jnp.array([[0.5, 0.5]]), jnp.array([[1.0, 0.0]])
    >>> round(float(F.kl_div(jnp.log(q), p, reduction="batchmean")), 3)
    0.693
    """
    reduction = choose_reduction(size_average, reduce, reduction, _KL_REDUCTIONS)
    log_q, given = broadcast_operands(input=input, target=target)
    if check_flag(log_target, "log_target"):
        p, log_p = jnp.exp(given), given
    else:
        fix = "For log-probabilities, pass log_target=True."
        require_values(target, lambda p: p < 0, "The target", f"at least 0. {fix}")
        p, log_p = given, jnp.log(jnp.where(given == 0, 1, given))
    # An outcome that the target rules out adds nothing, where 0 * -inf would be NaN.
    log_p, log_q = (jnp.where((p == 0) & jnp.isneginf(log), 0, log) for log in (log_p, log_q))
    losses = p * (log_p - log_q)
    if reduction == "batchmean":
        return reduce_losses(losses.sum(tuple(range(1, losses.ndim))), "mean")
    return reduce_losses(losses, reduction)


def poisson_nll_loss(
    input: Any,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`rate - target * log(rate)`. The input is `log(rate)`, or without `log_input` the rate."""
    reduction = choose_reduction(size_average, reduce, reduction)
    x, counts = broadcast_operands(input=input, target=target)
    if check_flag(log_input, "log_input"):
        losses = jnp.exp(x) - counts * x
    else:
        losses = x - counts * jnp.log(x + check_number(eps, "eps", 0))
    if check_flag(full, "full"):
        n = jnp.where(counts > 1, counts, 1)
        stirling = n * jnp.log(n) - n + jnp.log(2 * math.pi * n) / 2
        losses += jnp.where(counts > 1, stirling, 0)
    return reduce_losses(losses, reduction)


def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> jax.Array:
    """`(log(var) + (input - target) ** 2 / var) / 2`, with `var` raised to at least `eps`.

    `var` is a number, or has the input's axes with some of length one, or lacks the last axis. A
    negative variance raises an error, or gives NaN under `jit`.
    """
    mean, y = broadcast_operands(input=input, target=target)
    variance = widened(as_array(var, "var"))
    fix = "Pass the network's output through softplus or exp."
    variance = nan_where(
        require_values(var, lambda v: v < 0, "var", f"at least 0. {fix}"), variance
    )
    shape = as_array(input).shape
    if shape and variance.shape == shape[:-1]:
        variance = variance[..., None]
    if variance.ndim not in (0, len(shape)) or not broadcasts_to(variance.shape, shape):
        raise ValueError(
            f"Expected a var of shape {shape} or {shape[:-1]}, got {variance.shape}. Give an axis "
            "that shares one variance a length of one."
        )
    # As in PyTorch, a variance below `eps` keeps its gradient, so that it can grow again.
    fixed = lax.stop_gradient(variance)
    floor = check_number(eps, "eps", 0)
    variance = jnp.where(fixed < floor, floor + (variance - fixed), variance)
    variance, error = with_equal_ranks(variance, mean - y)
    losses = (jnp.log(variance) + jnp.square(error) / variance) / 2
    if check_flag(full, "full"):
        losses += math.log(2 * math.pi) / 2
    return reduce_losses(losses, reduction)


class KLDivLoss(Module):
    """The Kullback-Leibler divergence from a target distribution to the input's.

        loss = target * (log(target) - input)

    The input holds log-probabilities and the target probabilities, in any shape. An outcome whose
    target is 0 adds nothing. A negative target raises an error, or gives NaN under `jit`.

    Arguments:

    - `reduction`: "batchmean" divides the sum by the length of axis 0, which gives the divergence
      of an average example. "mean" divides it by the number of all values, "sum" does not divide
      it, and "none" gives the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.
    - `log_target`: whether the target holds log-probabilities too.

    >>> q, p = jnp.array([[0.25, 0.75]]), jnp.array([[1.0, 0.0]])
    >>> round(float(nn.KLDivLoss(reduction="batchmean")(jnp.log(q), p)), 3)
    1.386
    """

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        self.reduction = choose_reduction(size_average, reduce, reduction, _KL_REDUCTIONS)
        self.log_target = check_flag(log_target, "log_target")

    def forward(self, input: Any, target: Any) -> jax.Array:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class PoissonNLLLoss(Loss):
    """The negative log-likelihood of counts under Poisson distributions.

        loss = exp(input) - target * input          # with log_input
        loss = input - target * log(input + eps)    # without it

    The input and the target may have any shape.

    Arguments:

    - `log_input`: whether the input is the logarithm of the rate, and not the rate.
    - `full`: whether to add Stirling's approximation of `log(target!)` for targets above 1.
    - `eps`: a small number that keeps the logarithm of a rate of 0 finite.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> nn.PoissonNLLLoss()(jnp.zeros(2), jnp.array([0.0, 3.0])).tolist()
    1.0
    """

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: bool | None = None,
        eps: float = 1e-8,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_input = check_flag(log_input, "log_input")
        self.full = check_flag(full, "full")
        self.eps = check_number(eps, "eps", 0)

    def forward(self, log_input: Any, target: Any) -> jax.Array:
        return poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(Loss):
    """The negative log-likelihood of a target under normal distributions that a model predicts.

        loss = (log(max(var, eps)) + (input - target) ** 2 / max(var, eps)) / 2

    A call takes the means, the target and the variances `var`. `var` is a number, or has the
    input's axes with some of length one, or lacks the last axis. A negative variance raises an
    error, or gives NaN under `jit`.

    Arguments:

    - `full`: whether to add the constant `log(2 * pi) / 2`.
    - `eps`: the least variance. A smaller one is raised to it, and still gets a gradient.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.

    >>> nn.GaussianNLLLoss()(jnp.zeros(2), jnp.array([1.0, 3.0]), 1.0).tolist()
    2.5
    """

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full = check_flag(full, "full")
        self.eps = check_number(eps, "eps", 0)

    def forward(self, input: Any, target: Any, var: Any) -> jax.Array:
        return gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
