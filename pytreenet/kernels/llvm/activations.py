"""The activations that another kernel can take on, and their derivatives.

    relu       max(z, 0)
    silu       z * sigmoid(z)
    gelu       z * Phi(z), with the normal distribution's Phi
    gelu_tanh  z * sigmoid(2 u), for u = sqrt(2 / pi) * (z + 0.044715 z^3)

The error of a value is at most 1e-6 of the larger of 1 and that value. The error of a derivative
is at most 2e-6.
"""

import math
from typing import Literal

from pytreenet.kernels.llvm.functions import exp, relu, sigmoid
from pytreenet.kernels.llvm.values import Vector, where

Activation = Literal["relu", "silu", "gelu", "gelu_tanh"]

# For z >= 0, `1 - Phi(z)` is `exp(-z^2 / 2) * (c1 t + ... + c7 t^7)`, with `t = 1 / (1 + 0.36 z)`.
# These are c1 to c7, from a minimax fit on [0, 14] whose relative error is 9e-7.
_TAIL = (
    0.143713132,
    0.141771243,
    0.139725857,
    0.026531379,
    0.180979934,
    -0.179783649,
    0.0470618046,
)

# These are the factors of z and of z^3 in `2 u`.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def activate(activation: Activation | None, z: Vector) -> Vector:
    """`activation(z)`."""
    match activation:
        case "relu":
            return relu(z)
        case "silu":
            return z * sigmoid(z)
        case "gelu":
            return z * _normal_distribution(z)[0]
        case "gelu_tanh":
            return z * _tanh_gate(z)
        case None:
            return z


def pull_back(activation: Activation | None, z: Vector, dy: Vector) -> Vector:
    """`dy * activation'(z)`."""
    match activation:
        case "relu":
            return where(z <= 0.0, 0.0, dy)
        case "silu":
            gate = sigmoid(z)
            return dy * gate * (z * (1.0 - gate) + 1.0)
        case "gelu":
            cumulative, density = _normal_distribution(z)
            return dy * (z * density + cumulative)
        case "gelu_tanh":
            gate, steepness = _tanh_gate(z), z * z * (3 * _CUBIC) + _LINEAR
            return dy * (gate * (1.0 - gate) * z * steepness + gate)
        case None:
            return dy


def _normal_distribution(z: Vector) -> tuple[Vector, Vector]:
    """`Phi(z)` and its derivative, which share one exponential."""
    bell = exp(z * z * -0.5)
    t = 1.0 / (z.intrinsic("fabs") * 0.36 + 1.0)
    series = t * _TAIL[-1]
    for coefficient in reversed(_TAIL[:-1]):
        series = (series + coefficient) * t
    tail = series * bell
    return where(z > 0.0, 1.0 - tail, tail), bell * (1 / math.sqrt(2 * math.pi))


def _tanh_gate(z: Vector) -> Vector:
    return sigmoid(z * (z * z * _CUBIC + _LINEAR))
