"""Batch normalisation.

With compiled kernels, a batch norm is two operations. The first finds the statistics, and the
second normalises by them. Only the second is fused with the layers that follow, so its fused and
unfused forms share one pass for the statistics.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels import portable
from pytreenet.kernels.backends import is_portable
from pytreenet.kernels.channelwise import Channelwise, fusing_call, has_kernels
from pytreenet.kernels.geometry import channels_first, channels_last, per_channel
from pytreenet.kernels.llvm.batchnorm import moments
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.operation import Arrays, Operation
from pytreenet.kernels.steps import with_zeros


def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    eps: float,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array, Array]:
    """Normalise x `(N, C, *size)` by its own statistics; give `(y, mean, biased variance)`.

    Statistics are in float32 or wider and span `axis_name` too; y has x's dtype. No accuracy is
    lost however far the data lie from zero.
    """
    if axis_name is not None or not has_kernels(x, weight, bias):
        return _plain_batch_norm(x, weight, bias, eps, axis_name)  # type: ignore[no-any-return]
    mean, var, constants = _statistics(x)
    return fusing_call(_ByBatch(eps), x, weight, bias, *constants), mean, var


def batch_norm_inference(
    x: Array, mean: Array, var: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` for x `(N, C, *size)`, in float32 or wider."""
    if is_portable():
        return portable.batch_norm(x, mean, var, weight, bias, eps)
    if not has_kernels(x, mean, var, weight, bias):
        return _plain_inference(x, mean, var, weight, bias, eps)  # type: ignore[no-any-return]
    return fusing_call(_ByGiven(eps), x, weight, bias, mean, var, None)


@partial(jax.jit, static_argnums=(3, 4))
def _plain_batch_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, axis_name: Hashable | None
) -> tuple[Array, Array, Array]:
    y, mean, var = _by_batch(_widened(x), weight, bias, eps, axis_name)
    return channels_first(y.astype(x.dtype)), mean, var


@partial(jax.jit, static_argnums=5)
def _plain_inference(
    x: Array, mean: Array, var: Array, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    return channels_first(_by_given(_widened(x), weight, bias, mean, var, eps).astype(x.dtype))


def _widened(x: Array) -> Array:
    return channels_last(x).astype(jnp.promote_types(x.dtype, jnp.float32))


@partial(jax.jit, static_argnums=1, inline=True)
def _moments(x: Array, axis_name: Hashable | None = None) -> tuple[Array, Array, Array]:
    """For a channels-last x: an estimate of the mean, the rest of the mean, and the variance.

    With `d = x - c` for any constant c, `mean = c + E[d]` and `var = E[d^2] - E[d]^2`. Taking for c
    a first estimate of the mean leaves nothing to cancel. And since c needs no gradient, the
    backward pass is two sums and one loop.
    """

    def average(v: Array) -> Array:
        v = v.mean(range(v.ndim - 1))
        return v if axis_name is None else lax.pmean(v, axis_name)

    estimate = average(lax.stop_gradient(x))
    centred = x - per_channel(estimate, x)
    rest = average(centred)
    var = average(centred * centred) - rest * rest
    # Rounding can take the variance of constant data below zero.
    var = var - lax.stop_gradient(jnp.minimum(var, 0))
    return estimate, rest, var


def _by_batch(
    x: Array, weight: Array | None, bias: Array | None, eps: float, axis_name: Hashable | None
) -> tuple[Array, Array, Array]:
    estimate, rest, var = _moments(x, axis_name)
    scale = _scale(var, weight, eps)
    shift = -rest * scale if bias is None else bias.astype(x.dtype) - rest * scale
    y = (x - per_channel(estimate, x)) * per_channel(scale, x) + per_channel(shift, x)
    return y, estimate + rest, var


def _by_given(
    x: Array, weight: Array | None, bias: Array | None, mean: Array, var: Array, eps: float
) -> Array:
    y = x - per_channel(mean.astype(x.dtype), x)
    y = y * per_channel(_scale(var.astype(x.dtype), weight, eps), x)
    return y if bias is None else y + per_channel(bias.astype(x.dtype), x)


def _scale(var: Array, weight: Array | None, eps: float) -> Array:
    scale = lax.rsqrt(var + eps)
    return scale if weight is None else scale * weight.astype(var.dtype)


@jax.jit
def _statistics(x: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """The mean, the variance, and the statistics as `_ByBatch` takes them, with no gradient."""
    estimate, rest, var = _Moments()(channels_last(x))
    return estimate + rest, var, lax.stop_gradient((estimate, var, rest))


@dataclass(frozen=True)
class _Moments(Operation):
    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        return _moments(*inputs)  # type: ignore[no-any-return]

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Any:
        return launch(moments, target, *inputs)

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Arrays,
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        """Only a loss on the statistics themselves comes here, so this is left to XLA."""
        outputs, pull_back = jax.vjp(_moments, *inputs)
        gradients: Arrays = pull_back(tuple(with_zeros(cotangents, outputs)))
        return gradients


@dataclass(frozen=True)
class _ByBatch(Channelwise):
    """A norm by x's own statistics. The gradient of x includes the path through the statistics."""

    def affine(self, *inputs: Any) -> Array:
        x, weight, bias, *_ = inputs
        return _by_batch(x, weight, bias, self.eps, None)[0]


@dataclass(frozen=True)
class _ByGiven(Channelwise):
    """A norm by given statistics, which get gradients of their own."""

    def affine(self, *inputs: Any) -> Array:
        x, weight, bias, mean, var, _ = inputs
        return _by_given(x, weight, bias, mean, var, self.eps)

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Arrays,
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        dx, dweight, dbias, *_ = super().backward(target, inputs, results, cotangents, wanted)
        _, weight, _, _, var, _ = inputs
        scale = _scale(var, weight, self.eps)
        dvar = -0.5 * dweight * scale * lax.rsqrt(var + self.eps)
        return dx, dweight, dbias, -dbias * scale, dvar, None
