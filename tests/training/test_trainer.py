import dataclasses
import functools
import inspect
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from pytreenet.training.compiled import Compiled
from pytreenet.training.resume import Position

XS = np.random.default_rng(0).normal(size=(22, 3))
YS = (XS[:, 0] > 0).astype(np.int64)


@functools.cache
def classifier(rng=0):
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    return ptn.Trainer(model.init(0), optax.adam(0.05), loss=F.cross_entropy, rng=rng)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell's background job ignores it."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def batches(size=8, xs=XS, ys=YS):
    return [(xs[i : i + size], ys[i : i + size]) for i in range(0, len(xs), size)]


class Scalar(ptn.Module):
    w: jax.Array


@functools.cache
def pushing(rate=1.0):
    """Each step takes the batch's mean from w, and its loss is w times that mean."""
    return ptn.Trainer(Scalar(0.0), optax.sgd(rate), objective=lambda m, x: m.w * x.mean())


class Recorder(ptn.Module):
    def __init__(self):
        self.w, self.order = jnp.zeros(()), ptn.Buffer(jnp.full(20, -1))

    def forward(self, ids):
        self.order = jnp.concatenate([self.order[len(ids) :], ids])
        return self.w


def test_a_step_is_one_step_of_sgd():
    model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[1.0]]})
    trainer = ptn.Trainer(model, optax.sgd(0.125), loss=F.mse_loss)
    after, loss = trainer.step(np.array([[2.0]]), np.array([[5.0]]))
    assert (loss, after.model.weight, after.steps, trainer.steps) == (9, 2.5, 1, 0)


def test_a_hundred_steps_trace_once():
    traces = []

    def loss(output, target):
        traces.append(1)
        return F.cross_entropy(output, target)

    trainer = classifier().replace(loss=loss)
    for _ in range(100):
        trainer, _ = trainer.step(XS, YS)
    assert len(traces) == 1
    trainer, _ = trainer.fit((XS, YS), epochs=50, batch_size=11)
    assert len(traces) == 2 and trainer.steps == 200


def test_each_step_draws_afresh():
    trainer = ptn.Trainer(
        Scalar(0.0), optax.sgd(0.0), objective=lambda m: m.w + jax.random.uniform(m.next_key())
    )
    _, losses = jax.lax.scan(lambda t, _: t.step(), trainer, length=5)
    assert len(set(losses.tolist())) == 5


def test_a_trainer_goes_through_vmap_and_grad():
    trainer = ptn.Trainer(
        Scalar(1.0), optax.inject_hyperparams(optax.sgd)(0.1), objective=lambda m: m.w**2
    )

    def after(rate):
        return trainer.with_hyperparams(learning_rate=rate).step()[0].model.w

    assert jax.vmap(after)(jnp.array([0.25, 0.5])).tolist() == [0.5, 0]
    assert jax.grad(after)(0.25) == -2


def test_fit_equals_a_loop_of_steps_and_weighs_the_short_batch():
    trainer, losses = classifier(), []
    for batch in batches():
        trainer, loss = trainer.step(*batch)
        losses.append(float(loss))
    for data, options in [((XS, YS), {"batch_size": 8, "shuffle": False}), (batches(), {})]:
        fitted, history = classifier().fit(data, **options)
        assert ptn.tree_equal(fitted, trainer) and history.step_losses == losses
        assert history["loss"] == [pytest.approx(np.average(losses, weights=[8, 8, 6]))]


def test_fit_learns_and_validates_in_eval_mode():
    trainer, history = classifier().fit(
        (XS, YS), epochs=30, batch_size=8, validation=(XS, YS), metrics="accuracy"
    )
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    logits = trainer.model.eval()(XS)
    assert history["val_loss"][-1] == pytest.approx(float(F.cross_entropy(logits, YS)), rel=1e-4)
    assert history["val_accuracy"][-1] == pytest.approx(float(np.mean(logits.argmax(1) == YS)))
    assert history["val_accuracy"][-1] > 0.9 and trainer.model.training
    assert trainer.model[1].num_batches_tracked == 90


def test_shuffling_is_reproducible_and_shows_each_example_once_an_epoch():
    def order(rng, *runs):
        trainer = ptn.Trainer(Recorder(), optax.sgd(0), objective=lambda m, x: m(x), rng=rng)
        for epochs in runs:
            trainer, _ = trainer.fit(np.arange(10), epochs=epochs, batch_size=4)
        return trainer.model.order.tolist()

    seen = order(0, 2)
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]
    assert seen == order(0, 2) == order(0, 1, 1) != order(1, 2)


