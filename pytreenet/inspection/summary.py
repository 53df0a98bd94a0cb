"""`summary`: what each layer gives and costs, from one trace on shapes.

Each call runs in a `jax.named_scope` of its own, which is how the jaxpr's equations are told apart.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pytreenet.core import initialising, walking
from pytreenet.core.arrays import describe, is_array, is_inexact, to_numpy
from pytreenet.core.crossing import Crossing
from pytreenet.core.drafts import Draft, Mode, Scope, thaw
from pytreenet.core.errors import dotted
from pytreenet.core.fields import Undrawn
from pytreenet.core.meshes import gathered
from pytreenet.core.module import Module
from pytreenet.core.observing import Run
from pytreenet.core.parcels import Parcel, pack
from pytreenet.core.randomness import Turn
from pytreenet.inspection import flops
from pytreenet.inspection.costs import Cost, Costs, Summary
from pytreenet.inspection.recorder import Args, Kwargs, base_of, name_of, observed
from pytreenet.kernels import use_backend
from pytreenet.nn.depth import Scan
from pytreenet.nn.ensemble import Ensemble

_MARK = re.compile(r"ptn_(call|sample)_(\d+)")


def summary(model: Module, /, *inputs: Any, **kwargs: Any) -> Summary:
    """Each layer's output shape, parameters, bytes and FLOPs in `model(*inputs, **kwargs)`.

    Nothing is computed or drawn: the model may be uninitialised or lazy, an input may be a
    `jax.ShapeDtypeStruct`, and no `rng=` is needed. FLOPs are two for each multiply-add of a matrix
    product or a convolution, for the whole batch, and nothing else counts.

    >>> model = nn.Sequential(nn.Dense(8), nn.ReLU(), nn.Dense(2))
    >>> summary = ptn.summary(model, jax.ShapeDtypeStruct((4, 3), jnp.float32))
    >>> summary.parameters, summary.flops, summary.layers["0"].output.shape
    (50, 320, (4, 8))
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary takes a model and then its inputs, not {describe(model)}.")
    if hasattr(type(model), "_resumable"):
        raise TypeError("summary takes a model. For a trainer, pass trainer.model.")
    kwargs.pop("rng", None)
    given = pack((tuple(map(_traceable, inputs)), {k: _traceable(v) for k, v in kwargs.items()}))
    watcher = _Watcher()

    def run(model: Module, given: Parcel) -> Parcel:
        args, kwargs = given.unpack()
        observed(model, lambda draft: draft(*args, **kwargs, rng=0), watcher)
        return pack(watcher.found)

    try:
        model = _as_shapes(model, given.unpack())
        with use_backend("jax"):  # or a layer would count again in the one that it is fused with
            jaxpr, outputs = jax.make_jaxpr(run, return_shape=True)(model, given)
    except Exception as error:
        _advise(error, inputs, kwargs)
        raise
    counter = flops.Counter()
    counts = _flops_by_call(jaxpr, counter)
    holdings = _Holdings(model)
    rows = [
        holdings.cost(call.name, call.kind, call.depth, output, counts[index])
        for index, output in sorted(outputs.unpack(), key=lambda pair: pair[0])
        for call in [watcher.calls[index]]
    ]
    total, *layers = _with_uncalled(rows, holdings)
    notes = [f"The body of {what} is counted once." for what in sorted(counter.repeats)]
    notes += ["The totals count tied arrays once."] * any(walking.ties(model))
    return Summary(total, Costs(layers), notes)


def _traceable(value: Any) -> Any:
    foreign = is_array(value) and not isinstance(
        value, jax.Array | jax.ShapeDtypeStruct | np.ndarray
    )
    return to_numpy(value, "The input") if foreign else value


def _as_shapes(model: Module, inputs: initialising.Inputs) -> Any:
    """The model with its lazy layers built, and a shape for each array that `init` would draw."""
    with Scope(Mode.EDIT) as scope:
        scope.owner = model = thaw(model, scope)
        initialising.build(model, inputs)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, Undrawn) else x,
        model,
        is_leaf=lambda x: isinstance(x, Undrawn),
    )


def _advise(error: Exception, inputs: Args, kwargs: Kwargs) -> None:
    if not inputs and not kwargs:
        error.add_note("summary runs the model on its inputs: use ptn.summary(model, x).")
    for given in inputs:
        if isinstance(given, tuple | list) and given and all(type(n) is int for n in given):
            shape = f"jax.ShapeDtypeStruct({tuple(given)}, jnp.float32)"
            return error.add_note(f"If {given} is a shape, give summary {shape}.")
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        error.add_note("summary has shapes and no values, as under jax.jit. Use ptn.inspect.")


class _Call(NamedTuple):
    name: str
    kind: str
    depth: int


