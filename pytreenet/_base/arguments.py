"""Checks of the arguments that users pass. Each returns the value in one standard form."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base.arrays import describe


def check_int(value: Any, name: str, least: int = 1) -> int:
    """`value` as an int of at least `least`. An error calls the argument `name`.

    >>> extend.check_int(0, "features")
    Traceback (most recent call last):
    ValueError: features must be at least 1, not 0.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def check_number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    """`value` as a float from `least` to `most`. It must be a Python number, not an array."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, not {describe(value)}.")
    if not least <= float(value) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, not {value}.")
    return float(value)


def check_flag(value: Any, name: str) -> bool:
    """`value` as True or False. Anything else is usually another argument in the wrong position."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {describe(value)}.")
    return bool(value)


def check_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    """`value`, which must be one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
    return value


def check_per_axis(value: Any, name: str, rank: int) -> tuple[Any, ...]:
    """A tuple with one value for each of `rank` axes, from one value for all or one for each."""
    is_sequence = isinstance(value, list | tuple) or np.ndim(value) > 0
    values = tuple(value) if is_sequence else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one number or a tuple of {rank}, not {value!r}.")
    return values if len(values) == rank else values * rank


def check_sizes(value: Any, name: str, rank: int, least: int = 1) -> tuple[int, ...]:
    """A tuple of `rank` ints of at least `least`, from one int for all axes or one for each.

    >>> extend.check_sizes(3, "kernel_size", rank=2)
    (3, 3)
    """
    return tuple(check_int(size, name, least) for size in check_per_axis(value, name, rank))


def check_key(value: Any, name: str) -> jax.Array:
    """One typed random key, from a typed key, a `jax.random.PRNGKey` or an int."""
    if isinstance(value, int) and not isinstance(value, bool):
        return jax.random.key(value)
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return value  # type: ignore[no-any-return]
        raise ValueError(f"{name} must be one key, not {describe(value)}. Use jax.vmap over them.")
    if dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(jnp.asarray(value))  # type: ignore[no-any-return]
    if dtype is not None and jnp.issubdtype(dtype, jnp.integer) and shape == ():
        return jax.random.key(value)
    raise TypeError(f"{name} must be a JAX key or an int, not {describe(value)}. Pass 0, say.")


def as_dtype(value: Any) -> Any:
    """The dtype that `value` names, which may be one of PyTorch's, or None if it names no dtype."""
    if isinstance(value, jax.Device | jax.sharding.Sharding | int | None):
        return None
    if type(value).__module__ == "torch" or isinstance(value, str):
        value = str(value).removeprefix("torch.")
    try:
        dtype = jnp.dtype(jnp.float32 if value in (float, "float") else value)
    except (TypeError, ValueError):
        return None
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"JAX has {dtype} switched off and would give you 32 bits. "
            'Use jax.config.update("jax_enable_x64", True).'
        )
    return dtype


def check_floating_dtype(value: Any, name: str) -> Any:
    """`value` as a floating or complex dtype."""
    dtype = as_dtype(value)
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{name} takes a floating dtype, such as jnp.bfloat16, not {value!r}.")
    return dtype


def check_device(device: Any) -> Any:
    """A device or sharding, from one of those, an index, or a name such as "cpu" or "cuda:1"."""
    if isinstance(device, jax.Device | jax.sharding.Sharding | jax.sharding.PartitionSpec):
        return device
    if not isinstance(device, str | int) and type(device).__module__ != "torch":
        raise TypeError(f"Expected a dtype, a device or a sharding, not {describe(device)}.")
    text = f":{device}" if isinstance(device, int) else str(device)
    platform, _, index = text.partition(":")
    try:
        if not index or index.isdigit():
            return jax.local_devices(backend=platform or None)[int(index or 0)]
    except (RuntimeError, IndexError):
        pass  # The error below lists the devices that do exist.
    platforms = dict.fromkeys([*(each.platform for each in jax.local_devices()), "cpu"])
    present = [
        f"{name}:{number}"
        for name in platforms
        for number in range(len(jax.local_devices(backend=name)))
    ]
    raise ValueError(f"There is no device {device!r}. Use one of: {', '.join(present)}.")
