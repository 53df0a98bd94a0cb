"""Checking that an imported model computes what its original does."""

import copy
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import torch


def floating_arrays(output):
    """The floating arrays in an output of either library, in order."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [array for item in output for array in floating_arrays(item)]
    is_floating = "float" in str(getattr(output, "dtype", ""))
    return [output] if is_floating else []


def assert_close(ours, theirs, tolerance=1e-4, name=""):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, name
    scale = max(float(np.abs(theirs).max(initial=0)), 1)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=name)


def as_jax(tree):
    return jax.tree.map(lambda x: jnp.asarray(x.numpy()) if torch.is_tensor(x) else x, tree)


def assert_same_outputs(model, module, *args, tolerance=1e-4, **kwargs):
    ours = jax.jit(lambda model, args, kwargs: model(*args, **kwargs))(
        model, *as_jax((args, kwargs))
    )
    with torch.no_grad():
        theirs = module(*copy.deepcopy(args), **kwargs)
    pairs = list(zip(floating_arrays(ours), floating_arrays(theirs), strict=True))
    assert pairs
    for pair in pairs:
        assert_close(*pair, tolerance)


def assert_same_step(model, module, *args, tolerance=1e-4, **kwargs):
    """The outputs, the gradients and the state after one call are PyTorch's."""

    def weights_for(array):
        return np.cos(np.arange(np.prod(array.shape, dtype=int), dtype=np.float32)).reshape(
            array.shape
        )

    def loss_of(parameters, model, args, kwargs):
        model, output = model.with_arrays(parameters).step(*args, **kwargs, rng=0)
        arrays = floating_arrays(output)
        return sum((x * weights_for(x)).sum() for x in arrays), (model.state_dict(), arrays)

    gradients, (state, ours) = jax.jit(jax.grad(loss_of, has_aux=True))(
        model.trainable_parameters(), model, *as_jax((args, kwargs))
    )
    module.zero_grad()
    theirs = floating_arrays(module(*copy.deepcopy(args), **kwargs))
    sum((x * torch.tensor(weights_for(x))).sum() for x in theirs).backward()

    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair, tolerance, "an output")
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    assert gradients.keys() == trained.keys()
    expected = {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in trained.items()}
    # A gradient that is zero in theory is rounding noise, of the size of the other gradients'.
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        scale = max(float(gradient.abs().max()), largest / 100)
        assert_close(gradients[name] / scale, gradient / scale, 10 * tolerance, name)
    assert state.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        assert_close(state[name], tensor, tolerance, name)
