"""Metrics of the class that a model picks: accuracy, precision, recall, F1 and confusions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import check_choice, check_int
from pytreenet.display import plot_confusion
from pytreenet.metrics.decisions import Decisions, count_by_index
from pytreenet.metrics.reading import Examples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AVERAGES = ("auto", "binary", "macro", "micro", "weighted")


class Accuracy(Decisions):
    """The share of examples whose label is among the `top_k` classes with the highest scores.

        accuracy = right / examples

    The output is `(batch, classes, ...)`, or one binary logit an example. The target holds labels,
    or one-hot rows. Of equal scores the first class wins, as in `argmax`. With `top_k` above 1 the
    last wins, as in scikit-learn's `top_k_accuracy_score`.

    Arguments:

    - `top_k`: how many guesses the model has. With 5, the metric's name is "top_5_accuracy".
    - `threshold`: a binary output above this means class 1. Pass 0.5 for probabilities.
    - `axis`: the output's axis of classes, if the shapes do not tell.
    - `ignore_index`: a label that does not count. With several classes, no negative label does.

    >>> logits = jnp.array([[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]])
    >>> metrics.Accuracy().update(logits, jnp.array([0, 1])).compute()
    0.5
    >>> metrics.Accuracy(top_k=2).update(logits, jnp.array([0, 1])).compute()
    1.0
    """

    top_k: int

    def __init__(
        self,
        top_k: int = 1,
        *,
        threshold: float | None = None,
        axis: int | None = None,
        ignore_index: int = -100,
    ) -> None:
        self.top_k = check_int(top_k, "top_k")
        super().__init__(threshold=threshold, axis=axis, ignore_index=ignore_index)

    def _default_name(self) -> str:
        return ("" if self.top_k == 1 else f"top_{self.top_k}_") + super()._default_name()

    def _count(self, examples: Examples) -> jax.Array:
        if self.top_k == 1:
            is_right = self._predictions(examples) == examples.labels
        else:
            is_right = self._classes_ahead(examples) < self.top_k
        return jnp.stack([(is_right & examples.counts).sum(), examples.counts.sum()])[:, None]

    def _classes_ahead(self, examples: Examples) -> jax.Array:
        """For each example, the number of classes that rank above its label."""
        scores, labels = examples.scores, examples.labels[:, None]
        if self.top_k > scores.shape[1]:
            raise ValueError(
                f"top_k={self.top_k} is more than the {scores.shape[1]} score(s) that an example "
                "has. Pass a smaller top_k."
            )
        own = jnp.take_along_axis(scores, labels, axis=1)
        is_later = jnp.arange(examples.classes)[None] > labels
        return ((scores > own) | ((scores == own) & is_later)).sum(1)

    def _result(self, total: np.ndarray) -> Any:
        right, examples = total[:, 0]
        return right / examples


class _RatioByClass(Decisions):
    """A ratio of each class's counts, and its average over the classes."""

    average: str | None

    def __init__(
        self,
        average: str | None = "auto",
        *,
        threshold: float | None = None,
        axis: int | None = None,
        ignore_index: int = -100,
    ) -> None:
        self.average = None if average is None else check_choice(average, "average", _AVERAGES)
        super().__init__(threshold=threshold, axis=axis, ignore_index=ignore_index)

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """What each class's true positives are divided by."""
        raise NotImplementedError

    def _count(self, examples: Examples) -> jax.Array:
        labels, counts, classes = examples.labels, examples.counts, examples.classes
        if self.average == "binary" and classes > 2:
            raise ValueError(
                f'average="binary" is for two classes, but {type(self).__name__} got {classes}. '
                'Pass average="macro".'
            )
        predictions = self._predictions(examples)
        right = count_by_index(labels, counts & (predictions == labels), classes)
        predicted = count_by_index(predictions, counts, classes)
        return jnp.stack([right, predicted, count_by_index(labels, counts, classes)])

    def _result(self, total: np.ndarray) -> Any:
        right, predicted, actual = total
        denominator = self._denominator(predicted, actual)
        by_class = np.where(denominator > 0, right / denominator, 0)
        if self.average is None:
            return by_class
        if self.average == "micro":
            return right.sum() / denominator.sum()
        if self.average == "binary" or (self.average == "auto" and len(by_class) == 2):
            return by_class[1]
        weights = actual if self.average == "weighted" else predicted + actual > 0
        return (by_class * weights).sum() / weights.sum()


