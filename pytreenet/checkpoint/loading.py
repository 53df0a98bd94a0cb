"""`load`."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.checkpoint.format import CheckpointError, PathLike
from pytreenet.checkpoint.reading import Checkpoint, opened
from pytreenet.checkpoint.saving import is_trainer, require_module
from pytreenet.core import editing, state, walking
from pytreenet.core.arrays import describe, to_numpy
from pytreenet.core.drafts import Entry, Mode, Scope, draft_of, fields_of, thaw
from pytreenet.core.errors import dotted, warn_if_discarded
from pytreenet.core.fields import Undrawn
from pytreenet.core.initialising import rebuild
from pytreenet.core.module import Module
from pytreenet.core.writing import assign

M = TypeVar("M", bound=Module)

Rename = Callable[[str], str | None]
Shapes = dict[str, tuple[int, ...]]


def load(
    path: PathLike,
    like: M,
    *,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str | None] | Rename | None = None,
) -> M:
    """`like` with the arrays of a safetensors file or sharded folder, in the file's dtypes.

    `like` gives the architecture, the mode and the devices, and may be uninitialised. `only` takes
    the dotted paths or globs of the arrays to load. `strict=False` warns of missing and unexpected
    names and loads the rest. `rename` maps a file's name to the model's, or to None to drop it: a
    function, or a dict of prefixes such as `{"module.": ""}`.
    """
    with opened(path) as checkpoint:
        model = restore(checkpoint, like, strict, only, rename)
    warn_if_discarded("load", "model", "ptn")
    return model


def restore(
    checkpoint: Checkpoint, like: M, strict: bool = True, only: Any = None, rename: Any = None
) -> M:
    require_module(like)
    manifest, rename = checkpoint.manifest, _as_function(rename)
    if manifest.get("trainer") and not is_trainer(like):
        rename = _within_trainer(rename)
    with Scope(Mode.EDIT) as scope:
        model = thaw(like, scope)
        try:
            _fill(model, checkpoint, _names(checkpoint, rename), rename, strict, only)
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{checkpoint.path}: {error}") from None
    return model


def _fill(
    model: Module,
    checkpoint: Checkpoint,
    names: dict[str, str],
    rename: Rename,
    strict: bool,
    only: Any,
) -> None:
    """Match the model's structure to the file's and check every shape, then read the arrays."""
    manifest = checkpoint.manifest
    shapes = {name: checkpoint.shapes[stored] for name, stored in names.items()}
    built = {_module_name(at, rename): example for at, example in manifest.get("built", {}).items()}
    rebuild(model, built)
    walking.require_built(model)
    _open_empty_buffers(model, shapes)
    for pair in manifest.get("ties", ()) if only is None else ():
        ends = [_module_name(end, rename) or rename(end) for end in pair]
        with contextlib.suppress(AttributeError, ValueError):  # the misfit is reported below
            editing.tie(model, str(ends[0]), str(ends[1]))

    everything = state.entries_of(model)
    whole = is_trainer(model)
    entries = {
        name: entry
        for name, entry in everything.items()
        if entry.slot.role.persistent or whole or (manifest.get("trainer") and name in shapes)
    }
    if only is not None:
        chosen = walking.select({**entries, **shapes}, only, within=True)
        entries = {name: entry for name, entry in entries.items() if name in chosen}
        shapes = {name: shape for name, shape in shapes.items() if name in chosen}
    if manifest:
        _widen_to_stack(everything, shapes)
    given = state.fit(model, entries, shapes, strict, 5, _prefix_hint(entries, shapes))

    def fetch(name: str) -> Any:
        return _as_leaf(name, checkpoint.read(names[name]), entries[name])

    state.write(model, given, fetch, keep_dtype=lambda new, old: True, keep_device=False)
    state.fill_unsaved(everything, entries if only is None else everything)
    for name, entry in everything.items() if strict and only is None else ():
        if isinstance(entry.value, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{name} is not in it, and like has only its shape. Pass Model() itself."
            )


def _as_function(rename: Any) -> Rename:
    if callable(rename):
        return rename  # type: ignore[no-any-return]
    prefixes = sorted(rename or {}, key=len, reverse=True)

    def by_prefix(name: str) -> str | None:
        for old in prefixes:
            if name.startswith(old):
                return None if rename[old] is None else str(rename[old]) + name[len(old) :]
        return name

    return by_prefix


def _within_trainer(rename: Rename) -> Rename:
    return lambda name: rename(name.removeprefix("model.")) if name.startswith("model.") else None


def _module_name(name: str, rename: Rename) -> str | None:
    """A submodule's name in the model, found by renaming an imagined array inside it."""
    renamed = rename(f"{name}.weight" if name else "weight")
    return None if renamed is None else renamed.rpartition(".")[0]


