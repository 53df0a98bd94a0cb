"""Drafts: the private, changeable copy of a model on which every call and every edit runs.

`thaw` copies a frozen module into a `Scope`. Each draft knows its path, and tied fields share one
`Entry`, so a write at either path is seen at both. `snapshot` makes a frozen copy of a draft.
Leaving the scope freezes the drafts themselves, so a draft that escapes is an ordinary model.

A call thaws lazily: its draft opens a field only when the field is read. So an eager call costs
what it touches, however large the rest of the model is.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from pytreenet._base import KeyPath, detach, dotted, is_traced, printable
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
    memo_slot,
    set_state,
)

N = TypeVar("N", bound=Node)

MAX_DEPTH = 100

# While `init` runs a model on shapes, this holds the function that builds a lazy layer. As a JAX
# context it is part of every trace cache's key, so no real call reuses a trace of that pass.
shape_pass: Any = jax.make_user_context(None)

# Runs a layer, with its hooks, on positional and keyword arguments.
Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def is_building() -> bool:
    """Whether `init` or `summary` is running the model on shapes alone, to build its lazy layers.

    The inputs then have no values and may hold a single example, and no `jax.vmap` or
    `jax.shard_map` of the real run is around the call. What a layer writes then is dropped.
    """
    return shape_pass.value is not None


class Mode(enum.Enum):
    """What the drafts of a scope may change."""

    CALL = enum.auto()  # a plain call, in which nothing may change
    STEP = enum.auto()  # a stateful call, in which arrays may change
    EDIT = enum.auto()  # `__init__`, `build` or a mutator, in which anything may change


class Observer(Protocol):
    """A tool that watches a call. With no observer on the scope, a call traces nothing extra."""

    # The values that it has kept so far. A `Lift` carries them out of its transform.
    found: list[Any]
    # Whether it needs each block of a loop apart, so that the loop must be unrolled.
    unrolls: bool

    def call(self, draft: "Draft", run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the layer's output, which `run(args, kwargs)` computes."""

    def record(self, draft: "Draft", name: str, value: Any, used: bool) -> Any:
        """Return the result of `Module.record`. `used` is False if the layer drops that result."""

    def enters(self, draft: "Draft") -> bool:
        """Whether it wants to see the calls beneath this layer."""


