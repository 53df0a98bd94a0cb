"""Sequences of different lengths as one batch."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_traced
from pytreenet.extend import as_array, check_choice, check_flag

__all__ = ["pad_sequence"]


def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> jax.Array:
    """Pads arrays `(time, ...)` to the longest time, and stacks them as `(time, batch, ...)`.

    Arguments:

    - `sequences`: arrays that differ only in the size of their first axis.
    - `batch_first`: whether the result is `(batch, time, ...)`.
    - `padding_value`: what fills the rest, in the sequences' dtype.
    - `padding_side`: "right" to pad after each sequence, or "left" to pad before it.

    >>> nn.utils.rnn.pad_sequence([jnp.array([1, 2, 3]), jnp.array([4])], True).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    pads_left = check_choice(padding_side, "padding_side", ("right", "left")) == "left"
    arrays = [as_array(each, f"Sequence {index}") for index, each in enumerate(sequences)]
    if not arrays:
        raise ValueError("There is no sequence to pad. Pass at least one.")
    for index, array in enumerate(arrays):
        if not array.ndim or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"Sequence {index} is {describe(array)}, and sequence 0 is {describe(arrays[0])}. "
                "Give each one a first axis for time, and the same other axes."
            )
    # An empty list has no dtype of its own, and must not make token ids floats.
    dtype = jnp.result_type(*[array for array in arrays if len(array)] or arrays)
    if not is_traced(padding_value):
        _require_fits(padding_value, dtype)
    longest = max(map(len, arrays))
    # JAX would compile a program for each length, so known values are padded on the host.
    library: Any = jnp if any(map(is_traced, (*arrays, padding_value))) else np

    def padded(array: Any) -> Any:
        missing = longest - len(array)
        widths = [(missing, 0) if pads_left else (0, missing)] + [(0, 0)] * (array.ndim - 1)
        return library.pad(library.asarray(array, dtype), widths, constant_values=padding_value)

    axis = 0 if check_flag(batch_first, "batch_first") else 1
    return jnp.asarray(library.stack([padded(array) for array in arrays], axis))


def _require_fits(value: Any, dtype: Any) -> None:
    """A cast would turn -100 into a uint8 of 156, 0.5 into 0, and None into NaN."""
    given = np.asarray(value)
    if given.ndim or not (jnp.issubdtype(given.dtype, jnp.number) or given.dtype == bool):
        raise TypeError(f"padding_value must be a number, not {describe(value)}.")
    with np.errstate(invalid="ignore"):
        if not jnp.issubdtype(dtype, jnp.inexact) and given.astype(dtype) != given:
            raise ValueError(
                f"The sequences are {dtype}, which cannot hold padding_value={value}. "
                "Cast them to a dtype that can."
            )


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        message = f"module 'pytreenet.nn.utils.rnn' has no attribute {name!r}"
        if "pack" in name.lower() and not name.startswith("_"):
            message += ". Pass the padded batch to the recurrent layer, with lengths=."
        raise AttributeError(message)
