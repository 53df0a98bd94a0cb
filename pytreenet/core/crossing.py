"""Running a layer inside an inner transform, with its state, its keys and its blobs.

A draft may only be written under the trace that made it. So the layer is thawed again inside the
transform, what it wrote leaves as an output, and the outer draft takes that in.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from pytreenet.core.arrays import describe
from pytreenet.core.drafts import Entry, Scope, draft_of, fields_of, shape_pass, snapshot, thaw
from pytreenet.core.errors import Path
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Kind, Node
from pytreenet.core.meshes import sharded_like
from pytreenet.core.parcels import Parcel, pack
from pytreenet.core.walking import nodes, require_initialised
from pytreenet.core.writing import writable

Strays = dict[int, Path]


@dataclasses.dataclass(frozen=True)
class Same:
    """Stands for an array that the layer left alone, and which so need not leave the transform."""

    position: int


class Crossing:
    """One call's way into a transform and back. `arrays` are the layer's leaves."""

    def __init__(self, node: Node) -> None:
        self.node, self.scope = node, draft_of(node).scope
        self.trace, self.strays = get_opaque_trace_state(), strays_of(node)
        frozen = snapshot(node)
        if shape_pass.value is None:
            require_initialised(frozen, draft_of(node).path)
        else:
            frozen = jax.tree.map(_stand_in, frozen, is_leaf=lambda x: isinstance(x, Undrawn))
        self.structure: Any
        self.arrays, self.structure = jax.tree.flatten(frozen)

    def run(
        self, arrays: Sequence[Any], path: Path, function: Callable[[Any], Any], observer: Any
    ) -> tuple[Any, Parcel]:
        """Inside the transform: `function`'s result for the layer with `arrays`, and its writes."""
        with Scope(self.scope.mode) as scope:
            scope.observer, scope.streams = observer, [*map(copy.copy, self.scope.streams)]
            for stream in scope.streams:
                if stream.trace == self.trace:  # otherwise a hand-made transform lies between
                    stream.trace = scope.trace
            node = thaw_at(self.structure.unflatten(arrays), scope, path, self.strays)
            result = function(node)
        given = {id(array): Same(position) for position, array in enumerate(arrays)}
        return result, pack(jax.tree.map(lambda leaf: given.get(id(leaf), leaf), node))

    def finish(self, written: Any) -> None:
        """Outside it again: take in the unpacked writes."""
        if shape_pass.value is None:
            _absorb(self.node, resolved(written, self.arrays))


def resolved(written: Any, arrays: Sequence[Any]) -> Any:
    return jax.tree.map(lambda x: arrays[x.position] if isinstance(x, Same) else x, written)


def strays_of(node: Node) -> Strays:
    """The submodules that are aliases of something outside `node`, and so draw by that path."""
    root = draft_of(node).path
    paths = (draft_of(each).path for _, each in nodes(node, aliases=True))
    return {index: path for index, path in enumerate(paths) if path[: len(root)] != root}


def thaw_at(frozen: Node, scope: Scope, path: Path, strays: Strays) -> Any:
    node = thaw(frozen, scope, path)
    for index, (_, each) in enumerate(nodes(node, aliases=True) if strays else ()):
        draft_of(each).path = strays.get(index, draft_of(each).path)
    return node


def _stand_in(value: Any) -> Any:
    return jnp.zeros(value.shape, value.dtype) if isinstance(value, Undrawn) else value


def _absorb(node: Node, after: Node) -> None:
    """Make a draft equal `after`. Its entries stay, and so do their ties."""
    draft, fields = draft_of(node), fields_of(after)
    for key in draft.entries.keys() - {key for key, _, _ in fields}:
        del writable(node, key).entries[key]
    for key, slot, value in fields:
        old = draft.entries.get(key)
        if old and isinstance(value, Node) and type(old.value) is type(value):
            _absorb(old.value, value)
            draft_of(old.value).settings = value._state[1].settings
        elif not (old and old.slot == slot and (slot.kind is Kind.STATIC or old.value is value)):
            if isinstance(value, Node):
                value = thaw(value, draft.scope, (*draft.path, key))
            elif old and describe(old.value) == describe(value) and isinstance(value, jax.Array):
                value = sharded_like(value, old.value)
            entry = writable(node, key).entries.setdefault(key, Entry(slot, value))
            entry.slot, entry.value = slot, value


def recomputed(node: Node, function: Callable[[Any], Any], policy: Any) -> Any:
    """`function(node)` under `jax.checkpoint`."""
    crossing = Crossing(node)

    def inside(arrays: list[Any]) -> tuple[Parcel, Parcel]:
        result, written = crossing.run(arrays, draft_of(node).path, function, None)
        return pack(result), written

    result, written = jax.checkpoint(inside, policy=policy)(crossing.arrays)
    crossing.finish(written.unpack())
    return result.unpack()
