"""A NaN stays a NaN, JAX's own checks find it, and those checks are quiet on healthy numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from tests.nn.test_contract import ACTIVATIONS, CASES, first, prepared

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def filled(layer):
    """The layer in eval mode with small positive arrays, which takes no compilation."""
    generator, shapes = np.random.default_rng(0), jax.eval_shape(lambda: layer.init(0))
    return jax.tree.map(lambda s: generator.uniform(0, 0.1, s.shape).astype(s.dtype), shapes).eval()


SMALL = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(*SMALL),
        pytest.param(lambda: ptn.models.ResNet(18), marks=pytest.mark.long),
    ],
    ids=["small", "resnet18"],
)
def test_an_image_of_nan_gives_logits_of_nan_under_jit(backend, make):
    x = normal(16, 3, 32, 32)
    x[5] = np.nan
    logits = np.array(jax.jit(lambda model, x: model(x))(filled(make()), x))
    assert np.isnan(logits[5]).all() and np.isfinite(np.delete(logits, 5, 0)).all()


WITHIN_A_CHANNEL = {
    **{name: getattr(nn, name)() for name in ACTIVATIONS.split()},
    "softmax": nn.Softmax(3),
    "log_softmax": nn.LogSoftmax(2),
    "dropout": lambda x: F.dropout(x, 0.9, rng=KEY),
    "dropout2d": lambda x: F.dropout2d(x, 0.9, rng=KEY),
    "dropout of all": lambda x: F.dropout(x, 1.0, rng=KEY),
    "max pool": nn.MaxPool2d(2),
    "max pool of single pixels": nn.MaxPool2d((1, 3), 1),
    "wide max pool": nn.MaxPool2d(7, 2, 3),
    "global max pool": nn.AdaptiveMaxPool2d(1),
    "average pool": nn.AvgPool2d(2),
    "instance norm": nn.InstanceNorm2d(32),
    "layer norm": lambda x: F.layer_norm(x, 32),
    "maximum norm": lambda x: F.normalize(x, np.inf, 3)[..., :1],
    "resize": nn.Upsample(40, mode="bilinear"),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=1.0, rng=KEY),
}


@pytest.mark.parametrize("name", WITHIN_A_CHANNEL)
def test_a_nan_reaches_a_large_sum_that_xla_fuses_with_the_layer(backend, name):
    x, generator = normal(8, 32, 32, 32), np.random.default_rng(1)
    has_nan = generator.random(x.shape[:2]) < 0.2
    x[*has_nan.nonzero(), *generator.integers(0, 32, (2, has_nan.sum()))] = np.nan
    sums = jax.jit(lambda x: WITHIN_A_CHANNEL[name](x).sum((2, 3)))(x)
    np.testing.assert_array_equal(np.isnan(sums), has_nan)


@pytest.mark.parametrize(
    "layer", [nn.Linear(64, 64), nn.Conv1d(8, 64, 1), nn.RNN(64, 64, nonlinearity="relu")], ids=repr
)
@pytest.mark.sampled
def test_the_gradient_at_a_nan_passes_through_a_relu_as_in_pytorch(backend, layer):
    def loss(layer, x):
        return jnp.square(F.relu(jax.tree.leaves(layer(x))[0])).sum()

    x = normal(32, 8, 64)
    x[3, 5, 7] = np.nan
    assert np.isnan(jax.jit(jax.grad(loss, 1))(filled(layer), x)[3, 5, 7])


@pytest.mark.parametrize("groups", [1, 8])
def test_a_transposed_convolution_spreads_a_nan_over_its_kernel_and_no_further(backend, groups):
    x = normal(2, 8, 6, 5)
    x[1, :, 2, 3] = np.nan
    expected = np.zeros((2, 8, 13, 11), bool)
    expected[1, :, 4:7, 6:9] = True
    y = F.conv_transpose2d(x, normal(8, 8 // groups, 3, 3), stride=2, groups=groups)
    np.testing.assert_array_equal(np.isnan(y), expected)


def gru(x):
    return filled(nn.GRU(16, 8))(x[0])[0]


# Each makes a NaN where infinities of both signs meet, in its value and in its gradient.
PRIMITIVES = {
    "conv": lambda x: F.conv2d(x, np.ones((4, 16, 3, 3), "f")),
    "transposed conv": lambda x: F.conv_transpose2d(x, np.ones((16, 4, 3, 3), "f")),
    "dense": lambda x: F.linear(x, np.ones((16, 16), "f")),
    "average pool": lambda x: F.avg_pool2d(x, 2, 1),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "layer norm": lambda x: F.layer_norm(x, 16),
    "group norm": lambda x: F.group_norm(x, 4),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "recurrence": gru,
}


def infinities(shape):
    return np.resize(np.float32([np.inf, -np.inf]), shape)


@pytest.mark.parametrize("name", PRIMITIVES)
@pytest.mark.sampled
def test_checkify_finds_a_nan_that_a_layer_or_its_gradient_makes(backend, name):
    def value_and_gradient(x, cotangent):
        y, pull_back = jax.vjp(PRIMITIVES[name], x)
        return y, pull_back(cotangent)

    x = normal(2, 16, 16, 16)
    cotangent = normal(*jax.eval_shape(PRIMITIVES[name], x).shape)
    forward, both = (
        jax.jit(checkify.checkify(function, checkify.float_checks))
        for function in (PRIMITIVES[name], value_and_gradient)
    )
    assert forward(x)[0].get() is None and both(x, cotangent)[0].get() is None
    assert "nan generated" in forward(infinities(x.shape))[0].get()
    assert "nan generated" in both(x, infinities(cotangent.shape))[0].get()


def assert_quiet(function, *arguments):
    """Run the function and its gradient one operation at a time, and have JAX check each result."""

    def total(*arguments):
        return sum(y.sum() for y in jax.tree.leaves(function(*arguments)))

    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(jax.value_and_grad(total, allow_int=True)(*arguments)[0])


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("Loss")])
@pytest.mark.long
def test_a_healthy_layer_is_quiet_under_debug_nans(name):
    layer, inputs = prepared(name)
    assert_quiet(lambda both: both[0].step(*both[1], rng=KEY)[1], (layer, first(inputs)))


HIDES_A_WHOLE_ROW = np.float32([[-np.inf, -np.inf], [0, -np.inf]])
GUARDED = {
    "one_hot": lambda x: x * F.one_hot(jnp.array([1, 0]), 2),
    "lengths": lambda x: filled(nn.RNN(1, 2))(x[..., None], lengths=[2, 1]),
    "masks": lambda x: F.scaled_dot_product_attention(x, x, x, HIDES_A_WHOLE_ROW, is_causal=True),
    "normalize": lambda x: F.normalize(x, np.inf),
}


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.sampled
def test_a_guard_against_bad_input_is_quiet_under_debug_nans(name):
    assert_quiet(GUARDED[name], normal(2, 2))
