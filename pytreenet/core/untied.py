"""The warning for a constructor that shares a weight as in PyTorch, by assigning it twice.

After `self.head.weight = self.embed.weight`, the two start equal and then train apart. So we note
each array that a constructor has read from a field or assigned to one, and then assigns to another.
When that constructor ends, we warn if the array is a parameter of two modules that were not tied in
the meantime. A module whose own constructor takes a weight from its argument just starts from it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from pytreenet._base import KeyPath, dotted, is_inexact, warn_user
from pytreenet.core.fields import Declared, Undrawn
from pytreenet.core.layout import Node


@dataclasses.dataclass
class _Arrays:
    """What one running constructor has done with arrays. Each dict has values by their id."""

    caller: "_Arrays | None"
    read: dict[int, Any] = dataclasses.field(default_factory=dict)
    assigned: dict[int, Any] = dataclasses.field(default_factory=dict)
    shared: dict[int, Any] = dataclasses.field(default_factory=dict)


_arrays = contextvars.ContextVar[_Arrays | None]("arrays", default=None)


@contextlib.contextmanager
def watching_arrays() -> Iterator[None]:
    """Within the block, which runs one constructor, note the arrays that are read and assigned."""
    token = _arrays.set(_Arrays(_arrays.get()))
    try:
        yield
    finally:
        _arrays.reset(token)


def note_read(value: Any) -> None:
    if (arrays := _arrays.get()) and isinstance(value, jax.Array | Undrawn):
        arrays.read[id(value)] = value


def note_assigned(value: Any) -> None:
    arrays = _arrays.get()
    if arrays is None or not isinstance(value, jax.Array | Undrawn | Declared):
        return
    if id(value) in arrays.assigned:
        array = value.value if isinstance(value, Declared) else value
        arrays.shared[id(array)] = array
    arrays.assigned[id(value)] = value
    # In `Head(self.embed.weight)`, it is the caller that has read the array.
    while arrays is not None and id(value) not in arrays.read:
        arrays = arrays.caller
    if arrays is not None:
        arrays.shared[id(value)] = value


def warn_about_untied(module: Node) -> None:
    """Warn if two modules within a frozen one both train one of the shared arrays."""
    arrays = _arrays.get()
    if arrays is None or not arrays.shared:
        return
    first_paths: dict[int, KeyPath] = {}
    for path, value in _trained(module, ()):
        if id(value) not in arrays.shared:
            continue
        first_path = first_paths.setdefault(id(value), path)
        if path[:-1] != first_path[:-1]:
            del arrays.shared[id(value)]
            alias, source = dotted(path), dotted(first_path)
            warn_user(
                f"{type(module).__name__}.{alias} and {source} were assigned one array, but are "
                f"two parameters, which will train apart. To share it, call "
                f"self.tie({alias!r}, {source!r}). For a copy, assign ptn.Parameter(array)."
            )


def _trained(module: Node, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Each parameter that trains. An alias is stored as None, so a tied parameter comes once."""
    values, layout = module._state
    for key, value in zip(layout.positions, values, strict=True):
        role = layout.slots[key].role
        if isinstance(value, Node):
            yield from _trained(value, (*path, key))
        elif is_inexact(value) and not role.buffer and not role.frozen:
            yield (*path, key), value
