"""Which of the names in a function, a class or a namespace can matter to a computation."""

import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from pytreenet.core.bytecode import Use, uses_in
from pytreenet.core.objects import PLAIN, attributes_of, closure_of, dict_of, is_installed

MISSING = object()  # stands for the value of a name that has none

# A class has these for Python's or our own bookkeeping, and some of them are caches.
_BOOKKEEPING = ("__annotate__", "__annotate_func__", "__repr__", "_abc_impl", "_init_fields")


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
        if not (name.startswith("_") and name.endswith("_")) or _is_code(value)
    ]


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


def members_of_classes(bases: list[type]) -> list[tuple[str, Any]]:
    """The attributes of these classes. Of a module's, not those that its methods only count in."""
    members = [pair for base in bases for pair in without_notes(vars(base))]
    if not hasattr(bases[0], "__statics__"):
        return members
    read, written = set[str](), set[str]()
    for _, member in members:
        for function in wrapped_by(member) or (member,):
            while "__wrapped__" in dict_of(function):
                function = function.__wrapped__
            if isinstance(function, types.FunctionType):
                for use in uses_in(function.__code__):
                    (read if use.reads else written).update(use.names)
    return [(name, member) for name, member in members if name not in written - read]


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
