"""Figures of a history, a blob, a layer's filters and a net's gradients, drawn with matplotlib."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pytreenet._base import describe, is_readable
from pytreenet.core import split_arrays

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Index = int | tuple[int, ...]

_MOST_TILES = 256
_MOST_KERNELS = 16  # along each side of a grid of outputs and inputs
_MOST_LABELS = 50
_NOT_FINITE = "#00c000"


def _figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Run: pip install matplotlib") from error
    figure: Figure = pyplot.figure(figsize=(width, height), layout="constrained")
    backend = pyplot.get_backend().lower()
    if "inline" in backend or backend == "agg":
        # With no window to open, pyplot would only keep it alive, and show it a second time.
        pyplot.close(figure)
    return figure


def _plain(name: object) -> str:
    """matplotlib reads what lies between dollars as mathematics."""
    return str(name).replace("$", r"\$")


def _on_host(array: Any, name: str, at: tuple[int, ...] = ()) -> np.ndarray:
    if isinstance(array, jax.ShapeDtypeStruct) or not is_readable(array):
        raise TypeError(f"{name} has no values here. Return the net from jit, and plot it then.")
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} is a random key, which has no picture. Choose another.")
    values = np.asarray(array)[at]
    return np.asarray(np.abs(values) if np.iscomplexobj(values) else values, float)


# Histories


def plot_history(epochs: Mapping[str, Sequence[Any]], step_losses: Sequence[Any]) -> "Figure":
    panels: dict[str, list[str]] = {}
    for name in (name for name, values in epochs.items() if len(values)):
        panels.setdefault(name.removeprefix("val_"), []).append(name)
    count = len(panels) + bool(step_losses)
    if not count:
        raise ValueError("This history has no step to plot. Use the one that trainer.fit returns.")
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = _figure(3.6 * columns, 2.8 * rows)
    axes = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
    if step_losses:
        _curves(next(axes), "loss at each step", "step", {"loss": step_losses})
    for title, names in panels.items():
        _curves(next(axes), title, "epoch", {name: epochs[name] for name in names})
    return figure


def _curves(axes: Any, title: str, unit: str, series: Mapping[str, Sequence[Any]]) -> None:
    """An ensemble has a line for each member."""
    firsts = []
    for name, values in series.items():
        table = np.asarray(values, float).reshape(len(values), -1)
        lines = axes.plot(
            np.arange(1, len(table) + 1),
            table,
            color="C1" if name.startswith("val_") else "C0",
            marker="." if len(table) <= 30 else "",
            linewidth=1.5 if table.shape[1] == 1 and unit == "epoch" else 0.8,
            alpha=1 if table.shape[1] == 1 else 0.6,
        )
        firsts.append((lines[0], "validation" if name.startswith("val_") else "training"))
    seen = np.concatenate([line.get_ydata() for line in axes.lines])
    seen = seen[np.isfinite(seen)]
    if seen.size and 0 < 100 * seen.min() < seen.max():
        axes.set_yscale("log")
    axes.set(title=_plain(title), xlabel=unit)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
    if any(label == "validation" for _, label in firsts):
        axes.legend(*zip(*firsts, strict=True))


# Blobs and filters


def plot_maps(blob: Any, index: Index, diff: bool) -> "Figure":
    array, title = _chosen(blob, diff)
    values, title = _indexed(array, max(array.ndim - 3, 0), index, title)
    if values.ndim < 3:
        return _image(np.atleast_2d(values)[None], title)
    return _image(values[:_MOST_TILES], title + _first(len(values), _MOST_TILES, "maps"))


def plot_filters(layer: Any, members: int, index: Index, diff: bool) -> "Figure":
    """`members` is the number of axes that an ensemble or `vmap` has put first."""
    weights = {name: b for name, b in layer.params.items() if b.data.ndim - members >= 2}
    if not weights:
        raise ValueError(
            f"{layer.name} ({type(layer.module).__name__}) has no filters of its own. "
            f"For its output, use net.blobs[{layer.name!r}].plot()."
        )
    array, title = _chosen(weights.get("weight", next(iter(weights.values()))), diff)
    weight, title = _indexed(array, members, index, title)
    outputs, inputs, *kernel = weight.shape
    if math.prod(kernel) == 1:
        return _image(weight.reshape(1, outputs, inputs), title)
    some = title + _first(outputs, _MOST_TILES, "filters")
    if len(kernel) == 1:
        return _image(weight[:_MOST_TILES], some)
    if inputs == 3 and len(kernel) == 2 and np.isfinite(weight).all():
        colours = np.moveaxis(weight[:_MOST_TILES], 1, -1)
        # Each on its own scale: trained filters differ so in size that most would be plain grey.
        peaks = np.abs(colours).max((1, 2, 3), keepdims=True)
        scaled = 0.5 + colours / (2 * np.where(peaks > 0, peaks, 1))
        return _image(scaled, f"{some}\neach scaled to its largest weight")
    planes = weight.reshape(outputs, -1, *kernel[-2:])
    if planes.shape[1] == 1:
        return _image(planes[:_MOST_TILES, 0], some)
    grid = planes[:_MOST_KERNELS, :_MOST_KERNELS]
    title += f"\na row for each of {len(grid)} of the {outputs} filters"
    title += _first(planes.shape[1], _MOST_KERNELS, "kernels")
    return _image(grid.reshape(-1, *kernel[-2:]), title, columns=grid.shape[1])


def _first(count: int, most: int, what: str) -> str:
    return f", the first {most} of {count} {what}" if count > most else ""


def _chosen(blob: Any, diff: bool) -> tuple[Any, str]:
    """The array to draw, and its title."""
    if diff and blob.diff is None:
        raise ValueError(
            f"{blob.name} has no gradient. Give inspect a loss=; integers and frozen parameters "
            "never have one."
        )
    value = blob.diff if diff else blob.data
    arrays = split_arrays(value).arrays
    if not arrays or not arrays[0].size:
        raise ValueError(f"{blob.name} is {describe(value)}, with no number to plot.")
    title = f"{'gradient of ' * diff}{blob.name}: {describe(arrays[0])}"
    return arrays[0], title + (f", the first of {len(arrays)} arrays" if len(arrays) > 1 else "")


def _indexed(array: Any, axes: int, index: Index, title: str) -> tuple[np.ndarray, str]:
    """The array at `index` along its first `axes` axes, with 0 for those that it leaves out."""
    given = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in given):
        raise TypeError(f"index must be an int or a tuple of ints, not {describe(index)}.")
    at = (*map(int, given), *[0] * axes)[:axes]
    if any(given[axes:]) or not all(-n <= i < n for i, n in zip(at, array.shape, strict=False)):
        choice = f"Choose within {array.shape[:axes]}." if axes else "It is drawn whole."
        raise IndexError(f"index={index} is out of range for {title}. {choice}")
    return _on_host(array, title, at), f"{title} at {list(at)}" if at else title


def _image(tiles: np.ndarray, title: str, columns: int | None = None) -> "Figure":
    """Tiles `(count, height, width)` on one scale, or with a last axis of red, green and blue."""
    count, height, width = tiles.shape[:3]
    is_grid = columns is not None
    columns = columns or min(count, math.ceil(math.sqrt(count * height / width)))
    gap = 0 if height * width == 1 else max(1, min(height, width) // 20)
    mosaic = _mosaic(tiles, columns, gap)
    ratio = mosaic.shape[0] / mosaic.shape[1]
    aspect = "equal" if 1 / 6 <= ratio <= 2 else "auto"
    figure = _figure(7, 1 + 5.6 * min(max(ratio, 1 / 6), 1))
    axes: Any = figure.add_subplot(facecolor="0.6")
    style: dict[str, Any] = {"aspect": aspect, "interpolation": "antialiased"}
    if max(mosaic.shape) <= 500:
        style["interpolation"] = "nearest"
    finite = np.isfinite(tiles)
    if tiles.ndim == 4:
        axes.imshow(np.nan_to_num(mosaic, nan=1), **style)
    else:
        low, high = tiles.min(where=finite, initial=0), tiles.max(where=finite, initial=0)
        top = max(-low, high) or 1
        scale = {"cmap": "RdBu_r", "vmin": -top} if low < 0 else {"cmap": "magma", "vmin": 0}
        figure.colorbar(axes.imshow(mosaic, vmax=top, **scale, **style), shrink=0.8)
    if not finite.all():
        from matplotlib.colors import ListedColormap

        bad = _mosaic(np.where(finite, np.nan, 1), columns, gap)
        axes.imshow(bad, cmap=ListedColormap([_NOT_FINITE]), aspect=aspect, interpolation="nearest")
        title += f"\n{(~finite).sum():,} not finite, in green"
    if count > 1:  # each row is labelled with the number of its first map or filter
        rows = range(0, math.ceil(count / columns), math.ceil(count / columns / 16))
        centres = [row * (height + gap) + (height - 1) / 2 for row in rows]
        axes.set_yticks(centres, [str(row * (1 if is_grid else columns)) for row in rows])
        axes.set_xticks([])
    else:
        for axis in (axes.xaxis, axes.yaxis):
            axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.set_title(_plain(title), fontsize="medium")
    return figure


def _mosaic(tiles: np.ndarray, columns: int, gap: int) -> np.ndarray:
    """The tiles in rows, with NaN between them."""
    rows = math.ceil(len(tiles) / columns)
    edges = [(0, rows * columns - len(tiles)), (0, gap), (0, gap), (0, 0)][: tiles.ndim]
    padded = np.pad(tiles, edges, constant_values=np.nan)
    _, height, width, *colours = padded.shape
    grid = padded.reshape(rows, columns, height, width, *colours).swapaxes(1, 2)
    whole = grid.reshape(rows * height, columns * width, *colours)
    return whole[: rows * height - gap, : columns * width - gap]


# Gradients


def plot_gradients(blobs: Mapping[str, Any], params: Mapping[str, Mapping[str, Any]]) -> "Figure":
    order = {name: position for position, name in enumerate(blobs)}

    def depth(name: str) -> int:
        while name and name not in order:  # a layer may use a child's weights and never call it
            name = name.rpartition(".")[0]
        return order.get(name, len(order))

    owned = {
        n or "(the model)": [b.diff for b in params[n].values()] for n in sorted(params, key=depth)
    }
    panels = {"blobs": _sizes({n: b.diff for n, b in blobs.items()}), "parameters": _sizes(owned)}
    panels = {title: sizes for title, sizes in panels.items() if sizes}
    if not panels:
        raise ValueError("This net has no gradients. Use ptn.inspect(model, x, loss=...).")
    lines = min(max(map(len, panels.values())), _MOST_LABELS)
    figure = _figure(5 * len(panels), 1.4 + 0.16 * max(lines, 6))
    for position, (title, sizes) in enumerate(panels.items()):
        _by_depth(figure.add_subplot(1, len(panels), position + 1), title, sizes)
    return figure


def _sizes(diffs: Mapping[str, Any]) -> dict[str, float]:
    """The root mean square of each, which unlike a norm does not grow with the layer's width."""
    sizes = {}
    for name, diff in diffs.items():
        if count := sum(array.size for array in split_arrays(diff).arrays):
            with np.errstate(all="ignore"):
                total = sum(
                    np.square(_on_host(array, name)).sum() for array in split_arrays(diff).arrays
                )
            sizes[name] = math.sqrt(total / count)
    return sizes


def _by_depth(axes: Any, title: str, sizes: Mapping[str, float]) -> None:
    values, depths = np.array([*sizes.values()]), np.arange(len(sizes))
    plain = np.isfinite(values) & (values > 0)
    axes.plot(np.where(plain, values, np.nan), depths, ".-", linewidth=0.8)
    if plain.any():
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter("")
        axes.set_xlim(values[plain].min() / 4, values[plain].max() * 4)
    else:
        axes.set_xticks([])
    # A logarithmic axis has no place for these, so they go at its ends.
    ends = {"zero": (values == 0, 0.02, "<k"), "not finite": (~np.isfinite(values), 0.98, "xr")}
    for label, (which, x, style) in ends.items():
        if which.any():
            place = axes.get_yaxis_transform()
            axes.plot([x] * which.sum(), depths[which], style, label=label, transform=place)
            axes.legend()
    step = math.ceil(len(sizes) / _MOST_LABELS)
    axes.set_yticks(depths[::step], [*map(_plain, sizes)][::step], fontsize="small")
    axes.set(title=title, xlabel="gradient (root mean square)", ylim=(len(sizes) - 0.5, -0.5))
    axes.grid(alpha=0.3)
