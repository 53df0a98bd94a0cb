"""What the callbacks that write files share."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pytreenet._base import printable
from pytreenet.training import is_number


def is_writer() -> bool:
    """Of several processes, which all have the same values, only the first writes logs."""
    return bool(jax.process_index() == 0)


@contextlib.contextmanager
def explaining(writer: str, path: Path) -> Iterator[None]:
    """Say who wanted to write where, in any error of the file system."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        message = f"{writer} cannot write {path}: {cause}. Choose another path."
        raise type(error)(printable(message)) from error


def numbers_by_member(values: Mapping[str, Any]) -> list[dict[str, float]]:
    """The values of each member, or of the one model. Matrices and other arrays are left out."""
    shape = np.shape(values["loss"])
    columns = {
        name: np.broadcast_to(value, shape).ravel().tolist()
        for name, value in values.items()
        if is_number(value, values["loss"])
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
