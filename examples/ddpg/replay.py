"""The agent's memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import pytreenet as ptn


class Transition(NamedTuple):
    """One step, or a batch of them. The pendulum never terminates, so there is no flag for it."""

    state: jax.Array
    action: jax.Array
    reward: jax.Array
    next_state: jax.Array


class Replay(ptn.Module):
    """A ring of the last `capacity` transitions, each shaped like `example`."""

    rows: Transition = ptn.field(buffer=True)
    count: jax.Array = ptn.field(buffer=True)

    def __init__(self, example: Transition, capacity: int) -> None:
        self.capacity = capacity
        self.rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), example)
        self.count = jnp.zeros((), int)

    @ptn.stateful
    def add(self, transition: Transition) -> None:
        for name, rows, x in zip(Transition._fields, self.rows, transition, strict=True):
            if jnp.shape(x) != rows.shape[1:]:  # it might broadcast
                raise ValueError(f"Expected {name} of shape {rows.shape[1:]}, got {jnp.shape(x)}.")
        row = self.count % self.capacity
        self.rows = jax.tree.map(lambda rows, x: rows.at[row].set(x), self.rows, transition)
        self.count += 1

    def sample(self, key: jax.Array, size: int) -> Transition:
        """Draw with replacement. An empty buffer gives NaN, since a traced count cannot raise."""
        chosen = jax.random.randint(key, (size,), 0, jnp.minimum(self.count, self.capacity))
        return Transition(*(jnp.where(self.count > 0, rows[chosen], jnp.nan) for rows in self.rows))
