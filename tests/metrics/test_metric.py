"""A metric as a module: its name, and JAX's transforms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import metrics

LOGITS = np.float32([[2, 1, 0], [0, 1, 2], [0, 2, 1], [3, 1, 2]])
LABELS = np.int32([0, 1, 1, 0])


def test_names():
    stock = [getattr(metrics, name)() for name in metrics.__all__ if name != "Metric"]
    assert {metrics.name_of(metric) for metric in stock} == {
        *("accuracy", "precision", "recall", "f1", "auroc", "confusion_matrix"),
        *("perplexity", "mae", "rmse", "r2"),
    }
    assert metrics.Accuracy(top_k=5).name == "top_5_accuracy"


def test_a_subclass_may_set_its_name_in_any_way():
    class BLEUScore(metrics.Metric):
        pass

    class Annotated(metrics.Metric):
        name: str
        order: int

    class Assigned(metrics.Metric):
        def __init__(self, name):
            self.name = name

    class Constant(metrics.Metric):
        name = "c"

    named = BLEUScore(), Annotated("a", 1), Assigned("b"), Constant()
    assert [metrics.name_of(metric) for metric in named] == ["bleu_score", "a", "b", "c"]
    with pytest.raises(TypeError, match="Make it a string"):
        metrics.name_of(Assigned(3))


@pytest.mark.parametrize("cls", [metrics.Accuracy, metrics.AUROC, metrics.R2])
def test_there_is_no_result_before_a_batch(cls):
    with pytest.raises(RuntimeError, match="has seen no batch"):
        cls().compute()


@pytest.mark.parametrize("cls", [metrics.ConfusionMatrix, metrics.AUROC])
def test_jit_and_vmap_give_what_plain_calls_give(cls):
    def measure(logits):
        return cls().update(logits, LABELS).update(logits[::-1], LABELS)

    members = np.stack([LOGITS, -LOGITS])
    expected = [measure(logits).compute() for logits in members]
    np.testing.assert_allclose(jax.jit(jax.vmap(measure))(members).compute(), expected)
    with jax.checking_leaks():
        traced = jax.jit(jax.vmap(lambda logits: measure(logits).compute()))(members)
    np.testing.assert_allclose(traced, expected, 1e-6)


def test_a_metric_is_the_carry_of_a_scan_after_its_first_batch():
    first = metrics.Accuracy().update(LOGITS[0], LABELS[0])
    rest = LOGITS[1:], LABELS[1:]
    last, _ = jax.lax.scan(lambda metric, one: (metric.update(*one), None), first, rest)
    assert (first.compute(), last.compute()) == (1, 0.75)


def test_the_sums_are_buffers_that_survive_a_cast_and_a_pickle():
    metric = metrics.MAE().update(jnp.array([1001.0]), jnp.array([0.0]))
    assert list(metric.parameters()) == []
    assert pickle.loads(pickle.dumps(metric.to(jnp.bfloat16))).compute() == 1001


def test_kept_scores_have_a_limit(monkeypatch):
    metrics.require_room(metrics.AUROC(), 2**27)
    with pytest.raises(ValueError, match="on a sample"):
        metrics.require_room(metrics.AUROC(), 2**27 + 1)
    monkeypatch.setattr("pytreenet.metrics.summaries.MOST_NUMBERS_KEPT", 20)
    metric = metrics.AUROC().update(LOGITS, LABELS)
    with pytest.raises(ValueError, match="32 numbers"):
        metric.update(LOGITS, LABELS)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch(kind):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), jax.P("data"))
    batch = jax.device_put((LOGITS, LABELS), sharding)
    metric = jax.jit(lambda *batch: metrics.Recall().update(*batch))(*batch)
    assert metric.compute() == pytest.approx(0.5)
