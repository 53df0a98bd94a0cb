"""The perplexity of a language model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import nan_where
from pytreenet.metrics.reading import check_axis, check_label, read_examples
from pytreenet.metrics.summaries import Summed


class Perplexity(Summed):
    """The exponential of the mean negative log-likelihood, over all tokens that count.

        perplexity = exp(mean(-log_softmax(logits)[label]))

    The output holds logits or log-probabilities, as `(batch, classes, ...)` or with the classes on
    the last axis. The target is not shifted: each label belongs to the logits at its own position.

    Arguments:

    - `axis`, `ignore_index`: as for `Accuracy`.

    >>> logits, tokens = jnp.zeros((1, 3, 8)), jnp.array([[5, 2, -100]])
    >>> round(metrics.Perplexity().update(logits, tokens).compute(), 4)
    8.0
    """

    axis: int | None
    ignore_index: int

    def __init__(self, *, axis: int | None = None, ignore_index: int = -100) -> None:
        self.axis = check_axis(axis)
        self.ignore_index = check_label(ignore_index)
        super().__init__()

    def _summary(self, output: Any, target: Any) -> jax.Array:
        who = type(self).__name__
        examples = read_examples(who, output, target, self.axis, self.ignore_index)
        if examples.is_binary:
            raise ValueError(
                f"{who} needs a logit for each class, but got one output an example. "
                "For a binary logit, pass jnp.stack([jnp.zeros_like(logit), logit], axis=1)."
            )
        shifted = examples.scores - examples.scores.max(1, keepdims=True)
        own = jnp.take_along_axis(shifted, examples.labels[:, None], axis=1)[:, 0]
        losses = jnp.where(examples.counts, jnp.log(jnp.exp(shifted).sum(1)) - own, 0)
        sums = jnp.stack([losses.sum(), examples.counts.sum().astype(losses.dtype)])
        return nan_where(examples.is_undefined, sums[:, None])

    def _result(self, total: np.ndarray) -> Any:
        loss, tokens = total[:, 0]
        return np.exp(loss / tokens)
