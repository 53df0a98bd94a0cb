"""Checks and casts that the layers share for their arguments and inputs."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe, is_array, to_jax
from pytreenet.core.precision import compute_dtype


def count(value: Any, argument: str, least: int = 1) -> int:
    """A constructor argument that must be an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an int, not {value!r}.")
    if value < least:
        raise ValueError(f"{argument} must be at least {least}, not {value}.")
    return operator.index(value)


def as_array(value: Any, name: str = "The input") -> jax.Array:
    """A JAX array from a JAX, NumPy or PyTorch array, a list or a number."""
    if isinstance(value, jax.Array):
        return value
    plain = isinstance(value, list | tuple | int | float | complex)
    if not (plain or is_array(value) or hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, not {describe(value)}.")
    return to_jax(value, name)  # type: ignore[no-any-return]


def require_rank(array: Any, rank: int, name: str) -> None:
    """Refuse a parameter with the wrong number of axes, which would otherwise broadcast."""
    if array is not None and array.ndim != rank:
        fix = "Call a stack of models under jax.vmap." if array.ndim > rank else "Reshape it."
        raise ValueError(f"Expected {name} with {rank} axes, got shape {array.shape}. {fix}")


def for_product(*arrays: Any) -> list[Any]:
    """The operands of a product or convolution in one dtype: `autocast`'s, or their common one."""
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    if compute_dtype.value is not None and jnp.issubdtype(dtype, jnp.floating):
        dtype = compute_dtype.value
    return [None if array is None else array.astype(dtype) for array in arrays]


def exempt(x: jax.Array) -> jax.Array:
    """Under `autocast`, `x` in float32, so that a softmax or a norm does not round its result."""
    return x if compute_dtype.value is None else widened(x)


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least float32, for the sums in norms, softmax and losses."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
