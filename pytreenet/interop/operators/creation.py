"""New arrays: filled ones, ranges and windows. An array that PyTorch leaves empty holds zeros."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.interop.operators.operands import (
    DType,
    Scalar,
    Size,
    Tensor,
    cast,
    fill_value,
    floating,
    index_dtype,
    is_exact,
    is_number,
    result_dtype,
    wide,
)
from pytreenet.interop.operators.table import implements


def given_or(dtype: DType, default: DType = np.float32) -> DType:
    return np.dtype(default) if dtype is None else dtype


@implements("full.default")
def full(size: Sequence[Size], value: Scalar, *, dtype: DType = None) -> Tensor:
    return jnp.broadcast_to(fill_value(value, given_or(dtype, result_dtype(value))), tuple(size))


@implements("full_like", "fill")
def full_like(x: Tensor, value: Tensor, *, dtype: DType = None) -> Tensor:
    return full(x.shape, value, dtype=given_or(dtype, x.dtype))


@implements("new_full")
def new_full(x: Tensor, size: Sequence[Size], value: Scalar, *, dtype: DType = None) -> Tensor:
    return full(size, value, dtype=given_or(dtype, x.dtype))


def _filled(name: str, overload: str, value: int) -> None:
    """Enter the three forms of `zeros`, `ones` or `empty`."""

    @implements(f"{name}.{overload}")
    def of_size(size: Sequence[Size], *, dtype: DType = None) -> Tensor:
        return full(size, value, dtype=given_or(dtype))

    @implements(f"{name}_like")
    def like(x: Tensor, *, dtype: DType = None) -> Tensor:
        return full_like(x, value, dtype=dtype)

    @implements(f"new_{name}")
    def new(x: Tensor, size: Sequence[Size], *, dtype: DType = None) -> Tensor:
        return new_full(x, size, value, dtype=dtype)


_filled("zeros", "default", 0)
_filled("ones", "default", 1)
_filled("empty", "memory_format", 0)


@implements("empty_strided", "empty_permuted")
def empty_strided(size: Sequence[Size], order: Sequence[Size], *, dtype: DType = None) -> Tensor:
    return full(size, 0, dtype=given_or(dtype))


@implements("new_empty_strided")
def new_empty_strided(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], *, dtype: DType = None
) -> Tensor:
    return new_full(x, size, 0, dtype=dtype)


@implements("zero")
def zero(x: Tensor) -> Tensor:
    return full_like(x, 0)


@implements("copy.default")
def copy(x: Tensor, source: Tensor) -> Tensor:
    return jnp.broadcast_to(cast(source, x.dtype), x.shape)


@implements("scalar_tensor")
def scalar_tensor(value: Scalar, *, dtype: DType = None) -> Tensor:
    return fill_value(value, given_or(dtype))


@implements("arange.default")
def arange_to(end: Scalar, *, dtype: DType = None) -> Tensor:
    return arange(0, end, dtype=dtype)


@implements("arange.start", "arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: DType = None) -> Tensor:
    bounds = [start, end, step]
    if any(isinstance(bound, jax.Array) for bound in bounds):
        raise NotImplementedError("the length of the range depends on data")
    dtype = given_or(dtype, result_dtype(0, *bounds))
    if (
        is_exact(dtype) and dtype == index_dtype()
    ):  # PyTorch truncates the bounds of an int64 range.
        bounds = [int(bound) if is_number(bound) else bound for bound in bounds]
    if any(isinstance(bound, float) and not bound.is_integer() for bound in bounds):
        if not all(map(is_number, bounds)):
            raise NotImplementedError("a range with a fractional step cannot end at a free size")
        steps = np.arange(math.ceil((end - start) / step))
        values = int(start) + int(step) * steps if is_exact(dtype) else start + step * steps
        return jnp.asarray(values.astype(dtype))
    start, end, step = (int(bound) if is_number(bound) else bound for bound in bounds)
    length = jax.core.max_dim(-((start - end) // step), 0)
    counted_in = index_dtype() if is_exact(dtype) else wide(dtype)
    cast(end, counted_in)  # This refuses a range that leaves int32.
    return cast(iota(length, start=start, step=step, dtype=counted_in), dtype)


@implements("prims.iota")
def iota(
    length: Size, *, start: Size, step: Size, dtype: DType, requires_grad: bool = False
) -> Tensor:
    values = jax.lax.iota(dtype, length)
    if step != 1:
        values *= cast(step, dtype)
    return values if start == 0 else values + cast(start, dtype)


@implements("linspace")
def linspace(start: Tensor, end: Tensor, steps: Size, *, dtype: DType = None) -> Tensor:
    dtype = given_or(dtype, floating(result_dtype(start, end)))
    if is_exact(dtype):
        start, end = (int(x) if is_number(x) else cast(x, dtype) for x in (start, end))
    if all(map(is_number, (start, end, steps))):
        return jnp.asarray(np.linspace(start, end, steps).astype(dtype))
    start, end = (cast(x, wide(floating(dtype))) for x in jax.lax.stop_gradient((start, end)))
    step = (end - start) / jax.core.max_dim(steps - 1, 1)
    index = jnp.arange(steps)
    from_end = end - step * (steps - 1 - index)
    return cast(jnp.where(2 * index < steps, start + step * index, from_end), dtype)


@implements("logspace")
def logspace(start: Tensor, end: Tensor, steps: Size, base: float, *, dtype: DType) -> Tensor:
    dtype = given_or(dtype, floating(result_dtype(start, end)))
    if is_exact(dtype):
        raise NotImplementedError("integers on a log scale depend on how the powers are rounded")
    return cast(base ** linspace(start, end, steps, dtype=wide(dtype)), dtype)


@implements("eye")
def eye(rows: Size, columns: Size = None, *, dtype: DType = None) -> Tensor:
    return jnp.eye(rows, columns, dtype=given_or(dtype))


@implements("tril_indices")
def tril_indices(rows: int, columns: int, offset: int, *, dtype: DType) -> Tensor:
    return jnp.asarray(np.tril_indices(rows, offset, columns), given_or(dtype, index_dtype()))


@implements("triu_indices")
def triu_indices(rows: int, columns: int, offset: int, *, dtype: DType) -> Tensor:
    return jnp.asarray(np.triu_indices(rows, offset, columns), given_or(dtype, index_dtype()))


def _window_positions(length: int, periodic: bool) -> Tensor:
    """Where each sample of a window lies, from -1 to 1."""
    return np.zeros(1) if length == 1 else np.linspace(-1, 1, length, endpoint=not periodic)


@implements("hamming_window")
def hamming_window(
    length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DType = None,
) -> Tensor:
    values = alpha + beta * np.cos(np.pi * _window_positions(length, periodic))
    return jnp.asarray(np.ones(1) if length == 1 else values, given_or(dtype))


@implements("hann_window")
def hann_window(length: int, periodic: bool = True, *, dtype: DType = None) -> Tensor:
    return hamming_window(length, periodic, 0.5, 0.5, dtype=dtype)


@implements("blackman_window")
def blackman_window(length: int, periodic: bool = True, *, dtype: DType = None) -> Tensor:
    angle = np.pi * _window_positions(length, periodic)
    return jnp.asarray(0.42 + 0.5 * np.cos(angle) + 0.08 * np.cos(2 * angle), given_or(dtype))


@implements("bartlett_window")
def bartlett_window(length: int, periodic: bool = True, *, dtype: DType = None) -> Tensor:
    return jnp.asarray(1 - abs(_window_positions(length, periodic)), given_or(dtype))


@implements("kaiser_window")
def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, *, dtype: DType = None
) -> Tensor:
    heights = np.sqrt(1 - _window_positions(length, periodic) ** 2)
    return jnp.asarray(np.i0(beta * heights) / np.i0(beta), given_or(dtype))
