"""Blocks that keep no activations for the backward pass."""

from collections.abc import Callable
from typing import TypeVar

from pytreenet._base import describe
from pytreenet.extend import Module, rematerialize

M = TypeVar("M", bound=Module)


def Remat(block: M, *, policy: Callable[..., bool] | None = None) -> M:
    """Returns a copy of `block` that recomputes its activations in the backward pass.

        y = jax.checkpoint(block, policy=policy)(x)

    This saves memory and costs time. The copy keeps the block's class, parameter names, shapes and
    results.

    Arguments:

    - `block`: the module whose activations are not kept.
    - `policy`: one of `jax.checkpoint_policies`, which selects values to keep after all. None keeps
      only the block's inputs.

    >>> nn.Remat(nn.ReLU())
    ReLU() [remat]
    """
    if not isinstance(block, Module):
        raise TypeError(f"Remat takes a module, not {describe(block)}. Use jax.checkpoint on it.")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be one of jax.checkpoint_policies, not {policy!r}.")
    return rematerialize(block, policy)
