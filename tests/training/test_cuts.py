"""No result depends on how the data is cut. Each expected value is a plain call on all of it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import extend, nn
from pytreenet.nn import functional as F

CLASS_WEIGHTS = jnp.array([0.2, 1.0, 3.0])
MODEL = nn.Linear(4, 3).init(0)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)


def data_of(rng, examples, time=5):
    """Inputs, two kinds of label and a mask. How many of each count differs widely by example."""
    x = rng.standard_normal((examples, time, 4), np.float32)

    def kept():
        return np.arange(time) < rng.integers(1, time + 1, (examples, 1))

    first, second = (np.where(kept(), rng.integers(0, 3, x.shape[:2]), -100) for _ in range(2))
    return x, first, second, kept()


class Parts:
    """What a loss is made of, for a batch with the examples first."""

    def __init__(self, model, x, first, second, mask):
        self.model, self.first, self.second, self.mask = model, first, second, mask
        self.output, self.examples = model(x), len(x)
        self.logits = jnp.moveaxis(self.output, -1, 1)
        self.errors = jnp.square(self.output - x[..., :3]).sum(-1)

    def entropy(self, labels=None, **options):
        return F.cross_entropy(self.logits, self.first if labels is None else labels, **options)


def dice(p):
    chance = jax.nn.sigmoid(p.output[..., 0])
    return 1 - (2 * (chance * p.mask).sum() + 1) / (chance.sum() + p.mask.sum() + 1)


def guarded(p):
    count = p.mask.sum()
    return jnp.where(count > 0, (p.errors * p.mask).sum() / jnp.where(count > 0, count, 1), 0)


MEANS = {
    "scaled": lambda p: 1.0 * p.entropy(),
    "other labels": lambda p: p.entropy(p.second, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "masked_mean": lambda p: F.masked_mean(p.errors, p.mask),
    "weights as a mask": lambda p: F.masked_mean(
        p.output**2, (p.mask * (p.first + 101))[..., None]
    ),
    "by hand": lambda p: (p.errors * p.mask).sum() / p.mask.sum(),
    "by hand, at least one": lambda p: (p.errors * p.mask).sum() / jnp.maximum(p.mask.sum(), 1),
    "by hand, with an epsilon": lambda p: (p.errors * p.mask).sum() / (p.mask.sum() + 1e-3),
    "by hand, guarded": guarded,
    "two means": lambda p: (p.errors * p.mask).mean() / p.mask.mean(),
    "where": lambda p: jnp.mean(p.errors, where=p.mask),
    "loss_mean": lambda p: extend.loss_mean(jnp.vdot(p.errors, p.mask), jnp.count_nonzero(p.mask)),
    "by hand, from the size": lambda p: (p.errors * p.mask).sum() / (p.mask.size - (~p.mask).sum()),
    "two means, guarded": lambda p: (p.errors * p.mask).mean() / jnp.maximum(p.mask.mean(), 1e-8),
    "by a product": lambda p: p.errors.ravel() @ p.mask.ravel() / p.mask.sum(),
    "a loop": lambda p: (
        sum(F.masked_mean(*row) for row in zip(p.errors, p.mask, strict=True)) / p.examples
    ),
    "a loop, stacked": lambda p: jnp.stack([jnp.sqrt(row.mean()) for row in p.errors]).mean(),
    "a loop of shares": lambda p: sum(jnp.sqrt(row.mean()) / p.examples for row in p.errors),
    "beside a loop": lambda p: p.entropy() + 0.5 * MEANS["a loop"](p),
    "switched": lambda p: jnp.where(p.model.bias[0] < 9, p.entropy(), p.entropy(p.second)),
    "picked": lambda p: jax.nn.sigmoid(jnp.stack([p.errors.mean(), p.entropy()])[1]),
    "plain": lambda p: p.errors.mean(),
    "examples first": lambda p: p.errors.mean(0).sum(),
    "a mean in disguise": lambda p: (p.errors / p.examples).sum(),
    "root": lambda p: jnp.sqrt(p.errors.mean()),
    "power": lambda p: p.entropy() ** 2,
    "product": lambda p: p.entropy() * p.errors.mean(),
    "dice": dice,
    "jitted": lambda p: jax.jit(F.cross_entropy)(p.logits, p.second),
    "penalty": lambda p: jnp.square(p.model.weight).sum(),
    "learned factor": lambda p: jnp.exp(-p.model.bias[0]) * p.entropy() + p.model.bias[0],
    "balanced": lambda p: p.errors.mean() / jax.lax.stop_gradient(p.entropy()),
    "stacked": lambda p: (CLASS_WEIGHTS[:2] * jnp.stack([p.entropy(), p.errors.mean()])).sum(),
    "listed": lambda p: jnp.mean(jnp.array([p.entropy(), p.entropy(p.second)])),
    "dot": lambda p: jnp.stack([p.entropy(), p.entropy(p.second)]) @ CLASS_WEIGHTS[1:],
    "sum over the examples": lambda p: p.entropy(reduction="sum") / p.examples,
    "sum times a share": lambda p: 0.3 / p.examples * p.entropy(reduction="sum"),
    "sum over a count": lambda p: p.entropy(reduction="sum") / jnp.ones(p.examples).sum(),
    "sum over a shape": lambda p: p.entropy(reduction="sum") / jnp.array(p.mask.shape).prod(),
    "sum over the labels": lambda p: p.entropy(reduction="sum") / (p.first >= 0).sum(),
}
SUMS = {
    "sum": lambda p: p.entropy(reduction="sum"),
    "scaled sum": lambda p: p.entropy(reduction="sum") / 4,
    "sum beside one by hand": lambda p: p.entropy(reduction="sum") - 0.5 * p.errors.sum(),
    "sum and a mean": lambda p: (
        p.entropy(reduction="sum") / p.examples + p.entropy(p.second, reduction="sum")
    ),
    "sum and a penalty": lambda p: p.entropy(reduction="sum") + abs(p.model.weight).sum(),
}
TERMS = MEANS | SUMS


def objective_of(loss, metrics=None, batch_axis=0):
    def objective(model, *batch):
        parts = Parts(model, *(jnp.moveaxis(array, batch_axis, 0) for array in batch))
        return loss(parts), {name: term(parts) for name, term in (metrics or {}).items()}

    return objective


def test_evaluate_gives_each_kind_of_term_its_value_on_the_whole_data():
    data = data_of(np.random.default_rng(0), 11)
    objective = objective_of(MEANS["scaled"], TERMS)
    _, wanted = jax.jit(objective)(MODEL, *data)
    scores = ptn.Trainer(MODEL, optax.sgd(0), objective=objective).evaluate(data, batch_size=4)
    del scores["loss"]
    assert scores == pytest.approx(jax.tree.map(float, wanted), rel=2e-5)


@pytest.mark.long
def test_evaluate_gives_random_pairs_of_terms_their_values_on_the_whole_data():
    rng = np.random.default_rng(0)
    names = list(MEANS)
    pairs = {
        f"{first} + {second}": lambda p, a=first, b=second: MEANS[a](p) - 0.3 * MEANS[b](p)
        for first, second in zip(names, rng.permutation(names), strict=True)
    }
    data, objective = data_of(rng, 6), objective_of(MEANS["scaled"], pairs)
    _, wanted = jax.jit(objective)(MODEL, *data)
    scores = ptn.Trainer(MODEL, optax.sgd(0), objective=objective).evaluate(data, batch_size=3)
    del scores["loss"]
    assert scores == pytest.approx(jax.tree.map(float, wanted), rel=2e-5, abs=1e-5)


def check_against_the_whole_batch(objective, data, accumulate, batch_size, batch_axis=0):
    (wanted, _), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(MODEL, *data)
    options = {"objective": objective, "accumulate": accumulate, "batch_axis": batch_axis}
    after, loss = ptn.Trainer(MODEL, optax.sgd(1.0), **options).step(*data)
    close(loss, wanted)
    for name in ("weight", "bias"):
        step = getattr(MODEL, name) - getattr(after.model, name)
        np.testing.assert_allclose(step, getattr(grads, name), rtol=1e-4, atol=2e-5)
    if batch_size:
        still = ptn.Trainer(MODEL, optax.sgd(0), **options)
        _, history = still.fit(data, batch_size=batch_size, validation=data)
        close([history["loss"], history["val_loss"]], [[wanted], [wanted]])


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.long
def test_accumulate_gives_each_kind_of_term_the_whole_batchs_gradient(name):
    data = data_of(np.random.default_rng(1), 6)
    check_against_the_whole_batch(objective_of(TERMS[name]), data, accumulate=3, batch_size=None)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.sampled
def test_random_sums_of_scaled_terms_agree_with_one_batch_at_random_cuts(seed):
    rng = np.random.default_rng(seed)
    terms = rng.choice(list(MEANS.values()), 3, replace=False)
    factors, batch_axis = rng.uniform(-2, 2, 3).tolist(), (seed + 1) % 2
    examples = int(rng.integers(7, 14))
    data = tuple(np.moveaxis(array, 0, batch_axis) for array in data_of(rng, examples))

    def loss(parts):
        return sum(factor * term(parts) for factor, term in zip(factors, terms, strict=True))

    accumulate, batch_size = int(rng.integers(2, 4)), int(rng.integers(3, examples))
    objective = objective_of(loss, batch_axis=batch_axis)
    check_against_the_whole_batch(objective, data, accumulate, batch_size, batch_axis)


def test_inspect_shows_the_gradient_of_an_accumulated_sum_of_terms():
    data = data_of(np.random.default_rng(2), 4)
    objective = objective_of(lambda p: p.entropy() + 2 * p.entropy(p.second))
    (wanted, _), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(MODEL, *data)
    trainer = ptn.Trainer(MODEL, optax.sgd(1.0), objective=objective, accumulate=2)
    net = jax.jit(trainer.inspect)(*data)
    close(net.losses["loss"], wanted)
    close(net.params[""]["weight"].diff, grads.weight)


def test_each_member_of_an_ensemble_adds_up_its_own_terms():
    data = data_of(np.random.default_rng(3), 6)
    objective = objective_of(lambda p: dice(p) + p.entropy())
    ensemble = nn.Ensemble(nn.Linear(4, 3), 2).init(0)
    scores = ptn.Trainer(ensemble, optax.sgd(0), objective=objective).evaluate(data, batch_size=2)
    close(scores["loss"], jax.vmap(lambda member: objective(member, *data)[0])(ensemble.members))


def test_a_factor_that_each_batch_draws_stays_with_that_batch():
    """Each step's own draw makes its loss 1. The mean draw times the mean term would be more."""

    def objective(model, x):
        share = jax.random.uniform(model.next_key(), minval=0.1)
        return share * F.masked_mean(1 / share + 0 * model(x), jnp.ones((1, 1), bool))

    trainer = ptn.Trainer(MODEL, optax.sgd(0), objective=objective, accumulate=2)
    _, history = trainer.fit(np.ones((8, 4), np.float32), batch_size=4)
    close([*history["loss"], *history.step_losses], [1, 1, 1])


