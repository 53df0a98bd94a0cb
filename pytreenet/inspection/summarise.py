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

from pytreenet._base import describe, dotted, is_array, is_inexact, to_numpy
from pytreenet.core import (
    BlockIndex,
    BlockStep,
    Draft,
    Inputs,
    Module,
    Partition,
    Resumable,
    Run,
    Undrawn,
    View,
    build_lazy_layers,
    copy_as_it_is,
    editing,
    number_leaves,
    own_arrays,
    shown_modules,
    split_arrays,
    walk_arrays,
    walk_ties,
)
from pytreenet.inspection import flops
from pytreenet.inspection.costs import Cost, Costs, Summary
from pytreenet.inspection.observer import Args, Kwargs, Observer, base_of, ensemble_sizes
from pytreenet.kernels import use_backend

_MARK = re.compile(r"ptn_call_(\d+)")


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
    if isinstance(model, Resumable):
        raise TypeError("summary takes a model. For a trainer, pass trainer.model.")
    kwargs.pop("rng", None)
    keywords = {name: _traceable(value) for name, value in kwargs.items()}
    given = split_arrays((tuple(map(_traceable, inputs)), keywords))
    observer = _ShapeObserver()

    def run(model: Module, given: Partition) -> None:
        args, kwargs = given.merge()
        observer.watch(model, lambda draft: draft(*args, **kwargs, rng=0))

    try:
        model = _as_shapes(model, given.merge())
        with use_backend("jax"):  # A fused kernel would count a layer again in its neighbour.
            jaxpr = jax.make_jaxpr(run)(model, given)
    except Exception as error:
        _advise(error, inputs, kwargs)
        raise
    counter = flops.Counter()
    counts = _flops_by_call(jaxpr, counter)
    holdings = _Holdings(model)
    rows = [
        holdings.cost(name, row.class_name, row.depth, observer.outputs[name], counts[row.number])
        for name, row in observer.rows.items()
        if name in observer.outputs  # A call that raised has no output.
    ]
    total, *layers = _with_uncalled(rows, holdings)
    notes = [f"The body of {what} is counted once." for what in sorted(counter.repeats)]
    if any(walk_ties(model)):
        notes.append("The totals count tied arrays once.")
    return Summary(total, Costs(layers), notes)


def _traceable(value: Any) -> Any:
    foreign = is_array(value) and not isinstance(
        value, jax.Array | jax.ShapeDtypeStruct | np.ndarray
    )
    return to_numpy(value, "The input") if foreign else value


def _as_shapes(model: Module, inputs: Inputs) -> Any:
    """The model with its lazy layers built, and a shape for each array that `init` would draw."""
    with editing(model) as model:
        build_lazy_layers(model, inputs)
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


class _Row(NamedTuple):
    """What is known of a call when it begins."""

    number: int  # the number in the name of its `jax.named_scope`
    class_name: str
    depth: int


class _ShapeObserver(Observer):
    """Notes the shapes of each call's output, and marks the call's equations in the jaxpr.

    All blocks of a scan share one set of rows, such as "body.*.fc". A scan may trace its block more
    than once, as it does under autocast. Each trace must give the same names, and not "fc#1", so
    the observer forgets the calls of one trace before the next begins.
    """

    view, unrolls = View.SUMMARY, False

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, _Row] = {}
        self.outputs: dict[str, Any] = {}
        self.calls_in_progress: list[str] = []
        self.ensemble_sizes: tuple[int, ...] = ()  # those around the call in progress
        # The layers that a block's last trace called, by the scan's call and the block's name.
        self.called_by_block: dict[tuple[str, str], list[str]] = {}

    def call(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        # A layer that is tied to one outside the ensemble has a path that shows no ensemble.
        outer_sizes = self.ensemble_sizes
        self.ensemble_sizes = max(ensemble_sizes(draft.path), outer_sizes, key=len)
        try:
            if draft.path and isinstance(draft.path[-1], BlockStep | BlockIndex):
                return self._call_block(draft, run, args, kwargs)
            return super().call(draft, run, args, kwargs)
        finally:
            self.ensemble_sizes = outer_sizes

    def _call_block(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        block = self.calls_in_progress[-1], self.layer_name(draft.path)
        self.call_counts.subtract(self.called_by_block.get(block, ()))
        counts_before = self.call_counts.copy()
        try:
            return super().call(draft, run, args, kwargs)
        finally:
            self.called_by_block[block] = list((self.call_counts - counts_before).elements())

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if name not in self.rows:
            self.rows[name] = _Row(len(self.rows), type(draft.node).__name__, self.depth - 1)
        self.calls_in_progress.append(name)
        try:
            with jax.named_scope(f"ptn_call_{self.rows[name].number}"):
                output = run(args, kwargs)
        finally:
            self.calls_in_progress.pop()
        if name not in self.outputs:
            self.outputs[name] = split_arrays(copy_as_it_is(output)).map(self._shape_of)
        return output

    def _shape_of(self, array: Any) -> jax.ShapeDtypeStruct:
        """The array's shape and type, with a first axis for each ensemble around the call."""
        traced = jax.typeof(array)
        # From inside an ensemble we cannot see how the members' axis is sharded.
        knows_sharding = not traced.sharding.mesh.empty and not self.ensemble_sizes
        return jax.ShapeDtypeStruct(
            self.ensemble_sizes + traced.shape,
            traced.dtype,
            sharding=traced.sharding if knows_sharding else None,
            weak_type=traced.weak_type,
        )


def _flops_by_call(
    jaxpr: Any, counter: flops.Counter, counted: frozenset[int] = frozenset()
) -> collections.Counter[int]:
    """The FLOPs of each call, by its number. The calls in `counted` lie around this whole jaxpr."""
    counts = collections.Counter[int]()
    for equation in jaxpr.eqns:
        if count := counter.of_equation(equation):
            around = {int(n) for n in _MARK.findall(str(equation.source_info.name_stack))}
            counts.update(dict.fromkeys(around - counted, count))
            for body, times in counter.bodies(equation):
                inner = _flops_by_call(body, counter, counted | around)
                counts.update({number: times * each for number, each in inner.items()})
    return counts


@dataclasses.dataclass
class _Holding:
    kind: str
    parent: str
    arrays: set[int]  # the positions of all the leaves at or beneath the module


class _Holdings:
    """The arrays of each module, under the name that its calls have."""

    def __init__(self, model: Module) -> None:
        numbered = number_leaves(model)
        self.arrays = jax.tree.leaves(model)
        self.roles = {position: role for _, role, position in walk_arrays(numbered)}
        aliases = {alias for alias, _ in walk_ties(model)}
        self.modules: dict[str, _Holding] = {}
        by_stored_path: dict[Any, set[int]] = {}
        for module in shown_modules(numbered, View.SUMMARY):
            path = module.stored_path
            by_stored_path[path] = set()
            own = {position for _, _, position in own_arrays(module.node)}
            for length in range(len(path) + 1):
                by_stored_path.get(path[:length], set()).update(own)
            if path not in aliases:  # An alias is called by its source's name.
                kind, parent = type(module.node).__name__, dotted(module.parent_path)
                holding = _Holding(kind, parent, by_stored_path[path])
                self.modules.setdefault(dotted(module.path), holding)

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
