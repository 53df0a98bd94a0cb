"""Which of the names in a function, a class or a namespace can matter to a computation."""

import enum
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytreenet._fingerprints.bytecode import Use, names_in, uses_in
from pytreenet._fingerprints.objects import (
    PLAIN,
    attributes_of,
    closure_of,
    dict_of,
    is_installed,
    is_installed_class,
)

MISSING = object()  # stands for the value of a name that has none

# A class has these for Python's or our own bookkeeping, and some of them are caches.
_BOOKKEEPING = (
    "__annotate__",
    "__annotate_func__",
    "__repr__",
    "_abc_impl",
    "_init_fields",
    "_field_defaults",
)
_LONGEST_TABLE = 100  # A longer list or dict holds data, and is no table of functions.

CONSTRUCTORS = ("__init__", "__post_init__")
# These special methods make, copy or print an object, and compute nothing with it.
_NOT_OPERATORS = (
    *CONSTRUCTORS,
    "__new__",
    "__init_subclass__",
    "__getnewargs__",
    "__replace__",
    "__getstate__",
    "__setstate__",
    "__reduce__",
    "__str__",
    "__del__",
)


def wrapped_by(value: Any) -> tuple[Any, ...] | None:
    """The contents of a wrapper around a function, or None if `value` is no such wrapper."""
    if isinstance(value, functools.partial):
        keywords, attributes = value.keywords.items(), without_notes(vars(value))
        return value.func, value.args, tuple(keywords), tuple(attributes), type(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        owner = value.__self__
        is_function = owner is None or isinstance(owner, types.ModuleType)
        return (value.__module__, value.__qualname__) if is_function else (value.__name__, owner)
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    return None


def without_notes(namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The namespace without what Python keeps there, such as `__doc__`, but with such methods."""
    return [
        (name, value)
        for name, value in list(namespace.items())
        if name not in _BOOKKEEPING
        if not _is_special(name) or _is_code(value)
    ]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_operator(name: str) -> bool:
    """Whether code can run the method without naming it, as it runs `__call__`."""
    return _is_special(name) and name not in _NOT_OPERATORS


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, property | classmethod)


def without_caches(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def constants_in(namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The public numbers, strings and collections of a library, which a user might set."""
    return [
        (name, value)
        for name, value in list(namespace.items())
        if not name.startswith("_")
        if type(value) in PLAIN or type(value) in (float, tuple) or type(value).__hash__ is None
    ]


def members_of(cls: type) -> list[tuple[str, Any]]:
    """The attributes that the user has written in the class and its bases."""
    return [
        (name, member)
        for base in cls.__mro__
        if not is_installed_class(base)
        for name, member in without_notes(vars(base))
        if not _is_generated(member)
        if not (issubclass(cls, enum.Enum) and name.startswith("_") and name.endswith("_"))
    ]


def _is_generated(member: Any) -> bool:
    """Whether `dataclass` wrote this method."""
    is_function = isinstance(member, types.FunctionType)
    return is_function and member.__code__.co_qualname.startswith("__create_fn__")


def names_reached_from(values: Iterable[Any]) -> set[str]:
    """The names in the functions among `values`, and in the user's functions that those call."""
    names, pending, seen = {"__call__", "__class__"}, list(values), {}
    waiting: list[tuple[str, Any]] = []  # attributes, which count once some code names them
    while pending:
        value = pending.pop()
        if type(value) not in PLAIN and id(value) not in seen:
            seen[id(value)] = value
            pending += _called_by(value)
            waiting += _attributes_by_user(value)
            if type(value) is types.FunctionType:
                names.add(value.__name__)
                if not is_installed(value.__globals__):
                    names |= names_in(value.__code__)
        if not pending:
            pending = [item for name, item in waiting if name in names]
            waiting = [pair for pair in waiting if pair[0] not in names]
    return names


def _called_by(value: Any) -> Iterable[Any]:
    """What may run when `value` is used, apart from its attributes."""
    if type(value) is types.FunctionType:
        if is_installed(value.__globals__):
            return closure_of(value).values()
        return [root_of(value, use) for use in uses_in(value.__code__)]
    if type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return list(filter(callable, items)) if len(items) <= _LONGEST_TABLE else ()
    return wrapped_by(value) or (dict_of(value).get("__wrapped__"),)


def _attributes_by_user(value: Any) -> list[tuple[str, Any]]:
    """The attributes of one of the user's own Python modules, classes or objects."""
    if isinstance(value, types.ModuleType):
        return [] if is_installed(vars(value)) else list(vars(value).items())
    if isinstance(value, type):
        return members_of(value)
    kind: type = type(value)
    return [] if is_installed_class(kind) else [*dict_of(value).items(), ("__class__", kind)]


def root_of(function: types.FunctionType, use: Use) -> Any:
    """The value of the name with which a use begins."""
    name = use.names[0]
    if use.root == "global" and name in ("globals", "eval"):  # These may read any global.
        return function.__globals__
    if use.root == "global":
        return function.__globals__.get(name, MISSING)
    if use.root == "closure" and name != "__class__":  # That one only serves `super()`.
        return closure_of(function).get(name, MISSING)
    if use.root == "import":
        package = function.__globals__.get("__package__") or "__main__"
        try:
            module = sys.modules.get(importlib.util.resolve_name(name, package))
        except ImportError:  # The function will fail there too, or has a fallback.
            return MISSING
        return MISSING if module is None or is_installed(vars(module)) else module
    return MISSING


def written_objects(function: types.FunctionType) -> Iterator[Any]:
    """The lists and other objects that the function collects in. Two hooks may differ in these."""
    for use in uses_in(function.__code__):
        if not use.reads and type(value := root_of(function, use)) not in (int, float, str):
            yield value


def stored_attribute(holder: Any, name: str) -> Any:
    """`holder.name`, if that just fetches a stored value. A method could read all of `holder`."""
    if isinstance(holder, types.ModuleType):
        return vars(holder).get(name, MISSING)
    kind = type(holder)
    if hasattr(kind, "__statics__") or inspect.isfunction(kind.__getattribute__):
        return MISSING
    found = inspect.getattr_static(holder, name, MISSING)
    if isinstance(found, types.MemberDescriptorType) and not isinstance(holder, type):
        return attributes_of(holder).get(name, MISSING)
    is_own = not isinstance(holder, type) and dict_of(holder).get(name, MISSING) is found
    return found if is_own or not hasattr(type(found), "__get__") else MISSING
