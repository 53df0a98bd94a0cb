"""Running a model under a `Recorder`: once for the shapes, and once for values and gradients.

Users' pickles name `Outcome` and `Findings`, and store their fields by position.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from pytreenet._base import describe, nearest
from pytreenet.core import (
    Module,
    Partition,
    match_names,
    require_initialised,
    split_arrays,
    split_distinct_arrays,
)
from pytreenet.inspection.observer import layer_of
from pytreenet.inspection.recorder import Found, Recorder
from pytreenet.inspection.taps import Taps, tap_like

# What `only=` takes: a name, a glob such as "layer1.*", or several of those. None means all.
Globs = str | Iterable[str] | None

# JAX raises these errors when Python code asks for the value of a traced array.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Outcome(NamedTuple):
    """What a program returns."""

    output: Any
    loss: Any  # the scalar to differentiate, or None
    losses: dict[str, Any]  # the loss's terms, or a trainer's loss and metrics


# The code to inspect. It gets a draft of the model, calls that draft, and computes any loss.
Program = Callable[[Any], Outcome]


class Findings(NamedTuple):
    """All that one run of a program has shown. Without a loss, the last three are empty."""

    model: Any
    outcome: Outcome
    found: list[Found]  # the kept blobs, in the order in which they were finished
    names: list[str]  # the names of all blobs, kept or not, in the order in which they began
    diffs: dict[str, Any]  # the gradient of each blob
    input_diffs: dict[str, jax.Array]  # for each call, the sum of the gradients that it passed back
    grads: dict[str, jax.Array]  # the gradient of each trainable parameter


def gather(
    model: Module,
    program: Program,
    patch: Mapping[str, Any],
    only: Globs,
    differentiate: bool,
    lean: bool = False,
) -> Findings:
    """Run `program` on the model, and return its blobs, with `differentiate` also their gradients.

    `patch` and `only` are those of `inspect`. With `lean`, a blob that no parameter has touched,
    such as an input, gets no gradient.
    """
    if not isinstance(patch, Mapping):
        raise TypeError(f"patch must be a dict of values by blob name, not {describe(patch)}.")
    globs = _as_list_of_globs(only)
    require_initialised(model)

    shapes: list[Found] = []
    needed = None
    if differentiate or globs is not None:
        shapes, names = _run_on_shapes(model, program, patch, globs)
        _require_matches(names, patch, globs)
        needed = [*(blob.name for blob in shapes), *patch]
    new_recorder = functools.partial(Recorder, patch, globs, needed)

    if not differentiate:
        recorder = new_recorder()
        outcome = recorder.watch(model, program)
        _require_matches(recorder.names, patch, globs)
        return Findings(model, outcome, recorder.found, recorder.names, {}, {}, {})
    if not lean:
        try:
            return _run_with_gradients(model, program, new_recorder, shapes)
        except (ValueError, NotImplementedError):
            # Work on the data alone, such as a callback, may have no derivative. Such a model can
            # still train, so we try again without the gradients that training does not need.
            pass
    return _run_with_gradients(model, program, functools.partial(new_recorder, lean=True), shapes)


def _as_list_of_globs(only: Globs) -> list[str] | None:
    if only is None:
        return None
    globs = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"only takes a name, a glob or a list of them, not {only!r}.")
    return globs


def _run_on_shapes(
    model: Module, program: Program, patch: Mapping[str, Any], globs: list[str] | None
) -> tuple[list[Found], list[str]]:
    """The blobs that match `globs`, with shapes for their arrays, and the names of all blobs."""

    def run() -> Partition:
        recorder = Recorder(patch, globs)
        recorder.watch(model, program)
        return split_distinct_arrays((recorder.found, recorder.names))

    try:
        found, names = jax.eval_shape(run).merge()
    except _NEEDS_VALUES:  # The model's Python code reads values, which is allowed outside jit.
        found, names = run().merge()
    return found, names


def _run_with_gradients(
    model: Module, program: Program, new_recorder: Callable[[Taps], Recorder], shapes: list[Found]
) -> Findings:
    """Differentiate the loss by the parameters and by a tap for each blob. See `taps.py`."""

    def loss_of(parameters: dict[str, jax.Array], taps: Taps) -> tuple[Any, Partition]:
        recorder = new_recorder(taps)
        outcome = recorder.watch(model.with_arrays(parameters), program)
        return outcome.loss, split_distinct_arrays((outcome, recorder.found, recorder.names))

    taps = Taps(blobs={}, inputs={})
    for blob in shapes:
        taps.blobs[blob.name] = [tap_like(array) for array in split_arrays(blob.data).arrays]
        if blob.call:  # In an ensemble, each member has a scalar of its own.
            taps.inputs[blob.name] = tap_like(blob.vmap_marker)

    gradients_of = jax.grad(loss_of, argnums=(0, 1), has_aux=True)
    (grads, tap_grads), recorded = gradients_of(model.trainable_parameters(), taps)
    outcome, found, names = recorded.merge()
    diffs = {
        blob.name: _gradient_of(blob, tap_grads.blobs[blob.name])
        for blob in found
        if any(blob.tapped)
    }
    return Findings(model, outcome, found, names, diffs, tap_grads.inputs, grads)


def _gradient_of(blob: Found, tap_grads: list[jax.Array | None]) -> Any:
    """The gradients of a blob's taps, in the blob's structure. An array with no tap has None."""
    return split_arrays(blob.data).map(
        lambda _, gradient, is_tapped: gradient if is_tapped else None, tap_grads, blob.tapped
    )


def _require_matches(names: list[str], patch: Mapping[str, Any], globs: list[str] | None) -> None:
    """Raise if a name in `patch`, or one of the globs, matches no blob."""
    blob_names = [name for name in names if layer_of(name)]
    for name in patch:
        if name not in blob_names:
            raise KeyError(
                f"patch has {name!r}, and there is no such blob.{nearest(str(name), blob_names)} "
                "A layer inside a hand-made transform has none."
            )
    match_names(blob_names, globs or (), argument="only")
