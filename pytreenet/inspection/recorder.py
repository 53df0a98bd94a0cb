"""The observer behind `inspect`, and the records that it keeps.

Users' pickles name `Keys`, `Call` and `Found`, and store their fields by position.
"""

import collections
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet._base import (
    KeyPath,
    compute_dtype,
    is_array,
    is_inexact,
    is_traced,
    printable,
    to_jax,
)
from pytreenet.core import (
    Draft,
    KeyStream,
    OutsidePaths,
    Run,
    View,
    copy_as_it_is,
    forward_of,
    members_of,
    outside_paths_of,
    signature_of,
    split_arrays,
)
from pytreenet.inspection.observer import Args, Kwargs, Observer, layer_of, row_of_member
from pytreenet.inspection.patches import patched
from pytreenet.inspection.taps import Taps, with_tapped_inputs


class Keys(NamedTuple):
    """A `KeyStream` as it was when a call began, from which the call's draws can be repeated."""

    key: jax.Array
    path: KeyPath
    counts: dict[str, int]  # the earlier draws of each layer that drew during the call


class Call(NamedTuple):
    """All that is needed to run one call of a layer again."""

    module: Any  # the layer as it was before the call
    args: Args
    kwargs: Kwargs
    path: KeyPath
    outside_paths: OutsidePaths
    keys: Keys | None
    autocast: Any  # the dtype of the `autocast` that was in force, or None
    span: range  # the positions in `Observer.names` of this call and of the calls within it
    is_pure: bool  # whether it wrote no state, drew no key, and had no list or dict to fill


class Found(NamedTuple):
    """A blob as the recorder keeps it. The model's own calls are kept too, as "", "#1", ..."""

    name: str
    data: Any
    # This starts as a scalar, and gains an axis from each `vmap` that the record is returned from.
    vmap_marker: jax.Array
    call: Call | None  # None for an input, and for what `Module.record` was given
    position: int  # its position in `Observer.names`
    tapped: tuple[bool, ...]  # which of its arrays have a gradient

    @property
    def is_root(self) -> bool:
        """Whether this is the output of the model itself."""
        return not layer_of(self.name)

    @property
    def vmap_shape(self) -> tuple[int, ...]:
        """The first axes of `data` that come from ensembles and `jax.vmap`."""
        return self.vmap_marker.shape


