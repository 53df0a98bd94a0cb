"""Writing a field: whether the write is allowed, and what the value becomes."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from pytreenet.core.arrays import describe, is_array, to_jax
from pytreenet.core.classes import declared_role, wants_array
from pytreenet.core.drafts import (
    MAX_DEPTH,
    Draft,
    Entry,
    Mode,
    blank,
    draft_of,
    link,
    stack_axes,
    thaw,
)
from pytreenet.core.errors import not_stateful
from pytreenet.core.fields import Declared, Role, Undrawn
from pytreenet.core.layout import Kind, Node, Rank, Settings, Slot
from pytreenet.core.reading import Packed, is_atom, watch
from pytreenet.core.static import Static, find_inside, freeze

_NUMBER = (bool, int, float, complex, np.number, np.bool_)

# The modules that store a list, a dict and any other pytree. containers.py fills this in.
CONTAINERS: dict[type, type[Node]] = {}


def writable(node: Node, key: Hashable) -> Draft:
    """The draft behind `node`, if this is a time and place at which `key` may be written."""
    draft = node._draft
    if draft is None:
        raise dataclasses.FrozenInstanceError(
            f"Cannot change {key!r}: a {type(node).__name__} is immutable. "
            "Use model = model.replace(...), or do it in a @ptn.stateful method."
        )
    if draft.scope.mode is Mode.CALL:
        raise not_stateful(draft.name(), repr(key))
    if draft.scope.mode is Mode.STEP and draft.scope.trace != get_opaque_trace_state():
        raise RuntimeError(
            f"{draft.name()} writes {key!r} inside an inner JAX transform, where the write would "
            "be lost. Pass the layer through it: "
            "self.block, y = transform(Block.step)(self.block, x)."
        )
    draft.scope.writes += 1
    return draft


def assign(draft: Draft, key: Hashable, value: Any) -> None:
    """Classify `value` and store it. The field keeps its role, and a leaf stays a leaf."""
    old = draft.entries.get(key)
    if old and old.value is value and isinstance(value, Node):
        return
    new = _classify(draft, key, value, old)
    stepping = draft.scope.mode is Mode.STEP
    if stepping:
        _check_structure(draft.name(key), old, new)
    through = stepping or (draft.scope.applying and new.slot.kind is Kind.LEAF)
    if old is None or (not through and old.is_alias(draft.entries, key)):
        draft.entries[key] = new
        return
    if isinstance(old.value, Node) and isinstance(new.value, Node):
        carry_ties(draft_of(old.value), draft_of(new.value), aliases=stepping)
    if old.slot.static or old.slot != new.slot or old.slot.rank.axes != new.slot.rank.axes:
        old.slot = new.slot
    old.value = new.value


def remove(draft: Draft, key: Hashable) -> None:
    if draft.scope.mode is Mode.STEP:
        _check_structure(draft.name(key), draft.entries[key], None)
    del draft.entries[key]


def carry_ties(old: Draft, new: Draft, aliases: bool) -> None:
    """Where `old` held the source of a tie (with `aliases`, either end), `new` now holds it."""
    for key in [key for key in old.entries if key in new.entries]:
        was, now = old.entries[key], new.entries[key]
        alias = was.is_alias(old.entries, key)
        if was.slot.kind is not now.slot.kind or was is now or (alias and not aliases):
            continue
        if isinstance(was.value, Node) and isinstance(now.value, Node):
            carry_ties(draft_of(was.value), draft_of(now.value), aliases)
        if any(not _within(holder, old) for holder, _ in was.places):
            old.entries[key] = Entry(was.slot, was.value)
            others = now.places
            was.slot, was.value, new.entries[key] = now.slot, now.value, was
            was.places.insert(len(was.places) if alias else 0, (new.entries, key))
            for holder, name in others:
                if holder.get(name) is now:
                    now.places = []
                    link(holder, name, new.entries, key)


def _within(entries: dict[Hashable, Entry], draft: Draft) -> bool:
    children = (e.value for e in draft.entries.values() if isinstance(e.value, Node))
    return entries is draft.entries or any(_within(entries, draft_of(c)) for c in children)


def is_dynamic(value: Any) -> bool:
    return isinstance(value, Node | Declared | Undrawn) or is_array(value)


def holds_dynamic(value: Any, depth: int = 0) -> bool:
    """Whether there is an array or a module among the items of a container or pytree."""
    if is_dynamic(value) or depth > MAX_DEPTH:
        return True
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return any(holds_dynamic(item, depth + 1) for item in value)
    return any(map(is_dynamic, jax.tree.leaves(value, is_atom)))


def _awaits_items(value: Any) -> bool:
    """An empty list or dict, or one of Nones, is there to be filled."""
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(item is None or _awaits_items(item) for item in items)


def _classify(draft: Draft, key: Hashable, value: Any, old: Entry | None) -> Entry:
    name, cls = draft.name(key), type(draft.node)
    role = old.slot.role if old else _default_role(draft, key)
    declared = isinstance(value, Declared)
    if declared:
        if old is None or draft.scope.mode is Mode.EDIT or old.value is None:
            same_kind = role.buffer == value.role["buffer"]
            role = (role if same_kind else Role())._replace(**value.role)
        value = value.value

    if isinstance(value, Static):
        return Entry(Slot(Kind.STATIC, role, value), value.value)
    if isinstance(value, Node):
        if declared:
            raise TypeError(
                f"{name} is a module, not an array. Freeze it with requires_grad_(False)."
            )
        _refuse_cycle(draft, name, value)
        child = thaw(value, draft.scope, (*draft.path, key))
        return Entry(Slot(Kind.CHILD, role, rank=Rank(stack_axes(child))), child)
    if is_dynamic(value):
        return _leaf(role, value if isinstance(value, Undrawn) else to_jax(value, name), old)

    was_leaf = old is not None and old.slot.kind is Kind.LEAF
    was_container = old is not None and type(old.value) in CONTAINERS.values()
    annotated = wants_array(cls, key)
    if value is not None and (was_leaf or annotated or declared or role.buffer):
        numbers = not was_container and _is_numbers(value, traced=was_leaf or annotated)
        if numbers and not (role.buffer and isinstance(draft.node, Packed) and not was_leaf):
            like = old.value if old and was_leaf else None
            floating = annotated or (declared and not role.buffer)
            return _leaf(role, _from_numbers(value, like, floating, name), old)
        if was_leaf and not holds_dynamic(value):
            raise TypeError(
                f"{name} is an array and cannot become {describe(value)}. Give it an array."
            )
    kept = was_container and isinstance(value, list | tuple | dict) and len(value) > 0
    if kept or holds_dynamic(value) or _awaits_items(value):
        before = draft_of(old.value).entries if old and was_container else {}
        return Entry(Slot(Kind.CHILD, role), _container(draft, key, value, before, role))
    if declared and value is not None and jax.tree_util.all_leaves([value]):
        raise TypeError(f"{name} is declared as an array but got {describe(value)}. Give it one.")
    static = _static(value, name)
    return Entry(Slot(Kind.STATIC, role, static), static.value)


def _leaf(role: Role, value: Any, old: Entry | None) -> Entry:
    """A stack that is given another array of as many axes stays a stack."""
    axes = value.ndim
    if old and old.slot.kind is Kind.LEAF:
        was = old.slot.rank.axes
        axes = was if axes == getattr(old.value, "ndim", None) else max(axes, was)
    return Entry(Slot(Kind.LEAF, role, rank=Rank(axes)), value)


def _default_role(draft: Draft, key: Hashable) -> Role:
    """A new item of a container takes the role of the container's own field."""
    return draft.settings.items or declared_role(type(draft.node), key)


