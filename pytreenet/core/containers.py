"""The modules that a list, a dict, a tuple or a foreign pytree of children becomes.

They change in place where a field could be assigned. Elsewhere they refuse, except that one made
by its own constructor has PyTorch's `append`, `extend`, `insert` and `update` as mutators.
"""

import collections.abc
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, cast

import jax

from pytreenet._base import describe, nearest, warn_if_discarded
from pytreenet.core.assignment import assign, remove, writable
from pytreenet.core.classes import check_name
from pytreenet.core.drafts import Entry, blank, draft_of, editing, is_running
from pytreenet.core.layout import Packed
from pytreenet.core.module import Module
from pytreenet.core.reading import fields_of, keys_of, read, remembered, settings_of

F = TypeVar("F", bound=Callable[..., Any])


def _grows(method: F) -> F:
    """Make a method that adds items a mutator, for a container made by its own constructor."""

    @functools.wraps(method)
    def run(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        came_from_a_field = settings_of(self).items is not None
        if self._draft or came_from_a_field:
            return method(self, *args, **kwargs)
        with editing(self) as copy:
            result = method(copy, *args, **kwargs)
        warn_if_discarded(method.__name__, "layers", "layers")
        return result

    return cast(F, run)


def _numbered_keys(container: Module) -> list[Hashable]:
    return [key for key in keys_of(container) if key.isdigit()]


class ModuleList(Module):
    """A list of modules, arrays or functions. A plain list assigned to a field becomes one."""

    _lists_functions = True

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _keys(self) -> list[Hashable]:
        """The keys of the fields that are items, in order. A subclass may have other fields."""
        return remembered(self, "item keys", _numbered_keys)

    def _key(self, index: Any) -> Any:
        if isinstance(index, jax.core.Tracer):
            raise TypeError(f"A {type(self).__name__} needs a Python index. Use jax.lax.switch.")
        index = operator.index(index)
        if type(self) is ModuleList and index >= 0 and str(index) in keys_of(self):
            return str(index)
        keys = self._keys()
        if not -len(keys) <= index < len(keys):
            raise IndexError(f"Index {index} is out of range for {len(keys)} items.")
        return keys[index]

    def _admit(self, item: Any, /) -> None:
        """Raise if a subclass cannot hold `item`."""

    def _renumber(self, items: list[tuple[Hashable, Entry]]) -> None:
        """Store `items` in this order. Numbered ones take their new position as their name."""
        entries = draft_of(self).entries
        for key in self._keys():
            del entries[key]
        names = {key: str(i) if str(key).isdigit() else key for i, (key, _) in enumerate(items)}
        for key, entry in items:
            entries[names[key]] = entry
        for entry in {entry for _, entry in items}:
            entry.places = [
                (holder, names.get(key, key) if holder is entries else key)
                for holder, key in entry.places
            ]

    def _items(self) -> list[tuple[Hashable, Entry]]:
        return [(key, draft_of(self).entries[key]) for key in self._keys()]

    def _slice(self, cls: type["ModuleList"], index: slice, with_other_fields: bool = False) -> Any:
        keys, settings = self._keys()[index], settings_of(self)._replace(hooks=(), unbuilt=None)
        other_keys = []
        if with_other_fields:
            items = set(self._keys())
            other_keys = [key for key in keys_of(self) if key not in items]

        def view(source: Any) -> Any:
            draft = draft_of(source)
            part = blank(cls, draft.scope, draft.path, settings)
            for key in other_keys:
                draft_of(part).entries[key] = cast(Entry, draft.entry(key))
            for position, key in enumerate(keys):
                name = str(position) if cls is ModuleList else key
                draft_of(part).entries[name] = cast(Entry, draft.entry(key))
            return part

        if is_running(self):  # These are the same layers, so their state and keys are the call's.
            return view(self)
        with editing(self) as copy:
            return view(copy)

    def __len__(self) -> int:
        return len(self._keys())

    def __iter__(self) -> Iterator[Any]:
        return (read(self, key) for key in self._keys())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(ModuleList, index)
        return read(self, self._key(index))

    def __setitem__(self, index: int, value: Any) -> None:
        key = self._key(index)
        self._admit(value)
        assign(writable(self, key), key, value)

    def __delitem__(self, index: int | slice) -> None:
        keys = self._keys()[index] if isinstance(index, slice) else [self._key(index)]
        for key in keys:
            remove(writable(self, key), key)
        if keys:
            self._renumber(self._items())

    def __add__(self, other: Iterable[Any]) -> Any:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> Any:
        return [*other, *self]

    def __iadd__(self, other: Iterable[Any]) -> Self:
        return self.extend(other)

    @_grows
    def append(self, module: Any) -> Self:
        return self.extend([module])

    @_grows
    def extend(self, modules: Iterable[Any]) -> Self:
        draft = writable(self, "items")
        # Counting the items takes a pass over the fields, so skip that if all fields are items.
        last = next(reversed(draft.entries), None)
        has_only_items = type(self) is ModuleList and last == str(len(draft.entries) - 1)
        position = len(draft.entries) if has_only_items else len(self)
        for module in list(modules):
            self._admit(module)
            while str(position) in draft.entries:
                position += 1
            assign(draft, str(position), module)
        return self

    @_grows
    def insert(self, index: int, module: Any) -> Self:
        *items, new = self.append(module)._items()
        items.insert(index, new)
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> Any:
        item = self[index]
        del self[index]
        return item


class LayerList(ModuleList):
    """The base of a layer that holds other layers in order, as `nn.Sequential` does.

    Give it modules and plain functions, or one dict of them by name, and write `forward`. Indexing
    takes a position, a name or a slice. As in PyTorch, every child counts as one of its layers.

    >>> class Summed(extend.LayerList):
    ...     def forward(self, x):
    ...         return sum(layer(x) for layer in self)
    >>> float(Summed(nn.ReLU(), jnp.square)(3.0))
    12.0
    """

    def __init__(self, *layers: Any) -> None:
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = dict(layers[0])
        else:
            named = {str(index): layer for index, layer in enumerate(layers)}
        for name, layer in named.items():
            self._admit(layer)
            if not isinstance(name, str) or not name or "." in name:
                raise ValueError(f"A layer's name must be a string with no dot, not {name!r}.")
            check_name(type(self), name)
            assign(draft_of(self), name, layer)
        if not _holds_only_layers(self) and not all(map(str.isdigit, named)):
            self._layer_names = tuple(named)

    def _keys(self) -> list[Hashable]:
        return remembered(self, "item keys", _layer_keys)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            family = _family_of(self)
            has_own_fields = family.__init__ is not LayerList.__init__
            return self._slice(family, index, with_other_fields=has_own_fields)
        if not isinstance(index, str):
            return super().__getitem__(index)
        if index not in self._keys():
            raise KeyError(f"There is no layer {index!r}.{nearest(index, map(str, self._keys()))}")
        return read(self, index)

    def _ipython_key_completions_(self) -> list[Hashable]:
        return list(self._keys())

    def _admit(self, layer: Any) -> None:
        name = _family_of(self).__name__
        if isinstance(layer, type):
            raise TypeError(f"{name} got the class {layer.__name__}. Use {layer.__name__}().")
        is_several = isinstance(layer, list | tuple) or type(layer) is ModuleList
        if is_several or not callable(layer):
            fix = f"Use {name}(*layers)." if is_several else "Leave it out."
            raise TypeError(f"{name} takes modules and functions, not {describe(layer)}. {fix}")


def _family_of(layers: LayerList) -> type[LayerList]:
    """The class that derives directly from `LayerList`. A slice of a subclass has this class."""
    return next((c for c in type(layers).__mro__ if LayerList in c.__bases__), LayerList)


def _holds_only_layers(layers: LayerList) -> bool:
    """Whether the class has no code that could have assigned any other field."""
    return type(layers) is _family_of(layers) and type(layers).__init__ is LayerList.__init__


def _layer_keys(layers: LayerList) -> list[Hashable]:
    """Every child is a layer. A function is one only if it was given as one, not just assigned."""
    if _holds_only_layers(layers):
        given_names = keys_of(layers)
    else:
        given_names = getattr(layers, "_layer_names", ())
    return [
        key
        for key, _, value in fields_of(layers)
        if callable(value) and not isinstance(value, Packed)
        if isinstance(value, Module) or str(key).isdigit() or key in given_names
    ]


class ModuleDict(Module):
    """An ordered dict of modules, arrays or functions. A plain dict in a field becomes one."""

    _lists_functions = True

    def __init__(
        self, modules: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None = None
    ) -> None:
        self.update(() if modules is None else modules)

    def _path_key(self, key: Hashable) -> Any:
        return jax.tree_util.DictKey(key)

    def __len__(self) -> int:
        return len(keys_of(self))

    def __iter__(self) -> Iterator[Any]:
        return iter([*keys_of(self)])

    def __contains__(self, key: object) -> bool:
        return key in keys_of(self)

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self:
            raise KeyError(f"There is no key {key!r}.{nearest(str(key), map(str, self))}")
        return read(self, key)

    def _ipython_key_completions_(self) -> list[Any]:
        return [*self]

    def __setitem__(self, key: Hashable, value: Any) -> None:
        assign(writable(self, key), key, value)

    def __delitem__(self, key: Hashable) -> None:
        remove(writable(self, key), key)

    def keys(self) -> collections.abc.KeysView[Any]:
        return dict.fromkeys(self).keys()

    def values(self) -> collections.abc.ValuesView[Any]:
        return dict(self).values()

    def items(self) -> collections.abc.ItemsView[Any, Any]:
        return dict(self).items()

    def get(self, key: Hashable, default: Any = None) -> Any:
        return read(self, key) if key in self else default

    def setdefault(self, key: Hashable, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    @_grows
    def update(self, modules: Any = (), /, **more: Any) -> Self:
        for key, value in dict(modules, **more).items():
            self[key] = value
        return self

    def pop(self, key: Hashable) -> Any:
        item = self[key]
        del self[key]
        return item

    def clear(self) -> None:
        for key in self:
            del self[key]


class PackedModule(Packed, Module):
    """A tuple or a foreign pytree. Reading its field rebuilds the original."""


collections.abc.Sequence.register(ModuleList)
collections.abc.Mapping.register(ModuleDict)
