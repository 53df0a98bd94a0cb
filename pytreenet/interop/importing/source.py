"""The PyTorch code of an imported module, as a static value."""

import inspect
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from pytreenet._base import KeyPath, to_numpy
from pytreenet._fingerprints import CannotFreeze, fingerprint, freeze, package_of
from pytreenet.core import Module, fields_of
from pytreenet.interop.importing.copying import own_tensors

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))

_sources = weakref.WeakValueDictionary[Hashable, "Source"]()


class Source:
    """One PyTorch module without its weights, and the calls of it that have been captured.

    Modules that compute alike share one `Source`, as they are compared by identity. So two imports
    of one architecture have equal structures: they stack, and `jit` compiles them once.
    """

    def __init__(self, module: Any, parts: Mapping[KeyPath, Hashable]) -> None:
        self.module = module
        self.parts = dict(parts)  # the `origin_of` each submodule at the time of the import
        self.effects_of_train: dict[bool, Any] = {}
        self.assigned: set[str] = set()  # the plain attributes that `forward` has been seen to set
        self.captures: dict[Hashable, list[Any]] = {}
        self.examples: dict[tuple[int, ...], Any] = {}  # the latest shapes, by numbers of axes

    def __statics__(self) -> tuple[()]:
        """This tells the core that nothing in here can change what a model computes."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return source_of, (self.module, self.parts)

    def __deepcopy__(self, memo: object) -> "Source":
        return self


def source_of(module: Any, parts: Mapping[KeyPath, Hashable]) -> Source:
    key: Any = (type(module), _behaviour_of(module), tuple(parts.items()))
    return _sources.setdefault(key, Source(module, parts))


def own_attributes(module: Any) -> dict[str, Any]:
    """What the module's own code has assigned, apart from parameters, buffers and submodules."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _behaviour_of(module: Any) -> Hashable:
    """A summary of the module's settings, its hooks, its methods and the globals that they read."""
    attributes = {
        name: _contents(value) if isinstance(value, torch.Tensor) else value
        for name, value in own_attributes(module).items()
    }
    tensors = [(name, getattr(value, "dtype", None)) for name, value in own_tensors(module)]
    hooks = [*module._forward_pre_hooks.values(), None, *module._forward_hooks.values()]
    methods = [
        member
        for cls in type(module).__mro__
        if package_of(cls) not in ("torch", "transformers", "builtins")
        for member in vars(cls).values()
        if inspect.isfunction(member) and member.__name__ != "__init__"
    ]
    # A parent may read a mark that it has left on one of PyTorch's own layers.
    marks = [
        (path, name, value)
        for path, part in module.named_modules()
        if package_of(type(part)) == "torch"
        for name, value in own_attributes(part).items()
        if isinstance(value, int | float | str)
    ]
    code = (type(module), type(module).forward, *methods)
    try:
        return fingerprint((freeze([attributes, tensors, hooks, repr(marks)]), code)).key
    except CannotFreeze:
        return object()


def _contents(tensor: Any) -> Hashable:
    values = to_numpy(tensor, "A tensor attribute")
    return values.shape, str(values.dtype), values.tobytes()


def outline(module: Any, *, exact: bool) -> tuple[Any, ...]:
    """The classes, static values and shapes in one of our modules; if `exact`, also their state."""
    fields: list[Any] = []
    for key, slot, value in fields_of(module):
        if isinstance(value, Module):
            fields.append((key, outline(value, exact=exact)))
        elif slot.static:
            fields.append((key, slot.static))
        else:
            fields.append((key, (value.shape, (value.dtype, slot.role) if exact else None)))
    return type(module), module.training if exact else None, tuple(fields)


def origin_of(module: Any) -> Hashable:
    """What tells whether one of our modules is still the one that the import put in its place."""
    return getattr(module, "_source", None) or outline(module, exact=False)
