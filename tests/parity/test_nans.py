"""Each layer's output and gradients hold a NaN wherever PyTorch's do, also inside a fused sum."""

import jax
import numpy as np
import pytest
import torch

from pytreenet import kernels, nn

# These are large enough for the compiled kernels, and for the reductions that XLA fuses.
IMAGE, SEQUENCE = (4, 32, 24, 20), (40, 8, 64)
ACTIVATIONS = """CELU ELU GELU GLU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU
    ReLU ReLU6 SELU SiLU Sigmoid Softplus Softsign Tanh"""

# Each layer is written once for both libraries, with `nn` as either.
ON_IMAGES = [
    *(f"nn.{name}()" for name in ACTIVATIONS.split()),
    "nn.GELU('tanh')",
    "nn.Softmax(1)",
    "nn.LogSoftmax(-1)",
    "nn.Dropout(0.9)",
    "nn.Dropout(1.0)",
    "nn.Dropout2d(0.9)",
    "nn.MaxPool2d(2)",
    "nn.MaxPool2d(3, 2, 1, ceil_mode=True)",
    "nn.MaxPool2d(3, 1, dilation=2)",
    "nn.MaxPool2d(7, 1, 3)",
    "nn.AvgPool2d(3, 2, 1)",
    "nn.AdaptiveMaxPool2d(1)",
    "nn.AdaptiveMaxPool2d((5, 3))",
    "nn.AdaptiveAvgPool2d((5, 3))",
    "nn.BatchNorm2d(32)",
    "nn.BatchNorm2d(32).eval()",
    "nn.InstanceNorm2d(32, affine=True)",
    "nn.GroupNorm(4, 32)",
    "nn.LayerNorm(20)",
    "nn.RMSNorm(20)",
    "nn.LocalResponseNorm(3)",
    "nn.Upsample((31, 9))",
    "nn.Upsample(scale_factor=2, mode='bilinear')",
    "nn.Upsample((47, 39), mode='bilinear', align_corners=True)",
    "nn.Upsample((25, 31), mode='bicubic')",
    "nn.Conv2d(32, 32, 3)",
    "nn.Conv2d(32, 8, 3, 2, 1)",
    "nn.Conv2d(32, 32, 3, 2, 1, groups=32)",
    "nn.ConvTranspose2d(32, 4, 3, 2)",
    "nn.ConvTranspose2d(32, 32, 3, 2, groups=32)",
    "nn.Sequential(nn.Conv2d(32, 8, 1), nn.ReLU(), nn.MaxPool2d(2))",
    "nn.Sequential(nn.BatchNorm2d(32).eval(), nn.ReLU())",
    "nn.Sequential(nn.GroupNorm(4, 32), nn.ReLU())",
]
ON_SEQUENCES = [
    "nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU())",
    "nn.RNN(64, 64, nonlinearity='relu')",
    "nn.GRU(64, 64)",
    "nn.LSTM(64, 64, bidirectional=True)",
    "nn.TransformerEncoderLayer(64, 4, 32, 0.0)",
]
INPUTS = dict.fromkeys(ON_IMAGES, IMAGE) | dict.fromkeys(ON_SEQUENCES, SEQUENCE)

# At a NaN, PyTorch's vector code gives these a gradient of 0, and its scalar code does not.
CLAMPS = "nn.Hardsigmoid()", "nn.Hardtanh()", "nn.ReLU6()"


def first(output):
    return output[0] if isinstance(output, tuple) else output


def in_pytorch(layer, x):
    x = torch.tensor(x, requires_grad=True)
    y = first(layer(x))
    (y * y).sum().backward()
    gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return {"output": y.detach(), "sum": y.detach().sum((1, -1)), "input": x.grad, **gradients}


def in_pytreenet(layer, x):
    def run(layer, x):
        return first(layer.step(x, rng=jax.random.key(0))[1])

    y, pull_back = jax.vjp(jax.jit(run), layer, x)
    d_layer, dx = pull_back(2 * y)
    sums = jax.jit(lambda layer, x: run(layer, x).sum((1, -1)))(layer, x)
    return {"output": y, "sum": sums, "input": dx, **dict(d_layer.named_parameters())}


@pytest.mark.parametrize("backend", [None, "jax"])
@pytest.mark.parametrize("source", INPUTS)
def test_a_nan_reaches_the_same_results_as_in_pytorch(normal, source, backend):
    theirs, ours = (eval(source, {"nn": library}) for library in (torch.nn, nn))
    ours = ours.load_state_dict(theirs.state_dict())
    x = normal(*INPUTS[source])
    x[(1, 5, 10, 11)[: x.ndim]] = x[(3, 2, 7, 4)[: x.ndim]] = np.nan
    with kernels.use_backend(backend):
        found = in_pytreenet(ours, x)
    for name, wanted in in_pytorch(theirs, x).items():
        expected = np.isnan(x) if source in CLAMPS and name == "input" else wanted.isnan()
        np.testing.assert_array_equal(np.isnan(found[name]), expected, err_msg=name)
