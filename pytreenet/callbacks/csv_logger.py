"""The history as a CSV file."""

import csv
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytreenet._base import check_flag, printable
from pytreenet.callbacks.logs import explaining, is_writer, numbers_by_member
from pytreenet.checkpoint import PathLike, as_path
from pytreenet.training import Callback, Run

Row = dict[str, str]


class CSVLogger(Callback):
    """Writes a row for each entry of the history: the trainer's "step", and each value.

    An ensemble has a row for each member, and a column "member". A new run replaces the file when
    it has its first row, and a resumed run drops the rows from after its checkpoint. With `append`
    no row is ever dropped, and a resumed run leaves out those that it has written before.
    """

    def __init__(self, path: PathLike, append: bool = False) -> None:
        self.path, self.append = as_path(path), check_flag(append, "append")

    def on_start(self, run: Run) -> None:
        self._rows_before = self._rows_written = 0  # other runs' rows at the start, and this run's
        self._present: list[Row] = []  # with `append`, rows that this run may have written
        self._columns: list[str] | None = None  # These are known once this call has written.
        if is_writer():
            with explaining("CSVLogger", self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.open("a").close()
            if self.append:
                self._rows_before = len(self._read()[1])

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        if not is_writer():
            return
        rows = []
        for member, numbers in enumerate(numbers_by_member(values)):
            row = {"step": str(run.history.steps[-1])}
            if np.ndim(values["loss"]):
                row["member"] = str(member)
            rows.append(row | {_as_text(name): str(number) for name, number in numbers.items()})
        with explaining("CSVLogger", self.path):
            if self._columns is None or not set(rows[0]) <= set(self._columns):
                self._columns = self._make_room(list(rows[0]))
            with self.path.open("a", newline="", encoding="utf-8") as file:
                new_rows = [row for row in rows if row not in self._present]
                csv.DictWriter(file, self._columns).writerows(new_rows)
        self._rows_written += len(rows)

    def _read(self) -> tuple[list[str], list[Row]]:
        """The columns, and each row without its empty cells."""
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            rows = [{name: cell for name, cell in row.items() if cell} for row in reader]
            return list(reader.fieldnames or ()), rows

    def _make_room(self, needed: list[str]) -> list[str]:
        """Leave the file with only the rows to keep, and with the `needed` among its columns."""
        columns, rows = self._read() if self.append or self._rows_written else ([], [])
        if self.append and set(needed) <= set(columns):
            return columns
        columns = list(dict.fromkeys(columns + needed))
        target = self.path.resolve()
        partial = target.with_name(f"{target.name}.partial")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows if self.append else rows[: self._rows_written])
        partial.replace(target)
        return columns

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._rows_before, "written": self._rows_written}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows_before, self._rows_written = state["before"], state["written"]
        if self.append and is_writer():
            self._present = self._read()[1][self._rows_before :]


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that starts as a formula does."""
    name = printable(name)
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