def _is_numbers(value: Any, traced: bool) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(_is_numbers(item, traced) for item in value)
    return isinstance(value, _NUMBER) or (
        traced and isinstance(value, jax.Array) and not value.ndim
    )


def _from_numbers(value: Any, like: Any, floating: bool, name: str) -> Any:
    """Python numbers as an array, in the dtype of the leaf that they replace if they fit it."""
    leaves = jax.tree.leaves(value)
    if hasattr(like, "dtype"):
        plain = [leaf.item() if isinstance(leaf, np.generic) else leaf for leaf in leaves]
        return jnp.asarray(value, jnp.result_type(like.dtype, *plain))
    if floating and not all(isinstance(leaf, bool | np.bool_) for leaf in leaves):
        wide = any(np.iscomplexobj(leaf) for leaf in leaves)
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(complex if wide else float))
    return to_jax(value, name)


def _container(
    owner: Draft, key: Hashable, value: Any, before: dict[Hashable, Entry], role: Role
) -> Node:
    kind: type = tuple
    treedef, items = None, dict[Hashable, Any]()
    if isinstance(value, dict):
        kind, items = dict, dict(value)
    elif isinstance(value, list) or type(value) is tuple:
        kind = list if isinstance(value, list) else tuple
        items = {str(index): item for index, item in enumerate(value)}
    else:
        pairs, treedef = jax.tree_util.tree_flatten_with_path(value, is_atom)
        name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
        items = {name(path): item for path, item in pairs}
        if len(items) < len(pairs):
            raise ValueError(f"Two items of {owner.name(key)} have one dotted name. Rename one.")
    mode = owner.settings
    settings = Settings(mode.training, mode.autocast, treedef=treedef, items=role)
    draft = draft_of(blank(CONTAINERS[kind], owner.scope, (*owner.path, key), settings))
    # A child that stays in the container moves, so that a loop over the old one still reaches it.
    staying = {id(e.value): e for e in before.values() if isinstance(e.value, Node)}
    for index, item in items.items():
        moved = staying.pop(id(item), None)
        draft.entries[index] = moved or _classify(draft, index, item, before.get(index))
    if isinstance(value, list | dict):
        watch(draft, value, "Assignment stores a copy of it: change it through the field.")
    return draft.node  # type: ignore[no-any-return]


