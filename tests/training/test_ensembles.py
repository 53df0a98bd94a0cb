import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

X = np.random.default_rng(0).standard_normal((22, 3), np.float32)
Y = (X[:, 0] > 0).astype(np.int32)


def member():
    layers = nn.Dense(5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.2), nn.Dense(2)
    return nn.Sequential(*layers)


def close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), first, second)


def clipped(learning_rate):
    return optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(learning_rate, momentum=0.9))


@pytest.mark.long
def test_each_of_eight_members_trains_as_it_would_alone_in_a_sweep_with_clipping():
    ensemble, rates = nn.Ensemble(member(), 8).init(0, X), np.geomspace(0.01, 0.5, 8)
    tx, options = optax.inject_hyperparams(clipped)(0.1), {"batch_size": 8, "metrics": "accuracy"}

    def fit(trainer):
        return trainer.fit((X, Y), epochs=2, validation=(X, Y), shuffle=False, **options)

    trainer = ptn.Trainer(ensemble, tx, loss=F.cross_entropy, rng=3)
    trainer, history = fit(trainer.with_hyperparams(learning_rate=rates))
    scores, outputs = trainer.evaluate((X, Y), **options), trainer.predict(X, batch_size=8)
    assert np.shape(history["val_accuracy"]) == (2, 8) and np.shape(history.step_losses) == (6, 8)
    first = ptn.Trainer(ensemble[0], tx, loss=F.cross_entropy)
    for i, key in enumerate(jax.random.split(jax.random.key(3), 8)):
        alone = first.replace(model=ensemble[i], rng=key).with_hyperparams(learning_rate=rates[i])
        alone, its_history = fit(alone)
        close(trainer.model[i], alone.model)
        close({name: [v[i] for v in values] for name, values in history.items()}, {**its_history})
        close({name: value[i] for name, value in scores.items()}, alone.evaluate((X, Y), **options))
        close(outputs[i], alone.predict(X, batch_size=8))


def test_an_optimizer_clips_each_member_alone_and_masks_by_a_members_names():
    ensemble = nn.Ensemble(nn.Linear(1, 1), 2).init(0)
    tx = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.masked(optax.set_to_zero(), {"weight": False, "bias": True}),
    )
    grads = {
        "members.weight": jnp.array([[[3.0]], [[0.3]]]),
        "members.bias": jnp.array([[4], [0.4]]),
    }
    _, after = ptn.Optimizer(ensemble, tx).step(ensemble, grads)
    close((after.members.weight - ensemble.members.weight).ravel(), np.array([0.6, 0.3]))
    close(after.members.bias, ensemble.members.bias)


def test_members_train_on_data_of_their_own():
    xs = np.random.default_rng(0).standard_normal((40, 2, 1), np.float32)
    ys = xs * np.array([[[2.0], [-3.0]]], np.float32)
    ensemble = nn.Ensemble(nn.Linear(1, 1), 2, in_axes=1).init(0)
    trainer = ptn.Trainer(ensemble, optax.sgd(0.2), loss=F.mse_loss)
    trainer, _ = trainer.fit((xs, ys), epochs=10, batch_size=10)
    close(trainer.model.members.weight.ravel(), np.array([2, -3]))
    close(trainer.predict(xs, batch_size=16), ys.swapaxes(0, 1))
    leading = trainer.replace(model=trainer.model.replace(in_axes=0))
    assert leading.step(xs.swapaxes(0, 1), ys.swapaxes(0, 1))[1].max() < 1e-6
    with pytest.raises(ValueError, match="in_axes=1"):
        _ = leading.fit((xs, ys))


def test_a_member_that_diverges_is_named():
    ensemble, tx = nn.Ensemble(nn.Linear(3, 1), 3).init(0), optax.inject_hyperparams(optax.sgd)(0.1)
    trainer = ptn.Trainer(ensemble, tx, loss=F.mse_loss)
    trainer = trainer.with_hyperparams(learning_rate=jnp.array([0.1, 1e12, 0.01]))
    with pytest.raises(ptn.NonFiniteError, match="loss of member 1 is inf at step 3") as caught:
        _ = trainer.fit((X, X[:, :1]), epochs=9)
    assert caught.value.trainer.steps == 2


def test_a_run_of_an_ensemble_resumes_with_its_history(tmp_path):
    trainer = ptn.Trainer(
        nn.Ensemble(member(), 2).init(0, X), optax.adam(0.1), loss=F.cross_entropy
    )
    whole, history = trainer.fit((X, Y), epochs=2, progress=True)
    _ = trainer.fit((X, Y), epochs=1, checkpoint=tmp_path / "run")
    resumed, again = trainer.fit((X, Y), epochs=2, checkpoint=tmp_path / "run")
    assert ptn.tree_equal((resumed, {**again}), (whole, {**history}))
    assert ptn.tree_equal(again.step_losses, history.step_losses)


def test_labels_out_of_range_and_hooks_that_would_be_skipped_are_refused():
    ensemble = nn.Ensemble(nn.Linear(3, 2), 2).init(0)
    with pytest.raises(ValueError, match="label 2 is out of range"):
        _ = ptn.Trainer(ensemble, optax.sgd(0.1), loss=F.cross_entropy).step(X, Y + 1)
    hooked = ensemble.register_forward_hook(lambda module, args, output: output.mean(0))
    with pytest.raises(ValueError, match='at="members"'):
        _ = ptn.Trainer(hooked, optax.sgd(0.1), loss=F.cross_entropy).step(X, Y)


def test_a_subclass_that_joins_its_members_trains_as_one_model():
    class Mean(nn.Ensemble):
        def call(self, x):
            return super().forward(x).mean(0)

    model = Mean(nn.Linear(3, 2), 4).init(0)
    _, loss = ptn.Trainer(model, optax.sgd(0.1), loss=F.cross_entropy).step(X, Y)
    close(loss, F.cross_entropy(sum(each(X) for each in model) / 4, Y))
