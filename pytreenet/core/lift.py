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
from typing import Any, NamedTuple, TypeVar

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
from pytreenet.core.rng import BlockIndex, BlockStep, KeyStream, MemberStep
from pytreenet.core.sharing import Rows, shares_frozen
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


class _Deliveries:
    """Notes each time that a transform hands out the changes of one traced run.

    A jitted function is traced once, however often it is called, and so draws the same keys at each
    call. But JAX builds the changes anew for each call. Passing them into another transform
    flattens them and builds them anew too, so a delivery stops counting once it is flattened.
    """

    def __init__(self) -> None:
        self.traces: dict[object, object] = {}  # by each delivery's ticket, the trace that got it

    def is_repeated(self) -> bool:
        traces = list(self.traces.values())
        return any(traces.count(trace) > 1 for trace in traces)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Deliveries)  # Two branches of a `cond` must give one structure.

    def __hash__(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class Changes:
    """What one run of a lift did besides giving its result. Users only pass it on."""

    written: Partition | None  # the layer after the run, with `_Unchanged` for most arrays
    found: Partition | None  # what the observer kept
    # A scalar: the run's traced index, or 0. After the transform, it tells `finish` how many runs
    # were stacked, and in which order. It is None if the run wrote, kept and drew nothing.
    probe: jax.Array | None
    # The indices that the run stood for. An int is one index, known while tracing.
    indices: range | int | None
    deliveries: _Deliveries
    ticket: object = dataclasses.field(default_factory=object)

    def _flatten(self) -> tuple[Any, Any]:
        self.deliveries.traces.pop(self.ticket, None)
        return (self.written, self.found, self.probe), (self.indices, self.deliveries)

    @staticmethod
    def _unflatten(structure: Any, children: Any) -> "Changes":
        (written, found, probe), (indices, deliveries) = children, structure
        changes = Changes(written, found, probe, indices, deliveries)
        if isinstance(probe, jax.Array) and probe.shape == changes.expected_shape():
            deliveries.traces[changes.ticket] = get_opaque_trace_state()
        return changes

    def expected_shape(self) -> tuple[int, ...]:
        """The shape of `probe` once the transform has made all the runs that it stood for."""
        return (len(self.indices),) if isinstance(self.indices, range) else ()


jax.tree_util.register_pytree_node(Changes, Changes._flatten, Changes._unflatten)


class _Site(NamedTuple):
    """Where one run of a lift takes place, and who watches it."""

    path: KeyPath
    outside: OutsidePaths
    observer: Observer | None
    indices: range | int | None = None
    index: Any = 0  # the traced index, if `indices` is a range
    folds_index: bool = False  # whether the index also goes into the keys as a number


class _BaseLift:
    """What `Lift` and `StackLift` share."""

    def __init__(self, module: Node, may_share: bool = False) -> None:
        draft = draft_of(module)
        self._module, self._scope, self._trace = module, draft.scope, get_opaque_trace_state()
        self._name, self._outside = draft.name(), outside_paths_of(module)
        self._observer: Observer | None = None
        self._writers: list[range | int | None] = []  # the `indices` of each run that wrote
        self._has_drawn = self._is_finished = False
        self._draws: list[_Deliveries] = []  # of each run that drew keys with no index in them
        self._writes: list[_Deliveries] = []
        frozen = snapshot(module)
        if is_building():
            frozen = jax.tree.map(_stand_in, frozen, is_leaf=lambda x: isinstance(x, Undrawn))
        else:
            require_initialised(frozen, draft.path)
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(frozen)
        self._rows = Rows(frozen, may_share)
        self.arrays = self._rows.mapped
        draft.scope.checks.append(self._require_finished)

    def _require_finished(self) -> None:
        if (self._writers or self._has_drawn) and not self._is_finished:
            raise RuntimeError(
                f"{self._name} wrote arrays or drew keys inside a lift that was never finished, so "
                "a write may be lost or a draw repeated. After the transform, call "
                "lift.finish(changes)."
            )

    def _require_open(self) -> None:
        if self._is_finished:
            raise RuntimeError(
                f"The lift of {self._name} is finished already. Finish it once, after all of its "
                "runs, and make a new lift for any further run. JAX may trace the rule of a "
                "custom_vjp much later, so keep lift.run out of such a rule."
            )

    def _run(
        self, arrays: Sequence[Any], function: Callable[[Any], T], site: _Site
    ) -> tuple[T, Changes]:
        streams = self._scope.streams
        draws = [len(stream.log) for stream in streams]
        found = site.observer.found if site.observer else []
        found_before = len(found)
        try:
            with Scope(self._scope.mode) as scope:
                scope.observer = site.observer
                scope.streams = [self._stream_inside(stream, scope, site) for stream in streams]
                module = thaw_at(self._structure.unflatten(arrays), scope, site.path, site.outside)
                result = function(module)
        except Exception:  # The caller may try again, and should then get the same keys.
            for stream, count in zip(streams, draws, strict=True):
                stream.rewind(count)
            del found[found_before:]
            raise

        written, deliveries = None, _Deliveries()
        if scope.writes and not is_building():
            self._writes.append(deliveries)
            self._writers.append(site.indices)
            given = {id(array): _Unchanged(position) for position, array in enumerate(arrays)}
            written = split_arrays(jax.tree.map(lambda leaf: given.get(id(leaf), leaf), module))
        new_found = found[found_before:]
        del found[found_before:]
        has_drawn = draws != [len(stream.log) for stream in streams]
        self._has_drawn |= has_drawn
        if has_drawn and not site.folds_index:
            self._draws.append(deliveries)
        probe = jnp.asarray(site.index, jnp.int32) if written or new_found or has_drawn else None
        kept = split_distinct_arrays(new_found) if new_found else None
        return result, Changes(written, kept, probe, site.indices, deliveries)

    def _stream_inside(self, stream: KeyStream, scope: Scope, site: _Site) -> KeyStream:
        """A copy of the stream that shares its counts, so that draws inside count outside too."""
        inside = copy.copy(stream)
        # If the traces differ, the lift was made inside a transform that no lift manages, and
        # `next_key` must go on refusing to draw.
        if stream.trace == self._trace:
            inside.trace = scope.trace
            if site.folds_index:
                inside.key = jax.random.fold_in(stream.key, site.index)
        return inside

    def _receive(self, changes: Sequence[Any], fix: str, in_order: bool) -> list[Changes]:
        """Check how the runs were stacked, sort them by their index, and hand on their blobs."""
        self._require_open()
        self._is_finished = True
        if any(each.is_repeated() for each in self._draws):
            raise ValueError(
                f"{self._name} drew keys in a function that was traced once and called again, as a "
                "jitted one is, so both calls got the same keys. Jit a new function for each call, "
                "such as a lambda."
            )
        received = []
        for each in changes:
            if not isinstance(each, Changes):
                raise TypeError(
                    f"finish takes the changes that lift.run returns, not {describe(each)}."
                )
            expected = each.expected_shape()
            if each.probe is not None and each.probe.shape != expected:
                raise ValueError(
                    f"The changes of {self._name} came out of the transform with the leading axes "
                    f"{each.probe.shape}, not {expected}. {fix}"
                )
            if each.probe is not None and expected and not in_order:
                each = _sorted_by_index(each)
            if each.found is not None and self._observer is not None:
                self._observer.found += each.found.merge()
            received.append(each)
        return received

    def _take_in(self, written: Any) -> None:
        """Give the outer layer the values of `written`, in which `_Unchanged` may stand."""
        now, structure = jax.tree.flatten(snapshot(self._module))
        if structure != self._structure or any(map(operator.is_not, now, self._leaves)):
            raise RuntimeError(
                f"{self._name} was written both inside a lift and outside it while the lift was "
                "open, so one write would be lost. Call finish before the other write."
            )
        _absorb(self._module, _filled_in(written, self._leaves))


def _sorted_by_index(changes: Changes) -> Changes:
    assert changes.probe is not None
    order = jnp.argsort(gathered(changes.probe))
    return jax.tree.map(lambda array: gathered(array, 1)[order], changes)  # type: ignore[no-any-return]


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
        self._path = draft_of(module).path
        self._manual_axes = jax.sharding.get_abstract_mesh().manual_axes
        # The positions of the arrays that `updated` has replaced, or None if it has seen no write.
        self._carried: set[int] | None = None

    def run(
        self, arrays: Sequence[Any], function: Callable[[Any], T], index: Any = None
    ) -> tuple[T, Any]:
        """Inside the transform, call `function(layer)` on the layer with these arrays.

        This gives the function's result and a pytree of changes. With `repeats`, `index` is the
        number of this run, from 0, so that each run draws keys of its own.
        """
        self._require_open()
        if (index is None) != (self._repeats is None):
            raise TypeError("Give both Lift(module, repeats=n) and run(..., index), or neither.")
        if self._repeats is not None:
            step = MemberStep("", range(self._repeats), jnp.asarray(index))
            path = (*self._path[:-1], step, *self._path[-1:])
            outside = {position: (step, *each) for position, each in self._outside.items()}
            # The path alone would give an index past `repeats` the keys of the last run.
            site = _Site(path, outside, self._observer, step.span, index, folds_index=True)
            return self._run(arrays, function, site)
        outcome = self._run(arrays, function, _Site(self._path, self._outside, self._observer))
        if self._has_drawn and jax.sharding.get_abstract_mesh().manual_axes != self._manual_axes:
            raise ValueError(
                f"{self._name} draws inside shard_map, where every shard would get the same keys. "
                "Give the lift repeats=, and run the shard's lax.axis_index as its index."
            )
        return outcome

    def updated(self, arrays: Sequence[Any], changes: Any) -> list[Any]:
        """Inside the transform, `arrays` after a run's writes, for a loop to carry on."""
        if changes.written is None:
            return list(arrays)
        leaves, structure = jax.tree.flatten(changes.written.merge())
        if structure != self._structure:
            raise ValueError(
                f"{self._name} gained or lost an array in this run, so a loop cannot carry its "
                "arrays. Create all of its buffers in __init__."
            )
        new = {position for position, leaf in enumerate(leaves) if _is_new(leaf, position)}
        self._carried = new | (self._carried or set())
        return _filled_in(leaves, arrays)  # type: ignore[no-any-return]

    def finish(self, *changes: Any, arrays: Sequence[Any] | None = None) -> None:
        """After the transform, hand back the changes, as it returned them.

        If a loop has carried the layer's arrays with `updated`, pass the last ones as `arrays`.
        """
        fix = "Pass Lift(module, repeats=n), and give run the index of each of the n runs."
        received = self._receive(changes, fix, in_order=False)
        if not received and self._has_drawn and self._repeats is None:
            raise ValueError(
                f"{self._name} drew keys, and without its changes finish cannot tell whether a "
                f"loop has repeated that draw. {fix}"
            )
        if not self._writers:
            return
        written = [each.written for each in received if each.written is not None]
        wrote_once = self._repeats is None and len(self._writes) == 1
        wrote_once = wrote_once and not self._writes[0].is_repeated()
        if arrays is not None and self._carried is not None:
            leaves = [
                arrays[position] if position in self._carried else old
                for position, old in enumerate(self.arrays)
            ]
            self._take_in(self._structure.unflatten(leaves))
        elif arrays is None and wrote_once and len(written) == 1:
            self._take_in(written[0].merge())
        else:
            raise ValueError(
                f"{self._name} wrote its arrays, but finish was not given one new value for each. "
                "In a loop, carry lift.updated(arrays, changes) and call "
                "lift.finish(changes, arrays=...). Under vmap, use eval() or nn.Ensemble."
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
        require_stack_size(stack, self._n, draft_of(stack).path, shares_frozen(holder))
        super().__init__(stack, shares_frozen(holder))
        self._stacked, self._path = stacked, draft_of(holder).path
        self._observer = observer_beneath(draft_of(holder))
        self.name = draft_of(holder).name()

    @property
    def needs_unrolling(self) -> bool:
        """Whether to run a numbered stack in a Python loop, for `inspect` or `jax.disable_jit`."""
        is_inspected = self._observer is not None and self._observer.unrolls
        return self._stacked.numbered and (is_inspected or _is_jit_disabled())

    def run(
        self,
        arrays: Sequence[Any],
        function: Callable[[Any], T],
        index: Any,
        *,
        among: range | None = None,
    ) -> tuple[T, Any]:
        """Call `function(model)` on the model at `index`, whose rows of `lift.arrays` are `arrays`.

        This gives the function's result and a pytree of changes. `index` is the model's number in
        the whole stack. It is traced, or for a numbered stack it may be a Python int. If the
        transform covers only some models, such as `range(1, n)`, pass that as `among`.
        """
        self._require_open()
        arrays = self._rows.leaves_of_model(arrays)
        span = range(self._n) if among is None else among
        if span.step != 1 or not 0 <= span.start < span.stop <= self._n:
            raise ValueError(f"among must be a range within range({self._n}), not {among}.")
        # With jit disabled, `lax.scan` gives each run a concrete array.
        is_mapped = is_traced(index) or (isinstance(index, jax.Array) and _is_jit_disabled())
        if not is_mapped:
            number = self._checked_index(index)
            site = _Site((*self._path, BlockIndex(number)), self._outside, self._observer, number)
            return self._run(arrays, function, site)
        kind = BlockStep if self._stacked.numbered else MemberStep
        step = kind(self._stacked.field, span, index - span.start if span.start else index)
        # An observer that wants each block apart cannot follow a loop that was not unrolled.
        observer = None if self.needs_unrolling else self._observer
        site = _Site((*self._path, step), self._outside, observer, span, index)
        return self._run(arrays, function, site)

    def _checked_index(self, index: Any) -> int:
        if not self._stacked.numbered:
            raise TypeError(
                "The models of an unnumbered stack run together, so run needs a traced index. "
                "Map over jnp.arange(n), or declare the class with numbered=True."
            )
        if not 0 <= operator.index(index) < self._n:
            raise IndexError(f"Index {index} is out of range for {self._n} models.")
        return operator.index(index)

    def finish(self, *changes: Any, in_order: bool = False) -> None:
        """After the transform, hand back the changes of all runs, as it returned them.

        If you mapped over the indices in increasing order, `in_order=True` saves a sort.
        """
        fix = "Return them from the function that you map, so that they gain one axis."
        received = self._receive(changes, fix, in_order)
        writing = [each for each in received if each.written is not None]
        handed_back = {each.indices for each in writing}
        missing = [indices for indices in self._writers if indices not in handed_back]
        if missing:
            raise ValueError(
                f"{self._name} wrote its arrays at the index {missing[0]}, but finish was not "
                "given those changes. Pass the changes of every run."
            )
        pieces = self._pieces(writing)
        if not pieces:
            return

        def join(*parts: Any) -> Any:
            if len(parts) == 1:
                return parts[0]
            if all(isinstance(part, _Unchanged) for part in parts) and len(set(parts)) == 1:
                return parts[0]
            arrays = [
                gathered(self._leaves[part.position], 1)[rows.start : rows.stop]
                if isinstance(part, _Unchanged)
                else part
                for part, rows in zip(parts, pieces, strict=True)
            ]
            return jnp.concatenate(arrays)

        self._take_in(jax.tree.map(join, *pieces.values()))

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
        untouched = self._structure.unflatten(map(_Unchanged, range(len(self._leaves))))
        pieces, covered = {}, 0
        for rows, piece in sorted(written, key=lambda pair: pair[0].start):
            if rows.start < covered:
                raise ValueError(
                    f"Two runs wrote the arrays of model {rows.start} of {self._name}. "
                    "Use a new StackLift for each pass."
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


def _is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def _stand_in(value: Any) -> Any:
    """While `init` builds, zeros for an undrawn array. One with unknown sizes waits for `build`."""
    if isinstance(value, Undrawn) and None not in value.shape:
        return jnp.zeros(value.shape, value.dtype)
    return value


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
        result, changes = lift._run(arrays, function, _Site(path, lift._outside, None))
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
