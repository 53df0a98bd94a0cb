"""`load`: reading a file into a model, by the steps that `core/state_dict.py` lists."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, dotted, is_inexact, to_numpy, warn_if_discarded
from pytreenet.checkpoint import naming
from pytreenet.checkpoint.format import CheckpointError, PathLike
from pytreenet.checkpoint.reading import Opened, opened
from pytreenet.checkpoint.saving import require_module, saved_arrays
from pytreenet.core import (
    Entry,
    Module,
    Resumable,
    Role,
    Source,
    Targets,
    Undrawn,
    add_stack_axis,
    array_entries,
    assign,
    build_from_examples,
    check_fit,
    draft_of,
    editing,
    fields_of,
    find_field,
    load_arrays,
    load_state,
    match_names,
    old_names_by_new,
    placement_of,
    read,
    renamed_by_layers,
    renaming_layers,
    require_built,
    tie,
    unrolled_arrays,
    walk_arrays,
    walk_nodes,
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
        names = naming.translate(checkpoint.shapes, rename, "model" if takes_model_of_run else "")
        names = _after_layer_rules(names, layers)
        if only is not None:
            chosen = _chosen_names(model, only, names.values())
            names = {old: new for old, new in names.items() if new in chosen}

        # 2. Give the model the structure that the saved one had. A lazy layer may then have new
        # children, with renaming rules of their own.
        keeps_all_names = not (only or rename or takes_model_of_run)
        _match_structure(model, checkpoint, names, keeps_all_names)
        new_layers = {
            name: layer for name, layer in renaming_layers(model).items() if name not in layers
        }
        names = _after_layer_rules(names, new_layers)
        source = _source_of(checkpoint).renamed(names.get)
        if only is None:
            require_built(model)
        if loads_everything and manifest.get("class") == type(like).__name__:
            _stack_to_match(model, source)

        # 3. Check all names and shapes, before any array is read.
        wanted = set(saved_arrays(model))
        if takes_model_of_run:  # A trainer's file also has the arrays that are not persistent.
            wanted.update(source.names)
        targets = Targets(model, source.names, wanted)
        if only is not None:
            chosen = _chosen_names(model, only, source.names)
            targets.shown = {name: entry for name, entry in targets.shown.items() if name in chosen}
        check_fit(targets, source, strict, naming.prefix_hint(targets.shown, source.names))

        # 4. Read the arrays into the model. `_as_leaf` chooses each array's dtype.
        as_leaf = functools.partial(_as_leaf, cast=cast, is_ours=bool(manifest))
        load_arrays(
            targets, source, keeps_dtype=lambda *_: True, keeps_device=False, transform=as_leaf
        )
        targets.draw_the_rest(only_optional=only is not None)
        if loads_everything:
            _require_values(targets.all_entries)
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

    def refuse_quantised(name: str, array: Any, entry: Entry) -> Any:
        if name.endswith("weight") and not is_inexact(array):
            raise CheckpointError(f"{failure}: {name} is {array.dtype}. Use unquantised weights.")
        return array

    misfit = f"{failure}: its weights do not match its config. "
    fix = "Use the config.json that was saved with these weights."
    with opened(path) as checkpoint, _as_checkpoint_errors(misfit), editing(like) as model:
        source = _source_of(checkpoint)
        if rename is not None:
            source = source.renamed(rename)
        if is_transposed is not None:
            source = source.transposed(is_transposed)
        load_state(model, source, transform=refuse_quantised, fix=fix)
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
        raise CheckpointError(f"{prefix}{error}") from None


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


def _match_structure(
    model: Module, checkpoint: Opened, names: dict[str, str], keeps_all_names: bool
) -> None:
    """Build the lazy layers, make the buffers and restore the ties that the saved model had.

    `names` has the model's name for each of the file's arrays that will be loaded.
    """
    built = checkpoint.manifest.get("built", {})  # the example input of each lazy layer, by path
    ties = checkpoint.manifest.get("ties", ())
    shapes = {new: checkpoint.shapes[old] for old, new in names.items()}
    paths = naming.paths_of(names)
    if keeps_all_names:  # Then we also know the paths of modules that hold no array.
        paths |= {path: path for path in itertools.chain(built, *ties)}
    examples = {paths[path]: example for path, example in built.items() if path in paths}
    build_from_examples(model, examples)
    _make_room_in_empty_buffers(model, shapes)
    for alias, source in ties:
        if alias in paths and source in paths:
            _tie_again(model, paths[alias], paths[source], shapes)


def _tie_again(model: Module, alias: str, source: str, in_file: Container[str]) -> None:
    """Restore a tie, if the file has every array of both ends, and the ends have equal roles.

    The roles differ if, for example, the user has frozen one end of `like`.
    """
    try:
        alias_roles, source_roles = _roles_at(model, alias), _roles_at(model, source)
    except AttributeError:
        return  # `check_fit` will report the missing end, with any other misfit.
    for name, role in [*alias_roles, *source_roles]:
        if role.persistent and name not in in_file:
            return
    if [role for _, role in alias_roles] == [role for _, role in source_roles]:
        with contextlib.suppress(ValueError):
            tie(model, alias, source)


def _roles_at(model: Module, name: str) -> list[tuple[str, Role]]:
    """The name and the role of the array `name`, or of each array in the submodule `name`."""
    holder, key = find_field(model, name, "array or submodule")
    value = read(holder, key)
    if not isinstance(value, Module):
        return [(name, draft_of(holder).entries[key].slot.role)]
    return [(f"{name}.{dotted(path)}", role) for path, role, _ in walk_arrays(value, aliases=True)]


def _make_room_in_empty_buffers(model: Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Give each buffer that is None the shape that it has in the file, if the file has it."""
    for path, node in list(walk_nodes(model)):
        for key, slot, value in fields_of(node):
            if value is not None or not slot.role.buffer:
                continue
            name = dotted((*path, key))
            if name in shapes:
                room = Undrawn(shapes[name], jnp.dtype("float32"), jax.nn.initializers.zeros)
                assign(draft_of(node), key, room)