def test_one_example_left_over_joins_the_last_batch_only_if_it_must():
    assert classifier().fit((XS[:17], YS[:17]), batch_size=8)[0].steps == 2
    assert pushing().fit(np.ones(17), batch_size=8)[0].steps == 3


def test_what_goes_in_or_is_handed_out_stays_usable_even_with_shared_arrays():
    class Agent(ptn.Module):
        net: ptn.Module
        target: ptn.Module

        def forward(self, x):
            return self.net(x) + self.target(x)

    net, handed = nn.Linear(3, 2).init(0), []
    first = ptn.Trainer(Agent(net, net), optax.adam(0.1), loss=F.cross_entropy)
    last, _ = first.fit((XS, YS), epochs=3, batch_size=2, callback=lambda t, h: handed.append(t))
    assert [int(t.steps) for t in (first, *handed, last)] == [0, 11, 22, 33, 33]
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((net, first, handed, last)))


def test_a_callback_may_stop_the_run_or_change_the_trainer():
    _, history = pushing().fit(np.ones(2), epochs=9, callback=lambda t, h: len(h["loss"]) == 2)
    assert history["loss"] == [0, -1]
    reset = pushing().fit(np.ones(2), epochs=3, callback=lambda t, h: t.replace(model=Scalar(5.0)))
    assert reset[1]["loss"] == [0, 5, 5]


def test_a_callback_may_swap_in_a_trainer_on_a_mesh():
    mesh = jax.make_mesh((2,), ("data",))
    sharded = ptn.Trainer(
        Scalar(jnp.zeros(2)),
        optax.sgd(1.0),
        objective=lambda m, x: m.w.sum() * x.mean(),
        mesh=mesh,
        sharding={"w": "data"},
    )

    def swap(trainer, history):
        return sharded if len(history["loss"]) == 1 else None

    trainer, _ = pushing().fit(np.ones(2), epochs=3, validation=np.ones(2), callback=swap)
    assert [shard.data.tolist() for shard in trainer.model.w.addressable_shards] == [[-2], [-2]]


def test_an_objective_takes_dict_batches_and_reports_metrics():
    def objective(model, batch):
        return model.w * batch["x"].mean(), {"size": batch["y"].mean()}

    trainer = ptn.Trainer(Scalar(2.0), optax.sgd(0), objective=objective)
    data = {"x": [1, 2, 3], "y": [1, 1, 4]}
    assert trainer.fit(data, batch_size=2)[1] == {"loss": [4], "size": [2]}
    assert trainer.evaluate([data]) == {"loss": 4, "size": 2}


def test_a_loss_may_close_over_arrays():
    weight = jnp.array([1.0, 3.0])
    model = nn.Linear(3, 2).init(0)
    for loss in (lambda o, t: F.cross_entropy(o, t, weight), nn.CrossEntropyLoss(weight)):
        _, value = ptn.Trainer(model, optax.sgd(1), loss=loss).step(XS, YS)
        assert value == pytest.approx(float(F.cross_entropy(model(XS), YS, weight)), rel=1e-5)


def test_evaluate_and_predict_work_in_batches():
    trainer = classifier()
    logits = trainer.model.eval()(XS)
    for data, size in [(XS, 5), (XS.tolist(), None), (batches(), None)]:
        np.testing.assert_allclose(trainer.predict(data, batch_size=size), logits, atol=1e-5)
    scores = trainer.evaluate((XS, YS), batch_size=5, metrics={"first": lambda o, t: o[:, 0]})
    expected = {"loss": F.cross_entropy(logits, YS), "first": logits[:, 0].mean()}
    assert scores == pytest.approx(jax.tree.map(float, expected), rel=1e-4)


def test_fit_does_not_wait_for_the_device_at_every_step(monkeypatch):
    waits, get = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: (waits.append(1), get(tree))[1])
    _, history = pushing().fit(np.ones(200), batch_size=1)
    assert len(history.step_losses) == 200 and 0 < len(waits) <= 50


def test_a_loader_may_refill_one_buffer():
    class Refilling:
        def __iter__(self):
            buffer = np.zeros(64, np.float32)
            for value in range(20):
                buffer[:] = value
                yield buffer

    assert pushing().fit(Refilling(), epochs=2)[0].model.w == -2 * 190


