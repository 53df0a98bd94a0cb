"""Reading a field.

A module's fields live in its layout, not in `__dict__`, so each read comes through here.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.drafts import Draft, Mode, keys_of, settings_of, shape_pass, shown_values
from pytreenet.core.errors import uninitialised
from pytreenet.core.fields import Declared, Undrawn
from pytreenet.core.layout import Node


class Packed(Node):
    """The base of the hidden node that stores a tuple or a foreign pytree, item by item."""


def is_atom(value: Any) -> bool:
    """Where flattening a foreign pytree stops."""
    return value is None or isinstance(value, Node | Declared | Undrawn)


def read(node: Node, key: Hashable) -> Any:
    """The field's value. Raises KeyError if there is none."""
    draft = node._draft
    if draft:
        value = draft.entries[key].value
        if isinstance(value, Undrawn) and draft.scope.mode is not Mode.EDIT:
            if shape_pass.value is None or None in value.shape:
                raise uninitialised(draft.name(key), lazy=None in value.shape)
            return jnp.zeros(value.shape, value.dtype)
    else:
        layout = node._state[1]
        static = layout.slots[key].static
        value = static.value if static else shown_values(node)[layout.positions[key]]
    return _unpack(value) if isinstance(value, Packed) else value


def _unpack(packed: Packed) -> Any:
    """Build the tuple or pytree afresh, so that changing it cannot change the model."""
    items = [read(packed, key) for key in keys_of(packed)]
    treedef, draft = settings_of(packed).treedef, packed._draft
    if treedef is None:
        return tuple(items)
    tree = treedef.unflatten(items)
    if draft:
        watch(draft, tree, "Reading it gives a copy: assign a new value to the field.")
    return tree


def watch(draft: Draft, tree: Any, advice: str) -> None:
    """Raise at the end of the scope if `tree`, which the model does not hold, has been changed."""

    def items() -> list[Any]:
        if isinstance(tree, list | dict):
            return [*(tree.values() if isinstance(tree, dict) else tree)]
        return jax.tree.leaves(tree, is_atom)

    def check() -> None:
        if [*map(id, items())] != [*map(id, before)]:
            raise RuntimeError(f"{name} was changed in place, and the change is lost. {advice}")

    name, before = draft.name(), items()
    draft.scope.checks.append(check)


class ClassDefault:
    """A class attribute that gives way to an instance's field of the same name."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __get__(self, node: Node | None, cls: type) -> Any:
        if node is not None and self.name in keys_of(node):
            return read(node, self.name)
        bind = getattr(type(self.default), "__get__", None)
        return bind(self.default, node, cls) if bind else self.default


def expose(cls: type, name: str) -> None:
    """Stop a class attribute from hiding the field `name`."""
    for base in cls.__mro__:
        if name in vars(base):
            if not isinstance(vars(base)[name], ClassDefault):
                setattr(cls, name, ClassDefault(name, vars(base)[name]))
            return
