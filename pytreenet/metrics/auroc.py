"""The area under the ROC curve, exactly, from the scores of all examples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import nan_where
from pytreenet.metrics.reading import SUM_TOLERANCE, check_axis, check_label, read_examples
from pytreenet.metrics.summaries import Collected


class AUROC(Collected):
    """The area under the ROC curve: the chance that a positive example outscores a negative one.

        auroc = mean over all pairs of (positive > negative) + (positive == negative) / 2

    A binary output may be a logit or a probability, since only its order matters. With several
    classes, the result is the mean of each class against the rest, over the classes that have both
    positives and negatives. Their scores go through a softmax, unless every row is probabilities
    already. With no such class, the result is NaN.

    The result is exact, so the metric keeps every example's scores and label, up to `2**27`
    numbers. It grows with each batch, and so a jitted `update` compiles each time.

    Arguments:

    - `axis`, `ignore_index`: as for `Accuracy`.

    >>> scores, labels = jnp.array([0.1, 0.4, 0.35, 0.8]), jnp.array([0, 0, 1, 1])
    >>> metrics.AUROC().update(scores, labels).compute()
    0.75
    """

    axis: int | None
    ignore_index: int

    def __init__(self, *, axis: int | None = None, ignore_index: int = -100) -> None:
        self.axis = check_axis(axis)
        self.ignore_index = check_label(ignore_index)
        super().__init__()

    def _summary(self, output: Any, target: Any) -> jax.Array:
        """Each row is the label plus 1, and then the scores."""
        examples = read_examples(type(self).__name__, output, target, self.axis, self.ignore_index)
        marks = nan_where(examples.is_undefined, (examples.labels + 1).astype(float))
        rows = jnp.concatenate([marks[:, None], examples.scores], axis=1)
        return jnp.where(examples.counts[:, None], rows, 0)

    def _result(self, total: np.ndarray) -> Any:
        rows = total[total[:, 0] > 0]
        labels, scores = rows[:, 0] - 1, rows[:, 1:]
        if scores.shape[1] > 1:
            scores = _probabilities(scores)
        if np.isnan(scores).any():
            return np.nan
        if scores.shape[1] <= 2:
            return _area(scores[:, -1], labels == 1)
        present = np.unique(labels).astype(int)
        if len(present) < 2:
            return np.nan
        return np.mean([_area(scores[:, label], labels == label) for label in present])


def _probabilities(scores: np.ndarray) -> np.ndarray:
    if (scores >= 0).all() and (abs(scores.sum(1) - 1) < SUM_TOLERANCE).all():
        return scores
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _area(scores: np.ndarray, is_positive: np.ndarray) -> float:
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    pairs = len(positives) * len(negatives)
    if pairs == 0:
        return np.nan
    below = np.searchsorted(negatives, positives, side="left").sum()
    below_or_equal = np.searchsorted(negatives, positives, side="right").sum()
    return float((below + below_or_equal) / (2 * pairs))
