"""Running a layer inside an inner JAX transform, with its state, its keys and its blobs.

A draft may be written only under the trace that made it. So a lift thaws the layer again inside the
transform. What the layer writes there leaves the transform as an output, and the outer draft takes
it in.
"""

import contextvars
import copy
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from pytreenet._base import KeyPath, check_int, describe, dotted, gathered, is_traced, sharded_like
from pytreenet.core.assignment import writable
from pytreenet.core.drafts import (
    Entry,
    Observer,
    Scope,
    draft_of,
    is_building,
    is_running,
    observer_beneath,
    observer_of,
    snapshot,
    thaw,
)
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Kind, Node
from pytreenet.core.partition import Partition, split_arrays, split_distinct_arrays
from pytreenet.core.reading import fields_of, read
from pytreenet.core.rng import BlockIndex, BlockStep, MemberStep
from pytreenet.core.stacks import require_stack_size
from pytreenet.core.traversal import require_initialised, walk_nodes

T = TypeVar("T")

# Some submodules of a layer may be aliases of modules outside it. They draw keys by their sources'
# paths. This has those paths, by each submodule's position in `walk_nodes`.
OutsidePaths = dict[int, KeyPath]


@dataclasses.dataclass(frozen=True)
class _Unchanged:
    """Stands for an array that the layer did not write, and which need not leave the transform."""

    position: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    """What one run of a lift did besides giving its result. Users only pass it on."""

    written: Partition | None  # the layer after the run, with `_Unchanged` for most arrays
    found: Partition | None  # what the observer kept
    probe: jax.Array | None  # a scalar, whose shape tells `finish` how many runs were stacked
    # The indices that the run stood for. An int is one index, known while tracing.
    indices: range | int | None = dataclasses.field(metadata={"static": True})


class _BaseLift:
    """What `Lift` and `StackLift` share."""

    def __init__(self, module: Node) -> None:
        draft = draft_of(module)
        self._module, self._scope, self._trace = module, draft.scope, get_opaque_trace_state()
        self._outside = outside_paths_of(module)
        self._observer: Observer | None = None
        self._has_written = self._has_drawn = self._is_finished = False
        frozen = snapshot(module)
        if is_building():
            frozen = jax.tree.map(_stand_in, frozen, is_leaf=lambda x: isinstance(x, Undrawn))
        else:
            require_initialised(frozen, draft.path)
        self._structure: Any
        self.arrays, self._structure = jax.tree.flatten(frozen)

        name = draft.name()

        def require_finished() -> None:
            if (self._has_written or self._has_drawn) and not self._is_finished:
                raise RuntimeError(
                    f"{name} wrote arrays or drew keys inside a lift that was never finished, so a "
                    "write may be lost or a draw repeated. After the transform, call "
                    "lift.finish(changes)."
                )

        draft.scope.checks.append(require_finished)

    def _run(
        self,
        arrays: Sequence[Any],
        function: Callable[[Any], T],
        path: KeyPath,
        outside: OutsidePaths,
        observer: Observer | None,
        indices: range | int | None,
    ) -> tuple[T, Changes]:
        streams = self._scope.streams
        draws = [len(stream.log) for stream in streams]
        found = observer.found if observer else []
        found_before = len(found)
        try:
            with Scope(self._scope.mode) as scope:
                # A copy of a stream shares its counts, so that draws inside count outside too.
                scope.observer, scope.streams = observer, list(map(copy.copy, streams))
                for stream in scope.streams:
                    if stream.trace == self._trace:  # If not, a hand-made transform lies between.
                        stream.trace = scope.trace
                module = thaw_at(self._structure.unflatten(arrays), scope, path, outside)
                result = function(module)
        except Exception:  # The caller may try again, and should then get the same keys.
            for stream, count in zip(streams, draws, strict=True):
                stream.rewind(count)
            del found[found_before:]
            raise

        written = None
        if scope.writes and not is_building():
            self._has_written = True
            given = {id(array): _Unchanged(position) for position, array in enumerate(arrays)}
            written = split_arrays(jax.tree.map(lambda leaf: given.get(id(leaf), leaf), module))
        new_found = found[found_before:]
        del found[found_before:]
        has_drawn = draws != [len(stream.log) for stream in streams]
        self._has_drawn |= has_drawn
        probe = jnp.zeros(()) if written or new_found or has_drawn else None
        kept = split_distinct_arrays(new_found) if new_found else None
        return result, Changes(written, kept, probe, indices)

    def _begin_finishing(self, changes: tuple[Changes, ...], fix: str) -> None:
        """Check that each run was stacked as often as it was said to be, and hand on the blobs."""
        self._is_finished = True
        for each in changes:
            if not isinstance(each, Changes):
                raise TypeError(
                    f"finish takes the changes that lift.run returns, not {describe(each)}."
                )
            expected = (len(each.indices),) if isinstance(each.indices, range) else ()
            if each.probe is not None and each.probe.shape != expected:
                raise ValueError(
                    f"The changes of {draft_of(self._module).name()} came out of the transform "
                    f"with the leading axes {each.probe.shape}, not {expected}. {fix}"
                )
            if each.found is not None and self._observer is not None:
                self._observer.found += each.found.merge()


