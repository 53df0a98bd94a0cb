"""Training. The model feeds itself, so a step takes no batch."""

from collections.abc import Iterator

import jax
import optax

import pytreenet as ptn
from examples.faster_rcnn.network import FasterRCNN

Losses = dict[str, jax.Array]


@jax.jit
def train_step(
    model: FasterRCNN, opt: ptn.Optimizer, key: jax.Array
) -> tuple[FasterRCNN, ptn.Optimizer, Losses]:
    """Draw a picture, find the four losses, and update the weights."""

    def total(parameters: dict[str, jax.Array]) -> tuple[jax.Array, tuple[FasterRCNN, Losses]]:
        stepped, losses = model.with_arrays(parameters).step(rng=key)
        return sum(losses.values()), (stepped, losses)

    # By name, because the data layer's cursor is an integer, which jax.grad would refuse.
    grads, (stepped, losses) = jax.grad(total, has_aux=True)(model.trainable_parameters())
    opt, stepped = opt.step(stepped, grads)
    return stepped, opt, losses


def train(model: FasterRCNN, steps: int, seed: int = 0) -> Iterator[tuple[FasterRCNN, Losses]]:
    """Adam with a cosine schedule. Yields the next model and the losses after each step."""
    rate = optax.warmup_cosine_decay_schedule(0.0, 1e-3, steps // 20, steps)
    opt = ptn.Optimizer(model, optax.adam(rate))
    for key in jax.random.split(jax.random.key(seed), steps):
        model, opt, losses = train_step(model, opt, key)
        yield model, losses
