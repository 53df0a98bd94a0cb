"""The loss and the metrics over several batches, and the mistakes that would give a wrong one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

X = np.random.default_rng(0).standard_normal((8, 3), np.float32)
Y = np.array([0, -100, -100, 0, 1, 1, 0, 1])
MODEL, COLUMN = nn.Linear(3, 2).init(0), nn.Linear(3, 1).init(0)
WEIGHTS = jnp.array([0.01, 0.1])


def trainer(model=MODEL, **options):
    return ptn.Trainer(model, optax.sgd(1.0), **options)


def test_ignored_labels_do_not_shrink_another_term():
    def objective(model, x, y):
        return 0 * F.cross_entropy(model(x), y) + F.mse_loss(model(x), x[:, :2])

    wanted, grads = jax.value_and_grad(lambda model: F.mse_loss(model(X), X[:, :2]))(MODEL)
    parts = trainer(objective=objective, accumulate=2)
    after, loss = parts.step(X, Y)
    np.testing.assert_allclose(after.model.weight, MODEL.weight - grads.weight, atol=1e-6)
    np.testing.assert_allclose([loss, parts.evaluate((X, Y), batch_size=4)["loss"]], wanted, 1e-6)


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(WEIGHTS), lambda output, y: F.cross_entropy(output, y, WEIGHTS)]
)
def test_class_weights_give_the_whole_sets_result_at_any_batch_size(loss):
    wanted, grads = jax.value_and_grad(lambda model: F.cross_entropy(model(X), Y, WEIGHTS))(MODEL)
    right = np.mean((MODEL(X).argmax(1) == Y)[Y >= 0])
    for size in (1, 4):
        scores = trainer(loss=loss).evaluate((X, Y), batch_size=size, metrics="accuracy")
        assert scores == pytest.approx({"loss": float(wanted), "accuracy": float(right)})
    after, _ = trainer(loss=loss, accumulate=2).step(X, Y)
    np.testing.assert_allclose(after.model.weight, MODEL.weight - grads.weight, atol=1e-6)


@pytest.mark.parametrize("ignored", [0, 255])
@pytest.mark.parametrize("size", [1, 8])
def test_accuracy_skips_the_losss_ignore_index(ignored, size):
    ids = np.array([1, 2, 3, 4, 1, 2, 3, 4])
    labels = np.uint8([ignored, 2, ignored, 4, 1, ignored, 1, ignored])
    model, loss = nn.Embedding.from_pretrained(jnp.eye(5), freeze=False), nn.CrossEntropyLoss
    scored = trainer(model, loss=loss(ignore_index=ignored))
    assert scored.evaluate((ids, labels), batch_size=size, metrics="accuracy")["accuracy"] == 0.75


def test_accuracy_takes_one_output_only_where_it_is_known_to_be_a_logit():
    data = X, np.float32(COLUMN(X) > 0)
    logits = trainer(COLUMN, loss=nn.BCEWithLogitsLoss())
    assert logits.evaluate(data, metrics="accuracy")["accuracy"] == 1
    squashed = trainer(nn.Sequential(COLUMN, nn.Sigmoid()), loss=F.mse_loss)
    with pytest.raises(ValueError, match="logit or a probability"):
        squashed.evaluate(data, metrics="accuracy")
    advised = {"accuracy": lambda output, target: (output > 0.5) == target}
    assert squashed.evaluate(data, metrics=advised)["accuracy"] == 1


def test_a_metric_or_a_loss_module_that_would_broadcast_is_refused():
    class Squares(ptn.Module):
        def forward(self, output, target):
            return ((output - target) ** 2).mean()

    flat = trainer(COLUMN, loss=lambda output, y: F.mse_loss(output[:, 0], y))
    with jax.numpy_rank_promotion("allow"):
        with pytest.raises(ValueError, match="metric 'gap' compares every output"):
            flat.evaluate((X, X[:, 0]), metrics={"gap": lambda output, y: abs(output - y)})
        with pytest.raises(ValueError, match="loss compares every output"):
            trainer(COLUMN, loss=Squares()).evaluate((X, X[:, 0]))


def test_a_metric_written_in_numpy_is_named():
    with pytest.raises(TypeError, match="metric 'mine' runs under jit"):
        trainer(loss=F.cross_entropy).evaluate((X, Y), metrics={"mine": lambda o, _: np.asarray(o)})


def test_a_summed_loss_is_added_over_microbatches():
    summed = nn.CrossEntropyLoss(reduction="sum")
    wanted, grads = jax.value_and_grad(lambda model: summed(model(X), Y))(MODEL)
    after, loss = trainer(loss=summed, accumulate=2).step(X, Y)
    np.testing.assert_allclose(loss, wanted, 1e-6)
    np.testing.assert_allclose(after.model.weight, MODEL.weight - grads.weight, atol=1e-6)


def test_cross_entropy_over_one_class_points_to_the_binary_loss():
    with pytest.raises(ValueError, match="binary_cross_entropy_with_logits"):
        F.cross_entropy(COLUMN(X), np.float32(X[:, :1] > 0))


def test_a_batch_with_no_label_left_is_named_as_the_cause():
    with pytest.raises(ptn.NonFiniteError, match="Every label of its batch is ignored"):
        _ = trainer(loss=F.cross_entropy).fit((X, Y), batch_size=1, shuffle=False)


def test_validation_arrays_in_a_list_are_refused_before_training():
    with pytest.raises(ValueError, match="validation is a list"):
        _ = trainer(loss=F.cross_entropy).fit((X, Y), validation=[X, Y])


@pytest.mark.parametrize("several", [False, True])
def test_optax_gets_the_loss(several):
    model = nn.Ensemble(nn.Linear(3, 2), 2).init(0) if several else MODEL
    rule = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    after, loss = ptn.Trainer(model, rule, loss=F.cross_entropy).step(X, Y)
    np.testing.assert_allclose(after.optimizer.state[1].best_value, loss)
