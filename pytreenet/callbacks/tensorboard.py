"""The history as TensorBoard's event files, which the tensorboard package encodes."""

import time
import uuid
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from pytreenet._base import check_int, printable
from pytreenet.callbacks.logs import explaining, is_writer, numbers_by_member
from pytreenet.checkpoint import PathLike, as_path
from pytreenet.training import Callback, Run


class TensorBoard(Callback):
    """Writes scalars into `folder`, for `tensorboard --logdir`. It needs `pip install tensorboard`.

    Each value of the history has its own name as a tag. The values of every `every`-th step have
    tags such as "step/loss". A member of an ensemble adds its index, as in "val_loss/3". A run has
    one file, which a resumed run cuts back to its checkpoint, so that no point is doubled.
    """

    def __init__(self, folder: PathLike, every: int = 50) -> None:
        self.folder, self.every = as_path(folder), check_int(every, "every")
        self._file: BinaryIO | None = None

    def on_start(self, run: Run) -> None:
        _tensorboard()
        self._name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        if not run.is_resumed:
            self._open(size=0)

    def _open(self, size: int) -> None:
        if not is_writer():
            return
        with explaining("TensorBoard", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = (self.folder / self._name).open("ab")
            self._file.truncate(min(size, self._file.tell()))
            if self._file.seek(0, 2) == 0:
                self._write(file_version="brain.Event:2")

    def on_step(self, run: Run, step: int, values: Mapping[str, Any]) -> None:
        if step % self.every == 0:
            self._write_scalars("step/", step, values)

    def on_epoch_end(self, run: Run, values: Mapping[str, Any]) -> None:
        self._write_scalars("", run.history.steps[-1], values)

    def _write_scalars(self, prefix: str, step: int | None, values: Mapping[str, Any]) -> None:
        scalars = []
        for member, numbers in enumerate(numbers_by_member(values)):
            suffix = f"/{member}" if np.ndim(values["loss"]) else ""
            for name, number in numbers.items():
                scalars.append({"tag": printable(prefix + name + suffix), "simple_value": number})
        self._write(step=step, summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        if self._file is not None:
            event, writer = _tensorboard()
            writer(self._file).write(event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def state_dict(self) -> dict[str, Any]:
        return {"name": self._name, "size": 0 if self._file is None else self._file.tell()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._name = as_path(state["name"]).name
        if not self._name.startswith("events.out.tfevents."):
            raise ValueError(f"The checkpoint names {self._name!r}, which is no event file.")
        self._open(state["size"])


def _tensorboard() -> tuple[Any, Any]:
    """The classes of an event and of the writer of a file's records."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise ImportError("The TensorBoard callback needs: pip install tensorboard") from error
    return Event, RecordWriter
