"""What the families of activations share."""

from typing import Any

import jax

from pytreenet.extend import Module, as_array, check_floating_dtype, check_number
from pytreenet.nn._spatial import as_floating


def as_float_array(input: Any, dtype: Any = None) -> jax.Array:
    x = as_array(input)
    return as_floating(x) if dtype is None else x.astype(check_floating_dtype(dtype, "dtype="))


def check_non_zero(value: Any, argument: str) -> float:
    if check_number(value, argument) == 0:
        raise ValueError(f"{argument} must not be 0, because the formula divides by it.")
    return float(value)


class AcceptsInplace(Module):
    """The base of an activation whose only argument is `inplace`, which has no effect."""

    def __init__(self, inplace: bool = False) -> None:
        pass
