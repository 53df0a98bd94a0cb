"""PyTorch's rules for dtypes, broadcasting and axes, which all families share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytreenet._base import nan_where

Tensor: TypeAlias = Any  # a JAX array, or a number that stands for one
Scalar: TypeAlias = Any  # a Python number, a symbolic size, or an array of no axes
Size: TypeAlias = Any  # an int, or a symbolic size of `jax.export`
DType: TypeAlias = Any
Dims: TypeAlias = int | Sequence[int] | None
Rng: TypeAlias = Callable[[], jax.Array]

LARGEST_INT64 = 2**63 - 1


def is_floating(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_exact(dtype: DType) -> bool:
    """Whether a dtype is an integer or bool."""
    return not jnp.issubdtype(dtype, jnp.inexact)


def is_number(value: Any) -> bool:
    """Whether a value is a number that is known while tracing."""
    return isinstance(value, int | float | complex)


def equals(value: Any, number: float) -> bool:
    """Whether a value is known, while tracing, to be this number."""
    return is_number(value) and bool(value == number)


def index_dtype() -> DType:
    """What stands for PyTorch's int64."""
    return jax.dtypes.canonicalize_dtype(np.int64)


def floating(dtype: DType) -> DType:
    """The dtype of a function such as `sin` of this dtype."""
    return np.dtype(np.float32) if is_exact(dtype) else dtype


def wide(dtype: DType) -> DType:
    """The dtype in which PyTorch computes: float32 for 16-bit floats."""
    return np.dtype(np.float32) if is_floating(dtype) and np.dtype(dtype).itemsize < 4 else dtype


def _kind(dtype: DType) -> int:
    if is_exact(dtype):
        return 0 if dtype == np.bool_ else 1
    return 2 if is_floating(dtype) else 3


def _dtype_and_priority(value: Tensor) -> tuple[DType, int]:
    if is_number(value) or jax.export.is_symbolic_dim(value):
        dtypes = {bool: np.bool_, float: np.float32, complex: np.complex64}
        matching = (dtype for kind, dtype in dtypes.items() if isinstance(value, kind))
        return np.dtype(next(matching, index_dtype())), 0
    return value.dtype, 2 if value.ndim else 1


def result_dtype(*operands: Tensor) -> DType:
    """The dtype to which PyTorch promotes. Operands that are None do not count.

    Arrays with axes come first, then those with none, then numbers. A later group matters only if
    its kind is higher, in the order bool, integer, floating, complex. So a float16 vector times a
    float32 scalar is float16, but an int32 vector times that scalar is float32.
    """
    found = [_dtype_and_priority(operand) for operand in operands if operand is not None]
    result = None
    for group in (2, 1, 0):
        dtypes = [dtype for dtype, priority in found if priority == group]
        if not dtypes:
            continue
        dtype = functools.reduce(jnp.promote_types, dtypes)
        if result is None:
            result = dtype
        elif _kind(dtype) > _kind(result):
            result = jnp.promote_types(result, np.complex64) if is_floating(result) else dtype
    return result


def cast(value: Tensor, dtype: DType) -> Tensor:
    """An array or a number as an array of this dtype, converted as PyTorch converts."""
    dtype = np.dtype(dtype)
    if is_number(value):
        return _number_as_array(value, dtype)
    x = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    if dtype == np.bool_:
        return x != 0
    if is_complex(x.dtype) and not is_complex(dtype):
        x = x.real
    if is_floating(x.dtype) and is_exact(dtype) and dtype.itemsize < 4:
        x = x.astype(np.int32)  # PyTorch wraps around where XLA would saturate.
    return lax.convert_element_type(x, dtype)


def _number_as_array(number: Any, dtype: DType) -> Tensor:
    if dtype == np.int32 and not -(2**31) <= number < 2**31:
        # The ends of int64 mean "no limit", which the ends of int32 mean as well.
        if abs(number) < LARGEST_INT64:
            raise NotImplementedError(
                f'{number} does not fit in int32. Use jax.config.update("jax_enable_x64", True)'
            )
        number = 2**31 - 1 if number > 0 else -(2**31)
    with np.errstate(over="ignore"):
        return jnp.asarray(np.asarray(number).astype(dtype))


def fill_value(value: Tensor, dtype: DType) -> Tensor:
    """As `cast`, but a finite number stays finite.

    A mask is often filled with the least float32. Autocast may have narrowed the array since.
    """
    if isinstance(value, float) and is_floating(dtype) and math.isfinite(value):
        largest = float(jnp.finfo(dtype).max)
        value = min(max(value, -largest), largest)
    return cast(value, dtype)


def aligned(*arrays: Tensor) -> list[Tensor]:
    """The arrays with leading axes of size 1 added, so that they broadcast at one rank."""
    rank = max(x.ndim for x in arrays)
    return [lax.broadcast_to_rank(x, rank) if 0 < x.ndim < rank else x for x in arrays]


def promoted(*operands: Tensor) -> list[Tensor]:
    """The operands as arrays of one dtype and one rank."""
    dtype = result_dtype(*operands)
    return aligned(*(cast(operand, dtype) for operand in operands))


def pointwise(function: Callable[..., Tensor], *operands: Tensor, to_float: bool = False) -> Tensor:
    """Apply a function to promoted operands. 16-bit floats are rounded once, at the end."""
    dtype = result_dtype(*operands)
    if to_float:
        dtype = floating(dtype)
    return cast(function(*aligned(*(cast(operand, wide(dtype)) for operand in operands))), dtype)


def axis_of(dim: int, rank: int) -> int:
    """The axis from 0 that `dim` names. A scalar counts as having one axis."""
    return dim % max(rank, 1)


def axes_of(dims: Dims, rank: int) -> tuple[int, ...]:
    """The axes to reduce, in order. None and an empty list mean all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or rank == 0:
        return tuple(range(rank))
    return tuple(sorted(dim % rank for dim in dims))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as an array of this rank, whose other axes have size 1."""
    return lax.expand_dims(vector, [other for other in range(rank) if other != axis % rank])


def is_empty(x: Tensor) -> bool:
    return any(equals(size, 0) for size in x.shape)


def spoiled(is_bad: Tensor, x: Tensor) -> Tensor:
    """`x`, with NaN or the nearest thing that its dtype has where `is_bad`."""
    if not is_exact(x.dtype):
        return nan_where(is_bad, x)
    if x.dtype == bool:
        return x | is_bad
    limits = jnp.iinfo(x.dtype)
    return jnp.where(is_bad, x.dtype.type(limits.min or limits.max), x)


def also_for_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function that works along an axis of its first argument take a scalar too."""

    @functools.wraps(function)
    def extended(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return function(x, *args, **kwargs)
        return jax.tree.map(lambda y: y.reshape(()), function(x[None], *args, **kwargs))

    return extended
