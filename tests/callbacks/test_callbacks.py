"""The stock callbacks and a user's own, each alone."""

import csv
import functools
import itertools
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pytreenet as ptn
from pytreenet import callbacks, metrics, nn
from pytreenet.nn import functional as F

ONE = [np.ones(1, np.float32)]


def objective(model, x):
    """Training adds the rate to w at each step. Validation has the distance of w from its goal."""
    return -model["w"] * x[0] if model.training else abs(model["w"] - model["goal"])


def walker(goal):
    return nn.ModuleDict({"w": jnp.zeros(()), "goal": jnp.array(goal, float)})


@functools.cache
def walking(*goals):
    model = nn.Ensemble(list(map(walker, goals))) if len(goals) > 1 else walker(*goals)
    return ptn.Trainer(model, optax.sgd(optax.constant_schedule(1.0)), objective=objective)


def fit(trainer, *given, epochs=20, **options):
    return trainer.fit(ONE, epochs=epochs, validation=ONE, callbacks=given, **options)


@pytest.mark.parametrize(
    ("restore_best", "epochs", "w"), [(False, 20, 5), (True, 20, 3), (True, 4, 3)]
)
def test_early_stopping_waits_for_its_patience(restore_best, epochs, w):
    stopping = callbacks.EarlyStopping(patience=2, restore_best=restore_best)
    for _ in range(2):  # A second run starts afresh.
        trainer, history = fit(walking(3), stopping, epochs=epochs)
        assert history["val_loss"] == [2, 1, 0, 1, 2][:epochs] and trainer.model["w"] == w


def test_each_member_stops_and_is_saved_at_its_own_best(tmp_path):
    path, start = tmp_path / "new" / "best.safetensors", walking(4, 1, 2)
    trainer, history = fit(start, callbacks.EarlyStopping(patience=2), callbacks.SaveBest(path))
    assert history.retired == [1, 2, 0] and trainer.model.members["w"].tolist() == [6, 3, 4]
    assert ptn.load(path, start.model).members["w"].tolist() == [4, 1, 2]
    trainer, _ = fit(start, callbacks.EarlyStopping(patience=2, restore_best=True))
    assert trainer.model.members["w"].tolist() == [4, 1, 2]


def test_a_finished_run_gives_its_best_again_and_its_file_has_the_last(tmp_path):
    def run():
        stopping = callbacks.EarlyStopping(patience=2, restore_best=True)
        return fit(walking(3), stopping, checkpoint=tmp_path / "run")[0].model["w"]

    assert run() == 3 and ptn.load(tmp_path / "run", walker(0))["w"] == 5
    with pytest.warns(UserWarning, match="finished run"):
        assert run() == 3


def test_the_best_file_has_the_average_that_was_validated(tmp_path):
    trainer = ptn.Trainer(walker(1.5), optax.sgd(1.0), objective=objective, ema=0.5)
    fit(trainer, callbacks.SaveBest(tmp_path / "best"), epochs=4)
    assert ptn.load(tmp_path / "best", walker(0))["w"] == pytest.approx((0.5 * 1 + 2) / 1.5)


def test_a_plateau_scales_a_scheduled_rule_for_each_member_and_stays_in_files(tmp_path):
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=1, min_factor=0.3)
    trainer, history = fit(walking(1, 100), plateau, epochs=8)
    factors = [1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3]
    np.testing.assert_allclose(history["lr_factor"], np.transpose([factors, [1] * 8]))
    np.testing.assert_allclose(trainer.model.members["w"], [sum(factors), 8], rtol=1e-6)
    ptn.save(tmp_path / "trainer", trainer)
    assert ptn.tree_equal(ptn.load(tmp_path / "trainer", walking(1, 100)), trainer)
    ptn.save(tmp_path / "trainer", walking(1, 100))
    assert ptn.tree_equal(ptn.load(tmp_path / "trainer", trainer), walking(1, 100))


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


class Logging(callbacks.Callback):
    def on_epoch_end(self, run, values):
        if len(run.history.steps) > 1:
            run.log("=1+1", values["loss"] * 2)


