"""Elementwise primitives that ONNX has no operator for, written with those that it has."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pytreenet.interop.exporting.translation.interpreter import composite


@composite("shift_right_arithmetic")
def _shift_with_sign(x: Array, by: Array) -> Array:
    sign = lax.shift_right_logical(x, lax.full_like(x, 8 * x.dtype.itemsize - 1))
    return lax.shift_right_logical(x ^ -sign, by) ^ -sign


@composite("integer_pow")
def _integer_power(x: Array, *, y: int, **_: Any) -> Array:
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_power(x, y=y // 2)
    return root * root * x if y % 2 else root * root


@composite("square")
def _square(x: Array, **_: Any) -> Array:
    return x * x


@composite("one_minus_square")
def _one_minus_square(x: Array, **_: Any) -> Array:
    return (1 - x) * (1 + x)


@composite("is_finite")
def _is_finite(x: Array, **_: Any) -> Array:
    return abs(x) < np.inf


@composite("exp2")
def _exp2(x: Array, **_: Any) -> Array:
    return lax.pow(jnp.full_like(x, 2), x)


@composite("log2")
def _log2(x: Array, **_: Any) -> Array:
    return jnp.log(x) / math.log(2)


@composite("fma", "fmuladd")
def _multiply_and_add(x: Array, y: Array, z: Array, **_: Any) -> Array:
    return x * y + z


@composite("polynomial")
def _polynomial(x: Array, *factors: Array, **_: Any) -> Array:
    """`factors[0] + factors[1] * x + ...`"""
    return functools.reduce(lambda total, f: total * x + f, factors[::-1]) + jnp.zeros_like(x)


@composite("sinpi")
def _sin_pi(x: Array, **_: Any) -> Array:
    return jnp.sin(np.pi * lax.rem(x, jnp.full_like(x, 2)))


@composite("cospi")
def _cos_pi(x: Array, **_: Any) -> Array:
    return jnp.cos(np.pi * lax.rem(x, jnp.full_like(x, 2)))


@composite("cbrt")
def _cube_root(x: Array, **_: Any) -> Array:
    return lax.sign(x) * abs(x) ** (1 / 3)


@composite("expm1")
def _expm1(x: Array, **_: Any) -> Array:
    """Near zero the difference would cancel, so the series takes its place there."""
    return jnp.where(
        abs(x) < 0.1, _series(x, [1 / math.factorial(n) for n in range(1, 10)]), jnp.exp(x) - 1
    )


@composite("log1p")
def _log1p(x: Array, **_: Any) -> Array:
    return jnp.where(
        abs(x) < 0.1, _series(x, [-((-1) ** n) / n for n in range(1, 16)]), jnp.log(1 + x)
    )


def _series(x: Array, factors: list[float]) -> Array:
    """`factors[0] * x + factors[1] * x**2 + ...`, with as many terms as matter for `|x| < 0.1`."""
    total = jnp.zeros((), x.dtype)
    for factor in reversed(factors if x.dtype.itemsize > 4 else factors[:7]):
        total = (total + factor) * x
    return total


@composite("erfc")
def _erfc(x: Array, **_: Any) -> Array:
    """`1 - erf(x)` loses all its digits as x grows, so a continued fraction takes over at 2."""
    large = jnp.maximum(x, 2)
    fraction = large
    for n in range(12, 0, -1):
        fraction = large + (n / 2) / fraction
    return jnp.where(x < 2, 1 - lax.erf(x), jnp.exp(-x * x) / (math.sqrt(math.pi) * fraction))


@composite("atan2")
def _atan2(y: Array, x: Array, **_: Any) -> Array:
    slope = jnp.where(y == 0, 0, y / x)
    slope = jnp.where(jnp.isinf(x) & jnp.isinf(y), lax.sign(x) * lax.sign(y), slope)
    half_turn = jnp.where(is_negative(y), -np.pi, np.pi)
    return (
        jnp.arctan(slope) + jnp.where(is_negative(x), half_turn, 0) + jnp.where(jnp.isnan(x), x, 0)
    )


def is_negative(x: Array) -> Array:
    """`jnp.signbit` without a look at the bits. It is true for -0.0."""
    return (x < 0) | (1 / x < 0) if jnp.issubdtype(x.dtype, jnp.floating) else x < 0
