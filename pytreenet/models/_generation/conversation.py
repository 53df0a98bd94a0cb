"""The cache that `generate` returns, and takes again for the next turn."""

from dataclasses import dataclass

import jax
import numpy as np

from pytreenet import nn
from pytreenet._base import warn_user
from pytreenet.models._generation.caches import Stored


@dataclass(frozen=True, eq=False, repr=False)
class Conversation:
    """What `model` computed for the first `cached[row]` of each row's `tokens`."""

    model: nn.Module
    caches: list[Stored]
    tokens: np.ndarray
    cached: np.ndarray
    prompt_lengths: np.ndarray

    def __repr__(self) -> str:
        return f"<a cache of {type(self.model).__name__} with {self.cached.tolist()} tokens>"

    def reusable(self, model: nn.Module, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For each of the padded prompts, how many of its first tokens need not be read again.

        A tokenizer may cut an earlier reply into other tokens than the model did. So the cache
        serves as far as the two agree, and never changes the result.
        """
        if not _is_same_model(model, self.model):
            raise ValueError(
                "This cache was made by another model, or before this one was changed. Drop cache=."
            )
        if len(ids) != len(self.tokens):
            raise ValueError(
                f"This cache holds {len(self.tokens)} texts, and there are {len(ids)} prompts. "
                "Pass one prompt for each, or drop cache=."
            )
        width = min(ids.shape[1], self.tokens.shape[1])
        agreeing = np.cumprod(ids[:, :width] == self.tokens[:, :width], axis=1).sum(axis=1)
        shared = np.minimum(agreeing, lengths)
        is_unrelated = 2 * shared < self.prompt_lengths
        if is_unrelated.any():
            row = is_unrelated.argmax()
            warn_user(
                f"Prompt {row} starts with only {shared[row]} of the {self.prompt_lengths[row]} "
                "tokens of the prompt that made this cache, and the model sees no others. Pass the "
                "whole conversation, not just the new turn. To start another one, drop cache=."
            )
        usable: np.ndarray = np.minimum(shared, np.minimum(self.cached, lengths - 1))
        return usable.astype(np.int32)


def _is_same_model(first: nn.Module, second: nn.Module) -> bool:
    if first is second:
        return True
    if jax.tree.structure(first) != jax.tree.structure(second):  # type: ignore[operator]
        return False
    return all(a is b for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True))
