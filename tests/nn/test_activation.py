import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.nn.activation import by_name

X = np.array([-100, -6, -3, -1, -0.3, 0, 0.4, 1, 3, 6, 7, 100])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FORMULAS = [
    ("ReLU", "relu", (), np.maximum(X, 0)),
    ("ReLU6", "relu6", (), X.clip(0, 6)),
    ("LeakyReLU", "leaky_relu", (0.2,), np.maximum(X, 0.2 * X)),
    ("ELU", "elu", (0.5,), np.where(X > 0, X, 0.5 * np.expm1(X))),
    ("SELU", "selu", (), 1.05070098 * np.where(X > 0, X, 1.67326324 * np.expm1(X))),
    ("CELU", "celu", (0.5,), np.where(X > 0, X, 0.5 * np.expm1(2 * X))),
    ("GELU", "gelu", (), X * [(1 + math.erf(x / 2**0.5)) / 2 for x in X]),
    ("GELU", "gelu", ("tanh",), X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3)))),
    ("SiLU", "silu", (), X * sigmoid(X)),
    ("Mish", "mish", (), X * np.tanh(np.logaddexp(0, X))),
    ("Sigmoid", "sigmoid", (), sigmoid(X)),
    ("LogSigmoid", "logsigmoid", (), np.log(sigmoid(X))),
    ("Tanh", "tanh", (), np.tanh(X)),
    ("Hardtanh", "hardtanh", (-2, 4), X.clip(-2, 4)),
    ("Hardsigmoid", "hardsigmoid", (), (X / 6 + 0.5).clip(0, 1)),
    ("Hardswish", "hardswish", (), X * (X / 6 + 0.5).clip(0, 1)),
    ("Softplus", "softplus", (0.5, 2), np.where(X > 4, X, 2 * np.logaddexp(0, X / 2))),
    ("Softsign", "softsign", (), X / (1 + abs(X))),
    ("GLU", "glu", (), X[:6] * sigmoid(X[6:])),
    ("Softmax", "softmax", (0,), np.exp(X) / np.exp(X).sum()),
    ("LogSoftmax", "log_softmax", (0,), X - np.log(np.exp(X).sum())),
]


@pytest.mark.parametrize(("cls", "name", "args", "wanted"), FORMULAS, ids=[f[0] for f in FORMULAS])
def test_an_activation_follows_its_formula_has_finite_slopes_and_keeps_nan(cls, name, args, wanted):
    layer, function = getattr(nn, cls)(*args), getattr(F, name)
    run = jax.jit(lambda x: (layer(x), function(x, *args), jax.grad(lambda x: layer(x).sum())(x)))
    *outputs, slopes = run(X)
    np.testing.assert_allclose(outputs, [wanted, wanted], rtol=1e-5, atol=1e-6)
    assert np.isfinite(slopes).all() and np.isnan(run(X * np.nan)[0]).all()


@pytest.mark.parametrize(
    ("function", "kinks", "slopes"),
    [
        (F.relu, [0], [0]),
        (F.relu6, [0, 6], [0, 0]),
        (F.leaky_relu, [0], [0.01]),
        (lambda x: F.prelu(x, 0.3), [0], [0.3]),
        (lambda x: F.elu(x, 0.5), [0], [0.5]),
        (F.celu, [0], [1]),
        (F.hardtanh, [-1, 1], [0, 0]),
        (F.hardsigmoid, [-3, 3], [0, 0]),
        (F.hardswish, [-3, 3], [0, 1]),
        (F.softplus, [0], [0.5]),
    ],
)
def test_the_slope_at_a_kink_is_pytorchs(function, kinks, slopes):
    gradient = jax.jit(jax.grad(lambda x: function(x).sum()))(np.float32(kinks))
    np.testing.assert_allclose(gradient, slopes, 1e-6)


def test_prelu_has_a_slope_for_each_channel_that_starts_at_init():
    assert nn.PReLU().init(0).weight.tolist() == [0.25]
    layer = nn.PReLU(2, init=0.5).init(0)
    assert layer.weight.tolist() == [0.5, 0.5]
    y = layer.replace(weight=np.float32([2, 3]))([[[-1, 1], [-1, -2]]])
    assert y.tolist() == [[[-2, 1], [-3, -6]]]


def test_softmax_sums_half_precision_in_float32():
    x = np.zeros(2**16, np.float16)
    assert F.softmax(x, 0).dtype == jnp.float16 and F.softmax(x, 0)[0] == 2.0**-16
    assert F.log_softmax(x, 0, dtype=jnp.float32)[0] == pytest.approx(-16 * math.log(2))


