"""The one path that every call of a module takes, and `stateful`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, Protocol, TypeVar, overload

from pytreenet.core import hooks
from pytreenet.core.arrays import describe
from pytreenet.core.classes import refuse_rng
from pytreenet.core.crossing import recomputed
from pytreenet.core.drafts import Draft, Mode, Scope, draft_of, shape_pass, thaw
from pytreenet.core.errors import uninitialised, warn_if_discarded
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Node
from pytreenet.core.observing import observer_beneath, observer_of
from pytreenet.core.ordering import jit_in_order
from pytreenet.core.precision import compute_dtype
from pytreenet.core.randomness import as_key, serving
from pytreenet.core.stacking import refuse_stack

M = TypeVar("M", bound=Node)
R = TypeVar("R")

_NOTE = "In layer "


def is_running(node: Node) -> bool:
    return node._draft is not None and node._draft.scope.mode is not Mode.EDIT


@contextlib.contextmanager
def entered(node: M, mode: Mode, rng: Any) -> Iterator[M]:
    """Yield `node` if it is part of a call already, or else a draft that is frozen on leaving."""
    probing = shape_pass.value is not None
    with contextlib.ExitStack() as stack:
        if not is_running(node):
            scope = stack.enter_context(Scope(Mode.STEP if probing else mode))
            node = thaw(node, scope, detached=not probing)
        draft = draft_of(node)
        stack.enter_context(serving(draft, rng))
        if draft.settings.autocast is not None:
            stack.enter_context(compute_dtype(draft.settings.autocast))
        yield node


def call(node: M, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[M, Any]:
    """Run a layer. Whatever must see every layer's inputs or output belongs here."""
    with entered(node, mode, kwargs.pop("rng", None)) as node:
        draft = draft_of(node)
        if observer := observer_of(draft):
            return node, observer.call(draft, functools.partial(_run, draft), args, kwargs)
        return node, _run(draft, args, kwargs)


def _run(draft: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        args, kwargs = hooks.before(draft, args, kwargs)
        _require_ready(draft, args, kwargs)
        if draft.settings.hooks:
            return hooks.around(draft, _computation, args, kwargs)
        return _computation(draft.node)(*args, **kwargs)
    except Exception as error:
        _add_note(error, draft, args, kwargs)
        raise


def _computation(node: Node) -> Any:
    remat = draft_of(node).settings.remat
    if remat is None or shape_pass.value is not None or observer_beneath(draft_of(node)):
        return forward_of(node)
    return lambda *args, **kwargs: recomputed(
        node, lambda inner: forward_of(inner)(*args, **kwargs), remat.value
    )


def _add_note(
    error: Exception, draft: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Only the innermost layer adds one."""
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        inputs = [*map(describe, args), *(f"{k}={describe(v)}" for k, v in kwargs.items())]
        layer = draft.name() + (f" ({type(draft.node).__name__})" if draft.path else "")
        error.add_note(f"{_NOTE}{layer}, called with {', '.join(inputs) or 'no input'}.")


def _require_ready(draft: Draft, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    refuse_stack(draft)
    build = shape_pass.value
    if draft.settings.unbuilt:
        if build is None:
            raise uninitialised(draft.name(), lazy=True)
        build(draft, args, kwargs)
    elif build is None:
        for key, entry in draft.entries.items():
            if isinstance(entry.value, Undrawn):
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
            module, value = body.start(
                self, None if rng is None else as_key(rng, "rng"), args, kwargs
            )
            warn_if_discarded(body.name, "model" if value is None else "model, value")
        return module if value is None else (module, value)

    # An attribute and not a closure, because IPython's autoreload replaces only the former.
    run._stateful = _Body(method, jit)  # type: ignore[attr-defined]
    return run


class _Body:
    def __init__(self, method: Callable[..., Any], jit: bool) -> None:
        self.method, self.name = method, getattr(method, "__name__", "method")
        self.start = jit_in_order(self.advance) if jit else self.advance

    def advance(self, module: Any, rng: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if module._draft and not is_running(module):  # called from `__init__` or `build`
            with serving(module._draft, rng):
                return module, self.method(module, *args, **kwargs)
        with entered(module, Mode.STEP, rng) as draft:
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
