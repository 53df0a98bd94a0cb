"""Layers in a row."""

from typing import Any

from pytreenet.extend import LayerList


class Sequential(LayerList, init=False):
    """Feeds each layer's output to the next layer.

        for layer in layers:
            x = layer(x)

    The input is what the first layer takes, and the output is what the last layer returns. Index
    the model by position, by name or with a slice.

    Arguments:

    - `*layers`: modules and plain functions in order, or one dict of them by name.

    >>> model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)).init(0)
    >>> model(jnp.ones(3)).shape, model[:2](jnp.ones(3)).shape
    ((2,), (4,))
    """

    def __add__(self, other: Any) -> Any:
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input
