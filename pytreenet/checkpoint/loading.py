"""`load`: reading a file into a model, by the steps that `core/state_dict.py` lists."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_inexact, printable, to_numpy, warn_if_discarded
from pytreenet.checkpoint import naming, statics, structure
from pytreenet.checkpoint.format import CheckpointError
from pytreenet.checkpoint.paths import PathLike
from pytreenet.checkpoint.reading import Opened, opened
from pytreenet.checkpoint.saving import require_module, saved_arrays
from pytreenet.core import (
    Entry,
    Module,
    Resumable,
    Source,
    Targets,
    array_entries,
    build_from_examples,
    check_fit,
    differing_names,
    editing,
    load_arrays,
    load_state,
    make_plain,
    make_room_for_numbers,
    match_names,
    old_names_by_new,
    placement_of,
    renamed_by_layers,
    renaming_layers,
    require_built,
    unrolled_arrays,
)

M = TypeVar("M", bound=Module)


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
    A warning names any static value, such as a number of heads, that differs from the file's.
    """
    with opened(path) as checkpoint:
        model = restore(checkpoint, like, strict, only, rename, cast)
    warn_if_discarded("load", "model", "ptn")
    return model


def restore(
    checkpoint: Opened,
    like: M,
    strict: bool = True,
    only: str | Iterable[str] | None = None,
    rename: naming.Rename = None,
    cast: bool = False,
) -> M:
    """`load`, from a checkpoint that is open already."""
    require_module(like)
    only = only if isinstance(only, str | None) else list(only)
    manifest = checkpoint.manifest
    takes_model_of_run = bool(manifest.get("trainer")) and not isinstance(like, Resumable)
    loads_everything = strict and only is None
    with _as_checkpoint_errors(f"{checkpoint.path}: "), editing(like) as model:
        # 1. Find the model's name for each of the file's arrays.
        layers = renaming_layers(model)
        within = ["model"] if takes_model_of_run else []
        to_member = structure.way_to_member(like, checkpoint, within) if loads_everything else []
        root = ".".join(within if rename else within + to_member)
        names = naming.translate(checkpoint.shapes, rename, root)
        names = _after_layer_rules(names, layers)
        if only is not None:
            chosen = _chosen_names(model, only, names.values())
            names = {old: new for old, new in names.items() if new in chosen}

        # 2. Give the model the structure that the saved one had. A lazy layer may then have new
        # children, with renaming rules of their own.
        paths = structure.module_paths(manifest, names, None if only or rename else root)
        built = manifest.get("built", {})  # the example input of each lazy layer, by path
        build_from_examples(model, {paths[at]: each for at, each in built.items() if at in paths})
        new_layers = {
            name: layer for name, layer in renaming_layers(model).items() if name not in layers
        }
        names = _after_layer_rules(names, new_layers)
        source = _source_of(checkpoint).renamed(names.get)
        if only is None:
            require_built(model)
        numbers = make_room_for_numbers(model, source.names)
        if to_member or (loads_everything and manifest.get("class") == type(like).__name__):
            structure.stack_to_match(model, source, ensembles=len(to_member))
        structure.make_room_in_empty_buffers(model, source)
        structure.let_modules_match(model, source)
        structure.tie_again(model, manifest.get("ties", ()), paths, source)

        # 3. Check all names and shapes, before any array is read.
        wanted = set(saved_arrays(model))
        if takes_model_of_run:  # A trainer's file also has the arrays that are not persistent.
            wanted.update(source.names)
        targets = Targets(model, source.names, wanted)
        # A number that the file does not have as an array is compared as a static value is.
        kept = {name for each in differing_names(model) for name in targets.shown_names(each)}
        unfilled = [name for name in targets.shown if name not in source.names and name not in kept]
        if only is not None:
            chosen = _chosen_names(model, only, source.names)
            targets.shown = {name: entry for name, entry in targets.shown.items() if name in chosen}
        check_fit(targets, source, strict, naming.prefix_hint(targets.shown, source.names))

        # 4. Read the arrays into the model. `_as_leaf` chooses each array's dtype.
        as_leaf = functools.partial(_as_leaf, cast=cast, manifest=manifest)
        load_arrays(
            targets, source, keeps_dtype=lambda *_: True, keeps_device=False, transform=as_leaf
        )
        targets.draw_the_rest(only_optional=only is not None)
        if loads_everything:
            _require_values(targets.all_entries)
        make_plain(model, numbers)

    # 5. Compare the static values, which no name or shape shows.
    loaded = {
        old: names[old] if names.get(old) in targets.shown else None for old in checkpoint.shapes
    }
    recorded = manifest.get("statics", {})
    statics.warn_of_differences(checkpoint.path, recorded, model, loaded, unfilled)
    return model


