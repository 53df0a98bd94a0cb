"""Norms that keep no statistics and do the same in training and evaluation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import ones, zeros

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
from pytreenet.nn._arguments import axes_to_reduce
from pytreenet.nn._inputs import float32_under_autocast, require_rank
from pytreenet.nn._spatial import as_floating, wrong_channels_error
from pytreenet.nn.distance import p_norm

Shape = int | Sequence[int]


def as_norm_input(input: Any) -> jax.Array:
    """Convert a norm's input to real floats.

    A complex input is refused: the norms square values, which is not a complex value's magnitude.
    """
    x = float32_under_autocast(as_floating(as_array(input)))
    if jnp.iscomplexobj(x):
        raise TypeError(f"Expected a real input, got {x.dtype}. Normalise its two parts apart.")
    return x


def check_shapes(shape: tuple[int, ...], **arrays: Any) -> list[Any]:
    """Return the arrays in order, gathered if sharded. Each must be None or have this shape."""
    checked = []
    for name, given in arrays.items():
        array = None if given is None else as_array(given, name)
        require_rank(array, len(shape), name)
        if array is not None and array.shape != shape:
            raise ValueError(f"Expected {name} of shape {shape}, got {array.shape}.")
        checked.append(array)
    return [gathered(array) for array in checked]


def declare_affine(
    shape: tuple[int, ...], affine: bool, bias: bool, device: Any, dtype: Any
) -> tuple[jax.Array | None, jax.Array | None]:
    """Declare a norm's weight and bias, which start as ones and zeros. An absent array is None."""
    has_bias = check_flag(bias, "bias") and affine
    shift = declare_parameter(shape, zeros, device, dtype) if has_bias else None
    scale = declare_parameter(shape, ones, device, dtype) if affine else None
    return scale, shift


def _check_normalized_shape(shape: Shape) -> tuple[int, ...]:
    given = shape if isinstance(shape, Sequence) else (shape,)
    if not given:
        raise ValueError("normalized_shape must hold at least one size.")
    return tuple(check_int(size, "normalized_shape") for size in given)


def _check_trailing_axes(input: Any, normalized_shape: Shape) -> tuple[jax.Array, tuple[int, ...]]:
    x, shape = as_norm_input(input), _check_normalized_shape(normalized_shape)
    if x.shape[-len(shape) :] != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"Expected an input of shape (..., {expected}), got {x.shape}.")
    return x, shape


