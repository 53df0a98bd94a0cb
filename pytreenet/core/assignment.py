"""Assigning to a field: whether the write is allowed, and what the value becomes."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from pytreenet._base import describe, is_array, to_jax
from pytreenet._fingerprints import CannotFreeze, find_inside, freeze
from pytreenet.core.classes import declared_role, wants_array
from pytreenet.core.drafts import MAX_DEPTH, Draft, Entry, Mode, blank, draft_of, link, thaw
from pytreenet.core.fields import Declared, Role, Undrawn
from pytreenet.core.layout import Kind, Node, Packed, Rank, Settings, Slot
from pytreenet.core.pytorch import refuse_torch_module, with_torch_role
from pytreenet.core.reading import is_atom, refuse_later_changes, stack_axes
from pytreenet.core.static import Static

_NUMBER = (bool, int, float, complex, np.number, np.bool_)

_containers: dict[type, type[Node]] = {}


def use_containers(for_list: type[Node], for_dict: type[Node], for_other: type[Node]) -> None:
    """Name the modules that store a list, a dict, and a tuple or any other pytree.

    They are subclasses of `Module`, which is built on this file. So `core/__init__.py` calls this.
    """
    _containers.update({list: for_list, dict: for_dict, tuple: for_other})


def require_stateful(module: Node, what: str) -> None:
    """Raise unless `module` may write its arrays, as it may in `step` and in a `@stateful` method.

    Assigning to a field checks this too. Call it first to have the error say `what` the layer
    writes in your own words, such as "its running statistics".
    """
    draft = module._draft
    if draft is None:
        raise dataclasses.FrozenInstanceError(
            f"Cannot change {what}: a {type(module).__name__} is immutable. "
            "Use model = model.replace(...), or do it in a @ptn.stateful method."
        )
    if draft.scope.mode is Mode.CALL:
        raise RuntimeError(
            f"{draft.name()} writes {what} outside a stateful call. "
            "Use model, y = model.step(x), or model.eval() for inference. A module that forward "
            "constructs is outside the step too: make it a field."
        )
    if draft.scope.mode is Mode.STEP and draft.scope.trace != get_opaque_trace_state():
        raise RuntimeError(
            f"{draft.name()} writes {what} inside an inner JAX transform, where the write would "
            "be lost. Pass the layer through it: "
            "self.block, y = transform(Block.step)(self.block, x)."
        )


def writable(node: Node, key: Hashable) -> Draft:
    """The draft behind `node`, if the field `key` may be written now."""
    require_stateful(node, repr(key))
    draft = draft_of(node)
    draft.scope.writes += 1
    return draft


def assign(draft: Draft, key: Hashable, value: Any) -> None:
    """Classify `value` and store it. The field keeps its role, and a leaf stays a leaf."""
    old = draft.entry(key)
    if old and old.value is value and isinstance(value, Node):
        return
    if not _only_updates_array(old, value):
        draft.scope.open_all()
    new = _classify(draft, key, value, old)
    stepping = draft.scope.mode is Mode.STEP
    if stepping:
        _check_structure(draft.name(key), old, new)
    # A step writes through an alias to its source. An edit replaces the alias, and so unties it.
    writes_through = stepping or (draft.scope.applying and new.slot.kind is Kind.LEAF)
    if old is None or (not writes_through and old.is_alias(draft.opened, key)):
        draft.entries[key] = new
        return
    if isinstance(old.value, Node) and isinstance(new.value, Node):
        carry_ties(draft_of(old.value), draft_of(new.value), aliases=stepping)
    # An equal slot stays the same object, so that the module can keep its layout.
    if old.slot.static or old.slot != new.slot or old.slot.rank.axes != new.slot.rank.axes:
        old.slot = new.slot
    old.value = new.value


def _only_updates_array(old: Entry | None, value: Any) -> bool:
    """Whether `value` is an array that replaces one of the same rank, so the structure stays."""
    if old is None or old.slot.kind is not Kind.LEAF or not isinstance(value, jax.Array):
        return False
    return value.ndim == getattr(old.value, "ndim", None)


def remove(draft: Draft, key: Hashable) -> None:
    draft.scope.open_all()
    if draft.scope.mode is Mode.STEP:
        _check_structure(draft.name(key), draft.entries[key], None)
    del draft.entries[key]


def carry_ties(old: Draft, new: Draft, aliases: bool) -> None:
    """Keep the ties that reach into the module `old`, when the module `new` takes its place.

    Say that `head.weight` is an alias of `embed.weight`, and `embed` is replaced. The shared entry
    then moves into the new `embed` and takes on its weight, so that `head` sees that weight too.
    An alias inside `old` is kept in the same way only with `aliases`.
    """
    for key in [key for key in old.entries if key in new.entries]:
        was, now = old.entries[key], new.entries[key]
        alias = was.is_alias(old.entries, key)
        if was.slot.kind is not now.slot.kind or was is now or (alias and not aliases):
            continue
        if isinstance(was.value, Node) and isinstance(now.value, Node):
            carry_ties(draft_of(was.value), draft_of(now.value), aliases)
        reaches_outside = any(not _within(holder, old) for holder, _ in was.places)
        if reaches_outside:
            old.entries[key] = Entry(was.slot, was.value)
            others = now.places
            was.slot, was.value, new.entries[key] = now.slot, now.value, was
            was.places.insert(len(was.places) if alias else 0, (new.entries, key))
            for holder, name in others:  # Whatever was tied inside `new` joins the old tie.
                if holder.get(name) is now:
                    now.places = []
                    link(holder, name, new.entries, key)


def _within(entries: dict[Hashable, Entry], draft: Draft) -> bool:
    children = (e.value for e in draft.entries.values() if isinstance(e.value, Node))
    return entries is draft.entries or any(_within(entries, draft_of(c)) for c in children)


def is_dynamic(value: Any) -> bool:
    """Whether `value` is an array or a module, and so is not static."""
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
    """Whether `value` is a list or dict that is empty or holds only None, to be filled later."""
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(item is None or _awaits_items(item) for item in items)


def _classify(draft: Draft, key: Hashable, value: Any, old: Entry | None) -> Entry:
    """Decide what `value` becomes in the field `key`, which now holds `old`.

    | value | becomes |
    |---|---|
    | a module | a child |
    | an array | a leaf |
    | numbers, where the field is a leaf, a buffer or annotated `jax.Array` | a leaf |
    | a list, dict, tuple or pytree that holds arrays or modules, or will | a container |
    | anything else | a static value |
    """
    name, cls = draft.name(key), type(draft.node)
    role = old.slot.role if old else _default_role(draft, key)
    if not role.buffer:
        value = with_torch_role(value)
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
    was_container = old is not None and type(old.value) in _containers.values()
    annotated = wants_array(cls, key)
    if value is not None and (was_leaf or annotated or declared or role.buffer):
        numbers = not was_container and _is_numbers(value, traced=was_leaf or annotated)
        # A number inside a buffer's tuple, such as an optimizer's constant, stays a number.
        stays_number = role.buffer and isinstance(draft.node, Packed) and not was_leaf
        if numbers and not stays_number:
            like = old.value if old and was_leaf else None
            floating = annotated or (declared and not role.buffer)
            return _leaf(role, _from_numbers(value, like, floating, name), old)
        if was_leaf and not holds_dynamic(value):
            raise TypeError(
                f"{name} is an array and cannot become {describe(value)}. Give it an array."
            )
    stays_container = was_container and isinstance(value, list | tuple | dict) and len(value) > 0
    if stays_container or holds_dynamic(value) or _awaits_items(value):
        before = draft_of(old.value).entries if old and was_container else {}
        return Entry(Slot(Kind.CHILD, role), _container(draft, key, value, before, role))
    if declared and value is not None and jax.tree_util.all_leaves([value]):
        raise TypeError(f"{name} is declared as an array but got {describe(value)}. Give it one.")
    static = _static(value, name)
    return Entry(Slot(Kind.STATIC, role, static), static.value)


def _leaf(role: Role, value: Any, old: Entry | None) -> Entry:
    """The entry of an array. A stack that gets another array of as many axes stays a stack."""
    axes = value.ndim
    if old and old.slot.kind is Kind.LEAF:
        was = old.slot.rank.axes
        axes = was if axes == getattr(old.value, "ndim", None) else max(axes, was)
    return Entry(Slot(Kind.LEAF, role, rank=Rank(axes)), value)


def _default_role(draft: Draft, key: Hashable) -> Role:
    """A new item of a container takes the role of the container's own field."""
    return draft.settings.items or declared_role(type(draft.node), key)


