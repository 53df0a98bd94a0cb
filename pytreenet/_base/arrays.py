"""Recognising arrays, and bringing other libraries' arrays in without changing their values."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LONG = {"g": np.float64, "G": np.complex128}  # JAX has no long double
_ELEMENTS_PER_PIECE = 2**18


def is_array(value: object) -> bool:
    """True for JAX, NumPy, PyTorch and pandas arrays and for shapes; False for NumPy scalars."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return True
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_readable(value: object) -> bool:
    """Whether this process can see all of an array's values."""
    if is_traced(value):
        return False
    if not isinstance(value, jax.Array):
        return True
    return value.is_fully_addressable or value.is_fully_replicated


def is_inexact(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jnp.inexact))


def detach(value: Any) -> Any:
    return jax.lax.stop_gradient(value) if is_traced(value) and is_inexact(value) else value


def nan_where(is_bad: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with NaN in its value and its gradient wherever `is_bad`.

    `where(is_bad, nan, x)` would make an array of NaN even if nothing is bad, and `jax.debug_nans`
    would stop at that. This makes each NaN from 0 / 0.
    """
    zero_or_one = jnp.where(is_bad, 0, jnp.ones((), x.dtype))
    return x * zero_or_one / zero_or_one


def zero_gradient(value: Any) -> Any:
    """What `jax.grad` gives for a leaf that the loss does not depend on."""
    return jnp.zeros_like(value) if is_inexact(value) else np.zeros(value.shape, jax.dtypes.float0)


def same_values(first: Any, second: Any) -> bool:
    """Whether two leaves have equal shapes, dtypes and values. NaN equals NaN here."""
    if first is second:
        return True
    if not is_array(first) and not is_array(second):
        return bool(first == second)
    if not is_array(first) or not is_array(second) or describe(first) != describe(second):
        return False
    if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
        first, second = jax.random.key_data(first), jax.random.key_data(second)
    first, second = np.asarray(first), np.asarray(second)
    both_nan = (first != first) & (second != second)
    return bool(np.all((first == second) | both_nan))


def pieces_of(array: np.ndarray, in_order: bool = False) -> Iterator[np.ndarray]:
    """The array's elements as flat pieces of a bounded size, for a check that reads all of them.

    The array may be a memmap or a strided view that is far larger than the memory. The pieces
    come as they lie in memory, which is quickest, or with `in_order` in row-major order.
    """
    if array.size <= _ELEMENTS_PER_PIECE:
        yield array.ravel()
    else:
        flags: Any = ["external_loop", "buffered"]
        yield from np.nditer(
            array, flags, order="C" if in_order else "K", buffersize=_ELEMENTS_PER_PIECE
        )


def to_numpy(value: Any, name: str) -> np.ndarray:
    """`value` on the host, in the dtype JAX will give it. May share memory with `value`."""
    array = checked_numpy(value, name)
    return np.asarray(array, dtype_in_jax(array))


def checked_numpy(value: Any, name: str) -> np.ndarray:
    """`value` on the host in its own dtype, once we know that its values fit `dtype_in_jax`."""
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if str(value.dtype) == "torch.bfloat16":  # PyTorch converts this only as its bits.
            bits = np.asarray(value.view(sys.modules["torch"].int16))
            return np.asarray(bits.view(jnp.bfloat16))
    array = _numbers(value, name)
    dtype = dtype_in_jax(array)
    if dtype.itemsize == array.dtype.itemsize:
        return array
    for piece in pieces_of(array):
        with np.errstate(over="ignore"):
            narrow = piece.astype(dtype)
        is_integer = array.dtype.kind in "iu"
        lost = (narrow != piece) if is_integer else (np.isinf(narrow) & ~np.isinf(piece))
        if lost.any():
            raise ValueError(
                f"{name} holds {piece[lost][0]}, which does not fit in {dtype}. "
                'Use jax.config.update("jax_enable_x64", True).'
            )
    return array


def dtype_in_jax(array: np.ndarray) -> np.dtype[Any]:
    """JAX has only the machine's own byte order, and narrows 64-bit types unless x64 is on."""
    dtype = array.dtype.newbyteorder("=")
    return np.dtype(jax.dtypes.canonicalize_dtype(_LONG.get(dtype.char, dtype)))


def _numbers(value: Any, name: str) -> np.ndarray:
    """`value` as a numeric NumPy array, or an error that says why it is not numeric."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values, which JAX would read. Use .filled(value).")
    try:
        array = np.asarray(value)
        if array.dtype == object and not _is_table(value):
            array = np.array(array.tolist())  # The objects may be numbers or rows.
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length. Pad them to one shape.") from None
    if array.dtype.kind != "m" and (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        return array
    if _is_table(value):  # Its columns have no common dtype, or one column is not numeric.
        columns = [_numbers(column, f"{name}[{key!r}]") for key, column in value.items()]
        return np.stack(columns, axis=1)
    raise TypeError(f"{name} {_not_numeric(value, array)}")


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "items")


def _not_numeric(value: Any, array: np.ndarray) -> str:
    if hasattr(value, "toarray"):
        return "is a sparse matrix. Use .toarray()."
    if array.dtype == object:
        for item in array.flat:
            if item is None or type(item).__name__ == "NAType":
                return f"has a missing value, {item}. Fill it in, or drop its row."
            if not isinstance(item, int | float | complex | np.number | np.bool_):
                return f"holds a {type(item).__name__}, which is not numeric. Give it numbers."
    if array.dtype.kind in "SUT":
        return "holds text, which is not numeric. Number the categories, as pd.factorize does."
    return f"has dtype {array.dtype}, which is not numeric. Give it numbers."


def to_jax(value: Any, name: str) -> Any:
    """`value` as a leaf: a JAX array that shares no memory with the host and is not weakly typed.

    A weak type would turn strong at the first update and make `jit` trace a second time.
    """
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    if isinstance(value, jax.Array):
        weak = getattr(value, "weak_type", False)
        return jax.lax.convert_element_type(value, value.dtype) if weak else value
    if getattr(value, "dtype", None) == jax.dtypes.float0:  # the gradient of an integer
        return value
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        return to_jax(jnp.asarray(value), name)
    return jnp.asarray(np.array(to_numpy(value, name)))


def as_array(value: Any, name: str = "The input") -> jax.Array:
    """A JAX array from a JAX, NumPy or PyTorch array, a list or a number.

    Anything else gets an error that begins with `name`.

    >>> extend.as_array([1.0, 2.0]).dtype.name
    'float32'
    """
    if isinstance(value, jax.Array):
        return value
    is_python = isinstance(value, list | tuple | int | float | complex)
    if not (is_python or is_array(value) or hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, not {describe(value)}.")
    return to_jax(value, name)  # type: ignore[no-any-return]


def describe(value: Any) -> str:
    """`float32[3, 4]` for an array; for anything else, its type or its short repr."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if type(value) in (list, tuple):
        return f"({', '.join(map(describe, value[:6]))}{', ...' if len(value) > 6 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k!r}: {describe(v)}" for k, v in [*value.items()][:6]) + "}"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
