"""Each stock metric gives scikit-learn's value, alone and as `Trainer` merges it, for any cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics as sk

from pytreenet import metrics

N = 24
RNG = np.random.default_rng(0)

# Class 3 is predicted but is never a label, and class 4 never occurs at all.
LOGITS = RNG.normal(size=(N, 5)).astype(np.float32) - np.float32([0, 0, 0, 0, 20])
LABELS = RNG.integers(0, 3, N).astype(np.int32)
LOGITS[np.arange(N), LABELS] += 1
LOGITS[0, 3] = 9
LABELS[[2, 11]], LABELS[17] = -100, -1
LOGITS[2] = np.nan
KEPT = LABELS >= 0
TRUE, PICKED = LABELS[KEPT], LOGITS[KEPT].argmax(1)

BITS = RNG.integers(0, 2, N).astype(np.int32)
LOGIT = np.round(RNG.normal(size=N) + BITS - 0.5).astype(np.float32)  # with ties, also at zero
BITS[5] = -100
BIT_KEPT = BITS >= 0

update = jax.jit(lambda metric, output, target: metric.update(output, target))
summarise = jax.jit(metrics.summary_of)


def batches(output, target, size):
    return [(output[i : i + size], target[i : i + size]) for i in range(0, len(output), size)]


def alone(metric, output, target, size):
    for batch in batches(output, target, size):
        metric = update(metric, *batch)
    return metric.compute()


def as_trainer(metric, output, target, size):
    summaries = [np.asarray(summarise(metric, *b)) for b in batches(output, target, size)]
    summaries.insert(1, np.zeros_like(summaries[0]))  # a skipped step
    if isinstance(metric, metrics.Collected):
        return metrics.result_of(metric, np.concatenate(summaries))
    total = np.zeros(summaries[0].shape)
    for summary in summaries:
        total = metrics.merged(metric, total, summary)
    return metrics.result_of(metric, total)


def check(metric, output, target, expected, rtol=1e-6):
    np.testing.assert_allclose(alone(metric, output, target, 12), expected, rtol)
    np.testing.assert_allclose(as_trainer(metric, output, target, 1), expected, rtol)


RATIOS = {
    metrics.Precision: sk.precision_score,
    metrics.Recall: sk.recall_score,
    metrics.F1: sk.f1_score,
}


@pytest.mark.parametrize("cls", RATIOS)
def test_every_average_of_several_classes(cls):
    check(cls(), LOGITS, LABELS, RATIOS[cls](TRUE, PICKED, average="macro", zero_division=0))
    total = summarise(cls(), LOGITS, LABELS)
    for average in ("macro", "micro", "weighted", None):
        classes = range(5) if average is None else None
        expected = RATIOS[cls](TRUE, PICKED, labels=classes, average=average, zero_division=0)
        np.testing.assert_allclose(metrics.result_of(cls(average), total), expected)


@pytest.mark.parametrize("cls", RATIOS)
def test_one_logit_and_two_classes_are_binary(cls):
    expected = RATIOS[cls](BITS[BIT_KEPT], LOGIT[BIT_KEPT] > 0)
    assert as_trainer(cls(), LOGIT, BITS, 12) == pytest.approx(expected)
    assert as_trainer(cls(), np.stack([0 * LOGIT, LOGIT], 1), BITS, 12) == pytest.approx(expected)


def test_accuracy():
    check(metrics.Accuracy(), LOGITS, LABELS, sk.accuracy_score(TRUE, PICKED))
    check(metrics.Accuracy(), LOGIT, BITS, sk.accuracy_score(BITS[BIT_KEPT], LOGIT[BIT_KEPT] > 0))


def test_top_k_accuracy_with_ties():
    scores = np.round(LOGITS)
    expected = sk.top_k_accuracy_score(TRUE, scores[KEPT], k=2, labels=range(5))
    check(metrics.Accuracy(top_k=2), scores, LABELS, expected)


def test_confusion_matrix():
    expected = sk.confusion_matrix(TRUE, PICKED, labels=range(5))
    check(metrics.ConfusionMatrix(), LOGITS, LABELS, expected, rtol=0)


def test_binary_auroc_with_ties():
    expected = sk.roc_auc_score(BITS[BIT_KEPT], LOGIT[BIT_KEPT])
    check(metrics.AUROC(), LOGIT, BITS, expected)
    two_classes = np.stack([-LOGIT, LOGIT], 1)
    assert as_trainer(metrics.AUROC(), two_classes, BITS, 12) == pytest.approx(expected)
    assert np.isnan(alone(metrics.AUROC(), LOGIT, np.ones_like(BITS), 12))


def test_auroc_of_several_classes_from_logits_and_from_probabilities():
    probabilities = softmax(LOGITS.astype(float), axis=1)
    expected = np.mean([sk.roc_auc_score(c == TRUE, probabilities[KEPT, c]) for c in range(3)])
    check(metrics.AUROC(), LOGITS, LABELS, expected)
    check(metrics.AUROC(), probabilities.astype(np.float32), LABELS, expected)


def test_perplexity():
    log_probs = log_softmax(LOGITS[KEPT].astype(float), axis=1)
    expected = np.exp(-log_probs[np.arange(len(TRUE)), TRUE].mean())
    check(metrics.Perplexity(), LOGITS, LABELS, expected)


ERRORS = {
    metrics.MAE: sk.mean_absolute_error,
    metrics.RMSE: sk.root_mean_squared_error,
    metrics.R2: sk.r2_score,
}


@pytest.mark.parametrize("cls", ERRORS)
def test_regression(cls):
    rng = np.random.default_rng(1)
    y = (rng.normal(size=(N, 2)) * [1, 10]).astype(np.float32)
    x = (y + rng.normal(size=y.shape) * [0.5, 2]).astype(np.float32)
    check(cls(), x, y, ERRORS[cls](y, x), rtol=1e-5)
    column = as_trainer(cls(), x[:, :1], y[:, 0], N)
    assert column == pytest.approx(ERRORS[cls](y[:, 0], x[:, 0]), 1e-5)
    three_axes = as_trainer(cls(), x[:, :, None], y[:, :, None], N)
    assert three_axes == pytest.approx(ERRORS[cls](y.ravel(), x.ravel()), 1e-5)
    with pytest.raises(ValueError, match="same shape"):
        cls().update(x, y[:, 0])


@pytest.mark.parametrize("noise", [1.0, 0.01])
def test_r2_of_targets_far_from_zero(noise):
    rng = np.random.default_rng(2)
    y = (1e4 + noise * rng.normal(size=600)).astype(np.float32)
    x = (y + noise * rng.normal(size=600) / 2).astype(np.float32)
    check(metrics.R2(), x, y, sk.r2_score(y.astype(float), x.astype(float)))


def test_r2_of_a_constant_target_and_of_one_example():
    y = np.full(N, 0.1, np.float32)
    check(metrics.R2(), y, y, 1.0)
    check(metrics.R2(), y + 1, y, 0.0)
    assert np.isnan(as_trainer(metrics.R2(), y[:1], y[:1], 1))


def test_members_of_an_ensemble_merge_apart():
    rng, metric = np.random.default_rng(3), metrics.R2()
    x, y = rng.normal(size=(2, 3, N)).astype(np.float32)
    total = np.zeros((5, 1))
    for part in (slice(12), slice(12, None)):
        summaries = [summarise(metric, x[member, part], y[member, part]) for member in range(3)]
        total = metrics.merged(metric, total, np.stack(summaries))
    expected = sk.r2_score(y.T, x.T, multioutput="raw_values")
    np.testing.assert_allclose([metrics.result_of(metric, each) for each in total], expected, 1e-5)


def test_16_bit_outputs_are_widened_first():
    x, y = np.full(N, 300, np.float16), np.zeros(N, np.float16)  # 300 ** 2 overflows float16.
    assert alone(metrics.RMSE(), x, y, N) == 300


def test_counts_do_not_stall_in_float32():
    batch = jnp.array([[1.0, 0.0]]), jnp.array([0])
    metric = update(metrics.ConfusionMatrix(), *batch)
    metric = metric.replace(total=metric.total * 2**30)
    for _ in range(101):
        metric = update(metric, *batch)
    assert metric.compute()[0, 0] == 2**30 + 101


def test_an_infinite_error_stays_infinite():
    x = np.zeros(N, np.float32)
    check(metrics.MAE(), np.where(np.arange(N) == 3, np.inf, x), x, np.inf)
