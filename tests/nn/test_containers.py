import collections

import jax
import numpy as np

from pytreenet import nn


class Holder(nn.Module):
    def __init__(self):
        self.scales = nn.ParameterList([np.float32([2])])
        self.scales.append(nn.Parameter(shape=(1,), init=jax.nn.initializers.ones))
        frozen = nn.Parameter(np.float32([5]), requires_grad=False)
        self.shifts = nn.ParameterDict({"z": frozen, "a": np.float32([7])})

    def forward(self, x):
        return (x * self.scales[0] * self.scales[-1] + sum(self.shifts.values())).sum()


def test_the_items_are_parameters_under_pytorchs_names():
    model = Holder().init(0)
    assert list(model.state_dict()) == ["scales.0", "scales.1", "shifts.a", "shifts.z"]
    assert list(model.trainable_parameters()) == ["scales.0", "scales.1", "shifts.a"]
    gradient = jax.jit(jax.grad(lambda model: model(3.0)))(model)
    assert [x.item() for x in gradient.parameters()] == [3, 6, 1, 0]


def test_only_a_plain_dict_is_sorted():
    pairs = [("z", np.ones(1)), ("a", np.ones(1))]
    for given in (pairs, collections.OrderedDict(pairs)):
        assert list(nn.ParameterDict(given)) == ["z", "a"]
    assert list(nn.ParameterDict().update(dict(pairs))) == ["a", "z"]
