"""PyTorch's initialisers. Each function here returns a function of `(key, shape, dtype)`.

Pass that as a layer's `weight_init=` or `bias_init=`, or as the `init=` of a `ptn.Parameter`. The
distribution is the one that `torch.nn.init` gives a tensor of the same shape. So a weight is read
as `(out, in, *kernel)`, with `fan_in = in * prod(kernel)` and `fan_out = out * prod(kernel)`.

>>> layer = nn.Conv2d(3, 8, 5, weight_init=nn.init.kaiming_normal(mode="fan_out")).init(0)
>>> round(float(layer.weight.std()), 1)  # sqrt(2 / (8 * 5 * 5))
0.1
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_array, is_traced
from pytreenet.extend import Undrawn, check_choice, check_int, check_number
from pytreenet.nn import _distributions, _parameters
from pytreenet.nn._parameters import Initializer

__all__ = [
    "calculate_gain",
    "constant",
    "dirac",
    "eye",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "sparse",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

P = ParamSpec("P")
Shape = tuple[int, ...]

_LINEAR = "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d sigmoid"
_GAINS = dict.fromkeys(_LINEAR.split(), 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}

# Float32 cannot hold the normal distribution's mass beyond this many deviations.
_FARTHEST_TAIL = 10


def _how_to_use(name: str) -> str:
    return (
        f"Pass weight_init=nn.init.{name}(...) to the layer, or give it a new weight: "
        f"layer = layer.replace(weight=nn.init.{name}(...)(key, w.shape, w.dtype))."
    )


def _factory(function: Callable[P, Initializer]) -> Callable[P, Initializer]:
    """Explain the two usual mistakes: passing the weight, and passing the factory uncalled."""

    @functools.wraps(function)
    def make(*args: P.args, **kwargs: P.kwargs) -> Initializer:
        name = function.__name__
        if len(args) > 1 and is_array(args[0]) and isinstance(args[1], tuple):
            raise TypeError(f"nn.init.{name} makes an initialiser. Call it: nn.init.{name}().")
        numbers: Any = [_as_number(value) for value in args]
        keywords: Any = {keyword: _as_number(value) for keyword, value in kwargs.items()}
        if numbers and (is_array(numbers[0]) or isinstance(numbers[0], Undrawn)):
            raise TypeError(f"nn.init.{name} takes no array. {_how_to_use(name)}")
        return function(*numbers, **keywords)

    return make


def _as_number(value: Any) -> Any:
    """An array with no axes, such as `jnp.log(2)`, as a Python number. Anything else stays."""
    is_known = isinstance(value, jax.Array | np.ndarray) and not is_traced(value)
    return value.item() if is_known and not value.ndim else value


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        message = f"module 'pytreenet.nn.init' has no attribute {name!r}"
        if name.removesuffix("_") in __all__:
            message += f", because an array cannot change in place. {_how_to_use(name[:-1])}"
        raise AttributeError(message)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's deviation that makes up for the nonlinearity after it.

    It is 1 for "linear", "sigmoid" and the convolutions, 5/3 for "tanh", `sqrt(2)` for "relu", 3/4
    for "selu", and `sqrt(2 / (1 + param**2))` for "leaky_relu", whose slope is 0.01 by default.

    >>> nn.init.calculate_gain("leaky_relu", 1.0)
    1.0
    """
    if check_choice(nonlinearity, "nonlinearity", [*_GAINS, "leaky_relu"]) in _GAINS:
        return _GAINS[nonlinearity]
    slope = 0.01 if param is None else check_number(param, "The slope of leaky_relu")
    return math.sqrt(2 / (1 + slope**2))


@_factory
def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """Uniform from `a` to `b`.

    >>> bool(nn.init.uniform(2, 3)(jax.random.key(0), (100,)).min() >= 2)
    True
    """
    a = check_number(a, "a")
    return functools.partial(_uniform, a, check_number(b, "b", a))


@_factory
def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """Normal, with this mean and this standard deviation.

    >>> round(float(nn.init.normal(5, 0.1)(jax.random.key(0), (100,)).mean()))
    5
    """
    return functools.partial(_normal, check_number(mean, "mean"), check_number(std, "std", 0))


