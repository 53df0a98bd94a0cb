"""One run of `torch.export` on the replica of a model."""

import contextlib
import logging
import traceback
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)

from pytreenet._base import is_array, warn_user
from pytreenet.interop.importing.assignments import Assignments
from pytreenet.interop.importing.copying import torch_dtype
from pytreenet.interop.importing.draws import watching_draws
from pytreenet.interop.importing.gradients import capturing_gradients
from pytreenet.interop.importing.marks import Marks
from pytreenet.interop.importing.problems import Problem, line_in_frames, refusal
from pytreenet.interop.importing.replica import Replica
from pytreenet.interop.importing.stand_ins import Predictions, ShapesNeeded
from pytreenet.interop.importing.trees import leaves_of, map_leaves
from pytreenet.interop.importing.watching import BRANCHES_ON_DATA, READS_DATA, Watcher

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

    def call(tensors: list[Any]) -> list[Any]:
        remaining = iter(tensors)
        args, kwargs = map_leaves(
            lambda leaf: next(remaining) if is_array(leaf) else leaf, inputs, for_torch=True
        )
        with (
            watching_draws(replica.root, watcher.note_draw),
            watcher,
            capturing_gradients(marks),
            assignments.following(),
        ):
            output = getattr(replica.root, method)(*args, **kwargs)
            marks.add("result", output)
        return [leaf for leaf in leaves_of(output) if isinstance(leaf, torch.Tensor)]

    dynamic: list[dict[int, Any]] = [{} for _ in examples]
    for position, axis in free:
        dynamic[position][axis] = torch.export.Dim.AUTO
    try:
        with _undisturbed():
            exported = torch.export.export(
                _Wrapper(replica.root, call),
                (examples,),
                dynamic_shapes=(dynamic,) if free else None,
                strict=False,
            )
    except Exception as error:
        line = line_in_frames(traceback.extract_tb(error.__traceback__))
        if isinstance(error, GuardOnDataDependentSymNode):
            watcher.note(BRANCHES_ON_DATA, line)
        elif isinstance(error, _NEEDS_DATA):
            watcher.note(READS_DATA, line)
        if watcher.problems:  # After a guess, any other error may be the guess's doing.
            raise refusal(type(model).__name__, watcher.problems) from None
        error.add_note("PyTorch raised this while it ran the model on the inputs' shapes.")
        raise
    if assignments.lost:
        warn_user(
            f"{type(model).__name__} reads and then assigns {', '.join(assignments.lost[:5])} in "
            "forward. Each call of the imported model starts from the value at the import, which "
            "is right only for a cache. Keep state in a buffer of a fixed shape."
        )
    return Recording(exported, replica, marks, predictions, watcher.problems)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Capture alike whatever the caller's state is, and leave that state as it was."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # PyTorch logs each error that it is about to raise.
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        logging.disable(level)
