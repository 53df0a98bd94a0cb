"""Activations of two straight lines that meet at zero, and `Threshold`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet import kernels
from pytreenet._base import gathered, widened
from pytreenet.extend import (
    Module,
    as_array,
    check_flag,
    check_int,
    check_number,
    declare_parameter,
)
from pytreenet.nn._arguments import (
    require_rng,
    warns_about_inplace,
)
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._spatial import wrong_channels_error
from pytreenet.nn.activation._shared import AcceptsInplace, as_float_array


@warns_about_inplace
def relu(input: Any, inplace: bool = False) -> jax.Array:
    """`max(x, 0)`."""
    return kernels.activate("relu", as_array(input))


@warns_about_inplace
def relu6(input: Any, inplace: bool = False) -> jax.Array:
    """`min(max(x, 0), 6)`."""
    y: jax.Array = kernels.relu(as_array(input), ceiling=6.0)
    return y


@warns_about_inplace
def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> jax.Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_float_array(input)
    return jnp.where(x > 0, x, negative_slope * x)


def prelu(input: Any, weight: Any) -> jax.Array:
    """`leaky_relu` with one slope, or one for each channel (axis 1)."""
    x, slope = as_float_array(input), jnp.atleast_1d(as_array(weight, "The weight"))
    require_rank(slope, 1, "a weight")
    if slope.size != 1 and x.shape[1:2] != slope.shape:
        raise wrong_channels_error(x, 1, slope.size, f"(N, {slope.size}, ...)")
    along_channels = [slope.size if axis == 1 else 1 for axis in range(x.ndim)]
    slope = gathered(slope).reshape(along_channels)
    return jnp.where(x > 0, x, (slope * x).astype(x.dtype))


@warns_about_inplace
def rrelu(
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
    *,
    rng: Any = None,
) -> jax.Array:
    """`nn.RReLU` as a function. In training it needs a key as `rng=`."""
    x, (lower, upper) = as_float_array(input), _check_slopes(lower, upper)
    if not check_flag(training, "training"):
        return leaky_relu(x, (lower + upper) / 2)
    key = require_rng(rng, "rrelu in training")
    slopes = jax.random.uniform(key, x.shape, widened(x).dtype, lower, upper)
    return jnp.where(x > 0, x, (slopes * x).astype(x.dtype))


@warns_about_inplace
def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> jax.Array:
    """`x` where it is above `threshold`, and `value` elsewhere."""
    x = as_float_array(input)
    return jnp.where(x <= check_number(threshold, "threshold"), check_number(value, "value"), x)


def _check_slopes(lower: Any, upper: Any) -> tuple[float, float]:
    least = check_number(lower, "lower")
    return least, check_number(upper, "upper", least)


def _filled(value: float, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """An initialiser that fills an array with `value`. Pickled layers refer to it by name."""
    return jnp.full(shape, value, dtype)


class ReLU(AcceptsInplace, init=False):
    """Replaces negative values with zero.

        y = max(x, 0)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> nn.ReLU()(jnp.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    def forward(self, input: Any) -> jax.Array:
        return relu(input)


class ReLU6(AcceptsInplace, init=False):
    """Clips values to the range from 0 to 6.

        y = min(max(x, 0), 6)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> nn.ReLU6()(jnp.array([-1.0, 2.0, 9.0])).tolist()
    [0.0, 2.0, 6.0]
    """

    def forward(self, input: Any) -> jax.Array:
        return relu6(input)


class LeakyReLU(Module):
    """Scales negative values by a fixed slope, and keeps positive values.

        y = x if x > 0 else negative_slope * x

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `negative_slope`: the factor for negative values.
    - `inplace`: accepted and ignored. The input never changes.

    >>> nn.LeakyReLU(0.25)(jnp.array([-2.0, 3.0])).tolist()
    [-0.5, 3.0]
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = check_number(negative_slope, "negative_slope")

    def forward(self, input: Any) -> jax.Array:
        return leaky_relu(input, self.negative_slope)


class PReLU(Module):
    """Scales negative values by a learned slope, and keeps positive values.

        y = x if x > 0 else weight * x

    With one slope, the input may have any shape. With one slope for each channel, the input is
    `(N, num_parameters, ...)`. The output has the input's shape.

    Arguments:

    - `num_parameters`: the number of slopes, which is 1 or the size of the input's axis 1.
    - `init`: the value at which every slope starts.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> nn.PReLU(init=0.5).init(0)(jnp.array([-2.0, 3.0])).tolist()
    [-1.0, 3.0]
    """

    weight: jax.Array

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        self.num_parameters = check_int(num_parameters, "num_parameters")
        initializer = functools.partial(_filled, check_number(init, "init"))
        self.weight = declare_parameter((num_parameters,), initializer, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        return prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class RReLU(Module):
    """Scales negative values by random slopes during training, and keeps positive values.

        y = x if x > 0 else slope * x

    In training mode each value draws its slope uniformly from `lower` to `upper`, and the call
    needs `rng=`. In evaluation mode the slope is `(lower + upper) / 2`. The output has the input's
    shape.

    Arguments:

    - `lower`, `upper`: the least and the greatest slope.
    - `inplace`: accepted and ignored. The input never changes.

    >>> nn.RReLU(0.25, 0.75).eval()(jnp.array([-2.0, 3.0])).tolist()
    [-1.0, 3.0]
    """

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        self.lower, self.upper = _check_slopes(lower, upper)

    def forward(self, input: Any) -> jax.Array:
        key = self.next_key() if self.training else None
        return rrelu(input, self.lower, self.upper, self.training, rng=key)


class Threshold(Module):
    """Replaces the values up to a threshold with one fixed value.

        y = x if x > threshold else value

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `threshold`: the greatest value that is replaced.
    - `value`: what takes its place.
    - `inplace`: accepted and ignored. The input never changes.

    >>> nn.Threshold(1.0, -5.0)(jnp.array([1.0, 2.0])).tolist()
    [-5.0, 2.0]
    """

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold = check_number(threshold, "threshold")
        self.value = check_number(value, "value")

    def forward(self, input: Any) -> jax.Array:
        return threshold(input, self.threshold, self.value)
