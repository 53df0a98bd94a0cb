"""Remember whether an array was padded just now, for the convolution that reads it next.

A convolution with no padding of its own may be causal, on an input that the caller has padded.
Its shapes cannot tell, but the step before it can: see `convolution/causality.py`. A note holds for
one array or tracer, so any other step in between leaves the origin unknown.
"""

import weakref

from jax import Array

from pytreenet.kernels.geometry import Pairs

# For each noted array that is still alive, by its `id`: the padding of each of its axes.
_noted: dict[int, Pairs] = {}


def note_padding(y: Array, edges: Pairs) -> Array:
    """Give back y, and note that the step that made y padded each of its axes by so much."""
    if id(y) not in _noted:
        weakref.finalize(y, _noted.pop, id(y), None)
    _noted[id(y)] = edges
    return y


def note_same_padding(y: Array, source: Array) -> Array:
    """Give back y, which an activation or a pool has made from `source`.

    Such a step passes on the padding that is noted for its source. With no note, it counts as none.
    """
    return note_padding(y, _noted.get(id(source), ((0, 0),) * y.ndim))


def noted_padding(x: Array) -> Pairs | None:
    """The padding of the spatial axes of x `(N, C, *size)`, or None if the origin is unknown."""
    edges = _noted.get(id(x))
    return None if edges is None else edges[2:]
