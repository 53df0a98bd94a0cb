"""Elementwise arithmetic and the elementary functions."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet.interop.operators.operands import (
    Scalar,
    Tensor,
    cast,
    equals,
    is_complex,
    is_exact,
    is_number,
    pointwise,
    result_dtype,
    spoiled,
)
from pytreenet.interop.operators.table import implements


def unary(names: str, function: Callable[[Tensor], Tensor]) -> None:
    """Enter a function of one array, whose result is floating, under names that spaces separate."""
    implements(*names.split())(lambda x: pointwise(function, x, to_float=True))


def binary(names: str, function: Callable[..., Tensor], to_float: bool = False) -> None:
    """Enter a function of two arrays under names that spaces separate."""
    implements(*names.split())(lambda x, y: pointwise(function, x, y, to_float=to_float))


def scaled(x: Tensor, factor: Scalar) -> Tensor:
    return x if equals(factor, 1) else x * cast(factor, x.dtype)


@implements("add")
def add(x: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return pointwise(lambda x, y: x + scaled(y, alpha), x, other)


@implements("sub", "subtract")
def sub(x: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return pointwise(lambda x, y: x - scaled(y, alpha), x, other)


@implements("rsub")
def rsub(x: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return sub(other, x, alpha)


@implements("mul", "multiply")
def mul(x: Tensor, other: Tensor) -> Tensor:
    return pointwise(jnp.multiply, x, other)


@implements("div", "divide", "true_divide")
def div(x: Tensor, other: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return pointwise(jnp.divide, x, other, to_float=True)
    return pointwise(_floor_divide if rounding_mode == "floor" else _trunc_divide, x, other)


def _unless_by_zero(result: Tensor, divisor: Tensor) -> Tensor:
    """PyTorch raises for an integer that is divided by 0, where XLA gives a plausible number."""
    return spoiled(divisor == 0, result) if is_exact(result.dtype) else result


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    if is_exact(x.dtype):
        return _unless_by_zero(x // y, y)
    x, y = lax.stop_gradient((x, y))
    return jnp.where(y == 0, x / y, x // y)


def _trunc_divide(x: Tensor, y: Tensor) -> Tensor:
    if is_exact(x.dtype):
        return _unless_by_zero(lax.div(*jnp.broadcast_arrays(x, y)), y)
    return jnp.trunc(lax.stop_gradient(x / y))


@implements("addcmul")
def addcmul(x: Tensor, first: Tensor, second: Tensor, *, value: Scalar = 1) -> Tensor:
    return pointwise(lambda x, a, b: x + scaled(a, value) * b, x, first, second)


@implements("addcdiv")
def addcdiv(x: Tensor, first: Tensor, second: Tensor, *, value: Scalar = 1) -> Tensor:
    return pointwise(lambda x, a, b: x + scaled(a, value) / b, x, first, second)


@implements("lerp")
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    def from_nearer_end(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
        span = end - start
        return jnp.where(abs(weight) < 0.5, start + weight * span, end - (1 - weight) * span)

    return pointwise(from_nearer_end, start, end, weight)


@implements("pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    dtype = result_dtype(x, exponent)
    if isinstance(exponent, int | float) and dtype != jnp.bool_:
        if float(exponent).is_integer() and abs(exponent) <= 64:
            return pointwise(lambda x, _: lax.integer_pow(x, int(exponent)), x, exponent)
        if abs(exponent) == 0.5:
            return pointwise(lax.sqrt if exponent > 0 else lax.rsqrt, x, to_float=True)
    return pointwise(_integer_power if is_exact(dtype) else _float_power, x, exponent)


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """A negative power rounds to 0, unless the base is 1 or -1."""
    return jnp.where((y < 0) & (abs(x) != 1), 0, jnp.power(x, abs(y)))


def _float_power(x: Tensor, y: Tensor) -> Tensor:
    """`0 ** 0` is 1, and both of its derivatives are 0."""
    return jnp.power(jnp.where((x == 0) & (y == 0), 1, x), y)


@implements("abs", "absolute")
def absolute(x: Tensor) -> Tensor:
    """The derivative at 0 is 0."""
    return jnp.abs(x if is_exact(x.dtype) else jnp.where(x == 0, 0, x))


@implements("sign", "sgn")
def sign(x: Tensor) -> Tensor:
    if is_complex(x.dtype):
        return jnp.where(x == 0, 0, x / jnp.abs(jnp.where(x == 0, 1, x)))
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


@implements("neg", "negative")
def negative(x: Tensor) -> Tensor:
    return -x


@implements("square")
def square(x: Tensor) -> Tensor:
    return power(x, 2)


def _rounding(names: str, function: Callable[[Tensor], Tensor]) -> None:
    implements(*names.split())(lambda x: x if is_exact(x.dtype) else function(x))


@implements("round", "special_round")
def round_to_even(x: Tensor, *, decimals: int = 0) -> Tensor:
    if is_exact(x.dtype):
        return x
    if decimals == 0:
        return jnp.round(x)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return pointwise(lambda x: jnp.round(x * scale) / scale, x)
    return pointwise(lambda x: jnp.round(x / scale) * scale, x)


@implements("clamp", "clip")
def clamp(x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    """At a bound, the gradient goes to `x`. A bound that is NaN gives NaN."""

    def limit(x: Tensor, bound: Tensor, is_past: Callable[..., Tensor]) -> Tensor:
        if bound is None:
            return x
        if is_number(bound) and not math.isnan(bound):
            return pointwise(lambda x, y: jnp.where(is_past(x, y), y, x), x, bound)
        return pointwise(lambda x, y: jnp.where(is_past(x, y) | jnp.isnan(y), y, x), x, bound)

    x = cast(x, result_dtype(x, low, high))
    return limit(limit(x, low, jnp.less), high, jnp.greater)


@implements("clamp_min")
def clamp_min(x: Tensor, low: Tensor) -> Tensor:
    return clamp(x, low, None)


@implements("clamp_max")
def clamp_max(x: Tensor, high: Tensor) -> Tensor:
    return clamp(x, None, high)


@implements("nan_to_num")
def nan_to_num(x: Tensor, nan: Scalar, posinf: Scalar, neginf: Scalar) -> Tensor:
    if is_exact(x.dtype):
        return x
    if is_complex(x.dtype):
        return lax.complex(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    limits = jnp.finfo(x.dtype)
    y = jnp.where(jnp.isnan(x), cast(0 if nan is None else nan, x.dtype), x)
    y = jnp.where(x == jnp.inf, cast(limits.max if posinf is None else posinf, x.dtype), y)
    return jnp.where(x == -jnp.inf, cast(limits.min if neginf is None else neginf, x.dtype), y)


@implements("frexp.Tensor")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    return jnp.frexp(x)


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * jnp.power(2, exponent)


def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return jnp.where(jnp.signbit(y), -absolute(x), absolute(x))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """At the origin both derivatives are 0."""
    at_origin = (x == 0) & (y == 0)
    angle = jnp.arctan2(y, jnp.where(at_origin, 1, x))
    return jnp.where(at_origin, lax.stop_gradient(jnp.arctan2(y, x)), angle)


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    if not is_complex(x.dtype):
        return jnp.logaddexp(x, y)
    larger, smaller = jnp.where(x.real < y.real, y, x), jnp.where(x.real < y.real, x, y)
    return larger + jnp.log1p(jnp.exp(smaller - larger))  # The angle is not wrapped.


def _nextafter(x: Tensor, y: Tensor) -> Tensor:
    fixed = lax.stop_gradient(x)
    zero_with_slope_one = jnp.where(jnp.isfinite(x) & (x != y), fixed - x, 0)
    return jnp.nextafter(fixed, lax.stop_gradient(y)) - zero_with_slope_one


@implements("nextafter")
def nextafter(x: Tensor, other: Tensor) -> Tensor:
    dtype = result_dtype(x, other)
    return _nextafter(*jnp.broadcast_arrays(cast(x, dtype), cast(other, dtype)))


_rounding("ceil", jnp.ceil)
_rounding("floor", jnp.floor)
_rounding("trunc fix", jnp.trunc)

unary("frac", lambda x: x - jnp.trunc(x))
unary("reciprocal", jnp.reciprocal)
unary("sqrt", jnp.sqrt)
unary("rsqrt", lax.rsqrt)
unary("exp", jnp.exp)
unary("exp2 special_exp2", lambda x: jnp.power(2, x))  # exact at whole numbers, unlike jnp.exp2
unary("expm1 special_expm1", jnp.expm1)
unary("log", jnp.log)
unary("log2", jnp.log2)
unary("log10", jnp.log10)
unary("log1p special_log1p", jnp.log1p)
unary("sin", jnp.sin)
unary("cos", jnp.cos)
unary("tan", jnp.tan)
unary("asin arcsin", jnp.arcsin)
unary("acos arccos", jnp.arccos)
unary("atan arctan", jnp.arctan)
unary("sinh", jnp.sinh)
unary("cosh", jnp.cosh)
unary("tanh", jnp.tanh)
unary("asinh arcsinh", jnp.arcsinh)
unary("acosh arccosh", jnp.arccosh)
unary("atanh arctanh", jnp.arctanh)
unary("sigmoid special_expit", jax.nn.sigmoid)
unary("erf special_erf", lax.erf)
unary("deg2rad", jnp.deg2rad)
unary("rad2deg", jnp.rad2deg)

binary("floor_divide", _floor_divide)
binary("remainder", lambda x, y: _unless_by_zero(x % y, y))
binary("fmod", lambda x, y: _unless_by_zero(jnp.fmod(x, y), y))
binary("maximum max.other", jnp.maximum)
binary("minimum min.other", jnp.minimum)
binary("fmax", lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y))
binary("fmin", lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y))
binary("gcd", jnp.gcd)
binary("lcm", jnp.lcm)
binary("heaviside", lambda x, y: jnp.where(x == 0, y, x > 0))
binary("atan2 arctan2", _atan2, to_float=True)
binary("hypot", jnp.hypot, to_float=True)
binary("copysign", _copysign, to_float=True)
binary("ldexp", _ldexp, to_float=True)
binary("logaddexp", _logaddexp, to_float=True)
binary("logaddexp2", jnp.logaddexp2, to_float=True)
