"""Where the classes are, which examples count, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import metrics
from pytreenet._base import collect_notes
from pytreenet.nn import functional as F

LOGITS = np.float32([[2, 1, 0], [0, 1, 2], [0, 2, 1], [3, 1, 2]])
LABELS = np.int32([0, 1, 1, 0])
PROBABILITY, BITS = np.float32([0.9, 0.2, 0.4, 0.1]), np.int32([1, 0, 1, 0])

update = jax.jit(lambda metric, output, target: metric.update(output, target))


def accuracy(output, target, **options):
    return update(metrics.Accuracy(**options), output, target).compute()


def after_loss(loss, metric, output, target):
    """The result of a metric that is traced after its loss, as in `Trainer`."""

    def step(output, target):
        with collect_notes() as notes:
            loss(output, target)
            before = len(notes.checks), len(notes.class_scores), notes.binary_logits
            summary = metrics.summary_of(metric, output, target)
            assert (len(notes.checks), len(notes.class_scores), notes.binary_logits) == before
        return summary

    return metrics.result_of(metric, jax.jit(step)(output, target))


def test_the_class_axis_is_the_one_that_fits():
    assert accuracy(LOGITS[None], LABELS[None]) == 0.75
    assert accuracy(LOGITS.T.reshape(1, 3, 2, 2), LABELS.reshape(1, 2, 2)) == 0.75
    assert accuracy(LOGITS.T, LABELS, axis=0) == 0.75


def test_two_axes_that_fit_need_a_name_or_a_loss():
    output, target = LOGITS[None, [0, 1, 3]], np.int32([[0, 2, 1]])
    with pytest.raises(ValueError, match="Pass axis=1 or axis=-1"):
        accuracy(output, target)
    assert accuracy(output, target, axis=-1) == 2 / 3
    assert after_loss(F.cross_entropy, metrics.Accuracy(), output, target) == 1 / 3


def test_ignored_labels():
    assert accuracy(LOGITS, LABELS, ignore_index=1) == 1
    assert accuracy(LOGITS, np.uint8([0, 255, 1, 0]), ignore_index=255) == 1
    assert np.isnan(accuracy(LOGITS, np.full_like(LABELS, -1)))

    def loss(output, target):
        return F.cross_entropy(output, target, ignore_index=1)

    assert after_loss(loss, metrics.Accuracy(), LOGITS, LABELS) == 1


@pytest.mark.parametrize("cls", [metrics.F1, metrics.AUROC, metrics.Perplexity])
def test_a_bad_label_or_nan_shows_in_the_result(cls):
    labels = LABELS.astype(np.float32)
    assert np.isfinite(update(cls(), LOGITS, labels).compute())
    for bad in (3, 0.5, np.nan):
        assert np.isnan(update(cls(), LOGITS, np.float32([0, 1, bad, 0])).compute())
    assert np.isnan(update(cls(), np.where(LOGITS == 3, np.nan, LOGITS), labels).compute())
    with pytest.raises(ValueError, match="The label 3 is out of range"):
        cls().update(LOGITS, np.int32([0, 1, 3, 0]))


def test_one_hot_targets():
    one_hot = np.eye(3, dtype=np.float32)[LABELS]
    assert accuracy(LOGITS, one_hot) == 0.75
    assert np.isnan(accuracy(LOGITS, np.maximum(one_hot, one_hot[:, ::-1])))
    with pytest.raises(ValueError, match="several labels"):
        after_loss(F.binary_cross_entropy_with_logits, metrics.F1(), LOGITS, one_hot)


@pytest.mark.parametrize(
    ("shape", "target_shape"), [((4, 1), (4,)), ((4,), (4, 1)), ((1, 1, 2, 2), (1, 1, 2, 2))]
)
def test_shapes_of_a_binary_output(shape, target_shape):
    assert accuracy(PROBABILITY.reshape(shape) - 0.5, BITS.reshape(target_shape)) == 0.75


def test_probabilities_are_not_read_as_logits():
    metric = update(metrics.Accuracy(), PROBABILITY, BITS)
    with pytest.raises(ValueError, match=r"threshold=0\.5"):
        metric.compute()
    assert np.isnan(jax.jit(lambda metric: metric.compute())(metric))
    assert update(metric, PROBABILITY - 0.5, BITS).compute() == 5 / 8  # So they were logits.
    assert accuracy(PROBABILITY, BITS, threshold=0.5) == 0.75
    with pytest.raises(ValueError, match="is no float"):
        accuracy(BITS, BITS)


def test_a_loss_tells_whether_the_output_is_a_logit():
    batch = PROBABILITY, BITS.astype(np.float32)
    assert after_loss(F.binary_cross_entropy_with_logits, metrics.Accuracy(), *batch) == 0.5
    assert after_loss(F.mse_loss, metrics.Accuracy(threshold=0.5), *batch) == 0.75
    assert after_loss(F.mse_loss, metrics.AUROC(), *batch) == 1
    with pytest.raises(ValueError, match="logit or a probability"):
        after_loss(F.mse_loss, metrics.Accuracy(), *batch)


def test_a_binary_target_outside_zero_to_one():
    assert np.isnan(accuracy(PROBABILITY - 0.5, 2 * BITS - 1))
    with pytest.raises(ValueError, match="from 0 to 1, not -1"):
        metrics.Accuracy().update(PROBABILITY - 0.5, 2 * BITS - 1)


@pytest.mark.parametrize(
    ("metric", "output", "target", "message"),
    [
        (metrics.Accuracy(), LOGITS, LABELS[:, None], "squeeze"),
        (metrics.Accuracy(), LOGITS, LABELS[:3], "cannot compare"),
        (metrics.Accuracy(axis=2), LOGITS, LABELS, "no such axis"),
        (metrics.Accuracy(top_k=4), LOGITS, LABELS, "smaller top_k"),
        (metrics.Accuracy(threshold=0.5), LOGITS, LABELS, "Leave threshold= out"),
        (metrics.F1("binary"), LOGITS, LABELS, "is for two classes"),
        (metrics.Perplexity(), PROBABILITY, BITS, "a logit for each class"),
    ],
)
def test_what_is_refused(metric, output, target, message):
    with pytest.raises(ValueError, match=message):
        update(metric, output, target)


@pytest.mark.parametrize("cls", [metrics.F1, metrics.AUROC])
def test_the_number_of_classes_cannot_change(cls):
    with pytest.raises(ValueError, match="another number of classes"):
        update(update(cls(), LOGITS, LABELS), LOGITS[:, :2], LABELS)


def test_an_empty_batch_counts_for_nothing():
    metric = update(metrics.Accuracy(), jnp.zeros((0, 3)), jnp.zeros(0, int))
    assert np.isnan(metric.compute())
    assert update(metric, LOGITS, LABELS).compute() == 0.75
