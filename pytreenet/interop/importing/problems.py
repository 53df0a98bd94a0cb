"""What an import cannot do, gathered into one error that names each layer and source line."""

import collections
import contextlib
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch

from pytreenet._base import KeyPath, dotted, printable

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_MODELS = (os.path.dirname(torch.__file__) + os.sep, _OWN_FOLDER + os.sep)
_START_OF_A_CAPTURE = os.path.join("importing", "recording.py")
_LAYERS_SHOWN = 3

Frames = Iterable[tuple[FrameType, int]]


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class Problem(NamedTuple):
    cause: str
    fix: str
    layer: KeyPath
    line: Line | None


def frames_of_the_model(frames: Frames | None = None) -> Frames:
    """From the innermost outwards, the frames of a capture that are not PyTorch's or our own."""
    for frame, number in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        file = frame.f_code.co_filename
        if file.endswith(_START_OF_A_CAPTURE):
            return
        if not file.startswith(_NOT_THE_MODELS) and file != contextlib.__file__:
            yield frame, number


def current_line(frames: Frames | None = None) -> Line | None:
    """The line of the model's code that is running."""
    lines = (
        Line(frame.f_code.co_filename, number) for frame, number in frames_of_the_model(frames)
    )
    return next(lines, None)


def line_of_error(error: Exception) -> Line | None:
    return current_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def refusal(model: str, problems: Iterable[Problem]) -> NotImplementedError:
    """One error with an entry for each place. Layers that share a line of code share its entry."""
    layers = collections.defaultdict(list)
    for cause, fix, layer, line in dict.fromkeys(problems):
        layers[cause, fix, line].append(dotted(layer) or model)
    entries = []
    for (cause, fix, line), names in layers.items():
        others = len(names) - _LAYERS_SHOWN
        where = ", ".join(names[:_LAYERS_SHOWN]) + (f" and {others} more" if others > 0 else "")
        entries.append(f"- In {where}: {cause}. {fix}")
        if line is not None:
            entries.append(f"    {line.file}:{line.number}: {line.text}")
    heading = f"This {model} from PyTorch does what JAX cannot run:"
    return NotImplementedError("\n".join(map(printable, [heading, *entries])))