def test_ctrl_c_while_loading_returns_the_progress_so_far():
    def loader():
        yield from [np.ones(1)] * 7
        signal.raise_signal(signal.SIGINT)

    trainer, history = pushing().fit(loader())
    assert (trainer.steps, trainer.model.w, len(history.step_losses)) == (7, -7, 7)
    assert history.interrupted and history["loss"] == []


def test_ctrl_c_just_after_a_step_has_taken_the_buffers_loses_only_that_step(monkeypatch):
    real, calls = Compiled.update_in_place, []

    def interrupted(*args):
        result = real(*args)
        calls.append(1)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Compiled, "update_in_place", interrupted)
    trainer, history = pushing().fit([np.ones(1)] * 4, epochs=5)
    assert (trainer.steps, trainer.model.w, history["loss"]) == (6, -6, [-1.5])


@pytest.mark.parametrize("bad", [0, 6, 11])
def test_a_non_finite_loss_gives_the_step_and_the_last_good_trainer(bad):
    data = np.where(np.arange(12) == bad, np.nan, 1)
    with pytest.raises(ptn.NonFiniteError, match=f"nan at step {bad + 1}.*batch") as caught:
        _ = pushing().fit(data, batch_size=1, shuffle=False)
    error = caught.value
    assert (error.step, error.trainer.steps, error.trainer.model.w) == (bad + 1, bad, -bad)
    assert len(error.history.step_losses) == bad and np.isnan(error.batch[0]).all()


def test_a_finite_loss_with_a_nan_gradient_is_caught_before_it_spoils_the_trainer():
    trainer = ptn.Trainer(Scalar(1.0), optax.sgd(0), objective=lambda m, x: jnp.sqrt(m.w * x[0]))
    with pytest.raises(ptn.NonFiniteError, match=r"update is not finite.*step 3") as caught:
        _ = trainer.fit(np.array([1.0, 1.0, 0.0]), batch_size=1, shuffle=False)
    assert caught.value.trainer.model.w == 1


def test_any_error_in_mid_run_carries_the_progress():
    def loader():
        yield from [np.ones(1)] * 5
        raise OSError("disk")

    with pytest.raises(OSError, match="disk") as caught:
        _ = pushing().fit(loader())
    assert caught.value.trainer.model.w == -5


