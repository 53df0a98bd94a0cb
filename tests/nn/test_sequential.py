import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class Affine(ptn.Module):
    scale: jax.Array
    shift: jax.Array

    def forward(self, x):
        return self.scale * x + self.shift


ADD_ONE, DOUBLE, ADD_TEN = Affine(1, 1), Affine(2, 0), Affine(1, 10)


def test_layers_and_functions_run_in_order():
    model = nn.Sequential(ADD_ONE, lambda x: x * x, DOUBLE)
    assert model(2.0) == jax.jit(nn.Sequential.__call__)(model, 2.0) == 18
    assert len(model) == 3 and list(model.state_dict()) == [
        "0.scale",
        "0.shift",
        "2.scale",
        "2.shift",
    ]


def test_an_empty_sequential_returns_its_input():
    assert nn.Sequential()(3) == 3


def test_named_layers_keep_their_order_under_jit_and_answer_to_name_and_position():
    model = jax.jit(lambda model: model)(nn.Sequential({"b": ADD_ONE, "a": DOUBLE}))
    assert model(1.0) == 4
    assert model.a(3.0) == model["a"](3.0) == model[1](3.0) == model[-1](3.0) == 6


def test_more_than_ten_layers_keep_their_order_under_jit():
    model = nn.Sequential(*(Affine(1, shift) for shift in range(12)))
    assert [layer.shift for layer in jax.jit(lambda model: model)(model)] == list(range(12))


def test_a_slice_is_a_sequential_that_keeps_its_layers_names():
    tail = nn.Sequential(ADD_ONE, DOUBLE, ADD_TEN)[1:]
    assert tail(1.0) == 12 and [name for name, _ in tail.named_children()] == ["1", "2"]


def test_state_written_through_a_slice_reaches_the_model():
    class Net(ptn.Module):
        def __init__(self):
            self.body = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.ReLU())

        def forward(self, x):
            return self.body[:1](x)

    model, _ = Net().init(0).step(np.float32([[1], [3]]))
    assert model.body[0].running_mean.tolist() == [2]


def test_growing_returns_a_new_model():
    model = nn.Sequential(ADD_ONE, DOUBLE)
    assert model.append(ADD_TEN)(1.0) == (model + nn.Sequential(ADD_TEN))(1.0) == 14
    assert model.insert(1, ADD_TEN)(1.0) == 24
    assert model.extend([DOUBLE, DOUBLE])(1.0) == 16
    assert model(1.0) == 4


def test_layers_keep_their_own_modes_when_two_sequentials_are_added():
    model = nn.Sequential(nn.Dropout())
    assert [layer.training for layer in model.eval() + model] == [False, True]


def test_a_finished_container_refuses_item_assignment():
    for container, key in [
        (nn.Sequential(DOUBLE), 0),
        (nn.ModuleList([DOUBLE]), 0),
        (nn.ModuleDict(), "a"),
    ]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            container[key] = ADD_ONE


def test_a_subclass_may_keep_other_fields_beside_its_layers():
    class Block(nn.Sequential):
        def __init__(self, width):
            super().__init__(ADD_ONE, DOUBLE)
            self.width = width

    assert Block(5)(1.0) == 4 and len(Block(5)) == 2


def test_module_lists_and_dicts_grow_in_a_constructor_and_name_their_items():
    class Net(ptn.Module):
        def __init__(self):
            self.layers, self.heads = nn.ModuleList([DOUBLE]), nn.ModuleDict({"b": ADD_ONE})
            self.layers.append(ADD_TEN)
            self.heads["a"] = DOUBLE

        def forward(self, x):
            for layer in (*self.layers, *self.heads.values()):
                x = layer(x)
            return x

    model = jax.jit(lambda model: model)(Net())
    assert model(1.0) == 26
    names = [name for name in model.state_dict() if name.endswith("scale")]
    assert names == ["layers.0.scale", "layers.1.scale", "heads.b.scale", "heads.a.scale"]


def test_an_error_names_the_layer_that_raised_it():
    model = nn.Sequential(nn.Identity(), nn.Sequential({"flat": nn.Flatten()}))
    with pytest.raises(ValueError, match=r"In layer 1\.flat \(Flatten\)"):
        model(np.zeros(3))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Sequential([DOUBLE]), TypeError, r"Sequential\(\*layers\)"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, r"Use ReLU\(\)"),
        (lambda: nn.Sequential(None), TypeError, "Leave it out"),
        (lambda: nn.Sequential(nn.ModuleList([DOUBLE])), TypeError, r"Sequential\(\*layers\)"),
        (lambda: nn.Sequential({"a.b": DOUBLE}), ValueError, "no dot"),
        (lambda: nn.Sequential({"step": DOUBLE}), TypeError, "shadow"),
        (lambda: nn.Sequential({"conv": DOUBLE})["cnov"], KeyError, "Did you mean 'conv'"),
        (lambda: nn.Sequential(DOUBLE)[1], IndexError, "out of range for 1"),
        (lambda: nn.ModuleDict({"conv": DOUBLE})["cnov"], KeyError, "Did you mean 'conv'"),
    ],
)
def test_a_bad_layer_or_index_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_function_that_a_subclass_assigns_is_not_a_layer():
    class Block(nn.Sequential):
        def __init__(self, *layers):
            super().__init__(*layers)
            self.act, self.norm_layer = jnp.tanh, nn.BatchNorm1d

    assert Block(jnp.negative)(2.0) == Block({"flip": jnp.negative})(2.0) == -2
