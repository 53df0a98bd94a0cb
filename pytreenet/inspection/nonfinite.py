"""Finding where a NaN or an infinity comes from."""

from typing import Any, NamedTuple

import numpy as np

from pytreenet.core.arrays import is_inexact, is_traced
from pytreenet.core.parcels import pack
from pytreenet.inspection.recorder import Found


class Origin(NamedTuple):
    name: str
    words: str

    def __str__(self) -> str:
        return self.words


def origin(net: Any) -> Origin | None:
    return _forward(net) or _backward(net)


def _bad(value: Any, mask: bool = False) -> bool:
    """A `mask` may hold -inf."""
    arrays = [array for array in pack(value).arrays if is_inexact(array)]
    if any(map(is_traced, arrays)):
        raise TypeError("first_nonfinite needs values. Return the net from jit, then call it.")
    with np.errstate(invalid="ignore"):
        return any(
            not (np.isfinite(x) | (mask & (x == -np.inf))).all() for x in map(np.asarray, arrays)
        )


def _name(net: Any, found: Found) -> str:
    return type(net.model).__name__ if found.is_root else found.name


def _forward(net: Any) -> Origin | None:
    for found in net._findings.found:
        if _bad(found.data, mask=found.call is None):
            name = _name(net, found)
            if found.call is None:
                return Origin(name, f"the blob {name}")
            before = _bad((found.call.args, found.call.kwargs), mask=True)
            return Origin(name, f"the {'input' if before else 'output'} of {name}")
    return Origin("loss", "the loss") if _bad(net.loss) else None


def _backward(net: Any) -> Origin | None:
    """The layer that takes in a finite gradient and hands on, or keeps, one that is not."""
    findings = net._findings
    calls = sorted((f for f in findings.found if f.call), key=lambda f: -f.call.span.start)
    if any(found.is_root and _bad(findings.diffs.get(found.name)) for found in calls):
        return Origin("loss", "the gradient of the loss")
    sound = [found for found in calls if not _bad(findings.diffs.get(found.name))]
    for found in sound:
        if _bad(findings.input_diffs.get(found.name)):
            return Origin(_name(net, found), f"the backward pass of {_name(net, found)}")
    # Only now the parameters: a tied one's gradient is spoilt at both of its ends.
    for name, own in reversed([*net.params.items()]):
        for key, blob in own.items():
            if _bad(blob.diff):
                whole = f"{name}.{key}" if name else key
                return Origin(name or type(net.model).__name__, f"the gradient of {whole}")
    for found in reversed(findings.found):
        if _bad(findings.diffs.get(found.name)):
            return Origin(found.name, f"the gradient of {found.name}")
    return None
