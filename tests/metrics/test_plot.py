"""The picture of a confusion matrix."""

import io

import matplotlib
import numpy as np
import pytest

from pytreenet import metrics

matplotlib.use("agg")


def test_rows_are_true_classes_and_labels_stay_text():
    metric = metrics.ConfusionMatrix().update(np.float32([2, 3, -1, -2]), np.int32([1, 0, 0, 0]))
    figure = metric.plot(labels=[r"$\no$", "yes"])
    figure.savefig(io.BytesIO())  # A formula with an unknown command would raise here.
    axes = figure.axes[0]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "2", (1, 0): "1", (0, 1): "0", (1, 1): "1"}
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("true", "predicted")


def test_one_confusion_among_many_classes_stays_visible():
    counts = np.eye(1000)
    counts[501] = np.roll(counts[501], 300)
    axes = metrics.ConfusionMatrix().plot(counts).axes[0]
    assert axes.images[0].get_array()[501 // 4, 801 // 4] == 1
    assert len(axes.texts) == 0 and len(axes.get_xticks()) <= 40


@pytest.mark.parametrize(
    ("counts", "labels", "message"),
    [
        (np.ones((3, 2, 2)), None, "pick one"),
        (np.full((2, 2), np.nan), None, "has NaN"),
        ([[1, 0], [0, 1]], ["a"], "1 labels for 2 classes"),
    ],
)
def test_what_has_no_picture(counts, labels, message):
    with pytest.raises(ValueError, match=message):
        metrics.ConfusionMatrix().plot(counts, labels=labels)