class Scope:
    """The drafts of one call or edit. Leaving it as a context manager freezes them."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.trace = get_opaque_trace_state()
        self.drafts: list[Draft] = []
        self.owner: Node | None = None  # In an edit, all mutators act in place on this draft.
        self.constructing = False
        self.applying = False  # Within `apply`, an array written at an alias goes to its source.
        self.streams: list[Any] = []  # a `KeyStream` for each `rng=` in force, the innermost last
        self.checks: list[Callable[[], None]] = []  # These run when the scope is left.
        self.observer: Observer | None = None
        self.writes = 0
        self.has_lazy_drafts = False

    def open_all(self) -> None:
        """Open every field of every draft. A change of structure must do this first."""
        if self.has_lazy_drafts:
            for draft in self.drafts:  # Opening adds drafts, which this loop then reaches.
                draft.open_all()
            self.has_lazy_drafts = False

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, error: object, *details: object) -> None:
        try:
            if error is None:
                for draft in self.drafts:  # Settling may add drafts, which this loop then reaches.
                    draft.node._settle(final=True)
                for check in self.checks:
                    check()
        finally:
            for draft in self.drafts:
                vars(draft.node).clear()
            freezer = _Freezer({id(draft.node): draft for draft in self.drafts})
            for draft in self.drafts:
                freezer.freeze(draft)
            for draft in self.drafts:  # Break the cycles, so that old arrays are freed at once.
                draft.opened.clear()
                draft.source = None
            self.drafts, self.checks, self.owner = [], [], None


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """One field of a draft. Tied fields share one entry."""

    slot: Slot
    value: Any
    # For a tied entry, each dict and key that holds it. The source comes first.
    places: "list[tuple[dict[Hashable, Entry], Hashable]]" = dataclasses.field(default_factory=list)

    def is_alias(self, entries: "dict[Hashable, Entry]", key: Hashable) -> bool:
        """Whether `entries[key]` is a second name for this entry, and not its source."""
        if not self.places:
            return False
        source_entries, source_key = self.places[0]
        return source_entries is not entries or source_key != key


@dataclasses.dataclass(eq=False, slots=True)
class Draft:
    """The changeable state of one module, which the module holds as `_draft`."""

    node: Any
    scope: Scope
    path: KeyPath
    settings: Settings
    layout: Layout | None = None  # the layout that it came with, to reuse if nothing changes
    opened: dict[Hashable, Entry] = dataclasses.field(default_factory=dict)
    source: Node | None = None  # While the draft is lazy, this frozen module has its other fields.
    replaced: bool = False  # whether `replace` has made a copy of it

    @property
    def entries(self) -> dict[Hashable, Entry]:
        """Every field, in order. `entry` and `keys` are cheaper on a lazy draft."""
        if self.source is not None:
            self.open_all()
        return self.opened

    def keys(self) -> Collection[Hashable]:
        return self.opened.keys() if self.source is None else self.source._state[1].slots.keys()

    def entry(self, key: Hashable) -> Entry | None:
        """One field, or None if there is no such field."""
        if self.source is not None and key not in self.opened:
            values, layout = self.source._state
            if key in layout.slots:
                slot = layout.slots[key]
                value = slot.static.value if slot.static else values[layout.positions[key]]
                if slot.kind is Kind.CHILD and isinstance(value, Node):
                    value = thaw_lazily(value, self.scope, (*self.path, key))
                self.opened[key] = Entry(slot, value)
        return self.opened.get(key)

    def open_all(self) -> None:
        if self.source is not None:
            in_order: dict[Hashable, Any] = {key: self.entry(key) for key in self.keys()}
            self.opened.clear()  # Tied entries refer to this very dict, so we refill it.
            self.opened.update(in_order)
            self.source = None

    def name(self, *keys: Hashable) -> str:
        """How messages refer to this module, or to its field `keys`."""
        path = tuple(step for step in self.path if str(step))
        return printable(dotted((*(path or (type(self.node).__name__,)), *keys)))


def draft_of(node: Node) -> Draft:
    draft: Draft | None = node._draft
    assert draft is not None
    return draft


def is_running(node: Node) -> bool:
    """Whether the module is part of a call that is in progress, as `self` is within `forward`."""
    return node._draft is not None and node._draft.scope.mode is not Mode.EDIT


def observer_of(draft: Draft | None) -> Observer | None:
    """The scope's observer, or None inside a hand-made transform, whose values would leak."""
    if draft is None or draft.scope.observer is None:
        return None
    return draft.scope.observer if draft.scope.trace == get_opaque_trace_state() else None


def observer_beneath(draft: Draft) -> Observer | None:
    """The scope's observer, if it wants to see the calls beneath this layer."""
    observer = observer_of(draft)
    return observer if observer is not None and observer.enters(draft) else None


def memo_of(node: Node) -> dict[str, Any]:
    """A place to keep facts about a frozen module that would take long to find at every call.

    A fact may depend on the module's structure, on the ranks of its arrays, and on which of them
    are tracers. A stateful call that changes none of those hands the memo on to the next instance.
    """
    try:
        return memo_slot.__get__(node)  # type: ignore[no-any-return]
    except AttributeError:
        memo: dict[str, Any] = {}
        memo_slot.__set__(node, memo)
        return memo


# Thawing


def blank(cls: type[N], scope: Scope, path: KeyPath, settings: Settings) -> N:
    """A draft with no fields yet."""
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"{dotted(path[:4])}... is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Put the layers side by side, as in nn.Sequential."
        )
    node = object.__new__(cls)
    draft = Draft(node, scope, path, settings)
    scope.drafts.append(draft)
    vars(node)["_draft"] = draft
    return node


