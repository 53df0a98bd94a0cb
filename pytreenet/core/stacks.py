"""Stacks: one module whose arrays all have an extra first axis, with one row for each model."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import KeyPath, describe, dotted, is_traced, printable, same_values
from pytreenet.core.differing import with_differences_as_buffers, with_plain_numbers
from pytreenet.core.drafts import Draft, snapshot
from pytreenet.core.fields import Initializer, Undrawn
from pytreenet.core.layout import Kind, Node, Settings, Slot
from pytreenet.core.reading import fields_of, first_leaf, settings_of, stack_axes
from pytreenet.core.sharing import Rows, frozen_positions, is_frozen_parameter, is_shared
from pytreenet.core.traversal import (
    array_entries,
    require_initialised,
    walk_arrays,
    walk_nodes,
    walk_ties,
)

N = TypeVar("N", bound=Node)


def stack(models: Iterable[N]) -> N:
    """One model whose arrays have a new first axis, to use under `jax.vmap`.

    The models must be initialised, and alike in everything but the values of their arrays. They
    may also differ in a number that its layer lists in `__may_differ__`, such as a dropout rate.

    >>> stacked = ptn.stack([nn.Linear(3, 2).init(seed) for seed in range(5)])
    >>> jax.vmap(lambda model: model(jnp.ones(3)))(stacked).shape
    (5, 2)
    """
    return stack_models(models, share_frozen=False)


def stack_models(models: Iterable[N], share_frozen: bool) -> N:
    if not isinstance(models, Iterable):
        raise TypeError(f"stack takes a list of models, not {describe(models)}.")
    listed = list(models)
    if not listed:
        raise ValueError("There is no model to stack. Pass at least one.")
    for index, model in enumerate(listed):
        if not isinstance(model, Node):
            raise TypeError(f"Only modules can be stacked, and item {index} is {describe(model)}.")
        require_initialised(model)
    listed = with_differences_as_buffers([snapshot(model) for model in listed])
    for index, model in enumerate(listed):
        if found := _first_difference(listed[0], model):
            path, first, other = found
            name = printable(dotted(path)) or "the root"
            raise ValueError(
                f"Cannot stack: {name} is {first} in model 0 and {other} "
                f"in model {index}. Build them alike; a value that differs must be an array."
            )
    shared = frozen_positions(listed[0]) if share_frozen else {}
    columns = zip(*map(jax.tree.leaves, listed), strict=True)
    structure: Any = jax.tree.structure(listed[0])
    return structure.unflatten(  # type: ignore[no-any-return]
        _one_row(arrays, shared[position]) if position in shared else jnp.stack(arrays)
        for position, arrays in enumerate(columns)
    )


def _one_row(arrays: tuple[Any, ...], name: str) -> jax.Array:
    """The frozen parameter that all models have. Traced ones are equal only if they are one."""
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array is not first and (is_traced(array) or not same_values(array, first)):
            raise ValueError(
                f"Cannot share {printable(name)}, which is frozen but differs between the models 0 "
                f"and {index}. Make them from one base, or leave share_frozen out."
            )
    return jnp.expand_dims(first, 0)


def unstack(stacked: N) -> list[N]:
    """The models of a stack: one from `stack` or `jax.vmap`, or an ensemble's `members`."""
    if not isinstance(stacked, Node):
        raise TypeError(f"unstack takes a stack of models, not {describe(stacked)}.")
    require_initialised(stacked)
    split = Rows(stacked, may_share=size_of_stack(stacked) != 1)
    rows_of_each_array = [list(array) for array in split.mapped]
    models = (split.model(rows) for rows in zip(*rows_of_each_array, strict=True))
    return [with_plain_numbers(model) for model in models]


def size_of_stack(root: Node) -> int:
    """The number of models in a stack. Raises ValueError for anything else."""
    if not stack_axes(root):
        raise ValueError(
            f"This {type(root).__name__} is not a stack: its arrays have no extra first axis. "
            "Make one with ptn.stack(models), or take an nn.Ensemble's .members."
        )
    own = (array for _, role, array in walk_arrays(root) if not is_shared(role, array))
    size: int = next((array.shape[0] for array in own), 1)
    require_stack_size(root, size, (type(root).__name__,), may_share=True)
    return size


