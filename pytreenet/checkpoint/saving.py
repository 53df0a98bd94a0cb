"""`save`."""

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

from pytreenet._base import describe, dotted, is_readable, is_traced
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


def require_module(model: Any) -> None:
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
    """The persistent arrays, and within a trainer all of them, so that a run goes on exactly."""
    trainers = [at for at, node in walk_nodes(model, aliases=True) if isinstance(node, Resumable)]
    return by_name(
        (at, (role, value))
        for at, role, value in walk_arrays(model, aliases=True)
        if role.persistent or any(at[: len(trainer)] == trainer for trainer in trainers)
    )


def write_checkpoint(
    path: Path,
    model: Module,
    only: str | Iterable[str] | None = None,
    notes: Mapping[str, Any] | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
) -> None:
    """`notes` go in the manifest, and `extras` beside the model's arrays."""
    require_module(model)
    require_initialised(model)
    values = _chosen(model, only, in_shards=folders.is_orbax_path(path))
    values |= {EXTRA + name: array for name, array in (extras or {}).items()}
    examples = {dotted(at): settings_of(node).example.json for at, node in walk_nodes(model)}
    manifest = {
        "class": type(model).__name__,
        "trainer": isinstance(model, Resumable),
        "ties": [[dotted(alias), dotted(source)] for alias, source in walk_ties(model)],
        "built": {name: example for name, example in examples.items() if example},
        **(notes or {}),
    }
    if folders.is_orbax_path(path):
        return folders.write(path, values, manifest)
    encoded = {name: encode(value) for name, value in values.items()}
    manifest["arrays"] = {name: entry for name, (_, entry) in encoded.items()}
    arrays = {name: array for name, (array, _) in encoded.items()}
    return _replace(path, arrays, to_metadata(manifest))


def _chosen(model: Module, only: str | Iterable[str] | None, in_shards: bool) -> dict[str, Any]:
    """By name. A file has a scan's blocks one by one, and a folder has them as they lie."""
    stored = saved_arrays(model)
    unrolled = [] if in_shards else unrolled_arrays(model)
    shown = {array.name: array for array in unrolled if array.stored_name in stored}
    chosen = {*stored, *shown}
    if only is not None:
        chosen = match_names(chosen, only, within=True, argument="only")
        if not chosen:
            raise ValueError("only= is empty, so the file would hold nothing. Name some arrays.")

    @functools.cache
    def whole(name: str) -> Any:
        return _storable(name, *stored[name], in_shards)

    if not shown:
        return {name: whole(name) for name in stored if name in chosen}
    return {
        name: array.cut_from(whole(array.stored_name))
        for name, array in shown.items()
        if name in chosen or array.stored_name in chosen
    }


def _storable(name: str, role: Role, value: Any, in_shards: bool) -> Any:
    if is_traced(value) or not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{name} is {describe(value)} with no values. Save outside jit, grad and vmap."
        )
    narrow = re.match(r"u?int[24]$|float[468]_", str(value.dtype))
    if value.dtype == jax.dtypes.float0 or (narrow and value.dtype not in FLOAT8.values()):
        raise TypeError(
            f"{name} is {value.dtype}, which cannot be stored. Cast it to a wider type."
        )
    if in_shards:
        return value
    if not is_readable(value):
        raise ValueError(
            f"{name} is split among several processes, and a file has one writer. "
            f"Have every process save to one path that ends in {folders.SUFFIX}."
        )
    if role.export is not None:
        exported = np.asarray(value).astype(role.export)
        if np.array_equal(exported, value):
            return exported
    return value


def _replace(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write beside `path`, flush to the disk, and only then rename over it."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path = path.resolve()  # so that a link keeps pointing at the checkpoint
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file: {path / 'model.safetensors'}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".pytreenet-", path.parent) as folder:
            partial, usual = Path(folder, "arrays"), Path(folder, "mode")
            save_file(arrays, partial, metadata)
            usual.touch()  # safetensors makes its files private, whatever the umask
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            shutil.copymode(path if path.exists() else usual, partial)
            partial.replace(path)
    except (OSError, SafetensorError) as error:
        kept = " The file that was there is unchanged." if os.path.exists(path) else ""
        raise OSError(f"Could not write {path}: {error}.{kept}") from error
    with contextlib.suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
