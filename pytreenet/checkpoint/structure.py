"""Giving a draft the structure that the saved model had: its stack, its buffers and its ties."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import dotted
from pytreenet.checkpoint import naming
from pytreenet.checkpoint.reading import Opened
from pytreenet.checkpoint.saving import member_fields
from pytreenet.core import (
    Entry,
    Module,
    Resumable,
    Role,
    Source,
    Targets,
    Undrawn,
    View,
    add_stack_axis,
    assign,
    draft_of,
    fields_of,
    find_field,
    read,
    shown_modules,
    tie,
    unrolled_arrays,
    walk_arrays,
    walk_nodes,
)


def way_to_member(like: Module, checkpoint: Opened, within: list[str]) -> list[str]:
    """The fields that lead from the saved ensemble to its stack, if `like` is just one member.

    `within` leads to the saved model. The answer is empty if the file holds no ensemble there, or
    if `like` is an ensemble too.
    """
    manifest = checkpoint.manifest
    is_old_ensemble = manifest.get("class") == "Ensemble"  # The first files lack the next key.
    fields: list[str] = manifest.get("members", ["members"] if is_old_ensemble else [])
    fields = fields[: max(len(fields) - len(member_fields(like)), 0)]
    in_model = naming.beneath(checkpoint.shapes, ".".join(within))
    in_stack = naming.beneath(checkpoint.shapes, ".".join(within + fields))
    return fields if len(in_stack) == len(in_model) and not isinstance(like, Resumable) else []


def module_paths(
    manifest: Mapping[str, Any], names: Mapping[str, str], root: str | None
) -> dict[str, str]:
    """The model's path for the file's lazy layers and for the ends of its ties.

    `names` has the model's name for each array that will be loaded. `root` is the model's place in
    the file, if nothing is renamed or left out. Then a module that holds no array has a path too.
    """
    paths = naming.paths_of(names)
    if root is not None:
        listed = itertools.chain(manifest.get("built", {}), *manifest.get("ties", ()))
        paths |= naming.beneath(listed, root)
    return paths


def tie_again(
    model: Module, ties: Iterable[list[str]], paths: Mapping[str, str], source: Source
) -> None:
    """Restore each tie for which the file has every array of both ends, if the roles are equal.

    The roles differ if, for example, the user has frozen one end of `like`.
    """
    ends = [
        (paths[first], paths[second])
        for first, second in ties
        if first in paths and second in paths
    ]
    if not ends:
        return
    # A tie has the stored name of a scan's array, where a file may have the blocks one by one.
    unrolled = unrolled_arrays(model)
    lacking = {array.stored_name for array in unrolled if array.name not in source.names}
    in_file = {*source.names, *(array.stored_name for array in unrolled)}
    in_file -= lacking - {*source.names}
    for alias, original in ends:
        try:
            alias_roles, original_roles = _roles_at(model, alias), _roles_at(model, original)
        except AttributeError:
            continue  # `check_fit` will report the missing end, with any other misfit.
        needed = [name for name, role in alias_roles + original_roles if role.persistent]
        has_equal_roles = [role for _, role in alias_roles] == [role for _, role in original_roles]
        if has_equal_roles and in_file.issuperset(needed):
            with contextlib.suppress(ValueError):
                tie(model, alias, original)


def _roles_at(model: Module, name: str) -> list[tuple[str, Role]]:
    """The name and the role of the array `name`, or of each array in the submodule `name`."""
    holder, key = find_field(model, name, "array or submodule")
    value = read(holder, key)
    if not isinstance(value, Module):
        return [(name, draft_of(holder).entries[key].slot.role)]
    return [(f"{name}.{dotted(path)}", role) for path, role, _ in walk_arrays(value, aliases=True)]


def let_modules_match(model: Module, source: Source) -> None:
    """Show the file's shapes to each module that has several forms, as an optimizer has."""
    for path, node in list(walk_nodes(model)):
        if match_file := getattr(type(node), "__match_file__", None):
            own_names = naming.beneath(source.names, dotted(path))
            match_file(node, {own: source.shape_of(name) for name, own in own_names.items()})


def make_room_in_empty_buffers(model: Module, source: Source) -> None:
    """Give each buffer that is None the shape that it has in the file, if the file has it."""
    empty = [
        (path, node, key)
        for path, node in walk_nodes(model)
        for key, slot, value in fields_of(node)
        if value is None and slot.role.buffer
    ]
    if not empty:
        return
    # A file may have a scan's blocks one by one. The last block's indices tell the stack's sizes.
    last_blocks = {each.stored_path: each for each in shown_modules(model, View.STATE_DICT)}
    for path, node, key in empty:
        name, indices = dotted((*path, key)), []
        if name not in source.names and path in last_blocks:
            name, indices = dotted((*last_blocks[path].path, key)), [*last_blocks[path].indices]
        if name in source.names:
            shape = list(source.shape_of(name))
            for axis, last_index in sorted(indices):
                shape.insert(axis, last_index + 1)
            assign(draft_of(node), key, Undrawn(tuple(shape), jnp.dtype("float32"), _room))


def _room(key: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """The initialiser that marks a buffer that was None, and so takes an array of any dtype."""
    return jnp.zeros(shape, dtype)


def was_empty(entry: Entry) -> bool:
    """Whether the entry is a buffer that `make_room_in_empty_buffers` has given a shape."""
    return isinstance(entry.value, Undrawn) and entry.value.init is _room


def stack_to_match(model: Module, source: Source, ensembles: int) -> None:
    """Make an uninitialised model a stack, if all of the file's arrays have the same extra axes.

    So `load(path, Net())` opens a saved stack of five nets, whose arrays have a first axis of 5.
    If the file's arrays come from within `ensembles`, there must be one extra axis for each.
    """
    targets = Targets(model, source.names)
    entries = targets.all_entries.values()
    is_undrawn = any(isinstance(e.value, Undrawn) and e.slot.role.persistent for e in entries)
    has_only_shapes = any(isinstance(e.value, jax.ShapeDtypeStruct) for e in entries)
    if has_only_shapes or not (is_undrawn or ensembles):
        return
    leading_axes = set()
    for name in source.names:
        if name in targets.shown:
            shape = source.shape_of(name)
            extra = max(len(shape) - targets.shown[name].value.ndim, 0)
            leading_axes.add(shape[:extra])
    if len(leading_axes) != 1:
        return
    (sizes,) = leading_axes
    if not ensembles or len(sizes) == ensembles:
        for size in reversed(sizes):
            add_stack_axis(model, size)
