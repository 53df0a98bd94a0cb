"""Blocks that keep no activations for the backward pass."""

from collections.abc import Callable
from typing import TypeVar

from pytreenet._base import describe
from pytreenet.extend import Module, rematerialize

M = TypeVar("M", bound=Module)


def Remat(block: M, *, policy: Callable[..., bool] | None = None) -> M:
    """`block`, set to compute its activations again in the backward pass and not to keep them.

    It keeps its class, its names and its results. `policy` is one of `jax.checkpoint_policies`.

    >>> nn.Remat(nn.ReLU())
    ReLU() [remat]
    """
    if not isinstance(block, Module):
        raise TypeError(f"Remat takes a module, not {describe(block)}. Use jax.checkpoint on it.")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be one of jax.checkpoint_policies, not {policy!r}.")
    return rematerialize(block, policy)
