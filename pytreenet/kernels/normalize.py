"""Norms whose statistics come from one example. Each computes in float32 or wider."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels.activations import IN_JAX, each_activation
from pytreenet.kernels.fusing import offer
from pytreenet.kernels.geometry import channels_first, channels_last
from pytreenet.kernels.llvm import group_norm as group_kernels
from pytreenet.kernels.llvm import layer_norm as layer_kernels
from pytreenet.kernels.llvm.activations import Activation
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.operation import Arrays, Operation, have_shape

_FEWEST_ELEMENTS = 1024  # XLA is as fast on a smaller input.
_SHORTEST_ROW = 8  # XLA is as fast on a shorter row, or on a smaller example of a group norm.
_LONGEST_ROW = 32_768  # A longer row would leave the cache between a kernel's passes.


@partial(jax.jit, static_argnames=("rank", "eps"))
def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, rank: int, eps: float
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last `rank` axes."""
    (y,) = _LayerNorm(rank, eps, centred=True)(*_widened(x, weight, bias))
    return y.astype(x.dtype)


@partial(jax.jit, static_argnames=("rank", "eps"))
def rms_norm(x: Array, weight: Array | None, *, rank: int, eps: float) -> Array:
    """`x / sqrt(mean(x^2) + eps) * weight`, over the last `rank` axes."""
    (y,) = _LayerNorm(rank, eps, centred=False)(*_widened(x, weight, None))
    return y.astype(x.dtype)


@dataclass(frozen=True)
class _LayerNorm(Operation):
    """A layer norm of `(x, weight, bias)`, or if it is not `centred`, an RMS norm."""

    rank: int
    eps: float
    centred: bool

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        x, weight, bias = inputs
        return (_affine(self._standardised(x)[0], weight, bias, x.ndim - self.rank),)

    def saved(self, *inputs: Any) -> tuple[Array, ...]:
        """The mean and the scale of each row, as `(*rows, 2)`."""
        _, mean, var = self._standardised(inputs[0])
        pairs = jnp.stack([mean, lax.rsqrt(var + self.eps)], -1)
        return (pairs.squeeze(range(-1 - self.rank, -1)),)

    def _standardised(self, x: Array) -> tuple[Array, Array, Array]:
        axes = tuple(range(-self.rank, 0))
        if self.centred:
            return _standardise(x, axes, self.eps)
        square = (x * x).mean(axes, keepdims=True)
        return x * lax.rsqrt(square + self.eps), jnp.zeros_like(square), square

    def suits(self, target: Target, *inputs: Any) -> bool:
        x, *affine = inputs
        row = x.shape[-self.rank :]
        fits = _SHORTEST_ROW <= math.prod(row) <= _LONGEST_ROW and have_shape(row, affine)
        return fits and x.size >= _FEWEST_ELEMENTS and super().suits(target, *inputs)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Sequence[Array]:
        options = {"rank": self.rank, "eps": self.eps, "centred": self.centred}
        y, statistics = launch(layer_kernels.layer_norm, target, *inputs, **options)
        return (y, statistics) if save else (y,)

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        (x, weight, _), (_, statistics), (dy,) = inputs, results, cotangents
        options = {"rank": self.rank, "centred": self.centred, "affine": any(wanted[1:])}
        found = launch(layer_kernels.layer_norm_grad, target, dy, x, weight, statistics, **options)
        return found if options["affine"] else [*found, None, None]


def group_norm(
    x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """Normalise each group of channels of each example of x `(N, C, *size)`.

    Gives `(y, mean, biased variance)`, with statistics of shape `(N, groups)`. An activation of y
    becomes part of the compiled kernel.
    """
    normalise = partial(_group_norm, x, weight, bias, groups=groups, eps=eps)
    y, mean, var = normalise(activation=None)
    if x.dtype == jnp.float32:
        y = offer(y, **each_activation(lambda name: normalise(activation=name)[0]))
    return y, mean, var


@partial(jax.jit, static_argnames=("groups", "eps", "activation"))
def _group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    groups: int,
    eps: float,
    activation: Activation | None,
) -> tuple[Array, Array, Array]:
    y, mean, var = _GroupNorm(groups, eps, activation)(*_widened(x, weight, bias))
    return y.astype(x.dtype), mean, var


@dataclass(frozen=True)
class _GroupNorm(Operation):
    """From `(x, weight, bias)` to `(activation(y), mean, var)`."""

    groups: int
    eps: float
    activation: Activation | None

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        x, weight, bias = inputs
        grouped = x.reshape(x.shape[0], self.groups, x.shape[1] // self.groups, *x.shape[2:])
        axes = tuple(range(2, grouped.ndim))
        y, mean, var = _standardise(grouped, axes, self.eps)
        y = _affine(y.reshape(x.shape), weight, bias, 1)
        if self.activation:
            y = IN_JAX[self.activation](y)
        return y, mean.squeeze(axes), var.squeeze(axes)

    def suits(self, target: Target, *inputs: Any) -> bool:
        x, *affine = inputs
        is_large = x.size >= _FEWEST_ELEMENTS and math.prod(x.shape[1:]) >= _SHORTEST_ROW
        return is_large and have_shape(x.shape[1:2], affine) and super().suits(target, *inputs)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Sequence[Array]:
        x, weight, bias = inputs
        options = {"groups": self.groups, "eps": self.eps, "activation": self.activation}
        kernel = group_kernels.group_norm
        y, mean, var = launch(kernel, target, channels_last(x), weight, bias, **options)
        return channels_first(y), mean, var

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        (x, weight, bias), (_, mean, var), (dy, d_mean, d_var) = inputs, results, cotangents
        images = channels_last(jnp.zeros_like(x) if dy is None else dy), channels_last(x)
        arrays = *images, weight, bias, mean, var, d_mean, d_var
        options = {"eps": self.eps, "activation": self.activation}
        dx, d_weight, d_bias = launch(group_kernels.group_norm_grad, target, *arrays, **options)
        return channels_first(dx), d_weight.sum(0), d_bias.sum(0)


@partial(jax.jit, static_argnames=("size", "alpha", "beta", "k"))
def local_response_norm(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    """`x / (k + alpha * mean(x^2))^beta`, over `size` neighbouring channels of `(N, C, *size)`."""
    wide = _wide(x)
    edges = [(0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = jnp.pad(wide * wide, edges)
    total = sum((squares[:, i : i + x.shape[1]] for i in range(1, size)), squares[:, : x.shape[1]])
    return (wide * (k + alpha / size * total) ** -beta).astype(x.dtype)


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _widened(x: Array, *others: Array | None) -> list[Array | None]:
    """x in float32 or wider, and the others in that dtype."""
    wide = _wide(x)
    return [wide, *(None if v is None else v.astype(wide.dtype) for v in others)]


def _standardise(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    """x with mean 0 and variance 1 over `axes`, and the mean and the variance that x had.

    The variance comes from the centred values, since `E[x^2] - E[x]^2` cancels far from zero.
    """
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    var = (centred * centred).mean(axes, keepdims=True)
    return centred * lax.rsqrt(var + eps), mean, var


def _affine(y: Array, weight: Array | None, bias: Array | None, axis: int) -> Array:
    """`y * weight + bias`, where the first axis of weight and bias lines up with y's `axis`."""

    def aligned(v: Array) -> Array:
        return lax.expand_dims(v, (*range(axis), *range(axis + v.ndim, y.ndim)))

    y = y if weight is None else y * aligned(weight)
    return y if bias is None else y + aligned(bias)
