"""Static numbers that may differ among the models of a stack, such as a dropout rate.

A class names them in `__may_differ__`. Where the models do differ, the field `p` becomes a buffer.
A float32 cannot hold a Python float, so a second buffer, `_p_terms`, has three floats whose sum is
the exact number. The first is `p` itself. If not, `p` has been edited, and the terms are void.
"""

import numbers
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import KeyPath, dotted, is_readable, is_traced
from pytreenet.core.classes import declared_role
from pytreenet.core.drafts import Entry, draft_of, editing
from pytreenet.core.fields import Role
from pytreenet.core.layout import Kind, Node, Rank, Slot
from pytreenet.core.reading import fields_of, first_leaf, keys_of, read, settings_of, stack_axes
from pytreenet.core.static import Static
from pytreenet.core.traversal import View, shown_modules, walk_nodes

N = TypeVar("N", bound=Node)

_ROLE = Role(buffer=True, cast=False)
_TERMS = 3  # Three float32 hold the 53 bits of a Python float.
_LARGEST = float(np.finfo(np.float32).max)


def terms_key(key: Hashable) -> str:
    return f"_{key}_terms"


def _declared(node: Node) -> list[str]:
    """The module's fields that its class lets differ."""
    names = getattr(type(node), "__may_differ__", ())
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{type(node).__name__}.__may_differ__ is {names!r}. "
            'Give a tuple of the names of fields, such as ("p",).'
        )
    return [name for name in names if name in keys_of(node)]


def differing_keys(node: Node) -> list[str]:
    """The module's own numbers that have become buffers."""
    return [key for key in _declared(node) if terms_key(key) in keys_of(node)]


def differing_paths(root: Node) -> list[KeyPath]:
    return [(*path, key) for path, node in walk_nodes(root) for key in differing_keys(node)]


def differing_names(root: Node) -> set[str]:
    """The stored names of the buffers that stand for numbers, and of their terms."""
    return {
        dotted((*path, name))
        for path, node in walk_nodes(root, aliases=True)
        for key in differing_keys(node)
        for name in (key, terms_key(key))
    }


def exact_values(node: Node, key: str) -> np.ndarray | None:
    """The numbers in such a buffer as float64, or None if they cannot be read, as under `jit`."""
    rounded, terms = read(node, key), read(node, terms_key(key))
    for array in (rounded, terms):
        is_concrete = isinstance(array, jax.Array | np.ndarray | np.generic)
        if not is_concrete or is_traced(array) or not is_readable(array):
            return None
    rounded, terms = np.asarray(rounded, np.float64), np.asarray(terms, np.float64)
    if terms.shape != (*rounded.shape, _TERMS):
        return np.asarray(rounded)
    return np.where(terms[..., 0] == rounded, terms.sum(-1), rounded)


# From static numbers to buffers


def with_differences_as_buffers(models: list[N]) -> list[N]:
    """The models, with a buffer for each declared number that is not the same in all of them."""
    seen: dict[KeyPath, set[Static | None]] = {}
    for model in models:
        for path, node in walk_nodes(model):
            if keys := _declared(node):
                for key, slot, _ in fields_of(node):
                    if key in keys and (slot.static or key in differing_keys(node)):
                        seen.setdefault((*path, key), set()).add(slot.static)
    paths = {path for path, values in seen.items() if len(values) > 1}
    for model in models if paths else ():
        for path, node in walk_nodes(model):
            # If one model has something else there, such as None, stacking names that difference.
            others = set(_declared(node)) - set(differing_keys(node))
            paths -= {(*path, key) for key in others if not _is_number(read(node, key))}
    if not paths:
        return models
    changed = []
    for model in models:
        with editing(model) as copy:
            _make_buffers(copy, paths)
        changed.append(copy)
    return changed


def make_room_for_numbers(root: Node, given: Container[str]) -> list[KeyPath]:
    """Make a buffer of each of a draft's static numbers that a file has an array for."""
    if not any(_declared(node) for _, node in walk_nodes(root)):
        return []
    paths = {
        (*module.stored_path, key)
        for view in (View.STORED, View.STATE_DICT)
        for module in shown_modules(root, view)
        for key in _declared(module.node)
        if dotted((*module.path, terms_key(key))) in given
    }
    return _make_buffers(root, paths) if paths else []


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and abs(float(value)) <= _LARGEST


def _make_buffers(root: Node, paths: Container[KeyPath]) -> list[KeyPath]:
    """Turn the static numbers at `paths` of a draft into buffers, and return their paths."""
    first = first_leaf(root)
    sizes = first.value.shape[: stack_axes(root)] if first else ()
    made = []
    for path, node, shape in list(_with_stack_sizes(root, (), sizes)):
        entries = draft_of(node).entries
        for key in _declared(node):
            if (*path, key) in paths and _is_number(entries[key].value):
                fields = list(entries.items())
                entries.clear()  # Tied entries refer to this very dict, so we refill it.
                for name, entry in fields:
                    entries |= (
                        _buffers_for(key, entry.value, shape) if name == key else {name: entry}
                    )
                made.append((*path, key))
    return made


def _with_stack_sizes(
    node: Node, path: KeyPath, sizes: tuple[int, ...]
) -> Iterator[tuple[KeyPath, Node, tuple[int, ...]]]:
    """Each module, with the sizes of the stacks that it lies in, the outermost first."""
    yield path, node, sizes
    stacked = type(node).__stacked_child__
    for key, slot, child in fields_of(node):
        if slot.kind is not Kind.CHILD or not isinstance(child, Node):
            continue
        first = first_leaf(child)
        is_stack = stacked is not None and key == stacked.field and not settings_of(node).unbuilt
        if first is not None:
            own = tuple(first.value.shape[len(sizes) : len(sizes) + slot.rank.axes])
            yield from _with_stack_sizes(child, (*path, key), sizes + own)
        elif not is_stack:  # A stack with no array has no axis to give a first one.
            yield from _with_stack_sizes(child, (*path, key), sizes)


def _buffers_for(key: str, number: Any, sizes: tuple[int, ...]) -> dict[Hashable, Entry]:
    dtype = jax.dtypes.canonicalize_dtype(float)
    terms, rest = np.zeros(_TERMS, dtype), float(number)
    for index in range(_TERMS):
        terms[index] = rest
        rest -= float(terms[index])

    def buffer(row: Any) -> Entry:
        array = jnp.asarray(np.broadcast_to(row, (*sizes, *row.shape)))
        return Entry(Slot(Kind.LEAF, _ROLE, rank=Rank(row.ndim)), array)

    return {key: buffer(terms[0]), terms_key(key): buffer(terms)}


# From buffers to static numbers


def with_plain_numbers(model: N) -> N:
    """The model, with a Python float for each such buffer that holds just one known number."""
    paths = differing_paths(model)
    if not paths:
        return model
    with editing(model) as copy:
        make_plain(copy, paths)
    return copy


def make_plain(root: Node, paths: Iterable[KeyPath]) -> None:
    """`with_plain_numbers`, for the buffers at `paths` of a draft."""
    chosen = set(paths)
    for path, node in list(walk_nodes(root, aliases=True)) if chosen else ():
        for key in differing_keys(node):
            values = exact_values(node, key) if (*path, key) in chosen else None
            if values is not None and np.unique(values).size == 1:
                number, entries = float(values.flat[0]), draft_of(node).entries
                slot = Slot(Kind.STATIC, declared_role(type(node), key), Static(number))
                entries[key] = Entry(slot, number)
                del entries[terms_key(key)]
