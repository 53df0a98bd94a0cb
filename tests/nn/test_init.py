"""`nn.init`. tests/parity/test_init.py compares the distributions with PyTorch's."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import init

KEY = jax.random.key(0)
drawn = jax.jit(lambda model, *inputs: model.init(0, *inputs))


def test_fans_come_from_one_layers_shape_also_in_a_lazy_stack():
    layer = nn.LazyConv1d(40, 5, weight_init=init.kaiming_normal())
    model = pickle.loads(pickle.dumps(nn.Ensemble(layer, 2)))
    weights = drawn(model, np.ones((1, 10, 5), "float32")).members.weight
    np.testing.assert_allclose(weights.std((1, 2, 3)), [(2 / 50) ** 0.5] * 2, rtol=0.05)
    assert not np.allclose(weights[0], weights[1])


def test_every_initialiser_gives_the_dtype_and_can_be_pickled():
    arguments = {"constant": (2,), "sparse": (0.5,)}
    for name in set(init.__all__) - {"calculate_gain"}:
        draw = pickle.loads(pickle.dumps(getattr(init, name)(*arguments.get(name, ()))))
        shape = (4, 2, 3) if name == "dirac" else (4, 2)
        parameter = ptn.Parameter(shape=shape, init=draw, dtype=jnp.bfloat16)
        array = jax.eval_shape(lambda draw=draw, shape=shape: draw(KEY, shape, jnp.bfloat16))
        assert (array.shape, array.dtype) == (shape, jnp.bfloat16), name
        assert jax.eval_shape(nn.ModuleList([parameter]).init, 0)[0].shape == shape


def test_trunc_normal_has_no_outlier_at_the_ends_of_the_uniform_draw(monkeypatch):
    ends = jnp.array([0, 1 - 2**-23], "float32")
    monkeypatch.setattr(jax.random, "uniform", lambda *args: ends)
    values = jax.jit(lambda: init.trunc_normal(std=0.02)(KEY, (2,)))()
    np.testing.assert_allclose(values / 0.02, [-5.29, 5.29], atol=0.01)  # the quantiles of 2**-24


def test_an_array_with_no_axes_counts_as_a_number():
    assert init.constant(jnp.float32(0.5))(None, (1,)).tolist() == [0.5]
    assert init.normal(std=jnp.float32(0.5)).args == init.normal(std=0.5).args


def test_a_redrawn_stack_has_the_fans_of_one_layer():
    def redraw(layer):
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(shape=layer.weight.shape, init=init.kaiming_normal())

    scan = nn.Scan([nn.Linear(32, 32, bias=False).replace(weight=jnp.zeros((32, 32)))] * 2)
    (weight,) = scan.apply(redraw).init(0).parameters()
    assert weight.std() == pytest.approx((2 / 32) ** 0.5, rel=0.1)


def test_mistakes_are_explained():
    weight = jnp.ones((2, 3))
    for mistake, message in [
        (
            lambda: init.normal_(weight),
            r"cannot change in place. Pass weight_init=nn.init.normal\(",
        ),
        (lambda: init.xavier_uniform(weight), "takes no array"),
        (lambda: init.zeros(nn.Linear(3, 2).weight), "takes no array"),
        (lambda: nn.Linear(3, 2, weight_init=init.zeros).init(0), r"Call it: nn.init.zeros\(\)"),
        (lambda: init.kaiming_normal()(KEY, (3,)), "at least 2 axes"),
        (lambda: init.eye()(KEY, (3, 3, 3)), "with 2 axes"),
        (lambda: init.dirac(2)(KEY, (3, 3, 3)), "3 channels into 2 groups"),
        (lambda: init.kaiming_normal(mode="fan_avg"), "mode must be one of"),
        (lambda: init.calculate_gain("gelu"), "nonlinearity must be one of"),
        (lambda: init.uniform(1, 0), "b must be at least 1"),
        (lambda: init.trunc_normal(5, 0.01), "next to no values"),
    ]:
        with pytest.raises((TypeError, ValueError, AttributeError), match=message):
            mistake()
