"""Running a recorded layer, or a range of them, again."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import compute_dtype, is_array, to_jax
from pytreenet.core import (
    Draft,
    KeyStream,
    Mode,
    Partition,
    Run,
    Scope,
    split_arrays,
    split_distinct_arrays,
    thaw_at,
)
from pytreenet.inspection.observer import Args, Kwargs, base_of
from pytreenet.inspection.recorder import Call, Found, Recorder, argument_names
from pytreenet.inspection.trace import Findings, Outcome, Program


def alone(found: Found, args: Args, kwargs: Kwargs) -> Any:
    """The layer's output from the state and the keys that it had, for each member if it has any."""
    assert found.call
    call, leading = found.call, found.axes.shape
    args, kwargs = _replaced(call.module, (call.args, call.kwargs), args, kwargs)
    if leading:
        olds = [*call.args, *[None] * len(args)]
        args = tuple(_for_members(new, old, leading) for new, old in zip(args, olds, strict=False))
        kwargs = {k: _for_members(v, call.kwargs.get(k), leading) for k, v in kwargs.items()}

    def run(parcel: Partition) -> Partition:
        return split_arrays(_call(parcel.merge()[0]))

    for _ in leading:
        run = jax.vmap(run)
    call = call._replace(args=args, kwargs=kwargs)
    return run(split_distinct_arrays((call, found.axes))).merge()


def _replaced(
    module: Any, old: tuple[Args, Kwargs], args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """The recorded arguments, with these in their places. A mask that is not given again stays."""
    foreign = [is_array(arg) and not isinstance(arg, jax.Array) for arg in args]
    new = [to_jax(arg, "The input") if no else arg for arg, no in zip(args, foreign, strict=True)]
    names = argument_names(module, max(len(new), len(old[0])))
    kept = [kwargs.get(name, arg) for name, arg in zip(names, old[0], strict=False)][len(new) :]
    named = {k: v for k, v in old[1].items() if k not in names}
    return (*new, *kept), named | {k: v for k, v in kwargs.items() if k not in names[len(new) :]}


def _for_members(new: Any, old: Any, leading: tuple[int, ...]) -> Any:
    """An input with fewer axes than the recorded one is shared."""
    ranks = [array.ndim for array in split_arrays(old).arrays]
    parcel = split_arrays(new)

    def spread(array: Any, rank: int) -> Any:
        return array if array.ndim == rank else jnp.broadcast_to(array, leading + array.shape)

    return parcel.map(spread, [*ranks, *[-1] * len(parcel.arrays)][: len(parcel.arrays)])


def _call(call: Call) -> Any:
    with Scope(Mode.STEP) as scope, compute_dtype(call.autocast):
        if call.keys:
            scope.streams.append(KeyStream(call.keys.key, call.keys.path))
            scope.streams[0].counts.update(call.keys.counts)
        return thaw_at(call.module, scope, call.path, call.strays)(*call.args, **call.kwargs)


class Reached(BaseException):
    """Carries the last layer's output out, past any `except Exception` in the model."""


def again(
    findings: Findings,
    program: Program,
    patch: Mapping[str, Any],
    start: Found | None,
    end: Found | None,
    args: Args,
) -> Outcome:
    """The model's own code joins the layers, so any graph has a meaning for a range."""
    for each in (start, end):
        if each and each.axes.ndim:
            raise ValueError(
                f"{each.name or 'This model'} ran under vmap, where a range cannot be cut out. "
                "Inspect one member, or use layers[name].forward()."
            )
    if start and start.call and end and end.call and end.call.span.stop <= start.call.span.start:
        raise ValueError(f"{end.name} is finished before {start.name} begins. Swap start and end.")
    try:
        return _Replayer(findings, patch, start, end, args).watch(findings.model, program)  # type: ignore[no-any-return]
    except Reached as reached:
        return Outcome(reached.args[0], None, {})


class _Replayer(Recorder):
    """Hands back the recorded outputs of the layers before `start`, where that changes nothing."""

    def __init__(
        self,
        findings: Findings,
        patch: Mapping[str, Any],
        start: Found | None,
        end: Found | None,
        args: Args,
    ) -> None:
        super().__init__(patch, [])
        self.start, self.end = (each.name if each else None for each in (start, end))
        self.args, begins = args, start.call.span.start if start and start.call else 0
        self.earlier = {
            each.name: (each.data, findings.names[each.call.span.start + 1 : each.call.span.stop])
            for each in findings.found
            if each.call and each.call.pure and not each.axes.ndim
            if each.call.span.stop <= begins
        }

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if name in self.earlier:
            data, within = self.earlier[name]
            self.call_counts.update(map(base_of, within))
            return split_arrays(data).merge()
        if name == self.start:
            args, kwargs = _replaced(draft.node, (args, kwargs), self.args, {})
        output = super().visit(name, draft, run, args, kwargs)
        if name == self.end:
            raise Reached(output)
        return output
