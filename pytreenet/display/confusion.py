"""The picture of a confusion matrix."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pytreenet._base import is_array
from pytreenet.display.figures import escaped, new_figure, plottable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NUMBERED = 20  # With more classes than this, a cell has no room for its count.
_MOST_TICKS = 40
_MOST_CELLS = 250  # With more classes than this, a cell would be too small to see.
_LONGEST_LABEL = 24


def plot_confusion(counts: Any, labels: Sequence[Any] | None = None) -> "Figure":
    """The matrix with the true classes as rows. A cell's colour is its share of its row."""
    matrix = plottable(counts if is_array(counts) else np.asarray(counts), "The confusion matrix")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(
            f"A confusion matrix has the shape (classes, classes), not {matrix.shape}. "
            "From several epochs or models, pick one, as in counts[-1]."
        )
    if not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise ValueError(
            "The confusion matrix has NaN or another value that is no count. It is NaN if no "
            "example counted, or if one had NaN or a bad label. Check the output and the target."
        )
    classes = len(matrix)
    names = _names(labels, classes)
    side = min(3.2 + 0.3 * classes, 9.0)
    margin = 0.07 * max(map(len, names))
    figure = new_figure(side + margin + 1, side + margin)
    axes = figure.subplots()

    totals = matrix.sum(1, keepdims=True)
    shares = matrix / np.where(totals > 0, totals, 1)
    block = math.ceil(classes / _MOST_CELLS)
    picture = _largest_of_blocks(shares, block)
    edge = len(picture) * block - 0.5
    extent = (-0.5, edge, edge, -0.5)
    image = axes.imshow(picture, "Blues", vmin=0, vmax=1, interpolation="nearest", extent=extent)
    note = f" (the largest of each {block} by {block} cells)" if block > 1 else ""
    figure.colorbar(image, ax=axes, shrink=0.8, label=f"share of the true class{note}")
    axes.set(xlabel="predicted", ylabel="true")
    axes.set(xlim=(-0.5, classes - 0.5), ylim=(classes - 0.5, -0.5))
    _mark_classes(axes, names)
    if classes <= _MOST_NUMBERED:
        _write_counts(axes, matrix, shares, cell_inches=(side - 0.8) / classes)
    return figure


def _names(labels: Sequence[Any] | None, classes: int) -> list[str]:
    if isinstance(labels, str):
        raise TypeError("labels is one string. Pass a list with a name for each class.")
    names = [str(label) for label in (range(classes) if labels is None else labels)]
    if len(names) != classes:
        raise ValueError(f"There are {len(names)} labels for {classes} classes. Name each class.")
    return [
        name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 3]}..."
        for name in names
    ]


def _largest_of_blocks(shares: np.ndarray, block: int) -> np.ndarray:
    """A smaller picture in which one strong cell still shows, where resampling could drop it."""
    starts = np.arange(0, len(shares), block)
    return np.maximum.reduceat(np.maximum.reduceat(shares, starts, axis=0), starts, axis=1)


def _mark_classes(axes: Any, names: list[str]) -> None:
    round_steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    step = next(step for step in round_steps if len(names) <= step * _MOST_TICKS)
    ticks, texts = range(0, len(names), step), [escaped(name) for name in names[::step]]
    is_crowded = max(map(len, texts)) * len(texts) > 30 + len(texts)
    size = 10 if len(texts) <= _MOST_NUMBERED else 8
    axes.set_xticks(ticks, texts, fontsize=size, rotation=90 if is_crowded else 0)
    axes.set_yticks(ticks, texts, fontsize=size)


def _write_counts(axes: Any, matrix: np.ndarray, shares: np.ndarray, cell_inches: float) -> None:
    texts = {
        cell: f"{count:.0f}" if count.is_integer() else f"{count:.3g}"
        for cell, count in np.ndenumerate(matrix)
    }
    points = min(11.0, 95 * cell_inches / max(map(len, texts.values())))
    for (row, column), text in texts.items():
        share = shares[row, column]
        colour = "white" if share > 0.6 else "black" if share > 0 else "darkgrey"
        axes.text(
            column, row, text, ha="center", va="center", color=colour, size=points, in_layout=False
        )
