"""The observer that `inspect` and `summary` share. It gives each call of a layer its name."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

from pytreenet._base import KeyPath, dotted, take_row
from pytreenet.core import Draft, MemberStep, Mode, Module, Run, View, draft_of, running, shown_path

T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Observer:
    """Names each call by its layer's path, and hands the call to `visit`, which a subclass writes.

    The first call of the layer "fc" is named "fc", and the second "fc#1". The model itself is "".
    The core uses `found`, `unrolls`, `call`, `record` and `enters`: see `core/drafts.py`.
    """

    view: View  # how paths become names
    unrolls: bool  # whether a scan must run its blocks one by one

    def __init__(self) -> None:
        self.found: list[Any] = []  # the kept values, which a lift carries out of its transform
        self.names: list[str] = []  # every name given so far, in order
        self.call_counts = collections.Counter[str]()  # by the layer's name
        self.depth = 0  # how many named calls are in progress

    def watch(self, model: Module, program: Callable[[Any], T]) -> T:
        """Return `program(draft of the model)`, run under this observer. Its writes are dropped."""
        with running(model, Mode.STEP, None) as draft:
            draft_of(draft).scope.observer = self
            return program(draft)

    def enters(self, draft: Draft) -> bool:
        return True

    def record(self, draft: Draft, name: str, value: Any, used: bool) -> Any:
        return value

    def call(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        is_member = bool(draft.path) and isinstance(draft.path[-1], MemberStep)
        model_calls_itself = self.depth > 0 and not draft.path
        if is_member or model_calls_itself:  # A name would only repeat the caller's output.
            return run(args, kwargs)
        args, kwargs = self.before_call(draft, args, kwargs)
        self.depth += 1
        try:
            return self.visit(self.new_name(draft.path), draft, run, args, kwargs)
        finally:
            self.depth -= 1

    def before_call(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the inputs for the call to use. This runs before the call gets its name."""
        return args, kwargs

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """Return the output of the call `name`, which `run(args, kwargs)` computes."""
        raise NotImplementedError

    def layer_name(self, path: KeyPath) -> str:
        return dotted(shown_path(path, self.view))

    def new_name(self, path: KeyPath) -> str:
        """Count one more call of the layer at `path`, and return that call's name."""
        layer = self.layer_name(path)
        earlier_calls = self.call_counts[layer]
        self.call_counts[layer] += 1
        self.names.append(f"{layer}#{earlier_calls}" if earlier_calls else layer)
        return self.names[-1]


def layer_of(call_name: str) -> str:
    """The name of the layer that a call belongs to: "fc" for "fc#1"."""
    layer, mark, number = call_name.rpartition("#")
    return layer if mark and number.isdigit() else call_name


def ensemble_sizes(path: KeyPath) -> tuple[int, ...]:
    """The size of each ensemble that the layer at `path` is running in, the outermost first."""
    return tuple(len(step.span) for step in path if isinstance(step, MemberStep))


def row_of_member(array: Any, path: KeyPath) -> Any:
    """The row of `array` for the member that is running at `path`, or all of it if none is."""
    for step in path:
        if isinstance(step, MemberStep):
            array = take_row(array, step.position)
    return array
