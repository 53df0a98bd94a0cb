"""Default initialisers that, unlike the closures in `jax.nn.initializers`, can be pickled."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.nn._parameters import Initializer, uniform


def normal(deviation: float) -> Initializer:
    return functools.partial(_normal, deviation)


def _normal(deviation: float, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    wide = jnp.promote_types(dtype, jnp.float32)  # a 16-bit draw has few values and no tails
    return (deviation * jax.random.normal(key, shape, wide)).astype(dtype)


def xavier_uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Uniform within `sqrt(6 / (fan_in + fan_out))`, for a weight `(out, in, *kernel)`."""
    fans = (shape[0] + shape[1]) * math.prod(shape[2:])
    return uniform(math.sqrt(6 / max(fans, 1)))(key, shape, dtype)
