"""`nn.init` draws from the distributions of `torch.nn.init`."""

import jax
import numpy as np
import pytest
import torch

from pytreenet import nn
from pytreenet.nn import init

KEY = jax.random.key(0)
WEIGHT = (120, 20, 3, 4)


def both(name, shape, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(shape), **options).numpy()
    draw = jax.jit(getattr(init, name)(**options), static_argnums=(1, 2))
    return np.asarray(draw(KEY, shape, np.float32)), theirs


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test. Two samples of one distribution fail once in 1,000 seeds."""
    ours, theirs = np.sort(ours, None), np.sort(theirs, None)
    below = [np.searchsorted(side, ours, "right") / side.size for side in (ours, theirs)]
    assert np.abs(below[0] - below[1]).max() < 1.95 * (2 / ours.size) ** 0.5
    np.testing.assert_allclose(ours.std(), theirs.std(), rtol=0.03)


def test_no_initialiser_is_missing():
    names = {name[:-1] for name in torch.nn.init.__all__ if name.endswith("_")}
    assert names | {"calculate_gain"} == set(init.__all__)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform", {"a": -1, "b": 3}),
        ("normal", {"mean": 2, "std": 0.5}),
        pytest.param("trunc_normal", {"std": 0.02}, marks=pytest.mark.exhaustive),
        ("trunc_normal", {"mean": 1, "std": 2, "a": -1, "b": 2}),
        pytest.param("trunc_normal", {"a": 1.5, "b": 4}, marks=pytest.mark.exhaustive),
        ("xavier_uniform", {"gain": 2}),
        ("xavier_normal", {}),
        ("kaiming_uniform", {"a": 5**0.5}),
        ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal", {"gain": 2}),
    ],
)
def test_the_distribution_is_pytorchs(name, options):
    assert_same_distribution(*both(name, WEIGHT, **options))


@pytest.mark.exhaustive
def test_a_transposed_convolution_has_pytorchs_fans():
    torch.manual_seed(0)
    theirs = torch.nn.init.kaiming_normal_(torch.nn.ConvTranspose2d(120, 20, (3, 4)).weight)
    ours = nn.ConvTranspose2d(120, 20, (3, 4), weight_init=init.kaiming_normal()).init(0)
    np.testing.assert_allclose(ours.weight.std(), theirs.detach().std(), rtol=0.03)


def test_structured_weights_have_pytorchs_structure():
    for shape, groups in [((6, 2, 3), 2), ((4, 5, 2, 3), 1), ((4, 3, 1, 4, 3), 2)]:
        np.testing.assert_array_equal(*both("dirac", shape, groups=groups))
    np.testing.assert_array_equal(*both("eye", (3, 5)))
    ours, theirs = both("sparse", (241, 120), sparsity=0.3, std=2)
    np.testing.assert_array_equal((ours == 0).sum(0), (theirs == 0).sum(0))
    assert_same_distribution(ours, theirs)
    assert len({tuple(column) for column in (ours == 0).T}) == 120
    ours, theirs = (each.reshape(9, 6) for each in both("orthogonal", (9, 2, 3), gain=2))
    np.testing.assert_allclose(ours.T @ ours, theirs.T @ theirs, atol=1e-5)


def test_the_gains_are_pytorchs():
    for name in ("linear", "conv_transpose2d", "sigmoid", "tanh", "relu", "selu", "leaky_relu"):
        for slope in (None, 0.2):
            expected = torch.nn.init.calculate_gain(name, slope)
            assert init.calculate_gain(name, slope) == pytest.approx(expected)
