"""Running one recorded layer again, or all the layers from one to another."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from pytreenet._base import KeyPath, compute_dtype, describe, is_array, printable, to_jax
from pytreenet.core import (
    Draft,
    KeyStream,
    MemberStep,
    Mode,
    Partition,
    Run,
    Scope,
    copy_as_it_is,
    members_of,
    split_arrays,
    split_distinct_arrays,
    thaw_at,
)
from pytreenet.inspection.observer import Args, Kwargs, ensemble_sizes, layer_of, row_of_member
from pytreenet.inspection.recorder import Call, Found, Recorder, argument_names
from pytreenet.inspection.trace import Findings, Outcome, Program

# One layer


def rerun_layer(found: Found, args: Args, kwargs: Kwargs) -> Any:
    """The layer's output for these inputs, from the state and the random keys that it had.

    Inputs that are not given stay as recorded. A layer of an ensemble runs for every member.
    """
    assert found.call
    call, vmap_shape = found.call, found.vmap_shape
    args, kwargs = _merge_arguments(call.module, call.args, call.kwargs, args, kwargs)
    if vmap_shape:
        pairs = itertools.zip_longest(args, call.args)
        args = tuple(_with_vmap_axes(new, recorded, vmap_shape) for new, recorded in pairs)
        kwargs = {
            name: _with_vmap_axes(new, call.kwargs.get(name), vmap_shape)
            for name, new in kwargs.items()
        }

    def run(partition: Partition) -> Partition:
        one_call, _ = partition.merge()
        return split_arrays(_run_call(one_call))

    for _ in vmap_shape:
        run = jax.vmap(run)
    # The marker gives `vmap` an array to map over, even if the call holds none.
    call = call._replace(args=args, kwargs=kwargs)
    return run(split_distinct_arrays((call, found.vmap_marker))).merge()


def _merge_arguments(
    module: Any, old_args: Args, old_kwargs: Kwargs, new_args: Args, new_kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """The recorded arguments, with the new ones in their places, whether by position or by name.

    Say that `forward(x, mask)` was recorded as `(x0, mask0)`. Then the new arguments `(x1,)` give
    `(x1, mask0)`, and the new arguments `mask=mask1` give `(x0, mask1)`.
    """
    args = [_as_jax_input(arg) for arg in new_args]
    names = argument_names(module, max(len(new_args), len(old_args)))
    kwargs = dict(new_kwargs)
    for position in range(len(new_args), len(old_args)):
        args.append(kwargs.pop(names[position], old_args[position]))
    kept_kwargs = {name: value for name, value in old_kwargs.items() if name not in names}
    return tuple(args), kept_kwargs | kwargs


def _as_jax_input(value: Any) -> Any:
    is_foreign_array = is_array(value) and not isinstance(value, jax.Array)
    return to_jax(value, "The input") if is_foreign_array else value


def _with_vmap_axes(new: Any, recorded: Any, vmap_shape: tuple[int, ...]) -> Any:
    """A new input, in which each array has `vmap_shape` as its first axes.

    An array with the recorded array's rank has those axes already. All members share any other.
    """
    recorded_ranks = (array.ndim for array in split_arrays(recorded).arrays)

    def broadcast(array: Any) -> Any:
        if array.ndim == next(recorded_ranks, None):
            return array
        return jnp.broadcast_to(array, vmap_shape + array.shape)

    return split_arrays(new).map(broadcast)


def _run_call(call: Call) -> Any:
    """The output of a recorded call. Any state that the layer writes is dropped."""
    with Scope(Mode.STEP) as scope, compute_dtype(call.autocast):
        if call.keys:
            stream = KeyStream(call.keys.key, call.keys.path)
            stream.counts.update(call.keys.counts)
            scope.streams.append(stream)
        layer = thaw_at(call.module, scope, call.path, call.outside_paths)
        return layer(*call.args, **call.kwargs)


# A range of layers


class _ReachedEnd(BaseException):
    """Stops the model, and passes any `except Exception` in it."""


class _LastOutput(NamedTuple):
    """The output of a range. It is kept as a blob is, so that lifts carry it out of transforms."""

    value: Any


def rerun_range(
    findings: Findings,
    program: Program,
    patch: Mapping[str, Any],
    start: Found | None,
    end: Found | None,
    args: Args,
) -> Outcome:
    """The outcome of running from the call `start`, with `args` as its first inputs, to `end`.

    We know no graph of the layers: only the model's own code joins them. So the whole program runs
    again, and an observer steps in. Take `h = a(x); return d(c(b(h)) + h)`, from "b" to "c":

    1. `a` is not run. The observer returns its recorded output.
    2. `b` runs on `args` in place of `h`.
    3. `c` runs, and the observer keeps its output and raises `_ReachedEnd`. So `d` never runs.

    With no `end`, `d` would run too, and the skip connection would still add the recorded `h`.
    """
    for found in (start, end):
        if found and not _has_only_axes_of_members(found):
            raise ValueError(
                f"{printable(found.name) or 'This model'} ran under vmap or in a loop, and not as "
                "a part of an ensemble's members, so a range cannot be cut out there. Inspect one "
                "member, or use layers[name].forward()."
            )
    if start and end:
        assert start.call and end.call
        if end.call.span.stop <= start.call.span.start:
            raise ValueError(
                f"{printable(end.name)} is finished before {printable(start.name)} begins. "
                "Swap start and end."
            )
    replayer = _Replayer(findings, patch, start, end, args)
    with contextlib.suppress(_ReachedEnd):
        outcome = replayer.watch(findings.model, program)
        if end is None:
            return outcome
    for kept in replayer.found:
        if isinstance(kept, _LastOutput):
            return Outcome(output=kept.value, loss=None, losses={})
    raise ValueError(
        f"With these inputs the model never calls {printable(end.name if end else '')}. "
        "Name a layer that it does call as end=."
    )


def _has_only_axes_of_members(found: Found) -> bool:
    """Whether each axis that the call has gained is a stack's, and not a `Lift`'s or a `vmap`'s."""
    assert found.call
    steps = [step for step in found.call.path if isinstance(step, MemberStep) and step.field]
    return found.vmap_shape == tuple(len(step.span) for step in steps)


