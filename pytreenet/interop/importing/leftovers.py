"""Undoing what a capture leaves behind, outside the replica and in its plain tensors.

The model's code runs on PyTorch's fake tensors. If it kept one in a global cache, then the user's
own module would get that fake from then on.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from pytreenet._fingerprints import package_of

_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict)


def namespaces_of(root: Any) -> list[Any]:
    """The model's classes, and the Python modules that define them, apart from PyTorch's own."""
    bases = {base for part in root.modules() for base in type(part).__mro__}
    classes = [cls for cls in bases if package_of(cls) not in ("torch", "builtins", "pytreenet")]
    files = {sys.modules.get(cls.__module__) for cls in classes} - {None}
    return [*classes, *files]


@contextlib.contextmanager
def leaving_no_fakes(root: Any) -> Iterator[None]:
    globals_before = [(space, dict(vars(space))) for space in namespaces_of(root)]
    values = [value for _, before in globals_before for value in before.values()]
    values += [value.__func__ for value in values if type(value) is staticmethod]
    functions = [
        (x, x.cache_info().misses) for x in values if type(x).__name__ == "_lru_cache_wrapper"
    ]
    containers = [(x, x.copy()) for x in values if type(x) in _CONTAINERS]
    try:
        yield
    finally:
        for function, misses in functions:
            if function.cache_info().misses != misses:
                function.cache_clear()
        for container, items in containers:
            if _holds_fake(container):
                container.clear()
                refill = container.update if isinstance(container, dict) else container.extend
                refill(items)
        for space, before in globals_before:
            for name, value in list(vars(space).items()):
                if value is not before.get(name) and _holds_fake(value):
                    delattr(space, name)
                    if name in before:
                        setattr(space, name, before[name])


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
