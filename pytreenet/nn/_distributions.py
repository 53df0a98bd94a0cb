"""Default initialisers that, unlike the closures in `jax.nn.initializers`, can be pickled."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.nn._parameters import Initializer, uniform


def normal(deviation: float) -> Initializer:
    """An initialiser that draws from a normal distribution with a mean of zero."""
    return functools.partial(_normal, deviation)


def _normal(deviation: float, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # The draw has at least 32 bits, because a 16-bit draw has few distinct values and no tails.
    draw_dtype = jnp.promote_types(dtype, jnp.float32)
    return (deviation * jax.random.normal(key, shape, draw_dtype)).astype(dtype)


def xavier_uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Draw a weight `(out, in, *kernel)` uniformly within `sqrt(6 / (fan_in + fan_out))`."""
    fan_sum = (shape[0] + shape[1]) * math.prod(shape[2:])
    return uniform(math.sqrt(6 / max(fan_sum, 1)))(key, shape, dtype)