class Lift(_BaseLift):
    """Takes a layer into a JAX transform and back, with its state, its random keys and its blobs.

    Make one inside `forward`, for `self` or a child. Pass `lift.arrays`, the layer's arrays, into
    the transform, call `run` there, return its changes, and give those to `finish`. If the
    transform runs the layer many times, as `lax.scan` and `jax.vmap` do, `repeats` says how many.

    >>> class Jitted(ptn.Module):
    ...     layer: ptn.Module
    ...     def forward(self, x):
    ...         lift = extend.Lift(self.layer)
    ...         y, changes = jax.jit(lambda arrays: lift.run(arrays, lambda f: f(x)))(lift.arrays)
    ...         lift.finish(changes)
    ...         return y
    >>> model, y = Jitted(nn.BatchNorm1d(1)).init(0).step(jnp.array([[8.0], [12.0]]))
    >>> model.layer.running_mean.tolist()
    [1.0]
    """

    def __init__(self, module: Node, *, repeats: int | None = None) -> None:
        _require_running(module, "Lift")
        super().__init__(module)
        self._repeats = None if repeats is None else check_int(repeats, "repeats")
        self._observer = observer_of(draft_of(module))
        self._carried: set[int] = set()  # the positions of the arrays that `updated` has replaced

    def run(
        self, arrays: Sequence[Any], function: Callable[[Any], T], index: Any = None
    ) -> tuple[T, Any]:
        """Inside the transform, call `function(layer)` on the layer with these arrays.

        This gives the function's result and a pytree of changes. With `repeats`, `index` is the
        number of this run, from 0, so that each run draws keys of its own.
        """
        if (index is None) != (self._repeats is None):
            raise TypeError("Give both Lift(module, repeats=n) and run(..., index), or neither.")
        path = draft_of(self._module).path
        if self._repeats is None:
            return self._run(arrays, function, path, self._outside, self._observer, None)
        step = MemberStep("", range(self._repeats), jnp.asarray(index))
        path = (*path[:-1], step, *path[-1:])
        outside = {position: (step, *each) for position, each in self._outside.items()}
        return self._run(arrays, function, path, outside, self._observer, step.span)

    def updated(self, arrays: Sequence[Any], changes: Any) -> list[Any]:
        """Inside the transform, `arrays` after a run's writes, for a loop to carry on."""
        if changes.written is None:
            return list(arrays)
        leaves, structure = jax.tree.flatten(changes.written.merge())
        if structure != self._structure:
            raise ValueError(
                f"{draft_of(self._module).name()} gained or lost an array in this run, so a loop "
                "cannot carry its arrays. Create all of its buffers in __init__."
            )
        self._carried |= {i for i, leaf in enumerate(leaves) if _is_new(leaf, i)}
        return _filled_in(leaves, arrays)  # type: ignore[no-any-return]

    def finish(self, changes: Any = None, *, arrays: Sequence[Any] | None = None) -> None:
        """After the transform, hand the changes back, as the transform returned them.

        If a loop has carried the layer's arrays with `updated`, pass the last ones as `arrays`.
        """
        fix = "Pass Lift(module, repeats=n), and give run the index of each of the n runs."
        self._begin_finishing(() if changes is None else (changes,), fix)
        if changes is None and self._has_drawn and self._repeats is None:
            raise ValueError(
                f"{draft_of(self._module).name()} drew keys, and without its changes finish cannot "
                f"tell whether a loop has repeated that draw. {fix}"
            )
        if arrays is not None:
            leaves = [
                arrays[position] if position in self._carried else old
                for position, old in enumerate(self.arrays)
            ]
            _absorb(self._module, self._structure.unflatten(leaves))
        elif changes is not None and changes.written is not None and self._repeats is None:
            _absorb(self._module, _filled_in(changes.written.merge(), self.arrays))
        elif self._has_written:
            raise ValueError(
                f"{draft_of(self._module).name()} wrote its arrays, but finish was not given one "
                "new value for each. Carry lift.updated(arrays, changes) through the transform, "
                "and call lift.finish(changes, arrays=...)."
            )


