"""Marks in the graph that say where each layer's call starts and ends, and with which tensors.

`torch.export` gives one flat graph. So each layer calls an operator that does nothing, with the
tensors that it is given and again with those that it returns.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pytreenet._base import KeyPath, dotted, printable
from pytreenet.interop.importing.copying import own_tensors
from pytreenet.interop.importing.replica import Layer
from pytreenet.interop.importing.sizes import SYMBOLIC, depends_on_data
from pytreenet.interop.importing.source import own_attributes
from pytreenet.interop.importing.stand_ins import StandIn
from pytreenet.interop.importing.steps import Submodule
from pytreenet.interop.importing.trees import Opaque, is_plain, leaves_of, map_leaves

_library = torch.library.Library("pytreenet", "FRAGMENT")
_library.define("mark(Tensor[] tensors, int number) -> ()")
_library.impl("mark", lambda tensors, number: None, "CompositeExplicitAutograd")
MARK = torch.fx.node.has_side_effect(torch.ops.pytreenet.mark.default)


TENSOR = object()  # In a mark's tree, this stands for the next of its tensors.


class Mark(NamedTuple):
    event: str
    tree: Any
    layer: Layer | None


class Marks:
    """Puts marks into the graph that is being captured, and keeps what each one means."""

    def __init__(self) -> None:
        self.made: list[Mark] = []
        self.running: list[KeyPath] = [()]
        self._layers: dict[int, Submodule] = {}
        self._ours: list[Layer] = []
        self._settings: dict[KeyPath, Any] = {}
        self._is_hidden = self.is_in_our_layer = False

    def add(self, event: str, tree: Any, layer: Layer | None = None) -> None:
        tensors = [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]
        MARK(tensors, len(self.made))
        self.made.append(Mark(event, map_leaves(_described, tree), layer))

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Within the block, layers leave no marks."""
        before, self._is_hidden = self._is_hidden, True
        try:
            yield
        finally:
            self._is_hidden = before

    def _is_off(self) -> bool:
        """Inside `torch.cond` and `torch.vmap`, a layer counts as a part of its parent's code."""
        is_transformed = (
            torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active()
        )
        return is_transformed or self._is_hidden or self.is_in_our_layer

    def with_paths(self, tree: Any) -> Any:
        """The tree with each of the model's layers named by its path, as a getter returns them."""
        return map_leaves(lambda leaf: self._layers.get(id(leaf), leaf), tree)

    def watch(self, layer: Layer) -> None:
        self._layers[id(layer.module)] = Submodule(layer.path)
        if layer.source is None:
            self._ours.append(layer)
            layer.module.forward = self._marked_forward(layer)
        else:
            start, end = functools.partial(self._start, layer), functools.partial(self._end, layer)
            layer.module.register_forward_pre_hook(start, prepend=True, with_kwargs=True)
            layer.module.register_forward_hook(end, with_kwargs=True)

    def _start(self, layer: Layer, module: Any, args: Any, kwargs: Any) -> None:
        if not self._is_off():
            self.running.append(layer.path)
            self.add("call", (args, kwargs), layer)

    def _end(self, layer: Layer, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if self._is_off():
            return output
        output = _apart_from(output, (args, kwargs, [*module.parameters(), *module.buffers()]))
        self.add("return", output, layer)
        self.running.pop()
        return output

    def note_settings(self) -> None:
        """Call this once `torch.export` has put its own tensors into the layers."""
        self._settings = {layer.path: _settings_of(layer.module) for layer in self._ours}

    def _marked_forward(self, layer: Layer) -> Any:
        """The `forward` of a layer that our own code computes, so only its results matter."""
        module, forward = layer.module, layer.module.forward

        def marked(*args: Any, **kwargs: Any) -> Any:
            if self.is_in_our_layer:
                return forward(*args, **kwargs)
            # If the parent has just changed one of its settings, then our layer no longer fits.
            if self._is_off() or _settings_of(module) != self._settings[layer.path]:
                if isinstance(module, StandIn):
                    raise NotImplementedError(
                        f"{printable(dotted(layer.path))} runs in JAX alone, so PyTorch's code "
                        "cannot change its settings or weights, nor call it inside torch.cond or "
                        "an autograd.Function. Call it in the plain way."
                    )
                return forward(*args, **kwargs)
            self._start(layer, module, args, kwargs)
            self.is_in_our_layer = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self.is_in_our_layer = False
            return self._end(layer, module, args, kwargs, output)

        return marked


def _settings_of(layer: Any) -> list[Any]:
    """The modes, attributes and tensors of a layer and its parts, to be compared by identity."""
    settings = []
    for module in layer.modules():
        values = [value for name, value in own_attributes(module).items() if name != "forward"]
        tensors = [tensor for _, tensor in own_tensors(module) if tensor is not None]
        flags = [module.training, *(tensor.requires_grad for tensor in tensors)]
        settings.append((flags, [*map(id, values), *map(id, tensors)]))
    return settings


def _apart_from(output: Any, inputs: Any) -> Any:
    """The output, with a new view in place of any input or weight that is returned as it is.

    In `x + self.skip(x)`, the graph must tell the two apart, since a hook may change one of them.
    """
    given = {id(leaf) for leaf in leaves_of(inputs) if isinstance(leaf, torch.Tensor)}
    if id(output) in given:
        return torch.ops.aten.alias(output)
    if type(output) is tuple and not given.isdisjoint(map(id, output)):
        return tuple(_apart_from(item, inputs) for item in output)
    return output


def _described(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return TENSOR
    is_size = isinstance(leaf, SYMBOLIC) and not depends_on_data(leaf)
    return (
        leaf
        if is_size or is_plain(leaf) or isinstance(leaf, Submodule)
        else Opaque(type(leaf).__name__)
    )
