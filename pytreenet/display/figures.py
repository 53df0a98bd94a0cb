"""What all plots share. matplotlib is imported only when a figure is made."""

import io
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pytreenet._base import is_readable, printable, printable_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure of this size in inches."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Run: pip install matplotlib") from error
    figure: Figure = pyplot.figure(figsize=(width, height), layout="constrained")
    backend = pyplot.get_backend().lower()
    if "inline" in backend or backend == "agg":
        # These back ends open no window. pyplot would only keep the figure alive, and a notebook
        # would show the figure twice.
        pyplot.close(figure)
    return figure


def png_of(figure: "Figure", dpi: int) -> bytes:
    """The figure as a picture. pyplot then forgets the figure, and will not show it."""
    from matplotlib import pyplot

    pyplot.close(figure)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=dpi)
    return picture.getvalue()


def escaped(text: object) -> str:
    """The text as matplotlib must get it: no control character, and no "$" to start a formula."""
    return printable_lines(text).replace("$", r"\$")


def plottable(array: Any, name: str, index: tuple[int, ...] = ()) -> np.ndarray:
    """`array[index]` as NumPy floats. Complex numbers give their magnitudes."""
    name = printable(name)
    if isinstance(array, jax.ShapeDtypeStruct) or not is_readable(array):
        raise TypeError(f"{name} has no values here. Return the net from jit, and plot it then.")
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} is a random key, which has no picture. Choose another.")
    values = np.asarray(array)[index]
    return np.asarray(np.abs(values) if np.iscomplexobj(values) else values, float)


def use_integer_ticks(axis: Any) -> None:
    axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
