"""What PyTorch's own objects become when they are assigned to a field."""

import jax.numpy as jnp
import pytest
import torch

import pytreenet as ptn
from pytreenet import nn


class Box(ptn.Module):
    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


def test_parameters_and_buffers_keep_the_roles_that_they_have_in_pytorch():
    fields = {
        "trained": torch.nn.Parameter(torch.ones(2)),
        "frozen": torch.nn.Parameter(torch.ones(2), requires_grad=False),
        "kept": torch.nn.Buffer(torch.ones(2)),
        "scratch": torch.nn.Buffer(torch.ones(2), persistent=False),
    }
    ours, theirs = Box(**fields), torch.nn.Module()
    for name, value in fields.items():
        setattr(theirs, name, value)
    trained = [name for name, each in theirs.named_parameters() if each.requires_grad]
    assert list(ours.trainable_parameters()) == trained
    assert list(dict(ours.named_buffers())) == list(dict(theirs.named_buffers()))
    assert list(ours.state_dict()) == list(theirs.state_dict())


def test_a_frozen_parameter_is_frozen_however_it_comes_but_loading_changes_no_role():
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    model = Box(listed=[frozen], wrapped=ptn.Parameter(frozen), own=ptn.Parameter(frozen, True))
    assert list(model.register_parameter("added", frozen).trainable_parameters()) == ["own"]
    plain = Box(w=jnp.zeros(2))
    for loaded in (plain.load_state_dict({"w": frozen}), plain.with_arrays({"w": frozen})):
        assert list(loaded.trainable_parameters()) == ["w"]


@pytest.mark.parametrize("layer", [torch.nn.Linear(2, 2), torch.nn.ReLU()])
@pytest.mark.parametrize("hold", [lambda m: Box(fc=m), lambda m: Box(fc=[m]), nn.Sequential])
def test_a_pytorch_module_is_refused_with_the_way_to_port_it(layer, hold):
    with pytest.raises(TypeError, match=r"holds a PyTorch .*ptn.from_torch"):
        hold(layer)
