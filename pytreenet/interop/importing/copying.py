"""Copies of a PyTorch model that have no weights."""

import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from pytreenet._fingerprints import find_inside

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    """The module's parameters and then its buffers. Some of them may be None."""
    yield from module._parameters.items()
    yield from module._buffers.items()


def blank_like(tensor: Any, device: str, shape: Any = None, dtype: Any = None) -> Any:
    """A tensor of the same kind whose values nothing reads, so its memory is never touched."""
    shape = tensor.shape if shape is None else shape
    blank = torch.empty(tuple(shape), dtype=dtype or tensor.dtype, device=device)
    if isinstance(tensor, torch.nn.Parameter):
        can_train = blank.is_floating_point() or blank.is_complex()
        return torch.nn.Parameter(blank, tensor.requires_grad and can_train)
    return blank


def without_weights(module: Any, device: str) -> Any:
    """A deep copy of `module` with blank parameters and buffers on `device`."""
    copies: dict[int, Any] = {}
    for part in module.modules():
        for _, tensor in own_tensors(part):
            if tensor is not None and id(tensor) not in copies:
                copies[id(tensor)] = blank_like(tensor, device)
    memory_of_weights = {tensor.untyped_storage() for tensor in module.parameters()}
    for part in module.modules():
        for value in vars(part).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, torch.Tensor) and id(item) not in copies:
                    copies[id(item)] = _copy_of_plain_tensor(item, memory_of_weights)
                elif isinstance(item, torch.library.CustomOpDef | torch.Generator):
                    copies[id(item)] = item  # PyTorch cannot copy these.
    result = copy.deepcopy(module, copies)
    rebind = functools.partial(_rebound, copies=copies)
    for part in result.modules():
        for table in (vars(part), *(getattr(part, name) for name in _HOOK_TABLES)):
            table.update({name: _mapped(rebind, value) for name, value in table.items()})
    return result


def _copy_of_plain_tensor(tensor: Any, memory_of_weights: set[Any]) -> Any:
    """A view of a weight becomes a parameter of no module, which a capture then refuses to use."""
    values = tensor.detach().cpu().to_dense().clone()
    is_view = tensor.layout == torch.strided and tensor.untyped_storage() in memory_of_weights
    if (is_view or isinstance(tensor, torch.nn.Parameter)) and values.is_floating_point():
        return torch.nn.Parameter(values)
    return values


def _is_part_of_a_model(value: Any) -> bool:
    return isinstance(value, torch.nn.Module | torch.Tensor)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of the value, or of each item if it is a list, tuple or dict of functions."""
    items = value.values() if type(value) is dict else value
    if type(value) not in (list, tuple, dict) or types.FunctionType not in map(type, items):
        return function(value)
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value))


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    """The function with the copies in place of the modules and tensors that it has captured.

    `deepcopy` shares functions, so `lambda x: x * self.scale` would go on reading the original.
    """

    def was_copied(value: Any) -> bool:
        return id(value) in copies and _is_part_of_a_model(value)

    def rebind(value: Any) -> Any:
        if find_inside(value, was_copied) is None:
            return value
        is_function = isinstance(value, types.FunctionType)
        return _rebound(value, copies) if is_function else copy.deepcopy(value, copies)

    if not isinstance(function, types.FunctionType) or find_inside(function, was_copied) is None:
        return function
    if id(function) not in copies:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        new = types.FunctionType(function.__code__, function.__globals__, closure=cells)
        copies[id(function)] = functools.update_wrapper(new, function)
        del new.__wrapped__  # type: ignore[attr-defined]
        for cell, old in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = rebind(old.cell_contents)
        new.__defaults__, new.__kwdefaults__ = map(
            rebind, (function.__defaults__, function.__kwdefaults__)
        )
    return copies[id(function)]


def torch_dtype(dtype: Any) -> Any:
    """PyTorch's name for a dtype. JAX's default integer stands for PyTorch's, which is int64."""
    name = np.dtype(dtype).name
    return torch.int64 if name == "int32" else getattr(torch, name)


def jax_dtype(dtype: Any) -> Any:
    """The dtype in which JAX holds a tensor. It has 32 bits for 64, unless x64 is on."""
    name = str(dtype).removeprefix("torch.").replace("complex32", "complex64")
    return jax.dtypes.canonicalize_dtype(np.dtype(name))
