"""The one place at which a tool can watch a call. With no observer, a call traces nothing more."""

from collections.abc import Callable
from typing import Any, Protocol

from jax.extend.core import get_opaque_trace_state

from pytreenet.core.drafts import Draft

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Observer(Protocol):
    """Set as a scope's `observer`, it is handed every layer's call."""

    # What it has kept so far. An ensemble carries its members' share out of its `vmap`.
    found: list[Any]

    def call(self, draft: Draft, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The layer's output, which `run(args, kwargs)` computes, hooks and all."""

    def record(self, draft: Draft, name: str, value: Any, used: bool) -> Any:
        """What `Module.record` returns, to a caller that may drop it."""

    def enters(self, draft: Draft) -> bool:
        """Whether it needs the calls beneath this layer, so that a scan must be unrolled."""


def observer_of(draft: Draft | None) -> Observer | None:
    """The observer, unless a hand-made transform has been entered, from which no value may leak."""
    if draft is None or draft.scope.observer is None:
        return None
    return draft.scope.observer if draft.scope.trace == get_opaque_trace_state() else None


def observer_beneath(draft: Draft) -> Observer | None:
    observer = observer_of(draft)
    return observer if observer is not None and observer.enters(draft) else None
