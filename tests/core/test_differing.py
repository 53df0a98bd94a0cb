"""Stacks whose models differ in a dropout rate. The plain models give the expected values."""

import pickle
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import dropout as dropout_module
from pytreenet.nn import functional as F

RATES = [0.0, 1 / 3, 0.6, 1.0]
X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def net(p):
    return nn.Sequential(nn.Dropout(p), nn.Linear(4, 4))


def nets(rates=RATES):
    return [net(p).init(seed) for seed, p in enumerate(rates)]


def rates_of(ensemble):
    return [member[0].p for member in ensemble]


def assert_computes_as_plain(models, *args, **kwargs):
    def call(model):
        return model(*args, rng=3, **kwargs)

    stacked = jax.jit(jax.vmap(call))(ptn.stack(models))
    for index, expected in enumerate(jax.jit(lambda: [call(model) for model in models])()):
        for ours, theirs in zip(*map(jax.tree.leaves, (stacked, expected)), strict=True):
            np.testing.assert_allclose(ours[index], theirs, rtol=1e-5, atol=1e-6)


class Scaled(ptn.Module):
    __may_differ__: ClassVar = ("gain", "p")
    gain: float
    p: float = 0.0

    def forward(self, x):
        return self.gain * F.dropout(x, self.p, self.training, rng=self.next_key())


@pytest.mark.parametrize("cls", [nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d])
def test_each_dropout_draws_the_plain_mask(cls):
    x = np.ones((16, 2, 2, 2), np.float32)
    x[0] = np.nan
    assert_computes_as_plain([cls(p) for p in RATES], x)


def test_the_threshold_has_every_bit_of_the_rate():
    rates = [0.1, 0.6, 1e-5, 1e-12, 1 - 1e-9, 0.5 - 2**-54, *np.random.default_rng(0).random(30)]
    stack = ptn.stack([nn.Dropout(p) for p in rates])
    found = jax.jit(jax.vmap(dropout_module._threshold))(stack._p_terms)
    assert found.tolist() == [int(p * 2**32) for p in rates]
    assert [layer.p for layer in ptn.unstack(stack)] == rates


def test_attention_with_a_hidden_nan():
    layer = nn.MultiheadAttention(4, 2, batch_first=True).init(0)
    x = X.reshape(2, 3, 4)
    value, hidden = x.copy(), np.array([[False, False, True]] * 2)
    value[:, 2] = np.nan
    layers = [layer.replace(dropout=p) for p in (0.0, 0.6)]
    assert_computes_as_plain(layers, x, x, value, hidden)
    assert "dropout=[0, 0.6]" in repr(ptn.stack(layers))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda p: nn.TransformerEncoderLayer(4, 2, 4, p), marks=pytest.mark.long),
        lambda p: nn.RNN(4, 4, 2, dropout=p),
    ],
)
def test_layers_with_a_dropout_argument(make):
    first = make(0.1).init(0)
    models = [first, make(0.6).load_state_dict(first.state_dict())]
    assert_computes_as_plain(models, X.reshape(3, 2, 4))
    assert ptn.tree_equal(nn.Ensemble(models)[1], models[1])


def test_a_users_layer():
    assert_computes_as_plain([Scaled(2.0, 0.25), Scaled(3.0, 0.5)], X)
    assert nn.Ensemble([Scaled(2.0), Scaled(0.1)])[1].gain == 0.1


def test_members_are_plain_and_the_rates_travel():
    models = nets()
    ensemble = nn.Ensemble(models)
    assert all(map(ptn.tree_equal, ensemble, models))
    assert rates_of(ensemble[[1, 1, 0]]) == [1 / 3, 1 / 3, 0.0]
    assert rates_of(jax.tree.map(lambda array: array[::-1], ensemble)) == RATES[::-1]
    assert rates_of(pickle.loads(pickle.dumps(ensemble)).half()) == RATES
    assert "Dropout(p=[0, 0.333333, 0.6, 1])" in repr(ensemble)
    cut = jax.tree.map(lambda array: array[1], ensemble.members)
    assert rates_of(nn.Ensemble([cut, models[2]])) == [1 / 3, 0.6]
    assert list(nn.Ensemble(nets([0.1, 0.1])).named_buffers()) == []