def test_the_csv_file_gains_a_column_keeps_names_as_text_and_appends_if_asked(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("an,earlier\nrun,here\n")
    trainer, history = fit(walking(3), Logging(), callbacks.CSVLogger(path), epochs=2)
    fit(trainer, callbacks.CSVLogger(path, append=True), epochs=1)
    assert rows_of(path) == [
        ["step", "loss", "val_loss", "'=1+1"],
        ["1", "-0.0", "2.0", ""],
        ["2", "-1.0", "1.0", "-2.0"],
        ["3", "-2.0", "0.0", ""],
    ]
    np.testing.assert_array_equal(history["=1+1"], [np.nan, -2])


def test_tensorboard_reads_back_each_members_points(tmp_path):
    fit(walking(1, 100), callbacks.TensorBoard(tmp_path, every=2), epochs=4)
    events = EventAccumulator(str(tmp_path)).Reload()

    def points(tag):
        return [(each.step, each.value) for each in events.Scalars(tag)]

    assert points("val_loss/1") == [(1, 99), (2, 98), (3, 97), (4, 96)]
    assert points("step/loss/0") == [(2, -1), (4, -3)]


class Listing(callbacks.Callback):
    def __init__(self, act=lambda event, step: None):
        self.act = act

    def on_start(self, run):
        self.seen = []

    def on_step(self, run, step, values):
        self.act("step", step)
        self.seen.append((step, values["loss"]))

    def on_epoch_end(self, run, values):
        self.seen.append("entry")
        self.act("entry", run.history.steps[-1])


@pytest.mark.parametrize("at", [("step", 2), ("step", 5), ("entry", 5), ("entry", 10)])
@pytest.mark.parametrize("stop", ["error", "Ctrl-C"])
def test_a_callback_sees_each_step_and_entry_once_through_a_resume(tmp_path, at, stop):
    def act(*event):
        if event == at:
            if stop == "error":
                raise OSError("The share is gone.")
            signal.raise_signal(signal.SIGINT)

    def run(callback):
        options = {"steps": 10, "validate_every": 5, "checkpoint": tmp_path / "run"}
        return walking(3).fit(ONE * 20, callbacks=callback, **options)[1]

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if stop == "error":
            with pytest.raises(OSError, match="share"):
                run(Listing(act))
        else:
            assert run(Listing(act)).interrupted
    finally:
        signal.signal(signal.SIGINT, usual)
    run(listing := Listing())
    steps = [(step, 1 - step) for step in range(1, 11)]
    assert listing.seen == [*steps[:5], "entry", *steps[5:], "entry"]


def test_a_callback_does_not_see_a_skipped_step():
    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        batches = [ONE[0], ONE[0] * np.nan, ONE[0]]
        _ = walking(3).fit(batches, nonfinite="skip", callbacks=[listing := Listing()])
    assert listing.seen == [(1, 0), (3, -1), "entry"]


class Stopping(callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, step, values):
        if step == self.step:
            run.stop()


@pytest.mark.parametrize(("validate_every", "last"), [(None, 84), (50, 50)])
def test_a_stop_after_a_step_comes_at_a_step_that_timing_does_not_change(validate_every, last):
    options = {"steps": 10**9, "validate_every": validate_every, "callbacks": Stopping(20)}
    trainer, history = walking(3).fit(itertools.cycle(ONE), **options)
    assert history.steps == [trainer.steps] == [last]


def test_a_step_has_no_trainer_because_later_steps_are_under_way():
    class Peeking(callbacks.Callback):
        def on_step(self, run, step, values):
            print(run.trainer)

    with pytest.raises(RuntimeError, match="not possible in on_step"):
        fit(walking(3), Peeking())


def test_a_resumed_run_takes_a_callbacks_new_setting(tmp_path):
    fit(walking(3), Stopping(2), checkpoint=tmp_path / "run")
    assert fit(walking(3), Stopping(8), epochs=30, checkpoint=tmp_path / "run")[0].steps == 8


class Editing(callbacks.Callback):
    def __init__(self, edit):
        self.edit = edit

    def on_epoch_end(self, run, values):
        run.trainer = self.edit(run.trainer, run.history.steps[-1])


def test_the_best_is_the_model_that_was_validated_and_not_a_later_edit(tmp_path):
    pushing = Editing(lambda t, _: t.with_arrays({"model.w": t.model["w"] + 0.5}))
    stopping = callbacks.EarlyStopping(restore_best=True)
    trainer, _ = fit(walking(4), pushing, stopping, callbacks.SaveBest(tmp_path / "best"))
    assert trainer.model["w"] == ptn.load(tmp_path / "best", walker(0))["w"] == 4


def test_a_member_that_was_just_replaced_is_not_retired_for_its_old_score():
    copying = Editing(lambda trainer, step: trainer.select([1, 1]) if step == 2 else trainer)
    start = walking(1, 100).with_arrays({"model.members.w": jnp.array([0.0, 50.0])})
    trainer, history = fit(start, copying, callbacks.EarlyStopping(patience=1), epochs=3)
    assert trainer.model.members["w"].tolist() == [53, 53] and history.retired == [0]


def test_the_best_weights_survive_when_the_last_member_diverges():
    batches = [*ONE * 4, ONE[0] * np.nan, *ONE * 4]
    stopping = callbacks.EarlyStopping(patience=1, restore_best=True)
    options = {"validation": ONE, "validate_every": 1, "nonfinite": "retire"}
    trainer, history = walking(1, 100).fit(batches, callbacks=stopping, **options)
    assert trainer.model.members["w"].tolist() == [1, 4] and history.retired == [0, 1]


def test_a_second_fit_that_goes_on_does_not_replace_a_better_model(tmp_path):
    saving = callbacks.SaveBest(tmp_path / "best")
    fit(fit(walking(1), saving, epochs=2)[0], saving, epochs=2)
    assert ptn.load(tmp_path / "best", walker(0))["w"] == 1
    with pytest.raises(ValueError, match="Give each its own file"):
        fit(walking(1), callbacks.SaveBest(tmp_path / "run"), checkpoint=tmp_path / "run")


def test_the_factor_of_the_rate_goes_back_with_the_best_or_on_request():
    plateau = callbacks.ReduceLROnPlateau(factor=0.5, patience=1)
    best, _ = fit(walking(1), plateau, callbacks.EarlyStopping(restore_best=True))
    assert best.step(*ONE)[0].model["w"] == 2
    lowered, _ = fit(walking(1), plateau, epochs=2)
    assert lowered.step(*ONE)[0].model["w"] == 2.5
    assert lowered.with_hyperparams(lr_factor=1).step(*ONE)[0].model["w"] == 3


def rule_and_loss(kind):
    if kind != "two parts":
        return {"tx": optax.sgd(1.0, 0.5 if kind == "momentum" else None), "objective": objective}
    rules = {"w": optax.sgd(1.0), "goal": optax.sgd(1.0, 0.5)}
    return {"tx": rules, "objective": dict.fromkeys(rules, objective)}


@pytest.mark.parametrize("kind", ["stateless", "momentum", "two parts"])
def test_a_trainer_takes_on_the_factor_of_the_state_that_it_loads(tmp_path, kind):
    plain = ptn.Trainer(walker(1), **rule_and_loss(kind))
    lowered = plain.with_hyperparams(lr_factor=0.5)
    for source, like in itertools.permutations([plain, lowered]):
        ptn.save(tmp_path / "run", source)
        assert ptn.tree_equal(ptn.load(tmp_path / "run", like), source)
        assert ptn.tree_equal(like.load_state_dict(source.state_dict()), source)
        optimizer = like.optimizer.load_state_dict(source.optimizer.state_dict())
        assert ptn.tree_equal(optimizer, source.optimizer)

        # A load that leaves the optimizer out leaves its factor too.
        assert ptn.tree_equal(ptn.load(tmp_path / "run", like, only="model"), like)
        with pytest.warns(UserWarning, match="These keys were skipped"):
            partly = like.load_state_dict(source.model.state_dict(prefix="model."), strict=False)
        assert ptn.tree_equal(partly, like)
    with pytest.warns(UserWarning, match="load_state_dict.* returns a new object"):
        plain.load_state_dict(lowered.state_dict())


def test_the_best_copy_is_gathered_once_for_each_entry(tmp_path, monkeypatch):
    calls, state_dict = [], callbacks.EarlyStopping.state_dict
    monkeypatch.setattr(
        callbacks.EarlyStopping, "state_dict", lambda self: calls.append(1) or state_dict(self)
    )
    stopping = callbacks.EarlyStopping(restore_best=True)
    fit(walking(3), stopping, callbacks.TensorBoard(tmp_path), epochs=4, checkpoint=tmp_path / "r")
    assert len(calls) == 1 + 4  # The run is saved before its first step too.


def test_a_shared_csv_file_loses_no_other_runs_rows_and_doubles_none(tmp_path):
    def run(goal, *more, **options):
        fit(walking(goal), callbacks.CSVLogger(tmp_path / "log", append=True), *more, **options)

    failing = Editing(lambda trainer, step: trainer if step < 2 else None)
    with pytest.raises(TypeError, match="must be a Trainer"):
        run(3, failing, checkpoint=tmp_path / "run")
    run(100, epochs=1)
    run(3, epochs=3, checkpoint=tmp_path / "run")
    assert [row[2] for row in rows_of(tmp_path / "log")[1:]] == ["2.0", "1.0", "99.0", "0.0"]


def test_a_value_that_is_logged_only_once_has_nan_in_the_other_entries():
    class Once(callbacks.Callback):
        def on_epoch_end(self, run, values):
            if run.history.steps[-1] == 2:
                run.log("x", 7)

    np.testing.assert_array_equal(fit(walking(3), Once(), epochs=3)[1]["x"], [np.nan, 7, np.nan])


def test_state_that_no_file_holds_gets_one_warning(tmp_path):
    callback = Listing()
    callback.model = walker(0)
    with pytest.warns(UserWarning, match="Listing's 'model' is not saved") as caught:
        fit(walking(3), callback, epochs=3, checkpoint=tmp_path / "run")
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="had the callbacks Listing"):
        fit(walking(3), epochs=4, checkpoint=tmp_path / "run")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: callbacks.EarlyStopping("vall_loss"), r"monitors 'vall_loss'.*val_loss"),
        (lambda _: callbacks.EarlyStopping("val_acuracy"), r'mode="max".*accuracy'),
        (lambda _: callbacks.EarlyStopping, r"Use EarlyStopping\(\)"),
        (lambda _: print, "callback="),
        (lambda file: callbacks.CSVLogger(file / "log.csv"), "CSVLogger cannot write"),
        (lambda file: callbacks.TensorBoard(file), "TensorBoard cannot write"),
        (lambda file: callbacks.SaveBest(file / "best"), "SaveBest cannot write"),
        (lambda file: callbacks.SaveBest(file.parent), "is a folder"),
    ],
)
def test_a_callback_that_cannot_work_fails_before_the_first_step(tmp_path, make, message):
    file = tmp_path / "log.csv"
    file.write_text("an earlier run")
    with pytest.raises((OSError, TypeError, ValueError), match=message) as caught:
        fit(walking(3), callbacks.CSVLogger(file), make(file))
    assert getattr(caught.value, "trainer", walking(3)).steps == 0
    assert file.read_text() == "an earlier run"


