"""Gymnasium's Pendulum-v1 as a value, so that it can be carried through a scan."""

from typing import Self

import jax
import jax.numpy as jnp

import pytreenet as ptn

EPISODE_STEPS = 200
MAX_TORQUE = 2.0
MAX_SPEED = 8.0
DT = 0.05


class Pendulum(ptn.Module):
    """A rod of 1 m and 1 kg, with a motor too weak to lift it in one swing. Upright is angle 0."""

    angle: jax.Array
    speed: jax.Array

    @classmethod
    def random(cls, key: jax.Array) -> Self:
        """The start of an episode."""
        angle, speed = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return cls(jnp.pi * angle, speed)

    def observe(self) -> jax.Array:
        return jnp.stack([jnp.cos(self.angle), jnp.sin(self.angle), self.speed])

    @ptn.stateful
    def step(self, torque: jax.Array) -> jax.Array:
        """Give `(pendulum, reward)` after one torque, of shape `()` or `(1,)`."""
        torque = jnp.clip(jnp.reshape(torque, ()), -MAX_TORQUE, MAX_TORQUE)
        tilt = (self.angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
        cost = tilt**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        acceleration = 15 * jnp.sin(self.angle) + 3 * torque
        self.speed = jnp.clip(self.speed + acceleration * DT, -MAX_SPEED, MAX_SPEED)
        self.angle += self.speed * DT
        return -cost
