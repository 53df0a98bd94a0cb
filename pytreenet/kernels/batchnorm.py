"""Batch normalisation."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


def _channel(v: Array, x: Array) -> Array:
    return v.reshape(1, -1, *[1] * (x.ndim - 2))


@partial(jax.jit, static_argnames=("eps", "axis_name"))
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    eps: float,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array, Array]:
    """Normalise x `(N, C, *size)` by its own statistics; give `(y, mean, biased variance)`."""

    def average(v: Array) -> Array:
        v = v.mean((0, *range(2, x.ndim)))
        return v if axis_name is None else lax.pmean(v, axis_name)

    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = average(wide)
    var = average(jnp.square(wide - _channel(mean, x)))
    return batch_norm_inference(x, mean, var, weight, bias, eps=eps), mean, var


@partial(jax.jit, static_argnames="eps")
def batch_norm_inference(
    x: Array, mean: Array, var: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Array:
    """Normalise x `(N, C, *size)` by given statistics."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    scale = lax.rsqrt(var.astype(wide) + eps)
    if weight is not None:
        scale = scale * weight.astype(wide)
    y = (x.astype(wide) - _channel(mean.astype(wide), x)) * _channel(scale, x)
    if bias is not None:
        y = y + _channel(bias.astype(wide), x)
    return y.astype(x.dtype)
