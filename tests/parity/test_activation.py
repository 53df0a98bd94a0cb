import numpy as np
import pytest
import torch

from pytreenet import nn
from pytreenet.nn import functional as F

# Every kink, both sides of each, and values that overflow a careless formula.
POINTS = np.float32([-100, -21, -6, -3, -2, -1, -0.3, 0, 0.4, 1, 2, 3, 4, 6, 21, 100])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *((name, ()) for name in ("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU")),
        *((name, ()) for name in ("GELU", "SiLU", "Mish", "Sigmoid", "LogSigmoid", "Tanh", "GLU")),
        *((name, ()) for name in ("Hardtanh", "Hardswish", "Hardsigmoid", "Softplus", "Softsign")),
        ("LeakyReLU", (1.5,)),
        ("ELU", (0.4,)),
        ("CELU", (0.4,)),
        ("CELU", (-2.0,)),
        ("GELU", ("tanh",)),
        ("Hardtanh", (-2, 4)),
        ("Softplus", (0.5, 1)),
        ("Softplus", (-2,)),
        ("Softmax", (0,)),
        ("LogSoftmax", (-1,)),
    ],
    ids=str,
)
def test_values_and_gradients_match_at_the_kinks_and_in_the_tails(same_layer, name, args):
    same_layer(name, POINTS, *args)


@pytest.mark.parametrize(
    ("name", "arg"), [("PReLU", 4), ("PReLU", 1), ("GLU", 1), ("Softmax", 1), ("LogSoftmax", -2)]
)
def test_activations_along_an_axis_match(same_layer, name, arg):
    same_layer(name, (2, 4, 3), arg)


def test_one_hot_has_pytorchs_values():
    labels = np.array([[0, 3, 1], [2, 2, 0]])
    for classes in (-1, 6):
        wanted = torch.nn.functional.one_hot(torch.tensor(labels), classes)
        np.testing.assert_array_equal(F.one_hot(labels, classes), wanted)


@pytest.mark.parametrize(
    ("name", "rank"), [("Dropout", 0), *((f"Dropout{n}d", n) for n in (1, 2, 3))]
)
def test_dropout_has_pytorchs_scale_and_drops_the_same_kind_of_slice(same_layer, name, rank):
    torch.manual_seed(0)
    x = np.ones((30, 40, *(2, 3, 2)[:rank]), np.float32)
    ours, theirs = getattr(nn, name)(0.3)(x, rng=0), getattr(torch.nn, name)(0.3)(torch.tensor(x))
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), rtol=1e-6)
    for axis in range(x.ndim):
        assert np.ptp(np.asarray(ours), axis).any() == np.ptp(theirs.numpy(), axis).any()
    same_layer(name, x, 0.3, modes=(False,))
