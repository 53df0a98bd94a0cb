"""A PyTorch model that has the structure which an imported model has now.

Since the import, a user may have changed modes, dtypes and settings, or put in layers that PyTorch
has never seen. The replica follows all that, so its capture has no outdated size in it.
"""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import torch

from pytreenet import nn
from pytreenet._base import KeyPath
from pytreenet.core import Entry, Module, draft_of, fields_of, snapshot
from pytreenet.interop.importing.copying import blank_like, torch_dtype, without_weights
from pytreenet.interop.importing.source import Source, origin_of
from pytreenet.interop.importing.stand_ins import Predictions, StandIn, stand_in_for

_CONTAINERS: dict[type, Any] = {
    nn.ModuleList: torch.nn.ModuleList,
    nn.ModuleDict: torch.nn.ModuleDict,
    nn.Sequential: torch.nn.Sequential,
}


class Layer(NamedTuple):
    """One module of a replica that can be called."""

    module: Any
    path: KeyPath
    source: Source | None  # None if our own code, and not PyTorch's, computes it


def is_computed(layer: Any, key: Hashable) -> bool:
    """Whether a property stands in front of the field, as for the weight of an adapted layer."""
    return isinstance(getattr(type(layer), str(key), None), property)


def _computed_entry(layer: Any, name: str) -> Entry:
    """An entry with the shape and the dtype that the property gives."""
    shape = jax.eval_shape(lambda frozen: getattr(frozen, name), snapshot(layer))
    return Entry(draft_of(layer).entries[name].slot, shape)


class Replica:
    def __init__(self, model: Any, predictions: Predictions) -> None:
        self.layers: list[Layer] = []
        self._predictions = predictions
        # By its memory, the path of each blank weight, or None if the model no longer has it.
        self.weights: dict[Any, KeyPath | None] = {}
        self._tensors: dict[Any, Any] = {}  # by the entry that holds our array
        self._claimed: set[int] = set()
        self.root = self._build(model, None, (), {})

    def _build(
        self, ours: Any, theirs: Any, path: KeyPath, origins: Mapping[KeyPath, Hashable]
    ) -> Any:
        """The PyTorch module for `ours`. `theirs` is what the parent's copy has in that place.

        `origins` tells what the import put at each path, so we know whether `theirs` still fits.
        """
        source = getattr(ours, "_source", None)
        is_container = type(ours) in _CONTAINERS
        was_imported = isinstance(ours, Module) and theirs is not None and not is_container
        is_unchanged = was_imported and origins.get(path) == origin_of(ours)
        if id(theirs) in self._claimed:  # Each path to a tied module gets its own copy.
            theirs = self._fresh_copy(theirs)
        if source is not None:
            module = theirs if is_unchanged else self._fresh_copy(source.module)
            origins = {(*path, *inner): origin for inner, origin in source.parts.items()}
        elif is_container:
            fits = type(theirs) is _CONTAINERS[type(ours)]
            module = theirs if fits else _CONTAINERS[type(ours)]()
        elif is_unchanged and not isinstance(theirs, torch.nn.RNNBase):
            module = theirs  # A recurrent layer would fix the length of its input.
        else:
            module = stand_in_for(ours, path, self._predictions)
        self._claimed.add(id(module))
        if type(ours) not in (nn.ModuleList, nn.ModuleDict):
            self.layers.append(Layer(module, path, source))
        if isinstance(ours, Module):
            module.training = ours.training
            self._copy_fields(ours, module, path, origins, is_stock=source is None)
        return module

    def _fresh_copy(self, original: Any) -> Any:
        module = without_weights(original, "cpu")
        for tensor in (*module.parameters(), *module.buffers()):
            self.weights[tensor.untyped_storage()] = None
        return module

    def _copy_fields(
        self,
        ours: Any,
        module: Any,
        path: KeyPath,
        origins: Mapping[KeyPath, Hashable],
        is_stock: bool,
    ) -> None:
        old_children, children = module._modules, {}
        keeps_settings = is_stock and not isinstance(module, StandIn)
        for key, slot, value in fields_of(ours):
            name = str(key)
            is_layer = callable(value) and (name in old_children or type(ours) in _CONTAINERS)
            if isinstance(value, Module) or is_layer:
                children[name] = self._build(value, old_children.get(name), (*path, key), origins)
            elif is_computed(ours, key):
                tensor = self._put_tensor(module, name, _computed_entry(ours, name))
                self.weights[tensor.untyped_storage()] = (*path, key)
            elif not slot.static:
                if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
                    continue
                tensor = self._put_tensor(module, name, draft_of(ours).entry(key))
                self.weights[tensor.untyped_storage()] = (*path, key)
            elif name in old_children:
                children[name] = None
            elif name in module._parameters or name in module._buffers:
                setattr(module, name, None)
            elif not keeps_settings and name != "_source":
                vars(module)[name] = copy.deepcopy(value) if isinstance(value, list) else value
        old_children.clear()
        old_children.update(children)

    def _put_tensor(self, module: Any, name: str, entry: Any) -> Any:
        array, role = entry.value, entry.slot.role
        table = module._buffers if role.buffer else module._parameters
        if entry in self._tensors:  # The array is tied to one that has a tensor already.
            table[name] = self._tensors[entry]
            return table[name]
        old = table.get(name)
        dtype = torch_dtype(role.export or array.dtype)
        if old is not None and not old.is_floating_point() and not dtype.is_floating_point:
            dtype = old.dtype if old.dtype in (torch.int32, torch.int64) else dtype
        shape = [size or 0 for size in array.shape]  # A lazy layer has None among its sizes.
        fits = old is not None and old.dtype == dtype and list(old.shape) == shape
        if not fits or id(old) in self._claimed:
            like = torch.empty(0) if role.buffer else torch.nn.Parameter(torch.empty(0))
            table[name] = blank_like(like, "cpu", shape, dtype)
        self._claimed.add(id(table[name]))
        if not role.buffer and dtype.is_floating_point:
            table[name].requires_grad = not role.frozen
        self._tensors[entry] = table[name]
        return table[name]
