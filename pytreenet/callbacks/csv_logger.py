"""The history as a CSV file."""

import csv
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytreenet._base import check_flag, printable
from pytreenet.callbacks.logs import explaining, is_writer, numbers_by_member
from pytreenet.checkpoint import PathLike, as_path
from pytreenet.training import Callback, Run


class CSVLogger(Callback):
    """Writes a row for each entry of the history: the trainer's "step", and each value.

    An ensemble has a row for each member, and a column "member". A new run replaces the file when
    it has its first row, unless `append` is true. A resumed run drops the rows from after its
    checkpoint, so that none is doubled.
    """

    def __init__(self, path: PathLike, append: bool = False) -> None:
        self.path, self.append = as_path(path), check_flag(append, "append")

    def on_start(self, run: Run) -> None:
        self._row_count = 0  # The file's rows beyond these are not this run's.
        self._columns: list[str] | None = None  # These are known once this run has written.
        if is_writer():
            with explaining("CSVLogger", self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.open("a").close()
            if self.append:
                self._row_count = len(self._read()[1])

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        if not is_writer():
            return
        rows = []
        for member, numbers in enumerate(numbers_by_member(values)):
            row: dict[str, Any] = {"step": run.history.steps[-1]}
            if np.ndim(values["loss"]):
                row["member"] = member
            rows.append(row | {_as_text(name): number for name, number in numbers.items()})
        with explaining("CSVLogger", self.path):
            if self._columns is None or not set(rows[0]) <= set(self._columns):
                self._rewrite(more_columns=list(rows[0]))
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns or []).writerows(rows)
        self._row_count += len(rows)

    def _read(self) -> tuple[list[str], list[dict[str, str]]]:
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            return list(reader.fieldnames or ()), list(reader)

    def _rewrite(self, more_columns: list[str]) -> None:
        """Keep only this run's rows. The new file takes the old one's place once it is whole."""
        columns, rows = self._read() if self._row_count else ([], [])
        rows = rows[: self._row_count]
        self._columns, self._row_count = list(dict.fromkeys(columns + more_columns)), len(rows)
        target = self.path.resolve()
        partial = target.with_name(f"{target.name}.partial")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
        partial.replace(target)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._row_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._row_count = state["rows"]


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that starts as a formula does."""
    name = printable(name)
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
