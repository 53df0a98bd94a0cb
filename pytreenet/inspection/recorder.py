"""The observer that names every call, patches it, and keeps what was asked for."""

import collections
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet.core.arrays import describe, is_array, is_inexact, is_traced, to_jax
from pytreenet.core.calling import entered, forward_of
from pytreenet.core.crossing import Strays, strays_of
from pytreenet.core.drafts import Draft, Mode, draft_of
from pytreenet.core.errors import Path, dotted
from pytreenet.core.meshes import row
from pytreenet.core.observing import Run
from pytreenet.core.parcels import pack
from pytreenet.core.precision import compute_dtype
from pytreenet.core.randomness import Stream, Turn
from pytreenet.nn.ensemble import Ensemble

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Keys(NamedTuple):
    """A stream as it was when a call began."""

    key: jax.Array
    path: Path
    counts: dict[str, int]


class Call(NamedTuple):
    """All that it takes to run a layer again."""

    module: Any
    args: Args
    kwargs: Kwargs
    path: Path
    strays: Strays
    keys: Keys | None
    autocast: Any
    span: range  # in the list of all names: its own, and those of the calls within it
    pure: bool  # it wrote and drew nothing


class Found(NamedTuple):
    """A blob. The model's own calls are kept too, under the names "", "#1" and so on."""

    name: str
    data: Any
    axes: jax.Array  # a scalar, whose shape so becomes that of every `vmap` that it leaves
    call: Call | None
    began: int  # its place in the list of all names
    tapped: tuple[bool, ...]  # which of its arrays have a gradient

    @property
    def is_root(self) -> bool:
        return not base_of(self.name)


class Taps(NamedTuple):
    """Zeros to add on the way. Their gradients are the blobs' gradients."""

    blobs: dict[str, list[Any]]  # one for each array, or None if it has no gradient
    inputs: dict[str, jax.Array]  # one scalar for all of a layer's inputs


def base_of(name: str) -> str:
    stem, mark, number = name.rpartition("#")
    return stem if mark and number.isdigit() else name


def name_of(path: Path) -> str:
    """An ensemble's members share their names."""
    return dotted(tuple(step for step in path if not isinstance(step, Turn)))


def observed(model: Any, program: Callable[[Any], Any], observer: Any) -> Any:
    """`program(draft)`, watched. Whatever state it writes is dropped."""
    with entered(model, Mode.STEP, None) as draft:
        draft_of(draft).scope.observer = observer
        return program(draft)


class Recorder:
    """`needed` has the names to reach, if they are known; a scan with none of them stays one.

    If `lean`, values that no parameter has touched are not tapped, as far as that can be seen.
    """

    def __init__(
        self,
        patch: Mapping[str, Any],
        only: list[str] | None,
        needed: Iterable[str] | None = None,
        taps: Taps | None = None,
        lean: bool = False,
    ) -> None:
        self.patch, self.only, self.taps, self.lean = patch, only, taps, lean
        self.above = None if needed is None else {*(p for name in needed for p in _parents(name))}
        self.found: list[Any] = []
        self.names: list[str] = []
        self.counts = collections.Counter[str]()
        self.depth = 0

    def enters(self, draft: Draft) -> bool:
        return self.above is None or name_of(draft.path) in self.above

    def record(self, draft: Draft, name: str, value: Any, used: bool = True) -> Any:
        name = self._name(name_of((*draft.path, name)))
        if name in self.patch and not used:
            raise ValueError(
                f"{name} cannot be patched, because the model drops what record returns. "
                "Write value = self.record(name, value)."
            )
        return self._blob(name, value, draft.path, None, used)

    def call(self, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        member = bool(draft.path) and isinstance(draft.path[-1], Turn)
        if member or (self.depth and not draft.path):  # these would repeat their parent's blob
            return run(args, kwargs)
        if not draft.path:
            args, kwargs = self._inputs(draft, args, kwargs)
        self.depth += 1
        try:
            return self.visit(self._name(name_of(draft.path)), draft, run, args, kwargs)
        finally:
            self.depth -= 1

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if not self._wants(name):
            return self._blob(name, run(args, kwargs), draft.path, None)
        scope, started = draft.scope, len(self.names) - 1
        stream = scope.streams[-1] if scope.streams else None
        draws, writes = len(stream.log) if stream else 0, scope.writes
        before = _copied((draft.node, args, kwargs))
        strays = strays_of(draft.node)
        if self.taps is not None:
            probe = _own(self.taps.inputs[name], draft.path)
            args, kwargs = _probed(args, kwargs, probe, self._taps)
        output = run(args, kwargs)
        pure = scope.writes == writes and (not stream or len(stream.log) == draws)
        pure &= not any(isinstance(arg, list | dict) for arg in (*args, *kwargs.values()))
        keys, span = stream and _keys(stream, draws), range(started, len(self.names))
        call = Call(*before, draft.path, strays, keys, compute_dtype.value, span, pure)  # type: ignore[call-arg]
        return self._blob(name, output, draft.path, call)

    def _name(self, base: str) -> str:
        self.names.append(f"{base}#{self.counts[base]}" if self.counts[base] else base)
        self.counts[base] += 1
        return self.names[-1]

    def _wants(self, name: str) -> bool:
        if self.only is None or not base_of(name):
            return True
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.only)

    def _inputs(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        def blob(name: str, value: Any) -> Any:
            if is_array(value) and not isinstance(value, jax.Array):
                value = to_jax(value, name)
            name += "@input" * (name in children)  # a layer keeps its path for its name
            return self.record(draft, name, value) if pack(value).arrays else value

        model = draft.node
        while isinstance(model, Ensemble) and type(model).forward is Ensemble.forward:
            model = model.members
        names, children = argument_names(model, len(args)), dict(model.named_children())
        return tuple(map(blob, names, args)), {k: blob(k, v) for k, v in kwargs.items()}

    def _taps(self, array: Any) -> bool:
        return is_inexact(array) and (is_traced(array) or not self.lean)

    def _blob(self, name: str, value: Any, path: Path, call: Call | None, used: bool = True) -> Any:
        if name in self.patch:
            value = _patched(name, value, self.patch[name], path)
        if not self._wants(name):
            return value
        parcel = pack(value)
        tapped = tuple(used and self._taps(array) for array in parcel.arrays)
        if self.taps and any(tapped):
            if len(zeros := self.taps.blobs[name]) != len(tapped):
                raise TypeError(
                    f"{name} holds a part of the model, which cannot take a gradient of its own. "
                    "Leave it out with only=."
                )
            value = parcel.map(lambda x, z, on: x + _own(z, path) if on else x, zeros, tapped)
        began = call.span.start if call else len(self.names) - 1
        self.found.append(Found(name, _copied(value), jnp.zeros(()), call, began, tapped))
        return value


def _parents(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:length]) for length in range(len(steps))]


