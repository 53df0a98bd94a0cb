"""Stacks: one module whose arrays all have a leading axis, with one place on it for each model."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe
from pytreenet.core.drafts import (
    Draft,
    fields_of,
    first_leaf,
    settings_of,
    snapshot,
    stack_axes,
)
from pytreenet.core.errors import Path, dotted
from pytreenet.core.fields import Initializer, Undrawn
from pytreenet.core.layout import Kind, Node, Settings
from pytreenet.core.walking import leaves, nodes, places, require_initialised, ties

N = TypeVar("N", bound=Node)


def stack(models: Iterable[N]) -> N:
    """One model whose arrays have a new first axis, to use under `jax.vmap`.

    The models must be initialised, and alike in everything but the values of their arrays.

    >>> stacked = ptn.stack([nn.Linear(3, 2).init(seed) for seed in range(5)])
    >>> jax.vmap(lambda model: model(jnp.ones(3)))(stacked).shape
    (5, 2)
    """
    if not isinstance(models, Iterable):
        raise TypeError(f"stack takes a list of models, not {describe(models)}.")
    listed = list(models)
    if not listed:
        raise ValueError("There is no model to stack. Pass at least one.")
    for index, model in enumerate(listed):
        if not isinstance(model, Node):
            raise TypeError(f"Only modules can be stacked, and item {index} is {describe(model)}.")
        require_initialised(model)
        if found := _difference(snapshot(listed[0]), snapshot(model)):
            where, first, other = found
            raise ValueError(
                f"Cannot stack: {dotted(where) or 'the root'} is {first} in model 0 and {other} "
                f"in model {index}. Build them alike; a value that differs must be an array."
            )
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *listed)  # type: ignore[no-any-return]


def unstack(stacked: N) -> list[N]:
    """The models of a stack: one from `stack` or `jax.vmap`, or an ensemble's `members`."""
    if not isinstance(stacked, Node):
        raise TypeError(f"unstack takes a stack of models, not {describe(stacked)}.")
    require_initialised(stacked)
    size_of_stack(stacked)
    structure: Any
    arrays, structure = jax.tree.flatten(stacked)
    return [structure.unflatten(row) for row in zip(*map(list, arrays), strict=True)]


def size_of_stack(root: Node) -> int:
    if not stack_axes(root):
        raise ValueError(
            f"This {type(root).__name__} is not a stack: its arrays have no extra first axis. "
            "Make one with ptn.stack(models), or take an nn.Ensemble's .members."
        )
    size: int = next(leaves(root))[2].shape[0]
    require_size(root, size, (type(root).__name__,))
    return size


def require_size(root: Node, size: int, name: Path) -> None:
    for path, _, value in leaves(root):
        if value.shape[:1] != (size,):
            raise ValueError(
                f"{dotted((*name, *path))} is {describe(value)}, in a stack of {size}. "
                f"Give it a first axis of {size}, or change the model before you stack it."
            )


def refuse_stack(draft: Draft) -> None:
    """Raise if the module's arrays have an axis more than they were given with."""
    if (found := first_leaf(draft.node)) and found[2]:
        raise ValueError(
            f"{draft.name(*found[0])} is {describe(found[1])}, so this is a stack of "
            f"{found[1].shape[0]} models. Call it under jax.vmap, or put it in nn.Ensemble."
        )


def widen(root: Node, size: int) -> None:
    """Turn a draft into a stack. What is drawn is copied, and the rest will be drawn for each."""
    for entry in {draft.entries[key] for draft, key in places(root).values()}:
        value, shape = entry.value, (size, *entry.value.shape)
        if isinstance(value, Undrawn):
            entry.value = dataclasses.replace(value, shape=shape, init=_ForEach(value.init))
        else:
            entry.value = jnp.broadcast_to(value, shape)


@dataclasses.dataclass(frozen=True)
class _ForEach:
    init: Initializer

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        keys = jax.random.split(key, shape[0])
        return jax.vmap(lambda key: self.init(key, shape[1:], dtype))(keys)


def _difference(first: Node, other: Node) -> tuple[Path, str, str] | None:
    """The first place at which two models differ in more than values, and what each has there."""
    alike = jax.tree.structure(first) == jax.tree.structure(other)  # type: ignore[operator]
    if alike and [*map(describe, jax.tree.leaves(first))] == [
        *map(describe, jax.tree.leaves(other))
    ]:
        return None
    ours, theirs = _facts(first), _facts(other)
    for path in ours | theirs:
        a, b = (facts.get(path, ("missing", None)) for facts in (ours, theirs))
        if a != b:
            return path, a[0], b[0] if b[0] != a[0] else f"another {b[0]}"
    return (), "one structure", "another, or its fields in another order,"


def _facts(root: Node) -> dict[Path, tuple[str, Any]]:
    """For each module, setting and field: words for it, and what must be equal."""
    facts: dict[Path, tuple[str, Any]] = {}
    for path, node in nodes(root):
        facts[path] = f"a {type(node).__name__}", type(node)
        for name, value in zip(Settings._fields, settings_of(node), strict=True):
            facts[*path, name] = repr(value), value
        for key, slot, value in fields_of(node):
            if slot.static:
                facts[*path, key] = repr(value), slot
            elif slot.kind is Kind.LEAF:
                marks = "frozen " * slot.role.frozen + "buffer " * slot.role.buffer
                facts[*path, key] = marks + describe(value), slot
    for alias, source in ties(root):
        facts[alias] = f"tied to {dotted(source)}", source
    return facts