def load_published(
    path: PathLike,
    like: M,
    failure: str,
    rename: Callable[[str], str | None] | None = None,
    is_transposed: Callable[[str], Any] | None = None,
) -> M:
    """`like`, as its config describes it, with the weights that another library has published.

    The weights must fit exactly, and they take the model's dtypes. `is_transposed(name)` says
    whether the file has an array's axes reversed, where `name` is the one that `rename` gives.
    `failure` has the words that an error's message begins with.
    """

    def as_weight(name: str, array: Any, entry: Entry) -> Any:
        if name.endswith("weight") and not is_inexact(array):
            raise CheckpointError(f"{failure}: {name} is {array.dtype}. Use unquantised weights.")
        # We cast on the host and wait for the copy, so that no array piles up in the file's dtype.
        cast = to_numpy(array, name).astype(entry.value.dtype, copy=False)
        return jax.device_put(cast).block_until_ready()

    misfit = f"{failure}: its weights do not match its config. "
    fix = "Use the config.json that was saved with these weights."
    with opened(path) as checkpoint, _as_checkpoint_errors(misfit), editing(like) as model:
        source = _source_of(checkpoint)
        if rename is not None:
            source = source.renamed(rename)
        if is_transposed is not None:
            source = source.transposed(is_transposed)
        load_state(model, source, transform=as_weight, fix=fix)
    return model


def _source_of(checkpoint: Opened) -> Source:
    shapes = checkpoint.shapes
    return Source(shapes.keys(), shapes.__getitem__, checkpoint.read, checkpoint.prefetch)


@contextlib.contextmanager
def _as_checkpoint_errors(prefix: str) -> Iterator[None]:
    """Turn a `ValueError` into a `CheckpointError`. `prefix` names the file, as the core cannot."""
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{printable(prefix)}{error}") from None


def _after_layer_rules(names: dict[str, str], layers: Mapping[str, Any]) -> dict[str, str]:
    """`names`, the model's name for each of the file's, after the layers' `rename_on_load`."""
    old_names = old_names_by_new(names, lambda old: renamed_by_layers(layers, names[old]))
    return {old: new for new, old in old_names.items()}


def _chosen_names(model: Module, only: str | Iterable[str], in_file: Iterable[str]) -> set[str]:
    """The names that `only` matches, among the file's and the model's.

    A scan's stored name, such as "body.block.weight", also chooses "body.0.weight" and the others.
    """
    unrolled = unrolled_arrays(model)
    known = [*in_file, *(array.name for array in unrolled), *array_entries(model)]
    chosen = match_names(known, only, within=True, argument="only")
    return chosen | {array.name for array in unrolled if array.stored_name in chosen}


def _require_values(entries: Mapping[str, Entry]) -> None:
    """Raise if `like` held only shapes, as from `jax.eval_shape`, and one is still unfilled."""
    for name, entry in entries.items():
        if isinstance(entry.value, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{printable(name)} is not in it, and like has only its shape. Pass a real model."
            )


def _as_leaf(
    name: str, array: Any, entry: Entry, *, cast: bool, manifest: Mapping[str, Any]
) -> Any:
    """A file's array, checked and put on the device of the `entry` that it goes to.

    The array keeps its dtype, unless `cast`, or unless `save` had converted it. Another program's
    file has an empty `manifest`, and there integers in a weight's place are quantised.
    """
    name, role = printable(name), entry.slot.role
    wanted = array.dtype if structure.was_empty(entry) else entry.value.dtype
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    wants_key = jnp.issubdtype(wanted, jax.dtypes.prng_key)
    is_int_for_float = is_inexact(entry.value) and not is_inexact(array)
    is_quantised = is_int_for_float and not manifest and not role.buffer
    if is_key != wants_key or (is_quantised and not cast):
        raise ValueError(
            f"{name} is {describe(array)}, where the model has {wanted}. "
            "Use a file that was saved from this architecture, unquantised."
        )
    if is_key:
        return array
    if cast or role.export is not None:
        array = array.astype(wanted)
    if not isinstance(array, np.ndarray):
        return array
    # A model that was saved with x64 off computed in 32 bits too, even if it held NumPy's float64.
    loses_bits = manifest.get("x64", True) and not jax.config.jax_enable_x64  # type: ignore[attr-defined]
    if array.dtype in (np.float64, np.complex128) and loses_bits and not cast:
        raise ValueError(
            f"{name} is {array.dtype}, which JAX would round to 32 bits. "
            "Turn on jax_enable_x64, or accept that with cast=True."
        )
    # We wait for the copy, so that the host never holds more than one of the file's arrays.
    return jax.device_put(to_numpy(array, name), placement_of(entry.value)).block_until_ready()
