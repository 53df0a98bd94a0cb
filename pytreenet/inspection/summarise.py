"""`summary`: what each layer gives and costs, from one trace on shapes.

Each call runs in a `jax.named_scope` of its own. So every equation in the jaxpr carries the marks
of the calls around it, and its FLOPs count towards each of those calls.
"""

import collections
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from pytreenet._base import describe, is_array, to_numpy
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
    split_arrays,
    walk_ties,
)
from pytreenet.inspection.costs import Costs, Summary
from pytreenet.inspection.flops import FlopCounter, inner_jaxprs
from pytreenet.inspection.observer import Args, Kwargs, Observer, ensemble_sizes
from pytreenet.inspection.sizes import Sizes
from pytreenet.kernels import use_backend

# This finds the numbers of the calls in an equation's name stack, such as "ptn_call_0/ptn_call_3".
_CALL_MARK = re.compile(r"ptn_call_(\d+)")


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
        model = _built_without_drawing(model, given.merge())
        with use_backend("jax"):  # A fused kernel would count a layer again in its neighbour.
            jaxpr = jax.make_jaxpr(run)(model, given)
    except Exception as error:
        _add_advice(error, inputs, kwargs)
        raise

    counter, sizes = FlopCounter(), Sizes(model)
    flops = _flops_by_call(jaxpr, counter)
    costs = [
        sizes.cost(name, row.class_name, row.depth, observer.outputs[name], flops[row.number])
        for name, row in observer.rows.items()
        if name in observer.outputs  # A call that raised has no output.
    ]
    total, *layers = sizes.with_uncalled_modules(costs)
    notes = [f"The body of {loop} is counted once." for loop in sorted(counter.counted_once)]
    if any(walk_ties(model)):
        notes.append("The totals count tied arrays once.")
    return Summary(total, Costs(layers), notes)


def _traceable(value: Any) -> Any:
    """An input as JAX can trace it. Another library's array, such as PyTorch's, is converted."""
    if is_array(value) and not isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return to_numpy(value, "The input")
    return value


def _built_without_drawing(model: Module, inputs: Inputs) -> Any:
    """The model with its lazy layers built, and a shape for each array that `init` would draw."""
    with editing(model) as model:
        build_lazy_layers(model, inputs)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, Undrawn) else x,
        model,
        is_leaf=lambda x: isinstance(x, Undrawn),
    )


def _add_advice(error: Exception, inputs: Args, kwargs: Kwargs) -> None:
    """Add a note to the error if it looks like one of the usual mistakes with `summary`."""
    if not inputs and not kwargs:
        error.add_note("summary runs the model on its inputs: use ptn.summary(model, x).")
    for given in inputs:
        if isinstance(given, tuple | list) and given and all(type(n) is int for n in given):
            shape = f"jax.ShapeDtypeStruct({tuple(given)}, jnp.float32)"
            error.add_note(f"If {given} is a shape, give summary {shape}.")
            return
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
        self.ensemble_sizes: tuple[int, ...] = ()  # those around the call in progress
        # If the call in progress is a scan's, this has the layers that its block last called.
        self.called_by_block: dict[str, list[str]] = {}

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
        block = self.layer_name(draft.path)
        self.call_counts.subtract(self.called_by_block.get(block, ()))
        counts_before = self.call_counts.copy()
        try:
            return super().call(draft, run, args, kwargs)
        finally:
            self.called_by_block[block] = list((self.call_counts - counts_before).elements())

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if name not in self.rows:
            self.rows[name] = _Row(len(self.rows), type(draft.node).__name__, self.depth - 1)
        outer_blocks, self.called_by_block = self.called_by_block, {}
        try:
            with jax.named_scope(f"ptn_call_{self.rows[name].number}"):
                output = run(args, kwargs)
        finally:
            self.called_by_block = outer_blocks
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
    jaxpr: Any, counter: FlopCounter, outer_calls: frozenset[int] = frozenset()
) -> collections.Counter[int]:
    """The FLOPs of each call in the jaxpr, by the call's number.

    The calls inside a scan are marked only in the scan's body, so this goes into that body too, and
    multiplies by the scan's length. The `outer_calls` have already counted all of this jaxpr.
    """
    flops_by_call = collections.Counter[int]()
    for equation in jaxpr.eqns:
        flops = counter.of_equation(equation)
        if not flops:
            continue
        calls = set(map(int, _CALL_MARK.findall(str(equation.source_info.name_stack))))
        for number in calls - outer_calls:
            flops_by_call[number] += flops
        for body, repeats in inner_jaxprs(equation):
            for number, inner_flops in _flops_by_call(body, counter, outer_calls | calls).items():
                flops_by_call[number] += repeats * inner_flops
    return flops_by_call
