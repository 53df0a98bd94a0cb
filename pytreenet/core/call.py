"""The one path that every call of a module takes, and `stateful`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Protocol, TypeVar, overload

from pytreenet._base import check_key, compute_dtype, describe, printable, warn_if_discarded
from pytreenet._fingerprints import own_writes_accepted
from pytreenet.core.classes import refuse_rng
from pytreenet.core.drafts import (
    Draft,
    Mode,
    Scope,
    draft_of,
    is_building,
    is_running,
    observer_beneath,
    observer_of,
    shape_pass,
    thaw,
    thaw_lazily,
)
from pytreenet.core.fields import uninitialised
from pytreenet.core.hooks import run_pre_hooks, run_with_hooks
from pytreenet.core.layout import Node
from pytreenet.core.lift import run_checkpointed
from pytreenet.core.partition import jit_in_order
from pytreenet.core.reading import first_undrawn
from pytreenet.core.rng import using_rng
from pytreenet.core.stacks import refuse_stack

M = TypeVar("M", bound=Node)
R = TypeVar("R")

_NOTE = "In layer "


@contextlib.contextmanager
def running(node: M, mode: Mode, rng: Any) -> Iterator[M]:
    """Yield the draft on which a call of `node` runs, with its `rng=` and `autocast` in force.

    That is `node` itself if it is part of a call already. Otherwise it is a new draft, which is
    frozen on leaving and so becomes the next instance.
    """
    with contextlib.ExitStack() as stack:
        if not is_running(node):
            stack.enter_context(own_writes_accepted())
            if is_building():  # `init` lets every layer write, and drops what they write.
                node = thaw(node, stack.enter_context(Scope(Mode.STEP)))
            else:
                node = thaw_lazily(node, stack.enter_context(Scope(mode)))
        draft = draft_of(node)
        stack.enter_context(using_rng(draft, rng))
        if draft.settings.autocast is not None:
            stack.enter_context(compute_dtype(draft.settings.autocast))
        yield node


def call_layer(node: M, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[M, Any]:
    """Run a layer. Whatever must see every layer's inputs or output belongs here."""
    with running(node, mode, kwargs.pop("rng", None)) as node:
        draft = draft_of(node)
        if observer := observer_of(draft):
            return node, observer.call(draft, functools.partial(_run, draft), args, kwargs)
        return node, _run(draft, args, kwargs)


def _run(draft: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        args, kwargs = run_pre_hooks(draft, args, kwargs)
        _require_ready(draft, args, kwargs)
        if draft.settings.hooks:
            return run_with_hooks(draft, _computation, args, kwargs)
        return _computation(draft.node)(*args, **kwargs)
    except Exception as error:
        _add_note(error, draft, args, kwargs)
        raise


def _computation(node: Node) -> Any:
    """The layer's `forward`, under `jax.checkpoint` if the layer is set to rematerialize."""
    remat = draft_of(node).settings.remat
    if remat is None or is_building() or observer_beneath(draft_of(node)):
        return forward_of(node)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return run_checkpointed(node, lambda inner: forward_of(inner)(*args, **kwargs), remat.value)

    return checkpointed


def _add_note(
    error: Exception, draft: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Say on the error which layer raised it and with what inputs, unless an inner layer has."""
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        inputs = [*map(describe, args), *(f"{k}={describe(v)}" for k, v in kwargs.items())]
        layer = draft.name() + (f" ({type(draft.node).__name__})" if draft.path else "")
        error.add_note(printable(f"{_NOTE}{layer}, called with {', '.join(inputs) or 'no input'}."))


def _require_ready(draft: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise if the layer cannot run yet. While `init` runs, build a lazy layer instead."""
    refuse_stack(draft)
    build = shape_pass.value
    if draft.settings.unbuilt:
        if build is None:
            raise uninitialised(draft.name(), lazy=True)
        build(draft, args, kwargs)
    elif build is None and (key := first_undrawn(draft)) is not None:
        raise uninitialised(draft.name(key))


def forward_of(module: Any) -> Any:
    """`forward` or `call`, whichever the most derived class defines."""
    names = (n for cls in type(module).__mro__ for n in ("forward", "call") if n in vars(cls))
    return getattr(module, next(names))


class _Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, method: Callable[Concatenate[M, ...], None], /
    ) -> Callable[Concatenate[M, ...], M]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[M, ...], R], /
    ) -> Callable[Concatenate[M, ...], tuple[M, R]]: ...


