"""Running a program under a `Recorder`: once for the shapes, and once for values and gradients."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet._base import describe, is_inexact, nearest
from pytreenet.core import (
    Partition,
    match_names,
    require_initialised,
    split_arrays,
    split_distinct_arrays,
)
from pytreenet.inspection.observer import base_of
from pytreenet.inspection.recorder import Found, Recorder, Taps

Globs = str | Iterable[str] | None

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Outcome(NamedTuple):
    output: Any
    loss: Any  # what is differentiated, or None
    losses: dict[str, Any]


Program = Callable[[Any], Outcome]  # given a draft of the model


class Findings(NamedTuple):
    model: Any
    outcome: Outcome
    found: list[Found]  # in the order in which the blobs were finished
    names: list[str]  # of all calls and blobs, kept or not, in the order in which they began
    diffs: dict[str, Any]
    input_diffs: dict[str, jax.Array]  # for each layer, the sum of what it passed back
    grads: dict[str, jax.Array]


def gather(
    model: Any,
    program: Program,
    patch: Mapping[str, Any],
    only: Globs,
    differentiate: bool,
    lean: bool = False,
) -> Findings:
    if not isinstance(patch, Mapping):
        raise TypeError(f"patch must be a dict of values by blob name, not {describe(patch)}.")
    globs: Any = [*only] if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if only is not None and not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"only takes a name, a glob or a list of them, not {only!r}.")
    require_initialised(model)
    globs, shapes, needed = None if only is None else globs, list[Found](), None
    if differentiate or only is not None:
        shapes, names = _survey(model, program, patch, globs)
        _require_matches(names, patch, globs)
        needed = [*(each.name for each in shapes), *patch]
    recorder = functools.partial(Recorder, patch, globs, needed)
    if not differentiate:
        plain = recorder()
        outcome = plain.watch(model, program)
        _require_matches(plain.names, patch, globs)
        return Findings(model, outcome, plain.found, plain.names, {}, {}, {})
    try:
        return _with_gradients(model, program, functools.partial(recorder, lean=lean), shapes)
    except (ValueError, NotImplementedError):
        # Work on the data alone, such as a callback, may have no derivative; a step needs none.
        if lean:
            raise
    return _with_gradients(model, program, functools.partial(recorder, lean=True), shapes)


def _with_gradients(
    model: Any, program: Program, recording: Callable[[Taps], Recorder], shapes: list[Found]
) -> Findings:
    def loss_of(parameters: dict[str, jax.Array], taps: Taps) -> tuple[Any, Partition]:
        recorder = recording(taps)
        outcome = recorder.watch(model.with_arrays(parameters), program)
        return outcome.loss, split_distinct_arrays((outcome, recorder.found, recorder.names))

    taps = Taps(
        {each.name: [*map(_zeros, split_arrays(each.data).arrays)] for each in shapes},
        {each.name: _zeros(each.axes) for each in shapes if each.call},
    )
    differentiated = jax.grad(loss_of, (0, 1), has_aux=True)
    (grads, taps), seen = differentiated(model.trainable_parameters(), taps)
    outcome, found, names = seen.merge()
    diffs = {
        f.name: split_arrays(f.data).map(
            lambda _, d, on: d if on else None, taps.blobs[f.name], f.tapped
        )
        for f in found
        if any(f.tapped)
    }
    return Findings(model, outcome, found, names, diffs, taps.inputs, grads)


def _zeros(like: Any) -> Any:
    """Negative zeros, because adding one changes no number at all."""
    if not is_inexact(like):
        return None
    weak = getattr(like, "weak_type", False) and not jnp.issubdtype(like.dtype, jnp.complexfloating)
    return jnp.full(like.shape, -0.0) if weak else jnp.full_like(like, -0.0)


def _survey(
    model: Any, program: Program, patch: Mapping[str, Any], globs: list[str] | None
) -> tuple[list[Found], list[str]]:
    def run() -> Partition:
        recorder = Recorder(patch, globs)
        recorder.watch(model, program)
        return split_distinct_arrays((recorder.found, recorder.names))

    try:
        return jax.eval_shape(run).merge()  # type: ignore[no-any-return]
    except _NEEDS_VALUES:  # the model's Python looks at values, as it may outside jit
        return run().merge()  # type: ignore[no-any-return]


def _require_matches(names: list[str], patch: Mapping[str, Any], globs: list[str] | None) -> None:
    names = [name for name in names if base_of(name)]
    for name in [name for name in patch if name not in names]:
        raise KeyError(
            f"patch has {name!r}, and there is no such blob.{nearest(str(name), names)} "
            "A layer inside a hand-made transform has none."
        )
    match_names(names, globs or (), argument="only")
