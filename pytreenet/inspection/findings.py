"""Running a program under a `Recorder`: once for the shapes, and once for values and gradients."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pytreenet.core import walking
from pytreenet.core.arrays import describe, is_inexact
from pytreenet.core.errors import nearest
from pytreenet.core.parcels import Parcel, pack
from pytreenet.inspection.recorder import Found, Recorder, Taps, base_of, observed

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
    model: Any, program: Program, patch: Mapping[str, Any], only: Globs, differentiate: bool
) -> Findings:
    if not isinstance(patch, Mapping):
        raise TypeError(f"patch must be a dict of values by blob name, not {describe(patch)}.")
    walking.require_initialised(model)
    globs = [only] if isinstance(only, str) else None if only is None else list(only)
    if globs is None and not differentiate:
        outcome = observed(model, program, recorder := Recorder(patch, None))
        _require_matches(recorder.names, patch, globs)
        return Findings(model, outcome, recorder.found, recorder.names, {}, {}, {})

    shapes, names = _survey(model, program, patch, globs)
    _require_matches(names, patch, globs)
    needed = [*(each.name for each in shapes), *patch]
    if not differentiate:
        outcome = observed(model, program, recorder := Recorder(patch, globs, needed))
        return Findings(model, outcome, recorder.found, recorder.names, {}, {}, {})

    def loss_of(parameters: dict[str, jax.Array], taps: Taps) -> tuple[Any, Parcel]:
        recorder = Recorder(patch, globs, needed, taps)
        outcome = observed(model.with_arrays(parameters), program, recorder)
        return outcome.loss, pack((outcome, recorder.found, recorder.names), unique=True)

    taps = Taps(
        {each.name: [*map(_zeros, pack(each.data).arrays)] for each in shapes},
        {each.name: _zeros(each.axes) for each in shapes if each.call},
    )
    (grads, taps), seen = jax.grad(loss_of, (0, 1), has_aux=True)(
        model.trainable_parameters(), taps
    )
    outcome, found, names = seen.unpack()
    diffs = {
        each.name: pack(each.data).map(lambda _, d: d, taps.blobs[each.name]) for each in found
    }
    kept = {name: diff for name, diff in diffs.items() if pack(diff).arrays}
    return Findings(model, outcome, found, names, kept, taps.inputs, grads)


def _zeros(like: Any) -> Any:
    """Negative zeros, because adding one changes no number at all."""
    return jnp.full_like(like, -0.0) if is_inexact(like) else None


def _survey(
    model: Any, program: Program, patch: Mapping[str, Any], globs: list[str] | None
) -> tuple[list[Found], list[str]]:
    def run() -> Parcel:
        observed(model, program, recorder := Recorder(patch, globs))
        return pack((recorder.found, recorder.names), unique=True)

    try:
        return jax.eval_shape(run).unpack()  # type: ignore[no-any-return]
    except _NEEDS_VALUES:  # the model's Python looks at values, as it may outside jit
        return run().unpack()  # type: ignore[no-any-return]


def _require_matches(names: list[str], patch: Mapping[str, Any], globs: list[str] | None) -> None:
    names = [name for name in names if base_of(name)]
    for name in [name for name in patch if name not in names]:
        raise KeyError(
            f"patch has {name!r}, and there is no such blob.{nearest(str(name), names)} "
            "A layer inside a hand-made transform has none."
        )
    walking.select(names, globs or (), argument="only")