class StackLift(_BaseLift):
    """A `Lift` for the stack that a `Stacked` layer holds. Make it with `StackLift(self)`.

    Each of `lift.arrays` has a first axis with one row for each model. Map over that axis with
    `jax.vmap` or `lax.scan`, and call `run` on the rows. Each model gets the keys that it would
    get in a plain list. `lift.name` is the layer's path, for your error messages.
    """

    def __init__(self, holder: Node) -> None:
        stacked = type(holder).__stacked_child__ if isinstance(holder, Node) else None
        if stacked is None:
            raise TypeError(f"StackLift takes a Stacked layer, not {describe(holder)}. Use Lift.")
        _require_running(holder, "StackLift")
        stack, self._n = read(holder, stacked.field), read(holder, "n")
        require_stack_size(stack, self._n, draft_of(stack).path)
        super().__init__(stack)
        self._stacked, self._path = stacked, draft_of(holder).path
        self._observer = observer_beneath(draft_of(holder))
        self.name = draft_of(holder).name()

    @property
    def needs_unrolling(self) -> bool:
        """Whether `inspect` wants each block's blobs. If so, run the blocks in a Python loop."""
        return self._stacked.numbered and self._observer is not None and self._observer.unrolls

    def run(
        self,
        arrays: Sequence[Any],
        function: Callable[[Any], T],
        index: Any,
        *,
        among: range | None = None,
    ) -> tuple[T, Any]:
        """Call `function(model)` on the model at `index`, whose rows of `lift.arrays` are `arrays`.

        This gives the function's result and a pytree of changes. `index` is traced, or for a
        numbered stack it may be a Python int. If the transform covers only some models, such as
        `range(1, n)`, pass that as `among`.
        """
        field, observer = self._stacked.field, self._observer
        span = range(self._n) if among is None else among
        if span.step != 1 or not 0 <= span.start < span.stop <= self._n:
            raise ValueError(f"among must be a range within range({self._n}), not {among}.")
        step: Any
        indices: range | int = span
        if not is_traced(index):
            indices = self._checked_index(index)
            step = BlockIndex(indices)
        elif self._stacked.numbered:
            step = BlockStep(field, span, index - span.start if span.start else index)
            observer = None if self.needs_unrolling else observer
        else:
            step = MemberStep(field, span, index - span.start if span.start else index)
        return self._run(arrays, function, (*self._path, step), self._outside, observer, indices)

    def _checked_index(self, index: Any) -> int:
        if not self._stacked.numbered and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            raise TypeError(
                "The models of an unnumbered stack run together, so run needs a traced index. "
                "Map over jnp.arange(n), or declare the class with numbered=True."
            )
        if not 0 <= operator.index(index) < self._n:
            raise IndexError(f"Index {index} is out of range for {self._n} models.")
        return operator.index(index)

    def finish(self, *changes: Any) -> None:
        """After the transform, hand back the changes of all runs, as it returned them."""
        fix = "Return them from the function that you map, so that they gain one axis."
        self._begin_finishing(changes, fix)
        pieces = self._pieces([each for each in changes if each.written is not None])
        if not pieces:
            return

        def join(*parts: Any) -> Any:
            if len(parts) == 1:
                return parts[0]
            if all(isinstance(part, _Unchanged) for part in parts) and len(set(parts)) == 1:
                return parts[0]
            arrays = [
                gathered(self.arrays[part.position], 1)[rows.start : rows.stop]
                if isinstance(part, _Unchanged)
                else part
                for part, rows in zip(parts, pieces, strict=True)
            ]
            return jnp.concatenate(arrays)

        _absorb(self._module, _filled_in(jax.tree.map(join, *pieces.values()), self.arrays))

    def _pieces(self, changes: list[Changes]) -> dict[range, Any]:
        """The stack after these runs, in pieces that cover its rows in order."""
        written: list[tuple[range, Any]] = []
        for each in changes:
            assert each.written is not None and each.indices is not None
            if isinstance(each.indices, range):
                written.append((each.indices, each.written.merge()))
            else:
                rows = range(each.indices, each.indices + 1)
                written.append((rows, each.written.map(lambda array: array[None])))
        untouched = self._structure.unflatten(map(_Unchanged, range(len(self.arrays))))
        pieces, covered = {}, 0
        for rows, piece in sorted(written, key=lambda pair: pair[0].start):
            if rows.start < covered:
                raise ValueError(
                    f"Two runs wrote the arrays of model {rows.start} of "
                    f"{draft_of(self._module).name()}. Use a new StackLift for each pass."
                )
            if rows.start > covered:
                pieces[range(covered, rows.start)] = untouched
            pieces[rows], covered = piece, rows.stop
        if 0 < covered < self._n:
            pieces[range(covered, self._n)] = untouched
        return pieces


