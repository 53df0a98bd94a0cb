"""Comparisons for layers that take or give several arrays, and for whole training runs."""

import functools

import jax
import numpy as np
import optax
import torch

import pytreenet as ptn
from pytreenet import nn


def close(ours, theirs, what):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, what
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=False, err_msg=what)


def tensors(tree):
    return jax.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tree)


def twins(construct):
    """`construct(library)` in both libraries, holding the same random parameters."""
    torch.manual_seed(0)
    ours, theirs = construct(nn), construct(torch.nn)
    for parameter in theirs.parameters():
        torch.nn.init.uniform_(parameter, -0.6, 0.6)
    ours = ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


def same_call(ours, theirs, *inputs, their_call=None, **options):
    """Compare the outputs, and the gradients of the parameters and of the floats in `inputs`."""
    given = tensors(inputs)
    for tensor in jax.tree.leaves(given):
        tensor.requires_grad_(tensor.is_floating_point())
    wanted = jax.tree.leaves((their_call or theirs)(*given, **tensors(options)))
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(output.shape, generator=generator) for output in wanted]
    torch.autograd.backward(wanted, cotangents)
    is_module = isinstance(ours, nn.Module)

    def call(layer, inputs):
        return jax.tree.leaves((layer if is_module else ours)(*inputs, **options))

    # The arrays are tiny, so optimising the machine code would be most of a test's time.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def run(layer, inputs, cotangents):
        outputs, pull_back = jax.vjp(call, layer, inputs)
        return outputs, *pull_back(cotangents)

    cotangents = [cotangent.numpy() for cotangent in cotangents]
    outputs, grads, of_inputs = run(ours if is_module else None, inputs, cotangents)
    for output, expected in zip(outputs, wanted, strict=True):
        close(output, expected, "output")
    for grad, tensor in zip(jax.tree.leaves(of_inputs), jax.tree.leaves(given), strict=True):
        if tensor.requires_grad:
            close(grad, tensor.grad, "input gradient")
    for name, parameter in theirs.named_parameters() if is_module else ():
        close(grads.get_parameter(name), parameter.grad, f"gradient of {name}")


def same_training(construct, logits, ids, labels):
    """Ten AdamW steps on the cross-entropy of `logits(model, ids)` give the same losses."""
    ours, theirs = twins(construct)
    optimizer = ptn.Optimizer(ours, optax.adamw(0.01, weight_decay=0.1))
    their_optimizer = torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1)

    def loss(library, model, ids, labels):
        return library.functional.cross_entropy(logits(model, ids).swapaxes(1, 2), labels)

    @jax.jit
    def step(optimizer, model):
        value, grads = jax.value_and_grad(loss, 1)(nn, model, ids, labels)
        return *optimizer.step(model, grads), value

    losses = []
    for number in range(10):
        optimizer, ours, value = step(optimizer, ours)
        their_optimizer.zero_grad()
        wanted = loss(torch.nn, theirs, *tensors((ids, labels)))
        wanted.backward()
        their_optimizer.step()
        close(value, wanted, f"loss {number}")
        losses.append(value)
    assert losses[-1] < losses[0] - 0.1
