"""Mutators: methods written as if they changed the model, which return a changed copy."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar, cast

from pytreenet.core.arrays import describe
from pytreenet.core.classes import overrides
from pytreenet.core.drafts import Entry, Mode, Scope, draft_of, fields_of, link, snapshot, thaw
from pytreenet.core.errors import dotted, warn_if_discarded
from pytreenet.core.layout import Kind, Node
from pytreenet.core.reading import Packed
from pytreenet.core.walking import locate, nodes, places, require_built, select, ties
from pytreenet.core.writing import assign, carry_ties

F = TypeVar("F", bound=Callable[..., Any])


def mutator(in_place: Literal["never", "self", "any"]) -> Callable[[F], F]:
    """Run the method on a draft of its receiver, and return what the method returns.

    Within `__init__`, `build` and `apply`, `in_place` says which receivers are changed themselves:
    only the module being made ("self"), or its children too ("any"). That is what keeps
    `self.target = self.actor.eval()` from changing the actor.
    """

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def run(self: Node, /, *args: Any, **kwargs: Any) -> Any:
            scope = self._draft.scope if self._draft else None
            editing = scope is not None and scope.mode is Mode.EDIT and in_place != "never"
            if editing and scope and (in_place == "any" or scope.owner is self):
                return method(self, *args, **kwargs)
            with Scope(Mode.EDIT) as scope:
                scope.owner = thaw(self, scope)
                result = method(scope.owner, *args, **kwargs)
            if self._draft and method.__name__ in ("replace", "with_arrays"):
                self._draft.replaced = True
            warn_if_discarded(method.__name__)
            return result

        return cast(F, run)

    return decorate


def configure(root: Node, **settings: Any) -> None:
    """Change a setting on every module of a draft."""
    for _, node in nodes(root):
        draft = draft_of(node)
        draft.settings = draft.settings._replace(**settings)


def set_training(node: Node, mode: bool) -> None:
    draft = draft_of(node)
    draft.settings = draft.settings._replace(training=mode)
    for key, _, child in fields_of(node):
        if isinstance(child, Node):
            if overrides(type(child), "train"):
                substitute(draft.entries[key], cast(Any, snapshot(child)).train(mode))
            else:
                set_training(child, mode)


def substitute(entry: Entry, module: Node) -> None:
    """Put another version of a child in its place, keeping both ends of any tie."""
    old = draft_of(entry.value)
    new = thaw(module, old.scope, old.path)
    carry_ties(old, draft_of(new), aliases=True)
    entry.value = new


def tie(root: Node, alias: str, source: str) -> None:
    holder, key = locate(root, alias, "array or submodule")
    giver, source_key = locate(root, source, "array or submodule")
    entries, sources = draft_of(holder).entries, draft_of(giver).entries
    old, new = entries[key], sources[source_key]
    if alias == source:
        raise ValueError(f"Cannot tie {alias!r} to itself. Name two different paths.")
    if old is new:
        return
    if _kind(old) != _kind(new):
        raise ValueError(
            f"Cannot tie {alias!r}, {_kind(old)}, to {source!r}, {_kind(new)}. "
            "Tie arrays of one shape, or modules of one class."
        )
    if isinstance(new.value, Node):
        inside = [(new, holder), (old, giver)]
        if any(n is end for top, end in inside for _, n in nodes(top.value, aliases=True)):
            raise ValueError(f"Cannot tie {alias!r} to {source!r}: one contains the other.")
    if old.is_alias(entries, key):
        entries[key] = Entry(old.slot, old.value)
    link(entries, key, sources, source_key)


def _kind(entry: Entry) -> str:
    if entry.slot.kind is Kind.CHILD:
        return f"a {type(entry.value).__name__}"
    return f"a {'buffer' if entry.slot.role.buffer else 'parameter'} of shape {entry.value.shape}"


def set_frozen(root: Node, frozen: bool, at: Any) -> None:
    require_built(root)
    entries = {name: draft.entries[key] for name, (draft, key) in places(root).items()}
    names = [name for name, entry in entries.items() if not entry.slot.role.buffer]
    for name in names if at is None else select(names, at, within=True):
        slot = entries[name].slot
        entries[name].slot = slot._replace(role=slot.role._replace(frozen=frozen))


def apply(root: Node, function: Callable[[Any], Any]) -> Any:
    scope, tied = draft_of(root).scope, dict(ties(root))
    applying, scope.applying = scope.applying, True
    try:
        result = _visit(root, function, set())
    finally:
        scope.applying = applying
    if result is not root and scope.constructing and not draft_of(root).path:
        raise TypeError("Inside __init__, apply cannot replace self. Return None for it.")
    if len(left := dict(ties(result))) < len(tied):
        lost = ", ".join(dotted(alias) for alias in tied if alias not in left)
        warnings.warn(f"apply replaced a module and so untied {lost}. Tie it again.", stacklevel=4)
    return result


def _visit(node: Any, function: Callable[[Any], Any], seen: set[Entry]) -> Any:
    """Call `function` on the children of a draft, then on the draft; return what replaces it."""
    draft = draft_of(node)
    keys: list[Hashable] = [key for key, _, value in fields_of(node) if isinstance(value, Node)]
    for key in keys:
        entry = draft.entries[key]
        if entry not in seen:
            seen.add(entry)
            result = _visit(entry.value, function, seen)
            if entry.places and result is not entry.value:
                substitute(entry, result)
            else:
                assign(draft, key, result)
    if isinstance(node, Packed):
        return node
    owner, draft.scope.owner = draft.scope.owner, node
    try:
        result = function(node)
    finally:
        draft.scope.owner = owner
    if not isinstance(result, Node | None):
        raise TypeError(
            f"apply's function returned {describe(result)} for {draft.name()}. "
            "Return a module to replace it, or None."
        )
    return node if result is None else result