def _stack_to_match(model: Module, source: Source) -> None:
    """Make an uninitialised model a stack, if all of the file's arrays have the same extra axes.

    So `load(path, Net())` opens a saved stack of five nets, whose arrays have a first axis of 5.
    """
    targets = Targets(model, source.names)
    entries = targets.all_entries.values()
    if not any(isinstance(each.value, Undrawn) and each.slot.role.persistent for each in entries):
        return
    leading_axes = set()
    for name in source.names:
        if name in targets.shown:
            shape = source.shape_of(name)
            extra = max(len(shape) - targets.shown[name].value.ndim, 0)
            leading_axes.add(shape[:extra])
    if len(leading_axes) == 1:
        for size in reversed(leading_axes.pop()):
            add_stack_axis(model, size)


def _require_values(entries: Mapping[str, Entry]) -> None:
    """Raise if `like` held only shapes, as from `jax.eval_shape`, and one is still unfilled."""
    for name, entry in entries.items():
        if isinstance(entry.value, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{name} is not in it, and like has only its shape. Pass a real model."
            )


def _as_leaf(name: str, array: Any, entry: Entry, *, cast: bool, is_ours: bool) -> Any:
    """A file's array, checked and put on the device of the `entry` that it goes to.

    The array keeps its dtype, unless `cast`, or unless `save` had converted it. `is_ours` says that
    `save` wrote the file. In another program's file, integers in a weight's place are quantised.
    """
    wanted, role = entry.value.dtype, entry.slot.role
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    wants_key = jnp.issubdtype(wanted, jax.dtypes.prng_key)
    is_int_for_float = is_inexact(entry.value) and not is_inexact(array)
    is_quantised = is_int_for_float and not is_ours and not role.buffer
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
    if array.dtype in (np.float64, np.complex128) and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(
            f"{name} is {array.dtype}, which JAX would round to 32 bits. "
            "Turn on jax_enable_x64, or accept that with cast=True."
        )
    # We wait for the copy, so that the host never holds more than one of the file's arrays.
    return jax.device_put(to_numpy(array, name), placement_of(entry.value)).block_until_ready()
