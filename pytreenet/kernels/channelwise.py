"""A bias or a batch norm as one operation with the activation and the max pool that follow it.

These layers do little arithmetic, so their time is that of their passes over memory. Together they
read the image once, and store only the last result. `fusing.py` tells how they find each other.
"""

import abc
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pytreenet.kernels import pool
from pytreenet.kernels.activations import IN_JAX, each_activation
from pytreenet.kernels.fusing import offer
from pytreenet.kernels.geometry import Geometry, channels_first, channels_last, per_channel
from pytreenet.kernels.llvm import channelwise as compiled
from pytreenet.kernels.llvm.activations import Activation
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.operation import Arrays, Operation, have_shape, usable_target


@dataclass(frozen=True)
class Channelwise(Operation):
    """`max_pool(activation(affine(x)))` for a channels-last x. The last two steps are optional.

    The inputs are `(x, weight, bias, mean, var, rest)`, as `llvm/channelwise.py` explains them.
    The only activation that goes with a pool is the ReLU.
    """

    eps: float = 0.0
    activation: Activation | None = None
    windows: Geometry | None = None

    @abc.abstractmethod
    def affine(self, *inputs: Any) -> Array:
        """The first step, in JAX."""

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        z = self.affine(*inputs)
        y = IN_JAX[self.activation](z) if self.activation else z
        return (y if self.windows is None else pool.plain_max(y, self.windows),)

    def suits(self, target: Target, *inputs: Any) -> bool:
        x, *parameters = inputs
        return pool.is_worth_compiling(target, x) and have_shape(x.shape[-1:], parameters)

    def saved(self, *inputs: Any) -> tuple[Array, ...]:
        """With a pool: the winning taps, and for a norm also the elements of x at those taps."""
        if self.windows is None:
            return ()
        x, _, _, _, var, _ = inputs
        z = self.affine(*inputs)
        taps, (best, source) = pool.winners(z, self.windows, (z, x))
        if self.activation:
            taps = jnp.where(best <= 0, self.windows.taps, taps)
        return (taps,) if var is None else (taps, source)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Any:
        options = {"eps": self.eps, "activation": self.activation, "g": self.windows, "save": save}
        return launch(compiled.channelwise, target, *inputs, **options)

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Arrays,
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        (x, *parameters), (y, *saved), (dy,) = inputs, results, cotangents
        _, _, _, var, rest = parameters
        # The kernel finds the activation's slope, and a norm's `dweight`, from the `source`.
        if var is None and self.activation in (None, "relu"):
            source = y if self.activation else None
        else:
            source = x if self.windows is None else saved[1]
        options = {"eps": self.eps, "activation": self.activation}
        if self.windows is not None:
            has_own_statistics = rest is not None
            arrays = dy, source, saved[0], (x if has_own_statistics else None), *parameters
            kernel = compiled.channelwise_pool_gradient
            dweight, dbias, dx = launch(kernel, target, *arrays, g=self.windows, **options)
        else:
            with_dx = wanted[0] and source is not None  # A bias alone passes dy on unchanged.
            arrays = dy, source, *parameters
            found = launch(
                compiled.channelwise_gradient, target, *arrays, with_dx=with_dx, **options
            )
            dweight, dbias, dx = found if with_dx else (*found, dy)
        return dx, dweight, dbias, None, None, None


@dataclass(frozen=True)
class _Bias(Channelwise):
    def affine(self, *inputs: Any) -> Array:
        x, _, bias, *_ = inputs
        return x + per_channel(bias, x)  # type: ignore[no-any-return]


def add_bias(x: Array, bias: Array) -> Array:
    """Add a bias to each channel of a float32 x `(N, C, *size)`."""
    return fusing_call(_Bias(), x, None, bias, None, None, None)


def has_kernels(x: Any, *parameters: Array | None) -> bool:
    """Whether a `Channelwise` operation on x `(N, C, *size)` is worth compiling."""
    target = usable_target(x, *parameters)
    return target is not None and pool.is_worth_compiling(target, x)


def fusing_call(operation: Channelwise, x: Array, *parameters: Array | None) -> Array:
    """The operation on x `(N, C, *size)`, with an offer to take on the steps that it lacks."""

    def with_activation(name: Activation) -> Array | None:
        if operation.activation or (operation.windows is not None and name != "relu"):
            return None
        return fusing_call(replace(operation, activation=name), x, *parameters)

    def with_pool(windows: Geometry) -> Array | None:
        has_room = operation.windows is None and operation.activation in (None, "relu")
        if not has_room or not pool.suits_one_pass(windows, x.shape[1]):
            return None
        return fusing_call(replace(operation, windows=windows), x, *parameters)

    y: Array = _call(operation, x, *parameters)
    if not has_kernels(x, *parameters):
        return y
    return offer(y, max_pool=with_pool, **each_activation(with_activation))


@partial(jax.jit, static_argnums=0)
def _call(operation: Channelwise, x: Array, *parameters: Array | None) -> Array:
    wide = [None if v is None else v.astype(jnp.float32) for v in parameters]
    return channels_first(operation(channels_last(x), *wide)[0])
