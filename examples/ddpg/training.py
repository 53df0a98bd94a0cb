"""Acting and learning, as one scan over the steps."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from examples.ddpg.agent import Agent, Settings
from examples.ddpg.pendulum import EPISODE_STEPS, MAX_TORQUE, Pendulum
from examples.ddpg.replay import Transition

Carry = tuple[Agent, Pendulum]
DEFAULTS = Settings()


@functools.partial(jax.jit, static_argnames=("episodes", "settings"))
def train(
    seed: int | jax.Array, episodes: int = 100, settings: Settings = DEFAULTS
) -> tuple[Agent, jax.Array]:
    """Give a trained agent and the return of each episode. `jax.vmap` maps it over seeds."""
    agent_key, key = jax.random.split(jax.random.key(seed))
    example = Transition(jnp.zeros(3), jnp.zeros(1), jnp.zeros(()), jnp.zeros(3))
    return resume(Agent(agent_key, example, settings), key, episodes)


@functools.partial(jax.jit, static_argnames="episodes")
def resume(agent: Agent, key: jax.Array, episodes: int) -> tuple[Agent, jax.Array]:
    """Give the agent after more episodes, and the return of each. Use a new key each time."""

    def step(carry: Carry, time: jax.Array) -> tuple[Carry, jax.Array]:
        agent, world = carry
        start_key, action_key, batch_key = jax.random.split(jax.random.fold_in(key, time), 3)
        world = lax.cond(
            time % EPISODE_STEPS == 0, lambda: Pendulum.random(start_key), lambda: world
        )

        state, warm = world.observe(), agent.warm
        action = agent(state, rng=action_key)
        world, reward = world.step(MAX_TORQUE * action)
        agent = agent.remember(Transition(state, action, reward, world.observe()))

        batch = agent.replay.sample(batch_key, agent.settings.batch_size)
        agent = lax.cond(warm, lambda: agent.learn(batch), lambda: agent)
        return (agent, world), reward

    times = jnp.arange(episodes * EPISODE_STEPS)
    (agent, _), rewards = lax.scan(step, (agent, Pendulum(jnp.zeros(()), jnp.zeros(()))), times)
    return agent, rewards.reshape(episodes, EPISODE_STEPS).sum(1)
