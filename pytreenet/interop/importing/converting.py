"""From a PyTorch model to a tree of our modules, with its arrays, ties, modes and frozen flags."""

import glob
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from pytreenet import nn
from pytreenet._base import KeyPath, describe, dotted, is_array, printable, to_jax, warn_user
from pytreenet.core import Buffer, Module, Parameter, editing, tie, walk_nodes
from pytreenet.interop.importing.copying import own_tensors, without_weights
from pytreenet.interop.importing.imported import Imported, class_for
from pytreenet.interop.importing.modes import modes_of
from pytreenet.interop.importing.source import origin_of, own_attributes, source_of
from pytreenet.interop.importing.stock import is_exactly, twin_of
from pytreenet.interop.importing.trees import leaves_of, map_leaves

_LARGEST_EXACT = 2**24  # float32 holds every whole number up to this one.


def import_model(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _check_model(module)
    _check_shared_memory(module)
    if _is_all_stock(module):
        model = _convert_stock(module)
    else:
        model = _convert(module, without_weights(module, "meta"), ())
    with editing(model) as model:
        for alias, source in _ties(module):
            tie(model, alias, source)
        modes = modes_of(module)
        for path, part in walk_nodes(model):
            part.training = modes.get(dotted(path), module.training)
    if differing := model.state_dict().keys() ^ module.state_dict().keys():
        warn_user(
            f"{type(module).__name__} changes its own state_dict, and the import's differs from it "
            f"in {', '.join(sorted(differing)[:5])}. Move weights with strict=False."
        )
    _try_out(model, args, kwargs)
    return model


def _check_model(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        fix = "Construct it first." if isinstance(module, type) else "Wrap it in one."
        raise TypeError(f"from_torch takes a torch.nn.Module, not {describe(module)}. {fix}")
    for path, part in module.named_modules():
        name = printable(path or type(module).__name__)
        if isinstance(part, torch.jit.ScriptModule):
            raise TypeError(f"{name} is TorchScript. Pass the module from which it was made.")
        if "_orig_mod" in part._modules or getattr(part, "_compiled_call_impl", None):
            raise TypeError(f"{name} is compiled. Pass the module as it was before torch.compile.")
        if part._backward_hooks or part._backward_pre_hooks:
            raise NotImplementedError(
                f"{name} has a backward hook, which an import would lose. Remove it, and register "
                "it on the imported model."
            )
        for key, tensor in own_tensors(part):
            if torch.nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name}.{key} is still lazy. Call the module once in PyTorch.")
            if tensor is not None and tensor.is_meta:
                raise ValueError(f"{name}.{key} is on the meta device. Load its weights first.")
            if tensor is not None and tensor.layout != torch.strided:
                raise ValueError(f"{name}.{key} is sparse. Make it dense, with to_dense().")
            if tensor is not None and tensor._backward_hooks:
                raise NotImplementedError(
                    f"{name}.{key} has a hook on its gradient, which an import would lose. Remove "
                    "it, and change the gradient with an optax rule."
                )


def _check_shared_memory(module: Any) -> None:
    """Refuse two parameters that are tied through their memory, since we would untie them."""
    names: dict[int, str] = {}
    for name, tensor in module.named_parameters():
        if tensor.numel() and (first := names.setdefault(tensor.data_ptr(), name)) != name:
            raise NotImplementedError(
                f"{printable(first)} and {printable(name)} are two parameters that share their "
                "memory. Use one parameter in both places, and take any view of it in forward."
            )


def _is_all_stock(module: Any) -> bool:
    """Whether the model is only PyTorch's own layers in a row, and so needs none of its code."""
    if is_exactly(module, torch.nn.Sequential):
        children = module._modules.items()
        return all(not hasattr(Module, name) and _is_all_stock(child) for name, child in children)
    return twin_of(module) is not None


def _convert_stock(module: Any) -> Any:
    if type(module) is not torch.nn.Sequential:
        return _with_weights(twin_of(module), module)
    children = module._modules.items()
    return nn.Sequential({name: _convert_stock(child) for name, child in children})


def _with_weights(twin: Any, layer: Any) -> Any:
    if not layer.state_dict():
        return twin
    twin = twin.load_state_dict(layer.state_dict(), assign=True)
    parameters = layer.named_parameters(remove_duplicate=False)
    frozen = [glob.escape(name) for name, tensor in parameters if not tensor.requires_grad]
    return twin.requires_grad_(False, at=frozen) if frozen else twin


def _convert(module: Any, copy: Any, path: KeyPath) -> Any:
    """Our module for `module`. `copy` is the same module without its weights."""
    if module is None:
        return None
    if (twin := twin_of(module)) is not None:
        return _with_weights(twin, module)
    children = {
        name: _convert(child, copy._modules[name], (*path, name))
        for name, child in module._modules.items()
    }
    if is_exactly(module, torch.nn.ModuleList) and all(map(str.isdigit, children)):
        return nn.ModuleList(children.values())
    if is_exactly(module, torch.nn.ModuleDict):
        return nn.ModuleDict(children)
    cls = class_for(module)
    settings = {
        name: value
        for name, value in own_attributes(module).items()
        if _is_setting(value) and not name.startswith("_") and not hasattr(cls, name)
    }
    arrays = {name: _field(module, name, tensor, path) for name, tensor in own_tensors(module)}
    return cls(source_of(copy, _parts(children)), settings | arrays | children)


def _is_setting(value: Any) -> bool:
    """Whether an attribute is simple enough to be a static field, which `replace` can change."""
    items = value if type(value) in (list, tuple) and value else [value]
    return value is None or all(type(item) in (bool, int, float, str) for item in items)


def _parts(children: dict[Any, Any]) -> dict[KeyPath, Hashable]:
    """The origin of each submodule, also of those inside plain lists and dicts."""
    found: dict[KeyPath, Hashable] = {}
    for name, child in children.items():
        if type(child) in (nn.ModuleList, nn.ModuleDict):
            inner = _parts(dict(child.named_children()))
            found |= {(name, *path): origin for path, origin in inner.items()}
        elif child is not None:
            found[name,] = origin_of(child)
    return found


def _field(module: Any, name: str, tensor: Any, path: KeyPath) -> Any:
    """A parameter or a buffer, declared with its role."""
    if tensor is None:
        return None
    array = to_jax(tensor, dotted((*path, name)))
    if name in module._parameters:
        return Parameter(array, tensor.requires_grad)
    persistent = name not in module._non_persistent_buffers_set
    if (
        tensor.is_floating_point()
        or tensor.is_complex()
        or not _fits_floats(name, tensor, persistent)
    ):
        return Buffer(array, persistent)
    # `jax.grad` needs floating leaves, so masks and tables of positions are stored as float32.
    return Buffer(array.astype(jnp.float32), persistent, cast=False, export=array.dtype)


def _fits_floats(name: str, tensor: Any, persistent: bool) -> bool:
    """Whether float32 holds this integer buffer exactly, and will go on doing so.

    One number, or a stored buffer of equal ones, may be a counter that would outgrow float32.
    """
    if tensor.dtype == torch.bool or name == "num_batches_tracked":
        return True
    if tensor.numel() < 2 or (persistent and tensor.min() == tensor.max()):
        return False
    return int(tensor.long().abs().max()) <= _LARGEST_EXACT


def _ties(root: Any) -> list[tuple[str, str]]:
    """Each later path to a module or a tensor, with the first path to it."""
    first_paths: dict[int, str] = {}
    ties = []

    def visit(module: Any, prefix: str) -> None:
        for name, part in [*own_tensors(module), *module._modules.items()]:
            if part is None:
                continue
            if id(part) in first_paths:
                ties.append((prefix + name, first_paths[id(part)]))
                continue
            first_paths[id(part)] = prefix + name
            if isinstance(part, torch.nn.Module):
                visit(part, f"{prefix}{name}.")

    visit(root, "")
    return ties


def _try_out(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run the model on the example's shapes, so that whatever it cannot do is raised now."""
    if not args and not kwargs and not isinstance(model, Imported):
        return
    arrays = [to_jax(leaf, "The example") for leaf in leaves_of((args, kwargs)) if is_array(leaf)]

    def run(model: Any, arrays: list[Any]) -> None:
        remaining = iter(arrays)
        positional, named = map_leaves(
            lambda leaf: next(remaining) if is_array(leaf) else leaf, (args, kwargs)
        )
        _ = model.step(*positional, **named, rng=0)

    jax.eval_shape(run, model, arrays)
