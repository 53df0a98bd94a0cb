"""Telling whether a Python value, or anything that its code reads, has changed.

`jit` reuses a program for equal static values, so the core compares them by these fingerprints.

| file | job |
|---|---|
| `bytecode`, `objects`, `names` | what code reads; what an object holds; which names matter |
| `fingerprint` | what a value is compared by |
| `constants` | read-only copies of lists, dicts and configs |
| `recompiling` | dropping JAX's compiled code when a global that it read has changed |
"""

from pytreenet._fingerprints.constants import (
    CannotFreeze,
    FrozenDict,
    FrozenList,
    freeze,
    is_config,
    picklable,
)
from pytreenet._fingerprints.fingerprint import Reach, fingerprint
from pytreenet._fingerprints.names import members_of
from pytreenet._fingerprints.objects import find_inside, package_of
from pytreenet._fingerprints.recompiling import (
    NO_TRACE,
    drop_old_code,
    note_trace,
    own_writes_accepted,
)

__all__ = [
    "NO_TRACE",
    "CannotFreeze",
    "FrozenDict",
    "FrozenList",
    "Reach",
    "drop_old_code",
    "find_inside",
    "fingerprint",
    "freeze",
    "is_config",
    "members_of",
    "note_trace",
    "own_writes_accepted",
    "package_of",
    "picklable",
]
