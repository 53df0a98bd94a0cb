"""Checks and casts that the layers share for their arguments and inputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_traced, widened
from pytreenet.extend import as_array, autocast_dtype


def require_rank(array: Any, rank: int, name: str) -> None:
    """Refuse a parameter with the wrong number of axes, which would otherwise broadcast."""
    if array is not None and array.ndim != rank:
        fix = "Call a stack of models under jax.vmap." if array.ndim > rank else "Reshape it."
        raise ValueError(f"Expected {name} with {rank} axes, got shape {array.shape}. {fix}")


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether an array of `shape` broadcasts to `target` without making `target` any larger."""
    if len(shape) > len(target):
        return False
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return all(size in (1, target_size) for size, target_size in sizes)


def float32_under_autocast(x: jax.Array) -> jax.Array:
    """Widen `x` to float32 under `autocast`, so that a softmax or a norm keeps its precision."""
    return x if autocast_dtype() is None else widened(x)


def with_equal_ranks(*arrays: jax.Array) -> list[jax.Array]:
    """The arrays with leading axes of length one added, as broadcasting would add them."""
    rank = max(array.ndim for array in arrays)
    return [jax.lax.expand_dims(array, range(rank - array.ndim)) for array in arrays]


def known_array(value: Any, name: str) -> Any:
    """`value` as a NumPy array, which can be read also under `jit`, unless it is traced."""
    with jax.ensure_compile_time_eval():
        array = as_array(value, name)
    return array if is_traced(array) else np.asarray(array)


def require_values(values: Any, is_bad: Callable[[Any], Any], name: str, rule: str) -> Any:
    """Raise if `is_bad` holds for one of the values. `rule` completes "each value must be ...".

    Traced values cannot raise. So this returns where they are bad, and the caller gives NaN there.
    """
    array = known_array(values, name)
    bad = is_bad(array)
    if not is_traced(bad) and bad.any():
        # Under `jax.grad`, a known value is still in a tracer.
        first = (jax.lax.stop_gradient(array) if is_traced(array) else array)[bad][0]
        raise ValueError(f"{name} holds {first!s}, but each value must be {rule}")
    return bad


def known_integers(value: Any, name: str) -> Any:
    """`known_array`, for lengths, labels and offsets. They come back signed."""
    array = known_array(value, name)
    if 0 not in array.shape and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {describe(array)}. Use astype(int).")
    return array.astype(jax.dtypes.canonicalize_dtype(int))


def namespace_of(*arrays: Any) -> Any:
    """NumPy if all of the arrays are known, so that a result is known too, and else `jax.numpy`."""
    return jnp if any(map(is_traced, arrays)) else np
