"""Fingerprints: summaries of all that a value can reach, equal only if the values compute alike.

Two runs of `lambda x: x * CFG.scale` make two function objects. Both have the fingerprint (the
code, the class `CFG`, the value of its `scale`), so they are equal while `scale` stays the same.

| value | compared by |
|---|---|
| a number, string, tuple, frozen dataclass or `Constant` | its contents |
| a function | its code, defaults and attributes, and what it reads from outside |
| a class or a Python module | identity and attributes. Of an installed one, only the constants |
| a method, or any attribute of a module's class | as above, if some code in the value names it |
| a source of random numbers | identity |
| any other object | identity, contents and class |
| something too large or too opaque to compare | nothing: it equals no other fingerprint |

A mutable object needs its identity as well, because a jitted function returns the static values of
the first model that it was given.
"""

import collections
import contextlib
import contextvars
import enum
import hashlib
import inspect
import io
import logging
import math
import pickle
import random
import threading
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, MappingView
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._fingerprints.bytecode import Use, names_in, uses_in
from pytreenet._fingerprints.names import (
    CONSTRUCTORS,
    MISSING,
    constants_in,
    is_operator,
    members_of,
    root_of,
    stored_attribute,
    without_caches,
    without_notes,
    wrapped_by,
    written_objects,
)
from pytreenet._fingerprints.objects import (
    PLAIN,
    attributes_of,
    closure_of,
    dict_of,
    is_installed,
    is_installed_class,
    is_native,
    package_of,
)

_MOST_ITEMS = 100_000  # We do not compare a value that reaches more, and assume that it changed.
_LARGE_ARRAY = 1_000_000  # An array with more elements takes too long to read again and again.

