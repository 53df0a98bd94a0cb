"""Compiling again when something that a traced method reads has changed, such as a global.

A global is no part of a model's structure, so that models stack whatever it was when each was
built. When JAX traces a module, we note what the methods that may run there read. If that differs
when the next such module is constructed, we clear JAX's caches.

A method may run if the traced function names it, or a method that may run does. So `report`, which
only prints the epoch, is not watched.
"""

import contextlib
import inspect
import threading
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from pytreenet._fingerprints.fingerprint import (
    Fingerprint,
    Member,
    Reach,
    fingerprint,
    fingerprint_of_member,
)
from pytreenet._fingerprints.names import CONSTRUCTORS, is_operator, members_of, names_reached_from
from pytreenet._fingerprints.objects import package_of

with jax.ensure_compile_time_eval():
    NO_TRACE = get_opaque_trace_state()

# These keep the code of a function that they are given, and look for it by the function's identity.
_CACHING = {"jit", "scan", "cond", "switch", "while_loop", "fori_loop", "checkpoint", "remat"}
# We call a method that overrides one of ours, except for these, which do not run in every trace.
_NOT_CALLED = (*CONSTRUCTORS, "build", "reset_parameters", "extra_repr")

_Owner = type | types.FunctionType
_Watched = tuple[_Owner, str]  # a member of a class, or a function with an empty name

# The fingerprint of what traced code has read, by name. None if two traces read different values.
_read = weakref.WeakKeyDictionary[_Owner, dict[str, Hashable]]()
# For a class or a function: all those that were traced together with it.
_traced_with = weakref.WeakKeyDictionary[_Owner, weakref.WeakSet[_Owner]]()


def _fingerprint(owner: _Owner, name: str) -> Fingerprint:
    return fingerprint_of_member(owner, name) if isinstance(owner, type) else fingerprint(owner)


class _Trace:
    """The code that may run in one trace, as far as its modules have shown it."""

    def __init__(self, state: object) -> None:
        self.state = state
        self.names = names_reached_from(_held_by_jax())
        self.classes: set[type] = set()
        self.owners = weakref.WeakSet[_Owner]()
        self.waiting: set[Member] = set()
        self.functions: set[types.FunctionType] = set()
        self.watched: set[_Watched] = set()

    def add_class(self, cls: type) -> None:
        if cls not in self.classes:
            self.classes.add(cls)
            self.add(Reach(left_out=[(cls, name) for name, _ in members_of(cls)]))

    def add(self, reach: Reach) -> None:
        self.names.update(reach.names)
        self.functions.update(reach.functions)
        self.waiting.update(member for member in reach.left_out if member not in self.watched)
        for cls, _ in reach.left_out:
            self._join(cls)

    def _join(self, owner: _Owner) -> None:
        """From now on, constructing a module with `owner` also checks what this trace has read."""
        if _traced_with.get(owner) is not self.owners:
            self.owners.update([owner, *_traced_with.get(owner, ())])
            _traced_with[owner] = self.owners

    def watch_what_may_run(self) -> None:
        while members := [member for member in self.waiting if self._may_run(*member)]:
            self.waiting.difference_update(members)
            for member in members:
                self.add(self._watch(*member)._replace(functions=()))
        # A held function is part of the structure, but that does not reach JAX's inner caches.
        if not self.names.isdisjoint(_CACHING):
            for function in self.functions:
                self._watch(function, "")

    def _may_run(self, cls: type, name: str) -> bool:
        if name in CONSTRUCTORS:
            return False
        ours = (base for base in cls.__mro__ if package_of(base) == "pytreenet")
        overrides = name not in _NOT_CALLED and any(name in vars(base) for base in ours)
        return name in self.names or is_operator(name) or overrides

    def _watch(self, owner: _Owner, name: str) -> Reach:
        if (owner, name) in self.watched:
            return Reach()
        self.watched.add((owner, name))
        self._join(owner)
        now, read = _fingerprint(owner, name), _read.setdefault(owner, {})
        if read.setdefault(name, now.key) != now.key:
            read[name] = None
        return now.reach

    def accept_own_writes(self) -> None:
        """What a call has changed itself, such as a count or a cache, needs no new code."""
        for owner, name in self.watched:
            if _read.get(owner, {}).get(name) is not None:
                _read[owner][name] = _fingerprint(owner, name).key


def _held_by_jax() -> Iterator[Any]:
    """The variables of JAX's running functions. The function that it is about to trace is one."""
    frame = inspect.currentframe()
    while frame is not None:
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_function and str(frame.f_globals.get("__name__")).startswith("jax."):
            variables = frame.f_locals
            yield from list(variables.values())
            # Before Python 3.13 this is a copy, which stays on the frame and keeps tracers alive.
            if isinstance(variables, dict):
                variables.clear()
        frame = frame.f_back


class _Thread(threading.local):
    trace: _Trace | None = None  # the latest one
    is_calling = False  # whether a module is running in it


_thread = _Thread()


def note_trace(state: object, cls: type, reaches: Iterable[Reach], is_lazy: bool) -> None:
    """Note what a module's methods read now, since JAX may keep the code that they trace."""
    trace = _thread.trace
    if trace is None or (trace.state != state and not _thread.is_calling):
        trace = _thread.trace = _Trace(state)
    trace.add_class(cls)
    for reach in reaches:
        trace.add(reach)
    if is_lazy:
        trace.names.add("build")
    trace.watch_what_may_run()


@contextlib.contextmanager
def own_writes_accepted() -> Iterator[None]:
    """The block is a call of a module. If JAX is tracing it, its own writes are no change."""
    trace = _thread.trace
    if trace is None or _thread.is_calling or trace.state != get_opaque_trace_state():
        yield
        return
    _thread.is_calling = True
    try:
        yield
    finally:
        _thread.is_calling = False
        trace.accept_own_writes()


def drop_old_code(owners: Iterable[_Owner]) -> None:
    """Clear JAX's caches if code that was traced with one of these has read other values."""
    if not _read or _thread.is_calling:
        return
    related = {other for owner in set(owners) for other in _traced_with.get(owner, ())}
    for owner in related:
        for name, key in list(_read.get(owner, {}).items()):
            if key != _fingerprint(owner, name).key:
                _read.clear()
                _traced_with.clear()
                _thread.trace = None
                jax.clear_caches()
                return
