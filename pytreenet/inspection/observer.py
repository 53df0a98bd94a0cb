"""The observer that `inspect` and `summary` share. It gives each call of a layer its name."""

import collections
from collections.abc import Callable
from typing import Any

from pytreenet._base import KeyPath, dotted
from pytreenet.core import Draft, MemberStep, Mode, Run, View, draft_of, running, shown_path

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Observer:
    """Names each call by its layer's path, and hands it to `visit`, which a subclass writes.

    The second call of the layer "fc" is "fc#1". The model itself is "".
    """

    view: View  # how paths become names
    unrolls: bool  # whether a scan must run its blocks one by one

    def __init__(self) -> None:
        self.found: list[Any] = []  # what must leave a transform as an output
        self.names: list[str] = []  # every name that has been given, in order
        self.call_counts = collections.Counter[str]()
        self.depth = 0  # how many named calls are in progress

    def watch(self, model: Any, program: Callable[[Any], Any]) -> Any:
        """`program(draft of the model)`, observed. Whatever state it writes is dropped."""
        with running(model, Mode.STEP, None) as draft:
            draft_of(draft).scope.observer = self
            return program(draft)

    def enters(self, draft: Draft) -> bool:
        return True

    def record(self, draft: Draft, name: str, value: Any, used: bool) -> Any:
        return value

    def call(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        # An ensemble's members, and a model that calls itself, would repeat their caller's output.
        is_member = bool(draft.path) and isinstance(draft.path[-1], MemberStep)
        if is_member or (self.depth and not draft.path):
            return run(args, kwargs)
        args, kwargs = self.before_call(draft, args, kwargs)
        self.depth += 1
        try:
            return self.visit(self.new_name(draft.path), draft, run, args, kwargs)
        finally:
            self.depth -= 1

    def before_call(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The inputs to go on with. This runs before the call gets its name."""
        return args, kwargs

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """The output of the call `name`, which `run(args, kwargs)` computes."""
        raise NotImplementedError

    def layer_name(self, path: KeyPath) -> str:
        return dotted(shown_path(path, self.view))

    def new_name(self, path: KeyPath) -> str:
        layer = self.layer_name(path)
        earlier = self.call_counts[layer]
        self.call_counts[layer] += 1
        self.names.append(f"{layer}#{earlier}" if earlier else layer)
        return self.names[-1]


def base_of(name: str) -> str:
    """The layer that a call's name belongs to: "fc" for "fc#1"."""
    stem, mark, number = name.rpartition("#")
    return stem if mark and number.isdigit() else name


def ensemble_sizes(path: KeyPath) -> tuple[int, ...]:
    """The size of each ensemble that the layer at `path` is running in, the outermost first."""
    return tuple(len(step.span) for step in path if isinstance(step, MemberStep))
