"""The structures in which layers pass arrays to each other, on PyTorch's side and on ours."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import torch

from pytreenet._base import nearest

_PLAIN = (bool, int, float, complex, str, bytes, type(None), slice, enum.Enum, type)
_PLAIN_IN_TORCH = (torch.dtype, torch.device)


@jax.tree_util.register_pytree_with_keys_class
class Output(Mapping[str, Any]):
    """A dataclass or dict-like result, such as transformers' `ModelOutput`, as a pytree.

    Read an item by name, as an attribute or by position: `out["logits"]`, `out.logits`, `out[0]`.
    """

    def __init__(self, kind: type, items: Mapping[str, Any]) -> None:
        self._kind, self._items = kind, dict(items)

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._items or name in getattr(self._kind, "__dataclass_fields__", ()):
            return self._items.get(name)
        raise AttributeError(f"{self._kind.__name__} has no {name!r}.{nearest(name, self)}")

    def __repr__(self) -> str:
        items = ", ".join(f"{name}={value!r}" for name, value in self._items.items())
        return f"{self._kind.__name__}({items})"

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self._items.values())

    def tree_flatten_with_keys(self) -> tuple[list[Any], Hashable]:
        pairs = [(jax.tree_util.DictKey(name), value) for name, value in self._items.items()]
        return pairs, (self._kind, tuple(self._items))

    @classmethod
    def tree_unflatten(cls, structure: Any, values: Any) -> "Output":
        kind, names = structure
        return cls(kind, dict(zip(names, values, strict=True)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Opaque:
    """Stands for an object of PyTorch's that is no structure of arrays, such as a cache."""

    kind: str

    def __repr__(self) -> str:
        return f"<a {self.kind}, which stays in PyTorch>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(f"This is {self!r}. Return the tensors in it from forward.")


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN + _PLAIN_IN_TORCH)


def map_leaves(function: Callable[[Any], Any], tree: Any, *, for_torch: bool = False) -> Any:
    """`tree` with `function` applied to each leaf, in order. Dicts keep the order of their keys.

    A dataclass or a dict-like object becomes an `Output`. With `for_torch`, an `Output` becomes
    its own class again.
    """

    def inner(item: Any) -> Any:
        return map_leaves(function, item, for_torch=for_torch)

    if isinstance(tree, list | tuple):
        return _sequence_like(tree, [inner(item) for item in tree])
    if type(tree) in (dict, collections.OrderedDict):
        return type(tree)((key, inner(item)) for key, item in tree.items())
    named = _named_items(tree)
    if named is None:
        return function(tree)
    kind = tree._kind if isinstance(tree, Output) else type(tree)
    items = {name: inner(item) for name, item in named.items()}
    return _rebuilt(kind, items) if for_torch else Output(kind, items)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def structure_of(tree: Any) -> str:
    """A text that is equal for two trees that differ only in their leaves."""
    return repr(map_leaves(lambda _: 0, tree))


def _sequence_like(original: Any, items: list[Any]) -> Any:
    if isinstance(original, list):
        return items
    if hasattr(original, "_make"):
        return original._make(items)
    if names := getattr(original, "__match_args__", None):  # such as the result of `max(dim)`
        return _named_tuple(type(original).__name__, names)(*items)
    return tuple(items)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def _named_items(tree: Any) -> Mapping[str, Any] | None:
    """The items of a dict-like object, or the fields of a dataclass that holds arrays."""
    if isinstance(tree, Mapping):
        return tree
    if not dataclasses.is_dataclass(tree) or isinstance(tree, type | Opaque):
        return None
    fields = {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    holds_arrays = any(hasattr(leaf, "dtype") for leaf in leaves_of(fields))
    return fields if holds_arrays else None


def _rebuilt(kind: Any, items: dict[str, Any]) -> Any:
    if dataclasses.is_dataclass(kind):
        return kind(**items)  # type: ignore[operator]
    return items if issubclass(kind, collections.defaultdict) else kind(items)
