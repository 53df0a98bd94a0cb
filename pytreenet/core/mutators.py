"""Mutators: methods written as if they changed the model, which return a changed copy."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp

from pytreenet._base import (
    as_dtype,
    check_device,
    check_floating_dtype,
    describe,
    dotted,
    printable,
    warn_if_discarded,
    warn_user,
)
from pytreenet.core.assignment import assign, carry_ties
from pytreenet.core.classes import overrides
from pytreenet.core.drafts import Entry, Mode, draft_of, editing, link, snapshot, thaw
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Kind, Node, Packed
from pytreenet.core.reading import fields_of
from pytreenet.core.static import Static
from pytreenet.core.traversal import (
    array_entries,
    array_places,
    find_field,
    match_names,
    require_built,
    walk_nodes,
    walk_ties,
)

F = TypeVar("F", bound=Callable[..., Any])
N = TypeVar("N", bound=Node)

InPlace = Literal["never", "self", "any"]


def mutator(in_place: InPlace) -> Callable[[F], F]:
    """Run the method on a draft of its receiver, and return what the method returns.

    Within `__init__`, `build` and `apply`, `in_place` says which receivers are changed themselves:
    only the module being made ("self"), or its children too ("any"). That is what keeps
    `self.target = self.actor.eval()` from changing the actor.
    """

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def run(self: Node, /, *args: Any, **kwargs: Any) -> Any:
            if _changes_in_place(self, in_place):
                return method(self, *args, **kwargs)
            with editing(self) as copy:
                draft_of(copy).scope.owner = copy
                result = method(copy, *args, **kwargs)
            if self._draft and method.__name__ in ("replace", "with_arrays"):
                self._draft.replaced = True
            warn_if_discarded(method.__name__)
            return result

        return cast(F, run)

    return decorate


def _changes_in_place(receiver: Node, in_place: InPlace) -> bool:
    if receiver._draft is None or receiver._draft.scope.mode is not Mode.EDIT:
        return False
    return in_place == "any" or (in_place == "self" and receiver._draft.scope.owner is receiver)


def rematerialize(module: N, policy: Callable[..., bool] | None = None) -> N:
    """A copy of `module` whose `forward` always runs under `jax.checkpoint`, with this policy.

    It keeps its class and its names. `nn.Remat` is this, with checks of its arguments.
    """
    with editing(module) as copy:
        draft = draft_of(copy)
        draft.settings = draft.settings._replace(remat=Static(policy))
    return copy


def configure(root: Node, **settings: Any) -> None:
    """Change a setting on every module of a draft."""
    for _, node in walk_nodes(root):
        draft = draft_of(node)
        draft.settings = draft.settings._replace(**settings)


def set_training(node: Node, mode: bool) -> None:
    """Set the mode of a draft and its children. A child that overrides `train` decides its own."""
    draft = draft_of(node)
    draft.settings = draft.settings._replace(training=mode)
    for key, _, child in fields_of(node):
        if isinstance(child, Node):
            if overrides(type(child), "train"):
                _substitute(draft.entries[key], cast(Any, snapshot(child)).train(mode))
            else:
                set_training(child, mode)


def _substitute(entry: Entry, module: Node) -> None:
    """Put another version of a child in its place, keeping both ends of any tie."""
    old = draft_of(entry.value)
    new = thaw(module, old.scope, old.path)
    carry_ties(old, draft_of(new), aliases=True)
    entry.value = new


def tie(root: Node, alias: str, source: str) -> None:
    """`Module.tie`, on a draft."""
    holder, key = find_field(root, alias, "array or submodule")
    giver, source_key = find_field(root, source, "array or submodule")
    entries, sources = draft_of(holder).entries, draft_of(giver).entries
    old, new = entries[key], sources[source_key]
    if alias == source:
        raise ValueError(f"Cannot tie {alias!r} to itself. Name two different paths.")
    if old is new:
        return
    if _described(old) != _described(new):
        raise ValueError(
            f"Cannot tie {alias!r}, {_described(old)}, to {source!r}, {_described(new)}. "
            "Tie arrays of one shape, or modules of one class."
        )
    is_module = isinstance(new.value, Node)
    if is_module and (_contains(new.value, holder) or _contains(old.value, giver)):
        raise ValueError(f"Cannot tie {alias!r} to {source!r}: one contains the other.")
    if old.is_alias(entries, key):  # It leaves its old tie, whose other ends stay as they are.
        entries[key] = Entry(old.slot, old.value)
    link(entries, key, sources, source_key)


def _contains(outer: Node, inner: Node) -> bool:
    return any(node is inner for _, node in walk_nodes(outer, aliases=True))


def _described(entry: Entry) -> str:
    if entry.slot.kind is Kind.CHILD:
        return f"a {type(entry.value).__name__}"
    return f"a {'buffer' if entry.slot.role.buffer else 'parameter'} of shape {entry.value.shape}"


def set_frozen(root: Node, frozen: bool, at: Any) -> None:
    require_built(root)
    entries = array_entries(root)
    names = [name for name, entry in entries.items() if not entry.slot.role.buffer]
    chosen = names if at is None else match_names(names, at, within=True)
    for name in chosen:
        slot = entries[name].slot
        entries[name].slot = slot._replace(role=slot.role._replace(frozen=frozen))


def apply_to_modules(root: Node, function: Callable[[Any], Any]) -> Any:
    """`Module.apply`, on a draft. Returns the module that takes the place of `root`."""
    scope, tied = draft_of(root).scope, dict(walk_ties(root))
    applying, scope.applying = scope.applying, True
    try:
        result = _visit(root, function, set())
    finally:
        scope.applying = applying
    if result is not root and scope.constructing and not draft_of(root).path:
        raise TypeError("Inside __init__, apply cannot replace self. Return None for it.")
    if len(left := dict(walk_ties(result))) < len(tied):
        lost = ", ".join(dotted(alias) for alias in tied if alias not in left)
        warn_user(f"apply replaced a module and so untied {lost}. Tie it again.")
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
                _substitute(entry, result)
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


# Dtypes and devices


def convert(root: Node, targets: tuple[Any, ...], device: Any, dtype: Any) -> None:
    """`Module.to`. Each target is a dtype, a device, or an array that gives both."""
    for target in targets:
        if isinstance(target, jax.Array):
            dtype = target.dtype
            if len(target.devices()) == 1:
                (device,) = target.devices()
        elif as_dtype(target) is not None:
            dtype = target
        else:
            device = target
    if dtype is not None:
        cast_arrays(root, check_floating_dtype(dtype, "to"))
    if device is not None:
        _move_arrays(root, check_device(device))


def device_on(platform: str, device: Any) -> Any:
    """The device for `model.cuda(device)` and its like, where an int counts on `platform`."""
    return check_device(f"{platform}:{device or 0}" if isinstance(device, int | None) else device)


def _distinct_entries(root: Node) -> list[Entry]:
    require_built(root)
    return list(dict.fromkeys(array_entries(root).values()))


def cast_arrays(root: Node, dtype: Any, integers: bool = False) -> None:
    """Cast the floating arrays, and complex ones too if `dtype` is. With `integers`, cast all."""
    kind = jnp.inexact if jnp.issubdtype(dtype, jnp.complexfloating) else jnp.floating
    for entry in _distinct_entries(root):
        value = entry.value
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        is_chosen = jnp.issubdtype(value.dtype, kind) or (integers and not is_key)
        if not is_chosen or not entry.slot.role.cast:
            continue
        if isinstance(value, Undrawn):
            entry.value = dataclasses.replace(value, dtype=dtype)
        else:
            entry.value = value.astype(dtype)


def _move_arrays(root: Node, placement: Any) -> None:
    for entry in _distinct_entries(root):
        if isinstance(entry.value, Undrawn):
            entry.value = dataclasses.replace(entry.value, placement=placement)
        else:
            entry.value = jax.device_put(entry.value, placement)


def allocate_zeros(root: Node, placement: Any, recurse: bool) -> None:
    """`Module.to_empty`."""
    require_built(root)
    for name, (draft, key) in array_places(root).items():
        entry = draft.entries[key]
        if None in entry.value.shape:
            raise ValueError(
                f"{printable(name)} has no shape yet. Use model.init(key, example_input)."
            )
        if recurse or draft.node is root:
            entry.value = jnp.zeros(entry.value.shape, entry.value.dtype, device=placement)
