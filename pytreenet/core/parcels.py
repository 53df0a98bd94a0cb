"""Carrying any Python value through a JAX transform."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from pytreenet.core.layout import Node
from pytreenet.core.static import Static


class Parcel:
    """A value as a pytree whose leaves are just its arrays.

    Unlike JAX's own flattening, this keeps strings and numbers as they are and dicts in order,
    and it opens plain dataclasses.
    """

    __slots__ = ("arrays", "plan")

    def __init__(self, plan: Any, arrays: Iterable[Any]) -> None:
        self.plan, self.arrays = plan, tuple(arrays)

    def unpack(self) -> Any:
        return _build(self.plan, self.arrays)

    def map(self, function: Callable[..., Any], *others: Iterable[Any]) -> Any:
        """The value, with `function` applied to each array and its partners in `others`."""
        pairs = zip(self.arrays, *others, strict=True)
        return _build(self.plan, tuple(function(*each) for each in pairs))


jax.tree_util.register_pytree_node(Parcel, lambda self: (self.arrays, self.plan), Parcel)


def pack(value: Any, *, unique: bool = False, drafts: bool = False) -> Parcel:
    """With `unique`, an array that occurs twice is held once.

    A draft is kept as the live object that it is, or with `drafts` is copied as it is now.
    """
    arrays: list[Any] = []
    seen: dict[int, int] = {}

    def plan(item: Any) -> Any:
        if isinstance(item, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            if not unique or id(item) not in seen:
                seen[id(item)] = len(arrays)
                arrays.append(item)
            return seen[id(item)]
        if type(item) is dict:
            return tuple(item), tuple(map(plan, item.values()))
        live = isinstance(item, Node) and item._draft is not None and not drafts
        if live or jax.tree_util.all_leaves([item]):
            if live or isinstance(item, type) or not dataclasses.is_dataclass(item):
                return Static(item)
            fields = {f.name: getattr(item, f.name, None) for f in dataclasses.fields(item)}
            fields |= getattr(item, "__dict__", {})
            return (type(item), (plan(fields),)) if pack(fields).arrays else Static(item)
        children, treedef = jax.tree.flatten(item, lambda child: child is not item)
        return treedef, tuple(map(plan, children))

    return Parcel(plan(value), arrays)


def _build(plan: Any, arrays: tuple[Any, ...]) -> Any:
    if isinstance(plan, int):
        return arrays[plan]
    if isinstance(plan, Static):
        return plan.value
    shell, items = plan[0], [_build(child, arrays) for child in plan[1]]
    if isinstance(shell, type):  # a dataclass that JAX does not know
        instance: Any = object.__new__(shell)
        for name, value in items[0].items():
            object.__setattr__(instance, name, value)
        return instance
    return dict(zip(shell, items, strict=True)) if type(shell) is tuple else shell.unflatten(items)
