"""A user's script. `make typing` checks it with mypy and pyright, and the suite runs it."""

from typing import assert_type

import jax
import jax.numpy as jnp
import optax

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F


class World(ptn.Module):
    p: jax.Array
    v: jax.Array
    bounces: jax.Array = ptn.field(buffer=True, default_factory=lambda: jnp.zeros(()))
    gravity: float = 9.8

    @ptn.stateful(jit=True)
    def step(self, dt: float) -> None:
        self.v += -self.gravity * dt
        self.p += self.v * dt

    @ptn.stateful
    def bounce(self) -> jax.Array:
        self.v, self.bounces = -self.v, self.bounces + 1
        return self.v


class Net(ptn.Module):
    def __init__(self, width: int) -> None:
        self.hidden = nn.Remat(nn.Linear(2, width))
        self.head = nn.Dense(3)

    def forward(self, x: jax.Array) -> jax.Array:
        return self.head(F.relu(self.record("hidden out", self.hidden(x))))


world = World(p=jnp.zeros(2), v=jnp.ones(2))
assert_type(world.step(0.01), World)
assert_type(world.bounce(), tuple[World, jax.Array])
assert_type(world.replace(gravity=1.6), World)
assert_type(world.p, jax.Array)
assert_type(ptn.unstack(ptn.stack([world, world])), list[World])

x, y = jnp.ones((4, 2)), jnp.zeros(4, int)
net = Net(8).init(0, x).eval()
assert_type(net, Net)
assert_type(net.hidden, nn.Linear)
assert_type(net(x), jax.Array)
assert_type(ptn.inspect(net, x).first_nonfinite(), str | None)
assert_type(
    ptn.Optimizer(net, optax.sgd(0.1)).step(net, net.zero_grad()), tuple[ptn.Optimizer, Net]
)
trainer = ptn.Trainer(net, optax.sgd(0.1), loss=F.cross_entropy)
assert_type(trainer.step(x, y), tuple[ptn.Trainer, jax.Array])


def mistakes() -> None:
    """Each line must be reported: both checkers fail on an ignore that is not needed."""
    World(p=jnp.zeros(2))  # type: ignore[call-arg]
    World(jnp.zeros(2), jnp.ones(2), gravity="down")  # type: ignore[arg-type]
    print(world.position)  # type: ignore[attr-defined]
    Net("wide")  # type: ignore[arg-type]
    print(ptn.Trainor)  # type: ignore[attr-defined]
