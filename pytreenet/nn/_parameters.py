"""Declaring a layer's weights: default initialisers, `weight_init=`, `device=` and `dtype=`."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.converting import as_placement, inexact_dtype
from pytreenet.core.fields import Declared, Initializer, Parameter, Undrawn


def declare(shape: Sequence[int | None], init: Initializer, device: Any, dtype: Any) -> jax.Array:
    """A parameter, with PyTorch's `device=` and `dtype=` arguments."""
    dtype = None if dtype is None else inexact_dtype(dtype, "dtype=")
    return placed(Parameter(shape=shape, init=init, dtype=dtype), device)


def placed(declaration: Any, device: Any) -> jax.Array:
    """A `Parameter` or `Buffer` declaration that `init` will draw on `device`."""
    if device is not None:
        undrawn = dataclasses.replace(declaration.value, placement=as_placement(device))
        declaration = Declared(undrawn, declaration.role)
    return declaration  # type: ignore[no-any-return]


def complete(array: Any, shape: Sequence[int], fan_in: int) -> Any:
    """For a lazy layer's `build`: its declaration, now that the shape and the fan-in are known.

    An array that the user has put there since, and None, pass through.
    """
    if not isinstance(array, Undrawn):
        return array
    init = fan_in_uniform(fan_in) if array.init is _fan_in_unknown else array.init
    return declare(shape, init, array.placement, array.dtype)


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
