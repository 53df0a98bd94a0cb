"""Activations that send small values to zero."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.extend import Module, check_number
from pytreenet.nn.activation._shared import as_float_array


def hardshrink(input: Any, lambd: float = 0.5) -> jax.Array:
    """0 within `lambd` of zero, and `x` elsewhere."""
    x = as_float_array(input)
    return jnp.where(jnp.abs(x) <= check_number(lambd, "lambd"), 0, x)


def softshrink(input: Any, lambd: float = 0.5) -> jax.Array:
    """`x` moved towards zero by `lambd`, and no further than zero."""
    x, lambd = as_float_array(input), check_number(lambd, "lambd", 0)
    return jnp.where(jnp.abs(x) <= lambd, 0, x - lambd * jnp.sign(x))


def tanhshrink(input: Any) -> jax.Array:
    """`x - tanh(x)`."""
    x = as_float_array(input)
    # The two terms nearly cancel for a small x, so 16 bits would leave no correct digit.
    return (widened(x) - jnp.tanh(widened(x))).astype(x.dtype)


class Hardshrink(Module):
    """Replaces the values near zero with zero.

        y = x if abs(x) > lambd else 0

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `lambd`: the greatest magnitude that is replaced.

    >>> nn.Hardshrink()(jnp.array([-2.0, 0.5, 0.75])).tolist()
    [-2.0, 0.0, 0.75]
    """

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = check_number(lambd, "lambd")

    def forward(self, input: Any) -> jax.Array:
        return hardshrink(input, self.lambd)


class Softshrink(Module):
    """Moves each value towards zero by a fixed amount.

        y = sign(x) * max(abs(x) - lambd, 0)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `lambd`: the amount, at least 0.

    >>> nn.Softshrink()(jnp.array([-2.0, 0.5, 0.75])).tolist()
    [-1.5, 0.0, 0.25]
    """

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = check_number(lambd, "lambd", 0)

    def forward(self, input: Any) -> jax.Array:
        return softshrink(input, self.lambd)


class Tanhshrink(Module, init=False):
    """A smooth form of `Softshrink`.

        y = x - tanh(x)

    The input may have any shape, and the output has the same shape.

    It takes no arguments.

    >>> nn.Tanhshrink()(jnp.array([0.0, 20.0])).tolist()
    [0.0, 19.0]
    """

    def forward(self, input: Any) -> jax.Array:
        return tanhshrink(input)
