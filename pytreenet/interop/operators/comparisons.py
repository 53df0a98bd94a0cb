"""Comparisons, logic, bits, and choosing by a mask."""

from collections.abc import Callable

import jax.numpy as jnp

from pytreenet.interop.operators.operands import (
    Tensor,
    aligned,
    cast,
    fill_value,
    floating,
    promoted,
    result_dtype,
)
from pytreenet.interop.operators.table import implements


def _of_two(names: str, function: Callable[..., Tensor]) -> None:
    implements(*names.split())(lambda x, y: function(*promoted(x, y)))


def _logical(name: str, function: Callable[..., Tensor]) -> None:
    implements(name)(lambda x, y: function(*aligned(cast(x, bool), cast(y, bool))))


def _of_one(names: str, function: Callable[[Tensor], Tensor]) -> None:
    implements(*names.split())(lambda x: function(x))


@implements("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    dtype = result_dtype(x, other)
    operands = cast(condition, bool), fill_value(x, dtype), fill_value(other, dtype)
    return jnp.where(*aligned(*operands))


@implements("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return jnp.where(*aligned(cast(mask, bool), fill_value(value, x.dtype), x))


@implements("isclose")
def isclose(x: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    x, other = promoted(x, other)
    dtype = floating(x.dtype)
    return jnp.isclose(cast(x, dtype), cast(other, dtype), rtol, atol, equal_nan)


@implements("isin")
def isin(elements: Tensor, allowed: Tensor, *, assume_unique: bool, invert: bool) -> Tensor:
    dtype = result_dtype(elements, allowed)
    matches = jnp.equal(*aligned(cast(elements, dtype)[..., None], cast(allowed, dtype).ravel()))
    return matches.any(-1) != invert


_of_two("eq", jnp.equal)
_of_two("ne not_equal", jnp.not_equal)
_of_two("lt less", jnp.less)
_of_two("le less_equal", jnp.less_equal)
_of_two("gt greater", jnp.greater)
_of_two("ge greater_equal", jnp.greater_equal)
_of_two("bitwise_and __and__ __iand__", jnp.bitwise_and)
_of_two("bitwise_or __or__ __ior__", jnp.bitwise_or)
_of_two("bitwise_xor __xor__ __ixor__", jnp.bitwise_xor)
_of_two("bitwise_left_shift __lshift__ __ilshift__", jnp.left_shift)
_of_two("bitwise_right_shift __rshift__ __irshift__", jnp.right_shift)

_logical("logical_and", jnp.logical_and)
_logical("logical_or", jnp.logical_or)
_logical("logical_xor", jnp.logical_xor)

_of_one("logical_not", lambda x: ~cast(x, bool))
_of_one("bitwise_not", jnp.bitwise_not)
_of_one("isnan", jnp.isnan)
_of_one("isinf", jnp.isinf)
_of_one("isfinite", jnp.isfinite)
_of_one("isposinf", jnp.isposinf)
_of_one("isneginf", jnp.isneginf)
_of_one("isreal", jnp.isreal)
_of_one("signbit", jnp.signbit)
