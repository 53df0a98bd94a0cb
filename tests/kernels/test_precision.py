"""A matrix product keeps the precision that it was traced under, which matters on accelerators."""

import jax
import jax.numpy as jnp
import pytest

from pytreenet import kernels
from pytreenet.nn import functional as F


def attention(q, k):
    return kernels.attend((q, k, k), (), None, kernels.Options(time=0, scale=1.0))


def recurrence(drive, weight):
    inputs = kernels.Inputs(drive, None, None, (drive[0],))
    return kernels.recur("RNN_TANH", weight, inputs, None, False)[0]


def convolution(x, weight):
    return kernels.conv(x, weight, stride=(1,), padding=((0, 0),), dilation=(1,), groups=1)


LAYERS = {
    "dense": (F.linear, (128, 9), (70, 9)),
    "thin dense": (F.linear, (2, 256), (260, 256)),
    "attention": (attention, (5, 2, 8), (7, 2, 8)),
    "recurrence": (recurrence, (3, 2, 8), (8, 8)),
    "convolution": (convolution, (2, 3, 9), (4, 3, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_value_and_gradient_keep_a_precision_that_is_set_inside_jit(backend, name):
    layer, *shapes = LAYERS[name]

    @jax.jit
    def loss(*arrays):
        with jax.default_matmul_precision("highest"):
            y = layer(*arrays)
        return F.relu(y).sum()  # this may join the layer, outside the block

    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    for function in (loss, jax.jit(jax.value_and_grad(loss, (0, 1)))):
        text = jax.export.export(function, platforms=["tpu"])(*arrays).mlir_module()
        lines = text.splitlines()
        products = [line for line in lines if ".dot_general " in line or ".convolution(" in line]
        assert products and all("HIGHEST" in line for line in products)
