"""Dropout, of single values or of whole channels."""

import functools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_traced, widened
from pytreenet.extend import Module, as_array, check_flag, check_key, check_number
from pytreenet.nn._arguments import warns_about_inplace
from pytreenet.nn._spatial import as_floating, require_channels

_SATURATION = -1.7580993408473766  # the value that SELU approaches for a very negative input


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of x flips each bit of the result about half the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform 32-bit words: a hash of each element's position and of 64 bits drawn from `key`.

    On a CPU, `jax.random.bits` runs a loop of passes over whole arrays. This hash takes twenty
    integer operations for each element, which XLA fuses into the loop that applies the mask.
    """
    if math.prod(shape) >= 2**32:  # A 32-bit position would repeat.
        return jax.random.bits(key, shape, jnp.uint32)
    offset, salt = jax.random.bits(key, (2,), jnp.uint32)
    # The position is `offset + flat index * 0x9E3779B9`. That odd factor spreads neighbours apart.
    position = jnp.broadcast_to(offset, shape)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * 0x9E3779B9 % 2**32)
        position += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return _scramble(_scramble(position) ^ salt)


@functools.partial(jax.jit, static_argnames=("p", "rank"))
def _apply_dropout(x: jax.Array, key: jax.Array, p: float, rank: int) -> jax.Array:
    """As in PyTorch, a value is dropped by multiplying it by zero, so a NaN stays."""
    if p == 1:
        return x * 0
    mask_shape = x.shape[: x.ndim - rank] + (1,) * rank
    keep = _random_bits(key, mask_shape) >= np.uint32(p * 2**32)
    # The scaling is in float32, because bfloat16 rounds 1 / 0.9 by 0.2% and would bias the result.
    return (widened(x) * jnp.where(keep, 1 / (1 - p), 0)).astype(x.dtype)


class ArrayRate(NamedTuple):
    """A rate that differs among the models of a stack. It is the sum of three `terms`."""

    terms: jax.Array

    @classmethod
    def of(cls, p: jax.Array, terms: jax.Array | None = None) -> "ArrayRate":
        """The rate `p`, with the digits that it lacks if `terms` still begins with it."""
        if p.ndim or not jnp.issubdtype(p.dtype, jnp.floating):
            raise TypeError(f"A dropout rate must be one float, not {describe(p)}.")
        alone = jnp.pad(widened(p)[None], (0, 2))
        exact = alone if terms is None else jnp.where(terms[0] == p, terms, alone)
        return cls(jax.lax.stop_gradient(exact))


def rate_of(layer: Module, field: str) -> float | ArrayRate:
    """The rate in a field that the layer's class lists in `__may_differ__`."""
    p, terms = getattr(layer, field), getattr(layer, f"_{field}_terms", None)
    return check_number(p, field, 0, 1) if terms is None else ArrayRate.of(p, terms)


def _threshold(terms: jax.Array) -> jax.Array:
    """`uint32(p * 2**32)` for the sum `p` of the terms, with no float wider than theirs."""
    high, middle, low = terms * 2.0**32
    whole = jnp.minimum(jnp.floor(high), 2.0**32 - 256)  # This is the last float32 below 2**32.
    rest = (high - whole) + middle
    more = jnp.floor(rest) + jnp.floor((rest - jnp.floor(rest)) + low)
    return whole.astype(jnp.uint32) + more.astype(jnp.int32).astype(jnp.uint32)


@functools.partial(jax.jit, static_argnames="rank")
def _apply_array_rate(x: jax.Array, key: jax.Array, terms: jax.Array, rank: int) -> jax.Array:
    """`_apply_dropout`, with the same mask. A traced rate outside 0 to 1 gives NaN."""
    mask_shape = x.shape[: x.ndim - rank] + (1,) * rank
    keep = _random_bits(key, mask_shape) >= _threshold(terms)
    share = (1 - terms[0]) - terms[1] - terms[2]
    factors = jnp.where(keep & (share > 0), 1 / share, 0)
    factors = jnp.where((terms[0] >= 0) & (share >= 0), factors, jnp.nan)
    return (widened(x) * factors).astype(x.dtype)


