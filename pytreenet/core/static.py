"""Static values: the numbers, strings and functions that belong to a model's structure.

`jit` reuses a compiled function whenever two structures are equal, so equality here must never
hold between values that compute differently, and should hold between models built by the same code.
"""

import collections
import importlib
from typing import Any

from pytreenet._fingerprints import FrozenDict, FrozenList, fingerprint, picklable

# Older pickles look for the two containers in this file.
__all__ = ["FrozenDict", "FrozenList", "Static"]

# By the hash of a fingerprint: how often code was traced for it after the value had changed.
_stale_traces = collections.Counter[int]()


class Static:
    """A value, compared by the fingerprint that it had when it was wrapped.

    A field that is assigned a `Static` may hide arrays inside it, which compare by identity. A bare
    value that hides an array is refused.
    """

    __slots__ = ("_generation", "_hash", "_key", "can_go_stale", "reach", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key, self.can_go_stale, self.reach = fingerprint(value)
        self._hash = hash(self._key)
        self._generation = _stale_traces[self._hash]

    def note_trace(self) -> None:
        """If the value has changed, keep the code that is being traced from all later models.

        Say that a model is built while `CFG.scale` is 2, and first run when it is 3. JAX then keeps
        code that multiplies by 3 under the fingerprint of 2. A model that is built once the scale
        is 2 again must not get that code, so its generation is one higher.
        """
        is_latest = self._generation == _stale_traces[self._hash]
        if is_latest and fingerprint(self.value).key != self._key:
            _stale_traces[self._hash] += 1

    def __statics__(self) -> tuple[Any, ...]:
        return (self.value,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        return self._generation == other._generation and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (picklable(self.value),)

    def __repr__(self) -> str:
        return repr(self.value)


def _import_static(module: str, name: str) -> Static:
    """Older pickles name this function for each of JAX's functions."""
    return Static(getattr(importlib.import_module(module), name))