class _Watcher:
    """The observer. `found` pairs a position in `calls` with that call's output."""

    def __init__(self) -> None:
        self.found: list[Any] = []
        self.calls: list[_Call] = []
        self.counts = collections.Counter[str]()
        self.depth = 0

    def enters(self, draft: Draft) -> bool:
        return not isinstance(draft.node, Scan)

    def record(self, draft: Draft, name: str, value: Any, used: bool) -> Any:
        return value

    def call(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        member = bool(draft.path) and isinstance(draft.path[-1], Turn)
        if member or (self.depth and not draft.path):  # these would repeat their parent's row
            return self._run(draft, run, args, kwargs)
        index, base = len(self.calls), name_of(draft.path)
        name = f"{base}#{self.counts[base]}" if self.counts[base] else base
        self.counts[base] += 1
        self.calls.append(_Call(name, type(draft.node).__name__, self.depth))
        self.depth += 1
        try:
            with jax.named_scope(f"ptn_call_{index}"):
                output = self._run(draft, run, args, kwargs)
        finally:
            self.depth -= 1
        self.found.append((index, pack(output, drafts=True).unpack()))
        return output

    def _run(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """No observer sees into a scan, so one of its blocks is run again, to stand for all."""
        scan = draft.node
        rewired = any(hook.when == "forward_pre" for hook in draft.settings.hooks)
        if type(scan).forward is not Scan.forward or rewired or not args:
            return run(args, kwargs)
        again, more = pack((args, kwargs)).unpack()  # with lists of its own
        output = run(args, kwargs)
        with jax.named_scope(f"ptn_sample_{scan.n}"):
            crossing = Crossing(scan.block)
            first = [gathered(array, 1)[0] for array in crossing.arrays]
            crossing.run(first, (*draft.path, "*"), lambda block: block(*again, **more), self)
        return output


def _flops_by_call(jaxpr: Any, counter: flops.Counter) -> collections.Counter[int]:
    """A sample of a scan counts for each of its blocks, and not for the calls around it."""
    counts = collections.Counter[int]()
    for equation in jaxpr.eqns:
        if count := counter.of_equation(equation):
            calls: set[int] = set()
            for kind, number in _MARK.findall(str(equation.source_info.name_stack)):
                if kind == "sample":
                    calls, count = set(), count * int(number)
                else:
                    calls.add(int(number))
            counts.update(dict.fromkeys(calls, count))
    return counts


@dataclasses.dataclass
class _Holding:
    kind: str
    parent: str
    arrays: set[int]  # the positions of all the leaves at or beneath the module


class _Holdings:
    """The arrays of each module, under the name that its calls have."""

    def __init__(self, model: Module) -> None:
        numbered = walking.numbered(model)
        self.arrays = jax.tree.leaves(model)
        self.roles = {index: role for _, role, index in walking.leaves(numbered)}
        self.aliases = {dotted(alias) for alias, _ in walking.ties(model)}
        self.modules: dict[str, _Holding] = {}
        self._walk(numbered, "", "", "")

    def _walk(self, node: Module, name: str, parent: str, stored: str) -> set[int]:
        arrays = {index for _, _, index in walking.own_leaves(node)}
        if stored not in self.aliases:  # an alias is called by its source's name
            self.modules.setdefault(name, _Holding(type(node).__name__, parent, arrays))
        for path, child in walking.children(node):
            step = "*" if isinstance(node, Scan) and path == ("block",) else dotted(path)
            step = "" if isinstance(node, Ensemble) and path == ("members",) else step
            arrays |= self._walk(child, _joined(name, step), name, _joined(stored, dotted(path)))
        return arrays

    def cost(self, name: str, kind: str, depth: int, output: Any, count: int | None) -> Cost:
        holding = self.modules.get(base_of(name))
        parameters = trainable = size = 0
        for index in holding.arrays if holding else ():
            array, role = self.arrays[index], self.roles[index]
            numbers = math.prod(array.shape)
            size += numbers * array.dtype.itemsize
            parameters += numbers * (not role.buffer)
            trainable += numbers * (not (role.buffer or role.frozen) and is_inexact(array))
        return Cost(name, kind, output, parameters, trainable, size, count, depth)


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _with_uncalled(rows: list[Cost], holdings: _Holdings) -> Iterator[Cost]:
    """A module that has arrays and is never called comes last among its caller's layers."""
    called = {base_of(row.name) for row in rows}
    reached: set[str] = set()  # called, or with a call beneath
    for name in called & holdings.modules.keys():
        while name not in reached:
            reached.add(name)
            name = holdings.modules[name].parent
    idle = collections.defaultdict[str, list[str]](list)
    for name, holding in holdings.modules.items():
        if name not in reached and holding.parent in reached and holding.arrays:
            caller = holding.parent
            while caller not in called:
                caller = holdings.modules[caller].parent
            idle[caller].append(name)

    def close(row: Cost) -> list[Cost]:
        kinds = {name: holdings.modules[name].kind for name in idle.get(row.name, ())}
        return [holdings.cost(n, kind, row._depth + 1, None, None) for n, kind in kinds.items()]

    unclosed: list[Cost] = []
    for row in rows:
        while unclosed and unclosed[-1]._depth >= row._depth:
            yield from close(unclosed.pop())
        unclosed.append(row)
        yield row
    while unclosed:
        yield from close(unclosed.pop())
