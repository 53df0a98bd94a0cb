"""Building one layer in both libraries and comparing everything that it computes."""

import jax
import numpy as np
import pytest
import torch

from pytreenet import nn


def _close(ours, theirs, what):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, what
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=what)


@jax.jit
def _step(layer, x, cotangent):
    def run(layer, x):
        layer, y = layer.step(x)
        return y, layer

    y, pull_back, layer = jax.vjp(run, layer, x, has_aux=True)
    return layer, y, *pull_back(cotangent)


@pytest.fixture
def same_layer():
    """Check `nn.<name>(*args, **options)` on an input, or on random ones of a shape.

    PyTorch's arrays are randomised and loaded strictly. Then one step in each of `modes` (True is
    training) compares the output, every gradient and the state.
    """

    def check(name, input, *args, modes=(True,), **options):
        torch.manual_seed(0)
        theirs, ours = (getattr(library, name)(*args, **options) for library in (torch.nn, nn))
        if name.startswith("Lazy"):
            theirs(torch.zeros(input))
        for key, value in theirs.state_dict().items():
            if value.is_floating_point():
                value.uniform_(0.5 if key == "running_var" else -1.0, 1.5)
        ours = ours.load_state_dict(theirs.state_dict())
        assert list(ours.state_dict()) == list(theirs.state_dict())
        for training in modes:
            x = torch.randn(input) * 2 + 0.5 if isinstance(input, tuple) else torch.tensor(input)
            theirs.train(training).zero_grad()
            wanted = theirs(x.requires_grad_())
            cotangent = torch.randn(wanted.shape)
            wanted.backward(cotangent)
            ours, y, grads, dx = _step(ours.train(training), x.detach().numpy(), cotangent.numpy())
            _close(y, wanted, "output")
            _close(dx, x.grad, "input gradient")
            for key, parameter in theirs.named_parameters():
                _close(grads.get_parameter(key), parameter.grad, f"gradient of {key}")
            for key, value in theirs.state_dict().items():
                _close(ours.state_dict()[key], value, key)

    return check


@pytest.fixture
def same_function():
    """Check `F.<name>` and its input gradient. A NumPy array among the arguments is a tensor."""

    def check(name, x, *args, **options):
        tensors = [torch.tensor(a) if isinstance(a, np.ndarray) else a for a in (x, *args)]
        wanted = getattr(torch.nn.functional, name)(
            tensors[0].requires_grad_(), *tensors[1:], **options
        )
        cotangent = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0))
        wanted.backward(cotangent)

        @jax.jit
        def run(x, cotangent):
            y, pull_back = jax.vjp(lambda x: getattr(nn.functional, name)(x, *args, **options), x)
            return y, *pull_back(cotangent)

        y, dx = run(x, cotangent.numpy())
        _close(y, wanted, "output")
        _close(dx, tensors[0].grad, "input gradient")

    return check


@pytest.fixture
def normal():
    """`normal(2, 3)` is a float32 array of that shape."""
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)
