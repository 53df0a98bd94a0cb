"""Checksums of data, trainers and functions, which are the same in every process.

Files hold these numbers, so a change to any of them would make a resumed run look like another.
"""

import functools
import inspect
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import dotted, is_readable, pieces_of, to_numpy
from pytreenet.checkpoint import encode
from pytreenet.core import Module, walk_arrays
from pytreenet.training.data import Batch

_SAMPLED_ABOVE, _SAMPLE_SIZE = 2**15, 2**12  # Both count elements.


def of_arrays(arrays: Any) -> int:
    """An array that is split among processes is left out, because they must all reach one sum."""
    return sum(of_array(array) for array in jax.tree.leaves(arrays) if is_readable(array))


def of_array(array: Any) -> int:
    """The CRC that a checkpoint would have for the array, in the dtype that JAX will give it."""
    if not isinstance(array, np.ndarray) or array.size == 0:
        whole = to_numpy(array, "The data") if isinstance(array, np.ndarray) else array
        return int(encode(whole)[1]["crc32"])
    dtype, shape = to_numpy(array.flat[:1], "The data").dtype.name, list(array.shape)
    if dtype == "complex128":  # A checkpoint stores this as a last axis of two floats.
        dtype, shape = "float64", [*shape, 2]
    checksum = zlib.crc32(f"{dtype}{shape}".encode())
    for piece in pieces_of(array, in_order=True):
        checksum = _add_bytes(checksum, to_numpy(piece, "The data"))
    return checksum


def _add_bytes(checksum: int, array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)


def of_batch(batch: Batch, earlier: int = 0) -> int:
    """A quick checksum of a loader's batch, which goes on from that of the `earlier` batches."""
    checksum = zlib.crc32(b"batch", earlier)
    for _, array in sorted(by_path(batch).items()):
        checksum = zlib.crc32(str(array.shape).encode(), checksum)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        checksum = _add_bytes(checksum, _sample(array))
    return checksum


def by_path(batch: Batch) -> dict[str, Any]:
    """The arrays that this process can read, under names such as "[0]['image']"."""
    leaves = jax.tree.leaves_with_path(batch)
    return {jax.tree_util.keystr(path): array for path, array in leaves if is_readable(array)}


def _sample(array: Any) -> Any:
    """All of a small array, and evenly spaced elements of a large one."""
    if array.size <= _SAMPLED_ABOVE:
        return array
    stride = array.size // _SAMPLE_SIZE
    while math.gcd(stride, array.size) > 1:  # Otherwise the sample would miss whole columns.
        stride += 1
    if isinstance(array, jax.Array) and len(array.devices()) == 1:
        return _every_nth(array, stride)  # Only the sample then leaves the device.
    return np.asarray(array).flat[::stride]


@functools.partial(jax.jit, static_argnums=1)
def _every_nth(array: jax.Array, stride: int) -> jax.Array:
    return array.reshape(-1)[::stride]


def of_columns(columns: Batch) -> int:
    """Unlike `of_arrays`, this tells `(xs, ys)` from `(ys, xs)`."""
    return _of_named(by_path(columns))


def of_module(module: Module) -> int:
    return _of_named({dotted(path): array for path, _, array in walk_arrays(module)})


def _of_named(arrays: dict[str, Any]) -> int:
    return zlib.crc32(str([of_arrays(arrays[name]) for name in sorted(arrays)]).encode())


def of_function(function: Any) -> int:
    """A checksum of a function's name and of the numbers that it was made with.

    For `optax.adam(0.1)`, the words that count include "scale_by_adam", "0.9" and "-0.1".
    """
    return zlib.crc32(" ".join(_words(function, is_setting=True, parents=())).encode())


def _words(value: Any, is_setting: bool, parents: tuple[int, ...]) -> Iterator[str]:
    """`is_setting` says that `value` cannot be a counter or a flag that changes as a program runs.

    That is so for what optax closes over, and for the arguments of a `functools.partial`.
    """
    if id(value) in parents:
        return
    parts: list[Any] = []
    if isinstance(value, float | np.floating) or (is_setting and isinstance(value, int)):
        yield repr(float(value))
    elif isinstance(value, str) and is_setting:
        yield value
    elif isinstance(value, tuple) or (is_setting and isinstance(value, list)):
        parts = list(value)
    elif isinstance(value, dict) and is_setting:
        # The numbers in a dict are injected hyperparameters, which the optimizer's state holds.
        parts = [value[key] for key in sorted(value, key=str) if not np.isscalar(value[key])]
    elif isinstance(value, functools.partial):
        parts, is_setting = [value.func, *value.args, *sorted(value.keywords.items())], True
    elif callable(value):
        function = inspect.unwrap(value)
        is_setting = str(getattr(function, "__module__", "")).startswith("optax.")
        yield (
            function.__qualname__ if is_setting and inspect.isroutine(function) else _name(function)
        )
        parts = _made_with(function, is_setting)
    for part in parts:
        yield from _words(part, is_setting, (*parents, id(value)))


def _name(function: Any) -> str:
    """A lambda has no name, so the names and constants in its body stand in for one."""
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>" or not inspect.isfunction(function):
        return str(name)
    numbers = [each for each in function.__code__.co_consts if isinstance(each, int | float)]
    return str([*function.__code__.co_names, *numbers])


def _made_with(function: Any, is_from_optax: bool) -> list[Any]:
    if is_from_optax and inspect.ismethod(function):  # `optax.MultiSteps` is a class.
        return list(getattr(function.__self__, "__dict__", {}).values())
    values = []
    for cell in (function.__closure__ or ()) if inspect.isfunction(function) else ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    return values
