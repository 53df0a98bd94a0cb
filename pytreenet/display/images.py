"""Pictures of a blob's feature maps and of a layer's filters, each as a mosaic of small tiles."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pytreenet._base import describe, printable
from pytreenet.core import class_name, split_arrays
from pytreenet.display.figures import escaped, new_figure, plottable, use_integer_ticks
from pytreenet.display.protocols import BlobLike, LayerLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A position along an array's first axes, such as an example, or a member and an example.
Index = int | tuple[int, ...]

_MOST_TILES = 256
_MOST_KERNELS = 16  # along each side of a grid of outputs and inputs
_MOST_ROW_LABELS = 16
_NOT_FINITE_COLOUR = "#00c000"


def plot_maps(blob: BlobLike, index: Index, diff: bool) -> "Figure":
    """A figure of the blob's last three axes as (channel, height, width), at `index` before those.

    With `diff`, it shows the gradient.
    """
    array, title = _array_and_title(blob, diff)
    values, title = _select(array, max(array.ndim - 3, 0), index, title)
    if values.ndim < 3:
        return _draw_tiles(np.atleast_2d(values)[None], title)
    return _draw_tiles(values[:_MOST_TILES], title + _note_if_cut(len(values), _MOST_TILES, "maps"))


def plot_filters(layer: LayerLike, members: int, index: Index, diff: bool) -> "Figure":
    """A figure of the layer's weight, or with `diff` of its gradient.

    `members` is the number of axes that ensembles or `vmap` have put first. `index` chooses along
    those axes.
    """
    weights = {name: blob for name, blob in layer.params.items() if blob.data.ndim - members >= 2}
    if not weights:
        raise ValueError(
            f"{printable(layer.name)} ({class_name(layer.module)}) has no filters of its own. "
            f"For its output, use net.blobs[{layer.name!r}].plot()."
        )
    blob = weights["weight"] if "weight" in weights else next(iter(weights.values()))
    array, title = _array_and_title(blob, diff)
    weight, title = _select(array, members, index, title)
    outputs, inputs, *kernel = weight.shape
    title_of_filters = title + _note_if_cut(outputs, _MOST_TILES, "filters")

    if math.prod(kernel) == 1:  # A matrix is one tile.
        return _draw_tiles(weight.reshape(1, outputs, inputs), title)
    if len(kernel) == 1:  # A 1-D filter is a tile with a row for each input channel.
        return _draw_tiles(weight[:_MOST_TILES], title_of_filters)
    if inputs == 3 and len(kernel) == 2 and np.isfinite(weight).all():
        colours = _as_colours(weight[:_MOST_TILES])
        return _draw_tiles(colours, f"{title_of_filters}\neach scaled to its largest weight")
    planes = weight.reshape(outputs, -1, *kernel[-2:])
    if planes.shape[1] == 1:  # A filter with one input channel is one tile.
        return _draw_tiles(planes[:_MOST_TILES, 0], title_of_filters)
    grid = planes[:_MOST_KERNELS, :_MOST_KERNELS]
    title += f"\na row for each of {len(grid)} of the {outputs} filters"
    title += _note_if_cut(planes.shape[1], _MOST_KERNELS, "kernels")
    return _draw_tiles(grid.reshape(-1, *kernel[-2:]), title, grid_columns=grid.shape[1])


def _as_colours(filters: np.ndarray) -> np.ndarray:
    """Filters `(count, 3, height, width)` as RGB tiles between 0 and 1, where zero is grey.

    Each filter has its own scale. Trained filters differ so much in size that, on a common scale,
    most would be plain grey.
    """
    colours = np.moveaxis(filters, 1, -1)
    peaks = np.abs(colours).max((1, 2, 3), keepdims=True)
    scaled: np.ndarray = 0.5 + colours / (2 * np.where(peaks > 0, peaks, 1))
    return scaled


def _note_if_cut(count: int, most: int, what: str) -> str:
    return f", the first {most} of {count} {what}" if count > most else ""


def _array_and_title(blob: BlobLike, diff: bool) -> tuple[Any, str]:
    """The first array of the blob, or with `diff` of its gradient, and a title for that array."""
    name = printable(blob.name)
    if diff and blob.diff is None:
        raise ValueError(
            f"{name} has no gradient. Give inspect a loss=; integers and frozen parameters "
            "never have one."
        )
    value = blob.diff if diff else blob.data
    arrays = split_arrays(value).arrays
    if not arrays or not arrays[0].size:
        raise ValueError(f"{name} is {describe(value)}, with no number to plot.")
    title = f"{name}: {describe(arrays[0])}"
    if diff:
        title = f"gradient of {title}"
    if len(arrays) > 1:
        title += f", the first of {len(arrays)} arrays"
    return arrays[0], title


def _select(array: Any, axes: int, index: Index, title: str) -> tuple[np.ndarray, str]:
    """The array at `index` along its first `axes` axes, and the title with that index added.

    A short index is filled up with zeros. A long one may have only zeros left over, so that the
    default index, 0, suits an array with no axis to choose along.
    """
    given = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in given):
        raise TypeError(f"index must be an int or a tuple of ints, not {describe(index)}.")
    position = tuple(int(given[axis]) if axis < len(given) else 0 for axis in range(axes))
    sizes = array.shape[:axes]
    is_in_range = all(-size <= i < size for i, size in zip(position, sizes, strict=True))
    if any(given[axes:]) or not is_in_range:
        choice = f"Choose within {sizes}." if axes else "It is drawn whole."
        raise IndexError(f"index={index} is out of range for {title}. {choice}")
    values = plottable(array, title, position)
    return values, f"{title} at {list(position)}" if position else title


def _draw_tiles(tiles: np.ndarray, title: str, grid_columns: int | None = None) -> "Figure":
    """A figure of tiles `(count, height, width)` on one colour scale, or of RGB tiles.

    The mosaic is about square, and each row is labelled with the number of its first tile. With
    `grid_columns`, each row has that many tiles, and is labelled with its own number.
    """
    count, height, width = tiles.shape[:3]
    columns = grid_columns or min(count, math.ceil(math.sqrt(count * height / width)))
    gap = 0 if height * width == 1 else max(1, min(height, width) // 20)
    mosaic = _mosaic(tiles, columns, gap)

    ratio = mosaic.shape[0] / mosaic.shape[1]
    aspect = "equal" if 1 / 6 <= ratio <= 2 else "auto"  # A thin strip is stretched.
    interpolation = "nearest" if max(mosaic.shape) <= 500 else "antialiased"
    figure = new_figure(7, 1 + 5.6 * min(max(ratio, 1 / 6), 1))
    axes: Any = figure.add_subplot(facecolor="0.6")
    if tiles.ndim == 4:
        axes.imshow(np.nan_to_num(mosaic, nan=1), aspect=aspect, interpolation=interpolation)
    else:
        scale = _colour_scale(tiles)
        image = axes.imshow(mosaic, aspect=aspect, interpolation=interpolation, **scale)
        figure.colorbar(image, shrink=0.8)

    finite = np.isfinite(tiles)
    if not finite.all():
        from matplotlib.colors import ListedColormap

        overlay = _mosaic(np.where(finite, np.nan, 1), columns, gap)  # NaN is transparent.
        green = ListedColormap([_NOT_FINITE_COLOUR])
        axes.imshow(overlay, cmap=green, aspect=aspect, interpolation="nearest")
        title += f"\n{(~finite).sum():,} not finite, in green"

    if count > 1:
        rows = range(0, math.ceil(count / columns), math.ceil(count / columns / _MOST_ROW_LABELS))
        centres = [row * (height + gap) + (height - 1) / 2 for row in rows]
        axes.set_yticks(centres, [str(row if grid_columns else row * columns) for row in rows])
        axes.set_xticks([])
    else:
        use_integer_ticks(axes.xaxis)
        use_integer_ticks(axes.yaxis)
    axes.set_title(escaped(title), fontsize="medium")
    return figure


def _colour_scale(tiles: np.ndarray) -> dict[str, Any]:
    """The arguments of `imshow` for these values: centred on zero if any of them is negative."""
    finite = np.isfinite(tiles)
    low, high = tiles.min(where=finite, initial=0), tiles.max(where=finite, initial=0)
    largest = max(-low, high) or 1
    if low < 0:
        return {"cmap": "RdBu_r", "vmin": -largest, "vmax": largest}
    return {"cmap": "magma", "vmin": 0, "vmax": largest}


def _mosaic(tiles: np.ndarray, columns: int, gap: int) -> np.ndarray:
    """One image with the tiles in rows of `columns`, and `gap` pixels of NaN between tiles."""
    rows = math.ceil(len(tiles) / columns)
    padding = [(0, rows * columns - len(tiles)), (0, gap), (0, gap)]
    if tiles.ndim == 4:
        padding.append((0, 0))
    padded = np.pad(tiles, padding, constant_values=np.nan)
    _, height, width, *colours = padded.shape
    grid = padded.reshape(rows, columns, height, width, *colours).swapaxes(1, 2)
    image = grid.reshape(rows * height, columns * width, *colours)
    return image[: rows * height - gap, : columns * width - gap]
