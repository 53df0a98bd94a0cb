"""Tables that show as text in a terminal and as HTML in a notebook."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pytreenet._base import describe, is_traced, printable, printable_lines
from pytreenet.core import split_arrays
from pytreenet.display.protocols import BlobLike

_MOST_ROWS = 60

# Some viewers strip our style sheet, and a notebook's own aligns every cell to the right. So each
# cell of words carries its own style.
_ALIGN_LEFT = ' style="text-align:left"'
_STYLE = (
    "<style>div.ptn-table table{font:inherit;color:inherit;margin:0;border-collapse:collapse}"
    "div.ptn-table table :is(th,td){text-align:right;padding:.15em .7em;white-space:pre}"
    "div.ptn-table thead{border-bottom:1px solid}div.ptn-table p{margin:.4em .7em}</style>"
)

_BLOB_HEADER = "name", "shape", "mean", "deviation", "zeros", "gradient norm"


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text under a header, for a terminal or a notebook.

    The first `words` columns are aligned to the left. The others hold numbers, and are aligned to
    the right.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""
    words: int = 2

    def __repr__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = [
                cell.ljust(width) if column < self.words else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ]
            lines.append("  ".join(cells).rstrip())
        return "\n".join([*lines, printable_lines(self.footer)]).rstrip()

    def _repr_html_(self) -> str:
        """The table as HTML. It sets no colour, so that it suits both light and dark pages."""

        def line(tag: str, row: Sequence[str]) -> str:
            cells = []
            for column, cell in enumerate(row):
                style = _ALIGN_LEFT if column < self.words else ""
                cells.append(f"<{tag}{style}>{html.escape(printable(cell))}</{tag}>")
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        footer = html.escape(printable_lines(self.footer)).replace("\n", "<br>")
        return (
            f'<div class="ptn-table" style="font-family:monospace;overflow-x:auto">{_STYLE}'
            f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
            f"<p>{footer}</p></div>"
        )


def blob_table(blobs: Sequence[BlobLike], footer: str = "", whole: bool = False) -> Table:
    """A table of each blob's statistics. Unless `whole`, a long one leaves out its middle."""
    if whole or len(blobs) <= _MOST_ROWS:
        return Table(_BLOB_HEADER, [_blob_row(blob) for blob in blobs], footer)
    half = _MOST_ROWS // 2
    gap = [f"({len(blobs) - 2 * half} more: print .blobs)"] + [""] * (len(_BLOB_HEADER) - 1)
    rows = [*map(_blob_row, blobs[:half]), gap, *map(_blob_row, blobs[-half:])]
    return Table(_BLOB_HEADER, rows, footer)


def _blob_row(blob: BlobLike) -> list[str]:
    data, diff = _known_numbers(blob.data), _known_numbers(blob.diff)
    statistics, gradient_norm = ["", "", ""], ""
    with np.errstate(all="ignore"):
        if data.size:
            statistics = [f"{data.mean():.3g}", f"{data.std():.3g}", f"{(data == 0).mean():.0%}"]
        if diff.size:
            gradient_norm = f"{np.linalg.norm(diff):.3g}"
    return [blob.name, describe(blob.data), *statistics, gradient_norm]


def _known_numbers(value: Any) -> np.ndarray:
    """All the numbers in a value's arrays, as one vector. Tracers, shapes and keys give none."""
    vectors = [np.zeros(0)]
    for array in split_arrays(value).arrays:
        has_values = not is_traced(array) and not isinstance(array, jax.ShapeDtypeStruct)
        if has_values and not jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            dtype = complex if np.iscomplexobj(array) else float
            vectors.append(np.asarray(array).astype(dtype).ravel())
    return np.concatenate(vectors)


def number_text(value: Any) -> str:
    """A single known number to four figures. For any other value, its dtype and shape."""
    numbers = _known_numbers(value)
    return f"{numbers[0]:.4g}" if numbers.size == 1 else describe(value)
