"""`save`: choosing a model's arrays, and refusing whatever `load` could not read again."""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import KeyPath, describe, dotted, is_readable, is_traced, printable, to_numpy
from pytreenet.checkpoint import folders, statics
from pytreenet.checkpoint.format import EXTRA, FLOAT8, encode, to_metadata
from pytreenet.checkpoint.metadata import checked_metadata
from pytreenet.checkpoint.paths import PathLike, as_path, folder_instead_of_file
from pytreenet.checkpoint.writing import write_atomically
from pytreenet.core import (
    Module,
    Resumable,
    Role,
    View,
    by_name,
    match_names,
    members_of,
    read,
    require_initialised,
    settings_of,
    unrolled_arrays,
    walk_arrays,
    walk_nodes,
    walk_ties,
)

_STORABLE_DTYPES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(dtype.name for dtype in FLOAT8.values()),
}

# safetensors keeps one name for itself, and UTF-8 has no surrogates. An Orbax folder has its names
# in JSON, which can hold a lone surrogate, but reads a pair of them back as one character.
_BAD_FILE_NAME = re.compile(r"\A__metadata__\Z|[\ud800-\udfff]")
_BAD_FOLDER_NAME = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")


def save(
    path: PathLike,
    model: Module,
    *,
    only: str | Iterable[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a model, an ensemble or a trainer as a safetensors file, with PyTorch's names.

    `only` takes the dotted paths or globs of the arrays to write, such as a model's adapters. If
    the write fails or the process dies, the file that was at `path` stays whole. A path that ends
    in ".orbax" is an Orbax folder, which several processes can write together.

    `metadata` is a dict of your own notes, which `read_metadata` gives back. Its values may be
    strings, numbers, flags, None, and lists and dicts of those.
    """
    target = as_path(path)
    if os.fspath(path).endswith(("/", os.sep)) and not folders.is_orbax_path(target):
        raise folder_instead_of_file(target)
    notes = None if metadata is None else {"metadata": checked_metadata(metadata)}
    write_checkpoint(target, model, only, notes)


def require_module(model: object) -> None:
    if isinstance(model, type):
        raise TypeError(
            f"Expected a model, not the class {model.__name__}. Use {model.__name__}()."
        )
    if not isinstance(model, Module):
        raise TypeError(
            f"Expected a model or a trainer, not {describe(model)}. "
            "Put several in one with nn.ModuleDict({'model': model, 'opt': opt})."
        )


def saved_arrays(model: Module) -> dict[str, tuple[Role, Any]]:
    """The role and the value of each array that `save` writes, by stored name.

    Those are the persistent arrays. A trainer saves all of its arrays, so that it resumes exactly.
    """
    nodes = walk_nodes(model, aliases=True)
    trainer_paths = [path for path, node in nodes if isinstance(node, Resumable)]

    def is_in_trainer(path: KeyPath) -> bool:
        return any(path[: len(trainer)] == trainer for trainer in trainer_paths)

    # `load` looks up the unsaved arrays by name too, so `by_name` must see them all.
    arrays = by_name((array[0], array) for array in walk_arrays(model, aliases=True))
    return {
        name: (role, value)
        for name, (path, role, value) in arrays.items()
        if role.persistent or is_in_trainer(path)
    }


def member_fields(model: Module) -> list[str]:
    """The way from an ensemble, or a trainer's, to its stack: ["members"]. Other models give []."""
    inner = read(model, "model") if isinstance(model, Resumable) else model
    fields = []
    while members := members_of(inner):
        fields.append(members.field)
        inner = members.stack
    return fields


def _computes_in_64_bits(model: Module) -> bool:
    """False if JAX rounds any float64 that the model holds, as it does NumPy's when x64 is off."""
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array)}
    return jax.config.jax_enable_x64 or not dtypes.isdisjoint(("float64", "complex128"))  # type: ignore[attr-defined]


