"""The activations that can join the layer before them. `llvm/activations.py` has their kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from pytreenet.kernels.fusing import fused
from pytreenet.kernels.llvm.activations import Activation
from pytreenet.kernels.nans import relu
from pytreenet.kernels.origins import note_same_padding


def _gelu(z: Array) -> Array:
    # jax.nn.gelu goes through erfc, which takes twice as long as erf on a CPU.
    return 0.5 * z * (1 + lax.erf(z * math.sqrt(0.5)))


IN_JAX: dict[Activation, Callable[[Array], Array]] = {
    "relu": relu,
    "silu": jax.nn.silu,
    "gelu": _gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def activate(activation: Activation, z: Array) -> Array:
    """`activation(z)`, as a part of the kernel that made z if that kernel offers it."""
    y = fused(activation, z)
    return note_same_padding(IN_JAX[activation](z) if y is None else y, z)


def each_activation(step: Callable[[Activation], Array | None]) -> dict[str, Callable[[], Any]]:
    """The steps to `offer`, for a function that can take on any activation."""
    return {activation: partial(step, activation) for activation in IN_JAX}
