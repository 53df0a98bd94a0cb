"""Let neighbouring layers run as one kernel, although the user calls them one after another.

A function that could also do the step after it says so with `offer`, and that step asks with
`fused` before it does its own work:

    def scale(x, gain):
        return offer(_scale(x, gain), relu=lambda: _scale_and_relu(x, gain))

    def relu(y):
        result = fused("relu", y)
        return jnp.maximum(y, 0) if result is None else result

In `relu(scale(x, gain))` nothing then reads the result of `_scale`, so the compiler drops that
call. The result is still the true value, and is computed if a hook or another layer does read it.

The JAX back end makes no offers, since XLA fuses its own operations.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from pytreenet.kernels.backends import current_target, matmul_precision


@dataclass(frozen=True)
class _Offer:
    tracer: weakref.ref[Any]
    context: object
    steps: dict[str, Callable[..., Array | None]]


# An offer lets go of its inputs when its tracer is freed. But after a trace that raised an error,
# those inputs keep the tracer alive in turn. So a thread remembers only this many offers.
_MOST_OFFERS = 32


class _Recent(threading.local):
    """The running thread's offers, newest first."""

    def __init__(self) -> None:
        self.offers: deque[_Offer] = deque(maxlen=_MOST_OFFERS)


_recent = _Recent()


def offer(y: Array, **steps: Callable[..., Array | None]) -> Array:
    """Give back y, and note for each named step a function that computes `step(y)` without y.

    Such a function takes the step's options, and may give None to decline. It must not refer to y.
    """
    if isinstance(y, jax.core.Tracer) and current_target() is not None and is_staging():
        tracer = weakref.ref(y, lambda _: steps.clear())
        _recent.offers.appendleft(_Offer(tracer, _context(), steps))
    return y


def fused(step: str, y: Array, **options: Any) -> Array | None:
    """The result of `step` on y, if the function that made y offered that step. Otherwise None."""
    found = next((each for each in _recent.offers if each.tracer() is y), None)
    if found is None or step not in found.steps or found.context != _context():
        return None
    return found.steps[step](**options)


def _context() -> object:
    """What must be the same where an offer is made and where it is taken.

    Under another transform, such as a scan's body, y must stay the value that crosses into that
    transform. And a fused step traces the earlier layer again, so another precision, back end or
    width of floats would apply to that layer too.
    """
    return get_opaque_trace_state(), matmul_precision(), current_target(), jax.enable_x64.value


def is_staging() -> bool:
    """Whether operations are being recorded for the compiler.

    Under `grad` or `vmap` alone, operations run at once, and a fused step would repeat their work.
    """
    return isinstance(lax.iota("int32", 1), jax.core.Tracer)
