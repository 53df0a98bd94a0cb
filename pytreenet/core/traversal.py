"""Traversal: every module and every array of a model by path, and lookup by dotted name."""

import enum
import fnmatch
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from pytreenet._base import KeyPath, dotted, gathered, nearest
from pytreenet.core.drafts import Draft, Entry, draft_of, snapshot
from pytreenet.core.fields import Role, Undrawn, uninitialised
from pytreenet.core.layout import Kind, Node, Packed, StackedChild, Tie
from pytreenet.core.reading import fields_of, keys_of, read, settings_of, stack_axes
from pytreenet.core.rng import BlockIndex, BlockStep, MemberStep

# Walking


def walk_ties(node: Any, path: KeyPath = ()) -> Iterator[Tie]:
    """Every alias and its source, inner ties first."""
    values, layout = node._state
    for key, position in layout.positions.items():
        if isinstance(values[position], Node):
            yield from walk_ties(values[position], (*path, key))
    for alias, source in layout.ties:
        yield (*path, *alias), (*path, *source)


def _alias_paths(root: Node) -> set[KeyPath]:
    if root._draft and not _has_tied_entry(root._draft):
        return set()  # `walk_ties` would have to freeze a copy of the whole draft.
    return {alias for alias, _ in walk_ties(root)}


def _has_tied_entry(draft: Draft) -> bool:
    draft.node._settle(final=False)
    for entry in draft.entries.values():
        is_child = entry.slot.kind is Kind.CHILD and isinstance(entry.value, Node)
        if entry.places or (is_child and _has_tied_entry(draft_of(entry.value))):
            return True
    return False


def _walk(node: Any, path: KeyPath, skipped: set[KeyPath]) -> Iterator[tuple[KeyPath, Any]]:
    yield path, node
    for key, slot, value in fields_of(node):
        if slot.kind is Kind.CHILD and isinstance(value, Node) and (*path, key) not in skipped:
            yield from _walk(value, (*path, key), skipped)