def test_a_sum_over_a_constant_batch_size_stays_a_mean_and_warns():
    x, y = np.eye(16, 4, dtype=np.float32), np.arange(16) % 3
    trainer = ptn.Trainer(
        MODEL, optax.sgd(0), loss=lambda *pair: F.cross_entropy(*pair, reduction="sum") / 8
    )
    with pytest.warns(UserWarning, match=r"constant 8.*len\(x\)"):
        close(trainer.evaluate((x, y), batch_size=8)["loss"], F.cross_entropy(MODEL(x), y))


def test_a_model_that_takes_only_one_batch_size_still_has_its_declared_means_added():
    def objective(model, x, y):
        if len(x) != 2:
            raise RuntimeError("Only pairs.")
        return 2 * F.cross_entropy(model(x), y)

    x, y = np.eye(4, dtype=np.float32), np.array([0, -100, 1, 2])
    scores = ptn.Trainer(MODEL, optax.sgd(0), objective=objective).evaluate((x, y), batch_size=2)
    close(scores["loss"], 2 * F.cross_entropy(MODEL(x), y))


def test_a_loss_may_add_a_thousand_terms():
    def objective(model, x, y):
        term = F.cross_entropy(model(x), y)
        return sum([term] * 1000)

    x, y = np.eye(4, dtype=np.float32), np.array([0, -100, 1, 2])
    scores = ptn.Trainer(MODEL, optax.sgd(0), objective=objective).evaluate((x, y), batch_size=2)
    close(scores["loss"], 1000 * F.cross_entropy(MODEL(x), y))


