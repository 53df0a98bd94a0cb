"""Several optimizers, each with its own objective and part of the model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

X = np.ones((4, 1), np.float32)
RULES = {
    "b": optax.inject_hyperparams(optax.sgd)(0.5),
    "a": optax.inject_hyperparams(optax.sgd)(0.25),
}


class Game(ptn.Module):
    def __init__(self):
        self.a, self.b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)


def game(a=2.0, b=3.0):
    return Game().load_state_dict({"a.weight": [[a]], "b.weight": [[b]]})


def product(model, x):
    return model.a(model.b(x)).mean()


OBJECTIVES = {"a": lambda m, x: (-product(m, x), {"size": m.a(x)}), "b": product}


def weights(model):
    return [np.ravel(part.weight).tolist() for part in (model.a, model.b)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_part_follows_its_own_objective_in_the_order_of_the_rules(accumulate):
    trainer = ptn.Trainer(game(), RULES, objective=OBJECTIVES, accumulate=accumulate)
    after, history = trainer.fit(X, validation=X)
    # First b = 3 - 0.5 * 2, and then a = 2 + 0.25 * that.
    assert weights(after.model) == [[2.5], [2.0]] and after.steps == 1
    assert jax.tree.structure(after) == jax.tree.structure(trainer)
    assert history == {
        **{"loss": [2.0], "a_loss": [-4.0], "a_size": [2.0], "b_loss": [6.0]},
        **{"val_loss": [0.0], "val_a_loss": [-5.0], "val_a_size": [2.5], "val_b_loss": [5.0]},
    }


def test_the_sum_of_the_losses_is_that_of_the_whole_data():
    xs = np.arange(1, 8, dtype=np.float32)[:, None]
    objectives = {
        "a": lambda m, x: F.masked_mean(m.a(x), x > 3),
        "b": lambda m, x: jnp.sqrt(m.b(x).mean()),
    }
    trainer = ptn.Trainer(game(), dict.fromkeys("ab", optax.sgd(0.0)), objective=objectives)
    _, history = trainer.fit(xs[::-1], batch_size=5, shuffle=True)
    assert history["loss"] == [pytest.approx(2 * 5.5 + np.sqrt(3 * 4))]


def test_an_ensemble_names_the_parts_of_a_member_and_a_rate_can_be_set_for_one():
    trainer = ptn.Trainer(nn.Ensemble([game(), game(4.0)]), RULES, objective=OBJECTIVES, ema=0.5)
    trainer, _ = trainer.with_hyperparams("b", learning_rate=jnp.array([0.5, 0.25])).step(X)
    assert weights(trainer.model.members) == [[2.5, 4.5], [2.0, 2.0]]
    np.testing.assert_allclose(weights(trainer.averaged.members), [[2.5, 4.5], [2.0, 2.0]], 1e-6)
    still, _ = trainer.with_hyperparams(learning_rate=0.0).select([1]).step(X)
    assert weights(still.model.members) == [[4.5], [2.0]]


def test_inspect_shows_one_parts_update_after_those_before_it():
    trainer = ptn.Trainer(game(), RULES, objective=OBJECTIVES)
    assert trainer.inspect(X, part="a").params["a"]["weight"].diff.item() == -2
    with pytest.raises(TypeError, match="part="):
        trainer.inspect(X)


def test_a_run_on_a_mesh_resumes(tmp_path):
    mesh = jax.make_mesh((4,), ("data",))
    rules = dict.fromkeys("ab", optax.adam(0.1))
    trainer = ptn.Trainer(game(), rules, objective=OBJECTIVES, mesh=mesh)
    _ = trainer.fit(X, epochs=2, checkpoint=tmp_path / "run")
    resumed, _ = trainer.fit(X, epochs=4, checkpoint=tmp_path / "run")
    assert ptn.tree_equal(resumed, trainer.fit(X, epochs=4)[0])
    assert resumed.optimizer["b"].state[0].count == 4


SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("tx", "objective", "message"),
    [
        ({"a": SGD, "c": SGD}, {"a": product, "c": product}, "path='c' matches nothing"),
        ({"a": SGD}, {"a": product}, "b.weight is under none of the paths"),
        ({"a": SGD, "b": SGD}, {"a": product}, "the same dotted paths"),
        ({"a": SGD, "b": SGD}, product, "optax.partition"),
        (SGD, OBJECTIVES, "tx must be a dict"),
        ({"a": SGD, "b": SGD}, {"a": product, "b": None}, "must be a function"),
    ],
)
def test_parts_that_do_not_fit_the_model_are_refused(tx, objective, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ptn.Trainer(game(), tx, objective=objective)
