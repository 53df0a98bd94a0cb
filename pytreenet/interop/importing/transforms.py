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


def run_with_custom_gradient(step: CustomGradient, outside: Arrays, run: RunSteps) -> Any:
    """`forward` runs once, with no gradient, and a custom rule then attaches `backward` to it."""
    made = {ref for part in walk(step.steps) for ref in refs_in(part.results)}
    read_later = [ref for part in walk(step.backward) for ref in own_reads(part)]
    saved = [ref for ref in read_later + refs_in(step.input_gradients) if ref in made]
    inputs = {ref: detach(array) for ref, array in outside.items()}
    outputs, kept = run(inputs, step.steps, (step.outputs, saved))
    known = inputs | dict(zip(saved, kept, strict=True))

    def backward(arrays: list[Any], cotangents: list[Any]) -> Any:
        given = dict(zip(known, arrays, strict=True))
        for ref, cotangent in zip(step.output_gradients, cotangents, strict=True):
            given[ref] = cotangent if is_inexact(ref) else jnp.zeros(cotangent.shape, ref.dtype)
        found = run(given, step.backward, step.input_gradients)
        found += [None] * (len(step.inputs) - len(found))
        pairs = zip(found, step.inputs, strict=True)
        return [_as_gradient(gradient, given[ref]) for gradient, ref in pairs], None, None

    attach = jax.custom_vjp(lambda inputs, outputs, arrays: outputs)
    attach.defvjp(lambda inputs, outputs, arrays: (outputs, arrays), backward)
    return attach([outside[ref] for ref in step.inputs], outputs, list(known.values()))


def _as_gradient(gradient: Any, array: Any) -> Any:
    """As PyTorch does, take None for zeros, and sum over the axes along which `array` broadcast."""
    if gradient is None:
        return jnp.zeros_like(array)
    broadcast = functools.partial(jnp.broadcast_to, shape=gradient.shape)
    return jax.linear_transpose(broadcast, array)(gradient.astype(array.dtype))[0]
