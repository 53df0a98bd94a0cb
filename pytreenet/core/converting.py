"""Changing the dtype or the device of every array in a draft."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe
from pytreenet.core.drafts import Entry
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node
from pytreenet.core.walking import places, require_built


def as_dtype(value: Any) -> Any:
    """The dtype that `value` names, PyTorch's included, or None if it names none."""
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


def as_placement(device: Any) -> Any:
    """A device or sharding, from one of those, an index, or a name such as "cpu" or "cuda:1"."""
    if isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    if isinstance(device, jax.sharding.PartitionSpec):
        return device
    if not isinstance(device, str | int) and type(device).__module__ != "torch":
        raise TypeError(f"Expected a dtype, a device or a sharding, not {describe(device)}.")
    platform, _, index = (f":{device}" if isinstance(device, int) else str(device)).partition(":")
    try:
        if not index or index.isdigit():
            return jax.local_devices(backend=platform or None)[int(index or 0)]
    except (RuntimeError, IndexError):
        pass
    groups = {d.platform: jax.local_devices(backend=d.platform) for d in jax.local_devices()}
    groups["cpu"] = jax.local_devices(backend="cpu")
    present = [f"{name}:{i}" for name, group in groups.items() for i in range(len(group))]
    raise ValueError(f"There is no device {device!r}. Use one of: {', '.join(present)}.")


def named_device(platform: str, device: Any) -> Any:
    return as_placement(f"{platform}:{device or 0}" if isinstance(device, int | None) else device)


def _entries(root: Node) -> list[Entry]:
    require_built(root)
    return list(dict.fromkeys(draft.entries[key] for draft, key in places(root).values()))


def cast(root: Node, dtype: Any, integers: bool = False) -> None:
    """Cast the floating arrays; complex ones only to a complex dtype; with `integers`, all."""
    to_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    for entry in _entries(root):
        value = entry.value
        chosen = jnp.issubdtype(value.dtype, jnp.inexact if to_complex else jnp.floating)
        chosen |= integers and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        if chosen and entry.slot.role.cast:
            undrawn = isinstance(value, Undrawn)
            entry.value = (
                dataclasses.replace(value, dtype=dtype) if undrawn else value.astype(dtype)
            )


def move(root: Node, placement: Any) -> None:
    for entry in _entries(root):
        if isinstance(entry.value, Undrawn):
            entry.value = dataclasses.replace(entry.value, placement=placement)
        else:
            entry.value = jax.device_put(entry.value, placement)


def convert(root: Node, targets: tuple[Any, ...], device: Any, dtype: Any) -> None:
    """`Module.to`: each target is a dtype, a device, or an array that gives both."""
    for target in targets:
        if isinstance(target, jax.Array):
            dtype = target.dtype
            device = next(iter(target.devices())) if len(target.devices()) == 1 else device
        elif as_dtype(target) is not None:
            dtype = target
        else:
            device = target
    if dtype is not None:
        cast(root, inexact_dtype(dtype, "to"))
    if device is not None:
        move(root, as_placement(device))


def inexact_dtype(value: Any, method: str) -> Any:
    dtype = as_dtype(value)
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{method} takes a floating dtype, such as jnp.bfloat16, not {value!r}.")
    return dtype


def empty(root: Node, placement: Any, recurse: bool) -> None:
    require_built(root)
    for name, (draft, key) in places(root).items():
        entry = draft.entries[key]
        if None in entry.value.shape:
            raise ValueError(f"{name} has no shape yet. Use model.init(key, example_input).")
        if recurse or draft.node is root:
            entry.value = jnp.zeros(entry.value.shape, entry.value.dtype, device=placement)