@pytest.mark.parametrize("label", [2, -1])
@pytest.mark.parametrize(
    "use",
    [
        lambda t, ys: t.step(XS, ys),
        lambda t, ys: t.fit((XS, ys), batch_size=8),
        lambda t, ys: t.fit(batches(ys=ys)),
        lambda t, ys: t.fit((XS, YS), batch_size=8, validation=(XS, ys)),
        lambda t, ys: t.evaluate((XS, ys), batch_size=8),
    ],
)
def test_a_label_out_of_range_is_named(use, label):
    with pytest.raises(ValueError, match=f"label {label} is out of range"):
        use(classifier(), np.append(YS[:-1], label))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((XS, YS[:-1]), {}, r"data\[0\] has 22, data\[1\] has 21"),
        ([(XS, YS[:-1])], {}, "22 inputs and 21 targets"),
        ((XS[:0], YS[:0]), {}, "empty"),
        ([], {}, "no batch"),
        ((XS, YS), {"validation": (XS[:0], YS[:0])}, "validation is empty"),
        (iter(batches()), {"epochs": 2}, "used up"),
        ([XS, YS], {"batch_size": 4}, "as a tuple"),
        (XS, {}, "target"),
        ((XS, ["cat"] * 22), {}, "not numeric"),
        (([[1, 2, 3], [1]], [0, 1]), {}, "unequal length"),
        ((XS, YS), {"batch_size": 0}, "batch_size"),
        ((XS, YS), {"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ((XS, YS), {"metrics": [lambda o, t: 0]}, "name"),
    ],
)
def test_bad_data_is_a_clear_error(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        _ = classifier().fit(data, **options)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_inputs_and_targets_as_two_arguments_are_a_clear_error(method):
    call = getattr(classifier(), method)
    with pytest.raises(TypeError, match=rf"but got 2.*trainer\.{method}\(\(xs, ys\)\)"):
        call(XS, YS, batch_size=4)
    with pytest.raises(TypeError, match="each option by name"):
        call((XS, YS), 4)
    _, *options = inspect.signature(call).parameters.values()
    assert all(option.kind is option.KEYWORD_ONLY for option in options)


def test_a_trainer_needs_one_scalar_loss():
    with pytest.raises(TypeError, match="objective="):
        ptn.Trainer(Scalar(0.0), optax.sgd(1))
    with pytest.raises(ValueError, match=r"scalar.*float32\[2\]"):
        _ = ptn.Trainer(Scalar(0.0), optax.sgd(1), objective=lambda m: m.w * jnp.ones(2)).step()


def test_the_bar_shows_in_a_terminal_and_not_in_a_pipe(capsys, monkeypatch):
    _ = pushing().fit(np.ones(4), epochs=2, batch_size=2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    _ = pushing().fit(np.ones(4), epochs=2, batch_size=2)
    shown = capsys.readouterr().err
    assert "epoch 2/2" in shown and "4/4" in shown and "loss=-2.5" in shown


def test_a_new_trainer_runs_the_code_as_it_is_now():
    class Edited(Scalar):
        def forward(self, x):
            return self.w * x

    def run():
        trainer = ptn.Trainer(Edited(1.0), optax.sgd(0), loss=F.l1_loss)
        data = np.ones(1), np.zeros(1)
        return [trainer.predict(data[0]), trainer.step(*data)[1], trainer.fit(data)[1]["loss"][0]]

    assert run() == [1, 1, 1]
    Edited.forward = lambda self, x: 10 * self.w * x
    assert run() == [10, 10, 10]


def test_predict_refuses_to_guess_what_an_array_is():
    class Masked(Scalar):
        def forward(self, x, mask=1):
            return x * mask

    trainer = ptn.Trainer(Masked(1.0), optax.sgd(0), loss=F.l1_loss)
    assert trainer.predict((np.ones(2), np.arange(2))).tolist() == [0, 1]
    for data, message in [([(np.ones(2), np.arange(2))], "mask"), ([np.ones(2)] * 3, "np.stack")]:
        with pytest.raises(ValueError, match=message):
            trainer.predict(data)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_ignored_labels_count_for_nothing_at_any_batch_size(size):
    model = nn.Linear(1, 2, bias=False).load_state_dict({"weight": [[1], [0]]})
    trainer = ptn.Trainer(model, optax.sgd(0), loss=F.cross_entropy)
    scores = trainer.evaluate(
        (np.ones((4, 1)), [0, 0, 1, -100]), batch_size=size, metrics="accuracy"
    )
    assert scores == pytest.approx({"loss": np.log1p(np.e) - 2 / 3, "accuracy": 2 / 3})


def test_a_loaders_batch_may_be_a_pytree_of_unequal_arrays():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Graph:
        nodes: np.ndarray
        edges: np.ndarray

    trainer = ptn.Trainer(
        Scalar(1.0), optax.sgd(0), objective=lambda m, g: m.w * g.nodes[g.edges].sum()
    )
    assert trainer.fit([Graph(np.array([1.0, 2.0]), np.array([0, 1, 1]))])[1]["loss"] == [5]


def test_infinite_running_statistics_stop_the_run():
    with pytest.raises(ptn.NonFiniteError, match="step 1"):
        _ = classifier().fit((XS * 1e25, YS), batch_size=8)


def test_ctrl_c_while_steps_are_recorded_keeps_trainer_and_history_together(monkeypatch):
    record = Position.record_step

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        record(*args)

    monkeypatch.setattr(Position, "record_step", interrupted)
    trainer, history = pushing().fit(np.ones(9), batch_size=1)
    assert history.interrupted and trainer.steps == len(history.step_losses) == 4


def test_what_would_silently_not_train_or_not_freeze_is_refused():
    model = nn.Linear(3, 2).init(0)
    with pytest.raises(ValueError, match="would not train"):
        ptn.Trainer(model, optax.sgd(1), loss=Scalar(1.0))
    model.bias.requires_grad = False
    with pytest.raises(ValueError, match=r"requires_grad on bias.*requires_grad_\(False"):
        ptn.Trainer(model, optax.sgd(1), loss=F.cross_entropy)


def test_a_model_that_makes_its_own_data_trains_on_empty_batches():
    model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": [[1.0]]})
    trainer = ptn.Trainer(model, optax.sgd(0.25), objective=lambda m: m.weight.sum())
    assert trainer.step()[0].model.weight.item() == 0.75 and trainer.inspect().loss == 1
    assert trainer.fit([()] * 3)[1]["loss"] == [0.75]
