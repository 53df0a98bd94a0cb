"""Read-only copies of the lists, dicts and config objects that a model is given.

A copy reads as its original does, and later edits of the original do not reach it.
`copy.deepcopy` of one gives an ordinary object again, which may be edited.
"""

import collections
import copy
import dataclasses
import enum
import functools
import importlib
import pickle
import sys
import types
from typing import Any, NamedTuple, NoReturn

from pytreenet._fingerprints.fingerprint import Constant, fingerprint
from pytreenet._fingerprints.objects import (
    PLAIN,
    attributes_of,
    dict_of,
    is_installed_class,
    is_native,
    package_of,
)

# The built-in classes whose state we can copy. A subclass comes before its base.
_BASES = (collections.OrderedDict, collections.defaultdict, dict, list, types.SimpleNamespace)

_EDITING_METHODS = {
    list: "append extend insert remove pop clear sort reverse __iadd__ __imul__",
    dict: "update setdefault pop popitem clear move_to_end __ior__",
}


class CannotFreeze(Exception):
    """Its argument is a mutable value of which no read-only copy can be made."""


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"{self!r} is a static value of a model and cannot change. Use model.replace(...)."
    )


class FrozenList(Constant, list[Any]):
    """A list of constants. It still equals, prints and concatenates as a list."""

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(map(picklable, self)),)

    def __copy__(self) -> list[Any]:
        return list(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return copy.deepcopy(list(self), memo)


class FrozenDict(Constant, dict[Any, Any]):
    """A dict of constants."""

    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = __ior__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, ({key: picklable(item) for key, item in self.items()},)

    def __copy__(self) -> dict[Any, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return copy.deepcopy(dict(self), memo)


class _State(NamedTuple):
    """All that a config object holds."""

    items: dict[Any, Any]  # of a dict, or of a list by position
    attributes: dict[str, Any] | None  # None for a dict that is its own `__dict__`

    def map(self, function: Any) -> "_State":
        def each(values: dict[Any, Any]) -> dict[Any, Any]:
            return {key: function(value) for key, value in values.items()}

        return _State(each(self.items), None if self.attributes is None else each(self.attributes))


def _base_of(cls: type) -> Any:
    return next((base for base in _BASES if issubclass(cls, base)), object)


def _state_of(value: Any) -> _State:
    attributes = None if dict_of(value) is value else attributes_of(value)
    if isinstance(value, collections.defaultdict) and attributes is not None:
        attributes["default_factory"] = value.default_factory
    if isinstance(value, dict):
        return _State(dict(_base_of(type(value)).items(value)), attributes)
    return _State(dict(enumerate(value)) if isinstance(value, list) else {}, attributes)


def _empty(cls: type, read_only: bool) -> Any:
    """An instance on which no constructor has run. Pickles name this function and the next."""
    return _base_of(cls).__new__(_read_only_class(cls) if read_only else cls)


def _fill(empty: Any, state: _State) -> Any:
    base = _base_of(type(empty))
    for key, item in state.items.items():
        if base is list:
            list.append(empty, item)
        else:
            base.__setitem__(empty, key, item)
    if state.attributes is None:
        base.__setattr__(empty, "__dict__", empty)
    for name, item in (state.attributes or {}).items():
        if isinstance(slot := getattr(type(empty), name, None), types.MemberDescriptorType):
            slot.__set__(empty, item)
        else:
            dict_of(empty)[name] = item
    return empty


class _ReadOnly(Constant):
    """The first base of a config's read-only class. The second is the config's own class."""

    __slots__ = ()
    __setattr__ = __delattr__ = _refuse

    def __init_subclass__(cls) -> None:
        """The config's class is not told of this subclass, as it might enter it in a registry."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(config)(...)` makes an ordinary config."""
        return cls.__bases__[1](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A dataclass compares this in `==`, and calls it in `dataclasses.replace`."""
        return type(self).__bases__[1]

    def __hash__(self) -> int:
        return hash(self.__class__)

    def __copy__(self) -> Any:
        return _fill(_empty(self.__class__, read_only=False), _state_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self)] = editable = _empty(self.__class__, read_only=False)
        return _fill(editable, _state_of(self).map(lambda item: copy.deepcopy(item, memo)))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = _state_of(self).map(picklable)
        if isinstance(self, dict | list) and _pickle_would_fail(self):
            plain = FrozenList(self) if isinstance(self, list) else FrozenDict(state.items)
            return plain.__reduce__()
        return _empty, (self.__class__, True), state, None, None, _fill


def _pickle_would_fail(container: Any) -> bool:
    """Whether the container has a local class or a lambda for its defaults, which pickle refuses.

    cloudpickle takes both. Unlike pickle, it calls us from a function of its own.
    """
    if "cloudpickle" in str(sys._getframe(2).f_globals.get("__name__")):
        return False
    factory = container.default_factory if isinstance(container, collections.defaultdict) else None
    try:
        pickle.dumps((container.__class__, factory))
    except (pickle.PicklingError, AttributeError):
        return True
    return False


@functools.lru_cache(None)
def _read_only_class(cls: type) -> type:
    namespace = {"__slots__": (), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    methods: dict[str, Any] = {"__setitem__": _refuse, "__delitem__": _refuse}
    for base, names in _EDITING_METHODS.items():
        if issubclass(cls, base):
            methods |= dict.fromkeys(names.split(), _refuse)
    if issubclass(cls, collections.defaultdict):
        methods["__missing__"] = _default_without_storing
    if issubclass(cls, dict):
        methods["__getattr__"] = _missing_attribute
    namespace |= {name: method for name, method in methods.items() if hasattr(cls, name)}
    return types.new_class(cls.__name__, (_ReadOnly, cls), {}, lambda body: body.update(namespace))


class _MissingKey(AttributeError, KeyError):
    """`hasattr` expects the first of these errors, and a config's own code may catch the second."""


def _missing_attribute(self: Any, name: str) -> Any:
    """The class's own `__getattr__`, which is often just `dict.__getitem__`."""
    try:
        return self.__class__.__getattr__(self, name)
    except KeyError:
        raise _MissingKey(name) from None


def _default_without_storing(self: Any, key: Any) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    return self.default_factory()


def is_config(value: Any) -> bool:
    """Whether `value` is an object that `freeze` copies: one that is mutable and has no hash."""
    if type(value) in PLAIN or isinstance(value, _ReadOnly):
        return False
    if isinstance(value, dict | list):
        return type(value) not in (dict, list, collections.OrderedDict, FrozenDict, FrozenList)
    kind: type = type(value)
    return not is_native(kind) and not _is_hashable(value)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def freeze(value: Any) -> Any:
    """`value`, with a read-only copy for each list, dict, set and config object."""
    return _freeze(value, {}, in_config=False)


def _freeze(value: Any, copies: dict[int, Any], in_config: bool) -> Any:
    """`copies` has the copy of each config so far, by the config's id, to close a cycle."""

    def inner(item: Any) -> Any:
        return _freeze(item, copies, in_config)

    if id(value) in copies:
        return copies[id(value)]
    if is_config(value) or (in_config and _is_plain_object(value)):
        try:
            copies[id(value)] = empty = _empty(type(value), read_only=True)
        except TypeError:  # The class refuses subclasses.
            raise CannotFreeze(value) from None
        # A dict or a list shares the hashable objects in it, whichever its class.
        deep = in_config or not isinstance(value, dict | list)
        return _fill(empty, _state_of(value).map(lambda item: _freeze(item, copies, deep)))
    if isinstance(value, _ReadOnly):
        return value
    if isinstance(value, list):
        return FrozenList(map(inner, value))
    if isinstance(value, dict):
        return FrozenDict({key: inner(item) for key, item in value.items()})
    if type(value) is tuple:
        return tuple(map(inner, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(inner, value))
    if isinstance(value, set):
        return frozenset(value)
    if not _is_hashable(value):
        raise CannotFreeze(value)
    return value


def _is_plain_object(value: Any) -> bool:
    """Whether `value` is an instance of a user's class that has attributes. A marker has none."""
    kind: type = type(value)
    if isinstance(value, Constant | enum.Enum) or is_installed_class(kind) or is_native(kind):
        return False
    return bool(attributes_of(value))


class _Import(NamedTuple):
    """Unpickles as the thing that has this name in this module."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, (self.module, self.name)


def _import(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def picklable(value: Any) -> Any:
    """What to pickle for `value`. pickle fails on JAX's jitted functions, such as `jnp.tanh`."""
    if type(value) is tuple:
        return tuple(map(picklable, value))
    if package_of(type(value)) not in ("jax", "jaxlib") or not callable(value):
        return value
    # A deep copy of a jitted function has no `__name__`, so we look for an equal function.
    key = fingerprint(value).key
    for module in (getattr(value, "__module__", ""), "jax.nn", "jax.numpy"):
        is_jax = module.startswith("jax.") and module in sys.modules
        for name, public in vars(sys.modules[module]).copy().items() if is_jax else ():
            if type(public) is type(value) and fingerprint(public).key == key:
                return _Import(module, name)
    return value
