"""The observer behind `inspect`. It patches each call, and keeps what was asked for."""

import collections
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet._base import (
    KeyPath,
    compute_dtype,
    describe,
    is_array,
    is_inexact,
    is_traced,
    take_row,
    to_jax,
)
from pytreenet.core import (
    Draft,
    KeyStream,
    MemberStep,
    OutsidePaths,
    Run,
    View,
    copy_as_it_is,
    forward_of,
    members_of,
    outside_paths_of,
    split_arrays,
    with_ordered_dicts,
    with_plain_dicts,
)
from pytreenet.inspection.observer import Args, Kwargs, Observer, base_of, ensemble_sizes


class Keys(NamedTuple):
    """A stream as it was when a call began."""

    key: jax.Array
    path: KeyPath
    counts: dict[str, int]


class Call(NamedTuple):
    """All that it takes to run a layer again."""

    module: Any
    args: Args
    kwargs: Kwargs
    path: KeyPath
    strays: OutsidePaths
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


class Recorder(Observer):
    """Keeps the blobs that match `only`, applies the patches, and adds the taps.

    `needed` has the names to reach, if they are known. A scan with none of them stays a scan. If
    `lean`, values that no parameter has touched are not tapped, as far as that can be seen.
    """

    view, unrolls = View.BLOBS, True

    def __init__(
        self,
        patch: Mapping[str, Any],
        only: list[str] | None,
        needed: Iterable[str] | None = None,
        taps: Taps | None = None,
        lean: bool = False,
    ) -> None:
        super().__init__()
        self.patch, self.only, self.taps, self.lean = patch, only, taps, lean
        self.above = None if needed is None else {p for name in needed for p in _parents(name)}

    def enters(self, draft: Draft) -> bool:
        return self.above is None or self.layer_name(draft.path) in self.above

    def record(self, draft: Draft, name: str, value: Any, used: bool = True) -> Any:
        name = self.new_name((*draft.path, name))
        if name in self.patch and not used:
            raise ValueError(
                f"{name} cannot be patched, because the model drops what record returns. "
                "Write value = self.record(name, value)."
            )
        return self._blob(name, value, draft.path, None, used)

    def before_call(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (args, kwargs) if draft.path else self._inputs(draft, args, kwargs)

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if not self._wants(name):
            return self._blob(name, run(args, kwargs), draft.path, None)
        scope, started = draft.scope, len(self.names) - 1
        stream = scope.streams[-1] if scope.streams else None
        draws, writes = len(stream.log) if stream else 0, scope.writes
        before = copy_as_it_is((draft.node, args, kwargs))
        strays = outside_paths_of(draft.node)
        if self.taps is not None:
            probe = _own(self.taps.inputs[name], draft.path)
            args, kwargs = _probed(args, kwargs, probe, self._taps)
        output = run(args, kwargs)
        pure = scope.writes == writes and (not stream or len(stream.log) == draws)
        pure &= not any(isinstance(arg, list | dict) for arg in (*args, *kwargs.values()))
        keys, span = stream and _keys(stream, draws), range(started, len(self.names))
        call = Call(*before, draft.path, strays, keys, compute_dtype.value, span, pure)  # type: ignore[call-arg]
        return self._blob(name, output, draft.path, call)

    def _wants(self, name: str) -> bool:
        if self.taps is not None and name not in self.taps.blobs:
            return False  # The first pass did not keep it, or a lift left it behind.
        if self.only is None or not base_of(name):
            return True
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.only)

    def _inputs(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        def blob(name: str, value: Any) -> Any:
            if is_array(value) and not isinstance(value, jax.Array):
                value = to_jax(value, name)
            name += "@input" * (name in children)  # a layer keeps its path for its name
            return self.record(draft, name, value) if split_arrays(value).arrays else value

        model = draft.node
        while members := members_of(model):  # An ensemble's inputs take its members' names.
            model = members.stack
        names, children = argument_names(model, len(args)), dict(model.named_children())
        return tuple(map(blob, names, args)), {k: blob(k, v) for k, v in kwargs.items()}

    def _taps(self, array: Any) -> bool:
        return is_inexact(array) and (is_traced(array) or not self.lean)

    def _blob(
        self, name: str, value: Any, path: KeyPath, call: Call | None, used: bool = True
    ) -> Any:
        if name in self.patch:
            value = _patched(name, value, self.patch[name], path)
        if not self._wants(name):
            return value
        parcel = split_arrays(value)
        tapped = tuple(used and self._taps(array) for array in parcel.arrays)
        if self.taps and any(tapped):
            if len(zeros := self.taps.blobs[name]) != len(tapped):
                raise TypeError(
                    f"{name} holds a part of the model, which cannot take a gradient of its own. "
                    "Leave it out with only=."
                )
            value = parcel.map(lambda x, z, on: x + _own(z, path) if on else x, zeros, tapped)
        began = call.span.start if call else len(self.names) - 1
        self.found.append(Found(name, copy_as_it_is(value), jnp.zeros(()), call, began, tapped))
        return value


def _parents(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:length]) for length in range(len(steps))]


def _own(array: Any, path: KeyPath) -> Any:
    """Within an ensemble, this member's row."""
    for turn in (step for step in path if isinstance(step, MemberStep)):
        array = take_row(array, turn.position)
    return array


def _keys(stream: KeyStream, draws: int) -> Keys:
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


def _patched(name: str, value: Any, patch: Any, path: KeyPath) -> Any:
    def fit(old: Any, new: Any) -> Any:
        if not is_array(old):
            return new
        given = to_jax(new, f"patch[{name!r}]")
        members = ensemble_sizes(path)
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
    # JAX has sorted the dicts, so we put each fitted leaf back at its place in the blob.
    fitted = dict(jax.tree.leaves_with_path(jax.tree.map(fit, value, new)))
    in_order = jax.tree.map_with_path(lambda at, _: fitted[at], with_ordered_dicts(value))
    return with_plain_dicts(in_order)
