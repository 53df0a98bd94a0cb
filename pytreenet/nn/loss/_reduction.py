"""Reducing the separate losses to one number, in a way that `Trainer` can combine over batches."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet._base import widened
from pytreenet.extend import Module, as_array, check_choice, check_flag, loss_mean, loss_sum
from pytreenet.nn._inputs import broadcasts_to

REDUCTIONS = ("mean", "sum", "none")


def masked_mean(values: Any, mask: Any) -> jax.Array:
    """`sum(mask * values) / sum(mask)`: the mean of the values where `mask` is true.

    `Trainer` gives the same result for it at any batch size and with `accumulate`. `mask` may also
    hold weights. It has as many axes as `values`, each of the same length or of length one. A value
    that is masked out may be NaN. If all are masked out, the mean is NaN.

    >>> float(F.masked_mean(jnp.array([1.0, 3.0, 8.0]), jnp.array([True, True, False])))
    2.0
    """
    values, mask = widened(as_array(values, "values")), as_array(mask, "mask")
    if mask.ndim != values.ndim or not broadcasts_to(mask.shape, values.shape):
        raise ValueError(
            f"Expected a mask of the values' shape, {values.shape}, got {mask.shape}. For an axis "
            "that the mask lacks, add one of length one, as in mask[..., None]."
        )
    weights = jnp.broadcast_to(widened(mask), values.shape)
    return loss_mean(jnp.sum(jnp.where(weights != 0, values, 0) * weights), jnp.sum(weights))


def reduce_losses(losses: jax.Array, reduction: str) -> jax.Array:
    check_reduction(reduction)
    if reduction == "none":
        return losses
    if reduction == "mean":
        return jnp.mean(losses)
    return loss_sum(losses)


def check_reduction(reduction: str) -> str:
    return check_choice(reduction, "reduction", REDUCTIONS)


def choose_reduction(
    size_average: Any, reduce: Any, reduction: str, choices: Sequence[str] = REDUCTIONS
) -> str:
    """The reduction that `reduction` names, or that PyTorch's two older flags stand for."""
    check_choice(reduction, "reduction", choices)
    if size_average is None and reduce is None:
        return reduction
    for name, flag in (("size_average", size_average), ("reduce", reduce)):
        if isinstance(flag, str):
            raise TypeError(f"{name} got {flag!r}. Pass it by keyword, as reduction={flag!r}.")
    averages = size_average is None or check_flag(size_average, "size_average")
    reduces = reduce is None or check_flag(reduce, "reduce")
    chosen = ("mean" if averages else "sum") if reduces else "none"
    if reduction not in ("mean", chosen):  # "mean" is the default, so it may not have been given.
        raise ValueError(
            f"size_average={size_average} and reduce={reduce} stand for reduction={chosen!r}, "
            f"but reduction is {reduction!r}. Pass only reduction."
        )
    return chosen


class Loss(Module):
    """The base of the loss modules. It keeps `reduction`."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        self.reduction = choose_reduction(size_average, reduce, reduction)
