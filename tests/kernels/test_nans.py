"""A NaN stays a NaN, also in the programs that XLA makes for large arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from tests.kernels.test_causality import filled, normal
from tests.nn.test_contract import ACTIVATIONS

KEY = jax.random.key(0)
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
    "RReLU": lambda x: F.rrelu(x, training=True, rng=KEY),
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
@pytest.mark.sampled
def test_a_nan_reaches_a_large_sum_that_xla_fuses_with_the_layer(backend, name):
    x, generator = normal(4, 32, 32, 32), np.random.default_rng(1)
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