def _names(checkpoint: Checkpoint, rename: Rename) -> dict[str, str]:
    """The file's name for each name in the model."""
    names: dict[str, str] = {}
    for stored in checkpoint.shapes:
        name = rename(stored)
        if name in names:
            raise ValueError(f"rename maps both {names[name]} and {stored} to {name}. Drop one.")
        if name is not None:
            names[name] = stored
    return names


def _open_empty_buffers(model: Module, shapes: Shapes) -> None:
    """Make room in a buffer that starts as None and had been filled by the time of the save."""
    for path, node in [*walking.nodes(model)]:
        for key, slot, value in fields_of(node):
            if value is None and slot.role.buffer and (name := dotted((*path, key))) in shapes:
                blank = Undrawn(shapes[name], jnp.dtype("float32"), jax.nn.initializers.zeros)
                assign(draft_of(node), key, blank)


def _widen_to_stack(entries: dict[str, Entry], shapes: Shapes) -> None:
    """Let one undrawn model stand for an ensemble, if all the file's arrays share leading axes."""
    if not all(isinstance(entries[name].value, Undrawn) for name in shapes.keys() & entries.keys()):
        return
    axes = {
        shape[: max(len(shape) - entries[name].value.ndim, 0)]
        for name, shape in shapes.items()
        if name in entries
    }
    if len(axes) == 1 and (leading := axes.pop()):
        for entry in set(entries.values()):
            value = entry.value
            if isinstance(value, Undrawn):
                repeat = _Repeat(value.init, len(leading))
                entry.value = dataclasses.replace(value, shape=leading + value.shape, init=repeat)
            else:
                entry.value = jnp.broadcast_to(value, leading + value.shape)


@dataclasses.dataclass(frozen=True)
class _Repeat:
    init: Any
    axes: int

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jnp.broadcast_to(self.init(key, shape[self.axes :], dtype), shape)


def _prefix_hint(entries: Iterable[str], shapes: Iterable[str]) -> str | None:
    """The `rename=` that would mend most names, if they differ only by a prefix."""
    missing, unexpected = set(entries) - set(shapes), set(shapes) - set(entries)
    votes = collections.Counter[tuple[str, str]]()
    for names, others, strip in ((unexpected, missing, True), (missing, unexpected, False)):
        for name in sorted(names):
            for cut in (i + 1 for i, character in enumerate(name) if character == "."):
                if name[cut:] in others:
                    votes[(name[:cut], "") if strip else ("", name[:cut])] += 1
    for (old, new), count in votes.most_common(1):
        if 2 * count > min(len(missing), len(unexpected)):
            return f"The names differ by a prefix. Pass rename={{{old!r}: {new!r}}}."
    return None


def _as_leaf(name: str, array: Any, entry: Entry) -> Any:
    wanted = entry.value.dtype
    if len({jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in (array.dtype, wanted)}) > 1:
        raise ValueError(f"{name} is {describe(array)}, where the model has {wanted}. Fix like.")
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype in (np.float64, np.complex128) and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(
            f"{name} is {array.dtype}, which JAX would round to 32 bits. "
            'Use jax.config.update("jax_enable_x64", True).'
        )
    if entry.slot.role.export is not None:
        array = array.astype(wanted)
    return jax.device_put(to_numpy(array, name)).block_until_ready()
