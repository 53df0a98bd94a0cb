"""Compiling again when something that a module's methods read has changed, such as a global.

A global is no part of a model's structure, so that models stack whatever it was when each was
built. We note what a class's methods read when JAX traces one of its modules. If that differs when
the next module of the class is constructed, we clear JAX's caches.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from pytreenet.core.fingerprint import fingerprint_of_methods

with jax.ensure_compile_time_eval():
    NO_TRACE = get_opaque_trace_state()


class _Traced(NamedTuple):
    trace: object  # the last trace that had a module of the class
    fingerprint: Hashable  # None if two traces have read different values


_traced: dict[type, _Traced] = {}


def note_trace(cls: type, trace: object) -> None:
    """Note what the methods of `cls` read now, since JAX may keep the code that they trace."""
    before = _traced.get(cls)
    if before is None or before.trace != trace:
        now = fingerprint_of_methods(cls)
        _traced[cls] = _Traced(trace, now if before is None or before.fingerprint == now else None)


def drop_old_code(cls: type) -> None:
    """Clear JAX's caches if they may have code for `cls` that has read other values."""
    before = _traced.get(cls)
    if before is not None and before.fingerprint != fingerprint_of_methods(cls):
        _traced.clear()
        jax.clear_caches()
