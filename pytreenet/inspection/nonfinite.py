"""Finding where a NaN or an infinity comes from."""

from typing import Any, NamedTuple

import numpy as np

from pytreenet._base import is_inexact, is_traced
from pytreenet.core import split_arrays
from pytreenet.inspection.recorder import Found


class Origin(NamedTuple):
    name: str
    words: str
    sure: bool = False  # whatever the blobs that were not kept might show

    def __str__(self) -> str:
        return self.words


def origin(net: Any) -> Origin | None:
    """Masks hold -inf on purpose, so that is blamed only if it leads to worse, or nothing does."""
    found = net._findings.found
    masked = [each for each in found if each.call and _bad(each.data)]
    for index, each in enumerate(found):
        if _bad(each.data, mask=True):
            for earlier in reversed(found[:index]):
                if each.call and _bad(each.call.args[:1]) and _bad(earlier.data):
                    each = earlier
            return _forward(net, each)
    if _bad(net.loss):
        return _forward(net, masked[0]) if masked else Origin("loss", "the loss")
    return _backward(net) or (_forward(net, masked[0]) if masked else None)


def _bad(value: Any, mask: bool = False) -> bool:
    """A `mask` may hold -inf."""
    arrays = [array for array in split_arrays(value).arrays if is_inexact(array)]
    if any(map(is_traced, arrays)):
        raise TypeError("first_nonfinite needs values. Return the net from jit, then call it.")
    with np.errstate(invalid="ignore"):
        fine = (np.isfinite(x) | (mask & (x == -np.inf)) for x in map(np.asarray, arrays))
        return not all(each.all() for each in fine)


def _name(net: Any, found: Found) -> str:
    return type(net.model).__name__ if found.is_root else found.name


def _caller(net: Any, found: Found) -> str:
    """The innermost call around a blob. Outside all of them there is only the objective."""
    around = (f for f in net._findings.found if f.call and found.began in f.call.span[1:])
    return next((_name(net, each) for each in around), "loss")


def _forward(net: Any, found: Found) -> Origin:
    name = _name(net, found)
    if found.call is None:
        return Origin(name, f"the blob {name}")
    if _bad((found.call.args, found.call.kwargs), mask=True):
        return Origin(name, f"the code of {_caller(net, found)} that makes the input of {name}")
    return Origin(name, f"the output of {name}", sure=len(found.call.span) == 1)


def _backward(net: Any) -> Origin | None:
    """The layer that takes in a finite gradient and hands on, or keeps, one that is not."""
    findings = net._findings
    spoilt = {found.name: found for found in findings.found if _bad(findings.diffs.get(found.name))}
    if any(found.is_root for found in spoilt.values()):
        return Origin("loss", "the gradient of the loss", sure=True)
    for found in sorted(findings.found, key=lambda each: -each.began):
        if found.name not in spoilt and _bad(findings.input_diffs.get(found.name)):
            name = _name(net, found)
            return Origin(name, f"the backward pass of {name}", len(found.call.span) == 1)
    if spoilt:  # by a caller whose own inputs, such as token ids, have no gradient to show it
        name = _caller(net, [*spoilt.values()][-1])
        return Origin(name, f"the backward pass of {name}")
    for name, own in reversed([*net.params.items()]):
        for blob in own.values():
            if _bad(blob.diff):
                return Origin(name or type(net.model).__name__, f"the gradient of {blob.name}")
    return None