class Precision(_RatioByClass, init=False):
    """The share of the examples that the model put in a class that do belong to it.

        precision = true positives / (true positives + false positives)

    It is 0 for a class that is never predicted. The output and the target are as for `Accuracy`.

    Arguments:

    - `average`: "binary" gives the value of class 1, and "macro" the mean over the classes that
      occur as a label or a prediction. "weighted" weights each class by its number of labels,
      "micro" adds the counts of all classes first, and None gives a value for each class. "auto"
      is "binary" for one logit or two classes, and otherwise "macro".
    - `threshold`, `axis`, `ignore_index`: as for `Accuracy`.

    >>> logits, labels = jnp.array([2.0, 3.0, -1.0, -2.0]), jnp.array([1, 0, 0, 0])
    >>> metrics.Precision().update(logits, labels).compute()
    0.5
    """

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted


class Recall(_RatioByClass, init=False):
    """The share of a class's examples that the model put in that class.

        recall = true positives / (true positives + false negatives)

    It is 0 for a class that has no example. The output and the target are as for `Accuracy`.

    Arguments:

    - `average`: how the classes are combined, as for `Precision`.
    - `threshold`, `axis`, `ignore_index`: as for `Accuracy`.

    >>> probabilities, labels = jnp.array([0.9, 0.2, 0.1]), jnp.array([1, 1, 0])
    >>> metrics.Recall(average=None, threshold=0.5).update(probabilities, labels).compute().tolist()
    [1.0, 0.5]
    """

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return actual


class F1(_RatioByClass, init=False):
    """The harmonic mean of a class's precision and recall.

        f1 = 2 * true positives / (2 * true positives + false positives + false negatives)

    It is 0 for a class that never occurs. The output and the target are as for `Accuracy`.

    Arguments:

    - `average`: how the classes are combined, as for `Precision`.
    - `threshold`, `axis`, `ignore_index`: as for `Accuracy`.

    >>> logits, labels = jnp.array([2.0, 3.0, 1.0, -2.0]), jnp.array([1, 0, 1, 0])
    >>> metrics.F1().update(logits, labels).compute()
    0.8
    """

    def _denominator(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return np.asarray((predicted + actual) / 2)


class ConfusionMatrix(Decisions, init=False):
    """How often each class was taken for each other class.

        matrix[i, j] = the number of examples with label i and prediction j

    The result is `(classes, classes)`. It holds floats, so that it can be NaN. The output and the
    target are as for `Accuracy`.

    Arguments:

    - `threshold`, `axis`, `ignore_index`: as for `Accuracy`.

    >>> logits, labels = jnp.array([2.0, 3.0, -1.0, -2.0]), jnp.array([1, 0, 0, 0])
    >>> metrics.ConfusionMatrix().update(logits, labels).compute().tolist()
    [[2.0, 1.0], [0.0, 1.0]]
    """

    def plot(self, counts: Any = None, *, labels: Sequence[Any] | None = None) -> "Figure":
        """A matplotlib figure of this metric's result, or of `counts`, such as a history holds.

        `labels` names the classes. A cell's colour is its share of the row's examples.
        """
        return plot_confusion(self.compute() if counts is None else counts, labels)

    def _count(self, examples: Examples) -> jax.Array:
        matrix = jnp.zeros((examples.classes, examples.classes), jnp.int32)
        cells = examples.labels, self._predictions(examples)
        return matrix.at[cells].add(examples.counts.astype(jnp.int32))

    def _result(self, total: np.ndarray) -> Any:
        return total
