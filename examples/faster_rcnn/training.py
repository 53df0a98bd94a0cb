"""Training. The model feeds itself, so a step takes no batch."""

import jax
import optax

import pytreenet as ptn
from examples.faster_rcnn.network import FasterRCNN
from examples.faster_rcnn.settings import Settings


def objective(model: FasterRCNN) -> tuple[jax.Array, dict[str, jax.Array]]:
    losses = model()
    return sum(losses.values()), losses


def make_trainer(settings: Settings, steps: int, seed: int = 0) -> ptn.Trainer:
    """A new network, with Adam on a schedule that ends after `steps` pictures."""
    rate = optax.warmup_cosine_decay_schedule(0.0, 1e-3, steps // 20, steps)
    model = FasterRCNN(settings, seed).init(seed)
    return ptn.Trainer(model, optax.adam(rate), objective=objective, rng=seed)
