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


def exempt(x: jax.Array) -> jax.Array:
    """Under `autocast`, `x` in float32, so that a softmax or a norm does not round its result."""
    return x if autocast_dtype() is None else widened(x)
