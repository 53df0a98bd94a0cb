import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers

from pytreenet import nn
from pytreenet.nn import functional as F

generator = np.random.default_rng(0)
STATE = {"weight": generator.standard_normal((2, 3)), "bias": generator.standard_normal(2)}
X = generator.standard_normal((4, 5, 3))
WANTED = X @ STATE["weight"].T + STATE["bias"]


@pytest.mark.parametrize("layer", [nn.Linear(3, 2), nn.LazyLinear(2), nn.Dense(2)])
def test_the_output_is_x_times_the_transposed_weight_plus_the_bias(layer):
    layer = layer.load_state_dict(STATE)
    np.testing.assert_allclose(layer(X), WANTED, atol=1e-5)
    np.testing.assert_allclose(layer(X[0, 0]), WANTED[0, 0], atol=1e-5)
    assert (layer.in_features, layer.out_features) == (3, 2)


def test_the_function_takes_lists_and_no_bias():
    assert F.linear([1, 2], [[3.0, 4.0]]).tolist() == [11]
    assert F.linear([1, 2], [[3.0, 4.0]], [0.5]).tolist() == [11.5]
    assert list(nn.Linear(3, 2, bias=False).init(0).state_dict()) == ["weight"]


@pytest.mark.parametrize("activation", ["tanh", jnp.tanh, nn.Tanh()])
def test_dense_takes_its_activation_by_name_as_a_function_or_as_a_layer(activation):
    layer = nn.Dense(2, activation).load_state_dict(STATE)
    np.testing.assert_allclose(layer(X), np.tanh(WANTED), atol=1e-5)


@pytest.mark.parametrize("layer", [nn.Linear(25, 200), nn.LazyLinear(200), nn.Dense(200)])
def test_weight_and_bias_start_uniform_within_one_over_root_fan_in(layer):
    layer = layer.init(0, np.zeros(25))
    weight, bias = np.asarray(layer.weight), np.asarray(layer.bias)
    assert 0.199 < abs(weight).max() <= 0.2 and 0.19 < abs(bias).max() <= 0.2
    assert weight.std() == pytest.approx(0.2 / 3**0.5, rel=0.03)


def test_jaxs_initialisers_scale_by_the_true_fan_in():
    layer = nn.Dense(200, weight_init=initializers.he_uniform()).init(0, np.zeros(25))
    assert np.asarray(layer.weight).std() == pytest.approx((2 / 25) ** 0.5, rel=0.03)


def test_layers_drawn_by_different_initialisers_share_a_trace_and_stack():
    inits, traces = (initializers.zeros, initializers.ones), []
    layers = [nn.Linear(3, 2, weight_init=init, bias_init=init).init(0) for init in inits]
    run = jax.jit(lambda layer: traces.append(None) or layer(jnp.ones(3)))
    assert [run(layer).tolist() for layer in layers] == [[0, 0], [4, 4]] and len(traces) == 1
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    assert jax.vmap(run)(stacked).tolist() == [[0, 0], [4, 4]]


def test_identity_takes_any_arguments_and_returns_its_input():
    assert nn.Identity(54, unused=True)(X) is X


def test_repr_shows_the_sizes_and_the_activation():
    layer = nn.Dense(2, "relu").load_state_dict(STATE)
    assert repr(layer) == "Dense(in_features=3, out_features=2, bias=True, activation=relu)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(-1, 2), "in_features must be at least 0"),
        (lambda: nn.Linear(3, 2.0), "out_features must be an int"),
        (lambda: nn.LazyLinear(3, 2), "bias must be True or False"),
        (lambda: nn.Linear(3, 2, dtype=jnp.int32), "dtype"),
        (lambda: nn.Linear(3, 2, weight_init="zeros"), "weight_init must be a function"),
        (lambda: nn.Dense(2, "tahn"), "Did you mean 'tanh'"),
        (lambda: nn.Dense(2).init(0, np.zeros(())), "got a scalar"),
        (lambda: nn.Linear(3, 2).load_state_dict(STATE)(X.T), r"\(\.\.\., 3\), got \(3, 5, 4\)"),
        (lambda: F.linear(X, STATE["weight"], [1.0]), r"bias of shape \(2,\), got \(1,\)"),
        (lambda: F.linear("text", STATE["weight"]), "must be an array"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
