"""The sigmoid, tanh, and their relatives."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.extend import Module, check_number
from pytreenet.nn._arguments import warns_about_inplace
from pytreenet.nn.activation._shared import AcceptsInplace, as_float_array


def sigmoid(input: Any) -> jax.Array:
    """`1 / (1 + exp(-x))`."""
    return jax.nn.sigmoid(as_float_array(input))


def logsigmoid(input: Any) -> jax.Array:
    """`log(sigmoid(x))`, without overflow."""
    return jax.nn.log_sigmoid(as_float_array(input))


def tanh(input: Any) -> jax.Array:
    """The hyperbolic tangent."""
    return jnp.tanh(as_float_array(input))


@warns_about_inplace
def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> jax.Array:
    """`x` clipped to `[min_val, max_val]`."""
    x = as_float_array(input)
    low, high = _check_interval(min_val, max_val)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@warns_about_inplace
def hardsigmoid(input: Any, inplace: bool = False) -> jax.Array:
    """`x / 6 + 1 / 2`, clipped to `[0, 1]`."""
    return (hardtanh(input, -3, 3) + 3) / 6


@warns_about_inplace
def hardswish(input: Any, inplace: bool = False) -> jax.Array:
    """`x * hardsigmoid(x)`."""
    x = as_float_array(input)
    return x * hardsigmoid(x)


def softsign(input: Any) -> jax.Array:
    """`x / (1 + |x|)`."""
    return jax.nn.soft_sign(as_float_array(input))


def _check_interval(min_val: Any, max_val: Any) -> tuple[float, float]:
    low = check_number(min_val, "min_val")
    return low, check_number(max_val, "max_val", low)


class Sigmoid(Module, init=False):
    """Squashes values into the range from 0 to 1.

        y = 1 / (1 + exp(-x))

    The input may have any shape, and the output has the same shape.

    It takes no arguments.

    >>> y = nn.Sigmoid()(jnp.array([-1.0, 0.0, 1.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.269, 0.5, 0.731]
    """

    def forward(self, input: Any) -> jax.Array:
        return sigmoid(input)


class LogSigmoid(Module, init=False):
    """Takes the logarithm of the sigmoid, without overflow for large negative values.

        y = -log(1 + exp(-x))

    The input may have any shape, and the output has the same shape.

    It takes no arguments.

    >>> y = nn.LogSigmoid()(jnp.array([-200.0, 0.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-200.0, -0.693]
    """

    def forward(self, input: Any) -> jax.Array:
        return logsigmoid(input)


class Tanh(Module, init=False):
    """Squashes values into the range from -1 to 1.

        y = (exp(x) - exp(-x)) / (exp(x) + exp(-x))

    The input may have any shape, and the output has the same shape.

    It takes no arguments.

    >>> y = nn.Tanh()(jnp.array([-1.0, 0.0, 20.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.762, 0.0, 1.0]
    """

    def forward(self, input: Any) -> jax.Array:
        return tanh(input)


class Hardtanh(Module):
    """Clips values to a range.

        y = min(max(x, min_val), max_val)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `min_val`, `max_val`: the two ends of the range. `max_val` must be at least `min_val`.
    - `inplace`: accepted and ignored. The input never changes.
    - `min_value`, `max_value`: older names of the two ends, which PyTorch deprecates.

    >>> nn.Hardtanh()(jnp.array([-3.0, 0.5, 3.0])).tolist()
    [-1.0, 0.5, 1.0]
    """

    def __init__(
        self,
        min_val: float = -1.0,
        max_val: float = 1.0,
        inplace: bool = False,
        min_value: float | None = None,
        max_value: float | None = None,
    ) -> None:
        min_val = min_val if min_value is None else min_value
        max_val = max_val if max_value is None else max_value
        self.min_val, self.max_val = _check_interval(min_val, max_val)

    def forward(self, input: Any) -> jax.Array:
        return hardtanh(input, self.min_val, self.max_val)


class Hardsigmoid(AcceptsInplace, init=False):
    """Approximates the sigmoid with three straight lines.

        y = min(max(x / 6 + 1 / 2, 0), 1)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.Hardsigmoid()(jnp.array([-4.0, 1.5, 4.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.0, 0.75, 1.0]
    """

    def forward(self, input: Any) -> jax.Array:
        return hardsigmoid(input)


class Hardswish(AcceptsInplace, init=False):
    """Approximates `SiLU`, with `Hardsigmoid` in place of the sigmoid.

        y = x * min(max(x / 6 + 1 / 2, 0), 1)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.Hardswish()(jnp.array([-1.5, 1.5, 4.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.375, 1.125, 4.0]
    """

    def forward(self, input: Any) -> jax.Array:
        return hardswish(input)


class Softsign(Module, init=False):
    """Squashes values into the range from -1 to 1, more gently than `Tanh`.

        y = x / (1 + abs(x))

    The input may have any shape, and the output has the same shape.

    It takes no arguments.

    >>> y = nn.Softsign()(jnp.array([-1.0, 3.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.5, 0.75]
    """

    def forward(self, input: Any) -> jax.Array:
        return softsign(input)