@pytest.mark.parametrize("batch_size", [25, 7])
def test_a_metric_with_one_flag_for_each_sequence_counts_sequences(batch_size):
    """Short sequences are right and long ones are wrong, so tokens would count quite otherwise."""
    labels = np.ones((50, 20), int)
    labels[:25, 2:] = -100
    ids = np.ones((50, 20), int)
    ids[25:, 0] = 0

    def exact_match(output, target):
        return ((output.argmax(-1) == target) | (target < 0)).all(1)

    def loss(output, target):
        return F.cross_entropy(output.swapaxes(1, 2), target)

    model = nn.Embedding.from_pretrained(jnp.eye(2), freeze=False)
    trainer = ptn.Trainer(model, optax.sgd(0), loss=loss)
    scores = trainer.evaluate((ids, labels), batch_size=batch_size, metrics=exact_match)
    assert scores["exact_match"] == pytest.approx(0.5)


def test_accumulate_weights_a_masked_mean_by_its_mask():
    def objective(model, x, mask):
        return F.masked_mean(model(x[..., None])[..., 0], mask)

    model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[0.0]]})
    x = np.float32([[1, 0, 0, 0], [3, 3, 3, 3]])
    trainer = ptn.Trainer(model, optax.sgd(1.0), objective=objective, accumulate=2)
    close(trainer.step(x, x > 0)[0].model.weight, [[-2.6]])


