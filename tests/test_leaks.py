"""Nothing that the library or JAX caches keeps a discarded model's arrays."""

import gc

import jax
import jax.numpy as jnp
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

WIDTH = 37  # marks the arrays of these tests
X = jnp.ones((4, 3)).cumsum(0)


def blank():
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))
    return nn.Sequential(
        nn.Dense(WIDTH), nn.BatchNorm1d(WIDTH), nn.Remat(block), nn.Scan(block, 2), nn.Dense(3)
    )


def trainer():
    return ptn.Trainer(blank().init(0, X), optax.sgd(0.1), loss=F.mse_loss)


def reloaded(path):
    ptn.save(path, blank().init(0, X))
    return ptn.load(path, blank())


USES = {
    "init": lambda path: blank().init(0, X),
    "new head": lambda path: nn.Sequential(nn.Linear(3, WIDTH).init(0), nn.Dense(2)).init(0, X),
    "ensemble": lambda path: nn.Ensemble(nn.Dense(WIDTH), 2).init(0, X)(X),
    "step": lambda path: blank().init(0, X).step(X, rng=0),
    "inspect": lambda path: ptn.inspect(blank().init(0, X), X, rng=0, loss=jnp.sum).layers,
    "summary": lambda path: str(ptn.summary(blank().init(0, X), X)),
    "load": reloaded,
    "fit": lambda path: trainer().fit((X, X), batch_size=2)[0].predict(X),
}


def marked():
    gc.collect()
    return sum(WIDTH in array.shape for array in jax.live_arrays())


def test_a_kept_model_is_counted():
    before, model = marked(), nn.Linear(3, WIDTH).init(0)
    assert marked() - before == len(model.state_dict())


@pytest.mark.parametrize("use", USES)
@pytest.mark.sampled
def test_a_discarded_result_is_freed(use, tmp_path):
    USES[use](tmp_path / "model.safetensors")
    before = marked()
    USES[use](tmp_path / "model.safetensors")
    assert marked() == before
