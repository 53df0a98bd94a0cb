"""Output layers with their loss, for more classes than a plain softmax handles well."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import (
    describe,
    gathered,
    is_inexact,
    widened,
)
from pytreenet.extend import (
    Module,
    ModuleList,
    as_array,
    check_flag,
    check_int,
    check_number,
    require_initialised,
)
from pytreenet.nn._inputs import require_rank
from pytreenet.nn.linear import Linear, linear
from pytreenet.nn.loss._reduction import Loss, reduce_losses
from pytreenet.nn.loss._targets import (
    as_weight_buffer,
    check_labels,
)
from pytreenet.nn.loss.categorical import (
    check_ignore_index,
    cross_entropy,
    label_losses,
    reduce_label_losses,
)
from pytreenet.nn.sequential import Sequential


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """Has `LinearCrossEntropyLoss` work on a chunk of the batch at a time, to save memory.

    Only one chunk's logits exist at once, and the gradient computes them again. Chunks are used
    for a batch with integer labels, and the result is the same without them.

    Arguments:

    - `batch_chunk_size`: the number of examples in a chunk. None leaves it to `chunking_method`.
    - `chunking_method`: "aspect_ratio" gives a chunk about as many logits as the input has values,
      and "aspect_ratio:4" a quarter of that. "auto" means "aspect_ratio:2", and None one chunk.
    - `allow_retain_graph`, `acc_policy`, `acc_dtype`: accepted and ignored. The loss is always
      computed in at least float32.

    >>> nn.LinearCrossEntropyOptions(batch_chunk_size=256).batch_chunk_size
    256
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: Any = None

    def __post_init__(self) -> None:
        if self.batch_chunk_size is not None:
            check_int(self.batch_chunk_size, "batch_chunk_size")
        method = self.chunking_method
        if method is not None and not re.fullmatch(r"auto|aspect_ratio(:[1-9]\d*)?", str(method)):
            raise ValueError(
                'chunking_method must be "auto", "aspect_ratio", "aspect_ratio:N" or None, '
                f"not {method!r}."
            )


def _chunk_size(options: LinearCrossEntropyOptions, batch: int, features: int, classes: int) -> int:
    if options.batch_chunk_size is not None:
        return options.batch_chunk_size
    if options.chunking_method is None:
        return batch
    divisor = (
        2
        if options.chunking_method == "auto"
        else int(options.chunking_method.partition(":")[2] or 1)
    )
    return max(math.ceil(batch * features / (classes * divisor)), 1)


def linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> jax.Array:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`.

    The input is `(batch, features)` or `(features,)`, and `linear_weight` is
    `(classes, ..., features)`. With `options`, the logits are never all held at once.

    >>> loss = F.linear_cross_entropy(jnp.ones((2, 3)), jnp.ones((4, 3)), jnp.array([0, 3]))
    >>> round(float(loss), 3)
    1.386
    """
    x, matrix = as_array(input), as_array(linear_weight, "linear_weight")
    bias = None if linear_bias is None else as_array(linear_bias, "linear_bias")
    if x.ndim not in (1, 2) or matrix.ndim < 2 or (x.ndim == 1 and matrix.ndim > 2):
        raise ValueError(
            f"Expected an input of shape (batch, features) and a linear_weight of shape "
            f"(classes, ..., features), got {x.shape} and {matrix.shape}. For a sequence, use "
            "input.reshape(-1, features) and target.ravel()."
        )
    outputs, features = matrix.shape[:-1], matrix.shape[-1]
    if bias is not None and bias.shape != outputs:
        raise ValueError(f"Expected a linear_bias of shape {outputs}, got {bias.shape}.")
    ignore_index = -100 if ignore_index is None else check_ignore_index(ignore_index)
    smoothing = check_number(label_smoothing, "label_smoothing", 0, 1)

    def logits_of(rows: jax.Array) -> jax.Array:
        flat = linear(
            rows,
            matrix.reshape(math.prod(outputs), features),
            None if bias is None else bias.ravel(),
        )
        return flat.reshape(*rows.shape[:-1], *outputs)

    chunk, options = None, _check_options(options)
    # A symbolic batch size, as in an export, cannot be cut into chunks.
    if options is not None and x.ndim == 2 and isinstance(x.shape[0], int):
        chunk = _chunk_size(options, x.shape[0], features, max(math.prod(outputs), 1))
    if chunk is None or chunk >= x.shape[0] or is_inexact(as_array(target, "The target")):
        return cross_entropy(
            logits_of(x),
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=smoothing,
        )

    labels = check_labels(target, (x.shape[0], *outputs), 1, ignore_index)

    @jax.checkpoint
    def one_example(example: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        log_probs = jax.nn.log_softmax(widened(logits_of(example[0])), 0)
        return label_losses(log_probs, 0, example[1], weight, ignore_index, smoothing)

    losses, weights = lax.map(one_example, (gathered(x, 1), gathered(labels, 1)), batch_size=chunk)
    return reduce_label_losses(losses, weights, reduction)


def _check_options(options: Any) -> LinearCrossEntropyOptions | None:
    if options is None or isinstance(options, LinearCrossEntropyOptions):
        return options
    raise TypeError(f"options must be an nn.LinearCrossEntropyOptions, not {describe(options)}.")


class LinearCrossEntropyLoss(Loss):
    """A model's last linear layer together with its cross-entropy.

        loss = cross_entropy(linear(input), target)

    The input is `(batch, in_features)`, and the target is what `CrossEntropyLoss` takes for logits
    `(batch, num_classes, *out_features)`. The layer has the parameters of its child `linear`, so
    make it a part of the model that you train.

    Arguments:

    - `in_features`: the size of the input's last axis.
    - `num_classes`: the number of classes.
    - `out_features`: the shape of one example's labels, if it has more than one.
    - `bias`, `device`, `dtype`: as for `Linear`.
    - `reduction`, `weight`, `ignore_index`, `label_smoothing`: as for `CrossEntropyLoss`. An
      `ignore_index` of None means -100.
    - `options`: a `LinearCrossEntropyOptions`, with which the logits are never all held at once.

    >>> loss = nn.LinearCrossEntropyLoss(3, 4).init(0)
    >>> round(float(loss(jnp.zeros((2, 3)), jnp.array([0, 3]))), 3)
    1.386
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: Sequence[int] = (),
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Any = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: LinearCrossEntropyOptions | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.num_classes = check_int(num_classes, "num_classes")
        self.out_features = tuple(check_int(size, "out_features") for size in out_features)
        self.ignore_index = None if ignore_index is None else check_ignore_index(ignore_index)
        self.label_smoothing = check_number(label_smoothing, "label_smoothing", 0, 1)
        self.options = _check_options(options)
        self.weight = as_weight_buffer(weight, "weight")
        if weight is not None and self.weight.shape != (num_classes,):
            raise ValueError(
                f"Expected a weight for each of {num_classes} classes, got {self.weight.shape}."
            )
        self.linear = Linear(
            in_features, num_classes * math.prod(self.out_features), bias, device, dtype
        )

    def forward(self, input: Any, target: Any) -> jax.Array:
        require_initialised(self.linear)
        matrix, bias = self.linear.weight, self.linear.bias
        require_rank(matrix, 2, "a weight")
        outputs = (self.num_classes, *self.out_features)
        return linear_cross_entropy(
            input,
            matrix.reshape(*outputs, matrix.shape[-1]),
            target,
            linear_bias=None if bias is None else bias.reshape(outputs),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )


class AdaptiveOutput(NamedTuple):
    """The log-probability of each example's label, and the mean of their negatives."""

    output: jax.Array
    loss: jax.Array


class AdaptiveLogSoftmaxWithLoss(Module):
    """A softmax that gives rare classes fewer parameters, together with its loss.

        p(c) = softmax(head(x))[c]                                   # c < cutoffs[0]
        p(c) = softmax(head(x))[cutoffs[0] + i] * softmax(tail[i](x))[c - cutoffs[i]]

    The second line is for a class in cluster `i`, which begins at `cutoffs[i]`. Number the classes
    from the most frequent to the rarest. A call takes an input `(..., in_features)` and labels
    `(...)`, and returns the named pair `(output, loss)`: each label's log-probability, and the mean
    of their negatives. A label out of range raises an error, or gives NaN under `jit`. Shapes are
    static, so every cluster runs on every example. Grave et al., "Efficient softmax approximation
    for GPUs", 2017.

    Arguments:

    - `in_features`: the size of the input's last axis.
    - `n_classes`: the number of classes.
    - `cutoffs`: the first class of each cluster, in increasing order.
    - `div_value`: cluster `i` first narrows the input to `in_features // div_value ** (i + 1)`.
    - `head_bias`: whether the head has a bias.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.

    >>> layer = nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2]).init(0)
    >>> output, loss = layer(jnp.zeros((2, 8)), jnp.array([0, 5]))
    >>> [round(1 / p) for p in jnp.exp(output).tolist()]  # Four rare classes share a third.
    [3, 12]
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.in_features = check_int(in_features, "in_features")
        self.n_classes = check_int(n_classes, "n_classes")
        self.cutoffs = (*(check_int(cutoff, "cutoffs") for cutoff in cutoffs), self.n_classes)
        sizes = [end - start for start, end in itertools.pairwise(self.cutoffs)]
        if not sizes or min(sizes) < 1:
            raise ValueError(
                f"cutoffs must be one or more increasing classes below n_classes, {n_classes}, "
                f"not {cutoffs}."
            )
        self.div_value = check_number(div_value, "div_value")
        if self.div_value <= 0:
            raise ValueError(f"div_value must be above 0, not {div_value}.")
        self.head_bias = check_flag(head_bias, "head_bias")
        self.head = Linear(in_features, self.cutoffs[0] + len(sizes), head_bias, device, dtype)
        self.tail = ModuleList()
        for index, size in enumerate(sizes):
            width = int(in_features // self.div_value ** (index + 1))
            narrow = Linear(in_features, width, False, device, dtype)
            self.tail.append(Sequential(narrow, Linear(width, size, False, device, dtype)))

    def forward(self, input_: Any, target_: Any) -> AdaptiveOutput:
        log_probs = self.log_prob(input_)
        axis = log_probs.ndim - 1
        labels = check_labels(target_, log_probs.shape, axis, None)
        losses, _ = label_losses(log_probs, axis, labels, None, None, 0.0)
        return AdaptiveOutput(-losses, reduce_losses(losses, "mean"))

    def log_prob(self, input: Any) -> jax.Array:
        """The log-probabilities of all classes, `(..., n_classes)`."""
        head, shortlist = _log_softmax(self.head(input)), self.cutoffs[0]
        parts = [head[..., :shortlist]]
        for index, cluster in enumerate(self.tail):
            parts.append(head[..., shortlist + index, None] + _log_softmax(cluster(input)))
        return jnp.concatenate(parts, -1)

    def predict(self, input: Any) -> jax.Array:
        """The most probable class of each example."""
        return self.log_prob(input).argmax(-1)


def _log_softmax(logits: jax.Array) -> jax.Array:
    """The classes come whole on each device, so that they can be sliced and joined."""
    whole = jnp.moveaxis(gathered(jnp.moveaxis(logits, -1, 0), 1), 0, -1)
    return jax.nn.log_softmax(widened(whole))