def test_inplace_changes_nothing_and_warns_when_the_result_is_dropped():
    x = jnp.array([-1.0, 2.0])
    assert nn.ReLU(inplace=True)(x).tolist() == F.relu(x, inplace=True).tolist() == [0, 2]
    with pytest.warns(ptn.DiscardedResultWarning, match=r"x = F\.relu"):
        F.relu(x, inplace=True)
    assert x.tolist() == [-1, 2]


def test_one_hot_marks_each_label_and_never_hides_a_bad_one():
    np.testing.assert_array_equal(F.one_hot([[2, 0]]), [np.eye(3)[[2, 0]]])
    assert F.one_hot(np.uint8([4]), 300).sum() == 1
    for label in (-1, 3):
        with pytest.raises(ValueError, match=f"label {label} is out of range"):
            F.one_hot([0, label], 3)
    traced = jax.jit(lambda labels: F.one_hot(labels, 2))(np.array([1, 2, -1]))
    np.testing.assert_array_equal(traced, [[0, 1], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize(
    ("name", "function"),
    [("relu", F.relu), ("swish", F.silu), ("LeakyReLU", F.leaky_relu), ("hard_swish", F.hardswish)],
)
def test_names_follow_keras_and_pytorch_and_survive_pickling(name, function):
    assert pickle.loads(pickle.dumps(by_name(name))) is function


def test_softmax_by_name_takes_the_last_axis_and_linear_changes_nothing():
    assert by_name("softmax")(np.zeros((1, 4, 2))).tolist() == [[[0.5, 0.5]] * 4]
    assert by_name("linear")(X) is X and by_name(None) is None and by_name(abs) is abs


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: by_name("rellu"), "Did you mean 'relu'"),
        (lambda: by_name(nn.ReLU), r"Use ReLU\(\)"),
        (lambda: by_name(3), "a name or a function"),
        (lambda: nn.GELU(True), "approximate must be one of"),
        (lambda: nn.Hardtanh(2, 1), "max_val must be at least 2"),
        (lambda: nn.CELU(0), "alpha must not be 0"),
        (lambda: nn.Softplus(0), "beta must not be 0"),
        (lambda: nn.LeakyReLU(True), "negative_slope must be a Python number"),
        (lambda: nn.Softmax(1.0), "dim must be an int"),
        (lambda: nn.Softmax(1)(X), r"dim=1 is out of range for an input of shape \(12,\)"),
        (lambda: nn.GLU()(X[:3]), "even size"),
        (lambda: nn.PReLU(3).init(0)(np.zeros((2, 1, 3))), r"\(N, 3, \.\.\.\), got \(2, 1, 3\)"),
        (lambda: F.one_hot(X), "integer labels"),
        (lambda: jax.jit(F.one_hot)(np.arange(3)), "Pass num_classes"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_rrelu_draws_a_slope_for_each_negative_value():
    x = np.float32([-1] * 2000 + [3])
    y = np.asarray(jax.jit(nn.RReLU(0.2, 0.6))(x, rng=0))
    np.testing.assert_allclose(np.quantile(-y[:-1], [0, 0.5, 1]), [0.2, 0.4, 0.6], atol=0.02)
    assert y[-1] == 3
    with pytest.raises(ValueError, match="needs rng="):
        F.rrelu(x, training=True)


def test_a_hard_gumbel_softmax_draws_classes_and_has_the_soft_gradient():
    logits = np.log(np.tile(np.float32([0.1, 0.2, 0.7]), (4000, 1)))

    def first_class(logits, hard, tau):
        rows = F.gumbel_softmax(logits, tau, hard, rng=0)
        return rows[:, 0].sum(), rows

    run = jax.grad(first_class, has_aux=True)
    both = jax.jit(lambda tau: [run(logits, hard, tau) for hard in (True, False)])
    (hard_gradient, hard), (soft_gradient, soft) = jax.device_get(both(0.5))
    assert (hard == np.eye(3)[soft.argmax(1)]).all()
    np.testing.assert_allclose(hard.mean(0), [0.1, 0.2, 0.7], atol=0.02)
    np.testing.assert_allclose(hard_gradient, soft_gradient, atol=1e-6)
    np.testing.assert_allclose(soft_gradient[:, 0], soft[:, 0] * (1 - soft[:, 0]) / 0.5, atol=1e-5)
    assert np.isnan(both(-1.0)[0][1]).all()
    with pytest.raises(ValueError, match="tau holds 0"):
        F.gumbel_softmax(logits, 0, rng=0)


def test_softmax_needs_no_dim_for_rows_and_does_not_guess_for_more_axes():
    assert nn.Softmax()(np.zeros((1, 2))).tolist() == [[0.5, 0.5]]
    with pytest.raises(ValueError, match="Pass dim"):
        F.log_softmax(np.zeros((2, 3, 4)))
