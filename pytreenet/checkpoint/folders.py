"""Checkpoints as Orbax folders, to which each process writes its own shards."""

import asyncio
import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import is_readable, with_auto_axes
from pytreenet.checkpoint.format import EXTRA, CheckpointError, damaged, from_metadata, to_metadata

SUFFIX = ".orbax"


def is_orbax_path(path: Path) -> bool:
    return path.suffix == SUFFIX


def _orbax() -> Any:
    try:
        return importlib.import_module("orbax.checkpoint")
    except ImportError:
        raise ImportError(
            f"A path that ends in {SUFFIX} needs Orbax. Run: pip install orbax-checkpoint"
        ) from None


def _manager(path: Path, handlers: Any = None, **options: Any) -> Any:
    """Each save is a numbered step, and the one before goes only when the new one is whole."""
    orbax = _orbax()
    settings = orbax.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
    manager = orbax.CheckpointManager(path.resolve(), options=settings, item_handlers=handlers)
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
    return path.is_dir() and any(each.name.isdigit() for each in path.iterdir())


def _checksum(array: Any) -> int:
    """The sum of word `i` times `2 i + 1`, modulo 2**32. Orbax does not notice a changed bit.

    Unlike a CRC, devices can add it up from their shards, however the array is split.
    """
    word = np.dtype(f"uint{8 * min(array.dtype.itemsize, 4)}")
    if getattr(array, "is_fully_addressable", True):
        words = np.ascontiguousarray(array).reshape(-1).view(word)
        return int((words * (2 * np.arange(words.size, dtype=np.uint32) + 1)).sum(dtype=np.uint32))
    return int(_sum_of_shards(array, array.sharding.mesh, word))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sum_of_shards(array: jax.Array, mesh: Any, word: Any) -> Any:
    def total(array: jax.Array) -> jax.Array:
        words = jnp.atleast_1d(array).view(word).astype(jnp.uint32)
        position = jnp.zeros((), jnp.uint32)
        for axis, size in enumerate(words.shape):
            position = position * size + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        return (words * (2 * position + 1)).sum(dtype=jnp.uint32)

    return with_auto_axes(mesh, total, lambda _: jax.sharding.PartitionSpec(), array)


def write(path: Path, arrays: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file, and {SUFFIX} names a folder. Move it away.")
    for step in path.glob("[0-9]*") if path.is_dir() else ():
        if step.name.isdigit() and not (step / "manifest").is_dir():
            raise FileExistsError(
                f"{path} holds checkpoints that ptn.save did not write, which it would delete. "
                "Name another folder."
            )
    args, entries, stored = _orbax().args, {}, {}
    for index, (name, array) in enumerate(arrays.items()):
        entry: dict[str, Any] = {"shape": list(array.shape)}
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            entry["key"], array = str(jax.random.key_impl(array)), jax.random.key_data(array)
        entry |= {"dtype": array.dtype.name, "stored": list(array.shape), "sum": _checksum(array)}
        entries[name] = entry
        if array.size:  # Orbax refuses an empty array. By number, because it parses names.
            # Among processes it also refuses a local array, and some replicated scalars.
            whole = jax.process_count() > 1 and is_readable(array)
            stored[str(index)] = np.asarray(array) if whole else array
    items = {"manifest": args.JsonSave(to_metadata({**manifest, "arrays": entries}))}
    items |= {"arrays": args.PyTreeSave(stored)} if stored else {}
    with _manager(path, max_to_keep=1) as manager:
        latest = manager.latest_step()
        manager.save(0 if latest is None else latest + 1, args=args.Composite(**items), force=True)


class Folder:
    """An open Orbax checkpoint, read as a `reading.Checkpoint` is."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        if not holds_checkpoint(path):
            raise FileNotFoundError(f"{path} holds no checkpoint. Name one that ptn.save wrote.")
        self.path = path
        self._manager = stack.enter_context(_manager(path, _reading_handlers(), create=False))
        args = _orbax().args
        with self._blaming():
            metadata = self._restore(manifest=args.JsonRestore())["manifest"]
        if (manifest := from_metadata(metadata, path)) is None:
            raise CheckpointError(f"{path} was not written by ptn.save. Open it with Orbax itself.")
        self.manifest: dict[str, Any] = manifest
        self._entries = manifest["arrays"]
        self._numbers = {name: str(index) for index, name in enumerate(self._entries)}
        self._ready: dict[str, Any] = {}
        self.shapes = {
            name: tuple(entry["shape"])
            for name, entry in self._entries.items()
            if not name.startswith(EXTRA)
        }

    def _restore(self, **items: Any) -> Any:
        step = self._manager.latest_step()
        return self._manager.restore(step, args=_orbax().args.Composite(**items))

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise damaged(self.path, f"Orbax cannot read it ({error})") from error

    def prefetch(self, placements: Mapping[str, Any]) -> None:
        """Read these arrays together. Where one has a sharding, a process reads only its shards."""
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
        with self._blaming():
            arrays = self._restore(arrays=request)["arrays"]
        self._ready |= {name: arrays[self._numbers[name]] for name in restore_args}

    def read(self, name: str) -> Any:
        entry = self._entries[name]
        if name not in self._ready:
            self.prefetch({name: None})
        if (array := self._ready.pop(name, None)) is None:
            array = np.zeros(entry["stored"], jnp.dtype(entry["dtype"]))
        if _checksum(array) != entry["sum"]:
            raise damaged(self.path, f"{name!r} does not match its checksum")
        return jax.random.wrap_key_data(array, impl=entry["key"]) if "key" in entry else array
