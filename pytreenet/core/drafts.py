"""Drafts: the private, changeable copy of a model on which every call and every edit runs.

`thaw` copies a frozen tree into a `Scope`. Each draft knows its path, and tied fields share one
`Entry`, so a write at either path is seen at both. `snapshot` copies back; leaving the scope
freezes the drafts themselves, so one that escapes is an ordinary model.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from pytreenet.core.arrays import detach
from pytreenet.core.errors import Path, dotted
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import (
    Kind,
    Layout,
    Node,
    Settings,
    Slot,
    State,
    Tie,
    assemble,
    set_state,
)

if TYPE_CHECKING:
    from pytreenet.core.observing import Observer

N = TypeVar("N", bound=Node)

MAX_DEPTH = 100

# While `init` runs a model on shapes, the function that builds a lazy layer. As a JAX context it is
# part of every trace cache's key, so nothing traced in that pass is reused by a real call.
shape_pass: Any = jax.make_user_context(None)


class Mode(enum.Enum):
    CALL = enum.auto()  # a plain call: read only
    STEP = enum.auto()  # a stateful call: leaves may change
    EDIT = enum.auto()  # `__init__`, `build` or a mutator: anything may change


class Scope:
    """The drafts of one call or edit."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.trace = get_opaque_trace_state()
        self.drafts: list[Draft] = []
        self.owner: Node | None = None  # in an edit, the draft on which all mutators act in place
        self.constructing = False
        self.applying = False  # within `apply`, an array written at an alias goes to its source
        self.streams: list[Any] = []  # the `rng=` arguments in force, innermost last
        self.checks: list[Callable[[], None]] = []
        self.observer: Observer | None = None
        self.writes = 0

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        try:
            if error is None:
                for draft in self.drafts:  # settling may add drafts, which this loop then reaches
                    draft.node._settle(final=True)
                for check in self.checks:
                    check()
        finally:
            for draft in self.drafts:
                vars(draft.node).clear()
            done: dict[int, _Frozen] = {}
            drafts = {id(draft.node): draft for draft in self.drafts}
            for draft in self.drafts:
                _freeze(draft, done, drafts)
            for draft in self.drafts:
                draft.entries.clear()  # break the cycles, so that old arrays are freed at once
            self.drafts, self.checks, self.owner = [], [], None


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    slot: Slot
    value: Any
    # If tied: every place that holds this entry, the source first.
    places: "list[tuple[dict[Hashable, Entry], Hashable]]" = dataclasses.field(default_factory=list)

    def is_alias(self, entries: "dict[Hashable, Entry]", key: Hashable) -> bool:
        return bool(self.places) and not (self.places[0][0] is entries and self.places[0][1] == key)


@dataclasses.dataclass(eq=False, slots=True)
class Draft:
    node: Any
    scope: Scope
    path: Path
    settings: Settings
    layout: Layout | None = None  # the one it came with, reused while the structure stays
    entries: dict[Hashable, Entry] = dataclasses.field(default_factory=dict)
    replaced: bool = False

    def name(self, *keys: Hashable) -> str:
        """How messages refer to this module or its field."""
        return dotted((*(self.path or (type(self.node).__name__,)), *keys))


def draft_of(node: Node) -> Draft:
    assert node._draft is not None
    return node._draft


def blank(cls: type[N], scope: Scope, path: Path, settings: Settings) -> N:
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"{dotted(path[:4])}... is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Put the layers side by side, as in nn.Sequential."
        )
    node = object.__new__(cls)
    scope.drafts.append(Draft(node, scope, path, settings))
    vars(node)["_draft"] = scope.drafts[-1]
    return node


def thaw(node: N, scope: Scope, path: Path = (), detached: bool = False) -> N:
    """A draft of `node`. With `detached`, no gradient reaches buffers and frozen parameters."""
    values, layout = node._state
    copy = blank(type(node), scope, path, layout.settings)
    draft = draft_of(copy)
    draft.layout = layout
    for key, slot in layout.slots.items():
        value = slot.static.value if slot.static else values[layout.positions[key]]
        if slot.kind is Kind.CHILD and isinstance(value, Node):
            value = thaw(value, scope, (*path, key), detached)
        elif detached and (slot.role.buffer or slot.role.frozen):
            value = detach(value)
        draft.entries[key] = Entry(slot, value)
    for alias, source in layout.ties:
        holder, giver = descend(copy, alias[:-1]), descend(copy, source[:-1])
        if holder and giver:  # a tree of options, such as vmap's in_axes, may stop short of them
            link(holder.entries, alias[-1], giver.entries, source[-1])
    return copy


def descend(node: Any, path: Path) -> Draft | None:
    for key in path:
        entry = draft_of(node).entries.get(key)
        if entry is None or not isinstance(entry.value, Node):
            return None
        node = entry.value
    return draft_of(node)


def link(
    entries: dict[Hashable, Entry], key: Hashable, sources: dict[Hashable, Entry], source: Hashable
) -> None:
    """Make `entries[key]`, and all that is tied to it, an alias of `sources[source]`."""
    old, new = entries[key], sources[source]
    if old is not new:
        moved = old.places or [(entries, key)]
        new.places = [*(new.places or [(sources, source)]), *moved]
        for holder, name in moved:
            if holder.get(name) is old:
                holder[name] = new