def drop(rank: int, input: Any, p: Any, training: bool, rng: Any) -> jax.Array:
    """Drop whole slices over the last `rank` axes. With a rank of 0, drop single values."""
    x = as_array(input)
    if isinstance(p, jax.Array):
        p = ArrayRate.of(p)
    if not isinstance(p, ArrayRate):
        p = check_number(p, "p", 0, 1)
    elif not is_traced(p.terms):
        check_number(float(p.terms[0]), "p", 0, 1)
    if rank:
        require_channels(x, rank)
    if not check_flag(training, "training") or p == 0:
        return x
    if rng is None:
        raise ValueError(
            "Dropout in training needs rng=. In a module, pass rng=self.next_key() and "
            "training=self.training."
        )
    x, key = as_floating(x), check_key(rng, "rng")
    if isinstance(p, ArrayRate):
        return _apply_array_rate(x, key, p.terms, rank)  # type: ignore[no-any-return]
    return _apply_dropout(x, key, p, rank)  # type: ignore[no-any-return]


@warns_about_inplace
def dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout` as a function. In training it needs a key as `rng=`."""
    return drop(0, input, p, training, rng)


@warns_about_inplace
def dropout1d(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout1d` as a function. In training it needs a key as `rng=`."""
    return drop(1, input, p, training, rng)


@warns_about_inplace
def dropout2d(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout2d` as a function. In training it needs a key as `rng=`."""
    return drop(2, input, p, training, rng)