class Totals(metrics.Metric):
    def __init__(self):
        self.totals = ptn.Buffer(jnp.zeros(3))

    @ptn.stateful
    def update(self, output, target):
        self.totals += output.sum(0)

    def compute(self):
        return self.totals


class TotalOnHost(Totals):
    def compute(self):
        return float(np.sum(np.asarray(self.totals)))


def fit_watching(metric, monitor, members=None):
    model = nn.Linear(2, 3) if members is None else nn.Ensemble(nn.Linear(2, 3), members)
    trainer = ptn.Trainer(model.init(0), optax.sgd(0.1), loss=F.cross_entropy)
    data = np.ones((4, 2), "f"), np.arange(4) % 3
    stopping = callbacks.EarlyStopping(monitor, mode="max")
    return trainer.fit(data, validation=data, metrics={"m": metric}, callbacks=stopping)


@pytest.mark.parametrize(
    ("metric", "monitor", "members", "shape"),
    [
        (metrics.ConfusionMatrix(), "val_m", None, "3, 3"),
        (metrics.F1(average=None), "m", 3, "3, 3"),
        (Totals(), "m", None, "3,"),
    ],
)
def test_an_array_as_the_monitor_fails_before_the_first_step(metric, monitor, members, shape):
    with pytest.raises(ValueError, match=rf"shape \({shape}\). Monitor a number") as caught:
        fit_watching(metric, monitor, members)
    assert caught.value.trainer.steps == 0


def test_a_number_that_only_the_host_can_compute_may_be_the_monitor():
    assert np.isfinite(fit_watching(TotalOnHost(), "m")[1]["m"]).all()


def test_live_plot_says_so_outside_a_notebook():
    with pytest.warns(UserWarning, match="only in a notebook"):
        fit(walking(3), callbacks.LivePlot(), epochs=1)
