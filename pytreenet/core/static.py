"""Static values: the numbers, strings and functions that belong to a model's structure.

`jit` reuses a compiled function whenever two structures are equal, so equality here must never
hold between values that compute differently, and should hold between models built by the same code.
"""

import dataclasses
import enum
import functools
import importlib
import logging
import sys
import types
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

_MOST_ITEMS = 10_000  # We do not compare a larger mutable container, and assume that it changed.
_PLAIN = (type(None), bool, int, str, bytes)


class Static:
    """A value, compared by the fingerprint that it had when it was wrapped.

    A field that is assigned a `Static` may hide arrays inside it, which compare by identity. A bare
    value that hides an array is refused.
    """

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _fingerprint(value, ())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle fails on JAX's jitted functions, such as jnp.tanh, though they have a public name.
        module = str(getattr(self.value, "__module__", ""))
        name = getattr(self.value, "__name__", "")
        if module.startswith("jax.") and getattr(sys.modules[module], name, None) is self.value:
            return _import_static, (module, name)
        return Static, (self.value,)

    def __repr__(self) -> str:
        return repr(self.value)


def _import_static(module: str, name: str) -> Static:
    return Static(getattr(importlib.import_module(module), name))


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"{self!r} is a static value of a model and cannot change. Use model.replace(...)."
    )


class FrozenList(list[Any]):
    """A list of constants. It still equals, prints and concatenates as a list."""

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    """A dict of constants."""

    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = __ior__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def freeze(value: Any) -> Any:
    """`value` with its lists, dicts and sets made immutable."""
    if isinstance(value, list):
        return FrozenList(map(freeze, value))
    if isinstance(value, dict):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    if type(value) is tuple:
        return tuple(map(freeze, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(freeze, value))
    return frozenset(value) if isinstance(value, set) else value


def find_inside(value: Any, wanted: Callable[[Any], bool]) -> Any:
    """The first wanted thing that `value` holds, through attributes and closures too, or None."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if type(item) in _PLAIN or id(item) in seen:
            continue
        if wanted(item):
            return item
        seen[id(item)] = item
        pending.extend(_contents(item))
    return None


def _contents(value: Any) -> Iterable[Any]:
    """The objects that `value` refers to directly."""
    if isinstance(value, type | types.ModuleType | logging.Logger):
        return ()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, types.FunctionType):
        return _captured(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    slots = [
        getattr(value, name, None)
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return *getattr(value, "__dict__", {}).values(), *slots


def _captured(function: types.FunctionType) -> Iterator[Any]:
    """The function's default arguments and the variables of its closure."""
    yield function.__defaults__
    yield tuple((function.__kwdefaults__ or {}).items())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The enclosing function has not set this variable yet.
            yield ...


def _names(code: types.CodeType) -> Iterator[str]:
    """The names that the code may look up as globals, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


class _Identity:
    """Compares an object by identity. It keeps the object alive, so that its id stays unique."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _fingerprint(value: Any, within: tuple[int, ...], depth: int = 3) -> Hashable:
    """A hashable summary of `value`, which is equal only for values that compute alike.

    Two runs of `lambda x: x * rate` make two function objects. Both have the fingerprint (the code,
    the value of `rate`, the globals that it names), so they are equal if `rate` is.

    `within` has the ids of the objects around this one, to stop at a cycle. `depth` is how many
    mutable objects, one inside another, we still look into.
    """
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float | complex | np.inexact):
        return kind, repr(value)  # NaN equals itself, and -0.0 differs from 0.0
    if id(value) in within:
        return "recursion", within.index(id(value))

    def each(items: Iterable[Any], depth: int = depth) -> tuple[Hashable, ...]:
        return tuple(_fingerprint(item, (*within, id(value)), depth) for item in items)

    if isinstance(value, tuple | FrozenList):
        return kind, each(value)
    if isinstance(value, FrozenDict):
        return kind, each(value.items())
    if isinstance(value, frozenset):
        return kind, frozenset(each(value))
    if isinstance(value, functools.partial):
        return kind, each((value.func, value.args, *value.keywords.items()))
    if isinstance(value, types.MethodType):
        return kind, each((value.__func__, value.__self__))
    if isinstance(value, types.FunctionType):
        scope = value.__globals__
        named = [scope[name] for name in dict.fromkeys(_names(value.__code__)) if name in scope]
        # A script's own helper functions can be redefined or unpickled, so we look inside them.
        # For a library's functions, identity is enough.
        pinned = [
            _Identity(item) if type(item) is kind and item.__module__ != "__main__" else item
            for item in named
        ]
        return value.__code__, each(_captured(value)), each(pinned)
    options = getattr(kind, "__dataclass_params__", None)
    if options and options.frozen:
        return kind, each(getattr(value, field.name, None) for field in dataclasses.fields(value))
    # A mutable object must be the same one and hold the same things, or the second model of a sweep
    # over one settings object would run the first one's compiled code.
    if isinstance(value, np.ndarray) and value.dtype != object:
        return _Identity(value), value.shape, zlib.crc32(value.tobytes())
    contents = _mutable_contents(value) if depth else []
    inside = each(contents, depth - 1) if len(contents) <= _MOST_ITEMS else object()
    try:
        hash(value)
    except TypeError:
        return _Identity(value), inside
    if hasattr(kind, "__array__") and value.shape:  # An array's == does not give one bool.
        return _Identity(value), inside
    return (kind, value), inside


def _mutable_contents(value: Any) -> list[Any]:
    if isinstance(value, list | set):
        return [*value]
    if isinstance(value, dict):
        return [*value.items()]
    opaque = isinstance(value, type | types.ModuleType | logging.Logger | enum.Enum)
    if opaque or type(value).__module__.startswith("jax"):
        return []
    return [*getattr(value, "__dict__", {}).items()]
