"""Checkpoints as Orbax folders, to which each process writes its own shards.

A folder holds one numbered step with two items. "manifest" is JSON, as in a safetensors file.
"arrays" has each array under its position in the manifest, because Orbax would parse a dotted name.
"""

import asyncio
import contextlib
import fnmatch
import functools
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_readable, printable, with_auto_axes
from pytreenet.checkpoint.format import (
    CheckpointError,
    damaged,
    from_metadata,
    is_extra,
    to_metadata,
)
from pytreenet.checkpoint.paths import require_no_broken_link, target_of
from pytreenet.checkpoint.writing import flush_folder

SUFFIX = ".orbax"

# Orbax or TensorStore would take each of these for something else than a part of a folder's name:
# a separator, a recursive glob, a bucket, a lock. Neither can pass on bytes that are not UTF-8.
_MISREAD_IN_PATH = re.compile(r"\\|\*\*|gs:/|\.__lock/|[\ud800-\udfff]")


def is_orbax_path(path: Path) -> bool:
    """Whether the path ends in ".orbax", or is a link to a folder that does."""
    if path.suffix == SUFFIX:
        return True
    return os.path.isdir(path) and Path(os.path.realpath(path)).suffix == SUFFIX


def _orbax() -> Any:
    try:
        return importlib.import_module("orbax.checkpoint")
    except ImportError:
        raise ImportError(
            f"A path that ends in {SUFFIX} needs Orbax. Run: pip install orbax-checkpoint"
        ) from None


def _manager(path: Path, handlers: Any = None, **options: Any) -> Any:
    """Orbax's manager for the folder, as a context that closes it.

    Each save is a new numbered step. Orbax deletes the old step only when the new one is complete.
    """
    orbax = _orbax()
    settings = orbax.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
    manager = orbax.CheckpointManager(target_of(path), options=settings, item_handlers=handlers)
    return contextlib.closing(manager)


class _FinishesReads:
    """A mixin for Orbax's array handlers: a failed read raises only when the others have ended.

    Orbax reads many arrays at once, and closes its event loop at the first failure. TensorStore
    would later report the other reads to that loop, and fail with "Event loop is closed".
    """

    async def deserialize(self, *args: Any, **kwargs: Any) -> Any:
        earlier_tasks = asyncio.all_tasks()
        try:
            return await super().deserialize(*args, **kwargs)  # type: ignore[misc]
        except Exception:
            while reads := asyncio.all_tasks() - earlier_tasks:
                await asyncio.gather(*reads, return_exceptions=True)
            raise


def _reading_handlers() -> dict[str, Any]:
    """Orbax's handler for each item of a checkpoint. Its global handlers are left as they are."""
    orbax = _orbax()
    stock = orbax.type_handlers

    class NumpyHandler(_FinishesReads, stock.NumpyHandler):  # type: ignore[misc, name-defined]
        pass

    class ArrayHandler(_FinishesReads, stock.ArrayHandler):  # type: ignore[misc, name-defined]
        pass

    registry = stock.create_type_handler_registry(
        (np.ndarray, NumpyHandler()), (jax.Array, ArrayHandler())
    )
    return {
        "manifest": orbax.JsonCheckpointHandler(),
        "arrays": orbax.PyTreeCheckpointHandler(type_handler_registry=registry),
    }


def holds_checkpoint(path: Path) -> bool:
    """Whether `path` is a folder with a finished step in it."""
    return os.path.isdir(path) and any(each.name.isdigit() for each in path.iterdir())


def _checksum(array: Any) -> int:
    """The sum over the array's words of `word[i] * (2 * i + 1)`, modulo 2**32.

    We need a checksum because Orbax does not notice a changed bit. Unlike a CRC, this sum can be
    added up from shards, however the array is split among devices.
    """
    word = np.dtype(f"uint{8 * min(array.dtype.itemsize, 4)}")
    if getattr(array, "is_fully_addressable", True):
        words = np.ascontiguousarray(array).reshape(-1).view(word)
        position = np.arange(words.size, dtype=np.uint32)
        return int((words * (2 * position + 1)).sum(dtype=np.uint32))
    return int(_checksum_of_shards(array, array.sharding.mesh, word))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _checksum_of_shards(array: jax.Array, mesh: Any, word: Any) -> Any:
    """`_checksum` on the devices, for an array that is split among processes."""

    def total(array: jax.Array) -> jax.Array:
        words = jnp.atleast_1d(array).view(word).astype(jnp.uint32)
        position = jnp.zeros((), jnp.uint32)
        for axis, size in enumerate(words.shape):  # This gives the flat index with no reshape.
            position = position * size + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        return (words * (2 * position + 1)).sum(dtype=jnp.uint32)

    return with_auto_axes(mesh, total, lambda _: jax.sharding.PartitionSpec(), array)


