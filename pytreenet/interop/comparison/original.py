"""Running the PyTorch module, keeping each layer's values, and leaving no trace in it."""

import collections
import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_array
from pytreenet.extend import Module
from pytreenet.interop.comparison.arrays import arrays_in, items_of, only_arrays


class TorchCall(NamedTuple):
    """One call of a layer. Its arrays are copies, which no later in-place operation can reach."""

    inputs: list[np.ndarray]
    output: Any  # as `only_arrays` gives it
    training: bool
    has_drawn: bool


class Original(NamedTuple):
    calls: dict[str, list[TorchCall]]  # by path, in the order in which the first ones finished
    first_paths: dict[str, str]  # A shared layer has several paths, and its calls have the first.
    state: dict[str, np.ndarray]


def require_torch_module(module: Any) -> Any:
    """The module to run, which is the plain one inside `torch.compile` or `DataParallel`."""
    try:
        import torch
    except ImportError:
        raise ImportError("compare needs PyTorch. Run: pip install torch") from None
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"compare takes a torch.nn.Module second, not {describe(module)}.")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise TypeError("TorchScript hides its layers' calls. Pass the module before scripting.")
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError("The PyTorch module has a lazy layer with no weights yet. Call it once.")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return require_torch_module(module.module)
    return require_torch_module(module._orig_mod) if hasattr(module, "_orig_mod") else module


def map_inputs(function: Callable[[Any], Any], value: Any) -> Any:
    """The arguments with `function` applied to each array in their containers."""
    if is_array(value):
        return function(value)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping | Module)
    if is_record or isinstance(value, types.SimpleNamespace | collections.UserDict):
        # These keep their class, since a model may read `batch.ids`. A `UserDict`, such as a
        # tokenizer's result, has its items in the attribute `data`.
        is_dict = isinstance(value, collections.UserDict)
        fields = {"data": dict(value)} if is_dict else items_of(value)
        record = copy.copy(value)
        for name, item in map_inputs(function, fields).items():
            object.__setattr__(record, name, item)
        return record
    if isinstance(value, Mapping):
        return {key: map_inputs(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_inputs(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def run_original(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Original:
    import torch

    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
    is_double = any(tensor.dtype == torch.float64 for tensor in module.parameters())
    as_tensor = functools.partial(_as_tensor, device=device, keeps_float64=is_double)
    calls = collections.defaultdict[str, list[TorchCall]](list)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(_without_fast_path())
        stack.enter_context(_attributes_restored(module))
        state = module.state_dict()
        state = {name: _as_numpy(value) for name, value in state.items() if is_array(value)}
        for path, layer in module.named_modules():
            _watch(layer, path, calls, stack)
        # The module runs on copies of its tensors, since a norm changes its own in place.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        torch.func.functional_call(module, copies, *map_inputs(as_tensor, (args, kwargs)))
    firsts = {id(layer): path for path, layer in module.named_modules()}
    every_path = module.named_modules(remove_duplicate=False)
    return Original(dict(calls), {path: firsts[id(layer)] for path, layer in every_path}, state)


def _watch(layer: Any, path: str, calls: Any, stack: contextlib.ExitStack) -> None:
    """Add each call of the layer to `calls`, until `stack` is closed."""
    import torch

    begun = []  # A layer may call itself.

    def before(_: Any, args: Any, kwargs: Any) -> None:
        begun.append((arrays_in(only_arrays((args, kwargs), _as_numpy)), torch.get_rng_state()))

    def after(_: Any, args: Any, output: Any) -> None:
        inputs, rng_state = begun.pop()
        has_drawn = not torch.equal(rng_state, torch.get_rng_state())
        output = only_arrays(output, _as_numpy, takes_floats=True)
        calls[path].append(TorchCall(inputs, output, layer.training, has_drawn))

    stack.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
    stack.enter_context(layer.register_forward_hook(after))


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    """On its fast path, PyTorch's transformer passes nested tensors and zeroes the padding."""
    import torch

    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextlib.contextmanager
def _attributes_restored(module: Any) -> Iterator[None]:
    """Undo what `forward` does to each layer's attributes, and to the lists and dicts in them."""
    places = [vars(layer) for layer in module.modules()]
    places += [v for each in places for v in each.values() if isinstance(v, list | dict | set)]
    kinds = (list, dict, set, collections.OrderedDict)
    saved = [(place, copy.copy(place)) for place in places if type(place) in kinds]
    try:
        _copy_plain_tensors([place for place, _ in saved], module)
        yield
    finally:
        for place, contents in saved:
            place.clear()
            refill = place.extend if isinstance(place, list) else place.update
            refill(contents)


def _copy_plain_tensors(places: list[Any], module: Any) -> None:
    """Put a copy in place of each tensor that is no parameter or buffer, such as a cache."""
    import torch

    copies = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    for place in places:
        entries = place.items() if isinstance(place, dict) else enumerate(place)
        for key, value in list(entries):
            if isinstance(value, torch.Tensor) and not isinstance(place, set):
                if id(value) not in copies:
                    copies[id(value)] = value.clone()
                place[key] = copies[id(value)]


def _as_tensor(array: Any, device: Any, keeps_float64: bool) -> Any:
    """A copy of an input for PyTorch, which wants its integers in 64 bits."""
    import torch

    if isinstance(array, torch.Tensor):
        return array.detach().clone()
    values = np.array(array)
    if values.dtype == jnp.bfloat16:
        return torch.tensor(values.astype(np.float32), dtype=torch.bfloat16, device=device)
    if values.dtype == np.int32:
        values = values.astype(np.int64)
    if values.dtype.kind in "fc" and not keeps_float64:
        values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    return torch.tensor(values, device=device)


def _as_numpy(tensor: Any) -> np.ndarray:
    import torch

    if not isinstance(tensor, torch.Tensor):
        return np.array(tensor)
    tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        return np.array(tensor.float().numpy(force=True), jnp.bfloat16)
    return np.array(tensor.numpy(force=True))
