"""Layers in a row."""

from typing import Any

from pytreenet.extend import LayerList


class Sequential(LayerList, init=False):
    """Feeds each layer's output to the next. Plain functions may sit among the layers.

    Give the layers in order, or one dict of them by name. Index by position, name or slice.

    >>> model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)).init(0)
    >>> model[:2](jnp.ones(3)).shape
    (8,)
    """

    def __add__(self, other: Any) -> Any:
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input