def thaw(node: N, scope: Scope, path: KeyPath = (), detached: bool = False) -> N:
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
        draft.opened[key] = Entry(slot, value)
    _restore_ties(copy, layout)
    return copy


def thaw_lazily(node: N, scope: Scope, path: KeyPath = ()) -> N:
    """A draft for a call. It opens each field on first use, unless the module holds tracers.

    A traced buffer must be detached now: on first use, an inner transform might be running.
    """
    node = snapshot(node)
    layout = node._state[1]
    # Twins are undrawn copies that `init` must make equal. Freezing finds them by comparing
    # fields, so all fields must be open.
    if layout.twins or _holds_live_values(node):
        return thaw(node, scope, path, detached=True)
    copy = blank(type(node), scope, path, layout.settings)
    draft = draft_of(copy)
    draft.layout, draft.source = layout, node
    scope.has_lazy_drafts = True
    _restore_ties(copy, layout)
    return copy


@contextlib.contextmanager
def editing(node: N) -> Iterator[N]:
    """A draft of `node` in which anything may change. After the block it is the edited model."""
    with Scope(Mode.EDIT) as scope:
        yield thaw(node, scope)


def _holds_live_values(value: Any) -> bool:
    """Whether `value` is or holds a tracer or a draft."""
    if not isinstance(value, Node):
        return is_traced(value)
    if value._draft:
        return True
    memo = memo_of(value)
    if "live" not in memo:
        memo["live"] = any(map(_holds_live_values, value._state[0]))
    return memo["live"]  # type: ignore[no-any-return]


def _restore_ties(node: Node, layout: Layout) -> None:
    for alias, source in layout.ties:
        holder, giver = _holder_of(node, alias), _holder_of(node, source)
        if holder and giver:  # A tree of options, such as vmap's in_axes, may stop short of them.
            link(holder.opened, alias[-1], giver.opened, source[-1])
            if len(alias) > 1:
                # The frozen holder stores None at the alias, so its memo would miss this field.
                holder.open_all()


def _holder_of(node: Node, path: KeyPath) -> Draft | None:
    """The draft that has the field at `path`, with that field opened."""
    for key in path[:-1]:
        entry = draft_of(node).entry(key)
        if entry is None or not isinstance(entry.value, Node):
            return None
        node = entry.value
    draft_of(node).entry(path[-1])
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


# Freezing


def snapshot(node: N) -> N:
    """`node` as it is now, frozen."""
    return node if node._draft is None else _Freezer(None).freeze(node._draft).node


class _Use(NamedTuple):
    """One path to a tied or undrawn value. The path across the fewest aliases is the source."""

    aliases: int
    path: KeyPath


class _Frozen(NamedTuple):
    node: Any
    # The first use of each shared thing: a tied `Entry`, or the `origin` of something undrawn.
    sources: dict[Hashable, _Use]
    keeps_memo: bool


class _Freezer:
    """Freezes copies of drafts, or the drafts themselves when their scope is closing.

    A tie is recorded on the lowest module that holds both ends, so that every submodule can stand
    alone. Say that `head.weight` is an alias of `embed.weight`. Each child finds one use of the
    shared entry, keeps its array, and reports that use. The parent finds two uses, records the tie
    `(("head", "weight"), ("embed", "weight"))`, and stores a `head` whose weight is None.
    """

    def __init__(self, closing: dict[int, Draft] | None) -> None:
        self.closing = closing  # the drafts by the id of their modules, which have let go of them
        self.done: dict[int, _Frozen] = {}

    def freeze(self, draft: Draft) -> _Frozen:
        if id(draft) in self.done:
            return self.done[id(draft)]
        if self.closing is None:
            draft.node._settle(final=False)
        values: dict[Hashable, Any] = {}
        uses: dict[Hashable, list[_Use]] = {}
        keeps_memo = draft.source is not None
        if draft.settings.unbuilt:
            uses[draft.settings.unbuilt.origin] = [_Use(0, ())]
        for key, entry in _dynamic_entries(draft):
            value, is_alias = entry.value, entry.is_alias(draft.opened, key)
            if entry.slot.kind is Kind.CHILD and isinstance(value, Node):
                child = self.freeze(self.closing[id(value)] if self.closing else draft_of(value))
                value, keeps_memo = child.node, keeps_memo and child.keeps_memo
                for shared, use in child.sources.items():
                    from_here = _Use(use.aliases + is_alias, (key, *use.path))
                    uses.setdefault(shared, []).append(from_here)
            elif is_traced(value):
                keeps_memo = False
            if entry.places:
                uses.setdefault(entry, []).append(_Use(is_alias, (key,)))
            if isinstance(value, Undrawn):
                uses.setdefault(value.origin, []).append(_Use(0, (key,)))
            values[key] = value

        sources, ties, twins = _pair_uses(uses)
        state = _all_values(draft, values), _layout_of(draft, ties, twins)
        for alias, _ in ties:
            state = _with_none_at(state, alias)
        node = draft.node if self.closing else object.__new__(type(draft.node))
        set_state(node, state)
        if keeps_memo and draft.source is not None:
            memo_slot.__set__(node, memo_of(draft.source))
        self.done[id(draft)] = _Frozen(node, sources, keeps_memo)
        return self.done[id(draft)]


