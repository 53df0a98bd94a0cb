"""Running a file beside its model, at the example's size and at others.

While a size is symbolic, `x.shape[0] == 1` is just False, so tracing alone cannot tell that the
model takes another way at some size. These runs do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet.interop.exporting.call import Call, named_outputs
from pytreenet.interop.exporting.free_axes import FreeAxes
from pytreenet.interop.exporting.sizes import evaluate, names_in
from pytreenet.interop.exporting.tracing import Program

# Runs a file on the call's inputs, and gives its outputs in the order of `Program.outputs`.
Runner = Callable[[Sequence[np.ndarray]], Sequence[Any]]
Sizes = dict[str, int]

# How far a file may be from the model, as a share of the output's largest value.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 5e-2
_NOISE = 1e-6  # An output that should be zero may hold this much.
_LOWEST = np.finfo(np.float32).min
_MASKING = 1e8  # A larger value stands for infinity, and sets no scale for the other values.
_FEW_ELEMENTS = 2**16  # Inputs of this size cost little to try, however small the example is.


class Reference:
    """The model as users run it, compiled once for each size."""

    def __init__(self, call: Call, axes: FreeAxes) -> None:
        self.call, self.axes = call, axes
        self._compiled = jax.jit(
            lambda module, arrays: [*named_outputs(call.run(module, arrays))[0].values()]
        )

    def inputs(self, sizes: Sizes) -> list[np.ndarray]:
        """The example, cut or tiled to these sizes."""
        generator, arrays = np.random.default_rng(0), []
        for each, shape in zip(self.call.inputs, self.axes.shapes, strict=True):
            x = each.example
            for axis, size in enumerate(shape):
                x = x.take(np.arange(evaluate(size, sizes)), axis, mode="wrap")
            # An example of all zeros or all ones would hide most differences.
            is_blank = x.size > 0 and (each.example == x.flat[0]).all()
            if is_blank and jnp.issubdtype(x.dtype, jnp.floating):
                x = np.asarray(x + generator.random(x.shape), x.dtype)
            arrays.append(x)
        return arrays

    def require_runs(self, sizes: Sizes) -> None:
        """Raise what the model itself raises on inputs of these sizes."""
        with jax.default_matmul_precision("highest"):
            self._compiled.trace(self.call.module, self.inputs(sizes))

    def takes(self, sizes: Sizes) -> bool:
        try:
            self.require_runs(sizes)
        except Exception:  # A model may reject a size with any error.
            return False
        return True

    def outputs(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with jax.default_matmul_precision("highest"):
            return [np.asarray(y) for y in self._compiled(self.call.module, arrays)]


def check(run: Runner, reference: Reference, program: Program) -> None:
    """Raise unless the file gives the model's outputs at each of the sizes that are tried."""
    tolerance = _TOLERANCE_IN_16_BITS if program.is_narrow() else _TOLERANCE
    for sizes in _sizes_to_try(reference, program):
        where = ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the example's size"
        if broken := [limit for limit in program.limits if not limit.holds(sizes)]:
            raise _refusal(f"At {where}, the model takes another way than for {broken[0]}.", sizes)
        arrays = reference.inputs(sizes)
        expected = reference.outputs(arrays)
        try:
            found = run(arrays)
        except Exception as error:  # Each runtime has its own kinds of error.
            raise _refusal(
                f"At {where}, the model runs but the file fails: {error}", sizes
            ) from error
        if len(found) != len(expected):
            counts = f"the model gives {len(expected)} arrays and the file {len(found)}"
            raise _refusal(f"At {where}, {counts}.", sizes)
        for name, ours, theirs in zip(program.outputs, expected, found, strict=True):
            if difference := _difference(np.asarray(theirs), ours, tolerance):
                raise _refusal(f"At {where}, the file's {name!r} {difference}.", sizes)


def _sizes_to_try(reference: Reference, program: Program) -> Iterator[Sizes]:
    """The example's sizes, others for all free axes, size 1 for each in turn, and a round size."""
    example = reference.axes.example
    other = dict(example)
    for name, size in example.items():
        # An odd step changes whether the size is even. No two axes get the same size.
        for candidate in (size + 1, size + 3, size - 1, size - 3, 2 * size, size // 2):
            trial = {**other, name: candidate}
            is_new = candidate > 1 and candidate not in other.values()
            if is_new and all(x.holds(trial) for x in program.limits) and reference.takes(trial):
                other = trial
                break
    yield example
    if other != example:
        yield other
    for name, size in example.items():
        if size != 1 and reference.takes(trial := {**example, name: 1}):
            yield trial
    for trial in _round_sizes(reference.axes):
        if all(limit.holds(trial) for limit in program.limits) and reference.takes(trial):
            if trial not in (example, other):
                yield trial
            break


def _round_sizes(axes: FreeAxes) -> Iterator[Sizes]:
    """One size with many divisors for all free axes but the batch, in order of preference.

    Models often branch on `t % window == 0` or on `s == t`, and both are False for symbols.
    """
    names = {name for shape in axes.shapes for size in shape[1:] for name in names_in(size)}
    if not names:
        return

    def elements(sizes: Sizes) -> int:
        return sum(math.prod(evaluate(size, sizes) for size in shape) for shape in axes.shapes)

    least = min(axes.example[name] for name in names)
    for step in (32, 16, 8, 4, 2):
        trial = axes.example | dict.fromkeys(names, math.ceil(least / step) * step)
        if elements(trial) <= max(2 * elements(axes.example), _FEW_ELEMENTS):
            yield trial


def _difference(found: np.ndarray, expected: np.ndarray, tolerance: float) -> str | None:
    """How an output of the file departs from the model's, or None if it does not."""
    if found.shape != expected.shape:
        return f"has shape {found.shape}, and the model's {expected.shape}"
    if jnp.issubdtype(expected.dtype, jnp.inexact):
        wide = np.result_type(np.float64, 1j if np.iscomplexobj(expected) else 1.0)
        found, expected = found.astype(wide), expected.astype(wide)
        # onnxruntime's maximum of nothing but -inf is the lowest finite number.
        found = np.where(np.isneginf(expected.real) & (found.real <= _LOWEST), -np.inf, found)
        scale = np.abs(expected).max(initial=0, where=np.abs(expected) < _MASKING)
        is_close = np.isclose(found, expected, tolerance, tolerance * scale + _NOISE, True)
        allowed = 0
    else:  # Rounding may decide a near tie the other way, as in the argmax of one pixel in many.
        is_close, allowed = found == expected, int(tolerance * found.size)
    if np.sum(~is_close) <= allowed:
        return None
    place = tuple(map(int, np.argwhere(~is_close)[0]))
    return (
        f"differs from the model's in {np.sum(~is_close)} of {is_close.size} values. At {place} it "
        f"has {found[place]:.6g}, and the model {expected[place]:.6g}"
    )


def _refusal(problem: str, sizes: Sizes) -> ValueError:
    advice = (
        " The usual cause is a Python branch on a free size, such as `if x.shape[0] == 1`, of "
        'which a file holds one side. Remove the branch, or fix that axis with "_" in shapes=.'
    )
    return ValueError(f"Nothing was exported. {problem}{advice if sizes else ''}")
