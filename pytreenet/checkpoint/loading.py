"""`load`."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.checkpoint import naming
from pytreenet.checkpoint.format import CheckpointError, PathLike
from pytreenet.checkpoint.reading import Opened, opened
from pytreenet.checkpoint.saving import is_trainer, require_module, saved_arrays
from pytreenet.core import editing, state, walking
from pytreenet.core.arrays import describe, is_inexact, to_numpy
from pytreenet.core.drafts import Entry, Mode, Scope, draft_of, fields_of, thaw
from pytreenet.core.errors import dotted, warn_if_discarded
from pytreenet.core.fields import Undrawn
from pytreenet.core.initialising import rebuild
from pytreenet.core.module import Module
from pytreenet.core.reading import read
from pytreenet.core.stacking import widen
from pytreenet.core.unrolling import Roller, scanned_parts
from pytreenet.core.writing import assign

M = TypeVar("M", bound=Module)

Shapes = dict[str, tuple[int, ...]]


def load(
    path: PathLike,
    like: M,
    *,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
    rename: naming.Rename = None,
    cast: bool = False,
) -> M:
    """`like` with the arrays of a safetensors file or sharded folder.

    `like` gives the architecture, the mode and the devices, and with `cast` the dtypes too. It may
    be uninitialised. `only` takes the dotted paths or globs of the arrays to load. `strict=False`
    warns of missing and unexpected names and loads the rest. `rename` maps a file's name to the
    model's, or to None to drop it: a function, or a dict of prefixes such as `{"module.": ""}`.
    """
    with opened(path) as checkpoint:
        model = restore(checkpoint, like, strict, only, rename, cast)
    warn_if_discarded("load", "model", "ptn")
    return model


def restore(
    checkpoint: Opened,
    like: M,
    strict: bool = True,
    only: Any = None,
    rename: naming.Rename = None,
    cast: bool = False,
) -> M:
    """Match the model's structure to the file's and check every shape, then read the arrays."""
    require_module(like)
    only = only if isinstance(only, str | None) else list(only)
    manifest = checkpoint.manifest
    within = "model" if manifest.get("trainer") and not is_trainer(like) else ""
    with _blaming(checkpoint), Scope(Mode.EDIT) as scope:
        model = thaw(like, scope)
        names = naming.translate(checkpoint.shapes, rename, within)
        if only is not None:
            known = [*names.values(), *Roller(model, ()).spread(state.entries_of(model))]
            known += walking.places(model)
            chosen = _with_blocks(model, walking.select(known, only, within=True, argument="only"))
            names = {old: new for old, new in names.items() if new in chosen}
        stored = {new: old for old, new in names.items()}
        shapes = {new: checkpoint.shapes[old] for old, new in names.items()}

        _match_structure(model, manifest, names, shapes, whole=not (only or rename or within))
        if only is None:
            walking.require_built(model)

        if strict and only is None and manifest.get("class") == type(like).__name__:
            _widen_to_stack(model, shapes)
        everything, roller = state.entries_of(model), Roller(model, shapes)
        saved = {*saved_arrays(model), *(shapes if within else ())}
        real = {n: e for n, e in everything.items() if n in saved or roller.reaches(n, saved)}
        entries = roller.spread(real)
        if only is not None:
            known = [*shapes, *everything, *entries]
            chosen = _with_blocks(model, walking.select(known, only, within=True, argument="only"))
            entries = {name: entry for name, entry in entries.items() if name in chosen}
        given = state.fit(model, entries, shapes, strict, 4, naming.prefix_hint(entries, shapes))
        checkpoint.expect({stored[n]: state.placement_of(e.value) for n, e in given.items()})

        def fetch(name: str) -> Any:
            return _as_leaf(
                name, checkpoint.read(stored[name]), entries[name], cast, bool(manifest)
            )

        arrays = roller.gather(real, given, fetch)
        state.write(model, *arrays, keep_dtype=lambda new, old: True, keep_device=False)
        state.fill_unsaved(everything, real if only is None else everything)
        for name, entry in everything.items() if strict and only is None else ():
            if isinstance(entry.value, jax.ShapeDtypeStruct):
                raise ValueError(
                    f"{name} is not in it, and like has only its shape. Pass a real model."
                )
    return model


def _with_blocks(model: Module, names: set[str]) -> set[str]:
    """The name of a scanned array stands for its blocks' too."""
    return names | {dotted(part.path) for part in scanned_parts(model) if part.stored in names}


