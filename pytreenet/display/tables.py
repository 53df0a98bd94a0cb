"""Tables that show as text in a terminal and as HTML in a notebook."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pytreenet._base import describe, is_traced
from pytreenet.core import split_arrays

_MOST_ROWS = 60

# Where a viewer strips the style sheet, a notebook's own sets every cell to the right.
_LEFT = ' style="text-align:left"'
_STYLE = (
    "<style>div.ptn-table table{font:inherit;color:inherit;margin:0;border-collapse:collapse}"
    "div.ptn-table table :is(th,td){text-align:right;padding:.15em .7em;white-space:pre}"
    "div.ptn-table thead{border-bottom:1px solid}div.ptn-table p{margin:.4em .7em}</style>"
)

BLOB_HEADER = "name", "shape", "mean", "deviation", "zeros", "gradient norm"


@dataclasses.dataclass(frozen=True)
class Table:
    """The first `words` columns are set to the left, and the rest, numbers, to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""
    words: int = 2

    def __repr__(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(
                cell.ljust(width) if index < self.words else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        )
        return "\n".join([*lines, self.footer]).rstrip()

    def _repr_html_(self) -> str:
        """It sets no colour, so that it suits a light page and a dark one."""

        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f"<{tag}{_LEFT * (index < self.words)}>{html.escape(cell)}</{tag}>"
                for index, cell in enumerate(row)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        footer = html.escape(self.footer).replace("\n", "<br>")
        return (
            f'<div class="ptn-table" style="font-family:monospace;overflow-x:auto">{_STYLE}'
            f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
            f"<p>{footer}</p></div>"
        )


def blob_table(blobs: Sequence[Any], footer: str = "", whole: bool = False) -> Table:
    if whole or len(blobs) <= _MOST_ROWS:
        return Table(BLOB_HEADER, [*map(_row, blobs)], footer)
    half = _MOST_ROWS // 2
    gap = [f"({len(blobs) - 2 * half} more: print .blobs)", *[""] * 5]
    return Table(BLOB_HEADER, [*map(_row, blobs[:half]), gap, *map(_row, blobs[-half:])], footer)


def _row(blob: Any) -> list[str]:
    data, diff = _numbers(blob.data), _numbers(blob.diff)
    cells = [blob.name, describe(blob.data), "", "", "", ""]
    with np.errstate(all="ignore"):
        if data.size:
            cells[2:5] = f"{data.mean():.3g}", f"{data.std():.3g}", f"{(data == 0).mean():.0%}"
        if diff.size:
            cells[5] = f"{np.linalg.norm(diff):.3g}"
    return cells


def _numbers(value: Any) -> np.ndarray:
    """All the numbers in a value, in one row. Traced ones cannot be seen."""
    arrays = [
        np.asarray(array).astype(complex if np.iscomplexobj(array) else float).ravel()
        for array in split_arrays(value).arrays
        if not (is_traced(array) or isinstance(array, jax.ShapeDtypeStruct))
        if not jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    ]
    return np.concatenate([*arrays, np.zeros(0)])


def number_text(value: Any) -> str:
    known = _numbers(value)
    return f"{known[0]:.4g}" if known.size == 1 else describe(value)