def _require_running(module: Any, lift: str) -> None:
    if not isinstance(module, Node):
        raise TypeError(f"{lift} takes a module, not {describe(module)}.")
    if not is_running(module):
        raise RuntimeError(
            f"{lift} takes a layer of the call that is running, and this {type(module).__name__} "
            "is not one. Make the lift inside forward, from self or one of its fields."
        )


def _stand_in(value: Any) -> Any:
    return jnp.zeros(value.shape, value.dtype) if isinstance(value, Undrawn) else value


def _is_new(leaf: Any, position: int) -> bool:
    return not isinstance(leaf, _Unchanged) or leaf.position != position


def _filled_in(written: Any, arrays: Sequence[Any]) -> Any:
    """The tree `written`, with each `_Unchanged` replaced by the array that it stands for."""
    return jax.tree.map(lambda x: arrays[x.position] if isinstance(x, _Unchanged) else x, written)


def outside_paths_of(node: Node) -> OutsidePaths:
    root = draft_of(node).path
    paths = (draft_of(each).path for _, each in walk_nodes(node, aliases=True))
    return {position: path for position, path in enumerate(paths) if path[: len(root)] != root}


def thaw_at(frozen: Node, scope: Scope, path: KeyPath, outside: OutsidePaths) -> Any:
    """A draft of a layer that draws the keys that it would draw at `path` in its model."""
    node = thaw(frozen, scope, path)
    if outside:
        for position, (_, each) in enumerate(walk_nodes(node, aliases=True)):
            draft_of(each).path = outside.get(position, draft_of(each).path)
    return node


def _absorb(node: Node, after: Node) -> None:
    """Make the draft `node` equal the frozen `after`. Its entries stay, and so do its ties."""
    draft, fields = draft_of(node), fields_of(after)
    for key in draft.entries.keys() - {key for key, _, _ in fields}:
        draft.scope.open_all()
        del writable(node, key).entries[key]
    for key, slot, value in fields:
        old = draft.entries.get(key)
        if old and isinstance(value, Node) and type(old.value) is type(value):
            _absorb(old.value, value)
            draft_of(old.value).settings = value._state[1].settings
            continue
        if old and old.slot == slot and (slot.kind is Kind.STATIC or old.value is value):
            continue
        if old and isinstance(value, jax.Array) and describe(old.value) == describe(value):
            value = sharded_like(value, old.value)
        else:
            draft.scope.open_all()
            if isinstance(value, Node):
                value = thaw(value, draft.scope, (*draft.path, key))
        entry = writable(node, key).entries.setdefault(key, Entry(slot, value))
        entry.slot, entry.value = slot, value


# How many checkpointed layers are running, one inside another.
_checkpoint_depth = contextvars.ContextVar("checkpoint_depth", default=0)

# With fewer levels than this, something other than their nesting has used up Python's stack.
_DEEP_NESTING = 20


def run_checkpointed(node: Node, function: Callable[[Any], Any], policy: Any) -> Any:
    """`function(node)` under `jax.checkpoint`, which no observer sees into."""
    lift, path = Lift(node), draft_of(node).path

    def inside(arrays: list[Any]) -> tuple[Partition, Changes]:
        result, changes = lift._run(arrays, function, path, lift._outside, None, None)
        return split_arrays(result), changes

    depth = _checkpoint_depth.get() + 1
    token = _checkpoint_depth.set(depth)
    try:
        result, changes = jax.checkpoint(inside, policy=policy)(lift.arrays)
    except RecursionError:
        if depth != _DEEP_NESTING:
            raise
        raise RecursionError(
            f"{dotted(path[:4])}... has Remat layers nested one inside another, too deeply for "
            "Python's recursion limit. Put the blocks side by side, as in "
            "nn.Sequential(nn.Remat(a), nn.Remat(b))."
        ) from None
    finally:
        _checkpoint_depth.reset(token)
    lift.finish(changes)
    return result.merge()
