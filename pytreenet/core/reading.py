"""Reading a module's fields, in the same way whether it is frozen or a draft.

A module's fields live in its layout, not in `__dict__`, so each read comes through here.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import KeyPath
from pytreenet.core.drafts import Draft, Mode, draft_of, editing, is_building, memo_of
from pytreenet.core.fields import Declared, Undrawn, uninitialised
from pytreenet.core.layout import Kind, Node, Packed, Settings, Slot, shown_slot

N = TypeVar("N", bound=Node)
T = TypeVar("T")


def settings_of(node: Node) -> Settings:
    return draft_of(node).settings if node._draft else node._state[1].settings


def keys_of(node: Node) -> Collection[Any]:
    return draft_of(node).keys() if node._draft else node._state[1].slots.keys()


def fields_of(node: Node) -> list[tuple[Hashable, Slot, Any]]:
    """The key, the slot and the stored value of each field."""
    if node._draft:
        node._settle(final=False)
        return [(key, entry.slot, entry.value) for key, entry in node._draft.entries.items()]
    values, layout = shown_values(node), node._state[1]
    return [
        (key, slot, slot.static.value if slot.static else values[layout.positions[key]])
        for key, slot in layout.slots.items()
    ]


def shown_values(node: Node) -> tuple[Any, ...]:
    """A frozen module's children as its user sees them, with the aliases filled in."""
    values, layout = node._state
    if not layout.ties:
        return values
    try:
        return shown_slot.__get__(node)  # type: ignore[no-any-return]
    except AttributeError:
        with editing(node) as copy:
            entries = draft_of(copy).entries
            values = tuple(entries[key].value for key in layout.positions)
        shown_slot.__set__(node, values)
        return values


def read(node: Node, key: Hashable) -> Any:
    """The field's value, as `model.field` gives it. Raises KeyError if there is no such field."""
    if node._draft:
        value = _read_draft(node._draft, key)
    else:
        layout = node._state[1]
        static = layout.slots[key].static
        value = static.value if static else shown_values(node)[layout.positions[key]]
    return _unpack(value) if isinstance(value, Packed) else value


def _read_draft(draft: Draft, key: Hashable) -> Any:
    entry = draft.entry(key)
    if entry is None:
        raise KeyError(key)
    value = entry.value
    if not isinstance(value, Undrawn) or draft.scope.mode is Mode.EDIT:
        return value
    if not is_building() or None in value.shape:
        raise uninitialised(draft.name(key), lazy=None in value.shape)
    return jnp.zeros(value.shape, value.dtype)


def _unpack(packed: Packed) -> Any:
    """Build the tuple or pytree afresh, so that changing it cannot change the model."""
    items = [read(packed, key) for key in keys_of(packed)]
    treedef = settings_of(packed).treedef
    if treedef is None:
        return tuple(items)
    tree = treedef.unflatten(items)
    if packed._draft:
        advice = "Reading it gives a copy: assign a new value to the field."
        refuse_later_changes(packed._draft, tree, advice)
    return tree


def is_atom(value: Any) -> bool:
    """Whether flattening a foreign pytree stops at `value`."""
    return value is None or isinstance(value, Node | Declared | Undrawn)


def refuse_later_changes(draft: Draft, tree: Any, advice: str) -> None:
    """Raise at the end of the scope if `tree`, which the model does not hold, has been changed."""

    def items() -> list[Any]:
        if isinstance(tree, dict):
            return list(tree.values())
        return list(tree) if isinstance(tree, list) else jax.tree.leaves(tree, is_atom)

    def check() -> None:
        if list(map(id, items())) != list(map(id, before)):
            raise RuntimeError(f"{name} was changed in place, and the change is lost. {advice}")

    name, before = draft.name(), items()
    draft.scope.checks.append(check)


def remembered(node: N, name: str, find: Callable[[N], T]) -> T:
    """`find(node)`, which runs only once for a frozen module and its lazy drafts.

    `drafts.memo_of` says what the answer may depend on.
    """
    frozen = node._draft.source if node._draft else node
    if frozen is None:
        return find(node)
    memo = memo_of(frozen)
    if name not in memo:
        memo[name] = find(frozen)
    return memo[name]  # type: ignore[no-any-return]


def first_undrawn(draft: Draft) -> Hashable | None:
    """The key of the module's first own array that `init` has not drawn yet, if there is one."""
    keys = draft.keys() if draft.source is None else draft.source._state[1].leaf_keys
    for key in keys:
        entry = draft.entry(key)
        if entry is not None and isinstance(entry.value, Undrawn):
            return key
    return None


class FirstLeaf(NamedTuple):
    path: KeyPath
    value: Any
    stack_axes: int  # how many axes it has gained since it became part of the module


def first_leaf(node: Node, path: KeyPath = ()) -> FirstLeaf | None:
    if node._draft:
        fields: Any = ((key, e.slot, e.value) for key, e in node._draft.entries.items())
    else:
        values, layout = node._state
        fields = ((key, layout.slots[key], values[at]) for key, at in layout.positions.items())
    for key, slot, value in fields:
        if slot.kind is Kind.LEAF and hasattr(value, "ndim"):
            return FirstLeaf((*path, key), value, max(value.ndim - slot.rank.axes, 0))
        if isinstance(value, Node) and (found := first_leaf(value, (*path, key))):
            return found._replace(stack_axes=max(found.stack_axes - slot.rank.axes, 0))
    return None


def stack_axes(node: Node) -> int:
    """How many times the module has been stacked. This is 0 for an ordinary model."""
    return remembered(node, "stack axes", _count_stack_axes)


def _count_stack_axes(node: Node) -> int:
    found = first_leaf(node)
    return found.stack_axes if found else 0
