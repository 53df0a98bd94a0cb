"""The warning for a constructor that shares a weight as in PyTorch, by assigning it twice.

After `self.head.weight = self.embed.weight`, the two start equal and then train apart. So we note
each array that a constructor reads from one field and assigns to another. When the constructor
ends, we warn if that array is two parameters that were not tied in the meantime.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from pytreenet._base import KeyPath, dotted, is_inexact, warn_user
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node


@dataclasses.dataclass
class _Arrays:
    """What the running constructors have done with arrays. Each dict has arrays by their id."""

    read: dict[int, Any] = dataclasses.field(default_factory=dict)
    assigned_again: dict[int, Any] = dataclasses.field(default_factory=dict)


_arrays = contextvars.ContextVar[_Arrays | None]("arrays", default=None)


@contextlib.contextmanager
def watching_arrays() -> Iterator[None]:
    """Within the block, note the arrays that are read and assigned. Inner blocks share notes."""
    token = _arrays.set(_arrays.get() or _Arrays())
    try:
        yield
    finally:
        _arrays.reset(token)


def note_read(value: Any) -> None:
    if (arrays := _arrays.get()) and isinstance(value, jax.Array | Undrawn):
        arrays.read[id(value)] = value


def note_assigned(value: Any) -> None:
    if (arrays := _arrays.get()) and id(value) in arrays.read:
        arrays.assigned_again[id(value)] = value


def warn_about_untied(module: Node) -> None:
    """Warn if a frozen module has one of the noted arrays as two parameters that both train."""
    arrays = _arrays.get()
    if arrays is None or not arrays.assigned_again:
        return
    first_paths: dict[int, str] = {}
    for path, value in _trained(module, ()):
        if id(value) not in arrays.assigned_again:
            continue
        alias, source = dotted(path), first_paths.setdefault(id(value), dotted(path))
        if alias != source:
            del arrays.assigned_again[id(value)]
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