def layer_norm(
    input: Any, normalized_shape: Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> jax.Array:
    """`nn.LayerNorm` with a given weight and bias."""
    x, shape = _check_trailing_axes(input, normalized_shape)
    affine = check_shapes(shape, weight=weight, bias=bias)
    y: jax.Array = kernels.layer_norm(x, *affine, rank=len(shape), eps=check_number(eps, "eps", 0))
    return y


def rms_norm(
    input: Any, normalized_shape: Shape, weight: Any = None, eps: float | None = None
) -> jax.Array:
    """`nn.RMSNorm` with a given weight."""
    x, shape = _check_trailing_axes(input, normalized_shape)
    if eps is None:
        eps = float(np.finfo(jnp.promote_types(x.dtype, jnp.float32)).eps)
    (weight,) = check_shapes(shape, weight=weight)
    y: jax.Array = kernels.rms_norm(x, weight, rank=len(shape), eps=check_number(eps, "eps", 0))
    return y


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> jax.Array:
    """`nn.GroupNorm` with a given weight and bias."""
    x, groups = as_norm_input(input), check_int(num_groups, "num_groups")
    if x.ndim < 2 or x.shape[1] % groups:
        raise ValueError(
            f"Expected an input of shape (N, channels, ...) whose channels are a multiple of "
            f"num_groups={groups}, got {x.shape}."
        )
    affine = check_shapes(x.shape[1:2], weight=weight, bias=bias)
    y: jax.Array = kernels.group_norm(x, *affine, groups=groups, eps=check_number(eps, "eps", 0))[0]
    return y


def local_response_norm(
    input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> jax.Array:
    """`nn.LocalResponseNorm` as a function."""
    x = as_norm_input(input)
    if x.ndim < 3:
        raise ValueError(f"Expected an input of shape (N, channels, length, ...), got {x.shape}.")
    options = {
        "alpha": check_number(alpha, "alpha"),
        "beta": check_number(beta, "beta"),
        "k": check_number(k, "k"),
    }
    y: jax.Array = kernels.local_response_norm(x, size=check_int(size, "size"), **options)
    return y


def normalize(
    input: Any, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12
) -> jax.Array:
    """`x / max(norm(x, p), eps)` along `dim`. A vector of zeros has a finite gradient.

    >>> F.normalize(jnp.array([[1.0, 3.0]]), p=1).tolist()
    [[0.25, 0.75]]
    """
    x, eps = float32_under_autocast(as_floating(as_array(input))), check_number(eps, "eps", 0)
    dims = dim if isinstance(dim, Sequence) else (dim,)
    axes = [axis for each in dims for axis in axes_to_reduce(x.shape, each)]
    wide = widened(x)
    norm = p_norm(wide, check_number(p, "p"), axes)
    return (wide / jnp.where(norm < eps, eps, norm)).astype(x.dtype)


class LayerNorm(Module):
    """Normalises each example over its last axes.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(..., *normalized_shape)`, and the weight and the bias have the
    shape `normalized_shape`. The variance is the biased one. Ba, Kiros and Hinton, "Layer
    Normalization", 2016.

    Arguments:

    - `normalized_shape`: the sizes of the last axes, or an int for the last axis alone.
    - `eps`: a small number that is added to the variance.
    - `elementwise_affine`: whether the layer has a `weight` and a `bias`, which start as ones and
      zeros.
    - `bias`: whether an affine layer has a bias.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> y = nn.LayerNorm(2).init(0)(jnp.array([3.0, 7.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-1.0, 1.0]
    """

    weight: jax.Array | None
    bias: jax.Array | None

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = _check_normalized_shape(normalized_shape)
        self.eps = check_number(eps, "eps", 0)
        self.elementwise_affine = check_flag(elementwise_affine, "elementwise_affine")
        self.weight, self.bias = declare_affine(shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, {options}, bias={self.bias is not None}"


class RMSNorm(Module):
    """Divides each example by its root mean square over the last axes.

        y = x / sqrt(mean(x**2) + eps) * weight

    The input and the output are `(..., *normalized_shape)`, and the weight has the shape
    `normalized_shape`. Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.

    Arguments:

    - `normalized_shape`: the sizes of the last axes, or an int for the last axis alone.
    - `eps`: a small number that is added to the mean square. None means the machine epsilon of
      float32, or of float64 for a float64 input.
    - `elementwise_affine`: whether the layer has a `weight`, which starts as ones.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> y = nn.RMSNorm(2).init(0)(jnp.array([1.0, 7.0]))  # The root mean square is 5.
    >>> [round(value, 3) for value in y.tolist()]
    [0.2, 1.4]
    """

    weight: jax.Array | None

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = _check_normalized_shape(normalized_shape)
        self.eps = None if eps is None else check_number(eps, "eps", 0)
        self.elementwise_affine = check_flag(elementwise_affine, "elementwise_affine")
        self.weight, _ = declare_affine(shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, {options}"


class GroupNorm(Module):
    """Normalises each group of channels of each example, over those channels and all positions.

        y = (x - mean) / sqrt(var + eps) * weight + bias

    The input and the output are `(N, num_channels, ...)`. The weight and the bias have one value
    for each channel. The variance is the biased one. Wu and He, "Group Normalization", 2018.

    Arguments:

    - `num_groups`: the number of groups of consecutive channels. It must divide `num_channels`.
    - `num_channels`: the size of the input's axis 1.
    - `eps`: a small number that is added to the variance.
    - `affine`: whether the layer has a `weight` and a `bias`, which start as ones and zeros.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.
    - `bias`: whether an affine layer has a bias.

    >>> y = nn.GroupNorm(2, 4).init(0)(jnp.array([[3.0, 7.0, 50.0, 10.0]]))
    >>> [round(value, 3) for value in y[0].tolist()]
    [-1.0, 1.0, 1.0, -1.0]
    """

    weight: jax.Array | None
    bias: jax.Array | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = check_int(num_groups, "num_groups")
        self.num_channels = check_int(num_channels, "num_channels")
        if num_channels % num_groups:
            raise ValueError(
                f"num_channels must be a multiple of num_groups={num_groups}, not {num_channels}."
            )
        self.eps = check_number(eps, "eps", 0)
        self.affine = check_flag(affine, "affine")
        self.weight, self.bias = declare_affine((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        if x.shape[1:2] != (self.num_channels,):
            raise wrong_channels_error(x, 1, self.num_channels, f"(N, {self.num_channels}, ...)")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, {options}"


class LocalResponseNorm(Module):
    """Damps each value by the squares of the values in the neighbouring channels.

        y[c] = x[c] / (k + alpha * sum(x[j]**2) / size) ** beta

    `j` runs over the channels from `c - size // 2` to `c + (size - 1) // 2`, and channels beyond
    either end count as zeros. The input and the output are `(N, channels, length, ...)`.
    Krizhevsky, Sutskever and Hinton, 2012.

    Arguments:

    - `size`: the number of channels in a neighbourhood.
    - `alpha`: the factor on the mean square.
    - `beta`: the exponent of the divisor.
    - `k`: the constant in the divisor.

    >>> layer = nn.LocalResponseNorm(2, alpha=2.0, beta=0.5, k=0.0)
    >>> y = layer(jnp.array([[[3.0], [4.0]]]))  # The divisors are 3 and 5.
    >>> [round(value, 3) for value in y.ravel().tolist()]
    [1.0, 0.8]
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size = check_int(size, "size")
        self.alpha = check_number(alpha, "alpha")
        self.beta = check_number(beta, "beta")
        self.k = check_number(k, "k")

    def forward(self, input: Any) -> jax.Array:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)