def _inputs_of_member(start: Found, args: Args, path: KeyPath) -> Args:
    """The running member's share of the new inputs, by the rule of `_with_vmap_axes`."""
    assert start.call
    sizes = start.vmap_shape

    def row(array: Any) -> Any:
        if array.shape[: len(sizes)] != sizes:
            raise ValueError(
                f"The input of {printable(start.name)} is {describe(array)}, which has the rank of "
                f"all members' inputs, but not their first axes {sizes}. Give a row for each "
                "member, or one member's input for all to share."
            )
        return row_of_member(array, path)

    pairs = zip(map(_as_jax_input, args), (*start.call.args, *[None] * len(args)), strict=False)
    return tuple(split_arrays(_with_vmap_axes(new, old, sizes)).map(row) for new, old in pairs)


# Where a call runs: its JAX trace, and the sizes of the ensembles around it.
_Place = tuple[Any, tuple[int, ...]]


class _Replayer(Recorder):
    """The observer of `rerun_range`. It is a `Recorder` so that the patches still apply.

    It skips a call that ended before `start` only if the call is pure. Any other call runs again,
    because later layers may depend on its writes, or on how many keys it has drawn.

    No value can leave a transform in an exception. So within an ensemble, `_ReachedEnd` stops just
    the member, and is raised again once the ensemble has returned. Within any other transform, the
    model runs on until the transform is over.
    """

    def __init__(
        self,
        findings: Findings,
        patch: Mapping[str, Any],
        start: Found | None,
        end: Found | None,
        args: Args,
    ) -> None:
        super().__init__(patch, only=[])
        self.start = start
        self.end = end.name if end else None
        self.args = args
        self.has_ended = False
        self.callers: list[tuple[Draft, _Place]] = []  # the calls in progress
        self.catchers: list[_Place] = [(get_opaque_trace_state(), ())]  # of `_ReachedEnd`
        # For each call to skip: its output, and the names of the calls within it.
        self.skipped: dict[str, tuple[Any, list[str]]] = {}
        start_position = start.position if start else 0
        for found in findings.found:
            call = found.call
            if call and call.is_pure and not found.vmap_shape and call.span.stop <= start_position:
                inner_names = findings.names[call.span.start + 1 : call.span.stop]
                self.skipped[found.name] = found.data, inner_names

    def call(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        place = get_opaque_trace_state(), ensemble_sizes(draft.path)
        catches = self._may_return_nothing(draft)
        self.callers.append((draft, place))
        if catches:
            self.catchers.append(place)
        try:
            output = super().call(draft, run, args, kwargs)
            if self.has_ended and place == self.catchers[-1]:
                raise _ReachedEnd
            return output
        except _ReachedEnd:
            if not catches:
                raise
            draft.scope.checks.clear()  # The member's own lifts are left unfinished on purpose.
            return None
        finally:
            self.callers.pop()
            if catches:
                self.catchers.pop()

    def _may_return_nothing(self, draft: Draft) -> bool:
        """Whether this is a member of an ensemble that does nothing with its members' outputs."""
        if not (self.callers and draft.path and isinstance(draft.path[-1], MemberStep)):
            return False
        holder, place = self.callers[-1]
        if holder.path != draft.path[:-1] or place != self.catchers[-1]:
            return False
        return members_of(holder.node) is not None and not holder.settings.hooks

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if name in self.skipped:
            output, inner_names = self.skipped[name]
            # We count the inner calls, so that a later call of the same layer keeps its name.
            self.call_counts.update(map(layer_of, inner_names))
            return split_arrays(output).merge()  # The model may change this copy's lists.
        if self.start and name == self.start.name:
            new = self.args
            if self.start.vmap_shape:
                new = _inputs_of_member(self.start, new, draft.path)
            args, kwargs = _merge_arguments(draft.node, args, kwargs, new, {})
        output = super().visit(name, draft, run, args, kwargs)
        if name == self.end:
            self.found.append(_LastOutput(copy_as_it_is(output)))
            self.has_ended = True
        return output
