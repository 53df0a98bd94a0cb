"""Smooth forms of the rectifier, and the gated linear unit."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet import kernels
from pytreenet._base import widened
from pytreenet.extend import Module, check_choice, check_number
from pytreenet.nn._arguments import check_axis, resolve_axis, warns_about_inplace
from pytreenet.nn.activation._shared import AcceptsInplace, as_float_array, check_non_zero


@warns_about_inplace
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> jax.Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return jax.nn.elu(as_float_array(input), alpha)


@warns_about_inplace
def selu(input: Any, inplace: bool = False) -> jax.Array:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return jax.nn.selu(as_float_array(input))


@warns_about_inplace
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> jax.Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    x, alpha = as_float_array(input), check_non_zero(alpha, "alpha")
    # The inner `where` keeps a large x from overflowing, which would make the gradient NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


def gelu(input: Any, approximate: str = "none") -> jax.Array:
    """`x * Phi(x)`, where Phi is the standard normal CDF. See `nn.GELU` for `approximate`."""
    x = as_float_array(input)
    is_exact = _check_approximation(approximate) == "none"
    return kernels.activate("gelu" if is_exact else "gelu_tanh", widened(x)).astype(x.dtype)


@warns_about_inplace
def silu(input: Any, inplace: bool = False) -> jax.Array:
    """`x * sigmoid(x)`, also called swish."""
    return kernels.activate("silu", as_float_array(input))


@warns_about_inplace
def mish(input: Any, inplace: bool = False) -> jax.Array:
    """`x * tanh(softplus(x))`."""
    return jax.nn.mish(as_float_array(input))


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> jax.Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    x, beta = as_float_array(input), check_non_zero(beta, "beta")
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def glu(input: Any, dim: int = -1) -> jax.Array:
    """`a * sigmoid(b)`, where a and b are the two halves of the input along `dim`."""
    x = as_float_array(input)
    axis = resolve_axis(x.shape, dim)
    if x.shape[axis] % 2:
        raise ValueError(f"Expected an even size along dim={dim}, got an input of shape {x.shape}.")
    return jax.nn.glu(x, axis)


def _check_approximation(approximate: Any) -> str:
    return check_choice(approximate, "approximate", ("none", "tanh"))


class ELU(Module):
    """Keeps positive values, and bends negative values smoothly towards `-alpha`.

        y = x if x > 0 else alpha * (exp(x) - 1)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `alpha`: the scale of the negative part.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.ELU()(jnp.array([-20.0, -1.0, 2.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-1.0, -0.632, 2.0]
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = check_number(alpha, "alpha")

    def forward(self, input: Any) -> jax.Array:
        return elu(input, self.alpha)


class SELU(AcceptsInplace, init=False):
    """An `ELU` scaled so that a standard normal input keeps a mean of 0 and a variance of 1.

        y = 1.0507 * (x if x > 0 else 1.6733 * (exp(x) - 1))

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.SELU()(jnp.array([-20.0, 1.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-1.758, 1.051]
    """

    def forward(self, input: Any) -> jax.Array:
        return selu(input)


class CELU(Module):
    """An `ELU` whose slope is continuous at zero for every `alpha`.

        y = x if x > 0 else alpha * (exp(x / alpha) - 1)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `alpha`: the scale of the negative part. It must not be 0.
    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.CELU(2.0)(jnp.array([-2.0, 3.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-1.264, 3.0]
    """

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = check_non_zero(alpha, "alpha")

    def forward(self, input: Any) -> jax.Array:
        return celu(input, self.alpha)


class GELU(Module):
    """Multiplies each value by the probability that a standard normal variable is below it.

        y = x * (1 + erf(x / sqrt(2))) / 2                             # "none"
        y = x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2   # "tanh"

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `approximate`: "none" for the exact formula, or "tanh" for the approximation.

    >>> y = nn.GELU()(jnp.array([-1.0, 0.0, 1.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.159, 0.0, 0.841]
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = _check_approximation(approximate)

    def forward(self, input: Any) -> jax.Array:
        return gelu(input, self.approximate)


class SiLU(AcceptsInplace, init=False):
    """Multiplies each value by its sigmoid. This is also called swish.

        y = x * sigmoid(x)

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.SiLU()(jnp.array([-1.0, 0.0, 1.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.269, 0.0, 0.731]
    """

    def forward(self, input: Any) -> jax.Array:
        return silu(input)


class Mish(AcceptsInplace, init=False):
    """Multiplies each value by the tanh of its softplus.

        y = x * tanh(log(1 + exp(x)))

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `inplace`: accepted and ignored. The input never changes.

    >>> y = nn.Mish()(jnp.array([-1.0, 0.0, 1.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.303, 0.0, 0.865]
    """

    def forward(self, input: Any) -> jax.Array:
        return mish(input)


class Softplus(Module):
    """A smooth form of `ReLU`.

        y = x if beta * x > threshold else log(1 + exp(beta * x)) / beta

    The input may have any shape, and the output has the same shape.

    Arguments:

    - `beta`: the sharpness of the bend at zero. It must not be 0.
    - `threshold`: the value of `beta * x` above which the input passes through unchanged.

    >>> y = nn.Softplus()(jnp.array([0.0, 30.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.693, 30.0]
    """

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = check_non_zero(beta, "beta")
        self.threshold = check_number(threshold, "threshold")

    def forward(self, input: Any) -> jax.Array:
        return softplus(input, self.beta, self.threshold)


class GLU(Module):
    """Splits the input in two, and gates the first half with the second.

        a, b = split(x, 2, axis=dim)
        y = a * sigmoid(b)

    The input's size along `dim` must be even. The output has half that size there.

    Arguments:

    - `dim`: the axis to split.

    >>> y = nn.GLU()(jnp.array([4.0, 6.0, 0.0, 0.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [2.0, 3.0]
    """

    def __init__(self, dim: int = -1) -> None:
        self.dim = check_axis(dim)

    def forward(self, input: Any) -> jax.Array:
        return glu(input, self.dim)
