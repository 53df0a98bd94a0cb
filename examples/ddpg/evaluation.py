"""Scoring on Gymnasium's own pendulum, so that a fault in ours cannot flatter the agent."""

import contextlib
from collections.abc import Callable

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from examples.ddpg.pendulum import EPISODE_STEPS, MAX_TORQUE


def evaluate(actor: Callable[[jax.Array], jax.Array], episodes: int = 100) -> np.ndarray:
    """The return of each episode, with no exploration. Episode i starts from Gymnasium's seed i."""
    torques = jax.jit(lambda states: MAX_TORQUE * actor(states))
    returns = np.zeros(episodes)
    with contextlib.closing(gymnasium.make_vec("Pendulum-v1", episodes, "sync")) as worlds:
        states, _ = worlds.reset(seed=0)
        for _ in range(EPISODE_STEPS):
            states, rewards, *_ = worlds.step(np.asarray(torques(jnp.asarray(states))))
            returns += rewards
    return returns