def require_stack_size(root: Node, size: int, root_path: KeyPath, may_share: bool = False) -> None:
    for path, role, value in walk_arrays(root):
        if value.shape[:1] != (size,) and not (may_share and is_shared(role, value)):
            name = printable(dotted((*root_path, *path)))
            if may_share and value.shape[:1] == (1,) and not role.buffer:
                raise ValueError(
                    f"{name} has one row, in a stack of {size}, and only a frozen parameter can be "
                    "shared. Freeze it, or change the model before you stack it."
                )
            raise ValueError(
                f"{name} is {describe(value)}, in a stack of {size}. "
                f"Give it a first axis of {size}, or change the model before you stack it."
            )


def refuse_stack(draft: Draft) -> None:
    """Raise if the module is a stack, whose arrays would broadcast against its inputs."""
    if stack_axes(draft.node) and (leaf := first_leaf(draft.node)):
        raise ValueError(
            f"{draft.name(*leaf.path)} is {describe(leaf.value)}, so this is a stack of "
            f"{leaf.value.shape[0]} models. Call it under jax.vmap, or put it in nn.Ensemble."
        )


def add_stack_axis(root: Node, size: int, share_frozen: bool = False) -> None:
    """Turn a draft into a stack. Drawn arrays are repeated, and `init` draws each row anew."""
    for entry in set(array_entries(root).values()):
        value = entry.value
        has_one_row = share_frozen and is_frozen_parameter(entry.slot.role, value)
        shape = (1 if has_one_row else size, *value.shape)
        if isinstance(value, Undrawn):
            entry.value = dataclasses.replace(value, shape=shape, init=_ForEach(value.init))
        else:
            entry.value = jnp.broadcast_to(value, shape)


@dataclasses.dataclass(frozen=True)
class _ForEach:
    """An initialiser that runs `init` for each row of a stack, with a key of its own."""

    init: Initializer

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        keys = jax.random.split(key, shape[0])
        return jax.vmap(lambda key: self.init(key, shape[1:], dtype))(keys)


class _Fact(NamedTuple):
    """One thing about a model that must be the same in all models of a stack."""

    words: str
    value: Any


def _first_difference(first: Node, other: Node) -> tuple[KeyPath, str, str] | None:
    """The first place at which two models differ in more than values, and what each has there."""
    if _outline(first) == _outline(other):
        return None
    first_facts, other_facts = _facts(first), _facts(other)
    missing = _Fact("missing", None)
    for path in first_facts | other_facts:
        ours, theirs = first_facts.get(path, missing), other_facts.get(path, missing)
        if ours != theirs:
            if _hold_one_object(ours.value, theirs.value):
                changed = "the same object, but it or a value that it reads has changed since,"
                return path, ours.words, changed
            looks_alike = ours.words == theirs.words
            return path, ours.words, f"another {theirs.words}" if looks_alike else theirs.words
    return (), "one structure", "another, or its fields in another order,"


def _hold_one_object(first: Any, other: Any) -> bool:
    if not (isinstance(first, Slot) and isinstance(other, Slot) and first.static and other.static):
        return False
    return first.static != other.static and first.static.value is other.static.value


def _outline(model: Node) -> tuple[Any, list[str]]:
    arrays, structure = jax.tree.flatten(model)
    return structure, [describe(array) for array in arrays]


def _facts(root: Node) -> dict[KeyPath, _Fact]:
    """A fact for each module, setting, field and tie."""
    facts: dict[KeyPath, _Fact] = {}
    for path, node in walk_nodes(root):
        facts[path] = _Fact(f"a {type(node).__name__}", type(node))
        for name, value in zip(Settings._fields, settings_of(node), strict=True):
            facts[*path, name] = _Fact(repr(value), value)
        for key, slot, value in fields_of(node):
            if slot.static:
                facts[*path, key] = _Fact(repr(value), slot)
            elif slot.kind is Kind.LEAF:
                role = "buffer " if slot.role.buffer else "frozen " if slot.role.frozen else ""
                facts[*path, key] = _Fact(role + describe(value), slot)
    for alias, source in walk_ties(root):
        facts[alias] = _Fact(f"tied to {dotted(source)}", source)
    return facts
