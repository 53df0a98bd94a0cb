"""Looking inside any Python object, without running its code: what it holds, and whose it is."""

import contextlib
import functools
import logging
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

PLAIN = frozenset({type(None), bool, int, str, bytes})

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # These are bits of a class's `__flags__`.


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of an installed library, and not of the user's own code."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(file, str):
        return name in sys.builtin_module_names
    in_library = "site-packages" in file or "dist-packages" in file
    return name != "__main__" and (in_library or file.startswith((_OWN_FOLDER, _STANDARD_FOLDER)))


@functools.lru_cache(4096)
def is_installed_class(cls: type) -> bool:
    """Whether a library defines the class. One that it made for the user has no name there."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    if package_of(cls) in ("jax", "jaxlib"):
        return True
    return is_installed(namespace) and cls.__qualname__.partition(".")[0] in namespace


@functools.lru_cache(4096)
def is_native(cls: type) -> bool:
    """Whether compiled code may keep a part of an instance's state outside its attributes."""
    return any(
        not base.__flags__ & _HEAP_TYPE
        or base.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
        if base not in (object, types.SimpleNamespace) and base.__module__ != "typing"
    )


def dict_of(value: object) -> dict[str, Any]:
    """The object's `__dict__`, or an empty dict if it has none."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def attributes_of(value: Any) -> dict[str, Any]:
    """The object's own attributes, from its `__dict__` and its slots."""
    kind: type = type(value)
    found = dict(dict_of(value))
    for name, slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(value)
    return found


@functools.lru_cache(4096)
def _slots_of(cls: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that the function captures, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The enclosing function has not set it yet.
            found[name] = cell.cell_contents
    return found


def find_inside(value: Any, wanted: Callable[[Any], bool]) -> Any:
    """The first wanted thing that `value` holds, through attributes and closures too, or None."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if type(item) in PLAIN or id(item) in seen:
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
        return *dict.values(value), *attributes_of(value).values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, types.FunctionType):
        return value.__defaults__, value.__kwdefaults__, *closure_of(value).values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    return attributes_of(value).values()