def write_checkpoint(
    path: Path,
    model: Module,
    only: str | Iterable[str] | None = None,
    notes: Mapping[str, Any] | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
) -> None:
    """`save`, with `notes` to add to the manifest, and `extras` to store beside the model's arrays.

    The manifest has what `load` needs besides arrays: the ties, the example input from which each
    lazy layer was built, and the static values to compare.
    """
    require_module(model)
    require_initialised(model)
    is_orbax = folders.is_orbax_path(path)
    values, left_out = _arrays_to_write(model, only, is_orbax)
    recorded = statics.record(model, View.STORED if is_orbax else View.STATE_DICT, values, left_out)
    values |= {EXTRA + name: array for name, array in (extras or {}).items()}
    examples = [(dotted(at), settings_of(node).example.json) for at, node in walk_nodes(model)]
    manifest = {
        "class": type(model).__name__,
        "trainer": isinstance(model, Resumable),
        "ties": [[dotted(alias), dotted(source)] for alias, source in walk_ties(model)],
        "built": {name: example for name, example in examples if example},
        "statics": recorded,
        "members": member_fields(model),
        "x64": _computes_in_64_bits(model),
        **(notes or {}),
    }
    if is_orbax:
        folders.write(path, values, manifest)
        return
    encoded = {name: encode(value) for name, value in values.items()}
    manifest["arrays"] = {name: entry for name, (_, entry) in encoded.items()}
    arrays = {name: array for name, (array, _) in encoded.items()}
    write_atomically(path, arrays, to_metadata(manifest))


def _arrays_to_write(
    model: Module, only: str | Iterable[str] | None, is_orbax: bool
) -> tuple[dict[str, Any], list[str]]:
    """The arrays that `only` chooses, by their names in the checkpoint, and the other names.

    A safetensors file has a scan's blocks one by one, as "body.0.weight" and so on. An Orbax folder
    has the whole stack, "body.block.weight", so that the array can stay sharded.
    """
    stored = saved_arrays(model)
    unrolled = [] if is_orbax else unrolled_arrays(model)
    shown = by_name(((array.name,), array) for array in unrolled if array.stored_name in stored)
    chosen = {*stored, *shown}
    if only is not None:
        chosen = match_names(chosen, only, within=True, argument="only")
        if not chosen:
            raise ValueError("only= is empty, so the file would hold nothing. Name some arrays.")

    @functools.cache
    def whole(name: str) -> Any:
        role, value = stored[name]
        return storable(printable(name), role, value, is_orbax)

    if shown:
        values = {
            name: array.cut_from(whole(array.stored_name))
            for name, array in shown.items()
            if name in chosen or array.stored_name in chosen
        }
    else:
        values = {name: whole(name) for name in stored if name in chosen}
    for name in values:
        if (_BAD_FOLDER_NAME if is_orbax else _BAD_FILE_NAME).search(name):
            raise ValueError(f"A checkpoint cannot hold an array named {name!r}. Rename its key.")
    return values, [name for name in shown or stored if name not in values]


def storable(name: str, role: Role, value: Any, is_orbax: bool) -> Any:
    """The value to write for an array. This raises if the array cannot be stored."""
    if is_traced(value) or not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"{name} is {describe(value)} with no values. Save outside jit, grad and vmap."
        )
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        _require_known_generator(name, value)
    elif value.dtype.name not in _STORABLE_DTYPES:
        raise TypeError(
            f"{name} is {value.dtype}, which cannot be stored. Cast it to a type such as float32."
        )
    if not isinstance(value, jax.Array):
        # `jax.tree.map` can put any NumPy array in a model. Files have this machine's byte order.
        value = np.asarray(value, value.dtype.newbyteorder("="))
        to_numpy(value, name)  # This raises, as `load` would, if JAX cannot hold the integers.
    if is_orbax:
        return value
    if not is_readable(value):
        raise ValueError(
            f"{name} is split among several processes, and a file has one writer. "
            f"Have every process save to one path that ends in {folders.SUFFIX}."
        )
    if role.export is not None:  # We use the dtype of the `state_dict`, if that loses nothing.
        exported = np.asarray(value).astype(role.export)
        if np.array_equal(exported, value):
            return exported
    return value


def _require_known_generator(name: str, key: Any) -> None:
    """A file has only the name of a key's generator, so JAX must know the generator by that."""
    generator = str(jax.random.key_impl(key))
    try:
        jax.eval_shape(lambda: jax.random.key(0, impl=generator))
    except ValueError:
        raise TypeError(
            f"{name} is a key of a custom generator, which cannot be stored. "
            "Keep jax.random.key_data(key) in the model instead."
        ) from None