def _static(value: Any, name: str) -> Static:
    hidden = find_inside(value, is_dynamic)
    if hidden is not None:
        raise TypeError(
            f"{name} is a static {type(value).__name__} that holds {describe(hidden)}, which jit "
            "and grad could not see. Assign the array or module to a field of its own."
        )
    value = freeze(value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} is static, so it must be hashable, and this {type(value).__name__} is not. "
            "Use a tuple or a frozen dataclass."
        ) from None
    return Static(value)


def _refuse_cycle(draft: Draft, name: str, value: Node) -> None:
    other = value._draft
    if other is None:
        return
    above = other.scope is draft.scope and draft.path[: len(other.path)] == other.path
    if above or (other.scope.constructing and not other.path):
        raise ValueError(
            f"{name} would hold the {type(value).__name__} that holds it, and a pytree cannot "
            "have a cycle. Pass that module as an argument of forward instead."
        )


def _check_structure(name: str, old: Entry | None, new: Entry | None) -> None:
    """In a stateful call, arrays and modules may come and go; static values may not change."""
    before, after = (entry.value if entry else None for entry in (old, new))
    if isinstance(before, Node) and isinstance(after, Node):
        was, now = draft_of(before).entries, draft_of(after).entries
        for key in was if type(before) is type(after) else ():
            _check_structure(f"{name}.{key}", was[key], now.get(key))
        changed = type(before) is not type(after) and type(after) not in CONTAINERS.values()
    else:
        statics = [e.slot.static if e and e.value is not None else None for e in (old, new)]
        changed = statics[0] != statics[1]
    if changed:
        raise TypeError(
            f"{name} is static and cannot change in a stateful call ({describe(before)} to "
            f"{describe(after)}): jit would compile again at every step. Make it an array in "
            "__init__, with ptn.Buffer(...)."
        )