def test_an_edited_rate_counts():
    ensemble = nn.Ensemble([nn.Dropout(0.1), nn.Dropout(0.6)])
    edited = ensemble.with_arrays({"members.p": jnp.array([0.75, 1.5])})
    y = edited(np.ones(64, np.float32), rng=0)
    assert edited[0].p == 0.75 and set(y[0].tolist()) == {0, 4} and np.isnan(y[1]).all()


def test_each_member_trains_as_the_plain_net(tmp_path):
    models, key = nets([0.1, 0.6]), jax.random.key(5)

    def trainer(model, rng=key):
        return ptn.Trainer(model, optax.adamw(0.1, weight_decay=0.5), loss=F.mse_loss, rng=rng)

    together, _ = trainer(nn.Ensemble(models)).step(X, X)
    alone, _ = trainer(models[1], jax.random.split(key, 2)[1]).step(X, X)
    np.testing.assert_allclose(together.model[1][1].weight, alone.model[1].weight, atol=1e-6)
    ptn.save(tmp_path / "run.safetensors", together)
    loaded = ptn.load(tmp_path / "run.safetensors", trainer(nn.Ensemble(nets([0.5, 0.5]))))
    assert rates_of(loaded.model) == [0.1, 0.6] and ptn.tree_equal(loaded.model, together.model)


def test_a_file_brings_its_rates(tmp_path):
    ensemble, path = nn.Ensemble(nets()), tmp_path / "ensemble.safetensors"
    ptn.save(path, ensemble)
    for like in (nn.Ensemble(net(0.5), 4), nn.Ensemble(nets(RATES[::-1]))):
        assert ptn.tree_equal(ptn.load(path, like), ensemble)
        assert ptn.tree_equal(like.load_state_dict(ensemble.state_dict()), ensemble)
    assert ptn.tree_equal(ptn.load(path, net(0.5)), ensemble.members)


def test_a_file_with_one_number_is_compared_as_a_static_value(tmp_path):
    def ensemble(*pairs):
        linear = nn.Linear(4, 4).init(0)
        return nn.Ensemble([nn.Sequential(nn.Dropout(p), Scaled(g), linear) for p, g in pairs])

    path = tmp_path / "equal.safetensors"
    ptn.save(path, ensemble((0.5, 1.0), (0.5, 1.0)))
    assert rates_of(ptn.load(path, ensemble((0.1, 1.0), (0.6, 1.0)))) == [0.1, 0.6]
    with pytest.warns(UserWarning, match=r"gain is 1.0 in the file and \[1.0, 2.0\] here"):
        loaded = ptn.load(path, ensemble((0.5, 1.0), (0.5, 2.0)))
    assert loaded[1][1].gain == 2.0


def test_a_scan_equals_the_plain_loop():
    blocks = nets([0.0, 0.3, 0.6])
    scan, plain = nn.Scan(blocks), nn.Sequential(*blocks)
    np.testing.assert_allclose(scan(X, rng=1), plain(X, rng=1), atol=1e-6)
    assert ptn.tree_equal(scan.load_state_dict(plain.state_dict()), scan)
    assert ptn.tree_equal(nn.Sequential(*nets([0.5] * 3)).load_state_dict(scan.state_dict()), plain)


@pytest.mark.long
def test_an_ensemble_of_scans():
    scans = [nn.Scan(nets(rates)) for rates in ([0.1] * 2, [0.6] * 2, [0.2, 0.3])]
    assert_computes_as_plain(scans, X)
    ensemble = nn.Ensemble(scans)
    assert all(map(ptn.tree_equal, ensemble, scans))
    np.testing.assert_allclose(ensemble.state_dict()["members.1.0.p"], [0.1, 0.6, 0.3])