@overload
def stateful(  # type: ignore[overload-overlap]
    method: Callable[Concatenate[M, ...], None], /, *, jit: bool = False
) -> Callable[Concatenate[M, ...], M]: ...
@overload
def stateful(
    method: Callable[Concatenate[M, ...], R], /, *, jit: bool = False
) -> Callable[Concatenate[M, ...], tuple[M, R]]: ...
@overload
def stateful(*, jit: bool = False) -> _Decorator: ...
def stateful(method: Any = None, /, *, jit: bool = False) -> Any:
    """Turn a method that changes `self` into one that returns the next instance.

    The body runs on a private draft. If it returns None the method gives the next instance, and
    otherwise `(instance, value)`. The method also takes `rng=`, which serves `next_key` in every
    layer that it calls. `jit=True` compiles it. Called on a draft, it works in place.

    >>> class Counter(ptn.Module):
    ...     total: jax.Array
    ...     @ptn.stateful
    ...     def add(self, amount):
    ...         self.total += amount
    >>> float(Counter(1).add(2).total)
    3.0
    """
    if method is None:
        return functools.partial(stateful, jit=jit)
    if inspect.ismethod(method) and isinstance(method.__self__, Node):
        owner = f"{type(method.__self__).__name__}.{method.__name__}"
        raise TypeError(
            f"stateful takes the unbound method. Use ptn.stateful({owner})(model, ...)."
        )
    method = method._stateful.method if hasattr(method, "_stateful") else method
    refuse_rng(method)

    @functools.wraps(method)
    def run(self: Any, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        body: _Body = run._stateful  # type: ignore[attr-defined]
        if not isinstance(self, Node):
            raise TypeError(f"{body.name} is stateful: pass a module first, not {describe(self)}.")
        if self._draft:
            module, value = body.advance(self, rng, args, kwargs)
        else:
            key = None if rng is None else check_key(rng, "rng")
            module, value = body.start(self, key, args, kwargs)
            warn_if_discarded(body.name, "model" if value is None else "model, value")
        return module if value is None else (module, value)

    # The body is an attribute, because IPython's autoreload does not replace a closure.
    run._stateful = _Body(method, jit)  # type: ignore[attr-defined]
    return run


class _Body:
    """The method inside a `@stateful` wrapper. `start` runs it on a frozen module."""

    def __init__(self, method: Callable[..., Any], jit: bool) -> None:
        self.method, self.name = method, getattr(method, "__name__", "method")
        self.__wrapped__ = method  # This shows `recompiling.py` which method JAX is tracing.
        self.start = jit_in_order(self.advance) if jit else self.advance

    def advance(self, module: Any, rng: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if module._draft and not is_running(module):  # The caller is `__init__` or `build`.
            with using_rng(module._draft, rng):
                return module, self.method(module, *args, **kwargs)
        with running(module, Mode.STEP, rng) as draft:
            refuse_stack(draft_of(draft))
            value = self.method(draft, *args, **kwargs)
            returned = value if isinstance(value, tuple) else (value,)
            others = [item for item in returned if type(item) is type(draft) and item is not draft]
            if others and draft_of(draft).replaced:
                raise TypeError(
                    f"{type(draft).__name__}.{self.name} is @stateful and returns "
                    "self.replace(...), so its changes would be lost. Assign to self's fields."
                )
        return draft, value
