"""Norms whose statistics come from one example. Each computes in float32 or wider."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax


@partial(jax.jit, static_argnames=("rank", "eps"))
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, rank: int, eps: float
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last `rank` axes."""
    y, _, _ = _standardise(_wide(x), tuple(range(-rank, 0)), eps)
    return _affine(y, weight, bias, x.ndim - rank).astype(x.dtype)


@partial(jax.jit, static_argnames=("rank", "eps"))
def rms_norm(x: Array, weight: Array | None, *, rank: int, eps: float) -> Array:
    """`x / sqrt(mean(x^2) + eps) * weight`, over the last `rank` axes."""
    wide = _wide(x)
    y = wide * lax.rsqrt((wide * wide).mean(range(-rank, 0), keepdims=True) + eps)
    return _affine(y, weight, None, x.ndim - rank).astype(x.dtype)


@partial(jax.jit, static_argnames=("groups", "eps"))
def group_norm(
    x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """Normalise each group of channels of each example of x `(N, C, *size)`.

    Gives `(y, mean, biased variance)`, with statistics of shape `(N, groups)`.
    """
    grouped = _wide(x).reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    axes = tuple(range(2, grouped.ndim))
    y, mean, var = _standardise(grouped, axes, eps)
    y = _affine(y.reshape(x.shape), weight, bias, 1)
    return y.astype(x.dtype), mean.squeeze(axes), var.squeeze(axes)


@partial(jax.jit, static_argnames=("size", "alpha", "beta", "k"))
def local_response_norm(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    """`x / (k + alpha * mean(x^2))^beta`, over `size` neighbouring channels of `(N, C, *size)`."""
    wide = _wide(x)
    edges = [(0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = jnp.pad(wide * wide, edges)
    total = sum((squares[:, i : i + x.shape[1]] for i in range(1, size)), squares[:, : x.shape[1]])
    return (wide * (k + alpha / size * total) ** -beta).astype(x.dtype)


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _standardise(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    """The variance is that of the centred values: `E[x^2] - E[x]^2` cancels far from zero."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    var = (centred * centred).mean(axes, keepdims=True)
    return centred * lax.rsqrt(var + eps), mean, var


def _affine(y: Array, weight: Array | None, bias: Array | None, axis: int) -> Array:
    """`y * weight + bias`, with their first axis at y's `axis`."""

    def aligned(v: Array) -> Array:
        return lax.expand_dims(v.astype(y.dtype), (*range(axis), *range(axis + v.ndim, y.ndim)))

    y = y if weight is None else y * aligned(weight)
    return y if bias is None else y + aligned(bias)