@_factory
def trunc_normal(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Initializer:
    """Normal, without the values below `a` and above `b`.

    The limits are values, and not numbers of deviations. So `std=0.02` alone cuts off nothing.

    >>> bool(nn.init.trunc_normal(a=0.0)(jax.random.key(0), (100,)).min() >= 0)
    True
    """
    mean, std, a = check_number(mean, "mean"), check_number(std, "std", 0), check_number(a, "a")
    b = check_number(b, "b", a)
    if not std or max(a - mean, mean - b) > _FARTHEST_TAIL * std:
        raise ValueError(
            f"A normal with mean={mean} and std={std} has next to no values from a={a} to b={b}. "
            "Use a larger std, or limits around the mean."
        )
    return functools.partial(_trunc_normal, mean, std, a, b)


@_factory
def constant(val: float) -> Initializer:
    """Every element is `val`.

    >>> nn.Linear(3, 2, bias_init=nn.init.constant(0.5)).init(0).bias.tolist()
    [0.5, 0.5]
    """
    return functools.partial(_constant, check_number(val, "val"))


@_factory
def ones() -> Initializer:
    """Every element is 1.

    >>> nn.Linear(3, 2, bias_init=nn.init.ones()).init(0).bias.tolist()
    [1.0, 1.0]
    """
    return constant(1)


@_factory
def zeros() -> Initializer:
    """Every element is 0.

    >>> nn.Linear(3, 2, bias_init=nn.init.zeros()).init(0).bias.tolist()
    [0.0, 0.0]
    """
    return constant(0)


@_factory
def eye() -> Initializer:
    """The identity matrix, so that a `Linear` passes on as many of its inputs as it can.

    >>> nn.Linear(3, 2, weight_init=nn.init.eye()).init(0).weight.tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    return _eye


@_factory
def dirac(groups: int = 1) -> Initializer:
    """A 1 at the kernel's centre, so that a convolution passes on as many channels as it can.

    `groups` is that of the convolution.

    >>> nn.Conv1d(1, 1, 3, weight_init=nn.init.dirac()).init(0).weight.tolist()
    [[[0.0, 1.0, 0.0]]]
    """
    return functools.partial(_dirac, check_int(groups, "groups"))


@_factory
def xavier_uniform(gain: float = 1.0) -> Initializer:
    """Uniform within `gain * sqrt(6 / (fan_in + fan_out))` of zero (Glorot and Bengio, 2010).

    >>> bool(abs(nn.init.xavier_uniform()(jax.random.key(0), (8, 16))).max() <= 0.5)
    True
    """
    return functools.partial(_by_fan, "uniform", "fan_avg", check_number(gain, "gain", 0))


@_factory
def xavier_normal(gain: float = 1.0) -> Initializer:
    """Normal, with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`.

    >>> round(float(nn.init.xavier_normal()(jax.random.key(0), (50, 150)).std()), 2)
    0.1
    """
    return functools.partial(_by_fan, "normal", "fan_avg", check_number(gain, "gain", 0))


@_factory
def kaiming_uniform(
    a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Initializer:
    """Uniform within `gain * sqrt(3 / fan)` of zero (He, Zhang, Ren and Sun, 2015).

    The gain is `calculate_gain(nonlinearity, a)`. With `mode="fan_in"` the activations keep their
    size from layer to layer, and with "fan_out" the gradients do.

    >>> bool(abs(nn.init.kaiming_uniform()(jax.random.key(0), (8, 24))).max() <= 0.5)
    True
    """
    mode = check_choice(mode, "mode", ("fan_in", "fan_out"))
    return functools.partial(_by_fan, "uniform", mode, calculate_gain(nonlinearity, a))


@_factory
def kaiming_normal(
    a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Initializer:
    """Normal, with a deviation of `gain / sqrt(fan)`. The arguments are `kaiming_uniform`'s.

    >>> round(float(nn.init.kaiming_normal()(jax.random.key(0), (50, 200)).std()), 2)
    0.1
    """
    mode = check_choice(mode, "mode", ("fan_in", "fan_out"))
    return functools.partial(_by_fan, "normal", mode, calculate_gain(nonlinearity, a))


@_factory
def orthogonal(gain: float = 1) -> Initializer:
    """`gain` times a random matrix with orthonormal rows, or columns if it has fewer of those.

    The first axis has the rows, and all other axes together have the columns.

    >>> w = nn.init.orthogonal()(jax.random.key(0), (2, 5))
    >>> bool(jnp.allclose(w @ w.T, jnp.eye(2), atol=1e-3))
    True
    """
    return functools.partial(_orthogonal, check_number(gain, "gain"))


@_factory
def sparse(sparsity: float, std: float = 0.01) -> Initializer:
    """Normal with deviation `std`, but zero in the fraction `sparsity` of each column, rounded up.

    >>> (nn.init.sparse(0.3)(jax.random.key(0), (5, 2)) == 0).sum(0).tolist()
    [2, 2]
    """
    sparsity = check_number(sparsity, "sparsity", 0, 1)
    return functools.partial(_sparse, sparsity, check_number(std, "std", 0))


# These do the drawing. They are not closures, so that an undrawn layer can be pickled. Each draws
# in at least 32 bits and then rounds, since a 16-bit draw has few distinct values.


def _wide(dtype: Any) -> Any:
    return jnp.promote_types(dtype, jnp.float32)


def _require_axes(name: str, shape: Shape, least: int, most: float = math.inf) -> None:
    if not least <= len(shape) <= most:
        wanted = least if least == most else f"at least {least}"
        raise ValueError(
            f"{name} is for a weight with {wanted} axes, and this array has shape {tuple(shape)}. "
            "Use another initialiser for it, such as nn.init.normal()."
        )


def _uniform(a: float, b: float, key: jax.Array, shape: Shape, dtype: Any = "float32") -> jax.Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = _uniform(a, b, key, (2, *shape), jnp.finfo(dtype).dtype)
        return jax.lax.complex(real, imaginary)
    return jax.random.uniform(key, shape, _wide(dtype), a, b).astype(dtype)


def _normal(
    mean: float, std: float, key: jax.Array, shape: Shape, dtype: Any = "float32"
) -> jax.Array:
    return (mean + std * jax.random.normal(key, shape, _wide(dtype))).astype(dtype)


def _trunc_normal(
    mean: float,
    std: float,
    a: float,
    b: float,
    key: jax.Array,
    shape: Shape,
    dtype: Any = "float32",
) -> jax.Array:
    """Draw a probability between those of the limits, and take its quantile.

    `jax.random.truncated_normal` gives the lower limit itself once in 2**23 draws. With `std=0.02`
    that is a weight of 100 deviations. Here the probability is never 0 or 1.
    """
    # Floats are dense near 0 and not near 1, so limits in the upper tail are mirrored.
    sign = -1 if a > mean else 1
    low, high = sorted(math.erfc(sign * (mean - limit) / (std * 2**0.5)) / 2 for limit in (a, b))
    half_step = float(jnp.finfo(_wide(dtype)).eps) / 2
    fraction = jax.random.uniform(key, shape, _wide(dtype)) + half_step
    probability = jnp.minimum(low + (high - low) * fraction, 1 - half_step)
    return jnp.clip(mean + sign * std * jax.scipy.special.ndtri(probability), a, b).astype(dtype)


def _constant(value: float, key: jax.Array, shape: Shape, dtype: Any = "float32") -> jax.Array:
    return jnp.full(shape, value, dtype)


def _eye(key: jax.Array, shape: Shape, dtype: Any = "float32") -> jax.Array:
    _require_axes("eye", shape, 2, 2)
    return jnp.eye(shape[0], shape[1], dtype=dtype)


def _dirac(groups: int, key: jax.Array, shape: Shape, dtype: Any = "float32") -> jax.Array:
    _require_axes("dirac", shape, 3)
    outputs, inputs, *kernel = shape
    if outputs % groups:
        raise ValueError(f"dirac cannot split {outputs} channels into {groups} groups.")
    weight: Any = np.zeros(shape, dtype)
    centre = [size // 2 for size in kernel]
    weight[:, :, *centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return jnp.asarray(weight)


def _by_fan(
    kind: str, mode: str, gain: float, key: jax.Array, shape: Shape, dtype: Any = "float32"
) -> jax.Array:
    """A uniform or a normal draw with a variance of `gain**2 / fan`."""
    _require_axes("xavier" if mode == "fan_avg" else "kaiming", shape, 2)
    channels = {"fan_in": shape[1], "fan_out": shape[0], "fan_avg": (shape[0] + shape[1]) / 2}
    std = gain / math.sqrt(max(channels[mode] * math.prod(shape[2:]), 1))
    draw = _distributions.normal(std) if kind == "normal" else _parameters.uniform(3**0.5 * std)
    return draw(key, shape, jnp.dtype(dtype))


def _orthogonal(gain: float, key: jax.Array, shape: Shape, dtype: Any = "float32") -> jax.Array:
    _require_axes("orthogonal", shape, 2)
    if 0 in shape:
        return jnp.zeros(shape, dtype)
    draw = jax.nn.initializers.orthogonal(gain)
    matrix = draw(key, (shape[0], math.prod(shape[1:])), _wide(dtype))
    return matrix.reshape(shape).astype(dtype)


def _sparse(
    sparsity: float, std: float, key: jax.Array, shape: Shape, dtype: Any = "float32"
) -> jax.Array:
    _require_axes("sparse", shape, 2, 2)
    for_values, for_places = jax.random.split(key)
    is_zero = jnp.arange(shape[0])[:, None] < math.ceil(sparsity * shape[0])
    shuffled = jax.random.permutation(for_places, jnp.broadcast_to(is_zero, shape), 0, True)
    return jnp.where(shuffled, 0, _normal(0, std, for_values, shape, dtype))
