"""The default initialisers of dense and convolutional layers, and `weight_init=`."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.extend import Undrawn, complete_parameter

# A function of (key, shape, dtype), as those in `jax.nn.initializers` are.
Initializer = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


def complete(array: Any, shape: Sequence[int], fan_in: int) -> Any:
    """`complete_parameter`, where the default initialiser depends on the fan-in."""
    has_default = isinstance(array, Undrawn) and array.init is _fan_in_unknown
    return complete_parameter(array, shape, fan_in_uniform(fan_in) if has_default else None)


def uniform(bound: float) -> Initializer:
    """Uniform within plus and minus `bound`. Unlike a closure, it can be pickled."""
    return functools.partial(_uniform, bound)


def _uniform(bound: float, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = _uniform(bound, key, (2, *shape), jnp.finfo(dtype).dtype)
        return jax.lax.complex(real, imaginary)
    # Drawn in at least 32 bits: a 16-bit draw has few distinct values and a visible bias.
    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    return jax.random.uniform(key, shape, wide, -bound, bound).astype(dtype)


def fan_in_uniform(fan_in: int | None) -> Initializer:
    """PyTorch's default for linear and conv layers. With None, `complete` supplies the fan-in."""
    if fan_in is None:
        return _fan_in_unknown
    return uniform(1 / math.sqrt(fan_in) if fan_in else 0.0)


def _fan_in_unknown(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    raise RuntimeError("This layer's input size is unknown. Use model.init(key, example_input).")


def choose(
    custom: Any, default: Initializer, argument: str, axes: tuple[int, int] | None = None
) -> Initializer:
    """The user's initialiser, or else the default. For a weight, `axes` is its (in, out) axes.

    JAX's initialisers take a weight to be `(*kernel, in, out)` unless told otherwise, so on
    PyTorch's layout `he_normal()` would scale by the wrong fan. Those draw in their own layout.
    """
    if custom is None:
        return default
    if not callable(custom):
        raise TypeError(
            f"{argument} must be a function of (key, shape, dtype), not {custom!r}. "
            "Use one from jax.nn.initializers."
        )
    if axes is not None and _assumes_jax_layout(custom):
        return functools.partial(_in_jax_layout, custom, axes)
    return custom  # type: ignore[no-any-return]


def _assumes_jax_layout(init: Any) -> bool:
    if not inspect.isfunction(init) or not init.__module__.startswith("jax."):
        return False
    options = inspect.getclosurevars(init).nonlocals
    fans = options.get("in_axis"), options.get("out_axis")
    return fans == (-2, -1) or options.get("column_axis") == -1


def _in_jax_layout(
    init: Initializer, axes: tuple[int, int], key: jax.Array, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    kernel = [size for axis, size in enumerate(shape) if axis not in axes]
    drawn = init(key, (*kernel, shape[axes[0]], shape[axes[1]]), dtype)
    return jnp.moveaxis(drawn, (-2, -1), axes)
