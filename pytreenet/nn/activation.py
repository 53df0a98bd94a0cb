"""Activations."""

from collections.abc import Callable
from typing import Any

import jax


def by_name(activation: Any) -> Callable[..., Any] | None:
    """The function that an `activation=` argument names. A callable or None passes through."""
    if activation is None or callable(activation):
        return activation  # type: ignore[no-any-return]
    return {"relu": jax.nn.relu, "tanh": jax.nn.tanh}[activation]
