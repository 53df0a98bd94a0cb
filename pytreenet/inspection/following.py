"""Running a model on real values, and handing each layer's call to a function as it finishes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pytreenet.core import Draft, Module, Run, View
from pytreenet.inspection.observer import Args, Kwargs, Observer


class FinishedCall(NamedTuple):
    path: str  # the layer's name, as `inspect` shows it
    caller: str | None  # the path of the layer that called it
    training: bool
    inputs: tuple[Args, Kwargs]
    output: Any
    has_drawn: bool  # whether it, or a layer within it, took a random key


def follow_calls(
    model: Module, args: Args, kwargs: Kwargs, on_finish: Callable[[FinishedCall], Any]
) -> None:
    """Call the model, and drop what it writes. `on_finish` returns the output to go on with.

    A scan runs block by block. Inside any other transform, the values are tracers.
    """
    _Follower(on_finish).watch(model, lambda draft: draft(*args, **kwargs))


class _Follower(Observer):
    view, unrolls = View.BLOBS, True

    def __init__(self, on_finish: Callable[[FinishedCall], Any]) -> None:
        super().__init__()
        self.on_finish = on_finish
        self.caller: str | None = None

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        path, caller = self.layer_name(draft.path), self.caller
        draws = draft.scope.streams[-1].log if draft.scope.streams else []
        draws_before, self.caller = len(draws), path
        try:
            output = run(args, kwargs)
        finally:
            self.caller = caller
        training, has_drawn = draft.settings.training, len(draws) > draws_before
        return self.on_finish(
            FinishedCall(path, caller, training, (args, kwargs), output, has_drawn)
        )
