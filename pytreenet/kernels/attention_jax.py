"""Attention in JAX's own operations: whole if it is short, and otherwise by blocks of queries.

Here a query, key or value is `(*batch, heads, time, size)`, and a mask has the same rank.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.kernels.backends import is_portable

# A head with more scores than this is computed in blocks, each of so many queries.
_MOST_SCORES = 512 * 512
_BLOCK = 128

# For so few queries, as in text generation, a copy of the values costs several times the attention.
# So the values are cleared of NaN only if the result shows one.
_FEW_QUERIES = 3

# Dropout hashes the position of each weight as `nn.Dropout` does, and so draws the same mask.
POSITION_STEP = 0x9E3779B9
HASH_FACTORS = 0x85EBCA6B, 0xC2B2AE35


@dataclass(frozen=True)
class Options:
    """What attention depends on besides its arrays.

    `time` is the axis, counted from the front, along which the queries and the keys lie. `scale`
    multiplies the scores. `causal` hides from query `i` the keys after `i`, except for the last
    `open_keys`. `rate` is the share of the weights that dropout zeroes.
    """

    time: int
    scale: float
    causal: bool = False
    open_keys: int = 0
    rate: float = 0.0


class Noise(NamedTuple):
    """Two words for each query, from which dropout decides on each of its weights."""

    starts: Array
    salts: Array


class _Queries(NamedTuple):
    """The arrays that have a row for each query, on axis -2. A mask may have one shared row."""

    vectors: Array
    positions: Array
    noise: Noise | None
    masks: Sequence[Array]


def draw_noise(key: Array, shape: tuple[int, ...], keys: int) -> Noise:
    """The noise for weights of shape `(*shape, keys)`, as arrays of shape `(*shape, 1)`."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    rows = lax.iota(jnp.uint32, math.prod(shape)).reshape(*shape, 1)
    starts = first + rows * np.uint32(keys * POSITION_STEP % 2**32)
    # Positions repeat after 2^32 weights, so the salt changes by then.
    return Noise(starts, second + rows // np.uint32((2**32 - 1) // max(keys, 1)))


def output(
    q: Array, k: Array, v: Array, masks: Sequence[Array], noise: Noise | None, options: Options
) -> Array:
    """The weighted sum of the values for each query, on which a hidden key has no effect."""
    if not masks and not options.causal:
        return _weighted_sum(q, k, v, masks, noise, options)
    has_few_queries = isinstance(q.shape[-2], int) and q.shape[-2] <= _FEW_QUERIES
    is_on_a_mesh = any(not jax.typeof(x).sharding.mesh.empty for x in (q, k, v))
    if not has_few_queries or is_on_a_mesh or is_portable() or jax.default_backend() != "cpu":
        return _sum_of_finite_values(q, k, v, masks, noise, options)

    # A matrix product drops batch axes of size 1. If the branch below kept them, XLA would copy a
    # cache of keys at every step of a loop.
    unit_axes = [axis for axis, size in enumerate(q.shape[:-3]) if size == 1]
    q, k, v, masks, noise = jax.tree.map(
        lambda x: lax.squeeze(x, unit_axes), (q, k, v, masks, noise)
    )
    y = _weighted_sum(q, k, v, masks, noise, options)
    again = functools.partial(_sum_of_finite_values, q, k, v, masks, noise, options)
    return lax.expand_dims(lax.cond(jnp.isfinite(y).all(), lambda: y, again), unit_axes)


def _sum_of_finite_values(
    q: Array, k: Array, v: Array, masks: Sequence[Array], noise: Noise | None, options: Options
) -> Array:
    """`_weighted_sum`, with each NaN or infinity of the values moved to its key's scores.

    A hidden key has a weight of zero, but zero times NaN is NaN. From the scores, the NaN reaches
    only the queries that see its key.
    """
    zero_if_finite = (lax.stop_gradient(v) * 0).sum(-1, v.dtype)
    masks = [_for_each_head(zero_if_finite[..., None, :], q), *masks]
    return _weighted_sum(q, k, jnp.where(jnp.isfinite(v), v, 0), masks, noise, options)


def _weighted_sum(
    q: Array, k: Array, v: Array, masks: Sequence[Array], noise: Noise | None, options: Options
) -> Array:
    k, v = _for_each_head(k, q), _for_each_head(v, q)

    def of_block(queries: _Queries) -> Array:
        wide = jnp.promote_types(v.dtype, jnp.float32)
        shares = _weights(queries, k, options)
        sums = jnp.einsum("...ls,...sv->...lv", shares, v, preferred_element_type=wide)
        return sums.astype(v.dtype)

    return _in_blocks(of_block, _queries(q, masks, noise), k.shape[-2])


def weights(
    q: Array, k: Array, masks: Sequence[Array], noise: Noise | None, options: Options
) -> Array:
    """The weight of each key for each query, after dropout."""
    return _weights(_queries(q, masks, noise), _for_each_head(k, q), options)


def statistics(q: Array, k: Array, masks: Sequence[Array], options: Options) -> tuple[Array, Array]:
    """For each query, its highest score, and one over the sum of `exp(score - highest)`."""
    k = _for_each_head(k, q)

    def of_block(queries: _Queries) -> Array:
        _, top, inverse = _softmax_parts(_scores(queries, k, options))
        return jnp.concatenate([top, inverse], -1)

    both = _in_blocks(of_block, _queries(q, masks, None), k.shape[-2])
    return both[..., 0], both[..., 1]


def _is_long(queries: Any, keys: Any) -> bool:
    """Whether a head has too many scores to hold at once. A symbolic length counts as short."""
    known = isinstance(queries, int) and isinstance(keys, int)
    return known and queries > _BLOCK and queries * keys > _MOST_SCORES


def _queries(q: Array, masks: Sequence[Array], noise: Noise | None) -> _Queries:
    return _Queries(q, lax.broadcasted_iota(jnp.int32, (q.shape[-2], 1), 0), noise, masks)


def _for_each_head(x: Array, q: Array) -> Array:
    """Keys or values with as many heads as the queries."""
    *batch, heads, time, size = x.shape
    if heads == q.shape[-3]:
        return x
    # Unlike `jnp.repeat`, this can tell the result's sharding under Explicit axes.
    copies = jnp.broadcast_to(x[..., None, :, :], (*batch, heads, q.shape[-3] // heads, time, size))
    return copies.reshape(*batch, q.shape[-3], time, size)


def _in_blocks(function: Callable[[_Queries], Array], queries: _Queries, keys: int) -> Array:
    """`function(queries)`, a block of queries at a time. The function must treat each query alone.

    For 700 queries, one loop runs over 5 blocks of 128, and another over the last block of 60.
    A derivative computes each block again, so only one block's scores are in memory at a time.
    """
    arrays, tree = jax.tree.flatten(queries)
    length = queries.vectors.shape[-2]
    are_rows_sharded = any(jax.typeof(x).sharding.spec[-2] for x in arrays)
    if not _is_long(length, keys) or are_rows_sharded:
        return function(queries)

    # Each order of reverse mode uses up one checkpoint.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_block(rows: list[Array | None]) -> Array:
        pairs = zip(arrays, rows, strict=True)
        leaves = [x if part is None else part for x, part in pairs]
        return function(jax.tree.unflatten(tree, leaves))

    def scan(start: int, count: int, size: int) -> Array:
        def cut(x: Array) -> Array:
            rows = x[..., start : start + count * size, :]
            return jnp.moveaxis(rows.reshape(*x.shape[:-2], count, size, x.shape[-1]), -3, 0)

        blocks = [cut(x) if x.shape[-2] == length else None for x in arrays]
        y = jnp.moveaxis(lax.map(of_block, blocks), 0, -3)
        return y.reshape(*y.shape[:-3], count * size, y.shape[-1])

    count, rest = divmod(length, _BLOCK)
    whole = scan(0, count, _BLOCK)
    return jnp.concatenate([whole, scan(length - rest, 1, rest)], -2) if rest else whole


def _scores(queries: _Queries, k: Array, options: Options) -> Array:
    wide = jnp.promote_types(k.dtype, jnp.float32)
    scores = jnp.einsum("...le,...se->...ls", queries.vectors, k, preferred_element_type=wide)
    scores *= options.scale
    for mask in queries.masks:
        if mask.dtype == bool:
            scores = jnp.where(mask, scores, -jnp.inf)
        else:  # A key that -inf hides stays hidden if its score is NaN or infinite.
            scores = jnp.where(mask == -jnp.inf, 0, scores) + mask
    if options.causal:
        keys = lax.broadcasted_iota(jnp.int32, (1, k.shape[-2]), 1)
        seen = (keys <= queries.positions) | (keys >= k.shape[-2] - options.open_keys)
        scores = jnp.where(lax.expand_dims(seen, range(scores.ndim - 2)), scores, -jnp.inf)
    return scores


def _weights(queries: _Queries, k: Array, options: Options) -> Array:
    shares = _softmax(_scores(queries, k, options))
    if queries.noise is not None:
        shares = _dropped(shares, queries.noise, options.rate)
    return shares.astype(k.dtype)


def _dropped(shares: Array, noise: Noise, rate: float) -> Array:
    """As in PyTorch, a weight is dropped by multiplying it by zero, so a NaN stays."""
    if rate == 1:
        return shares * 0
    keys = lax.broadcasted_iota(jnp.uint32, shares.shape, shares.ndim - 1)
    bits = _scramble(_scramble(noise.starts + keys * np.uint32(POSITION_STEP)) ^ noise.salts)
    return shares * jnp.where(bits >= np.uint32(rate * 2**32), 1 / (1 - rate), 0)


def _scramble(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(HASH_FACTORS[0])
    x = (x ^ (x >> 13)) * np.uint32(HASH_FACTORS[1])
    return x ^ (x >> 16)


def _softmax_parts(scores: Array) -> tuple[Array, Array, Array]:
    """`exp(scores - top)`, each row's highest score `top`, and one over each row's sum."""
    top = jnp.max(scores, -1, keepdims=True, initial=np.finfo(scores.dtype).min)
    powers = jnp.exp(scores - top)
    sums = jnp.sum(powers, -1, keepdims=True)
    # A row that is not all -inf holds exp(0), so the floor changes only a sum of zero.
    return powers, top, 1 / jnp.where(sums < 1, 1, sums)


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    """Softmax over the last axis, in which a row that is all -inf gives zeros."""
    powers, _, inverse = _softmax_parts(scores)
    return powers * inverse


@_softmax.defjvp
def _softmax_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    shares, (change,) = _softmax(*primals), tangents
    return shares, shares * (change - jnp.sum(shares * change, -1, keepdims=True))
