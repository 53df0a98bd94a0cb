"""`save`: choosing a model's arrays, and writing them so that a crash spoils no file."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pytreenet._base import KeyPath, describe, dotted, is_readable, is_traced
from pytreenet.checkpoint import folders
from pytreenet.checkpoint.format import EXTRA, FLOAT8, PathLike, as_path, encode, to_metadata
from pytreenet.core import (
    Module,
    Resumable,
    Role,
    by_name,
    match_names,
    require_initialised,
    settings_of,
    unrolled_arrays,
    walk_arrays,
    walk_nodes,
    walk_ties,
)

# This matches integers of 2 or 4 bits, and floats of 4, 6 or 8 bits.
_NARROW_DTYPE = re.compile(r"u?int[24]$|float[468]_")


def save(path: PathLike, model: Module, *, only: str | Iterable[str] | None = None) -> None:
    """Write a model, an ensemble or a trainer as a safetensors file, with PyTorch's names.

    `only` takes the dotted paths or globs of the arrays to write, such as a model's adapters. If
    the write fails or the process dies, the file that was at `path` stays whole. A path that ends
    in ".orbax" is an Orbax folder, which several processes can write together.
    """
    target = as_path(path)
    if os.fspath(path).endswith(("/", os.sep)) and not folders.is_orbax_path(target):
        raise IsADirectoryError(f"{path} is a folder. Name a file: {target / 'model.safetensors'}")
    write_checkpoint(target, model, only)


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

    return by_name(
        (path, (role, value))
        for path, role, value in walk_arrays(model, aliases=True)
        if role.persistent or is_in_trainer(path)
    )


def write_checkpoint(
    path: Path,
    model: Module,
    only: str | Iterable[str] | None = None,
    notes: Mapping[str, Any] | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
) -> None:
    """`save`, with `notes` to add to the manifest, and `extras` to store beside the model's arrays.

    The manifest has what `load` needs besides arrays: the ties, and the example input from which
    each lazy layer was built.
    """
    require_module(model)
    require_initialised(model)
    is_orbax = folders.is_orbax_path(path)
    values = _arrays_to_write(model, only, is_orbax)
    values |= {EXTRA + name: array for name, array in (extras or {}).items()}
    examples = {dotted(at): settings_of(node).example.json for at, node in walk_nodes(model)}
    manifest = {
        "class": type(model).__name__,
        "trainer": isinstance(model, Resumable),
        "ties": [[dotted(alias), dotted(source)] for alias, source in walk_ties(model)],
        "built": {name: example for name, example in examples.items() if example},
        **(notes or {}),
    }
    if is_orbax:
        folders.write(path, values, manifest)
        return
    encoded = {name: encode(value) for name, value in values.items()}
    manifest["arrays"] = {name: entry for name, (_, entry) in encoded.items()}
    arrays = {name: array for name, (array, _) in encoded.items()}
    _write_atomically(path, arrays, to_metadata(manifest))


def _arrays_to_write(
    model: Module, only: str | Iterable[str] | None, is_orbax: bool
) -> dict[str, Any]:
    """The arrays that `only` chooses, by the names that they get in the checkpoint.

    A safetensors file has a scan's blocks one by one, as "body.0.weight" and so on. An Orbax folder
    has the whole stack, "body.block.weight", so that the array can stay sharded.
    """
    stored = saved_arrays(model)
    unrolled = [] if is_orbax else unrolled_arrays(model)
    shown = {array.name: array for array in unrolled if array.stored_name in stored}
    chosen = {*stored, *shown}
    if only is not None:
        chosen = match_names(chosen, only, within=True, argument="only")
        if not chosen:
            raise ValueError("only= is empty, so the file would hold nothing. Name some arrays.")

    @functools.cache
    def whole(name: str) -> Any:
        role, value = stored[name]
        return _storable(name, role, value, is_orbax)

    if not shown:
        return {name: whole(name) for name in stored if name in chosen}
    return {
        name: array.cut_from(whole(array.stored_name))
        for name, array in shown.items()
        if name in chosen or array.stored_name in chosen
    }


def _storable(name: str, role: Role, value: Any, is_orbax: bool) -> Any:
    """The value to write for an array. This raises if the array cannot be stored."""
    if is_traced(value) or not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{name} is {describe(value)} with no values. Save outside jit, grad and vmap."
        )
    is_too_narrow = _NARROW_DTYPE.match(str(value.dtype)) and value.dtype not in FLOAT8.values()
    if is_too_narrow or value.dtype == jax.dtypes.float0:
        raise TypeError(
            f"{name} is {value.dtype}, which cannot be stored. Cast it to a wider type."
        )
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


def _write_atomically(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write a file beside `path`, flush it to the disk, and only then rename it to `path`."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path = path.resolve()  # If `path` is a link, we replace its target and keep the link.
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file: {path / 'model.safetensors'}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".pytreenet-", path.parent) as folder:
            partial = Path(folder, "arrays")
            save_file(arrays, partial, metadata)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            # safetensors makes its files private, whatever the umask. So we copy the permissions of
            # the old file, or else those of a new, ordinary file.
            ordinary = Path(folder, "mode")
            ordinary.touch()
            shutil.copymode(path if path.exists() else ordinary, partial)
            partial.replace(path)
    except (OSError, SafetensorError) as error:
        kept = " The file that was there is unchanged." if os.path.exists(path) else ""
        raise OSError(f"Could not write {path}: {error}.{kept}") from error
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
