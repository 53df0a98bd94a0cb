"""`nn.utils` reads PyTorch's checkpoints, and gives PyTorch's outputs, gradients and state."""

import jax
import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations

from pytreenet import nn
from pytreenet.nn import utils


def close(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-4)


def scrambled(module):
    torch.manual_seed(0)
    for name, value in module.state_dict().items():
        if value.is_floating_point() and not name.endswith("base"):
            value.uniform_(0.5 if name == "running_var" else -1, 1.5)
    return module


def rare(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def first(output):
    return output[0] if isinstance(output, tuple) else output


@jax.jit
def step(layer, x):
    def loss(layer):
        layer, y = layer.step(x)
        return jax.numpy.sin(first(y)).sum(), (layer, first(y))

    return jax.grad(loss, has_aux=True)(layer)


@pytest.mark.parametrize(
    ("norm", "options", "layer", "sizes", "shape"),
    [
        ("weight_norm", {}, "Conv1d", (2, 3, 4), (2, 2, 6)),
        rare("weight_norm", {"dim": 2}, "Conv1d", (2, 3, 4), (2, 2, 6)),
        rare("weight_norm", {"dim": None}, "Linear", (4, 3), (2, 4)),
        ("weight_norm", {"dim": -1}, "Linear", (4, 3), (2, 4)),
        rare("weight_norm", {"name": "weight_hh_l0"}, "GRU", (4, 3), (5, 2, 4)),
        ("spectral_norm", {"n_power_iterations": 3}, "Linear", (4, 3), (2, 4)),
        rare("spectral_norm", {"name": "bias"}, "Linear", (4, 3), (2, 4)),
        ("spectral_norm", {}, "ConvTranspose1d", (2, 3, 4), (2, 2, 6)),
        rare("orthogonal", {}, "Linear", (4, 4), (2, 4)),
        ("orthogonal", {}, "Linear", (4, 3), (2, 4)),
        rare("orthogonal", {"orthogonal_map": "cayley"}, "Conv1d", (3, 2, 2), (2, 3, 6)),
    ],
)
def test_a_step_is_pytorchs(norm, options, layer, sizes, shape, normal):
    theirs = scrambled(getattr(parametrizations, norm)(getattr(torch.nn, layer)(*sizes), **options))
    if norm == "orthogonal":  # PyTorch keeps signs on the diagonal, and never trains them.
        theirs.parametrizations.weight.original.data.diagonal(0, -2, -1).fill_(-1)
    ours = getattr(utils, norm)(getattr(nn, layer)(*sizes), **options)
    ours, x = ours.load_state_dict(theirs.state_dict()), normal(*shape)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    expected = first(theirs(torch.tensor(x)))
    expected.sin().sum().backward()
    grads, (ours, y) = step(ours, x)
    close(y, expected)
    for name, parameter in theirs.named_parameters():
        close(grads.get_parameter(name), parameter.grad)
    for name, value in theirs.state_dict().items():
        close(ours.state_dict()[name], value)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated:FutureWarning")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_the_older_names_load(norm, normal):
    theirs = torch.nn.Sequential(getattr(torch.nn.utils, norm)(torch.nn.Linear(4, 3)))
    theirs, x = scrambled(theirs).eval(), normal(2, 4)
    ours = nn.Sequential(getattr(utils, norm)(nn.Linear(4, 3))).eval()
    close(ours.load_state_dict(theirs.state_dict())(x), theirs(torch.tensor(x)))


@pytest.mark.parametrize("order", [1, 2, 3.5, float("inf")])
def test_clipping_is_pytorchs(order, normal):
    grads = [normal(3, 4), normal(5)]
    theirs = [torch.nn.Parameter(torch.zeros(grad.shape)) for grad in grads]
    for parameter, grad in zip(theirs, grads, strict=True):
        parameter.grad = torch.tensor(grad)
    clipped, norm = jax.jit(lambda grads: utils.clip_grad_norm(grads, 0.5, order))(grads)
    close(norm, torch.nn.utils.clip_grad_norm_(theirs, 0.5, order))
    for grad, parameter in zip(clipped, theirs, strict=True):
        close(grad, parameter.grad)


def test_padding_is_pytorchs(normal):
    sequences = [normal(length, 2) for length in (3, 1, 4)]
    for options in [(), (True, -1.5, "left")]:
        expected = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, sequences)], *options)
        close(utils.rnn.pad_sequence(sequences, *options), expected)


@pytest.mark.parametrize("layer", ["Conv1d", "ConvTranspose1d"])
def test_a_fused_convolution_gives_what_pytorchs_two_layers_do(layer, normal):
    def pair(library):
        return library.Sequential(
            getattr(library, layer)(4, 6, 3, groups=2), library.BatchNorm1d(6)
        )

    theirs, x = scrambled(pair(torch.nn)).eval(), normal(2, 4, 5)
    ours = pair(nn).load_state_dict(theirs.state_dict()).eval()
    close(jax.jit(lambda ours: utils.fuse_conv_bn_eval(*ours)(x))(ours), theirs(torch.tensor(x)))
