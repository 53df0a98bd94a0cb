"""Layers in a row."""

from collections.abc import Hashable, Mapping
from typing import Any

from pytreenet.core.arrays import describe
from pytreenet.core.classes import check_name
from pytreenet.core.containers import ModuleList
from pytreenet.core.drafts import draft_of, fields_of, keys_of
from pytreenet.core.errors import nearest
from pytreenet.core.module import Module
from pytreenet.core.reading import Packed, read
from pytreenet.core.writing import assign


class Sequential(ModuleList):
    """Feeds each layer's output to the next. Plain functions may sit among the layers.

    Give the layers in order, or one dict of them by name. Index by position, name or slice.

    >>> model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)).init(0)
    >>> model[:2](jnp.ones(3)).shape
    (8,)
    """

    def __init__(self, *layers: Any) -> None:
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = dict(layers[0])
        else:
            named = {str(index): layer for index, layer in enumerate(layers)}
        for name, layer in named.items():
            self._admit(layer)
            if not isinstance(name, str) or not name or "." in name:
                raise ValueError(f"A layer's name must be a string with no dot, not {name!r}.")
            check_name(type(self), name)
            assign(draft_of(self), name, layer)
        if type(self) is not Sequential and not all(map(str.isdigit, named)):
            self._layer_names = tuple(named)

    def _keys(self) -> list[Hashable]:
        """Every child is a layer, as in PyTorch. A function that a subclass assigns is not."""
        named = keys_of(self) if type(self) is Sequential else getattr(self, "_layer_names", ())
        return [
            key
            for key, _, value in fields_of(self)
            if callable(value) and not isinstance(value, Packed)
            if isinstance(value, Module) or str(key).isdigit() or key in named
        ]

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(Sequential, index)
        if not isinstance(index, str):
            return super().__getitem__(index)
        if index not in self._keys():
            raise KeyError(f"There is no layer {index!r}.{nearest(index, map(str, self._keys()))}")
        return read(self, index)

    def _ipython_key_completions_(self) -> list[Hashable]:
        return self._keys()

    def _admit(self, layer: Any) -> None:
        if isinstance(layer, type):
            raise TypeError(f"Sequential got the class {layer.__name__}. Use {layer.__name__}().")
        several = isinstance(layer, list | tuple) or type(layer) is ModuleList
        if several or not callable(layer):
            fix = "Use Sequential(*layers)." if several else "Leave it out."
            raise TypeError(f"Sequential takes modules and functions, not {describe(layer)}. {fix}")

    def __add__(self, other: Any) -> Any:
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input
