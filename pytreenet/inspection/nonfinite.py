"""Finding where a NaN or an infinity comes from."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pytreenet._base import is_inexact, is_traced, printable
from pytreenet.core import split_arrays
from pytreenet.inspection.recorder import Found
from pytreenet.inspection.trace import Findings

if TYPE_CHECKING:
    from pytreenet.inspection.net import Inspection


class Origin(NamedTuple):
    """Where the first value that is not finite arises."""

    name: str  # the name of a blob, "loss", or the model's class name
    description: str  # the words for a message, such as "the output of fc"
    is_certain: bool = False  # whether it holds even if `only=` has left some blobs out

    def __str__(self) -> str:
        return printable(self.description)


def origin(net: "Inspection") -> Origin | None:
    """Where the net's first NaN or infinity arises, or None if all of its values are finite.

    An attention mask holds -inf on purpose, so -inf is blamed only if it leads to something worse,
    or if nothing else is wrong. The first of these rules that applies gives the answer:

    1. A blob holds NaN or +inf. Blame the first such blob, or the -inf that went into it.
    2. The loss is not finite. Blame the first layer that gave -inf, or else the loss function.
    3. A gradient is not finite. Blame the place where the backward pass first makes one.
    4. A layer gave -inf. Blame the first such layer.

    Say that the layer "log" gives -inf, and the layer "scale" multiplies that by 0 and gives NaN.
    Rule 1 finds "scale", sees that its input was not finite, and goes back to blame "log". If a
    softmax had followed "log" and given finite numbers, a NaN in a later layer would be its own.
    """
    findings = net._findings
    for index, blob in enumerate(findings.found):
        if _has_nonfinite(blob.data, allow_minus_inf=True):
            return _forward_origin(findings, _first_in_chain(blob, findings.found[:index]))

    # From here on, the only value in any blob that is not finite is -inf.
    with_minus_inf = [blob for blob in findings.found if blob.call and _has_nonfinite(blob.data)]
    minus_inf_origin = _forward_origin(findings, with_minus_inf[0]) if with_minus_inf else None
    if _has_nonfinite(net.loss):
        return minus_inf_origin or Origin("loss", "the loss")
    return _backward_origin(findings) or _parameter_origin(net) or minus_inf_origin


def _has_nonfinite(value: Any, allow_minus_inf: bool = False) -> bool:
    """Whether any array in the value holds a NaN or an infinity."""
    arrays = [array for array in split_arrays(value).arrays if is_inexact(array)]
    if any(map(is_traced, arrays)):
        raise TypeError("first_nonfinite needs values. Return the net from jit, then call it.")
    for array in map(np.asarray, arrays):
        with np.errstate(invalid="ignore"):
            is_fine = np.isfinite(array)
            if allow_minus_inf:
                is_fine |= array == -np.inf
        if not is_fine.all():
            return True
    return False


def _first_in_chain(blob: Found, earlier_blobs: list[Found]) -> Found:
    """Go back from a blob, for as long as the layer's first input was already not finite."""
    for earlier in reversed(earlier_blobs):
        if blob.call is None or not _has_nonfinite(blob.call.args[:1]):
            break
        if _has_nonfinite(earlier.data):
            blob = earlier
    return blob


def _forward_origin(findings: Findings, blob: Found) -> Origin:
    """Blame a blob that is not finite, or the code that gave its layer a bad input."""
    name = _shown_name(findings, blob)
    if blob.call is None:
        return Origin(name, f"the blob {name}")
    if _has_nonfinite((blob.call.args, blob.call.kwargs), allow_minus_inf=True):
        caller = _caller_name(findings, blob)
        return Origin(name, f"the code of {caller} that makes the input of {name}")
    return Origin(name, f"the output of {name}", is_certain=_has_no_inner_blobs(blob))


def _backward_origin(findings: Findings) -> Origin | None:
    """Blame the layer that receives a finite gradient and passes back one that is not finite."""
    receives_nonfinite = {
        blob.name: blob for blob in findings.found if _has_nonfinite(findings.diffs.get(blob.name))
    }
    if any(blob.is_root for blob in receives_nonfinite.values()):
        return Origin("loss", "the gradient of the loss", is_certain=True)

    # The backward pass starts with the layer that began last. Inner layers come before callers.
    for blob in sorted(findings.found, key=lambda blob: blob.position, reverse=True):
        passed_back = findings.input_diffs.get(blob.name)
        if blob.name not in receives_nonfinite and _has_nonfinite(passed_back):
            name = _shown_name(findings, blob)
            return Origin(name, f"the backward pass of {name}", _has_no_inner_blobs(blob))

    if receives_nonfinite:
        # A caller's own code is at fault, and its inputs, such as token ids, have no gradient that
        # would show it. We blame the caller of the last blob that received a bad gradient.
        name = _caller_name(findings, list(receives_nonfinite.values())[-1])
        return Origin(name, f"the backward pass of {name}")
    return None


def _parameter_origin(net: "Inspection") -> Origin | None:
    """Blame the last layer that has a parameter whose gradient is not finite."""
    for layer, parameters in reversed(list(net.params.items())):
        for blob in parameters.values():
            if _has_nonfinite(blob.diff):
                return Origin(layer or type(net.model).__name__, f"the gradient of {blob.name}")
    return None


def _has_no_inner_blobs(blob: Found) -> bool:
    return blob.call is not None and len(blob.call.span) == 1


def _shown_name(findings: Findings, blob: Found) -> str:
    return type(findings.model).__name__ if blob.is_root else blob.name


def _caller_name(findings: Findings, blob: Found) -> str:
    """The name of the innermost kept call around a blob. Outside all calls, that is "loss"."""
    for outer in findings.found:  # An inner call finishes first, so it comes first here.
        if outer.call and blob.position in outer.call.span[1:]:
            return _shown_name(findings, outer)
    return "loss"
