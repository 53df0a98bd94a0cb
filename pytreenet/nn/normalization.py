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
from pytreenet.nn._arguments import axis_of
from pytreenet.nn._inputs import exempt, require_rank
from pytreenet.nn._spatial import floating, wrong_channels

Shape = int | Sequence[int]


def real_input(input: Any) -> jax.Array:
    """A norm's input. The formulas here square values, which is not a complex one's magnitude."""
    x = exempt(floating(as_array(input)))
    if jnp.iscomplexobj(x):
        raise TypeError(f"Expected a real input, got {x.dtype}. Normalise its two parts apart.")
    return x


def shaped(shape: tuple[int, ...], **arrays: Any) -> list[Any]:
    """The arrays, each of which must be None or have exactly this shape."""
    given = {name: v if v is None else as_array(v, name) for name, v in arrays.items()}
    for name, array in given.items():
        require_rank(array, len(shape), name)
        if array is not None and array.shape != shape:
            raise ValueError(f"Expected {name} of shape {shape}, got {array.shape}.")
    return [*map(gathered, given.values())]


def scale_and_shift(
    shape: tuple[int, ...], affine: bool, bias: bool, device: Any, dtype: Any
) -> tuple[jax.Array | None, jax.Array | None]:
    """A norm's weight and bias, which start as ones and zeros."""
    shift = (
        declare_parameter(shape, zeros, device, dtype)
        if check_flag(bias, "bias") and affine
        else None
    )
    return declare_parameter(shape, ones, device, dtype) if affine else None, shift


def _normalized_shape(shape: Shape) -> tuple[int, ...]:
    given = shape if isinstance(shape, Sequence) else (shape,)
    if not given:
        raise ValueError("normalized_shape must hold at least one size.")
    return tuple(check_int(size, "normalized_shape") for size in given)


def _trailing(input: Any, normalized_shape: Shape) -> tuple[jax.Array, tuple[int, ...]]:
    x, shape = real_input(input), _normalized_shape(normalized_shape)
    if x.shape[-len(shape) :] != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"Expected an input of shape (..., {expected}), got {x.shape}.")
    return x, shape


def layer_norm(
    input: Any, normalized_shape: Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> jax.Array:
    """`nn.LayerNorm` with a given weight and bias."""
    x, shape = _trailing(input, normalized_shape)
    affine = shaped(shape, weight=weight, bias=bias)
    y: jax.Array = kernels.layer_norm(x, *affine, rank=len(shape), eps=check_number(eps, "eps", 0))
    return y


def rms_norm(
    input: Any, normalized_shape: Shape, weight: Any = None, eps: float | None = None
) -> jax.Array:
    """`nn.RMSNorm` with a given weight."""
    x, shape = _trailing(input, normalized_shape)
    if eps is None:
        eps = float(np.finfo(jnp.promote_types(x.dtype, jnp.float32)).eps)
    (weight,) = shaped(shape, weight=weight)
    y: jax.Array = kernels.rms_norm(x, weight, rank=len(shape), eps=check_number(eps, "eps", 0))
    return y


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> jax.Array:
    """`nn.GroupNorm` with a given weight and bias."""
    x, groups = real_input(input), check_int(num_groups, "num_groups")
    if x.ndim < 2 or x.shape[1] % groups:
        raise ValueError(
            f"Expected an input of shape (N, channels, ...) whose channels are a multiple of "
            f"num_groups={groups}, got {x.shape}."
        )
    affine = shaped(x.shape[1:2], weight=weight, bias=bias)
    y: jax.Array = kernels.group_norm(x, *affine, groups=groups, eps=check_number(eps, "eps", 0))[0]
    return y


def local_response_norm(
    input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> jax.Array:
    """`nn.LocalResponseNorm` as a function."""
    x = real_input(input)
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
    x, eps = exempt(floating(as_array(input))), check_number(eps, "eps", 0)
    if check_number(p, "p") <= 0:
        raise ValueError(f"p must be positive, not {p}.")
    axes = [axis_of(x.shape, d) for d in (dim if isinstance(dim, Sequence) else (dim,))]
    wide = widened(x)
    # Zeros are set aside before each power, whose slope there would make the gradient NaN.
    size = jnp.abs(jnp.where(wide == 0, 1, wide))
    if p == jnp.inf:
        norm = jnp.where(wide == 0, 0, size).max(axes, keepdims=True)
    else:
        total = jnp.where(wide == 0, 0, size * size if p == 2 else size**p).sum(axes, keepdims=True)
        safe = jnp.where(total == 0, 1, total)
        norm = jnp.where(total == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))
    return (wide / jnp.where(norm < eps, eps, norm)).astype(x.dtype)


class LayerNorm(Module):
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last axes: `normalized_shape`.

    The variance is the biased one. Ba, Kiros and Hinton, "Layer Normalization", 2016.

    >>> nn.LayerNorm(2, eps=0).init(0)(jnp.array([3.0, 7.0])).round(3).tolist()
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
        self.normalized_shape = shape = _normalized_shape(normalized_shape)
        self.eps = check_number(eps, "eps", 0)
        self.elementwise_affine = check_flag(elementwise_affine, "elementwise_affine")
        self.weight, self.bias = scale_and_shift(shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, {options}, bias={self.bias is not None}"


class RMSNorm(Module):
    """`x / sqrt(mean(x^2) + eps) * weight`, over the last axes: `normalized_shape`.

    `eps` defaults to the machine epsilon of float32, or of float64 for such an input.
    Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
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
        self.normalized_shape = shape = _normalized_shape(normalized_shape)
        self.eps = None if eps is None else check_number(eps, "eps", 0)
        self.elementwise_affine = check_flag(elementwise_affine, "elementwise_affine")
        self.weight, _ = scale_and_shift(shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, {options}"


class GroupNorm(Module):
    """Normalises each group of channels of each example of `(N, num_channels, ...)`.

    `(x - mean) / sqrt(var + eps) * weight + bias`, with a weight and a bias for each channel.
    Wu and He, "Group Normalization", 2018.

    >>> nn.GroupNorm(2, 6).init(0)(jnp.ones((4, 6, 5, 3))).shape
    (4, 6, 5, 3)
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
        self.eps, self.affine = check_number(eps, "eps", 0), check_flag(affine, "affine")
        self.weight, self.bias = scale_and_shift((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        if x.shape[1:2] != (self.num_channels,):
            raise wrong_channels(x, 1, self.num_channels, f"(N, {self.num_channels}, ...)")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, {options}"


class LocalResponseNorm(Module):
    """`x / (k + alpha * mean(x^2))^beta`, over `size` neighbouring channels of `(N, C, ...)`.

    Channels beyond either end count as zeros. Krizhevsky, Sutskever and Hinton, 2012.
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size = check_int(size, "size")
        self.alpha, self.beta, self.k = (
            check_number(alpha, "alpha"),
            check_number(beta, "beta"),
            check_number(k, "k"),
        )

    def forward(self, input: Any) -> jax.Array:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)
