"""Picking an ensemble's members, and giving each its own resample."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

XS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@functools.cache
def swept(on_mesh=False):
    options = {"mesh": jax.make_mesh((4,), ("data",)), "sharding": {"*": "data"}} if on_mesh else {}
    rule = optax.inject_hyperparams(optax.adam)(0.1)
    model = nn.Ensemble(nn.Linear(3, 3), 4).init(0)
    trainer = ptn.Trainer(model, rule, loss=F.mse_loss, ema=0.5, **options)
    return trainer.with_hyperparams(learning_rate=jnp.array([0.1, 0.2, 0.3, 0.4])).step(XS, XS)[0]


@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize(
    ("members", "rows"), [([3, 3, 0, 1], [3, 3, 0, 1]), ([-1], [3]), ([True, False] * 2, [0, 2])]
)
def test_selected_members_go_on_as_they_would_have(on_mesh, members, rows):
    selected, _ = swept(on_mesh).select(members).step(XS, XS)
    whole, _ = swept(on_mesh).step(XS, XS)
    assert len(selected.model) == len(rows)
    for ours, theirs in [(selected.model, whole.model), (selected.averaged, whole.averaged)]:
        expected = np.asarray(theirs.members.weight)[rows]
        np.testing.assert_allclose(ours.members.weight, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("members", "message"), [([4], "no member 4"), ([], "at least one"), (2, "a list of indices")]
)
def test_members_that_are_not_there_are_refused(members, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        _ = swept().select(members)


def counting(rng=0):
    """Each step adds to a member's `seen[i]` the times that example `i` is in its batch."""
    model = nn.Ensemble([nn.ModuleDict({"seen": jnp.zeros(200)})] * 3)

    def objective(member, index, double):
        return -member["seen"][index].sum() + 1e3 * abs(double - 2 * index).sum()

    return ptn.Trainer(model, optax.sgd(1.0), objective=objective, rng=rng)


def test_each_member_has_one_resample_for_all_epochs_and_validation_is_shared(tmp_path):
    data = np.arange(200), 2 * np.arange(200)
    options = {"bootstrap": True, "batch_size": 100, "checkpoint": tmp_path / "run"}
    once, history = counting().fit(data, validation=data, **options)
    seen = np.asarray(once.model.members["seen"])
    assert seen.sum(1).tolist() == [200] * 3 and len(np.unique(seen, axis=0)) == 3
    assert (abs((seen == 0).mean(1) - np.exp(-1)) < 0.08).all()
    assert (history["loss"][0] <= 0).all()  # The two arrays of an example have stayed together.
    assert history["val_loss"][0].tolist() == [-100] * 3
    twice, _ = counting(rng=5).fit(data, validation=data, epochs=2, **options)
    np.testing.assert_array_equal(twice.model.members["seen"], 2 * seen)


def test_what_cannot_be_resampled_is_refused():
    with pytest.raises(ValueError, match="a loader gives only batches"):
        _ = swept().fit([(XS, XS)], bootstrap=True)
    single = ptn.Trainer(nn.Linear(3, 3).init(0), optax.sgd(0.1), loss=F.mse_loss)
    with pytest.raises(ValueError, match="single model"):
        _ = single.fit((XS, XS), bootstrap=True)


def test_a_resumed_sweep_of_other_dropout_rates_is_named(tmp_path):
    def fit(rates, epochs):
        nets = [nn.Sequential(nn.Linear(3, 3), nn.Dropout(rate)).init(0) for rate in rates]
        trainer = ptn.Trainer(nn.Ensemble(nets), optax.sgd(0.1), loss=F.mse_loss)
        return trainer.fit((XS, XS), epochs=epochs, checkpoint=tmp_path / "run")[0]

    fit([0.1, 0.6], 1)
    with pytest.warns(UserWarning, match="has its own hyperparameters"):
        assert fit([0.1, 0.3], 2).select([1, 0]).model[0][1].p == 0.6
