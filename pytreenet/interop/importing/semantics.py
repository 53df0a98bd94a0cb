"""What PyTorch does when it runs a model, and `torch.export` records wrongly or not at all."""

from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils import _pytree as pytree

from pytreenet.interop.importing.problems import current_line

_DATA, _REQUIRES_GRAD = torch._C.TensorBase.data, torch._C.TensorBase.requires_grad
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout")


class EagerSemantics(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rewrites each such call into ones that the graph holds, and notes each node's line."""

    def __init__(self) -> None:
        super().__init__()
        # By the id of a tensor: the tensor, which keeps that id in use, and what stands for it now.
        self._replaced: dict[int, tuple[Any, Any]] = {}
        self._data_of: dict[int, list[Any]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        name, attribute = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if name == "requires_grad_" or (name == "__set__" and attribute is _REQUIRES_GRAD):
            self._set_trains(args[0], *args[1:], **kwargs)
            return function(*args, **kwargs)
        if self._replaced and name != "__get__":
            args, kwargs = pytree.tree_map(self._current, (args, kwargs))
        notes = {"line": current_line(), "is_inference": torch.is_inference_mode_enabled()}
        with preserve_node_meta(), annotate(notes):
            if attribute is _DATA:
                return self._get_data(*args) if name == "__get__" else self._set_data(*args)
            if args and name in _DROPOUTS and _is_idle(*args, **kwargs):
                return args[0]
            return function(*args, **kwargs)

    def _current(self, value: Any) -> Any:
        return self._replaced[id(value)][1] if id(value) in self._replaced else value

    def _set_trains(self, tensor: Any, requires_grad: bool = True) -> None:
        """`forward` may freeze a layer for one call, as the losses of a GAN do."""
        if requires_grad:
            self._replaced.pop(id(tensor), None)
        else:
            self._replaced[id(tensor)] = tensor, tensor.detach()

    def _get_data(self, tensor: Any) -> Any:
        data = tensor.detach()
        self._data_of.setdefault(id(tensor), []).append(data)
        return data

    def _set_data(self, tensor: Any, new: Any) -> None:
        """After `old = w.data; w.data = new`, the tensor `old` still has the old values."""
        if tensor.shape != new.shape:
            raise NotImplementedError("Assigning .data cannot change a shape. Use a new tensor.")
        for old in self._data_of.pop(id(tensor), []):
            if old is not new:
                self._replaced[id(old)] = old, old.clone()
        tensor.detach().copy_(new.detach())


def _is_idle(input: Any, p: Any = 0.5, train: Any = True, *_: Any, **options: Any) -> bool:
    """A dropout that drops nothing returns its input itself, so a later write reaches both."""
    is_on = options.get("training", train)
    return is_on is False or (isinstance(p, int | float) and p == 0)