def write(path: Path, arrays: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
    """Save the arrays and the manifest as the folder's next step. Every process must call this."""
    require_usable_path(path)
    _require_our_folder(path)
    args = _orbax().args
    entries, by_number = {}, {}
    for number, (name, value) in enumerate(arrays.items()):
        array, entries[name] = _encode(value)
        if not array.size:  # Orbax refuses an empty array.
            continue
        if jax.process_count() > 1 and is_readable(array):
            # With several processes, Orbax refuses a local JAX array and some replicated scalars.
            array = np.asarray(array)
        by_number[str(number)] = array
    items = {"manifest": args.JsonSave(to_metadata({**manifest, "arrays": entries}))}
    if by_number:
        items["arrays"] = args.PyTreeSave(by_number)
    with _manager(path, max_to_keep=1) as manager:
        latest = manager.latest_step()
        manager.save(0 if latest is None else latest + 1, args=args.Composite(**items), force=True)
    flush_folder(path)


def require_usable_path(path: Path) -> None:
    """Raise if `path` is an Orbax folder's, and Orbax could not read again what it wrote there."""
    if not is_orbax_path(path):
        return
    path = target_of(path)
    text = path.as_posix()
    if misread := _MISREAD_IN_PATH.search(text):
        cause = repr(misread[0])
    elif not all(fnmatch.fnmatchcase(part, part) for part in path.parts):
        cause = "square brackets"  # Orbax looks for its own files with a glob of the whole path.
    else:
        return
    raise ValueError(
        f"Orbax cannot save to {printable(path)}, because the path has {cause}. "
        "Choose another folder, or a .safetensors file."
    )


def _require_our_folder(path: Path) -> None:
    """Raise if a save to `path` would destroy something that `save` did not write."""
    if path.is_file():
        raise NotADirectoryError(
            f"{printable(path)} is a file, and {SUFFIX} names a folder. Move it away."
        )
    if not path.is_dir():
        return
    for step in path.glob("[0-9]*"):
        if step.name.isdigit() and not (step / "manifest").is_dir():
            raise FileExistsError(
                f"{printable(path)} holds checkpoints that ptn.save did not write, which it would "
                "delete. Name another folder."
            )


def _encode(array: Any) -> tuple[Any, dict[str, Any]]:
    """An array as Orbax can store it, and its entry in the manifest.

    A random key is stored as its integers, so its "stored" shape differs from its "shape".
    """
    entry: dict[str, Any] = {"shape": list(array.shape)}
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        entry["key"] = str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    entry |= {"dtype": array.dtype.name, "stored": list(array.shape), "sum": _checksum(array)}
    return array, entry


class Folder:
    """An open Orbax checkpoint. It has the attributes and methods of a `reading.Checkpoint`."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        if not holds_checkpoint(path):
            require_no_broken_link(path)
            raise FileNotFoundError(
                f"{printable(path)} holds no checkpoint. Name one that ptn.save wrote."
            )
        self.path = path
        self._manager = stack.enter_context(_manager(path, _reading_handlers(), create=False))
        args = _orbax().args
        with self._reporting_damage():
            metadata = self._restore(manifest=args.JsonRestore())["manifest"]
        manifest = from_metadata(metadata, path)
        if manifest is None:
            raise CheckpointError(f"{path} was not written by ptn.save. Open it with Orbax itself.")
        self.manifest: dict[str, Any] = manifest
        self.metadata: dict[str, Any] = manifest.get("metadata", {})
        self._entries = manifest["arrays"]
        self._numbers = {name: str(index) for index, name in enumerate(self._entries)}
        self._prefetched: dict[str, Any] = {}
        self.shapes = {
            name: tuple(entry["shape"])
            for name, entry in self._entries.items()
            if not is_extra(name, manifest)
        }

    def _restore(self, **items: Any) -> Any:
        step = self._manager.latest_step()
        return self._manager.restore(step, args=_orbax().args.Composite(**items))

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds of error.
            # We quote the error and do not chain it, because it shows the path unescaped.
            cause = f"Orbax cannot read it ({type(error).__name__}: {error})"
            raise damaged(self.path, cause) from None

    def prefetch(self, placements: Mapping[str, Any]) -> None:
        """Read these arrays together, and keep them for `read`.

        If an array's placement is a sharding, each process reads only its own shards.
        """
        orbax = _orbax()
        sharded, whole = {}, {}
        for name, placement in placements.items():
            if not np.prod(self._entries[name]["stored"]):
                continue  # An empty array is not stored.
            if isinstance(placement, jax.sharding.NamedSharding):
                sharded[name] = orbax.ArrayRestoreArgs(sharding=placement)
            else:
                whole[name] = orbax.RestoreArgs(restore_type=np.ndarray)
        # Each kind has its own handler, which can wait only for the reads that it started.
        self._fetch(sharded)
        self._fetch(whole)

    def _fetch(self, restore_args: Mapping[str, Any]) -> None:
        if not restore_args:
            return
        wanted = {self._numbers[name]: how for name, how in restore_args.items()}
        request = _orbax().args.PyTreeRestore(
            dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True
        )
        with self._reporting_damage():
            arrays = self._restore(arrays=request)["arrays"]
        self._prefetched |= {name: arrays[self._numbers[name]] for name in restore_args}

    def read(self, name: str) -> Any:
        """One array, which is checked against its checksum."""
        entry = self._entries[name]
        if name not in self._prefetched:
            self.prefetch({name: None})
        array = self._prefetched.pop(name, None)
        if array is None:  # An empty array is not stored.
            array = np.zeros(entry["stored"], jnp.dtype(entry["dtype"]))
        if _checksum(array) != entry["sum"]:
            raise damaged(self.path, f"{name!r} does not match its checksum")
        return jax.random.wrap_key_data(array, impl=entry["key"]) if "key" in entry else array
