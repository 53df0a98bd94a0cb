"""`weight_axes`: each weight's axes, for the optax rules that need them."""

from typing import NamedTuple

from pytreenet._base import describe, dotted
from pytreenet.core import Module, declared_axes, fields_of, walk_nodes
from pytreenet.training import members


class WeightAxes(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def weight_axes(model: Module) -> dict[str, WeightAxes | None]:
    """The axes of each trainable parameter, under the name that an optax rule sees.

    A weight has `inputs`, the axes that its layer sums over, and `outputs`. They count from the
    end, so they also hold inside an `nn.Scan` or `nn.Ensemble`. A bias, a gain, and any array whose
    layer says nothing has None.

    Your own layer says which axes hold its input and output features in a class attribute:
    `__weight_axes__ = {"weight": (1, 0)}`. A key may be a glob. Any other axis counts as an input.

    >>> ptn.weight_axes(nn.Conv1d(3, 8, 5).init(0))
    {'weight': WeightAxes(inputs=(-2, -1), outputs=(-3,)), 'bias': None}
    """
    if not isinstance(model, Module):
        raise TypeError(f"weight_axes takes the model itself, not {describe(model)}.")
    found: dict[str, WeightAxes | None] = dict.fromkeys(model.trainable_parameters())
    for path, layer in walk_nodes(model):
        for field, slot, _ in fields_of(layer):
            name, ndim = dotted((*path, field)), slot.rank.axes
            if name in found and (axes := declared_axes(layer, field, ndim)):
                output = axes[1] - ndim
                inputs = tuple(axis for axis in range(-ndim, 0) if axis != output)
                found[name] = WeightAxes(inputs, (output,))
    return members.by_member_names(model, found)
