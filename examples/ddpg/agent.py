"""The agent: four networks, two optimizers and a memory, as one pytree."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

import pytreenet as ptn
from examples.ddpg.replay import Replay, Transition
from pytreenet import nn
from pytreenet.nn import functional as F


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are the Stable-Baselines3 zoo's for the pendulum."""

    hidden: tuple[int, ...] = (400, 300)
    learning_rate: float = 1e-3
    gamma: float = 0.98  # the discount
    tau: float = 0.005  # the share of the way that a target moves in each update
    noise: float = 0.1  # the deviation of the exploration noise
    batch_size: int = 256
    capacity: int = 200_000
    warmup: int = 10_000  # steps of random actions, before any learning

    def __post_init__(self) -> None:
        for name in ("batch_size", "capacity"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be 1 or more, not {getattr(self, name)}.")
        for name in ("gamma", "tau"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {getattr(self, name)}.")


class Actor(ptn.Module):
    """The action to take in a state, from -1 to 1."""

    def __init__(self, hidden: tuple[int, ...], actions: int) -> None:
        self.body = nn.Sequential(*(nn.Dense(units, "relu") for units in hidden))
        self.head = nn.Dense(actions, "tanh")

    def call(self, state: jax.Array) -> jax.Array:
        return self.head(self.body(state))


class Critic(ptn.Module):
    """The discounted return to expect from taking an action in a state."""

    def __init__(self, hidden: tuple[int, ...]) -> None:
        self.body = nn.Sequential(*(nn.Dense(units, "relu") for units in hidden))
        self.head = nn.Dense(1)

    def call(self, state: jax.Array, action: jax.Array) -> jax.Array:
        return self.head(self.body(jnp.concatenate([state, action], -1))).squeeze(-1)


class Agent(ptn.Module):
    """A new agent, for states and actions shaped like those of `example`."""

    def __init__(self, key: jax.Array, example: Transition, settings: Settings) -> None:
        actor_key, critic_key = jax.random.split(key)
        state, action = example.state, example.action
        self.settings = settings
        self.actor = Actor(settings.hidden, len(action)).init(actor_key, state)
        self.critic = Critic(settings.hidden).init(critic_key, state, action)
        self.actor_target, self.critic_target = self.actor, self.critic  # assignment copies
        self.actor_optimizer = ptn.Optimizer(self.actor, optax.adam(settings.learning_rate))
        self.critic_optimizer = ptn.Optimizer(self.critic, optax.adam(settings.learning_rate))
        self.replay = Replay(example, settings.capacity)

    @property
    def warm(self) -> jax.Array:
        """Whether the steps of random actions are over."""
        return self.replay.count >= self.settings.warmup

    def call(self, state: jax.Array) -> jax.Array:
        """An action that explores, which needs `rng=`. The actor alone gives the best one."""
        best = self.actor(state)
        noisy = best + self.settings.noise * jax.random.normal(self.next_key(), best.shape)
        random = jax.random.uniform(self.next_key(), best.shape, minval=-1, maxval=1)
        return jnp.where(self.warm, jnp.clip(noisy, -1, 1), random)

    def target_values(self, batch: Transition) -> jax.Array:
        """What the critic should say: the reward, and the targets' opinion of what follows."""
        future = self.critic_target(batch.next_state, self.actor_target(batch.next_state))
        return batch.reward + self.settings.gamma * future

    @ptn.stateful
    def remember(self, transition: Transition) -> None:
        self.replay = self.replay.add(transition)

    @ptn.stateful
    def learn(self, batch: Transition) -> None:
        """Update the critic, then the actor against the new critic, then both targets."""
        state, action, value = batch.state, batch.action, self.target_values(batch)

        grads = jax.grad(lambda critic: F.mse_loss(critic(state, action), value))(self.critic)
        self.critic_optimizer, self.critic = self.critic_optimizer.step(self.critic, grads)

        grads = jax.grad(lambda actor: -self.critic(state, actor(state)).mean())(self.actor)
        self.actor_optimizer, self.actor = self.actor_optimizer.step(self.actor, grads)

        self.actor_target, self.critic_target = optax.incremental_update(
            (self.actor, self.critic), (self.actor_target, self.critic_target), self.settings.tau
        )
