"""The modules that run PyTorch's code. Each takes the name of the class that it came from."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch

from pytreenet import nn
from pytreenet._base import as_array, is_array, warn_if_discarded
from pytreenet._fingerprints import freeze
from pytreenet.core import Mode, Module, Static, assign, draft_of, editing, fields_of, read, running
from pytreenet.interop.importing.captures import Request
from pytreenet.interop.importing.free_sizes import capture_with_free_sizes
from pytreenet.interop.importing.modes import set_modes
from pytreenet.interop.importing.running import Run, claim_call
from pytreenet.interop.importing.sizes import is_free
from pytreenet.interop.importing.source import Source, own_attributes
from pytreenet.interop.importing.trees import Opaque, leaves_of, map_leaves


class Imported(Module):
    """A module from `from_torch`. Its fields are the original's arrays, submodules and settings."""

    def __init__(self, source: Source, fields: Mapping[str, Any]) -> None:
        # `assign` also takes a submodule that is named as one of our methods is, such as `step`.
        for name, value in {"_source": Static(source), **fields}.items():
            assign(draft_of(self), name, value)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        continuation = claim_call(self, (args, kwargs))
        return continuation() if continuation else _run_alone(self, "__call__", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """A field, or else one of the original's other methods or attributes, such as `config`."""
        if not name.startswith("_") and name in self._source.assigned:
            raise AttributeError(
                f"{type(self).__name__}.{name} is assigned by PyTorch's forward, and an imported "
                "model keeps only parameters and buffers. Return it from forward."
            )
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("_") or hasattr(torch.nn.Module, name):
                raise
            original = self._source.module
            if inspect.isfunction(inspect.getattr_static(type(original), name, None)):
                return _method(self, name)
            value = own_attributes(original).get(name, self)
            if value is self or isinstance(value, torch.Tensor) or callable(value):
                raise
            return freeze(value)


def _run_alone(module: Any, method: str, args: Any, kwargs: Any) -> Any:
    """Run a call that is no part of a parent's capture."""
    inputs = map_leaves(lambda leaf: as_array(leaf) if is_array(leaf) else leaf, (args, kwargs))
    arrays = [leaf for leaf in leaves_of(inputs) if is_array(leaf)]
    shapes, request = tuple(array.shape for array in arrays), Request(module, method, inputs)
    if any(is_free(size) for shape in shapes for size in shape):
        capture = capture_with_free_sizes(request, shapes)
    else:
        capture = request.capture_for(shapes)
        module._source.examples[tuple(map(len, shapes))] = shapes
    return Run(module, capture.program, capture.sizes_for(shapes)).start(arrays)


def _method(module: Imported, name: str) -> Callable[..., Any]:
    def method(*args: Any, rng: Any = None, **kwargs: Any) -> Any:
        with running(module, Mode.CALL, rng) as draft:
            result = _run_alone(draft, name, args, kwargs)
        if result is None or isinstance(result, Opaque):
            raise TypeError(
                f"{type(module).__name__}.{name} gives no arrays, and a method cannot change an "
                "imported model. Call it before from_torch, or use replace or requires_grad_."
            )
        return result

    return method


class ImportedSequential(Imported, nn.Sequential, init=False):
    """A `Sequential`, or a subclass of it. A slice of this is a plain `nn.Sequential`."""


class ImportedList(Imported, nn.ModuleList, init=False):
    """A `ParameterList`, or a subclass of `ModuleList`."""


class ImportedDict(Imported, init=False):
    """A `ParameterDict`, or a subclass of `ModuleDict`."""

    def keys(self) -> list[Any]:
        return [key for key, slot, _ in fields_of(self) if not slot.static]

    def values(self) -> list[Any]:
        return [self[key] for key in self.keys()]

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, self[key]) for key in self.keys()]

    def __getitem__(self, key: str) -> Any:
        return read(self, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())


def _train_as_the_original(self: Self, mode: bool = True) -> Self:  # type: ignore[misc]
    """The model in the modes that the original's own `train` gives to its submodules."""
    with editing(Module.train(self, mode)) as copy:
        draft_of(copy).scope.owner = copy  # so that its mutators work in place
        set_modes(copy, mode)
    warn_if_discarded("train")
    return copy


_BASES: dict[str, Any] = {
    cls.__name__: cls for cls in (Imported, ImportedSequential, ImportedList, ImportedDict)
}


def class_for(module: Any) -> Any:
    """The class of the module that stands for one of PyTorch's."""
    base = Imported
    if isinstance(module, torch.nn.Sequential):
        base = ImportedSequential
    elif isinstance(module, torch.nn.ModuleList | torch.nn.ParameterList):
        base = ImportedList
    elif isinstance(module, torch.nn.ModuleDict | torch.nn.ParameterDict):
        base = ImportedDict
    modes = "Plain" if type(module).train is torch.nn.Module.train else "OwnModes"
    return _named_class(f"{base.__name__}_{modes}_{type(module).__name__}")


@functools.cache
def _named_class(full_name: str) -> Any:
    base, modes, name = full_name.split("_", 2)
    members: dict[str, Any] = {"__module__": __name__, "__qualname__": full_name}
    if modes == "OwnModes":
        members["train"] = _train_as_the_original
    return type(_BASES[base])(name, (_BASES[base],), members, init=False)


def __getattr__(name: str) -> Any:
    """A pickle names a class by its full name, from which we make the class again."""
    if name.partition("_")[0] not in _BASES or name.count("_") < 2:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _named_class(name)
