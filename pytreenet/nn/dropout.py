"""Dropout, of single values or of whole channels."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_flag, check_key, check_number
from pytreenet.nn._arguments import warns_about_inplace
from pytreenet.nn._spatial import as_floating, require_channels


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


def _dropout(rank: int, input: Any, p: float, training: bool, rng: Any) -> jax.Array:
    """Drop whole slices over the last `rank` axes. With a rank of 0, drop single values."""
    x, p = as_array(input), check_number(p, "p", 0, 1)
    if rank:
        require_channels(x, rank)
    if not check_flag(training, "training") or p == 0:
        return x
    if rng is None:
        raise ValueError(
            "Dropout in training needs rng=. In a module, pass rng=self.next_key() and "
            "training=self.training."
        )
    return _apply_dropout(as_floating(x), check_key(rng, "rng"), p, rank)  # type: ignore[no-any-return]


@warns_about_inplace
def dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout` as a function. In training it needs a key as `rng=`."""
    return _dropout(0, input, p, training, rng)


@warns_about_inplace
def dropout1d(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout1d` as a function. In training it needs a key as `rng=`."""
    return _dropout(1, input, p, training, rng)


@warns_about_inplace
def dropout2d(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout2d` as a function. In training it needs a key as `rng=`."""
    return _dropout(2, input, p, training, rng)


@warns_about_inplace
def dropout3d(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, rng: Any = None
) -> jax.Array:
    """`nn.Dropout3d` as a function. In training it needs a key as `rng=`."""
    return _dropout(3, input, p, training, rng)


class _Dropout(Module):
    _rank: ClassVar[int]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check_number(p, "p", 0, 1)

    def forward(self, input: Any) -> jax.Array:
        key = self.next_key() if self.training and self.p else None
        return _dropout(self._rank, input, self.p, self.training, key)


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