class Recorder(Observer):
    """Applies the patches, adds the taps, and keeps each blob that matches `only` in `found`.

    `needed` has the names of all blobs to keep or patch, if an earlier run has found them. A Scan
    or a Remat with none of them inside then runs as usual, and is not unrolled.

    With `lean`, only traced values get a tap. That leaves out what no parameter has touched, as far
    as we can see, so work on the data alone needs no derivative.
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
        self.layers_to_enter = None if needed is None else _ancestors(needed)

    def enters(self, draft: Draft) -> bool:
        return self.layers_to_enter is None or self.layer_name(draft.path) in self.layers_to_enter

    def record(self, draft: Draft, name: str, value: Any, used: bool = True) -> Any:
        name = self.new_name((*draft.path, name))
        if name in self.patch and not used:
            raise ValueError(
                f"{printable(name)} cannot be patched, because the model drops what record "
                "returns. Write value = self.record(name, value)."
            )
        return self._handle_blob(name, value, draft.path, None, used)

    def before_call(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if draft.path:
            return args, kwargs
        return self._record_model_inputs(draft, args, kwargs)

    def visit(self, name: str, draft: Draft, run: Run, args: Args, kwargs: Kwargs) -> Any:
        if not self._keeps(name):
            return self._handle_blob(name, run(args, kwargs), draft.path, None)

        scope, position = draft.scope, len(self.names) - 1
        stream = scope.streams[-1] if scope.streams else None
        draws_before = len(stream.log) if stream else 0
        writes_before = scope.writes
        module, kept_args, kept_kwargs = copy_as_it_is((draft.node, args, kwargs))
        outside_paths = outside_paths_of(draft.node)

        if self.taps is not None:
            tap = row_of_member(self.taps.inputs[name], draft.path)
            args, kwargs = with_tapped_inputs(args, kwargs, tap, self._can_tap)
        output = run(args, kwargs)

        has_written = scope.writes != writes_before
        has_drawn = stream is not None and len(stream.log) != draws_before
        may_fill_an_input = any(isinstance(arg, list | dict) for arg in (*args, *kwargs.values()))
        call = Call(
            module,
            kept_args,
            kept_kwargs,
            draft.path,
            outside_paths,
            keys=_keys_as_they_were(stream, draws_before) if stream else None,
            autocast=compute_dtype.value,
            span=range(position, len(self.names)),
            is_pure=not (has_written or has_drawn or may_fill_an_input),
        )
        return self._handle_blob(name, output, draft.path, call)

    def _keeps(self, name: str) -> bool:
        """Whether the blob `name` goes into `found`."""
        if self.taps is not None and name not in self.taps.blobs:
            return False  # The run on shapes did not keep the blob, or a lift left the blob behind.
        if self.only is None or not layer_of(name):  # The model's own output is always kept.
            return True
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.only)

    def _record_model_inputs(self, draft: Draft, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Make each input that holds arrays a blob, named after its parameter of `forward`."""
        model = draft.node
        while members := members_of(model):  # An ensemble's inputs are named as its members' are.
            model = members.stack
        children = dict(model.named_children())

        def recorded(name: str, value: Any) -> Any:
            if is_array(value) and not isinstance(value, jax.Array):
                value = to_jax(value, name)
            if name in children:  # The layer keeps the plain name.
                name += "@input"
            return self.record(draft, name, value) if split_arrays(value).arrays else value

        args = tuple(map(recorded, argument_names(model, len(args)), args))
        return args, {name: recorded(name, value) for name, value in kwargs.items()}

    def _can_tap(self, array: Any) -> bool:
        return is_inexact(array) and (is_traced(array) or not self.lean)

    def _handle_blob(
        self, name: str, value: Any, path: KeyPath, call: Call | None, used: bool = True
    ) -> Any:
        """Patch, tap and keep a blob, and return the value that the model goes on with.

        If the model drops that value, `used` is False, and a tap could not give a gradient.
        """
        if name in self.patch:
            value = patched(name, value, self.patch[name], path)
        if not self._keeps(name):
            return value

        def add_tap(array: Any, tap: Any, is_tapped: bool) -> Any:
            return array + row_of_member(tap, path) if is_tapped else array

        partition = split_arrays(value)
        tapped = tuple(used and self._can_tap(array) for array in partition.arrays)
        if self.taps is not None and any(tapped):
            taps = self.taps.blobs[name]
            if len(taps) != len(tapped):  # A draft's arrays are in the kept copy, and not here.
                raise TypeError(
                    f"{printable(name)} holds a part of the model, which cannot take a gradient of "
                    "its own. Leave it out with only=."
                )
            value = partition.map(add_tap, taps, tapped)
        position = call.span.start if call else len(self.names) - 1
        self.found.append(Found(name, copy_as_it_is(value), jnp.zeros(()), call, position, tapped))
        return value


def _ancestors(names: Iterable[str]) -> set[str]:
    """The names of all layers above these: "", "a" and "a.b" for "a.b.c"."""
    ancestors: set[str] = set()
    for name in names:
        steps = name.split(".")
        ancestors.update(".".join(steps[:length]) for length in range(len(steps)))
    return ancestors


def _keys_as_they_were(stream: KeyStream, draws: int) -> Keys:
    """The stream as it was after its first `draws` draws."""
    drawn_since = collections.Counter(stream.log[draws:])
    counts = {layer: stream.counts[layer] - count for layer, count in drawn_since.items()}
    return Keys(stream.key, stream.path, counts)


def argument_names(model: Any, count: int) -> list[str]:
    """The names of the first `count` positional arguments of the model's `forward`.

    For `forward(self, x, *masks)` and a count of 3, they are "x", "masks[0]" and "masks[1]".
    """
    named, starred = [], "input"
    for parameter in signature_of(forward_of(model)).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            named.append(parameter.name)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            starred = parameter.name
    return named[:count] + [f"{starred}[{index}]" for index in range(count - len(named))]