def test_masked_mean_drops_a_masked_nan_and_never_guesses_an_axis():
    values, mask = jnp.array([[1.0, jnp.nan], [2.0, 6.0]]), jnp.array([[1, 0], [1, 1]])
    mean, grad = jax.value_and_grad(F.masked_mean)(values, mask)
    close(mean, 3)
    close(grad, mask / 3)
    close(F.masked_mean(values, [[0], [1]]), 4)
    assert np.isnan(F.masked_mean(values, 0 * mask))
    with pytest.raises(ValueError, match=r"got \(2,\).*mask\[..., None\]"):
        F.masked_mean(values, mask[0])


def test_an_objective_sees_real_values_under_disable_jit():
    seen = []

    def objective(model, x, y):
        seen.append(int(y[0]))
        return F.cross_entropy(model(x), y)

    x, y = np.eye(4, dtype=np.float32), np.array([2, 0, 1, 2])
    with jax.disable_jit():
        scores = ptn.Trainer(MODEL, optax.sgd(0), objective=objective).evaluate((x, y))
    assert seen == [2]
    close(scores["loss"], F.cross_entropy(MODEL(x), y))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x, jnp.array([1, -100]), CLASS_WEIGHTS, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, jnp.eye(2, 3)) + F.nll_loss(x, jnp.array([1, 0])),
        lambda x: F.binary_cross_entropy_with_logits(x, jnp.eye(2, 3)) + F.masked_mean(x, x > 0),
        lambda x: sum(f(x, jnp.eye(2, 3)) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss)),
    ],
)
@pytest.mark.sampled
def test_a_healthy_loss_is_quiet_under_debug_nans(loss):
    x = jnp.array([[1.0, 0.0, -2.0], [0.5, 3.0, 0.0]])
    with jax.debug_nans(True), jax.disable_jit():
        value, grad = jax.value_and_grad(loss)(x)
    assert np.isfinite(value) and np.isfinite(grad).all()


def test_a_run_that_stops_in_mid_epoch_still_reports_the_whole_datas_value(tmp_path):
    data, path = data_of(np.random.default_rng(4), 6), tmp_path / "run.safetensors"
    batches = [tuple(array[start : start + 2] for array in data) for start in (0, 2, 4)]
    objective = objective_of(lambda p: dice(p) + p.entropy())

    def failing():
        yield from batches[:2]
        raise OSError("The share is gone.")

    trainer = ptn.Trainer(MODEL, optax.sgd(0), objective=objective)
    with pytest.raises(OSError, match="share"):
        _ = trainer.fit(failing(), checkpoint=path)
    _, history = trainer.fit(batches, checkpoint=path)
    assert history == trainer.fit(batches)[1]
    close(history["loss"], [jax.jit(objective)(MODEL, *data)[0]])
