"""Our twin of one of PyTorch's own layers."""

import inspect
from typing import Any

import torch

from pytreenet import nn
from pytreenet.interop.importing.copying import own_tensors

# A class with such a word in its name is a container, or ours differs from it on purpose.
_NO_TWIN = [
    "Sequential",
    "Module",
    "Parameter",
    "Dropout2d",
    "Fractional",
    "Lazy",
    "Loss",
    "Sync",
    "Transformer",
]

# PyTorch's layers do not keep these arguments, or do not have them.
_NOT_KEPT = ("device", "dtype", "min_value", "max_value", "axis_name", "weight_init", "bias_init")


def has_own_behaviour(module: Any) -> bool:
    """Whether this instance does more than its class does."""
    return bool(module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module))


def is_exactly(module: Any, cls: type) -> bool:
    """Whether the module is a `cls` that has no subclass, hook or tensor of its own."""
    has_tensors = any(True for _ in own_tensors(module))
    return type(module) is cls and not has_own_behaviour(module) and not has_tensors


def twin_of(layer: Any) -> Any:
    """Our layer of the same name and arguments, not yet drawn, or None if there is none."""
    name = type(layer).__name__
    is_stock = getattr(torch.nn, name, None) is type(layer) and name in nn.__all__
    if not is_stock or any(word in name for word in _NO_TWIN):
        return None
    if any(map(has_own_behaviour, layer.modules())) or getattr(layer, "max_norm", None):
        return None
    if getattr(layer, "dim", 0) is None:  # This softmax guesses its axis.
        return None
    try:
        twin = getattr(nn, name)(**_arguments_of(layer))
    except (AttributeError, TypeError, ValueError, NotImplementedError):
        return None  # The layer does not keep one of its arguments, or ours refuses one.
    return twin if _shapes(twin) == _shapes(layer) else None


def _arguments_of(layer: Any) -> dict[str, Any]:
    """The constructor's arguments, which PyTorch's layers keep as attributes of the same names."""
    known = {}
    if isinstance(layer, torch.nn.MultiheadAttention):
        known = {"bias": layer.in_proj_bias is not None, "add_bias_kv": layer.bias_k is not None}
    elif "bias" in layer._parameters:
        known = {"bias": layer.bias is not None}
    parameters = inspect.signature(getattr(nn, type(layer).__name__)).parameters.values()
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name not in _NOT_KEPT
        if not parameter.name.startswith("_")
    ]
    return {name: known[name] if name in known else getattr(layer, name) for name in names}


def _shapes(layer: Any) -> dict[str, tuple[int, ...]]:
    arrays = [
        *layer.named_parameters(remove_duplicate=False),
        *layer.named_buffers(remove_duplicate=False),
    ]
    return {name: tuple(array.shape) for name, array in arrays}