def _dynamic_entries(draft: Draft) -> list[tuple[Hashable, Entry]]:
    """The open fields that are not static, in the order of the fields."""
    found = [(key, e) for key, e in draft.opened.items() if e.slot.kind is not Kind.STATIC]
    if draft.source is not None:
        positions = draft.source._state[1].positions
        found.sort(key=lambda pair: positions[pair[0]])
    return found


def _pair_uses(
    uses: dict[Hashable, list[_Use]],
) -> tuple[dict[Hashable, _Use], tuple[Tie, ...], tuple[Tie, ...]]:
    """The source of each shared thing, and the ties and the twins that its other uses make."""
    sources: dict[Hashable, _Use] = {}
    ties: dict[KeyPath, KeyPath] = {}
    twins: list[Tie] = []
    for shared, found in uses.items():
        source = sources[shared] = min(found, key=lambda use: use.aliases)
        for use in found:
            if use is source:
                continue
            if isinstance(shared, Entry):
                ties[use.path] = source.path
            else:
                twins.append((use.path, source.path))
    # What lies inside an alias needs no tie of its own.
    outermost = tuple(
        (alias, source)
        for alias, source in ties.items()
        if not any(alias[:length] in ties for length in range(len(alias)))
    )
    return sources, outermost, tuple(twins)


def _all_values(draft: Draft, opened: dict[Hashable, Any]) -> tuple[Any, ...]:
    """The tuple of children. A lazy draft takes those that it never opened from its source."""
    if draft.source is None:
        return tuple(opened.values())
    old_values, layout = draft.source._state
    if not opened:
        return old_values
    values = list(old_values)
    for key, value in opened.items():
        values[layout.positions[key]] = value
    return tuple(values)


def _layout_of(draft: Draft, ties: tuple[Tie, ...], twins: tuple[Tie, ...]) -> Layout:
    """The layout that the draft came with if that still fits, since `jit` compares it fastest."""
    old, is_lazy = draft.layout, draft.source is not None
    slots = {key: entry.slot for key, entry in draft.opened.items()}
    if old is None:
        return Layout(slots, draft.settings, ties, twins)
    same_keys = is_lazy or list(old.slots) == list(slots)
    same_slots = same_keys and all(old.slots[key] is slot for key, slot in slots.items())
    if same_slots and old.settings is draft.settings and (old.ties, old.twins) == (ties, twins):
        return old
    return Layout(old.slots | slots if is_lazy else slots, draft.settings, ties, twins)


def _with_none_at(state: State, path: KeyPath) -> State:
    values, layout = state
    position = layout.positions[path[0]]
    child = None
    if len(path) > 1 and values[position] is not None:
        inner_values, inner_layout = _with_none_at(values[position]._state, path[1:])
        child = assemble(type(values[position]), inner_layout, inner_values)
    return (*values[:position], child, *values[position + 1 :]), layout
