"""Following what a model's `forward` assigns to its own attributes, which `torch.export` drops."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from pytreenet.interop.importing.source import own_attributes

_ABSENT = object()
_NO_STATE = ("_output_capturing_hooks_installed",)  # transformers sets this at the first call.


class Assignments:
    """After `following`, `lost` names the attributes that should carry over to the next call."""

    def __init__(self, root: Any) -> None:
        self._modules = dict(root.named_modules())
        self.lost: list[str] = []

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        modules = self._modules.values()
        buffers = {id(module): dict(module._buffers) for module in modules}
        before = {id(module): _versions(module) for module in modules}
        read_first: set[tuple[int, str]] = set()

        def get(module: Any, name: str) -> Any:
            value = object.__getattribute__(module, "__dict__").get(name, _ABSENT)
            if _is_same(before.get(id(module), {}).get(name, (_ABSENT, 0)), _version(value)):
                read_first.add((id(module), name))
            return object.__getattribute__(module, name)

        with mock.patch.object(torch.nn.Module, "__getattribute__", get, create=True):
            yield
        for path, module in self._modules.items():
            lost = _write_back(module, buffers[id(module)])
            # An attribute that is only written, as a record for a plot is, changes no result.
            for name, version in _versions(module).items():
                has_changed = not _is_same(before[id(module)].get(name, (_ABSENT, 0)), version)
                if has_changed and (id(module), name) in read_first and name not in _NO_STATE:
                    lost.append(name)
            self.lost += [f"{path}.{name}".lstrip(".") for name in lost]


def _write_back(module: Any, old_buffers: dict[str, Any]) -> list[str]:
    """Turn `self.mean = new` into a write in place. Gives the buffers whose shapes forbid that."""
    lost = []
    for name, new in list(module._buffers.items()):
        old = old_buffers.get(name)
        if new is old:
            continue
        if old is None or new is None or old.shape != new.shape:
            lost.append(name)
        else:
            old.detach().copy_(new.detach())
        module._buffers[name] = old
    return lost


def _versions(module: Any) -> dict[str, tuple[Any, int]]:
    return {name: _version(value) for name, value in own_attributes(module).items()}


def _version(value: Any) -> tuple[Any, int]:
    """The value, and a number that changes when it is changed in place."""
    if isinstance(value, list | dict):
        return value, len(value)
    return value, 0


def _is_same(first: tuple[Any, int], second: tuple[Any, int]) -> bool:
    (old, old_count), (new, new_count) = first, second
    is_equal = type(old) in (int, float, str) and type(new) is type(old) and old == new
    return (old is new or is_equal) and old_count == new_count
