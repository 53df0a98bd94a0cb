"""Our layers on the samples with which PyTorch tests its own, in both modes."""

import functools
import warnings
from typing import NamedTuple

import jax
import pytest
import torch
from torch.utils import _pytree as torch_tree

from pytreenet import nn

from .samples import Call, compare, run_all, spread, translated

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_modules import module_db

# The samples that we refuse: the layers, the text of our error, and the reason.
REFUSALS = {}

ENTRIES = {entry.module_cls.__name__: entry for entry in module_db}


class Sample(NamedTuple):
    constructor: Call
    forward: Call
    training: bool

    def __str__(self):
        return f"{self.constructor} on {self.forward}, training={self.training}"


@functools.lru_cache(1)
def samples_of(name):
    entry, samples = ENTRIES[name], []
    torch.manual_seed(0)
    for training in (True, False):
        with warnings.catch_warnings(action="ignore"):
            inputs = entry.module_inputs_func(
                entry, device="cpu", dtype=torch.float32, requires_grad=True, training=training
            )
        for each in inputs:
            parts = each.constructor_input, each.forward_input
            samples.append(Sample(*(Call(list(p.args), dict(p.kwargs)) for p in parts), training))
    return samples


def log_softmax_first(layer, args):
    return jax.nn.log_softmax(args[0]), *args[1:]


def check(name, sample):
    args, kwargs = sample.constructor.args, sample.constructor.kwargs
    with warnings.catch_warnings(action="ignore"):
        theirs = getattr(torch.nn, name)(*args, **kwargs).float().train(sample.training)
        if name.startswith("Lazy"):
            theirs(*sample.forward.args)
    with torch.no_grad():  # A bias of zeros or a weight of ones would hide a mistake.
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    args, kwargs = torch_tree.tree_map(translated, (args, kwargs))
    layer = getattr(nn, name)(*args, **kwargs).load_state_dict(theirs.state_dict())

    if name == "CTCLoss":  # PyTorch's gradient is right only through a log-softmax.
        theirs.register_forward_pre_hook(lambda _, args: (args[0].log_softmax(-1), *args[1:]))
        layer = layer.register_forward_pre_hook(log_softmax_first)

    def ours(layer, *args, **kwargs):
        return layer.step(*args, **kwargs, rng=0)

    return compare(theirs, ours, sample.forward, layer.train(sample.training))


@pytest.mark.parametrize("part", ["some", pytest.param("rest", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", ENTRIES)
def test_a_layer_agrees_on_pytorchs_samples(name, part):
    some, rest = spread(samples_of(name), 2)
    run_all(name, some if part == "some" else rest, functools.partial(check, name), REFUSALS)
