"""Activations. At a kink, each has the gradient that PyTorch gives it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet import kernels
from pytreenet._base import describe, gathered, is_traced, nan_where, nearest, widened
from pytreenet.extend import (
    Module,
    as_array,
    check_choice,
    check_floating_dtype,
    check_int,
    check_number,
    declare_parameter,
    require_indices,
)
from pytreenet.nn._arguments import check_axis, resolve_axis, warns_about_inplace
from pytreenet.nn._inputs import float32_under_autocast, require_rank
from pytreenet.nn._spatial import as_floating, wrong_channels_error


def _as_float_array(input: Any, dtype: Any = None) -> jax.Array:
    x = as_array(input)
    return as_floating(x) if dtype is None else x.astype(check_floating_dtype(dtype, "dtype="))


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
    x = _as_float_array(input)
    return jnp.where(x > 0, x, negative_slope * x)


def prelu(input: Any, weight: Any) -> jax.Array:
    """`leaky_relu` with one slope, or one for each channel (axis 1)."""
    x, slope = _as_float_array(input), jnp.atleast_1d(as_array(weight, "The weight"))
    require_rank(slope, 1, "a weight")
    if slope.size != 1 and x.shape[1:2] != slope.shape:
        raise wrong_channels_error(x, 1, slope.size, f"(N, {slope.size}, ...)")
    along_channels = [slope.size if axis == 1 else 1 for axis in range(x.ndim)]
    slope = gathered(slope).reshape(along_channels)
    return jnp.where(x > 0, x, (slope * x).astype(x.dtype))


@warns_about_inplace
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> jax.Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return jax.nn.elu(_as_float_array(input), alpha)


@warns_about_inplace
def selu(input: Any, inplace: bool = False) -> jax.Array:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return jax.nn.selu(_as_float_array(input))


@warns_about_inplace
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> jax.Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    x, alpha = _as_float_array(input), _check_non_zero(alpha, "alpha")
    # The inner `where` keeps a large x from overflowing, which would make the gradient NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


def gelu(input: Any, approximate: str = "none") -> jax.Array:
    """`x * Phi(x)`, where Phi is the standard normal CDF. See `nn.GELU` for `approximate`."""
    x = _as_float_array(input)
    is_exact = _check_approximation(approximate) == "none"
    return kernels.activate("gelu" if is_exact else "gelu_tanh", widened(x)).astype(x.dtype)


@warns_about_inplace
def silu(input: Any, inplace: bool = False) -> jax.Array:
    """`x * sigmoid(x)`, also called swish."""
    return kernels.activate("silu", _as_float_array(input))


@warns_about_inplace
def mish(input: Any, inplace: bool = False) -> jax.Array:
    """`x * tanh(softplus(x))`."""
    return jax.nn.mish(_as_float_array(input))


def sigmoid(input: Any) -> jax.Array:
    """`1 / (1 + exp(-x))`."""
    return jax.nn.sigmoid(_as_float_array(input))


def logsigmoid(input: Any) -> jax.Array:
    """`log(sigmoid(x))`, without overflow."""
    return jax.nn.log_sigmoid(_as_float_array(input))


def tanh(input: Any) -> jax.Array:
    """The hyperbolic tangent."""
    return jnp.tanh(_as_float_array(input))


@warns_about_inplace
def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> jax.Array:
    """`x` clipped to `[min_val, max_val]`."""
    x = _as_float_array(input)
    low, high = _check_interval(min_val, max_val)
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@warns_about_inplace
def hardsigmoid(input: Any, inplace: bool = False) -> jax.Array:
    """`x / 6 + 1 / 2`, clipped to `[0, 1]`."""
    return (hardtanh(input, -3, 3) + 3) / 6


@warns_about_inplace
def hardswish(input: Any, inplace: bool = False) -> jax.Array:
    """`x * hardsigmoid(x)`."""
    x = _as_float_array(input)
    return x * hardsigmoid(x)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> jax.Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    x, beta = _as_float_array(input), _check_non_zero(beta, "beta")
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def softsign(input: Any) -> jax.Array:
    """`x / (1 + |x|)`."""
    return jax.nn.soft_sign(_as_float_array(input))


def glu(input: Any, dim: int = -1) -> jax.Array:
    """`a * sigmoid(b)`, where a and b are the two halves of the input along `dim`."""
    x = _as_float_array(input)
    axis = resolve_axis(x.shape, dim)
    if x.shape[axis] % 2:
        raise ValueError(f"Expected an even size along dim={dim}, got an input of shape {x.shape}.")
    return jax.nn.glu(x, axis)


def softmax(input: Any, dim: int, *, dtype: Any = None) -> jax.Array:
    """`exp(x) / sum(exp(x))` along `dim`, computed in at least float32."""
    x = float32_under_autocast(_as_float_array(input, dtype))
    return jax.nn.softmax(widened(x), resolve_axis(x.shape, dim)).astype(x.dtype)


def log_softmax(input: Any, dim: int, *, dtype: Any = None) -> jax.Array:
    """`x - log(sum(exp(x)))` along `dim`, computed in at least float32."""
    x = float32_under_autocast(_as_float_array(input, dtype))
    return jax.nn.log_softmax(widened(x), resolve_axis(x.shape, dim)).astype(x.dtype)


def one_hot(tensor: Any, num_classes: int = -1) -> jax.Array:
    """Float32 rows with a 1 at each label. By default there are `max(labels) + 1` classes.

    A label out of range raises, or under `jit` gives a row of NaN.

    >>> F.one_hot(jnp.array([2, 0])).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    labels = as_array(tensor, "The labels")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"one_hot takes integer labels, not {describe(labels)}. Use astype(int).")
    if num_classes == -1:
        if is_traced(labels) or not labels.size:
            raise ValueError("Traced or empty labels do not show their range. Pass num_classes.")
        with jax.ensure_compile_time_eval():
            num_classes = max(int(labels.max()), 0) + 1
    require_indices(labels, "label", check_int(num_classes, "num_classes"))
    rows = jax.nn.one_hot(labels.astype(int), num_classes, dtype=jnp.float32)
    return nan_where(~rows.any(-1, keepdims=True), rows)


