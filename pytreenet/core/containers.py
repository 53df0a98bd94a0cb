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

from pytreenet.core.calling import is_running
from pytreenet.core.drafts import Entry, Mode, Scope, blank, draft_of, keys_of, settings_of, thaw
from pytreenet.core.errors import nearest, warn_if_discarded
from pytreenet.core.module import Module
from pytreenet.core.reading import Packed, read
from pytreenet.core.writing import CONTAINERS, assign, remove, writable

F = TypeVar("F", bound=Callable[..., Any])


def _grows(method: F) -> F:
    @functools.wraps(method)
    def run(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._draft or settings_of(self).items:
            return method(self, *args, **kwargs)
        with Scope(Mode.EDIT) as scope:
            result = method(thaw(self, scope), *args, **kwargs)
        warn_if_discarded(method.__name__, "layers", "layers")
        return result

    return cast(F, run)


class ModuleList(Module):
    """A list of modules, arrays or functions. A plain list assigned to a field becomes one."""

    _lists_functions = True

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _keys(self) -> list[Hashable]:
        """The fields that are items. A subclass may have others."""
        return [key for key in keys_of(self) if key.isdigit()]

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
            entry.places = [(h, names.get(k, k) if h is entries else k) for h, k in entry.places]

    def _items(self) -> list[tuple[Hashable, Entry]]:
        return [(key, draft_of(self).entries[key]) for key in self._keys()]

    def _slice(self, cls: type["ModuleList"], index: slice) -> Any:
        keys, settings = self._keys()[index], settings_of(self)._replace(hooks=(), unbuilt=None)

        def view(source: Any) -> Any:
            draft = draft_of(source)
            part = blank(cls, draft.scope, draft.path, settings)
            for position, key in enumerate(keys):
                name = str(position) if cls is ModuleList else key
                draft_of(part).entries[name] = draft.entries[key]
            return part

        if is_running(self):  # the same layers, so that their state and keys belong to the call
            return view(self)
        with Scope(Mode.EDIT) as scope:
            return view(thaw(self, scope))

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
        last = next(reversed(draft.entries), None)
        plain = type(self) is ModuleList and last == str(len(draft.entries) - 1)
        position = len(draft.entries) if plain else len(self)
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


class _Tree(Packed, Module):
    """A tuple or a foreign pytree. Reading its field rebuilds the original."""


collections.abc.Sequence.register(ModuleList)
collections.abc.Mapping.register(ModuleDict)
CONTAINERS.update({list: ModuleList, dict: ModuleDict, tuple: _Tree})
