"""Following what a model's `forward` assigns to its own attributes, which `torch.export` drops."""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from pytreenet._base import KeyPath
from pytreenet.interop.importing.source import own_attributes

_ABSENT = object()
_NO_STATE = ("_output_capturing_hooks_installed",)  # transformers sets this at the first call.
_DEEPEST_SNAPSHOT = 3


class Snapshot:
    """What a value holds now, down to a few levels, so that we can tell whether it has changed."""

    def __init__(self, value: Any, depth: int = _DEEPEST_SNAPSHOT) -> None:
        self.value = value
        self.items = [Snapshot(item, depth - 1) for item in _items_of(value)] if depth else None

    def differs_from(self, value: Any) -> bool:
        if value is not self.value:
            is_number = type(value) is type(self.value) and isinstance(value, int | float | str)
            return not is_number or value != self.value
        if self.items is None:
            return False
        items = _items_of(value)
        pairs = zip(self.items, items, strict=False)
        return len(items) != len(self.items) or any(old.differs_from(new) for old, new in pairs)


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | collections.deque):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, torch.nn.Module | torch.Tensor | type | types.ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).values())


class Assignments:
    """What one call has assigned. Each attribute is named by its path from the root."""

    def __init__(self, root: Any) -> None:
        self._modules = {
            tuple(path.split(".")) if path else (): module for path, module in root.named_modules()
        }
        self.buffers: dict[KeyPath, Any] = {}  # the new value of each buffer that was assigned one
        self.attributes: list[KeyPath] = []  # the plain attributes that have changed
        self.lost: list[KeyPath] = []  # whatever should carry over to the next call, and cannot

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        buffers = {path: dict(module._buffers) for path, module in self._modules.items()}
        parameters = {path: dict(module._parameters) for path, module in self._modules.items()}
        before = {
            id(module): {name: Snapshot(value) for name, value in own_attributes(module).items()}
            for module in self._modules.values()
        }
        absent, read_first = Snapshot(_ABSENT), set()

        def get(module: Any, name: str) -> Any:
            value = object.__getattribute__(module, "__dict__").get(name, _ABSENT)
            if before.get(id(module), {}).get(name, absent).value is value:
                read_first.add((id(module), name))
            return object.__getattribute__(module, name)

        with mock.patch.object(torch.nn.Module, "__getattribute__", get, create=True):
            yield
        for path, module in self._modules.items():
            self._take_buffers(path, module, buffers[path])
            for name, tensor in module._parameters.items():
                if tensor is not parameters[path].get(name):
                    self.lost.append((*path, name))
            for name, value in own_attributes(module).items():
                if name in _NO_STATE or not before[id(module)].get(name, absent).differs_from(
                    value
                ):
                    continue
                self.attributes.append((*path, name))
                # An attribute that is only written, as a record for a plot is, changes no result.
                if (id(module), name) in read_first:
                    self.lost.append((*path, name))

    def _take_buffers(self, path: KeyPath, module: Any, old_buffers: dict[str, Any]) -> None:
        for name, new in list(module._buffers.items()):
            old = module._buffers[name] = old_buffers.get(name)
            if new is old:
                continue
            if _can_hold(old, new):
                self.buffers[(*path, name)] = new
            else:
                self.lost.append((*path, name))


def _can_hold(old: Any, new: Any) -> bool:
    if old is None or new is None:
        return False
    return bool(old.shape == new.shape and torch.can_cast(new.dtype, old.dtype))
