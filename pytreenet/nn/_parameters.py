"""The default initialisers of dense and convolutional layers, and `weight_init=`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.extend import Undrawn, complete_parameter

# An initialiser is a function of (key, shape, dtype), like those in `jax.nn.initializers`.
Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


def complete_with_fan_in(array: Any, shape: Sequence[int], fan_in: int) -> Any:
    """Give a lazy parameter its shape. If its initialiser is the default, also set the fan-in."""
    has_default = isinstance(array, Undrawn) and array.init is _fan_in_unknown
    return complete_parameter(array, shape, fan_in_uniform(fan_in) if has_default else None)


def uniform(bound: float) -> Initializer:
    """An initialiser that is uniform from `-bound` to `bound` and that can be pickled."""
    return functools.partial(_uniform, bound)


def _uniform(bound: float, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = _uniform(bound, key, (2, *shape), jnp.finfo(dtype).dtype)
        return jax.lax.complex(real, imaginary)
    # The draw has at least 32 bits, because a 16-bit draw has few distinct values and is biased.
    draw_dtype = jnp.float64 if dtype == jnp.float64 else jnp.float32
    return jax.random.uniform(key, shape, draw_dtype, -bound, bound).astype(dtype)


def fan_in_uniform(fan_in: int | None) -> Initializer:
    """The default initialiser of linear and conv layers: uniform within `1 / sqrt(fan_in)`.

    A lazy layer passes None and gets a placeholder, which `complete_with_fan_in` replaces.
    """
    if fan_in is None:
        return _fan_in_unknown
    return uniform(1 / math.sqrt(fan_in) if fan_in else 0.0)


def _fan_in_unknown(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    raise RuntimeError("This layer's input size is unknown. Use model.init(key, example_input).")


def choose_initializer(custom: Any, default: Initializer, argument: str) -> Initializer:
    """Return the user's initialiser, or else the default."""
    if custom is None:
        return default
    if not callable(custom):
        raise TypeError(
            f"{argument} must be a function of (key, shape, dtype), not {custom!r}. "
            "Use one from jax.nn.initializers."
        )
    return custom  # type: ignore[no-any-return]


def _in_jax_layout(
    init: Initializer, axes: tuple[int, int], key: jax.Array, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    """Only the undrawn layers in older pickles name this. `init` now does the same by itself."""
    kernel = [size for axis, size in enumerate(shape) if axis not in axes]
    drawn = init(key, (*kernel, shape[axes[0]], shape[axes[1]]), dtype)
    return jnp.moveaxis(drawn, (-2, -1), axes)
