"""Traversal: every module and every array of a model, by path, and lookup by dotted name."""

import fnmatch
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax

from pytreenet.core.drafts import Draft, draft_of, fields_of, keys_of, settings_of, snapshot
from pytreenet.core.errors import Path, dotted, nearest, uninitialised
from pytreenet.core.fields import Role, Undrawn
from pytreenet.core.layout import Kind, Node, Tie
from pytreenet.core.reading import Packed


def ties(node: Any, path: Path = ()) -> Iterator[Tie]:
    """Every alias and its source, inner ones first."""
    values, layout = node._state
    for key, position in layout.positions.items():
        if isinstance(values[position], Node):
            yield from ties(values[position], (*path, key))
    yield from (((*path, *alias), (*path, *source)) for alias, source in layout.ties)


def _walk(node: Any, path: Path, skip: set[Path]) -> Iterator[tuple[Path, Any]]:
    yield path, node
    for key, slot, value in fields_of(node):
        if slot.kind is Kind.CHILD and isinstance(value, Node) and (*path, key) not in skip:
            yield from _walk(value, (*path, key), skip)


def nodes(root: Node, aliases: bool = False) -> Iterator[tuple[Path, Any]]:
    """Parents before children, hidden nodes included. A tied one comes once, unless `aliases`."""
    return _walk(root, (), set() if aliases else set(dict(ties(root))))


def modules(root: Node, aliases: bool = False) -> Iterator[tuple[Path, Any]]:
    return (pair for pair in nodes(root, aliases) if not isinstance(pair[1], Packed))


def children(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, slot, value in fields_of(node):
        if isinstance(value, Packed):
            yield from children(value, (*path, key))
        elif slot.kind is Kind.CHILD and isinstance(value, Node):
            yield (*path, key), value


def own_leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Role, Any]]:
    """The arrays of this module, those in its tuples and foreign pytrees included."""
    for key, slot, value in fields_of(node):
        if slot.kind is Kind.LEAF:
            yield (*path, key), slot.role, value
        elif isinstance(value, Packed):
            yield from own_leaves(value, (*path, key))


def leaves(root: Node, aliases: bool = False) -> Iterator[tuple[Path, Role, Any]]:
    """A module's own arrays, then its children's. A tied one comes once, unless `aliases`."""
    root = snapshot(root)
    skip = set() if aliases else set(dict(ties(root)))
    for path, node in _walk(root, (), skip):
        if not isinstance(node, Packed):
            for leaf in own_leaves(node, path):
                if not skip or not any(leaf[0][: i + 1] in skip for i in range(len(leaf[0]))):
                    yield leaf


def numbered(root: Node) -> Any:
    """The model with each leaf's position in its place. An alias reads as its source's."""
    structure: Any = jax.tree.structure(root)
    return structure.unflatten(range(structure.num_leaves))


def named_arrays(
    root: Node, buffers: bool, prefix: str, recurse: bool, aliases: bool
) -> Iterator[tuple[str, Any]]:
    require_built(root)
    own = None if recurse else {path for path, _, _ in own_leaves(root)}
    return (
        (dotted((prefix, *path) if prefix else path), value)
        for path, role, value in leaves(root, aliases)
        if role.buffer == buffers and (own is None or path in own)
    )


def by_name(pairs: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    named = {}
    for path, value in pairs:
        name = dotted(path)
        if name in named:
            raise ValueError(f"Two arrays have the dotted name {name!r}. Rename one dict key.")
        named[name] = value
    return named


def places(root: Node) -> dict[str, tuple[Draft, Hashable]]:
    """Where each array of a draft is kept, under each of its names."""
    return by_name(
        ((*path, key), (draft_of(node), key))
        for path, node in nodes(root, aliases=True)
        for key, slot, _ in fields_of(node)
        if slot.kind is Kind.LEAF
    )


def require_built(root: Node) -> None:
    """Raise if a lazy layer may still add arrays, so that a list of them would be incomplete."""
    for path, node in nodes(root):
        if not settings_of(node).unbuilt or (node._draft and node._draft.scope.owner is node):
            continue
        if not has_open_shapes(node):
            raise uninitialised(dotted(path) or type(node).__name__, lazy=True)


def has_open_shapes(node: Node) -> bool:
    return any(isinstance(v, Undrawn) and None in v.shape for _, _, v in own_leaves(node))


def require_initialised(root: Node, prefix: Path = ()) -> None:
    for path, node in nodes(root):
        name = (*prefix, *path) or (type(node).__name__,)
        if settings_of(node).unbuilt:
            raise uninitialised(dotted(name), lazy=True)
        for key, _, value in fields_of(node):
            if isinstance(value, Undrawn):
                raise uninitialised(dotted((*name, key)))


def _search(node: Any, name: str) -> tuple[Any, Hashable] | None:
    """Dict keys may hold dots or be numbers, so a name is matched, not split."""
    if name in keys_of(node):
        return node, name
    for key, _, value in fields_of(node):
        if str(key) == name:
            return node, key
        below = isinstance(value, Node) and name.startswith(f"{key}.")
        if below and (found := _search(value, name.removeprefix(f"{key}."))):
            return found
    return None


def locate(root: Node, name: str, what: str) -> tuple[Any, Hashable]:
    """The module that holds the field with this dotted name, and the field's key in it.

    `what` is "submodule", "parameter", "buffer" or "array or submodule".
    """
    found = _search(root, name)
    if found:
        _, slot, value = next(f for f in fields_of(found[0]) if f[0] == found[1])
        array = "buffer" if slot.role.buffer else "parameter"
        actual = {Kind.LEAF: array, Kind.CHILD: "submodule", Kind.STATIC: "static value"}[slot.kind]
        if actual == what or (what == "array or submodule" and slot.kind is not Kind.STATIC):
            return found
        if what == "submodule" and callable(value):  # a function among the layers
            return found
        raise AttributeError(f"{name!r} is a {actual} of {type(root).__name__}; expected {what}.")
    known = [dotted(path) for path, _ in modules(root, aliases=True)] if "module" in what else []
    for path, role, _ in leaves(root, aliases=True):
        if what in ("array or submodule", "buffer" if role.buffer else "parameter"):
            known.append(dotted(path))
    raise AttributeError(f"{type(root).__name__} has no {what} {name!r}.{nearest(name, known)}")


def select(
    names: Iterable[str], at: str | Iterable[str], within: bool = False, argument: str = "at"
) -> set[str]:
    """The names that the glob or globs match; with `within`, also those beneath a match."""
    names, chosen = list(names), set[str]()
    for glob in [at] if isinstance(at, str) else at:
        globs = [glob, f"{glob}.*" if glob else "*"] if within else [glob]
        found = {n for n in names if n == glob or any(fnmatch.fnmatchcase(n, g) for g in globs)}
        if not found:
            raise ValueError(f"{argument}={glob!r} matches nothing.{nearest(glob, names)}")
        chosen |= found
    return chosen
