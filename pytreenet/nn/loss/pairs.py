"""Losses that compare pairs or triplets, for ranking and for learning a distance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import describe, nan_where, widened
from pytreenet.extend import as_array, check_flag, check_number
from pytreenet.nn._inputs import broadcasts_to, require_values, with_equal_ranks
from pytreenet.nn.distance import pairwise_distance
from pytreenet.nn.loss._reduction import Loss, choose_reduction, reduce_losses
from pytreenet.nn.loss._targets import broadcast_operands

Distance = Callable[[jax.Array, jax.Array], jax.Array]


def margin_ranking_loss(
    input1: Any,
    input2: Any,
    target: Any,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`max(0, margin - target * (input1 - input2))`. A target of 1 ranks `input1` higher."""
    reduction = choose_reduction(size_average, reduce, reduction)
    first, second, y = broadcast_operands(input1=input1, input2=input2, target=target)
    return reduce_losses(_hinge(check_number(margin, "margin") - y * (first - second)), reduction)


def hinge_embedding_loss(
    input: Any,
    target: Any,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """A distance `x` where the target is 1, and `max(0, margin - x)` where it is -1.

    Another target raises an error, or gives NaN under `jit`.
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    x, y = broadcast_operands(input=input, target=_as_signs(target))
    return reduce_losses(_by_sign(y, x, _hinge(check_number(margin, "margin") - x)), reduction)


def cosine_embedding_loss(
    input1: Any,
    input2: Any,
    target: Any,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`1 - cos` of two vectors where the target is 1, and `max(0, cos - margin)` where it is -1.

    The inputs are `(batch, features)` and the target is `(batch,)`, or none has the batch axis.
    Another target raises an error, or gives NaN under `jit`.
    """
    reduction = choose_reduction(size_average, reduce, reduction)
    (a, b), y = broadcast_operands(input1=input1, input2=input2), _as_signs(target)
    if a.ndim not in (1, 2) or not broadcasts_to(y.shape, a.shape[:-1]):
        raise ValueError(
            f"Expected inputs of shape (batch, features) and a target of shape (batch,), got "
            f"{a.shape} and {y.shape}."
        )
    squared_norms = (jnp.square(a).sum(-1) + 1e-12) * (jnp.square(b).sum(-1) + 1e-12)
    cosines = (a * b).sum(-1) / jnp.sqrt(squared_norms)
    losses = _by_sign(y, 1 - cosines, _hinge(cosines - check_number(margin, "margin")))
    return reduce_losses(losses, reduction)


def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`triplet_margin_with_distance_loss`, with `pairwise_distance` in the `p`-norm."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=choose_reduction(size_average, reduce, reduction),
    )


