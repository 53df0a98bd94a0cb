"""Finding the capture that serves a call, or making one.

The first capture has the example's sizes. Other sizes are captured twice: with numbers, and with
symbols for the axes that differed. We keep the symbolic capture if the two do the same work.
PyTorch tells us under which conditions on the sizes its code takes that path, and a call that
breaks one of them gets a capture of its own.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Collection
from typing import Any

import torch

from pytreenet._base import is_array
from pytreenet.interop.importing.recording import Axis, Shapes, record
from pytreenet.interop.importing.sizes import Size, Sizes
from pytreenet.interop.importing.source import outline
from pytreenet.interop.importing.stand_ins import Predictions
from pytreenet.interop.importing.steps import Call, Operation, Program, Ref, refs_in, walk
from pytreenet.interop.importing.translating import translate
from pytreenet.interop.importing.trees import Opaque, leaves_of, structure_of

_MOST_KINDS_OF_CALL = 64

# PyTorch picks among these by the strides of a tensor, and that changes no value.
_RESHAPES = ("view", "_unsafe_view", "reshape", "clone", "contiguous", "alias")
_OFTEN_IDLE = ("slice", "expand", "narrow")

_capturing = threading.RLock()  # `torch.export` changes PyTorch's global state while it runs.


@dataclasses.dataclass
class Capture:
    program: Program
    example: Shapes
    symbols: dict[Axis, Any]
    conditions: dict[Any, str]  # each condition on the symbols, and the place that asked for it
    predictions: Predictions

    def sizes_for(self, shapes: Shapes) -> Sizes:
        return Sizes({symbol: shapes[at][axis] for (at, axis), symbol in self.symbols.items()})

    def broken_condition(self, shapes: Shapes, ask_layers: bool = True) -> str | None:
        """The place in PyTorch's code that would take another path for these shapes, if any."""
        sizes = self.sizes_for(shapes)
        for condition, place in self.conditions.items():
            if not sizes(Size(condition)):
                return place
        expected = tuple(tuple(map(sizes, ref.shape)) for ref in self.program.inputs)
        if expected != shapes:
            return "its code"
        return "a layer" if ask_layers and not self.predictions.hold_for(sizes) else None

    def serves(self, shapes: Shapes) -> bool:
        if shapes == self.example:
            return True
        # PyTorch takes it for granted that a symbolic size is at least 2.
        is_small = any(shapes[at][axis] < 2 for at, axis in self.symbols)
        return not is_small and self.broken_condition(shapes) is None

    def work(self, shapes: Shapes) -> list[Any]:
        """What the capture computes for these shapes, in a form that can be compared."""
        sizes = self.sizes_for(shapes)

        def numbers(tree: Any) -> list[Any]:
            leaves = leaves_of(tree)
            return [tuple(map(sizes, x.shape)) if isinstance(x, Ref) else sizes(x) for x in leaves]

        work = [numbers(self.program.inputs)]
        for step in walk(self.program.steps):
            if isinstance(step, Call):
                work.append([step.path, numbers((step.inputs, step.results))])
            elif isinstance(step, Operation):
                name, results = step.name.partition(".")[2].partition(".")[0], numbers(step.results)
                is_idle = name in _OFTEN_IDLE and results == numbers(refs_in(step.args)[:1])
                if name not in _RESHAPES and not is_idle:
                    work.append([name, numbers((step.args, step.kwargs)), results])
        return work


@dataclasses.dataclass
class Request:
    """One kind of call: a module as it is now, a method, and arguments of any sizes."""

    module: Any
    method: str
    inputs: Any

    def capture(self, shapes: Shapes, free: Collection[Axis] = ()) -> Capture:
        with _capturing:
            recording = record(self.module, self.method, self.inputs, shapes, free)
            program = translate(recording)
        nodes = recording.exported.graph.find_nodes(op="placeholder")
        tensors = [node.meta["val"] for node in nodes[len(nodes) - len(shapes) :]]
        sizes = {(at, axis): tensors[at].shape[axis] for at, axis in free}
        symbolic = {
            axis: size.node for axis, size in sizes.items() if isinstance(size, torch.SymInt)
        }
        symbols = {axis: node._expr for axis, node in symbolic.items() if node._expr.is_Symbol}
        conditions = _conditions(tensors[0].fake_mode.shape_env, symbols) if free else {}
        return Capture(program, shapes, symbols, conditions, recording.predictions)

    def known_captures(self) -> list[Capture]:
        """The list in which the captures for this kind of call are kept."""
        leaves = tuple(map(_described, leaves_of(self.inputs)))
        key = self.method, outline(self.module, exact=True), structure_of(self.inputs), leaves
        kinds = self.module._source.captures
        kinds[key] = kinds.pop(key, [])  # The kinds are in the order of their last use.
        if len(kinds) > _MOST_KINDS_OF_CALL:
            del kinds[next(iter(kinds))]
        return kinds[key]  # type: ignore[no-any-return]

    def capture_for(self, shapes: Shapes) -> Capture:
        captures = self.known_captures()
        for capture in captures:
            if capture.serves(shapes):
                return capture
        free = [
            (at, axis)
            for at, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if size > 1 and any(earlier.example[at][axis] != size for earlier in captures)
        ]
        capture = self.capture(shapes)
        if free:
            with contextlib.suppress(Exception):  # Some code runs only with sizes that are numbers.
                general = self.capture(shapes, free)
                # Code can tell a symbolic size from a number, as `isinstance(size, int)` does.
                if general.work(shapes) == capture.work(shapes):
                    capture = general
        captures.append(capture)
        return capture


def _conditions(environment: Any, symbols: dict[Axis, Any]) -> dict[Any, str]:
    known, found = set(symbols.values()), {}
    for guard in environment.guards:
        formula = (
            guard.expr if guard.expr.free_symbols <= known else environment.replace(guard.expr)
        )
        if not formula.free_symbols <= known:
            raise NotImplementedError(f"PyTorch's code asks for {formula}, at {guard.sloc}.")
        found[formula] = str(guard.sloc)
    for symbol in known:
        bounds = environment.var_to_range[symbol]
        found.setdefault(symbol >= bounds.lower, "its code")
        found.setdefault(symbol <= bounds.upper, "its code")
    return found


def _described(leaf: Any) -> tuple[Any, ...]:
    if is_array(leaf):
        return leaf.ndim, leaf.dtype
    if isinstance(leaf, Opaque):
        raise TypeError(
            f"An input is {leaf!r}, so this layer runs only as a part of the model that made that "
            "object. For a cache, pass use_cache=False to the model."
        )
    try:
        return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf, hash(leaf)
    except TypeError:
        raise TypeError(
            f"An imported model takes arrays and hashable values, not a {type(leaf).__name__}. "
            "Pass the arrays in it."
        ) from None
