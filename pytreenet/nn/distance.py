"""Norms of vectors, and distances between them. Each has a finite gradient at zero."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import gathered, nan_where, widened
from pytreenet.extend import Module, as_array, check_flag, check_number
from pytreenet.nn._arguments import axes_to_reduce, check_axis
from pytreenet.nn._inputs import float32_under_autocast
from pytreenet.nn._spatial import as_floating


def p_norm(x: jax.Array, p: float, axes: Sequence[int]) -> jax.Array:
    """`sum(abs(x) ** p) ** (1 / p)` over `axes`, which stay with a length of one.

    An infinite `p` gives the largest or the smallest magnitude, and 0 counts the non-zero values.
    A power can have an infinite slope at zero, which would make the gradient NaN. So each zero is
    replaced by 1 before a power, and put back after the power.
    """
    magnitude = jnp.abs(jnp.where(x == 0, 1, x))
    if p == 0:
        count = (x != 0).sum(axes, magnitude.dtype, keepdims=True)
        return nan_where(jnp.isnan(x).any(axes, keepdims=True), count)
    if math.isinf(p):
        pick = jnp.max if p > 0 else jnp.min
        extreme = pick(jnp.where(x == 0, 0, magnitude), axes, keepdims=True)
        # On JAX 0.10, a maximum over a large array can miss a NaN.
        return nan_where(jnp.isnan(x).any(axes, keepdims=True), extreme)
    powers = jnp.where(x == 0, 0, magnitude * magnitude if p == 2 else magnitude**p)
    total = powers.sum(axes, keepdims=True)
    # With a negative power, one zero makes the sum infinite and so the norm zero.
    is_zero = total == 0 if p > 0 else (x == 0).any(axes, keepdims=True) & ~jnp.isnan(total)
    non_zero = jnp.where(is_zero, 1, total)
    return jnp.where(is_zero, 0, jnp.sqrt(non_zero) if p == 2 else non_zero ** (1 / p))


def pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> jax.Array:
    """`norm(x1 - x2 + eps, p)` along the last axis. The two inputs broadcast.

    >>> F.pairwise_distance(jnp.array([[3.0, 4.0]]), jnp.zeros(2), eps=0).tolist()
    [5.0]
    """
    a, b = _as_pair(x1, x2)
    axes = axes_to_reduce(a.shape, -1)
    difference = widened(a) - widened(b) + check_number(eps, "eps")
    distances = p_norm(difference, check_number(p, "p"), axes).astype(a.real.dtype)
    return distances if check_flag(keepdim, "keepdim") else distances.squeeze(axes)


def pdist(input: Any, p: float = 2) -> jax.Array:
    """The distances of all pairs of rows `(i, j)` with `i < j`, in that order, as one vector.

    >>> F.pdist(jnp.array([[0.0], [1.0], [5.0]])).tolist()
    [1.0, 5.0, 4.0]
    """
    x = gathered(as_array(input), 1)
    if x.ndim != 2:
        raise ValueError(f"Expected an input of shape (rows, features), got {x.shape}.")
    first, second = np.triu_indices(x.shape[0], 1)
    return pairwise_distance(x[first], x[second], check_number(p, "p", 0), eps=0)


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> jax.Array:
    """`sum(x1 * x2) / (max(norm(x1), eps) * max(norm(x2), eps))` along `dim`.

    The two inputs broadcast.

    >>> round(float(F.cosine_similarity(jnp.array([1.0, 0.0]), jnp.array([3.0, 4.0]), dim=0)), 3)
    0.6
    """
    a, b = _as_pair(x1, x2)
    if jnp.iscomplexobj(a):
        raise TypeError(
            f"Expected real inputs, got {a.dtype}. Join their two parts into one vector."
        )
    axes, eps = axes_to_reduce(a.shape, dim), check_number(eps, "eps", 0)

    def direction(x: jax.Array) -> jax.Array:
        norm = p_norm(x, 2, axes)
        return x / jnp.where(norm < eps, eps, norm)

    return (direction(widened(a)) * direction(widened(b))).sum(axes).astype(a.dtype)


def _as_pair(x1: Any, x2: Any) -> list[jax.Array]:
    """Both inputs with one shape and one floating dtype."""
    a, b = as_array(x1, "x1"), as_array(x2, "x2")
    try:
        jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"Expected inputs whose shapes broadcast, got {a.shape} and {b.shape}. To compare each "
            "row with each other row, pass x1[:, None] and x2[None]."
        ) from None
    dtype = jnp.result_type(a, b)
    pair = [float32_under_autocast(as_floating(x.astype(dtype))) for x in (a, b)]
    return list(jnp.broadcast_arrays(*pair))


class PairwiseDistance(Module):
    """The distance between each vector of one input and the matching vector of another.

        y = sum(abs(x1 - x2 + eps) ** p, axis=-1) ** (1 / p)

    The two inputs are `(..., features)` and broadcast. The output is `(...)`.

    Arguments:

    - `p`: the order of the norm. Infinity gives the largest difference.
    - `eps`: a small number that is added to each difference.
    - `keepdim`: whether the last axis stays, with a length of one.

    >>> nn.PairwiseDistance(p=1, eps=0)(jnp.array([[3.0, 4.0]]), jnp.zeros((1, 2))).tolist()
    [7.0]
    """

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.norm = check_number(p, "p")
        self.eps = check_number(eps, "eps")
        self.keepdim = check_flag(keepdim, "keepdim")

    def forward(self, x1: Any, x2: Any) -> jax.Array:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)


class CosineSimilarity(Module):
    """The cosine of the angle between each vector of one input and the matching one of another.

        y = sum(x1 * x2, axis=dim) / (max(norm(x1), eps) * max(norm(x2), eps))

    The two inputs broadcast, and the output lacks the axis `dim`.

    Arguments:

    - `dim`: the axis along which the vectors lie.
    - `eps`: the least norm, which keeps a vector of zeros from dividing by zero.

    >>> nn.CosineSimilarity()(jnp.array([[2.0, 0.0]]), jnp.array([[-4.0, 0.0]])).tolist()
    [-1.0]
    """

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = check_axis(dim), check_number(eps, "eps", 0)

    def forward(self, x1: Any, x2: Any) -> jax.Array:
        return cosine_similarity(x1, x2, self.dim, self.eps)