def _check_non_zero(value: Any, argument: str) -> float:
    if check_number(value, argument) == 0:
        raise ValueError(f"{argument} must not be 0, because the formula divides by it.")
    return float(value)


def _check_interval(min_val: Any, max_val: Any) -> tuple[float, float]:
    low = check_number(min_val, "min_val")
    return low, check_number(max_val, "max_val", low)


def _check_approximation(approximate: Any) -> str:
    return check_choice(approximate, "approximate", ("none", "tanh"))


def _filled(value: float, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """An initialiser that fills an array with `value`. Pickled layers refer to it by name."""
    return jnp.full(shape, value, dtype)


def identity(input: Any) -> Any:
    return input


def last_axis_softmax(input: Any) -> jax.Array:
    return softmax(input, -1)


def last_axis_log_softmax(input: Any) -> jax.Array:
    return log_softmax(input, -1)


_ACTIVATIONS_BY_NAME: dict[str, Callable[..., Any]] = {
    "celu": celu,
    "elu": elu,
    "exponential": jnp.exp,
    "gelu": gelu,
    "glu": glu,
    "hard_sigmoid": hardsigmoid,
    "hard_silu": hardswish,
    "hard_swish": hardswish,
    "hard_tanh": hardtanh,
    "identity": identity,
    "leaky_relu": leaky_relu,
    "linear": identity,
    "log_sigmoid": logsigmoid,
    "log_softmax": last_axis_log_softmax,
    "mish": mish,
    "relu": relu,
    "relu6": relu6,
    "selu": selu,
    "sigmoid": sigmoid,
    "silu": silu,
    "softmax": last_axis_softmax,
    "softplus": softplus,
    "softsign": softsign,
    "swish": silu,
    "tanh": tanh,
}


def by_name(activation: Any) -> Callable[..., Any] | None:
    """The function that an `activation=` argument names. A callable or None passes through.

    Case and underscores do not count, so Keras's and PyTorch's spellings both work.
    """
    if isinstance(activation, type):
        name = activation.__name__
        raise TypeError(f"activation got the class {name}. Use {name}().")
    if activation is None or callable(activation):
        return activation  # type: ignore[no-any-return]
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a function, not {describe(activation)}.")
    for name, function in _ACTIVATIONS_BY_NAME.items():
        if name.replace("_", "") == activation.lower().replace("_", ""):
            return function
    suggestion = nearest(activation.lower(), _ACTIVATIONS_BY_NAME)
    raise ValueError(f"There is no activation {activation!r}.{suggestion}")


class _AcceptsInplace(Module):
    """The base of an activation whose only argument is `inplace`, which has no effect."""

    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_AcceptsInplace, init=False):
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


class ReLU6(_AcceptsInplace, init=False):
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


class SELU(_AcceptsInplace, init=False):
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
        self.alpha = _check_non_zero(alpha, "alpha")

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


class SiLU(_AcceptsInplace, init=False):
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


class Mish(_AcceptsInplace, init=False):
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

    >>> nn.Hardtanh()(jnp.array([-3.0, 0.5, 3.0])).tolist()
    [-1.0, 0.5, 1.0]
    """

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = _check_interval(min_val, max_val)

    def forward(self, input: Any) -> jax.Array:
        return hardtanh(input, self.min_val, self.max_val)


class Hardsigmoid(_AcceptsInplace, init=False):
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


class Hardswish(_AcceptsInplace, init=False):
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
        self.beta = _check_non_zero(beta, "beta")
        self.threshold = check_number(threshold, "threshold")

    def forward(self, input: Any) -> jax.Array:
        return softplus(input, self.beta, self.threshold)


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


class Softmax(Module):
    """Turns scores into probabilities that sum to 1 along one axis.

        y = exp(x) / sum(exp(x), axis=dim)

    The sum is taken in at least float32. The input may have any shape, and the output has the same
    shape.

    Arguments:

    - `dim`: the axis to sum over. It has no default.

    >>> nn.Softmax(-1)(jnp.array([0.0, 0.0, 0.0, 0.0])).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """

    def __init__(self, dim: int) -> None:
        self.dim = check_axis(dim)

    def forward(self, input: Any) -> jax.Array:
        return softmax(input, self.dim)


class LogSoftmax(Module):
    """Turns scores into log-probabilities along one axis.

        y = x - log(sum(exp(x), axis=dim))

    The sum is taken in at least float32. The input may have any shape, and the output has the same
    shape.

    Arguments:

    - `dim`: the axis to sum over. It has no default.

    >>> y = nn.LogSoftmax(-1)(jnp.array([5.0, 5.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.693, -0.693]
    """

    def __init__(self, dim: int) -> None:
        self.dim = check_axis(dim)

    def forward(self, input: Any) -> jax.Array:
        return log_softmax(input, self.dim)
