"""Sequences with time first, and what else a trainer must not take for something that it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F


class Reader(ptn.Module):
    """This gives an output for each step, `(time, batch, 3)`, or only the last, `(batch, 3)`."""

    gru: nn.GRU
    only_last: bool = False

    def forward(self, x):
        output, _ = self.gru(x)
        return output[-1] if self.only_last else output


READER = Reader(nn.GRU(2, 3)).init(0)
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((5, 33, 2), np.float32), RNG.standard_normal((5, 33, 3), np.float32)
Y[:, 32] += 5
LOADER = [(X[:, :32], Y[:, :32]), (X[:, 32:], Y[:, 32:])]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def trainer(model=READER, rate=0.0, **options):
    return ptn.Trainer(model, optax.sgd(rate), loss=F.mse_loss, **options)


def test_batches_with_time_first_count_and_join_along_the_batch_axis():
    output, time_first = READER(X), trainer(batch_axis=1)
    close(time_first.evaluate(LOADER)["loss"], F.mse_loss(output, Y))
    close(time_first.evaluate((X, Y))["loss"], F.mse_loss(output, Y))
    close(time_first.predict(X), output)


@pytest.mark.parametrize("mesh", [False, pytest.param(True, marks=pytest.mark.long)])
def test_accumulate_cuts_between_sequences_and_not_in_time(mesh):
    options = {"mesh": jax.make_mesh((2,), ("data",))} if mesh else {}
    x, y = X[:, :10], Y[:, :10]
    grads = jax.jit(jax.grad(lambda model: F.mse_loss(model(x), y)))(READER)
    after, _ = trainer(rate=1.0, batch_axis=1, accumulate=5, **options).step(x, y)
    close(after.model.gru.weight_hh_l0, READER.gru.weight_hh_l0 - grads.gru.weight_hh_l0)


@pytest.mark.parametrize("batch_axis", [1, (1, 0)])
@pytest.mark.sampled
def test_a_target_and_an_output_may_have_their_examples_first(batch_axis):
    """Each batch has as many examples as the output has columns, so the shapes do not tell."""
    model, x, y = READER.replace(only_last=True), X[:, :6], Y[0, :6]
    last = trainer(model, batch_axis=batch_axis)
    close(last.predict(x, batch_size=3), model(x))
    close(last.evaluate((x, y), batch_size=3)["loss"], F.mse_loss(model(x), y))


@pytest.mark.long
def test_accumulate_finds_the_examples_of_a_square_target():
    model, x, y = READER.replace(only_last=True), X[:, :3], Y[0, :3]
    _, loss = trainer(model, batch_axis=1, accumulate=3).step(x, y)
    close(loss, F.mse_loss(model(x), y))


@pytest.mark.long
def test_a_sum_over_the_batchs_size_is_no_total_when_time_comes_first():
    def loss(output, y):
        return F.mse_loss(output, y, reduction="sum") / y.shape[1]

    x, y = X[:, :4], Y[:, :4]
    scores = ptn.Trainer(READER, optax.sgd(0), loss=loss).evaluate([(x, y), (x, y)])
    close(scores["loss"], loss(READER(x), y))


CUTS_IN_TIME = {
    "a loader's uneven batches": lambda: trainer().evaluate(LOADER),
    "fit on those": lambda: trainer().fit(LOADER),
    "accumulate": lambda: trainer(accumulate=5).step(X, Y),
    "fit on arrays": lambda: trainer().fit((X, Y)),
    "evaluate on arrays": lambda: trainer().evaluate((X[:4, :2], Y[:4, :2]), batch_size=2),
    "predict": lambda: trainer().predict(X[:4], batch_size=2),
}


@pytest.mark.parametrize("use", CUTS_IN_TIME)
@pytest.mark.sampled
def test_taking_time_for_the_examples_warns(use):
    with pytest.warns(UserWarning, match=r"GRU reads that axis as time.*batch_axis=1"):
        CUTS_IN_TIME[use]()


def test_attention_over_the_examples_warns_unless_it_is_meant():
    model = nn.TransformerEncoderLayer(2, 1, 4).init(0)
    with pytest.warns(UserWarning, match="MultiheadAttention reads that axis as time"):
        trainer(model).predict(X[:4], batch_size=2)
    assert trainer(model, batch_axis=0).predict(X[:4], batch_size=2).shape == (4, 33, 2)


def test_no_warning_comes_where_the_axis_does_not_matter_or_the_model_transposes():
    class Transposing(Reader):
        def forward(self, x):
            return super().forward(x.swapaxes(0, 1)).swapaxes(0, 1)

    x, y = X[:4, :2], Y[:4, :2]
    close(trainer().evaluate([(x, y), (x, y)])["loss"], F.mse_loss(READER(x), y))
    model = Transposing(READER.gru)
    close(trainer(model).predict(x, batch_size=2), model(x))


@pytest.mark.parametrize(
    ("batch_axis", "message"),
    [
        (-1, "batch_axis must be at least 0"),
        (3, "Name an axis that they have"),
        ((1,), "is for 1 items, but the batch has 2"),
        ((1, 3), "axis 3 of item 1"),
        ((1, 0), r"data\[0\] has 33, data\[1\] has 5.*batch_axis="),
    ],
)
def test_a_batch_axis_that_does_not_fit_is_refused(batch_axis, message):
    with pytest.raises(ValueError, match=message):
        trainer(batch_axis=batch_axis).evaluate((X, Y))


class Streaming(ptn.Module):
    def __init__(self):
        self.gru, self.state = nn.GRU(2, 3), ptn.Buffer(jnp.zeros((1, 1, 3)))

    def forward(self, x):
        output, self.state = self.gru(x, self.state)
        return output


@pytest.mark.parametrize("members", [None, pytest.param(2, marks=pytest.mark.long)])
def test_a_state_in_a_buffer_goes_from_batch_to_batch(members):
    model = (nn.Ensemble(Streaming(), members) if members else Streaming()).init(0)
    x, y = X[:, :1], Y[:, :1]
    _, output = model.step(x)
    close(trainer(model).predict(x, batch_size=1), output)
    loss = np.square(np.asarray(output) - y).mean((-3, -2, -1))
    close(trainer(model).evaluate((x, y), batch_size=1)["loss"], loss)


def test_a_loss_or_a_metric_that_is_a_module_is_evaluated_in_eval_mode():
    class Mode(ptn.Module):
        def forward(self, output, target):
            return 0 * output.mean() + self.training

    start = ptn.Trainer(nn.Linear(2, 3).init(0), optax.sgd(0), loss=Mode())
    _, history = start.fit(
        (X[0, :8], Y[0, :8]), validation=(X[0, :8], Y[0, :8]), metrics={"mode": Mode()}
    )
    assert history == {"loss": [1], "mode": [1], "val_loss": [0], "val_mode": [0]}


def test_predict_draws_from_the_key_that_it_is_given():
    class Noisy(nn.Linear):
        def forward(self, x):
            return jax.random.normal(self.next_key(), x.shape)

    noisy, x = trainer(Noisy(2, 2).init(0)), np.zeros((4, 2), np.float32)
    first, again, other = (noisy.predict(x, batch_size=2, rng=r) for r in (1, jax.random.key(1), 2))
    assert (first == again).all() and len(np.unique([first, other])) == 16


TOKENS = np.array([[1, 2, 3, 0], [3, 0, 0, 2]])
PERFECT = nn.Embedding.from_pretrained(9 * jnp.eye(4), freeze=False)


@pytest.mark.parametrize("time", [4, 3])
@pytest.mark.parametrize(
    "loss",
    [
        lambda output, y: F.cross_entropy(output.swapaxes(1, 2), y),
        lambda output, y: F.cross_entropy(output.reshape(-1, 4), y.reshape(-1)),
    ],
)
def test_accuracy_never_takes_time_for_the_classes(loss, time):
    tokens, scored = TOKENS[:, :time], ptn.Trainer(PERFECT, optax.sgd(0), loss=loss)
    with pytest.raises(ValueError, match=r"classes on axis 1.*last axis.*argmax\(axis=-1\)"):
        scored.evaluate((tokens, tokens), metrics="accuracy")


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, lambda output, y: F.cross_entropy(output / 2, y)]
)
def test_accuracy_takes_axis_one_where_the_loss_does(loss):
    model = nn.Sequential(PERFECT, lambda x: x.swapaxes(1, 2))
    scored = ptn.Trainer(model, optax.sgd(0), loss=loss)
    assert scored.evaluate((TOKENS, TOKENS), metrics="accuracy")["accuracy"] == 1


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)], ids=["dropout", "norm"])
def test_fit_warns_of_a_model_that_is_wholly_in_eval_mode(layer):
    model = nn.Sequential(nn.Linear(2, 3), layer).init(0).eval()
    with pytest.warns(UserWarning, match=r"whole model is in evaluation mode.*model.train\(\)"):
        _ = trainer(model).fit((X[0], Y[0]), epochs=0)


def test_fit_is_quiet_if_the_mode_changes_nothing_or_only_a_part_is_in_eval_mode():
    plain = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.0)).init(0).eval()
    partly = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5).eval()).init(0)
    for model in (plain, partly):
        assert trainer(model).fit((X[0], Y[0]), epochs=0)[0].steps == 0


def test_accuracy_only_warns_if_the_loss_does_not_tell_the_axis():
    def loss(output, y):
        return F.cross_entropy(output / 2, y, jnp.ones(4))

    scored = ptn.Trainer(
        nn.Sequential(PERFECT, lambda x: x.swapaxes(1, 2)), optax.sgd(0), loss=loss
    )
    with pytest.warns(UserWarning, match="may be on the last axis"):
        assert scored.evaluate((TOKENS, TOKENS), metrics="accuracy")["accuracy"] == 1