class _Use(NamedTuple):
    """Where a tied entry or an undrawn origin sits, and how many aliases lie on the way there."""

    aliases: int
    path: Path


_Frozen = tuple[Any, dict[Hashable, _Use]]


def snapshot(node: N) -> N:
    """`node` as it is now, frozen."""
    return node if node._draft is None else _freeze(node._draft, {}, None)[0]


def _freeze(draft: Draft, done: dict[int, _Frozen], closing: dict[int, Draft] | None) -> _Frozen:
    """Freeze a copy, or the draft itself when its scope is `closing`.

    A tie is recorded on the lowest module that holds both ends, so every submodule stands alone.
    """
    if id(draft) in done:
        return done[id(draft)]
    if closing is None:
        draft.node._settle(final=False)
    values, uses = [], dict[Hashable, list[_Use]]()
    if draft.settings.unbuilt:
        uses[draft.settings.unbuilt.origin] = [_Use(0, ())]
    for key, entry in draft.entries.items():
        value, alias = entry.value, entry.is_alias(draft.entries, key)
        if entry.slot.kind is Kind.CHILD and isinstance(value, Node):
            child = draft_of(value) if closing is None else closing[id(value)]
            value, below = _freeze(child, done, closing)
            for tied, use in below.items():
                uses.setdefault(tied, []).append(_Use(use.aliases + alias, (key, *use.path)))
        if entry.slot.kind is not Kind.STATIC:
            values.append(value)
            if entry.places:
                uses.setdefault(entry, []).append(_Use(alias, (key,)))
            if isinstance(value, Undrawn):
                uses.setdefault(value.origin, []).append(_Use(0, (key,)))

    sources = {entry: min(found, key=lambda use: use.aliases) for entry, found in uses.items()}
    repeats = [(e, u.path, sources[e].path) for e in uses for u in uses[e] if u is not sources[e]]
    pairs = {alias: source for shared, alias, source in repeats if isinstance(shared, Entry)}
    ties = tuple((a, s) for a, s in pairs.items() if not any(a[:i] in pairs for i in range(len(a))))
    twins = tuple((twin, first) for shared, twin, first in repeats if not isinstance(shared, Entry))
    state = tuple(values), _layout(draft, ties, twins)
    for path, _ in ties:
        state = _without(state, path)
    node = object.__new__(type(draft.node)) if closing is None else draft.node
    set_state(node, state)
    done[id(draft)] = node, sources
    return node, sources


def _layout(draft: Draft, ties: tuple[Tie, ...], twins: tuple[Tie, ...]) -> Layout:
    slots, old = {key: entry.slot for key, entry in draft.entries.items()}, draft.layout
    if (
        old is not None
        and old.settings is draft.settings
        and (old.ties, old.twins, [*old.slots]) == (ties, twins, [*slots])
        and all(map(operator.is_, old.slots.values(), slots.values()))
    ):
        return old
    return Layout(slots, draft.settings, ties, twins)


def _without(state: State, path: Path) -> State:
    values, layout = state
    at, child = layout.positions[path[0]], None
    if len(path) > 1 and values[at] is not None:
        inner, inner_layout = _without(values[at]._state, path[1:])
        child = assemble(type(values[at]), inner_layout, inner)
    return (*values[:at], child, *values[at + 1 :]), layout


def shown_values(node: Node) -> tuple[Any, ...]:
    """A frozen module's children as its user sees them: with the aliases filled in."""
    values, layout = node._state
    if not layout.ties:
        return values
    if "_shown" not in vars(node):
        with Scope(Mode.EDIT) as scope:
            entries = draft_of(thaw(node, scope)).entries
            values = tuple(entries[key].value for key in layout.positions)
        vars(node)["_shown"] = values
    return vars(node)["_shown"]  # type: ignore[no-any-return]


def settings_of(node: Node) -> Settings:
    return node._draft.settings if node._draft else node._state[1].settings


def fields_of(node: Node) -> list[tuple[Hashable, Slot, Any]]:
    """The key, slot and stored value of each field, for drafts and frozen modules alike."""
    if node._draft:
        node._settle(final=False)
        return [(key, entry.slot, entry.value) for key, entry in node._draft.entries.items()]
    values, layout = shown_values(node), node._state[1]
    return [
        (key, slot, slot.static.value if slot.static else values[layout.positions[key]])
        for key, slot in layout.slots.items()
    ]


def keys_of(node: Node) -> Any:
    return (node._draft.entries if node._draft else node._state[1].slots).keys()


def first_leaf(node: Node, path: Path = ()) -> tuple[Path, Any, int] | None:
    """Its path and value, and how many axes it has gained since it became part of `node`."""
    if node._draft:
        fields: Any = ((key, e.slot, e.value) for key, e in node._draft.entries.items())
    else:
        values, layout = node._state
        fields = ((key, layout.slots[key], values[at]) for key, at in layout.positions.items())
    for key, slot, value in fields:
        if slot.kind is Kind.LEAF and hasattr(value, "ndim"):
            return (*path, key), value, max(value.ndim - slot.rank.axes, 0)
        if isinstance(value, Node) and (found := first_leaf(value, (*path, key))):
            return *found[:2], max(found[2] - slot.rank.axes, 0)
    return None


def stack_axes(node: Node) -> int:
    found = first_leaf(node)
    return found[2] if found else 0
