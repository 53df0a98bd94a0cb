"""Line plots: the curves of a training history, and the size of a net's gradients by depth."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pytreenet._base import printable
from pytreenet.core import split_arrays
from pytreenet.display.figures import escaped, new_figure, plottable, use_integer_ticks
from pytreenet.display.protocols import BlobLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MARKED_POINTS = 30
_MOST_LABELS = 50
_DIVERGED_AT = 1000  # times the greatest value of the median member

# Histories


def plot_history(
    epochs: Mapping[str, Sequence[Any]],
    step_losses: Sequence[Any],
    steps: Sequence[int | None] | None = None,
    with_bands: bool = False,
) -> "Figure":
    """A figure with a panel for the loss at each step, and a panel for each metric by epoch.

    A metric shares its panel with its validation twin, as "loss" does with "val_loss". With
    `steps`, its values are drawn at those steps. An ensemble has a line for each member, or
    `with_bands` a line for the median in a band from the least to the greatest.
    """
    panels: dict[str, dict[str, Sequence[Any]]] = {}
    for name, values in epochs.items():
        if len(values):
            panels.setdefault(name.removeprefix("val_"), {})[name] = values
    count = len(panels) + (1 if step_losses else 0)
    if not count:
        raise ValueError("This history has no step to plot. Use the one that trainer.fit returns.")
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = new_figure(3.6 * columns, 2.8 * rows)
    axes = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
    if step_losses:
        _draw_curves(
            next(axes), "loss at each step", "step", {"loss": step_losses}, None, with_bands
        )
    for title, curves in panels.items():
        unit = "epoch" if steps is None else "step"
        _draw_curves(next(axes), title, unit, curves, steps, with_bands)
    return figure


def _draw_curves(
    axes: Any,
    title: str,
    unit: str,
    curves: Mapping[str, Sequence[Any]],
    steps: Sequence[int | None] | None,
    with_bands: bool,
) -> None:
    """Draw one panel, whose x axis counts in `unit`."""
    legend_lines, legend_labels, tables = [], [], []
    for name, values in curves.items():
        table = np.asarray(values, float).reshape(len(values), -1)  # one column for each member
        tables.append(np.ma.masked_invalid(table))
        xs = np.arange(1, len(table) + 1)
        if steps is not None:
            xs = np.asarray(steps[-len(table) :], float)
        is_validation = name.startswith("val_")
        color = "C1" if is_validation else "C0"
        if with_bands and table.shape[1] != 1:
            least, greatest = tables[-1].min(1), tables[-1].max(1)
            axes.fill_between(xs, least, greatest, color=color, alpha=0.2, linewidth=0)
            table = np.ma.median(tables[-1], axis=1, keepdims=True).filled(np.nan)
        is_ensemble = table.shape[1] != 1
        is_thin = is_ensemble or (unit == "step" and steps is None)
        lines = axes.plot(
            xs,
            table,
            color=color,
            marker="." if len(table) <= _MOST_MARKED_POINTS else "",
            linewidth=0.8 if is_thin else 1.5,
            alpha=0.6 if is_ensemble else 1,
        )
        legend_lines.append(lines[0])
        legend_labels.append("validation" if is_validation else "training")
    _scale_to_fit(axes, tables)
    axes.set(title=escaped(printable(title)), xlabel=unit)
    use_integer_ticks(axes.xaxis)
    axes.locator_params("x", nbins=5)  # Step numbers are long.
    axes.grid(alpha=0.3)
    if "validation" in legend_labels:
        axes.legend(legend_lines, legend_labels)


def _scale_to_fit(axes: Any, tables: list[Any]) -> None:
    """A member that diverges runs off the panel, so that the others do not become one flat line."""
    values = np.concatenate([table.compressed() for table in tables])
    medians = np.concatenate([np.ma.median(table, axis=1).compressed() for table in tables])
    if not values.size:
        return
    usual = abs(medians).max()
    has_diverged = abs(values).max() > _DIVERGED_AT * usual > 0
    if has_diverged:
        values = values[abs(values) <= 3 * usual]
    low, high = (values.min(), values.max()) if values.size else (-usual, usual)
    if low > 0 and high > 100 * low:
        axes.set_yscale("log")
    if has_diverged:
        axes.set_ylim(low - 0.1 * abs(low), high + 0.1 * abs(high))


# Gradients


def plot_gradients(
    blobs: Mapping[str, BlobLike], params: Mapping[str, Mapping[str, BlobLike]]
) -> "Figure":
    """A figure with a panel for the blobs' gradients, and one for each layer's parameters'."""
    positions = {name: position for position, name in enumerate(blobs)}

    def depth(layer: str) -> int:
        # A layer may use a child's weights and never call the child. Then the child has no blob,
        # and takes the place of its nearest ancestor that has one.
        while layer and layer not in positions:
            layer = layer.rpartition(".")[0]
        return positions.get(layer, len(positions))

    blob_diffs = {name: blob.diff for name, blob in blobs.items()}
    layer_diffs = {}
    for layer in sorted(params, key=depth):
        layer_diffs[layer or "(the model)"] = [blob.diff for blob in params[layer].values()]
    panels = {"blobs": _gradient_sizes(blob_diffs), "parameters": _gradient_sizes(layer_diffs)}
    panels = {title: sizes for title, sizes in panels.items() if sizes}
    if not panels:
        raise ValueError("This net has no gradients. Use ptn.inspect(model, x, loss=...).")
    labels = min(max(map(len, panels.values())), _MOST_LABELS)
    figure = new_figure(5 * len(panels), 1.4 + 0.16 * max(labels, 6))
    for column, (title, sizes) in enumerate(panels.items()):
        _draw_sizes(figure.add_subplot(1, len(panels), column + 1), title, sizes)
    return figure


