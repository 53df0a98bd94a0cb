"""One run of `torch.export` on the replica of a model."""

import contextlib
import io
import logging
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)

from pytreenet._base import KeyPath, is_array
from pytreenet.interop.importing.assignments import Assignments, Snapshot
from pytreenet.interop.importing.copying import torch_dtype
from pytreenet.interop.importing.draws import watching_draws
from pytreenet.interop.importing.gradients import capturing_gradients
from pytreenet.interop.importing.leftovers import (
    GlobalCaches,
    keeping_plain_tensors,
    namespaces_of,
)
from pytreenet.interop.importing.marks import Marks
from pytreenet.interop.importing.problems import Problem, line_of_error, refusal
from pytreenet.interop.importing.replica import Replica
from pytreenet.interop.importing.semantics import EagerSemantics
from pytreenet.interop.importing.stand_ins import Predictions, ShapesNeeded
from pytreenet.interop.importing.trees import leaves_of, map_leaves
from pytreenet.interop.importing.watching import BRANCHES_ON_DATA, READS_DATA, WRITES_INPUT, Watcher

Shapes = tuple[tuple[int, ...], ...]
Axis = tuple[int, int]  # which of the inputs, and which of its axes

_NEEDS_DATA = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    PendingUnbackedSymbolNotFound,
)


class Recording(NamedTuple):
    exported: Any
    replica: Replica
    marks: Marks
    predictions: Predictions
    problems: list[Problem]
    lost_state: list[KeyPath]


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """What `torch.export` sees: a module from a flat list of tensors to a flat list of them."""

    def __init__(self, model: Any, call: Any) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, tensors: list[Any]) -> Any:
        return self.call(tensors)


def record(
    model: Any, method: str, inputs: Any, shapes: Shapes, free: Collection[Axis]
) -> Recording:
    """Capture `model.method` on inputs of these shapes. The axes in `free` stay symbolic."""
    predictions = Predictions()
    while True:
        try:
            return _record_once(model, method, inputs, shapes, free, predictions)
        except ShapesNeeded as request:
            stand_in, its_inputs = request.args
        stand_in.shapes_for(its_inputs)
        predictions.guesses.clear()


def _record_once(
    model: Any,
    method: str,
    inputs: Any,
    shapes: Shapes,
    free: Collection[Axis],
    predictions: Predictions,
) -> Recording:
    with torch.inference_mode(False):
        replica, marks = Replica(model, predictions), Marks()
        arrays = [leaf for leaf in leaves_of(inputs) if is_array(leaf)]
        examples = [
            torch.empty(shape, dtype=torch_dtype(array.dtype), device="cpu")
            for shape, array in zip(shapes, arrays, strict=True)
        ]
    for layer in replica.layers:
        if layer.module is not replica.root:
            marks.watch(layer)
    watcher, assignments = Watcher(marks, replica.weights), Assignments(replica.root)
    caches = GlobalCaches(replica.root)

    def call(tensors: list[Any]) -> list[Any]:
        remaining = iter(tensors)
        args, kwargs = map_leaves(
            lambda leaf: next(remaining) if is_array(leaf) else leaf, inputs, for_torch=True
        )
        marks.note_settings()
        given = Snapshot(arguments := (args, kwargs))
        with (
            watching_draws(replica.root, watcher.note_draw),
            mock.patch.object(torch, "manual_seed", watcher.note_seed),
            _symbolic_len(replica.root),
            caches,
            EagerSemantics(),
            watcher,
            capturing_gradients(marks),
            assignments.following(),
        ):
            output = getattr(replica.root, method)(*args, **kwargs)
        if given.differs_from(arguments):
            watcher.note(WRITES_INPUT, None)
        marks.add("result", (marks.with_paths(output), assignments.buffers))
        return [leaf for leaf in leaves_of(output) if isinstance(leaf, torch.Tensor)]

    dynamic: list[dict[int, Any]] = [{} for _ in examples]
    for position, axis in free:
        dynamic[position][axis] = torch.export.Dim.AUTO
    try:
        with _undisturbed(), keeping_plain_tensors(replica.root):
            exported = torch.export.export(
                _Wrapper(replica.root, call),
                (examples,),
                dynamic_shapes=(dynamic,) if free else None,
                strict=False,
            )
    except Exception as error:
        line = line_of_error(error)
        if isinstance(error, GuardOnDataDependentSymNode):
            watcher.note(BRANCHES_ON_DATA, line)
        elif isinstance(error, _NEEDS_DATA):
            watcher.note(READS_DATA, line)
        if watcher.problems:  # After a guess, any other error may be the guess's doing.
            raise refusal(type(model).__name__, watcher.problems) from None
        error.add_note("PyTorch raised this while it ran the model on the inputs' shapes.")
        raise
    finally:
        caches.clean()
    sources = {layer.path: layer.source for layer in replica.layers}
    for *path, name in assignments.attributes:
        if (source := sources.get(tuple(path))) is not None:
            source.assigned.add(str(name))
    return Recording(exported, replica, marks, predictions, watcher.problems, assignments.lost)


@contextlib.contextmanager
def _symbolic_len(root: Any) -> Iterator[None]:
    """In the model's files, let `len(x)` be `x.shape[0]`. Python's own would fix that size."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)

    with contextlib.ExitStack() as patches:
        for space in namespaces_of(root):
            if not isinstance(space, type) and "len" not in vars(space):
                patches.enter_context(mock.patch.object(space, "len", length, create=True))
        yield


def _is_said_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Capture alike whatever the caller's state is, and leave that state as it was."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # PyTorch logs each error that it is about to raise.
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),  # It prints the graph that an error ends.
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            # A distribution checks its arguments' values, unless this is off.
            mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
            # A transformer looks at its mask's values, only to find out if it may skip the mask.
            mock.patch.object(
                torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_causal
            ),
        ):
            yield
    finally:
        logging.disable(level)
