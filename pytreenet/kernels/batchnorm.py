"""Batch normalisation."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels.geometry import channels_first, channels_last, per_channel


@partial(jax.jit, static_argnames=("eps", "axis_name"))
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    eps: float,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array, Array]:
    """Normalise x `(N, C, *size)` by its own statistics; give `(y, mean, biased variance)`.

    With `d = x - c` for any constant c, `mean = c + E[d]` and `var = E[d^2] - E[d]^2`. Taking for c
    a first estimate of the mean leaves nothing to cancel, however far the data lie from zero. And
    since c needs no gradient, the backward pass is two sums and one loop.

    Statistics are in float32 or wider and span `axis_name` too; y has x's dtype.
    """

    def average(v: Array) -> Array:
        v = v.mean(range(v.ndim - 1))
        return v if axis_name is None else lax.pmean(v, axis_name)

    wide = channels_last(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    estimate = average(lax.stop_gradient(wide))
    centred = wide - per_channel(estimate, wide)
    rest = average(centred)
    var = average(centred * centred) - rest * rest
    var = var - lax.stop_gradient(jnp.minimum(var, 0))  # rounding can take constant data below zero
    scale = _scale(var, weight, eps)
    shift = -rest * scale if bias is None else bias.astype(wide.dtype) - rest * scale
    y = centred * per_channel(scale, wide) + per_channel(shift, wide)
    return channels_first(y.astype(x.dtype)), estimate + rest, var


@partial(jax.jit, static_argnames="eps")
def batch_norm_inference(
    x: Array, mean: Array, var: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` for x `(N, C, *size)`, in float32 or wider."""
    wide = channels_last(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    y = wide - per_channel(mean.astype(wide.dtype), wide)
    y = y * per_channel(_scale(var.astype(wide.dtype), weight, eps), wide)
    if bias is not None:
        y = y + per_channel(bias.astype(wide.dtype), wide)
    return channels_first(y.astype(x.dtype))


def _scale(var: Array, weight: Array | None, eps: float) -> Array:
    scale = lax.rsqrt(var + eps)
    return scale if weight is None else scale * weight.astype(var.dtype)
