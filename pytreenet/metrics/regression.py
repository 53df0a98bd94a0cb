"""Metrics of a model that predicts numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import widened
from pytreenet.metrics.reading import real_array
from pytreenet.metrics.summaries import Array, Summed


def _as_columns(metric: Summed, output: Any, target: Any) -> tuple[jax.Array, jax.Array]:
    """The output and the target as `(examples, outputs)`, in at least float32."""
    x, y = widened(real_array(output, "The output")), widened(real_array(target, "The target"))
    is_one_column = {x.shape, y.shape} == {(x.size,), (x.size, 1)}
    if x.shape != y.shape and not is_one_column:
        raise ValueError(
            f"{type(metric).__name__} cannot compare an output of shape {x.shape} with a target of "
            f"shape {y.shape}. Give both the same shape."
        )
    shape = x.shape if x.ndim == 2 else (x.size, 1)
    return x.reshape(shape), y.reshape(shape)


def _with_count(examples: int, *sums: jax.Array) -> jax.Array:
    """A summary with a column for each output: the number of examples, and then the `sums`."""
    return jnp.stack([jnp.full_like(sums[0], examples), *sums])


class MAE(Summed, init=False):
    """The mean absolute error.

        mae = mean(abs(output - target))

    The output and the target have one shape, though `(batch, 1)` also goes with `(batch,)`. There
    are no arguments.

    >>> metrics.MAE().update(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])).compute()
    2.0
    """

    def _summary(self, output: Any, target: Any) -> jax.Array:
        x, y = _as_columns(self, output, target)
        return _with_count(x.size, abs(x - y).sum()[None])

    def _result(self, total: np.ndarray) -> Any:
        elements, error = total[:, 0]
        return error / elements


class RMSE(Summed, init=False):
    """The root of the mean squared error.

        rmse = sqrt(mean((output - target) ** 2))

    For `(batch, outputs)` it is the mean of each output's own value, as in scikit-learn. With more
    axes, all elements are one output. The shapes are as for `MAE`, and there are no arguments.

    >>> metrics.RMSE().update(jnp.array([1.0, 7.0]), jnp.array([0.0, 0.0])).compute()
    5.0
    """

    def _summary(self, output: Any, target: Any) -> jax.Array:
        x, y = _as_columns(self, output, target)
        return _with_count(len(x), jnp.square(x - y).sum(0))

    def _result(self, total: np.ndarray) -> Any:
        examples, squared_error = total
        return np.sqrt(squared_error / examples).mean()


class R2(Summed, init=False):
    """The coefficient of determination: the share of the target's variance that is explained.

        r2 = 1 - sum((output - target) ** 2) / sum((target - mean(target)) ** 2)

    For `(batch, outputs)` it is the mean of each output's own value. With more axes, all elements
    are one output. As in scikit-learn, a constant target gives 1 if the output equals it and
    otherwise 0, and a single example gives NaN. The shapes are as for `MAE`, and there are no
    arguments.

    >>> metrics.R2().update(jnp.array([1.0, 2.0, 4.0]), jnp.array([1.0, 2.0, 3.0])).compute()
    0.5
    """

    def _summary(self, output: Any, target: Any) -> jax.Array:
        """The rows are the count, a pivot, an offset, the spread, and the squared error.

        The targets' mean is the pivot, which is one of them, plus the offset. One float32 would
        round away too much of a mean such as 10000.001. The spread is the sum of their squared
        distances from that mean.
        """
        x, y = _as_columns(self, output, target)
        if len(y) == 0:
            return jnp.zeros((5, y.shape[1]), y.dtype)
        pivot = y.max(0)
        shifted = y - pivot[None]
        offset = shifted.mean(0)
        spread = jnp.square(shifted - offset[None]).sum(0)
        return _with_count(len(y), pivot, offset, spread, jnp.square(x - y).sum(0))

    def _increment(self, total: Array, summary: Array) -> Array:
        """Chan's formula. The total keeps the pivot of its first batch."""
        xp: Any = np if isinstance(total, np.ndarray) else jnp
        seen, pivot, offset, _, _ = xp.moveaxis(total, -2, 0)
        added, new_pivot, new_offset, spread, squared_error = xp.moveaxis(summary, -2, 0)
        gap = xp.where((seen > 0) & (added > 0), (new_pivot - pivot) + (new_offset - offset), 0)
        shift = gap * (added / xp.maximum(seen + added, 1))
        rows = [
            added,
            xp.where(seen > 0, 0, new_pivot),
            xp.where(seen > 0, shift, new_offset),
            spread + gap * shift * seen,
            squared_error,
        ]
        increment: Array = xp.stack(rows, axis=-2)
        return increment

    def _result(self, total: np.ndarray) -> Any:
        examples, _, _, spread, squared_error = total
        by_output = np.where(spread == 0, squared_error == 0, 1 - squared_error / spread)
        is_undefined = (examples < 2) | np.isinf(spread) | ((spread == 0) & np.isinf(squared_error))
        return np.where(is_undefined, np.nan, by_output).mean()
