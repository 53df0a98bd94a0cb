"""What an import cannot do, gathered into one error that names each layer and source line."""

import collections
import linecache
import os
import re
import traceback
from collections.abc import Iterable
from typing import NamedTuple

import torch

from pytreenet._base import KeyPath, dotted, printable

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_MODELS = (os.path.dirname(torch.__file__) + os.sep, _OWN_FOLDER + os.sep)
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LAYERS_SHOWN = 3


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


def line_in_frames(frames: Iterable[traceback.FrameSummary]) -> Line | None:
    return _innermost([Line(frame.filename, frame.lineno or 0) for frame in frames])


def line_in_text(stack_trace: str) -> Line | None:
    return _innermost([Line(file, int(number)) for file, number in _FRAME.findall(stack_trace)])


def current_line() -> Line | None:
    """The line of the model's code that is running."""
    return line_in_frames(traceback.extract_stack())


def _innermost(lines: list[Line]) -> Line | None:
    """The last line that is in the model's own code, and not in PyTorch or in this library."""
    return next((line for line in lines[::-1] if not line.file.startswith(_NOT_THE_MODELS)), None)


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
