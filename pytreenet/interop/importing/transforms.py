"""The steps that run inside one of JAX's transforms: `torch.cond`, and a custom gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import detach, is_inexact
from pytreenet.interop.importing.steps import (
    Arm,
    Branch,
    CustomGradient,
    Ref,
    Step,
    own_reads,
    refs_in,
    walk,
)

Arrays = dict[Ref, Any]

# This runs steps on the given arrays, and returns the arrays for a tree of `Ref`s.
RunSteps = Callable[[Arrays, list[Step], Any], Any]


def reads_from_outside(step: Branch | CustomGradient) -> list[Ref]:
    parts = list(walk([step]))
    made = {ref for part in parts for ref in refs_in(part.results)}
    made.update(ref for part in parts for ref in getattr(part, "output_gradients", ()))
    return [ref for part in parts for ref in own_reads(part) if ref not in made]


def run_branch(step: Branch, outside: Arrays, run: RunSteps) -> Any:
    def function_of(arm: Arm) -> Callable[[], Any]:
        return lambda: list(run(outside, arm.steps, arm.outputs))

    condition = run(outside, [], step.condition)
    return lax.cond(jnp.reshape(condition, ()), *map(function_of, step.arms))


def run_with_custom_gradient(
    step: CustomGradient, outside: Arrays, run: RunSteps
) -> tuple[Any, Arrays]:
    """The results, and the arrays from outside that `forward` has written.

    `forward` runs once, with no gradient, and a custom rule then attaches `backward` to it.
    """
    made = {ref for part in walk(step.steps) for ref in refs_in(part.results)}
    read_later = [ref for part in walk(step.backward) for ref in own_reads(part)]
    saved = [ref for ref in read_later + refs_in(step.input_gradients) if ref in made]
    before = {ref: detach(array) for ref, array in outside.items()}
    outputs, kept, after = run(
        before, step.steps, (step.outputs, saved, {ref: ref for ref in outside})
    )
    written = {ref: array for ref, array in after.items() if array is not before[ref]}
    known = outside | written | dict(zip(saved, kept, strict=True))

    def forward(inputs: list[Any], outputs: list[Any], arrays: list[Any]) -> Any:
        # `backward` sees inputs and results that have gradients, so that it can be differentiated.
        results = attach(inputs, outputs, arrays)
        return results, (arrays, results)

    def backward(residuals: Any, cotangents: list[Any]) -> Any:
        if step.input_gradients is None:
            raise NotImplementedError("A torch.autograd.Function has no backward. Give it one.")
        arrays, results = residuals
        given = dict(zip(step.outputs, results, strict=True)) | {
            ref: array
            for ref, array in zip(known, arrays, strict=True)
            if ref not in step.outputs or (ref in outside and ref not in written)
        }
        for ref, cotangent in zip(step.output_gradients, cotangents, strict=True):
            given[ref] = cotangent if is_inexact(ref) else jnp.zeros(cotangent.shape, ref.dtype)
        found = run(given, step.backward, step.input_gradients)
        found += [None] * (len(step.inputs) - len(found))
        pairs = zip(found, step.inputs, strict=True)
        return [_as_gradient(gradient, given[ref]) for gradient, ref in pairs], None, None

    attach: Any = jax.custom_vjp(lambda inputs, outputs, arrays: outputs)
    attach.defvjp(forward, backward)
    inputs = [outside[ref] for ref in step.inputs]
    return attach(inputs, outputs, list(known.values())), written


def _as_gradient(gradient: Any, array: Any) -> Any:
    """As PyTorch does, take None for zeros, and sum over the axes along which `array` broadcast."""
    if gradient is None:
        return jnp.zeros_like(array)
    broadcast = functools.partial(jnp.broadcast_to, shape=gradient.shape)
    return jax.linear_transpose(broadcast, array)(gradient.astype(array.dtype))[0]
