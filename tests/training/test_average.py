"""The moving average of a model."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

XS = np.random.default_rng(0).normal(1, 2, (32, 3)).astype(np.float32)


def test_the_average_weighs_the_steps_by_the_decay_and_is_what_is_evaluated():
    trainer = ptn.Trainer(nn.Linear(3, 3).init(0), optax.sgd(0.05), loss=F.mse_loss, ema=0.8)
    assert ptn.tree_equal(trainer.averaged, trainer.model.eval())
    weights = []
    for _ in range(5):
        trainer, _ = trainer.step(XS, XS)
        weights.append(trainer.model.weight)
    expected = np.average(weights, axis=0, weights=0.8 ** np.arange(4, -1, -1))
    np.testing.assert_allclose(trainer.averaged.weight, expected, atol=1e-6)
    outputs = XS @ expected.T + np.asarray(trainer.averaged.bias)
    np.testing.assert_allclose(trainer.predict(XS), outputs, atol=1e-5)
    assert trainer.evaluate((XS, XS))["loss"] == pytest.approx(((outputs - XS) ** 2).mean(), 1e-5)


@pytest.mark.parametrize("steps", [60, 1100])
def test_the_running_statistics_are_those_of_the_averaged_weights(steps):
    """The weight jumps between 1 and 3, so its average has a variance that no step had."""
    layers = nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, affine=False)
    model = nn.Sequential(*layers).init(0).with_arrays({"0.weight": jnp.ones((1, 1))})

    def objective(model, x):
        return 0 * model(x).sum() + (model[0].weight.sum() - 2) ** 2

    trainer = ptn.Trainer(model, optax.sgd(1.0), objective=objective, ema=0.999)
    trainer, _ = trainer.fit([XS[:, :1]], steps=steps, validate_every=steps)
    assert trainer.averaged[0].weight.item() == pytest.approx(2, abs=0.01)
    variance = XS[:, 0].var(ddof=1)
    assert trainer.averaged[1].running_var.item() == pytest.approx(4 * variance, rel=0.03)
    assert trainer.model[1].running_var.item() == pytest.approx(5 * variance, rel=0.06)


def test_the_average_of_16_bit_weights_moves_by_less_than_they_can():
    model = nn.ModuleDict({"w": jnp.ones((), jnp.bfloat16)})
    trainer = ptn.Trainer(model, optax.sgd(1.0), objective=lambda m, x: m["w"] * x[0], ema=0.999)
    pushes = [0.0] * 200 + [0.25] + [0.0] * 199
    trainer, _ = trainer.fit([np.full(1, push, np.float32) for push in pushes])
    expected = np.average(1 - np.cumsum(pushes), weights=0.999 ** np.arange(399, -1, -1))
    assert trainer.averaged["w"].dtype == jnp.bfloat16
    assert float(trainer.averaged["w"]) == pytest.approx(expected, abs=2**-8)


def test_a_missing_or_useless_decay_is_named():
    model = nn.Linear(3, 3).init(0)
    with pytest.raises(AttributeError, match=r"ema=0\.999"):
        _ = ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss).averaged
    with pytest.raises(ValueError, match="ema must be between 0 and 1"):
        ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss, ema=1)