@warns_about_inplace
def dropout3d(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout3d` as a function. In training it needs a key as `rng=`."""
    return drop(3, input, p, training, rng)


def _drop_to_saturation(
    by_channel: bool, input: Any, p: Any, training: bool, rng: Any
) -> jax.Array:
    """Alpha dropout, of single values or of the channels on axis 1. `drop` draws the mask."""
    x = as_array(input)
    if by_channel and training and x.ndim < 2:
        raise ValueError(f"Expected an input of shape (N, channels, ...), got {x.shape}.")
    p = ArrayRate.of(p) if isinstance(p, jax.Array) else p
    ones = jnp.ones(x.shape[:2] if by_channel else x.shape, jnp.float32)
    factors = drop(0, ones, p, training, rng)
    if factors is ones:  # Nothing is dropped.
        return x
    kept = jnp.sign(jax.lax.expand_dims(factors, range(factors.ndim, x.ndim)))
    rate = p.terms[0] if isinstance(p, ArrayRate) else p
    variance = (1 - rate) * (1 + rate * _SATURATION**2)
    scale = jax.lax.rsqrt(jnp.where(variance > 0, variance, jnp.inf))
    x = as_floating(x)
    shifted = widened(x) * kept + _SATURATION * (1 - kept - rate)
    return (scale * shifted).astype(x.dtype)


@warns_about_inplace
def alpha_dropout(
    input: Any, p: float = 0.5, training: bool = False, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.AlphaDropout` as a function. It acts only with `training=True`, and then needs `rng=`."""
    return _drop_to_saturation(False, input, p, training, rng)


@warns_about_inplace
def feature_alpha_dropout(
    input: Any, p: float = 0.5, training: bool = False, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.FeatureAlphaDropout` as a function. With `training=True` it needs a key as `rng=`."""
    return _drop_to_saturation(True, input, p, training, rng)


class _Dropout(Module):
    __may_differ__: ClassVar = ("p",)
    _rank: ClassVar[int]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check_number(p, "p", 0, 1)

    def forward(self, input: Any) -> jax.Array:
        p = rate_of(self, "p")
        key = self.next_key() if self.training and p != 0 else None
        return self._drop(input, p, key)

    def _drop(self, input: Any, p: float | ArrayRate, key: jax.Array | None) -> jax.Array:
        return drop(self._rank, input, p, self.training, key)


class Dropout(_Dropout, init=False):
    """Zeroes random values during training, and scales the others to keep the expected value.

        y = 0 with probability p, and x / (1 - p) otherwise

    The input may have any shape, and the output has the same shape. In training mode the call needs
    `rng=`. In evaluation mode the input passes through.

    Arguments:

    - `p`: the probability that a value is zeroed, from 0 to 1.
    - `inplace`: accepted and ignored. The input never changes.

    >>> sorted(set(nn.Dropout(0.5)(jnp.ones(20), rng=0).tolist()))
    [0.0, 2.0]
    """

    _rank = 0


class Dropout1d(_Dropout, init=False):
    """Zeroes random channels of a sequence during training, and scales the other channels.

        y[c] = 0 with probability p, and x[c] / (1 - p) otherwise

    The input and the output are `(..., channels, length)`. Each example draws its own channels. In
    training mode the call needs `rng=`. In evaluation mode the input passes through.

    Arguments:

    - `p`: the probability that a channel is zeroed, from 0 to 1.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.Dropout1d(0.5)(jnp.ones((20, 3)), rng=0)
    >>> sorted(set(y.sum(1).tolist()))  # A channel is all zeros or all twos.
    [0.0, 6.0]
    """

    _rank = 1


class Dropout2d(_Dropout, init=False):
    """Zeroes random channels of an image during training, and scales the other channels.

        y[c] = 0 with probability p, and x[c] / (1 - p) otherwise

    The input and the output are `(..., channels, height, width)`. Each example draws its own
    channels. In training mode the call needs `rng=`. In evaluation mode the input passes through.

    Arguments:

    - `p`: the probability that a channel is zeroed, from 0 to 1.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.Dropout2d(0.5)(jnp.ones((20, 2, 2)), rng=0)
    >>> sorted(set(y.sum((1, 2)).tolist()))  # A channel is all zeros or all twos.
    [0.0, 8.0]
    """

    _rank = 2


class Dropout3d(_Dropout, init=False):
    """Zeroes random channels of a volume during training, and scales the other channels.

        y[c] = 0 with probability p, and x[c] / (1 - p) otherwise

    The input and the output are `(..., channels, depth, height, width)`. Each example draws its own
    channels. In training mode the call needs `rng=`. In evaluation mode the input passes through.

    Arguments:

    - `p`: the probability that a channel is zeroed, from 0 to 1.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.Dropout3d(0.5)(jnp.ones((20, 2, 2, 2)), rng=0)
    >>> sorted(set(y.sum((1, 2, 3)).tolist()))  # A channel is all zeros or all twos.
    [0.0, 16.0]
    """

    _rank = 3


class AlphaDropout(_Dropout, init=False):
    """The dropout for `SELU`, which keeps an input's mean of 0 and variance of 1.

        z = s with probability p, and x otherwise, where s = -1.7581 is SELU's least value
        y = (z - p * s) / sqrt((1 - p) * (1 + p * s**2))

    The input may have any shape, and the output has the same shape. In training mode the call needs
    `rng=`. In evaluation mode the input passes through. Klambauer et al., "Self-Normalizing Neural
    Networks", 2017.

    Arguments:

    - `p`: the probability that a value is dropped, from 0 to 1.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.AlphaDropout(0.5)(jnp.zeros(20), rng=0)
    >>> sorted({round(value, 3) for value in y.tolist()})
    [-0.779, 0.779]
    """

    def _drop(self, input: Any, p: float | ArrayRate, key: jax.Array | None) -> jax.Array:
        return _drop_to_saturation(False, input, p, self.training, key)


class FeatureAlphaDropout(_Dropout, init=False):
    """`AlphaDropout` of whole channels.

        z[c] = s with probability p, and x[c] otherwise, where s = -1.7581
        y = (z - p * s) / sqrt((1 - p) * (1 + p * s**2))

    The input and the output are `(N, channels, ...)`. Each example draws its own channels. In
    training mode the call needs `rng=`. In evaluation mode the input passes through.

    Arguments:

    - `p`: the probability that a channel is dropped, from 0 to 1.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.FeatureAlphaDropout(0.5)(jnp.zeros((1, 20, 10)), rng=0)
    >>> sorted({round(value, 2) for value in y[0].sum(1).tolist()})
    [-7.79, 7.79]
    """

    def _drop(self, input: Any, p: float | ArrayRate, key: jax.Array | None) -> jax.Array:
        return _drop_to_saturation(True, input, p, self.training, key)
