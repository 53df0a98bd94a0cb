"""How the stock metrics get from batches to a result.

Each reduces a batch to a *summary*, a float matrix in which all zeros mean "no examples". The
summaries of a `Summed` metric have one shape and merge into a total of that shape. Those of a
`Collected` metric have a row for each example, and its total is all the rows. The result is
computed from the total on the host, in float64.

A metric that is used alone keeps its total in a buffer. `Trainer` keeps the total itself, through
the functions at the end of this file.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import detach, is_readable, is_traced
from pytreenet.core import Buffer, stateful
from pytreenet.metrics.metric import Metric

Result = float | np.ndarray
Array = TypeVar("Array", jax.Array, np.ndarray)

MOST_NUMBERS_KEPT = 2**27


class Summarised(Metric, init=False):
    """What `Summed` and `Collected` share."""

    total: jax.Array | None  # The first batch decides its shape.

    def __init__(self) -> None:
        self.total = empty_buffer()

    def _summary(self, output: Any, target: Any) -> jax.Array:
        raise NotImplementedError

    def _result(self, total: np.ndarray) -> Any:
        """The result for one model. A total of zeros or NaN need only give the right shape."""
        raise NotImplementedError

    def _require_update(self) -> jax.Array:
        if self.total is None:
            raise RuntimeError(
                f"This {type(self).__name__} has seen no batch, so it has no result. "
                "Use metric = metric.update(output, target) first."
            )
        return self.total

    def _result_of_parts(self, *parts: jax.Array) -> Any:
        """The result for the total that is the sum of `parts`, which may be traced."""
        if not any(map(is_traced, parts)):
            return _result_of_each(self, _sum_on_host(parts))
        dtype, shape = parts[0].dtype, np.shape(_result_of_each(self, np.zeros(parts[0].shape)))
        # The callback runs after this trace has ended, so it must not hold the traced arrays.
        settings = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self)

        def callback(*parts: Any) -> np.ndarray:
            with np.errstate(over="ignore"):
                return np.asarray(_result_of_each(settings, _sum_on_host(parts)), dtype)

        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.pure_callback(callback, result, *parts, vmap_method="sequential")


class Summed(Summarised, init=False):
    """A metric whose summaries have one shape, and merge into a total of that shape."""

    remainder: jax.Array | None  # what rounding has left out of `total`

    def __init__(self) -> None:
        super().__init__()
        self.remainder = empty_buffer()

    @stateful
    def update(self, output: Any, target: Any) -> None:
        """The metric that has also seen this batch."""
        self._add(summary_of(self, output, target))

    def compute(self) -> Any:
        """The result for all the batches so far."""
        total = self._require_update()
        assert self.remainder is not None
        return self._result_of_parts(total, self.remainder)

    def _add(self, summary: jax.Array) -> None:
        if self.total is None or self.remainder is None:
            self.total, self.remainder = summary, jnp.zeros_like(summary)
            return
        _require_same_columns(self, self.total.shape, summary.shape)
        increment = self._increment(self.total, summary)
        self.total, self.remainder = _add_compensated(self.total, self.remainder, increment)

    def _increment(self, total: Array, summary: Array) -> Array:
        """What to add to `total` to merge `summary` into it. Both may have extra leading axes."""
        return summary


class Collected(Summarised, init=False):
    """A metric that keeps a row for each example. A row of zeros is an ignored example."""

    @stateful
    def update(self, output: Any, target: Any) -> None:
        """The metric that has also seen this batch."""
        kept, rows = self.total, summary_of(self, output, target)
        require_room(self, rows.size + (0 if kept is None else kept.size))
        if kept is None:
            self.total = rows
            return
        _require_same_columns(self, kept.shape, rows.shape)
        if is_readable(kept) and is_readable(rows):  # JAX would compile for every new length.
            self.total = jax.device_put(np.concatenate([kept, rows]))
        else:
            self.total = jnp.concatenate([kept, rows])

    def compute(self) -> Any:
        """The result for all the batches so far."""
        return self._result_of_parts(self._require_update())


def empty_buffer() -> Any:
    """A buffer that has no array yet, and that `Module.to` will not narrow."""
    return Buffer(None, cast=False)


@jax.jit
def _add_compensated(
    total: jax.Array, remainder: jax.Array, increment: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Add to `total + remainder`, a pair that holds twice the digits of one float."""
    total, error = _sum_and_error(total, increment)
    return _sum_and_error(total, remainder + error)


def _sum_and_error(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum, and exactly what the rounding lost. This is Knuth's two-sum."""
    rounded = first + second
    share_of_second = rounded - first
    error = (first - (rounded - share_of_second)) + (second - share_of_second)
    return rounded, jnp.where(jnp.isfinite(rounded), error, 0)


def _require_same_columns(metric: Metric, before: tuple[int, ...], now: tuple[int, ...]) -> None:
    if before[-1] != now[-1]:
        raise ValueError(
            f"This batch has another number of classes or outputs than those that the "
            f"{type(metric).__name__} has seen. Use a new metric for another model."
        )


def _sum_on_host(parts: tuple[Any, ...]) -> np.ndarray:
    return np.asarray(sum(np.asarray(part, np.float64) for part in parts))


def _result_of_each(metric: Summarised, total: np.ndarray) -> Result:
    """The results for the totals along any leading axes, such as `jax.vmap` leaves behind."""
    if total.ndim == 2:
        return result_of(metric, total)
    return np.array([_result_of_each(metric, member) for member in total])


def summary_of(metric: Summarised, output: Any, target: Any) -> jax.Array:
    """One batch as a float matrix, in which all zeros mean "no examples". It may be traced."""
    summary: jax.Array = detach(metric._summary(output, target))
    return summary


def merged(metric: Summed, total: Any, summary: Any) -> np.ndarray:
    """The total after one more summary, in float64. It starts as zeros.

    Both may have extra leading axes, for the members of an ensemble.
    """
    before, batch = np.asarray(total, np.float64), np.asarray(summary, np.float64)
    _require_same_columns(metric, before.shape, batch.shape)
    before, batch = np.broadcast_arrays(before, batch)
    with np.errstate(all="ignore"):
        return np.asarray(before + metric._increment(before, batch))


def result_of(metric: Summarised, total: Any) -> Result:
    """The result for one model. It is NaN if no example has counted, or if one held NaN."""
    total = np.asarray(total, np.float64)
    with np.errstate(all="ignore"):
        result = np.array(metric._result(total), np.float64)
    if not total.any() or np.isnan(total).any():
        result[...] = np.nan
    return float(result) if result.ndim == 0 else result


def require_room(metric: Collected, numbers_kept: int) -> None:
    """Raise if the rows of a `Collected` metric have grown past the limit."""
    if numbers_kept > MOST_NUMBERS_KEPT:
        raise ValueError(
            f"{type(metric).__name__} keeps every example's scores, and {numbers_kept:,} numbers "
            f"are more than its limit of {MOST_NUMBERS_KEPT:,}. Measure it on a sample of the data."
        )
