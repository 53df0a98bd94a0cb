"""Remember whether an array was padded just now, for the convolution that reads it next.

A convolution with no padding of its own may be causal, on an input that the caller has padded.
Its shapes cannot tell, but the step before it can: see `convolution/causality.py`. A note holds for
one array or tracer, so any other step in between leaves the origin unknown.
"""

import weakref

from jax import Array

from pytreenet.kernels.geometry import Geometry, Pairs

# For each noted array that is still alive, by its `id`: the padding of each of its axes.
_noted: dict[int, Pairs] = {}

# A convolution's result has this note. It counts as unpadded only after an activation or a pool.
_CONVOLVED: Pairs = ()


def note_padding(y: Array, edges: Pairs) -> Array:
    """Give back y, and note that the step that made y padded each of its axes by so much."""
    if id(y) not in _noted:
        weakref.finalize(y, _noted.pop, id(y), None)
    _noted[id(y)] = edges
    return y


def note_convolved(y: Array, source: Array, g: Geometry) -> Array:
    """Give back y, which a convolution has made from `source`, and note any padding that is left.

    A causal network may pad its input once for several layers.
    """
    edges = noted_padding(source) or ((0, 0),) * g.rank
    axes = zip(edges, g.kernel, g.dilation, g.stride, strict=True)
    left = [max(low - (k - 1) * dilation, 0) // stride for (low, _), k, dilation, stride in axes]
    return note_padding(y, tuple((low, 0) for low in (0, 0, *left)) if any(left) else _CONVOLVED)


def note_rescaled(y: Array, source: Array) -> Array:
    """Give back y, which a bias or a norm has made from `source`, with the source's note."""
    return note_padding(y, _noted[id(source)]) if id(source) in _noted else y


def note_same_padding(y: Array, source: Array) -> Array:
    """Give back y, which an activation or a pool has made from `source`, with its padding."""
    if id(source) not in _noted:
        return y
    return note_padding(y, _noted[id(source)] or ((0, 0),) * y.ndim)


def noted_padding(x: Array) -> Pairs | None:
    """The padding of the spatial axes of x `(N, C, *size)`, or None if the origin is unknown."""
    return _noted.get(id(x), _CONVOLVED)[2:] or None