def walk_nodes(root: Node, aliases: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    """Every module and `Packed` node, parents first. A tied module comes once, unless `aliases`."""
    return _walk(root, (), set() if aliases else _alias_paths(root))


def walk_modules(root: Node, aliases: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    """`walk_nodes`, without the `Packed` nodes, which users never see."""
    return ((path, n) for path, n in walk_nodes(root, aliases) if not isinstance(n, Packed))


def own_children(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The children of this module, with those in its tuples and foreign pytrees."""
    for key, slot, value in fields_of(node):
        if isinstance(value, Packed):
            yield from own_children(value, (*path, key))
        elif slot.kind is Kind.CHILD and isinstance(value, Node):
            yield (*path, key), value


def own_arrays(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Role, Any]]:
    """The arrays of this module, with those in its tuples and foreign pytrees."""
    for key, slot, value in fields_of(node):
        if slot.kind is Kind.LEAF:
            yield (*path, key), slot.role, value
        elif isinstance(value, Packed):
            yield from own_arrays(value, (*path, key))


def walk_arrays(root: Node, aliases: bool = False) -> Iterator[tuple[KeyPath, Role, Any]]:
    """A module's own arrays, then its children's. A tied array comes once, unless `aliases`."""
    root = snapshot(root)
    skipped = set() if aliases else _alias_paths(root)
    for module_path, node in _walk(root, (), skipped):
        if not isinstance(node, Packed):
            for path, role, value in own_arrays(node, module_path):
                if not skipped or not any(path[: i + 1] in skipped for i in range(len(path))):
                    yield path, role, value


def number_leaves(root: Node) -> Any:
    """The model with each leaf replaced by its position. An alias reads as its source's number."""
    structure: Any = jax.tree.structure(root)
    return structure.unflatten(range(structure.num_leaves))


def named_arrays(
    root: Node, buffers: bool, prefix: str, recurse: bool, aliases: bool
) -> Iterator[tuple[str, Any]]:
    """`Module.named_parameters`, or with `buffers` `Module.named_buffers`."""
    require_built(root)
    own_paths = None if recurse else {path for path, _, _ in own_arrays(root)}
    return (
        (dotted((prefix, *path) if prefix else path), value)
        for path, role, value in walk_arrays(root, aliases)
        if role.buffer == buffers and (own_paths is None or path in own_paths)
    )


def by_name(pairs: Iterable[tuple[KeyPath, Any]]) -> dict[str, Any]:
    """A dict by dotted name, from pairs of a path and a value."""
    named = {}
    for path, value in pairs:
        name = dotted(path)
        if name in named:
            raise ValueError(f"Two arrays have the dotted name {name!r}. Rename one dict key.")
        named[name] = value
    return named


def array_places(root: Node) -> dict[str, tuple[Draft, Hashable]]:
    """The draft and the key that hold each array of a draft, under each of the array's names."""
    return by_name(
        ((*path, key), (draft_of(node), key))
        for path, node in walk_nodes(root, aliases=True)
        for key, slot, _ in fields_of(node)
        if slot.kind is Kind.LEAF
    )


def array_entries(root: Node) -> dict[str, Entry]:
    """The entry of each array of a draft, under each of its names. Aliases come last."""
    sources, aliases = {}, {}
    for name, (draft, key) in array_places(root).items():
        entry = draft.entries[key]
        if entry.is_alias(draft.entries, key):
            aliases[name] = entry
        else:
            sources[name] = entry
    return sources | aliases


# Whether `init` has run


def require_built(root: Node) -> None:
    """Raise if a lazy layer may still add arrays, so that a list of them would be incomplete."""
    for path, node in walk_nodes(root):
        is_being_made = node._draft is not None and node._draft.scope.owner is node
        if settings_of(node).unbuilt and not is_being_made and not has_open_shapes(node):
            raise uninitialised(dotted(path) or type(node).__name__, lazy=True)


def has_open_shapes(node: Node) -> bool:
    """Whether the module has declared an array with None among its sizes."""
    return any(isinstance(v, Undrawn) and None in v.shape for _, _, v in own_arrays(node))


def require_initialised(module: Node, path: KeyPath = ()) -> None:
    """Raise the usual error if `module` has an array that `init` has not drawn, or a lazy layer.

    The error names the layer by its path in `module`, after the keys in `path`.
    """
    for inner_path, node in walk_nodes(module):
        name = (*path, *inner_path) or (type(node).__name__,)
        if settings_of(node).unbuilt:
            raise uninitialised(dotted(name), lazy=True)
        for key, _, value in fields_of(node):
            if isinstance(value, Undrawn):
                raise uninitialised(dotted((*name, key)))


# Lookup by name


def find_field(root: Node, name: str, what: str) -> tuple[Any, Hashable]:
    """The module that holds the field with this dotted name, and the field's key in it.

    `what` is "submodule", "parameter", "buffer" or "array or submodule".
    """
    found = _search(root, name)
    if found is None:
        hint = nearest(name, _names_of_kind(root, what))
        raise AttributeError(f"{type(root).__name__} has no {what} {name!r}.{hint}")
    holder, key = found
    slot, value = next((slot, value) for k, slot, value in fields_of(holder) if k == key)
    array = "buffer" if slot.role.buffer else "parameter"
    actual = {Kind.LEAF: array, Kind.CHILD: "submodule", Kind.STATIC: "static value"}[slot.kind]
    if actual == what or (what == "array or submodule" and slot.kind is not Kind.STATIC):
        return found
    if what == "submodule" and callable(value):  # A function may sit among the layers.
        return found
    raise AttributeError(f"{name!r} is a {actual} of {type(root).__name__}; expected {what}.")


def _search(node: Any, name: str) -> tuple[Any, Hashable] | None:
    """Dict keys may hold dots or be numbers, so we match the name and do not split it."""
    if name in keys_of(node):
        return node, name
    for key, _, value in fields_of(node):
        if str(key) == name:
            return node, key
        may_hold_it = isinstance(value, Node) and name.startswith(f"{key}.")
        if may_hold_it and (found := _search(value, name.removeprefix(f"{key}."))):
            return found
    return None


def _names_of_kind(root: Node, what: str) -> list[str]:
    names = []
    if "submodule" in what:
        names += [dotted(path) for path, _ in walk_modules(root, aliases=True)]
    for path, role, _ in walk_arrays(root, aliases=True):
        if what in ("array or submodule", "buffer" if role.buffer else "parameter"):
            names.append(dotted(path))
    return names


def match_names(
    names: Iterable[str], globs: str | Iterable[str], within: bool = False, argument: str = "at"
) -> set[str]:
    """The names that the glob or globs match, and with `within` also the names beneath a match.

    A glob that matches nothing is an error, which calls it `argument`.
    """
    names, chosen = list(names), set[str]()
    for glob in [globs] if isinstance(globs, str) else globs:
        patterns = [glob]
        if within:
            patterns.append(f"{glob}.*" if glob else "*")
        found = {n for n in names if n == glob or any(fnmatch.fnmatchcase(n, p) for p in patterns)}
        if not found:
            raise ValueError(f"{argument}={glob!r} matches nothing.{nearest(glob, names)}")
        chosen |= found
    return chosen


# The names that users see


class View(enum.Enum):
    """A place in which users see the names of a model's parts."""

    STORED = enum.auto()  # fields, `named_parameters`, sharding rules
    STATE_DICT = enum.auto()  # `state_dict` and files
    BLOBS = enum.auto()  # `inspect`
    SUMMARY = enum.auto()


# What each view shows in place of the field that holds a stack. An empty string shows nothing.
# Say that `body` keeps a numbered stack in `block`, and `heads` an unnumbered one in `members`.
_SHOWN_AS = {
    # view            numbered   unnumbered
    View.STORED:     ("{field}", "{field}"),  # body.block.weight   heads.members.weight
    View.STATE_DICT: ("{index}", "{field}"),  # body.0.weight       heads.members.weight
    View.BLOBS:      ("{index}", ""),         # body.0.weight       heads.weight
    View.SUMMARY:    ("*",       ""),         # body.*.weight       heads.weight
}  # fmt: skip


def _template(child: StackedChild, view: View) -> str:
    numbered, unnumbered = _SHOWN_AS[view]
    return numbered if child.numbered else unnumbered


def _shown_step(child: StackedChild, view: View, index: Any = None) -> KeyPath:
    """What the field that holds a stack adds to a path in this view, for the model at `index`."""
    text = _template(child, view).format(field=child.field, index=index)
    return (text,) if text else ()


def shown_path(path: KeyPath, view: View) -> KeyPath:
    """The path of a running layer, which a lift may have taken into a stack, in this view."""
    shown: list[Hashable] = []
    for step in path:
        if isinstance(step, MemberStep):
            shown += _shown_step(StackedChild(step.field, numbered=False), view)
        elif isinstance(step, BlockStep | BlockIndex):
            shown += _shown_step(StackedChild(str(step), numbered=True), view, step)
        else:
            shown.append(step)
    return tuple(shown)


class ShownModule(NamedTuple):
    """A module as a view shows it."""

    node: Any
    path: KeyPath
    stored_path: KeyPath
    parent_path: KeyPath
    # If the view shows a stack's models one by one: each such stack's axis, and the index on it.
    indices: tuple[tuple[int, int], ...]


def shown_modules(root: Node, view: View) -> Iterator[ShownModule]:
    """Every module under each of its names in this view, parents first."""

    def walk(module: ShownModule) -> Iterator[ShownModule]:
        yield module
        stacked = type(module.node).__stacked_child__
        for keys, node in own_children(module.node):
            stored_path = (*module.stored_path, *keys)
            steps = [(keys, module.indices)]
            if stacked is not None and keys == (stacked.field,):
                steps = _steps_into_stack(module, stacked, view)
            for step, indices in steps:
                path = (*module.path, *step)
                yield from walk(ShownModule(node, path, stored_path, module.path, indices))

    return walk(ShownModule(snapshot(root), (), (), (), ()))


def _steps_into_stack(holder: ShownModule, stacked: StackedChild, view: View) -> list[Any]:
    if _template(stacked, view) != "{index}":
        return [(_shown_step(stacked, view), holder.indices)]
    axis = _axis_of_stack(holder.node, stacked)
    return [
        (_shown_step(stacked, view, index), (*holder.indices, (axis, index)))
        for index in range(read(holder.node, "n"))
    ]


def array_ranks(module: Node) -> dict[str, int]:
    """The number of axes of each array, by dotted name."""
    arrays = by_name((path, value) for path, _, value in walk_arrays(module))
    return {name: array.ndim for name, array in arrays.items() if hasattr(array, "ndim")}


def _axis_of_stack(holder: Node, stacked: StackedChild) -> int:
    """The axis along which a numbered stack lies. Each stack around it has put an axis first."""
    ranks_when_made = read(holder, "_ranks") or {}  # `Stacked` keeps this field.
    for name, rank in array_ranks(read(holder, stacked.field)).items():
        if name in ranks_when_made:
            return max(rank - int(ranks_when_made[name]), 0)
    return stack_axes(holder)  # That array is gone, as a weight is once it has been quantised.


class ShownArray(NamedTuple):
    """An array as a view shows it. That may be one block's slice of a stored array."""

    module: ShownModule
    keys: KeyPath  # the way from the module to the array

    @property
    def name(self) -> str:
        return dotted((*self.module.path, *self.keys))

    @property
    def stored_name(self) -> str:
        return dotted((*self.module.stored_path, *self.keys))

    @property
    def indices(self) -> tuple[tuple[int, int], ...]:
        return self.module.indices

    def cut_from(self, stored: Any) -> Any:
        """This array's part of the stored array."""
        index_by_axis = dict(self.indices)
        if not index_by_axis:
            return stored
        axes = max(index_by_axis) + 1
        index = tuple(index_by_axis.get(axis, slice(None)) for axis in range(axes))
        return gathered(stored, axes)[index]


def shown_arrays(root: Node, view: View) -> Iterator[ShownArray]:
    """Every array under each of its names in this view."""
    for module in shown_modules(root, view):
        for keys, _, _ in own_arrays(module.node):
            yield ShownArray(module, keys)


def unrolled_arrays(root: Node) -> list[ShownArray]:
    """The arrays as `state_dict` shows them, or none if it shows all as they are stored."""
    declarations = (type(node).__stacked_child__ for _, node in walk_nodes(root, aliases=True))
    if not any(child and child.numbered for child in declarations):
        return []
    return list(shown_arrays(root, View.STATE_DICT))
