"""Checks and casts that the layers share for their arguments and inputs."""

from typing import Any

import jax

from pytreenet._base import widened
from pytreenet.extend import autocast_dtype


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