def triplet_margin_with_distance_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    *,
    distance_function: Distance | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> jax.Array:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    `d` is `distance_function`, or `pairwise_distance`. With `swap`, the negative's distance is the
    smaller of those from the anchor and from the positive.
    """
    distance = pairwise_distance if distance_function is None else distance_function
    given = {"anchor": anchor, "positive": positive, "negative": negative}
    a, p, n = (widened(as_array(value, name)) for name, value in given.items())
    if not a.ndim == p.ndim == n.ndim:
        raise ValueError(
            f"Expected an anchor, a positive and a negative with equally many axes, got "
            f"{a.shape}, {p.shape} and {n.shape}."
        )
    to_negative = distance(a, n)
    if check_flag(swap, "swap"):
        to_negative = jnp.minimum(to_negative, distance(p, n))
    return reduce_losses(_hinge(_check_margin(margin) + distance(a, p) - to_negative), reduction)


def _hinge(x: jax.Array) -> jax.Array:
    """`max(x, 0)`, which keeps NaN. At zero it has a slope of 1, so that a tie is pushed apart."""
    return jnp.where(x < 0, 0, x)


def _as_signs(target: Any) -> jax.Array:
    fix = "For labels of 0 and 1, use 2 * target - 1."
    require_values(target, lambda y: abs(y) != 1, "The target", f"1 or -1. {fix}")
    return widened(as_array(target, "The target"))


def _by_sign(signs: jax.Array, if_alike: jax.Array, if_unlike: jax.Array) -> jax.Array:
    signs, if_alike = with_equal_ranks(signs, if_alike)
    return nan_where(jnp.abs(signs) != 1, jnp.where(signs == 1, if_alike, if_unlike))


def _check_margin(margin: Any) -> float:
    if check_number(margin, "margin") <= 0:
        raise ValueError(f"margin must be above 0, not {margin}.")
    return float(margin)


class MarginRankingLoss(Loss):
    """The hinge loss of pairs of scores, of which one should be the higher.

        loss = max(0, margin - target * (input1 - input2))

    A call takes the two scores and a target, all of one shape. The target is 1 where `input1`
    should be the higher, and -1 where `input2` should.

    Arguments:

    - `margin`: the lead at which the loss reaches zero.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> loss = nn.MarginRankingLoss(0.5, reduction="none")
    >>> loss(jnp.array([2.0, 2.0]), jnp.array([1.0, 1.0]), jnp.array([1.0, -1.0])).tolist()
    [0.0, 1.5]
    """

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = check_number(margin, "margin")

    def forward(self, input1: Any, input2: Any, target: Any) -> jax.Array:
        return margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class HingeEmbeddingLoss(Loss):
    """Pulls alike pairs together, and pushes unlike pairs apart, given their distances.

        loss = input if target == 1 else max(0, margin - input)

    The input and the target may have any shape. A target other than 1 or -1 raises an error, or
    gives NaN under `jit`.

    Arguments:

    - `margin`: the distance of an unlike pair at which its loss reaches zero.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> loss = nn.HingeEmbeddingLoss(reduction="none")
    >>> loss(jnp.array([0.25, 0.25]), jnp.array([1, -1])).tolist()
    [0.25, 0.75]
    """

    def __init__(
        self,
        margin: float = 1.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = check_number(margin, "margin")

    def forward(self, input: Any, target: Any) -> jax.Array:
        return hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(Loss):
    """Turns alike pairs of vectors towards each other, and unlike pairs away.

        loss = 1 - cos(input1, input2) if target == 1 else max(0, cos(input1, input2) - margin)

    A call takes two inputs `(batch, features)` and a target `(batch,)`. One pair may come without
    the batch axis. A target other than 1 or -1 raises an error, or gives NaN under `jit`.

    Arguments:

    - `margin`: the cosine of an unlike pair at which its loss reaches zero.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> a, b = jnp.array([[1.0, 0.0]]), jnp.array([[3.0, 4.0]])
    >>> round(float(nn.CosineEmbeddingLoss()(a, b, jnp.array([1]))), 3)
    0.4
    """

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = check_number(margin, "margin")

    def forward(self, input1: Any, input2: Any, target: Any) -> jax.Array:
        return cosine_embedding_loss(input1, input2, target, self.margin, reduction=self.reduction)


class TripletMarginLoss(Loss):
    """Wants each anchor to be nearer to its positive example than to its negative one.

        d(a, b) = norm(a - b + eps, p)
        loss = max(0, margin + d(anchor, positive) - d(anchor, negative))

    A call takes the anchor, the positive and the negative, each `(..., features)`.

    Arguments:

    - `margin`: the difference of the distances at which the loss reaches zero. It must be above 0.
    - `p`, `eps`: as for `PairwiseDistance`.
    - `swap`: whether the negative's distance is taken from the positive, where that is smaller.
    - `reduction`: "mean" or "sum" for a scalar, or "none" for the separate losses.
    - `size_average`, `reduce`: an older way to choose `reduction`, which PyTorch deprecates.

    >>> anchor, positive, negative = jnp.array([[0.0, 0.0], [3.0, 4.0], [0.0, 2.0]])
    >>> round(float(nn.TripletMarginLoss()(anchor, positive, negative)), 3)
    4.0
    """

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = _check_margin(margin)
        self.p, self.eps = check_number(p, "p"), check_number(eps, "eps")
        self.swap = check_flag(swap, "swap")

    def forward(self, anchor: Any, positive: Any, negative: Any) -> jax.Array:
        options = self.margin, self.p, self.eps, self.swap
        return triplet_margin_loss(anchor, positive, negative, *options, reduction=self.reduction)


class TripletMarginWithDistanceLoss(Loss):
    """`TripletMarginLoss` with a distance `d` of your own.

        loss = max(0, margin + d(anchor, positive) - d(anchor, negative))

    A call takes the anchor, the positive and the negative, in the shape that `d` takes.

    Arguments:

    - `distance_function`: a function or a module that gives the distances of two batches. None
      means `F.pairwise_distance`.
    - `margin`, `swap`, `reduction`: as for `TripletMarginLoss`.

    >>> loss = nn.TripletMarginWithDistanceLoss(distance_function=lambda a, b: abs(a - b).sum(-1))
    >>> loss(*jnp.array([[0.0, 0.0], [3.0, 4.0], [0.0, 2.0]])).tolist()
    6.0
    """

    def __init__(
        self,
        *,
        distance_function: Distance | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        if distance_function is not None and not callable(distance_function):
            raise TypeError(
                f"distance_function must be a function, not {describe(distance_function)}."
            )
        self.distance_function = distance_function
        self.margin, self.swap = _check_margin(margin), check_flag(swap, "swap")

    def forward(self, anchor: Any, positive: Any, negative: Any) -> jax.Array:
        return triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )
