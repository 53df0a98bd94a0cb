"""Watching the model's Python, while it is captured, for what a graph cannot hold."""

import collections
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pytreenet.interop.importing.marks import Marks
from pytreenet.interop.importing.problems import Line, Problem, current_line

BRANCHES_ON_DATA = (
    "Python's control flow depends on a tensor's values",
    "Use torch.where or torch.cond.",
)
STRAY_WEIGHT = (
    "the code uses a weight that is no field of this model, or a stored view of a weight",
    "Keep layers in attributes or in a torch.nn.ModuleList, and take views in forward.",
)
READS_DATA = ("Python reads a tensor's values", "Keep the computation in tensors.")
WRITES_INPUT = ("forward changes a list or a dict that it was given", "Return the new items.")
_SEEDS = (
    "the code seeds a generator or names its own, and draws here come from rng=",
    "Use the global generator, and keep a fixed draw in a buffer.",
)
_DIFFERENTIATES = (
    "forward computes a gradient",
    "Import the network alone, and differentiate it with jax.grad.",
)
_TRANSFORMS = ("forward uses torch.vmap or torch.func", "Apply JAX's transform to the import.")
_REFUSED = {
    "register_hook": ("a hook changes a tensor's gradient", "Use a torch.autograd.Function."),
    "grad": _DIFFERENTIATES,
    "backward": _DIFFERENTIATES,
    "_pack_padded_sequence": (
        "a packed sequence has a shape that depends on its lengths",
        "Port that layer by hand: our recurrent layers take lengths=.",
    ),
}
_DRAWS = (
    "Python or NumPy draws a random number, which would be the same in every call",
    "Draw it with torch.rand.",
)

_DECISIONS = {"__bool__", "is_nonzero", "equal", "allclose"}
_NUMBERS = {"__int__": 1, "__index__": 1, "__float__": 1.0}
_WHEN_NEVER_DRAWN = {"lt": False, "le": False, "gt": True, "ge": True}
_MOST_REPEATS = 8


class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes each place where Python asks for a tensor's values, and answers with a guess.

    PyTorch would stop at the first. With the guess, the model runs on to the other places.
    """

    def __init__(self, marks: Marks, weights: Container[Any]) -> None:
        super().__init__()
        self.problems: list[Problem] = []
        self._marks, self._weights = marks, weights
        self._visits = collections.Counter[Line | None]()
        self._uniform: dict[int, Any] = {}  # the results of `torch.rand`, by id
        self._decided: dict[int, tuple[Any, bool]] = {}

    def note(self, cause_and_fix: tuple[str, str], line: Line | None) -> None:
        if not self._marks.is_in_our_layer:  # What PyTorch does in there is not used.
            self.problems.append(Problem(*cause_and_fix, self._marks.running[-1], line))

    def note_draw(self) -> None:
        line = current_line()
        if line is not None or not any(problem[:2] == _DRAWS for problem in self.problems):
            self.note(_DRAWS, line)

    def note_seed(self, seed: int) -> None:
        """This takes the place of `torch.manual_seed`."""
        self.note(_SEEDS, current_line())

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        if name == "__bool__" and id(args[0]) in self._decided:
            return self._decided[id(args[0])][1]
        if any(map(self._is_stray_weight, args)):
            self.note(STRAY_WEIGHT, current_line())
        if (kwargs or {}).get("generator") is not None:
            self.note(_SEEDS, current_line())
            kwargs = kwargs | {"generator": None}
        if torch._C._are_functorch_transforms_active():
            self.note(_TRANSFORMS, current_line())
        if name in _REFUSED:
            self.note(_REFUSED[name], current_line())
            return None  # The model may fail on this, and we then report what we have found.
        if name in ("numpy", "__array__"):
            self.note(READS_DATA, current_line())
            return np.ones([int(size) for size in args[0].shape], np.float32)
        try:
            result = function(*args, **(kwargs or {}))
        except (GuardOnDataDependentSymNode, DataDependentOutputException):
            if name not in _DECISIONS and name not in _NUMBERS:
                raise
            return self._guess(name)
        self._follow_draws(name, args, result)
        return result

    def _is_stray_weight(self, value: Any) -> bool:
        """Whether this is a real parameter, and so one that would never train."""
        is_real = type(value) is torch.nn.Parameter and value.requires_grad
        return is_real and value.untyped_storage() not in self._weights

    def _guess(self, name: str) -> Any:
        line = current_line()
        if name in _NUMBERS:
            self.note(READS_DATA, line)
            return _NUMBERS[name]
        self.note(BRANCHES_ON_DATA, line)
        self._visits[line] += 1
        if line is not None and line.text.startswith("assert"):
            return not line.text.startswith("assert not")
        return self._visits[line] % _MOST_REPEATS == 0  # The answer varies, so that a loop ends.

    def _follow_draws(self, name: str, args: Any, result: Any) -> None:
        """`if torch.rand([]) < rate` skips a layer in many models. It is decided if `rate` is 0."""
        if name == "rand":
            self._uniform[id(result)] = result
        comparison = name.strip("_")
        compares_draw = comparison in _WHEN_NEVER_DRAWN and id(args[0]) in self._uniform
        if compares_draw and isinstance(args[-1], int | float) and args[-1] <= 0:
            self._decided[id(result)] = result, _WHEN_NEVER_DRAWN[comparison]