def _copied(value: Any) -> Any:
    """As it is now: drafts frozen, and lists that the model may yet change made anew."""
    return pack(value, drafts=True).unpack()


def _own(array: Any, path: Path) -> Any:
    """Within an ensemble, this member's row."""
    for turn in (step for step in path if isinstance(step, Turn)):
        array = row(array, turn.position)
    return array


def _keys(stream: Stream, draws: int) -> Keys:
    drawn = collections.Counter(stream.log[draws:])
    return Keys(stream.key, stream.path, {n: stream.counts[n] - k for n, k in drawn.items()})


def _probed(
    args: Args, kwargs: Kwargs, probe: jax.Array, wanted: Callable[[Any], bool]
) -> tuple[Args, Kwargs]:
    """Lists and dicts are left alone, since a layer may fill them. One array stays one array."""
    done: dict[int, Any] = {}

    def add(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(add, value))
        if not (isinstance(value, jax.Array) and wanted(value)) or value.weak_type:
            return value
        if id(value) not in done:
            wide = jnp.promote_types(value.dtype, probe.dtype)
            done[id(value)] = (value.astype(wide) + probe.astype(wide)).astype(value.dtype)
        return done[id(value)]

    return add(args), {name: add(value) for name, value in kwargs.items()}


def argument_names(model: Any, count: int) -> list[str]:
    parameters = inspect.signature(forward_of(model)).parameters.values()
    named = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
    return [*named, *(f"{rest}[{index}]" for index in range(count - len(named)))]


def _patched(name: str, value: Any, patch: Any, path: Path) -> Any:
    def fit(old: Any, new: Any) -> Any:
        if not is_array(old):
            return new
        given = to_jax(new, f"patch[{name!r}]")
        members = tuple(len(step.span) for step in path if isinstance(step, Turn))
        if members and given.shape == members + old.shape:
            given = _own(given, path)
        if given.shape not in ((), old.shape) or (is_inexact(given) and not is_inexact(old)):
            raise ValueError(
                f"patch[{name!r}] is {describe(given)}, where the blob is {describe(old)}. "
                "Give an array like the blob, a number, or a function of the blob."
            )
        return jnp.broadcast_to(given, old.shape).astype(old.dtype)

    new = patch(value) if callable(patch) else patch
    if new is None and value is not None:
        raise TypeError(f"patch[{name!r}] gives None. Give, or return, the blob's new value.")
    if is_array(value):
        return fit(value, new)
    try:
        structure: Any = jax.tree.structure(value)
        structure.flatten_up_to(new)
    except (ValueError, TypeError):
        raise ValueError(
            f"patch[{name!r}] is {describe(new)}, where the blob is {describe(value)}. "
            "Give it the blob's structure."
        ) from None
    return _in_order(value, jax.tree.map(fit, value, new))


def _in_order(old: Any, new: Any) -> Any:
    """`new` with its dicts in `old`'s order, which JAX has sorted."""
    if type(old) is dict:
        return {key: _in_order(item, new[key]) for key, item in old.items()}
    return type(old)(map(_in_order, old, new)) if type(old) in (list, tuple) else new
