"""JAX's own checks find a NaN that a layer makes, and are quiet on healthy numbers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from pytreenet import kernels, nn
from pytreenet.nn import functional as F
from tests.kernels.test_causality import filled, normal
from tests.nn.test_contract import CASES, first, prepared

KEY = jax.random.key(0)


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
def test_checkify_finds_a_nan_that_a_layer_or_its_gradient_makes(name):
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


def test_checkify_finds_a_nan_that_a_convolution_makes_on_the_jax_back_end():
    with kernels.use_backend("jax"):
        checked = jax.jit(checkify.checkify(PRIMITIVES["conv"], checkify.float_checks))
        assert "nan generated" in checked(infinities((2, 16, 4, 4)))[0].get()


def assert_quiet(function, *arguments):
    """Run the function and its gradient one operation at a time, and have JAX check each result."""

    def total(*arguments):
        return sum(y.sum() for y in jax.tree.leaves(function(*arguments)))

    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(jax.value_and_grad(total, allow_int=True)(*arguments)[0])


# Each operation is compiled alone, so one layer stands for all that share its code.
SHARES_ITS_CODE = (
    r".*[23]d|.*Loss|.*Cell|Lazy.*|Transformer.*|Dense|Identity|RNN|Ensemble|Scan|Sequential"
)


@pytest.mark.parametrize(
    "name", [name for name in CASES if not re.fullmatch(SHARES_ITS_CODE, name)]
)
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