# These hold nothing that a computation depends on, or change at each use. Identity is enough.
_OPAQUE = (
    logging.Logger,
    io.IOBase,
    threading.Thread,
    type(threading.Lock()),
    type(threading.RLock()),
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    types.GeneratorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_COLLECTIONS = (list, set, collections.deque, MappingView)
_REFERENCES = (weakref.ref, contextvars.ContextVar, types.MappingProxyType)
_JITTED: Any = type(jax.jit(abs))
_MAPPINGS = (collections.OrderedDict, dict, types.MappingProxyType)


class Constant:
    """The base of a container or object that cannot change, and so compares by its contents."""

    __slots__ = ()


Member = tuple[type, str]  # a class, and the name of one of its attributes


class Reach(NamedTuple):
    """The user's code that a value reaches. `recompiling.py` watches what the key leaves out."""

    names: Collection[str] = ()  # the attributes that this code mentions
    functions: Collection[types.FunctionType] = ()
    left_out: Collection[Member] = ()  # the members of its classes that this code does not mention


class Fingerprint(NamedTuple):
    key: Hashable
    can_go_stale: bool  # whether it reaches something mutable, and is cheap enough to take again
    reach: Reach = Reach()


def fingerprint(value: Any) -> Fingerprint:
    if type(value) in PLAIN or type(value) is float:
        return Fingerprint(_plain(value), False)
    return _Walk(reads_large_arrays=True).summarise(value)


def fingerprint_of_member(cls: type, name: str) -> Fingerprint:
    """The value of a class attribute, or what a method reads from outside its object."""
    walk = _Walk(reads_large_arrays=False)
    walk.seen[id(cls)] = cls, "the class itself"
    owners = [base for base in cls.__mro__ if name in vars(base) and not is_installed_class(base)]
    return walk.summarise(tuple(vars(base)[name] for base in owners))


class _Incomparable(Exception):
    """The walk has met something whose contents it cannot read, or too many things."""


class _Identity:
    """Compares an object by identity. It keeps the object alive, so that its id stays unique."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _plain(value: Any) -> Hashable:
    # By their repr, NaN equals itself, and -0.0 differs from 0.0.
    kind: Any = type(value)
    return kind, repr(value) if kind is float else value


class _Walk:
    """Numbers the distinct parts of a value. Each part names the parts inside it by number.

    So `((1, 2), (1, 2))` has two parts, `(tuple, 1, 2)` and `(tuple, part 0, part 0)`, whether its
    two items are one object or not.
    """

    def __init__(self, reads_large_arrays: bool) -> None:
        self.reads_large_arrays = reads_large_arrays
        self.parts: dict[Hashable, int] = {}
        self.seen: dict[int, tuple[Any, Hashable]] = {}  # by id: the object, and its stand-in
        self.items = self.depth = 0
        self.is_mutable = self.has_large_array = False
        self.names: set[str] = set()
        self.functions: list[types.FunctionType] = []
        self.waiting: list[tuple[type, str, Any]] = []  # members that count once code names them

    def summarise(self, value: Any) -> Fingerprint:
        members = []
        try:
            self.visit(value)
            while named := [entry for entry in self.waiting if entry[1] in self.names]:
                self.waiting = [entry for entry in self.waiting if entry[1] not in self.names]
                members += [(name, self.visit(member)) for _, name, member in named]
        except (_Incomparable, RecursionError):
            return Fingerprint(object(), False)
        key = tuple(self.parts), tuple(members)
        if not self.is_mutable:
            return Fingerprint(key, False)
        reach = Reach(self.names, self.functions, [(cls, name) for cls, name, _ in self.waiting])
        return Fingerprint(key, not self.has_large_array, reach)

    def visit(self, value: Any) -> Hashable:
        """What stands for `value` in the part that holds it."""
        if type(value) in PLAIN or type(value) is float:
            return _plain(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, ("cycle", self.depth)
            self.depth += 1
            part = self._describe(value)
            self.depth -= 1
            self.seen[id(value)] = value, self.parts.setdefault(part, len(self.parts))
        return self.seen[id(value)][1]

    def each(self, items: Collection[Any]) -> tuple[Hashable, ...]:
        self.items += len(items)
        if self.items > _MOST_ITEMS:
            raise _Incomparable
        return tuple(map(self.visit, tuple(items)))

    def named(self, pairs: Iterable[tuple[str, Any]]) -> Hashable:
        listed = list(pairs)
        return tuple(name for name, _ in listed), self.each([value for _, value in listed])

    def _mutable(self, value: Any) -> Hashable:
        self.is_mutable = True
        return _Identity(value)

    def _describe(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is tuple:
            return kind, self.each(value)
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            return self._python_module(value)
        if _is_opaque(value):
            return _Identity(value)
        if isinstance(value, complex | np.inexact):
            return kind, repr(value)
        if kind is inspect.Signature:  # It only repeats the code of the function that has it.
            return kind
        if (wrapped := wrapped_by(value)) is not None:
            return kind, self.each(wrapped)
        of_class = kind if is_installed_class(kind) else self.visit(kind)
        if hasattr(kind, "__statics__"):
            return _Identity(value), of_class, self.each(value.__statics__())
        if package_of(kind) in ("jax", "jaxlib"):
            return kind, self._part_of_jax(value)
        return of_class, self._instance(value)

    def _function(self, function: types.FunctionType) -> Hashable:
        if is_installed(function.__globals__):
            self.names.add(function.__code__.co_qualname.partition(".")[0])  # as `checkpoint`
            outside = self._read_by_library(function)
        else:
            self.is_mutable = True
            self.names |= names_in(function.__code__)
            self.functions.append(function)
            uses = [self._use(function, use) for use in uses_in(function.__code__) if use.reads]
            outside = tuple(uses), tuple(map(_Identity, written_objects(function)))
        defaults = self.each(function.__defaults__ or ())
        keywords = self.named((function.__kwdefaults__ or {}).items())
        attributes = self.named(without_notes(vars(function)))
        return function.__code__, defaults, keywords, attributes, outside

    def _read_by_library(self, function: types.FunctionType) -> Hashable:
        """What an installed function captures, and the constants that it names. We stop there."""
        scope, captured = function.__globals__, closure_of(function).items()
        is_jax = str(scope["__name__"]).startswith("jax.")  # Its public dicts are registries.
        names = () if is_jax else function.__code__.co_names
        return (
            self.named((name, item) for name, item in captured if not _owns(item, function)),
            self.named(constants_in({name: scope[name] for name in names if name in scope})),
        )

    def _use(self, function: types.FunctionType, use: Use) -> Hashable:
        """What one name reads. For `CFG.scale` that is `scale` alone, and not all of `CFG`."""
        value, holders = root_of(function, use), []
        for name in use.names[1:]:
            attribute = stored_attribute(value, name)
            if attribute is MISSING:
                break
            from_library = isinstance(value, types.ModuleType) and is_installed(vars(value))
            if from_library and callable(attribute) and not _is_definition(attribute):
                return _Identity(attribute)  # `np.random.rand` holds a state that always changes.
            if not _is_constant(value):
                holders.append(_Identity(value))
            value = attribute
        if value is MISSING:
            return None
        is_new_class = isinstance(value, type) and id(value) not in self.seen
        members = members_of(value) if is_new_class else []  # The function may construct one.
        constructors = [member for name, member in members if name in CONSTRUCTORS]
        return tuple(holders), self.visit(value), self.each(constructors)

    def _class(self, cls: type) -> Hashable:
        if is_installed_class(cls):
            return _Identity(cls), self.named(constants_in(vars(cls)))
        is_module, always = hasattr(cls, "__statics__"), []
        for name, member in members_of(cls):
            is_method = hasattr(type(member), "__get__")
            if is_operator(name) or not (is_module or is_method):
                always.append((name, member))
            elif name not in CONSTRUCTORS:
                self.waiting.append((cls, name, member))
        return self._mutable(cls), self.named(always)

    def _python_module(self, module: types.ModuleType) -> Hashable:
        if is_installed(vars(module)):
            return _Identity(module), self.named(constants_in(vars(module)))
        return self._mutable(module), self.named(without_notes(vars(module)))

    def _part_of_jax(self, value: Any) -> Hashable:
        """JAX's wrappers compare by what they wrap, because `==` tells one from its deep copy."""
        kind: Any = type(value)
        if kind is _JITTED:
            self.names.add("jit")
            # A copy has lost the attributes that JAX set, and has a cache of its own.
            state = [item for item in value.__getstate__().values() if inspect.isfunction(item)]
            return self.each(state), self.named(constants_in(vars(value)))
        attributes = without_notes(dict_of(value))
        if isinstance(value, jax.custom_jvp | jax.custom_vjp):
            return self.named(pair for pair in attributes if not pair[0].startswith("_"))
        if isinstance(value, jnp.ufunc):
            return self.named(
                (name, tuple(item.items()) if type(item) is dict else item)
                for name, item in attributes
            )
        if _has_own_hash(kind):
            return _equality_of(value)
        if not is_native(kind) and not attributes_of(value):
            return None  # It is a marker, and its class says all.
        return _Identity(value), self.visit(dict_of(value).get("__wrapped__"))

    def _instance(self, value: Any) -> Hashable:
        kind: Any = type(value)
        attributes = attributes_of(value)
        if isinstance(value, enum.Enum):
            own = [(name, item) for name, item in attributes.items() if not name.startswith("_")]
            return _Identity(value), self.visit(value.value), self.named(own)
        if _is_constant(value):
            if not isinstance(value, Constant):
                attributes = without_caches(kind, attributes)
            return self._items(value), self.named(attributes.items())
        if isinstance(value, np.generic):
            return _equality_of(value)
        if hasattr(kind, "__array__") and isinstance(getattr(value, "shape", None), tuple):
            return self._mutable(value), self._array(value)
        if _has_own_hash(kind) and is_installed_class(kind) and not isinstance(value, _REFERENCES):
            # This is a value such as a path or a dtype, and its slots are mostly caches.
            return _equality_of(value), self.named(without_caches(kind, dict_of(value)).items())
        self.is_mutable = True
        return _equality_of(value), self._items(value), self.named(attributes.items())

    def _items(self, value: Any) -> Hashable:
        """What the object holds apart from its attributes."""
        kind: Any = type(value)
        if isinstance(value, dict | types.MappingProxyType):
            base: Any = next(base for base in _MAPPINGS if isinstance(value, base))
            factory = value.default_factory if isinstance(value, collections.defaultdict) else None
            keys = tuple(map(self.visit, tuple(base.keys(value))))
            return keys, self.each(base.values(value)), self.visit(factory)
        if isinstance(value, frozenset):
            return frozenset(self.each(value))
        if isinstance(value, (tuple, *_COLLECTIONS)):
            return self.each(value)  # type: ignore[arg-type]
        if isinstance(value, threading.local):
            return self.named(vars(value).items())
        if isinstance(value, weakref.ref):
            return self.visit(value())
        if isinstance(value, contextvars.ContextVar):
            with contextlib.suppress(LookupError):  # It has no value yet.
                return self.visit(value.get())
            return None
        if isinstance(value, int | float | str | bytes):
            return repr(value)
        if is_native(kind) and "__wrapped__" not in dict_of(value):
            return _digest_of_pickle(value)
        return None

    def _array(self, array: Any) -> Hashable:
        if math.prod(array.shape) > _LARGE_ARRAY:
            self.has_large_array = True
            if not self.reads_large_arrays:
                return None
        if type(array) not in (np.ndarray, np.memmap):
            return _digest_of_pickle(array)
        if array.dtype.hasobject:
            return array.shape, self.each(array.ravel().tolist())
        digest = hashlib.sha256()
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _LARGE_ARRAY):  # A memmap may not fit in memory.
            digest.update(flat[start : start + _LARGE_ARRAY].tobytes())
        return array.shape, array.dtype, digest.digest()


def _is_opaque(value: Any) -> bool:
    kind: Any = type(value)
    if package_of(kind) == "torch" and kind.__name__ == "Generator":
        return True
    return isinstance(value, _OPAQUE) or issubclass(kind, jax.Array | jax.core.Tracer)


def _owns(value: Any, rule: types.FunctionType) -> bool:
    """Whether `value` has this derivative rule. A copy's rule still captures the original."""
    return isinstance(value, jax.custom_jvp) and value.jvp is rule


def _is_definition(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType)


def _is_constant(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return isinstance(value, tuple | frozenset | Constant) or bool(options and options.frozen)


def _has_own_hash(kind: Any) -> bool:
    return kind.__hash__ not in (None, object.__hash__)


def _equality_of(value: Any) -> Hashable:
    """The value itself, to be compared by its own `==`, or its identity if it has no hash."""
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value  # type: ignore[no-any-return]


def _digest_of_pickle(value: Any) -> bytes:
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:  # A class may raise anything to refuse pickling.
        raise _Incomparable from None