def _is_numbers(value: Any, traced: bool) -> bool:
    """Whether `value` is a number or nested lists of them. With `traced`, JAX scalars count."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(_is_numbers(item, traced) for item in value)
    is_jax_scalar = isinstance(value, jax.Array) and value.ndim == 0
    return isinstance(value, _NUMBER) or (traced and is_jax_scalar)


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
    """A draft of the container that stores `value`. `before` has the old container's items."""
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
    inherited = owner.settings
    settings = Settings(inherited.training, inherited.autocast, treedef=treedef, items=role)
    draft = draft_of(blank(_containers[kind], owner.scope, (*owner.path, key), settings))
    # A child that stays is moved and not copied, so that a loop over the old container reaches it.
    staying = {id(e.value): e for e in before.values() if isinstance(e.value, Node)}
    for index, item in items.items():
        moved = staying.pop(id(item), None)
        draft.entries[index] = moved or _classify(draft, index, item, before.get(index))
    if isinstance(value, list | dict):
        advice = "Assignment stores a copy of it: change it through the field."
        refuse_later_changes(draft, value, advice)
    return draft.node  # type: ignore[no-any-return]


def _static(value: Any, name: str) -> Static:
    hidden = find_inside(value, is_dynamic)
    refuse_torch_module(value, name, holds_array=hidden is not None)
    if hidden is not None:
        raise TypeError(
            f"{name} is a static {type(value).__name__} that holds {describe(hidden)}, which jit "
            "and grad could not see. Assign the array or module to a field of its own."
        )
    try:
        return Static(freeze(value))
    except CannotFreeze as error:
        raise TypeError(
            f"{name} is static, so it must be hashable or plain data, and the "
            f"{type(error.args[0]).__name__} in it is neither. Use a tuple or a dataclass."
        ) from None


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
        changed = type(before) is not type(after) and type(after) not in _containers.values()
    else:
        statics = [e.slot.static if e and e.value is not None else None for e in (old, new)]
        changed = statics[0] != statics[1]
    if changed:
        raise TypeError(
            f"{name} is static and cannot change in a stateful call ({describe(before)} to "
            f"{describe(after)}): jit would compile again at every step. Make it an array in "
            "__init__, with ptn.Buffer(...)."
        )
