"""What PyTorch's code calls in place of a layer that only JAX can run, such as a new head."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import torch

from pytreenet._base import KeyPath, is_array
from pytreenet.core import Module, snapshot
from pytreenet.interop.importing.copying import jax_dtype, torch_dtype
from pytreenet.interop.importing.sizes import SYMBOLIC, Sizes, size_or_number
from pytreenet.interop.importing.trees import leaves_of, map_leaves, structure_of


class ShapesNeeded(BaseException):
    """Ends a capture, so that another one can run. `torch.export` cannot run inside itself."""


class Spec:
    """The shape and dtype of a tensor. A size in it may be symbolic."""

    def __init__(self, shape: Any, dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), dtype


@dataclasses.dataclass
class Predictions:
    """The shapes that the stand-ins of one capture have given."""

    known: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    guesses: list[tuple["StandIn", Any, Any]] = dataclasses.field(default_factory=list)

    def hold_for(self, sizes: Sizes) -> bool:
        """Whether each layer gives the shapes that were predicted for it, at these sizes too."""
        for stand_in, inputs, predicted in self.guesses:
            real = stand_in.shapes_for(
                _with_sizes(lambda size: sizes(size_or_number(size)), inputs)
            )
            expected = _with_sizes(lambda size: sizes(size_or_number(size)), predicted)
            if _summary(real) != _summary(expected):
                return False
        return True


class StandIn(torch.nn.Module):  # type: ignore[misc]
    """Gives blank tensors of the shapes that our layer would give."""

    def __init__(self, layer: Any, path: KeyPath, predictions: Predictions) -> None:
        torch.nn.Module.__init__(self)
        if isinstance(layer, Module):
            layer = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), snapshot(layer))
        # These are in a closure, where `torch.export` does not look for the module's state.
        self._about: Callable[[], Any] = lambda: (layer, path, predictions)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # It may be a property of our layer, such as `out_features`.
            layer = None if name.startswith("_") else self._about()[0]
            if not isinstance(getattr(type(layer), name, None), property):
                raise
            return getattr(layer, name)

    def flatten_parameters(self) -> None:
        """PyTorch's recurrent layers have this for cuDNN."""

    def __getitem__(self, key: Any) -> Any:
        return self._modules[key] if isinstance(key, str) else list(self._modules.values())[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = map_leaves(_spec_of, (args, kwargs))
        predicted = self.shapes_for(_with_sizes(_hint, inputs), while_capturing=True)
        if symbolic := _symbolic_sizes(inputs):
            predicted = self._generalised(predicted, inputs, symbolic)
        return map_leaves(_blank, predicted, for_torch=True)

    def _generalised(self, predicted: Any, inputs: Any, symbolic: list[Any]) -> Any:
        """The predicted shapes, with an input's symbolic size wherever they follow that size.

        We run the layer at a second set of sizes to see which do. That is only a guess, so
        `Predictions.hold_for` tests it before the capture serves any other size.
        """
        symbols = sorted({s for size in symbolic for s in size.node.expr.free_symbols}, key=str)
        hints = symbolic[0].node.shape_env.size_hint
        doubled = Sizes({s: hints(s) * (2 + index) for index, s in enumerate(symbols)})

        def second(size: Any) -> Any:
            return doubled(size_or_number(size))

        other = self.shapes_for(_with_sizes(second, inputs), while_capturing=True)
        by_values = {(_hint(size), second(size)): size for size in symbolic}
        for spec, other_spec in zip(_specs(predicted), _specs(other), strict=True):
            pairs = zip(spec.shape, other_spec.shape, strict=True)
            spec.shape = tuple(by_values.get(pair, pair[0]) for pair in pairs)
        self._about()[2].guesses.append((self, inputs, predicted))
        return predicted

    def shapes_for(self, inputs: Any, while_capturing: bool = False) -> Any:
        layer, path, predictions = self._about()
        key = path, _summary(inputs)
        if key not in predictions.known:
            parts = layer.modules() if isinstance(layer, Module) else ()
            if while_capturing and any(hasattr(part, "_source") for part in parts):
                raise ShapesNeeded(self, inputs)
            predictions.known[key] = _output_shapes(layer, inputs)
        return _with_sizes(lambda size: size, predictions.known[key])


def stand_in_for(layer: Any, path: KeyPath, predictions: Predictions) -> StandIn:
    """For one of our stock layers, it also passes `isinstance` for PyTorch's of the same name."""
    stock = [
        cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith("pytreenet.nn.")
    ]
    namesake = next(
        (
            getattr(torch.nn, name)
            for name in stock
            if hasattr(torch.nn, name) and "Lazy" not in name
        ),
        None,
    )
    return _stand_in_class(namesake)(layer, path, predictions)


@functools.cache
def _stand_in_class(namesake: type | None) -> type[StandIn]:
    if namesake is None:
        return StandIn
    return type(namesake.__name__, (StandIn, namesake), {"__module__": __name__})


def _output_shapes(layer: Any, inputs: Any) -> Any:
    found = []

    def run(module: Any, arrays: list[Any]) -> None:
        remaining = iter(arrays)
        args, kwargs = map_leaves(lambda x: next(remaining) if isinstance(x, Spec) else x, inputs)
        if module is None:
            output = layer(*args, **kwargs)
        else:
            with warnings.catch_warnings(action="ignore"):  # The real call gives any that matter.
                output = module.init(0, *args, **kwargs).step(*args, **kwargs, rng=0)[1]
        found.append(map_leaves(lambda x: Spec(x.shape, x.dtype) if is_array(x) else x, output))

    arrays = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in _specs(inputs)]
    jax.eval_shape(run, layer if isinstance(layer, Module) else None, arrays)
    return found[0]


def _spec_of(leaf: Any) -> Any:
    return Spec(leaf.shape, jax_dtype(leaf.dtype)) if isinstance(leaf, torch.Tensor) else leaf


def _blank(leaf: Any) -> Any:
    return (
        torch.empty(leaf.shape, dtype=torch_dtype(leaf.dtype)) if isinstance(leaf, Spec) else leaf
    )


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def _specs(tree: Any) -> list[Spec]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Spec)]


def _symbolic_sizes(tree: Any) -> list[Any]:
    sizes = [*leaves_of(tree), *(size for spec in _specs(tree) for size in spec.shape)]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def _with_sizes(function: Any, tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Spec):
            return Spec(map(function, leaf.shape), leaf.dtype)
        return function(leaf)

    return map_leaves(convert, tree)


def _summary(tree: Any) -> Hashable:
    leaves = [(x.shape, x.dtype) if isinstance(x, Spec) else repr(x) for x in leaves_of(tree)]
    return structure_of(tree), tuple(leaves)