@contextlib.contextmanager
def _blaming(checkpoint: Opened) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{checkpoint.path}: {error}") from None


def _match_structure(
    model: Module, manifest: dict[str, Any], names: dict[str, str], shapes: Shapes, whole: bool
) -> None:
    """Build, open and tie what the saved model had built, filled and tied."""
    paths = naming.paths_of(names)
    if whole:  # modules that hold no array, too
        paths |= {at: at for at in [*manifest.get("built", ()), *chain(*manifest.get("ties", ()))]}
    rebuild(model, {paths[at]: e for at, e in manifest.get("built", {}).items() if at in paths})
    _open_empty_buffers(model, shapes)
    for alias, source in manifest.get("ties", ()):
        if alias in paths and source in paths:
            _tie_again(model, paths[alias], paths[source], shapes)


def _tie_again(model: Module, alias: str, source: str, shapes: Shapes) -> None:
    """Restore a tie, if the file has all of both ends and `like` treats the two alike."""
    try:
        ends = [read(*walking.locate(model, end, "array or submodule")) for end in (alias, source)]
    except AttributeError:
        return  # the misfit is reported with the others
    roles = []
    for path, end in zip((alias, source), ends, strict=True):
        if isinstance(end, Module):
            found = [(f"{path}.{dotted(at)}", role) for at, role, _ in walking.leaves(end, True)]
        else:
            holder, key = walking.locate(model, path, "array or submodule")
            found = [(path, draft_of(holder).entries[key].slot.role)]
        if any(role.persistent and name not in shapes for name, role in found):
            return
        roles.append([role for _, role in found])
    if roles[0] == roles[1]:
        with contextlib.suppress(ValueError):
            editing.tie(model, alias, source)


def _open_empty_buffers(model: Module, shapes: Shapes) -> None:
    """Make room in a buffer that starts as None and had been filled by the time of the save."""
    for path, node in [*walking.nodes(model)]:
        for key, slot, value in fields_of(node):
            if value is None and slot.role.buffer and (name := dotted((*path, key))) in shapes:
                blank = Undrawn(shapes[name], jnp.dtype("float32"), jax.nn.initializers.zeros)
                assign(draft_of(node), key, blank)


def _widen_to_stack(model: Module, shapes: Shapes) -> None:
    """Let one undrawn model stand for a stack, if all the file's arrays share leading axes."""
    real = state.entries_of(model)
    if not any(isinstance(e.value, Undrawn) and e.slot.role.persistent for e in real.values()):
        return
    entries = Roller(model, shapes).spread(real)
    axes = {
        shape[: max(len(shape) - entries[name].value.ndim, 0)]
        for name, shape in shapes.items()
        if name in entries
    }
    for size in reversed(axes.pop() if len(axes) == 1 else ()):
        widen(model, size)


def _as_leaf(name: str, array: Any, entry: Entry, cast: bool, ours: bool) -> Any:
    wanted, role = entry.value.dtype, entry.slot.role
    keys = {jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in (array.dtype, wanted)}
    quantised = not (ours or role.buffer) and is_inexact(entry.value) and not is_inexact(array)
    if len(keys) > 1 or (quantised and not cast):
        raise ValueError(
            f"{name} is {describe(array)}, where the model has {wanted}. "
            "Use a file that was saved from this architecture, unquantised."
        )
    if True in keys:
        return array
    if cast or role.export is not None:
        array = array.astype(wanted)
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype in (np.float64, np.complex128) and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(
            f"{name} is {array.dtype}, which JAX would round to 32 bits. "
            "Turn on jax_enable_x64, or accept that with cast=True."
        )
    placement = state.placement_of(entry.value)
    return jax.device_put(to_numpy(array, name), placement).block_until_ready()
