"""Recognising PyTorch's parameters and modules when they are assigned to a field."""

import sys
from typing import Any

import jax

from pytreenet._fingerprints import find_inside, package_of
from pytreenet.core.fields import Declared


def with_torch_role(value: Any) -> Any:
    """`value`, declared as frozen or as a buffer if PyTorch has marked it so.

    A role that is declared here as well, as in `ptn.Parameter(value, requires_grad=True)`, wins.
    """
    nn = sys.modules.get("torch.nn")
    tensor, role = (value.value, value.role) if isinstance(value, Declared) else (value, {})
    if nn is None or package_of(type(tensor)) != "torch" or role.get("buffer"):
        return value
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return Declared(tensor, {"buffer": False, "frozen": True} | role)
    if getattr(tensor, "_is_buffer", False) and not role:  # `torch.nn.Buffer` sets this.
        return Declared(tensor, {"buffer": True, "persistent": tensor.persistent})
    return value


def refuse_torch_module(value: Any, name: str, holds_array: bool) -> None:
    """Raise if the static `value` is one of PyTorch's layers, or hides the arrays of one."""
    nn = sys.modules.get("torch.nn")
    if nn is None:
        return
    if holds_array:
        found = find_inside(value, lambda item: isinstance(item, nn.Module))
    else:  # `Identity`, or a user's own module that has no arrays, may work on JAX's arrays.
        layers = (item for item in jax.tree.leaves(value) if isinstance(item, nn.Module))
        built_in = (each for each in layers if package_of(type(each)) == "torch")
        found = next((each for each in built_in if type(each) is not nn.Identity), None)
    if found is not None:
        raise TypeError(
            f"{name} holds a PyTorch {type(found).__name__}, which JAX cannot run. "
            "Convert it first, with ptn.from_torch(module, example_input)."
        )
