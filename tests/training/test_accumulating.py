import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

X = np.random.default_rng(0).standard_normal((11, 3), np.float32)
Y = np.array([-100, -100, -100, 0, 1, -100, 1, 1, 0, 1, 0])


def close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, second)


def trainer(model, parts):
    return ptn.Trainer(model, optax.sgd(0.5), loss=F.cross_entropy, accumulate=parts)


@pytest.mark.parametrize("parts", [2, 4, 11, 20])
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.sampled
def test_the_update_is_the_whole_batchs_with_uneven_parts_and_ignored_labels(parts, several):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model = (nn.Ensemble(model, 2) if several else model).init(0)
    (ours, loss), (whole, wanted) = (trainer(model, k).step(X, Y) for k in (parts, 1))
    close((ours.model, loss, ours.steps), (whole.model, wanted, 1))


def test_a_parameter_keeps_what_every_microbatch_wrote_to_it():
    model = nn.Embedding(11, 3, max_norm=0.1, _weight=X)
    ours, whole = (trainer(model, k).step(np.arange(4), Y[6:10])[0].model for k in (2, 1))
    close(ours, whole)


def test_state_passes_from_each_microbatch_to_the_next():
    model = nn.BatchNorm1d(3).init(0)
    after, _ = trainer(model, 3).step(X, Y % 3)
    for rows in (X[:4], X[4:8], X[8:]):
        model, _ = model.step(rows)
    close([*after.model.buffers()], [*model.buffers()])


def test_each_microbatch_has_its_own_mask():
    model = nn.Sequential(nn.PReLU(200, 1.0), nn.Dropout(0.5)).init(0)
    start = ptn.Trainer(model, optax.sgd(1.0), objective=lambda m, x: m(x).sum(), accumulate=2)
    after, _ = start.step(-np.ones((2, 200), np.float32))
    assert set(after.model[0].weight.tolist()) == {1, 2, 3}  # kept in neither, in one, in both


def test_fit_joins_a_last_batch_that_is_too_short_to_cut_and_checks_labels():
    start = trainer(nn.BatchNorm1d(3).init(0), 2)
    assert start.fit((X, Y % 3), batch_size=4)[0].steps == 2
    with pytest.raises(ValueError, match="label 5"):
        _ = start.fit((X, Y * 0 + 5))


def test_bad_counts_and_uneven_batches_are_refused():
    model = nn.Linear(3, 2).init(0)
    with pytest.raises(ValueError, match="accumulate must be at least 1"):
        trainer(model, 0)
    with pytest.raises(ValueError, match=r"lengths \[5, 11\]"):
        _ = trainer(model, 2).step(X, Y[:5])


def test_labels_count_right_after_they_are_shifted_and_reshaped():
    def next_token(output, labels):
        return F.cross_entropy(output[:, :-1].reshape(-1, 7), labels[:, 1:].reshape(-1))

    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).init(0)
    ids = np.arange(24).reshape(4, 6) % 7
    labels = np.where(np.arange(6) < np.array([[6], [4], [2], [1]]), ids, -100)
    whole, parts = (
        ptn.Trainer(model, optax.sgd(1.0), loss=next_token, accumulate=k) for k in (1, 4)
    )
    close(*((after.model, loss) for after, loss in (t.step(ids, labels) for t in (whole, parts))))
    close(whole.evaluate((ids, labels), batch_size=1)["loss"], next_token(model(ids), labels))


def test_the_pass_that_finds_the_divisors_does_not_run_the_model():
    def objective(model, x, y):
        return F.cross_entropy(model(x), y) + 0.5 * F.masked_mean(x[:, 0] * model(x)[:, 0], y > 0)

    model = nn.Sequential(nn.Linear(3, 2), jnp.sin).init(0)
    start = ptn.Trainer(model, optax.sgd(0.5), objective=objective, accumulate=2)
    program = jax.jit(ptn.Trainer.step).lower(start, X[:10], Y[:10]).as_text()
    assert program.count("stablehlo.while") == 2
    assert program.count("stablehlo.sine") == 2  # This is one for each call in the objective.
