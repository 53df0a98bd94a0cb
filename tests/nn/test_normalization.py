import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F

generator = np.random.default_rng(0)
X = generator.normal(1, 2, (2, 6, 5)).astype(np.float32)
WEIGHT, BIAS = generator.standard_normal((2, 6, 5), np.float32)


def standardised(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def test_layer_norm_spans_all_of_normalized_shape():
    layer = nn.LayerNorm((6, 5), 0.1).load_state_dict({"weight": WEIGHT, "bias": BIAS})
    np.testing.assert_allclose(layer(X), standardised(X, (1, 2), 0.1) * WEIGHT + BIAS, atol=1e-5)


def test_rms_norm_does_not_centre():
    layer = nn.RMSNorm(5, 0.1).load_state_dict({"weight": WEIGHT[0]})
    wanted = X / np.sqrt((X**2).mean(-1, keepdims=True) + 0.1) * WEIGHT[0]
    np.testing.assert_allclose(layer(X), wanted, atol=1e-5)


def test_group_norm_groups_neighbouring_channels_and_scales_each_one():
    layer = nn.GroupNorm(2, 6, 0.1).load_state_dict({"weight": WEIGHT[:, 0], "bias": BIAS[:, 0]})
    groups = np.concatenate([standardised(part, (1, 2), 0.1) for part in np.split(X, 2, 1)], 1)
    np.testing.assert_allclose(layer(X), groups * WEIGHT[:, :1] + BIAS[:, :1], atol=1e-5)


def test_local_response_norm_looks_further_back_than_ahead_for_an_even_size():
    near = np.stack([(X[:, max(c - 2, 0) : c + 2] ** 2).sum(1) for c in range(6)], 1)
    wanted = X / (2 + 0.5 * near / 4) ** 0.6
    np.testing.assert_allclose(nn.LocalResponseNorm(4, 0.5, 0.6, 2)(X), wanted, atol=1e-5)


@pytest.mark.parametrize("p", [1, 2, np.inf])
def test_normalize_divides_by_the_norm(p):
    wanted = X / np.linalg.norm(X, p, 1, keepdims=True)
    np.testing.assert_allclose(jax.jit(lambda x: F.normalize(x, p))(X), wanted, atol=1e-6)


def test_normalize_has_a_finite_gradient_at_zero():
    gradient = jax.jit(jax.grad(lambda x: F.normalize(x, eps=0.5).sum()))(np.zeros((1, 2)))
    assert gradient.tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("layer", "wanted"),
    [
        (nn.LayerNorm(2), {"weight": [1, 1], "bias": [0, 0]}),
        (nn.LayerNorm(2, bias=False), {"weight": [1, 1]}),
        (nn.LayerNorm(2, elementwise_affine=False), {}),
        (nn.RMSNorm(2), {"weight": [1, 1]}),
        (nn.GroupNorm(1, 2), {"weight": [1, 1], "bias": [0, 0]}),
        (nn.GroupNorm(1, 2, affine=False), {}),
    ],
)
def test_weights_start_as_ones_and_biases_as_zeros(layer, wanted):
    assert {name: value.tolist() for name, value in layer.init(0).state_dict().items()} == wanted


@pytest.mark.parametrize("norm", [lambda x: F.layer_norm(x, 2), lambda x: F.group_norm(x, 1)])
def test_data_far_from_zero_lose_no_variance(norm):
    np.testing.assert_allclose(norm(np.float32([[99_999, 100_001]])), [[-1, 1]], 1e-4)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (2, 1)),
        lambda x: F.rms_norm(x, (2, 1)),
        lambda x: F.group_norm(x, 1),
        lambda x: F.local_response_norm(x, 1, 1, 0.5, 0),
        lambda x: F.normalize(x, 2, -1),
    ],
)
def test_half_precision_squares_do_not_overflow(norm):
    y = jax.jit(norm)(np.float16([[[-1000], [1000]]]))
    assert y.dtype == jnp.float16 and y.tolist() == [[[-1], [1]]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LayerNorm(()), "at least one size"),
        (lambda: nn.LayerNorm(5, 6, 7), "elementwise_affine must be True or False"),
        (lambda: nn.RMSNorm(0), "normalized_shape must be at least 1"),
        (lambda: nn.GroupNorm(4, 6), "multiple of num_groups=4"),
        (lambda: nn.LocalResponseNorm(0), "size must be at least 1"),
        (lambda: nn.LayerNorm(6).init(0)(X), r"\(\.\.\., 6\), got \(2, 6, 5\)"),
        (lambda: nn.RMSNorm(1).init(0)(X), r"\(\.\.\., 1\), got \(2, 6, 5\)"),
        (lambda: nn.GroupNorm(1, 5, affine=False)(X), "channels-last"),
        (lambda: nn.LocalResponseNorm(2)(X[0]), r"got \(6, 5\)"),
        (lambda: F.group_norm(X, 4), "multiple of num_groups=4"),
        (lambda: F.layer_norm(X, 5, WEIGHT[0, :1]), r"weight of shape \(5,\), got \(1,\)"),
        (lambda: F.layer_norm(X * 1j, 5), "real input"),
        (lambda: F.normalize(X, "fro"), "p must be a Python number"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
