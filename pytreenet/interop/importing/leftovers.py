"""Undoing what a capture leaves behind, outside the replica and in its plain tensors.

The model's code runs on PyTorch's fake tensors. If it kept one in a global cache, then the user's
own module would get that fake from then on.
"""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from pytreenet._fingerprints import package_of
from pytreenet.interop.importing.problems import frames_of_the_model

_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict)


def namespaces_of(root: Any) -> list[Any]:
    """The model's classes, and the Python modules that define them, apart from PyTorch's own."""
    bases = {base for part in root.modules() for base in type(part).__mro__}
    classes = [cls for cls in bases if package_of(cls) not in ("torch", "builtins", "pytreenet")]
    files = {sys.modules.get(cls.__module__) for cls in classes} - {None}
    return [*classes, *files]


class GlobalCaches(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes the globals of each file that runs an operator, and later takes the fakes out."""

    def __init__(self, root: Any) -> None:
        super().__init__()
        self._code: set[types.CodeType | None] = set()
        self._before: dict[int, tuple[Any, dict[str, Any]]] = {}  # by the id of a namespace
        self._containers: list[tuple[Any, Any]] = []
        for space in namespaces_of(root):
            self._note(space if isinstance(space, type) else vars(space))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for frame, _ in frames_of_the_model():
                self._code.add(frame.f_code)
                self._note(frame.f_globals)
        return function(*args, **(kwargs or {}))

    def _note(self, space: Any) -> None:
        """`space` is a class, or the globals of a file."""
        if id(space) not in self._before:
            before = dict(vars(space) if isinstance(space, type) else space)
            self._before[id(space)] = space, before
            self._containers += [(x, x.copy()) for x in before.values() if type(x) in _CONTAINERS]

    def clean(self) -> None:
        for container, items in self._containers:
            if _holds_fake(container):
                container.clear()
                refill = container.update if isinstance(container, dict) else container.extend
                refill(items)
        for space, before in self._before.values():
            for name, value in dict(vars(space) if isinstance(space, type) else space).items():
                function: Any = value.__func__ if type(value) is staticmethod else value
                if type(function).__name__ == "_lru_cache_wrapper":
                    if getattr(function.__wrapped__, "__code__", None) in self._code:
                        function.cache_clear()
                elif value is not before.get(name) and _holds_fake(value):
                    put = (
                        functools.partial(setattr, space)
                        if isinstance(space, type)
                        else space.__setitem__
                    )
                    put(name, before.get(name))


def _holds_fake(value: Any, depth: int = 2) -> bool:
    if isinstance(value, dict | list | tuple) and depth:
        items = dict.values(value) if isinstance(value, dict) else value
        return any(_holds_fake(item, depth - 1) for item in items)
    return type(value) is FakeTensor


@contextlib.contextmanager
def keeping_plain_tensors(root: Any) -> Iterator[None]:
    """PyTorch really runs some writes to a plain tensor, and records them as well."""
    tensors = [x for part in root.modules() for x in vars(part).values() if type(x) is torch.Tensor]
    copies = [tensor.detach().clone() for tensor in tensors]
    yield
    for tensor, values in zip(tensors, copies, strict=True):
        tensor.detach().copy_(values)
