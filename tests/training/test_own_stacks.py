"""A user's own `Stacked` layer, marked with `independent_members`, trains as `nn.Ensemble` does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import pytreenet as ptn
from pytreenet import extend, nn
from pytreenet.nn import functional as F

X = np.random.default_rng(0).standard_normal((12, 3), np.float32)
Y = X[:, :2] * 2
OPTIONS = {"batch_size": 4, "validation": (X, Y)}


class Committee(extend.Stacked, child="voters"):
    """`Trainer` skips a marked `forward`, so this one need not work."""

    @extend.independent_members(in_axes=lambda self: None)
    def forward(self, x):
        raise NotImplementedError


class NumberedCommittee(Committee, child="voters", numbered=True):
    pass


def stack_of(cls):
    def member(seed):
        return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 2)).init(seed)

    return cls([member(0), member(1)])


@functools.cache
def trainer_of(cls):
    tx = optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5)
    return ptn.Trainer(stack_of(cls), tx, loss=F.mse_loss)


def results(trainer, history):
    return [*trainer.model], {**history}, history.step_losses


@pytest.fixture(scope="module")
def ensemble_run():
    return trainer_of(nn.Ensemble).fit((X, Y), epochs=2, **OPTIONS)


def close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, second)


@pytest.mark.parametrize("cls", [Committee, NumberedCommittee])
def test_it_fits_resumes_evaluates_and_predicts_as_an_ensemble(cls, ensemble_run, tmp_path):
    _ = trainer_of(cls).fit((X, Y), checkpoint=tmp_path / "run", **OPTIONS)
    trainer, history = trainer_of(cls).fit((X, Y), epochs=2, checkpoint=tmp_path / "run", **OPTIONS)
    close(results(trainer, history), results(*ensemble_run))
    expected = ensemble_run[0]
    close(trainer.evaluate((X, Y), batch_size=4), expected.evaluate((X, Y), batch_size=4))
    close(trainer.predict([(X, Y)]), expected.predict(X))


def test_its_members_and_their_optimizer_state_spread_over_a_mesh(ensemble_run):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    tx = optax.sgd(0.1, momentum=0.5)
    trainer = ptn.Trainer(
        stack_of(Committee), tx, loss=F.mse_loss, mesh=mesh, sharding={"voters": P("model")}
    )
    trainer, history = trainer.fit((X, Y), epochs=2, **OPTIONS)
    close(results(trainer, history), results(*ensemble_run))
    velocity = optax.tree.get(trainer.optimizer.state, "trace")["0.weight"]
    assert velocity.addressable_shards[0].data.shape == (1, 4, 3)


def test_a_member_that_diverges_is_named_and_can_be_inspected():
    trainer = trainer_of(Committee).with_hyperparams(learning_rate=jnp.array([0.1, 1e12]))
    with pytest.raises(ptn.NonFiniteError, match=r"loss of member 1 is .* It starts in") as caught:
        _ = trainer.fit((X, Y), batch_size=4)
    loss = caught.value.trainer.inspect(*caught.value.batch).loss
    assert np.isfinite(loss).tolist() == [True, False]


def test_what_would_be_skipped_is_refused_in_the_layers_own_words():
    hooked = stack_of(Committee).register_forward_hook(lambda module, args, output: output)
    with pytest.raises(ValueError, match=r'hooks on the Committee.*at="voters"'):
        _ = ptn.Trainer(hooked, optax.sgd(0.1), loss=F.mse_loss).step(X, Y)

    class Weighted(Committee):
        def __init__(self, models):
            super().__init__(models)
            self.scale = jnp.ones(())

    with pytest.raises(ValueError, match="scale is outside voters"):
        ptn.Trainer(stack_of(Weighted), optax.sgd(0.1), loss=F.mse_loss)


def test_a_field_that_is_only_called_members_is_an_ordinary_field():
    class Club(ptn.Module):
        members: ptn.Module
        n: int = 2
        in_axes: int = 0

        def forward(self, x):
            return self.members(x)

    layer = nn.Linear(3, 2).init(0)
    club, _ = ptn.Trainer(Club(layer), optax.sgd(0.1), loss=F.mse_loss).fit((X, Y))
    plain, _ = ptn.Trainer(layer, optax.sgd(0.1), loss=F.mse_loss).fit((X, Y))
    close(club.model.members, plain.model)
    assert club.optimizer.names == ("members.bias", "members.weight")