def _gradient_sizes(diffs: Mapping[str, Any]) -> dict[str, float]:
    """The root mean square of each gradient. Unlike a norm, that does not grow with the width."""
    sizes = {}
    for name, diff in diffs.items():
        arrays = split_arrays(diff).arrays
        count = sum(array.size for array in arrays)
        if count:
            with np.errstate(all="ignore"):
                sum_of_squares = sum(np.square(plottable(array, name)).sum() for array in arrays)
            sizes[name] = math.sqrt(sum_of_squares / count)
    return sizes


def _draw_sizes(axes: Any, title: str, sizes: Mapping[str, float]) -> None:
    """Draw one panel, with the names from top to bottom and the sizes on a logarithmic x axis."""
    values, depths = np.array(list(sizes.values())), np.arange(len(sizes))
    on_axis = np.isfinite(values) & (values > 0)
    axes.plot(np.where(on_axis, values, np.nan), depths, ".-", linewidth=0.8)
    if on_axis.any():
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter("")
        axes.set_xlim(values[on_axis].min() / 4, values[on_axis].max() * 4)
    else:
        axes.set_xticks([])

    def mark_at_edge(label: str, chosen: np.ndarray, share_of_width: float, style: str) -> None:
        if chosen.any():
            xs = np.full(chosen.sum(), share_of_width)
            axes.plot(xs, depths[chosen], style, label=label, transform=axes.get_yaxis_transform())
            axes.legend()

    # A logarithmic axis has no place for these values, so they go at its two ends.
    mark_at_edge("zero", values == 0, 0.02, "<k")
    mark_at_edge("not finite", ~np.isfinite(values), 0.98, "xr")

    step = math.ceil(len(sizes) / _MOST_LABELS)
    labels = [escaped(printable(name)) for name in sizes]
    axes.set_yticks(depths[::step], labels[::step], fontsize="small")
    axes.set(title=title, xlabel="gradient (root mean square)", ylim=(len(sizes) - 0.5, -0.5))
    axes.grid(alpha=0.3)
