"""Metrics that are modules have the whole data's value in `fit` and `evaluate`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import pytreenet as ptn
from pytreenet import metrics, nn
from pytreenet.nn import functional as F

RNG = np.random.default_rng(0)
XS = RNG.normal(size=(40, 4)).astype(np.float32)
YS = np.where(RNG.random(40) < 0.2, -100, RNG.integers(3, size=40))
KEPT = YS >= 0


class LargestScore(metrics.Metric):
    """This does not add up over batches."""

    def __init__(self):
        self.largest = ptn.Buffer(jnp.array(-jnp.inf))

    @ptn.stateful
    def update(self, output, target):
        self.largest = jnp.maximum(self.largest, output.max())

    def compute(self):
        return self.largest


METRICS = [metrics.F1(), "auroc", metrics.ConfusionMatrix(), LargestScore()]


def assert_are_scikit_learns(values, linear):
    logits = XS @ np.asarray(linear.weight).T + np.asarray(linear.bias)
    labels, predicted = YS[KEPT], logits[KEPT].argmax(1)
    probabilities = softmax(logits[KEPT].astype(float), 1)
    expected = {
        "f1": sk.f1_score(labels, predicted, average="macro"),
        "auroc": sk.roc_auc_score(labels, probabilities, multi_class="ovr"),
        "confusion_matrix": sk.confusion_matrix(labels, predicted),
        "largest_score": logits.max(),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(values[name], value, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("setting", ["plain", "accumulate", "mesh", "ensemble"])
def test_training_and_validation_give_the_whole_datas_values(setting):
    model = nn.Linear(4, 3)
    model = (nn.Ensemble(model, 2) if setting == "ensemble" else model).init(0)
    options = {"accumulate": {"accumulate": 5}, "mesh": {"mesh": jax.make_mesh((4,), ("data",))}}
    trainer = ptn.Trainer(model, optax.sgd(0.0), loss=F.cross_entropy, **options.get(setting, {}))
    _, history = trainer.fit((XS, YS), batch_size=16, validation=(XS, YS), metrics=METRICS)
    for prefix in ("", "val_"):
        values = {n.removeprefix(prefix): v[0] for n, v in history.items() if n.startswith(prefix)}
        if setting == "ensemble":
            for member in range(2):
                assert_are_scikit_learns({n: v[member] for n, v in values.items()}, model[member])
        else:
            assert_are_scikit_learns(values, model)
    assert len(history.plot().axes) == 5  # The matrix has no panel.


def test_a_run_that_stops_in_mid_epoch_keeps_what_the_metrics_have_seen(tmp_path):
    def batches(fail_at=None):
        for start in range(0, 40, 10):
            if start == fail_at:
                raise OSError("The share is gone.")
            yield XS[start : start + 10], YS[start : start + 10]

    model = nn.Linear(4, 3).init(0)
    trainer = ptn.Trainer(model, optax.sgd(0.0), loss=F.cross_entropy)
    options = {"metrics": METRICS, "checkpoint": tmp_path / "run"}
    with pytest.raises(OSError, match="share"):
        _ = trainer.fit(batches(fail_at=30), **options)
    _ = trainer.fit(batches(), **options)
    with pytest.warns(UserWarning, match="finished run"):
        _, history = trainer.fit(batches(), **options)
    assert_are_scikit_learns({name: values[0] for name, values in history.items()}, model)
    assert history["confusion_matrix"][0].shape == (3, 3)


def test_a_misspelt_or_unbuilt_metric_is_named():
    trainer = ptn.Trainer(nn.Linear(4, 3).init(0), optax.sgd(0.0), loss=F.cross_entropy)
    with pytest.raises(ValueError, match=r"no metric 'auorc'.*auroc"):
        _ = trainer.fit((XS, YS), metrics="auorc")
    with pytest.raises(TypeError, match=r"Use F1\(\)"):
        _ = trainer.fit((XS, YS), metrics=[metrics.F1])


def test_a_new_stock_metric_traces_the_step_again_only_if_its_settings_differ():
    traces = itertools.count()

    def loss(output, target):
        next(traces)
        return F.cross_entropy(output, target)

    def traces_for(metric):
        before = next(traces)
        trainer.evaluate((XS[:8], YS[:8]), metrics=[metric])
        return next(traces) - before - 1

    trainer = ptn.Trainer(nn.Linear(4, 3).init(0), optax.sgd(0.0), loss=loss)
    assert traces_for(metrics.F1()) > 0
    assert traces_for(metrics.F1()) == traces_for("f1") == 0
    assert traces_for(metrics.F1("micro")) > 0
