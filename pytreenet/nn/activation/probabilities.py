"""Turning scores into probabilities, and labels into rows of probabilities."""

from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, is_traced, nan_where, widened
from pytreenet.extend import Module, as_array, check_flag, check_int, require_indices
from pytreenet.nn._arguments import axes_to_reduce, check_axis, require_rng, resolve_axis
from pytreenet.nn._inputs import float32_under_autocast, require_values, with_equal_ranks
from pytreenet.nn._spatial import require_channels
from pytreenet.nn.activation._shared import as_float_array


def softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> jax.Array:
    """`exp(x) / sum(exp(x))` along `dim`, computed in at least float32."""
    x = float32_under_autocast(as_float_array(input, dtype))
    return jax.nn.softmax(widened(x), _class_axes(x, dim)).astype(x.dtype)


def log_softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> jax.Array:
    """`x - log(sum(exp(x)))` along `dim`, computed in at least float32."""
    x = float32_under_autocast(as_float_array(input, dtype))
    return jax.nn.log_softmax(widened(x), _class_axes(x, dim)).astype(x.dtype)


def softmin(input: Any, dim: int | None = None, *, dtype: Any = None) -> jax.Array:
    """`softmax(-x)`, which gives the smallest value the largest share."""
    return softmax(-as_float_array(input, dtype), dim)


def gumbel_softmax(
    logits: Any,
    tau: Any = 1,
    hard: bool = False,
    eps: float = 1e-10,
    dim: int = -1,
    *,
    rng: Any = None,
) -> jax.Array:
    """`softmax((logits + noise) / tau)` with Gumbel noise: a draw of a class that has a gradient.

    It needs a key as `rng=`. The temperature `tau` may be traced, so that it can follow a schedule.
    With `hard`, the result is one-hot and has the gradient of the soft result. `eps` has no effect,
    as in PyTorch. Jang, Gu and Poole, "Categorical Reparameterization with Gumbel-Softmax", 2017.

    >>> F.gumbel_softmax(jnp.array([0.0, 50.0, 0.0]), hard=True, rng=0).tolist()
    [0.0, 1.0, 0.0]
    """
    x = float32_under_autocast(as_float_array(logits))
    axis, wide = resolve_axis(x.shape, dim), widened(x)
    is_bad = require_values(tau, lambda t: t <= 0, "tau", "above 0.")
    wide, temperature = with_equal_ranks(
        wide, nan_where(is_bad, as_array(tau, "tau").astype(wide.dtype))
    )
    noise = jax.random.gumbel(require_rng(rng, "gumbel_softmax"), x.shape, wide.dtype)
    soft = jax.nn.softmax((wide + noise) / temperature, axis)
    if not check_flag(hard, "hard"):
        return soft.astype(x.dtype)
    drawn = jax.nn.one_hot(soft.argmax(axis), x.shape[axis], dtype=soft.dtype, axis=axis)
    return (drawn + (soft - jax.lax.stop_gradient(soft))).astype(x.dtype)


def one_hot(tensor: Any, num_classes: int = -1) -> jax.Array:
    """Float32 rows with a 1 at each label. By default there are `max(labels) + 1` classes.

    A label out of range raises, or under `jit` gives a row of NaN.

    >>> F.one_hot(jnp.array([2, 0])).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    labels = as_array(tensor, "The labels")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"one_hot takes integer labels, not {describe(labels)}. Use astype(int).")
    if num_classes == -1:
        if is_traced(labels) or not labels.size:
            raise ValueError("Traced or empty labels do not show their range. Pass num_classes.")
        with jax.ensure_compile_time_eval():
            num_classes = max(int(labels.max()), 0) + 1
    require_indices(labels, "label", check_int(num_classes, "num_classes"))
    rows = jax.nn.one_hot(labels.astype(int), num_classes, dtype=jnp.float32)
    return nan_where(~rows.any(-1, keepdims=True), rows)


def _class_axes(x: jax.Array, dim: int | None) -> tuple[int, ...]:
    """With no `dim` and more than two axes PyTorch guesses, and for three it picks the batch."""
    if dim is None and x.ndim > 2:
        raise ValueError(
            f"An input of shape {x.shape} has several axes that may hold the classes. Pass dim, "
            "such as dim=-1 for the last axis."
        )
    return axes_to_reduce(x.shape, -1 if dim is None else dim)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = None if dim is None else check_axis(dim)


class Softmax(_AlongAxis, init=False):
    """Turns scores into probabilities that sum to 1 along one axis.

        y = exp(x) / sum(exp(x), axis=dim)

    The sum is taken in at least float32. The input may have any shape, and the output has the same
    shape.

    Arguments:

    - `dim`: the axis to sum over. None means the last, for an input of at most two axes.

    >>> nn.Softmax(-1)(jnp.array([0.0, 0.0, 0.0, 0.0])).tolist()
    [0.25, 0.25, 0.25, 0.25]
    """

    def forward(self, input: Any) -> jax.Array:
        return softmax(input, self.dim)


class LogSoftmax(_AlongAxis, init=False):
    """Turns scores into log-probabilities along one axis.

        y = x - log(sum(exp(x), axis=dim))

    The sum is taken in at least float32. The input may have any shape, and the output has the same
    shape.

    Arguments:

    - `dim`: the axis to sum over. None means the last, for an input of at most two axes.

    >>> y = nn.LogSoftmax(-1)(jnp.array([5.0, 5.0]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.693, -0.693]
    """

    def forward(self, input: Any) -> jax.Array:
        return log_softmax(input, self.dim)


class Softmin(_AlongAxis, init=False):
    """Turns costs into probabilities that sum to 1 along one axis.

        y = exp(-x) / sum(exp(-x), axis=dim)

    The sum is taken in at least float32. The input may have any shape, and the output has the same
    shape.

    Arguments:

    - `dim`: the axis to sum over. None means the last, for an input of at most two axes.

    >>> nn.Softmin(-1)(jnp.array([0.0, 200.0, 0.0])).tolist()
    [0.5, 0.0, 0.5]
    """

    def forward(self, input: Any) -> jax.Array:
        return softmin(input, self.dim)


class Softmax2d(Module, init=False):
    """Turns each pixel's scores into probabilities that sum to 1 over the channels.

        y = exp(x) / sum(exp(x), axis=-3)

    The input and the output are `(..., channels, height, width)`.

    It takes no arguments.

    >>> nn.Softmax2d()(jnp.zeros((2, 1, 3))).tolist()
    [[[0.5, 0.5, 0.5]], [[0.5, 0.5, 0.5]]]
    """

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        require_channels(x, 2)
        return softmax(x, -3)
