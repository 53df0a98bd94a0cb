"""Scaled dot-product attention, in memory that is linear in the length.

Its `heads` are the queries, the keys and the values, in one dtype. Each is `(*batch, heads, size)`
with one more axis, `options.time`, anywhere before the last. So `(batch, time, heads, size)` is
read without a copy. Keys and values may have fewer heads, each of which serves a run of query
heads. A single array *packs* all three, one after another along its heads, as one projection makes
them.

A mask broadcasts to `(*batch, heads, queries, keys)`. A float mask is added to the scores, and a
boolean mask is true where a key may be seen. A query that sees no key has weights of zero.

A hidden key has no effect, whatever it holds. Under a mask or `causal`, a NaN or an infinity in a
value makes the whole output NaN for each query that sees its key.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels import attention_cudnn, attention_jax
from pytreenet.kernels.attention_jax import Noise, Options
from pytreenet.kernels.llvm import attention as compiled
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.operation import Arrays, Operation

_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16

# The kernels give each query a lane, so they do not pay for fewer queries than this.
FEWEST_QUERIES = 4

# An `_Attention` takes `(q, k, v, starts, salts, *masks)`. These slices name the three parts.
_HEADS, _NOISE, _MASKS = slice(0, 3), slice(3, 5), slice(5, None)

# With fewer scores than this in all, a kernel saves less time than it takes to compile.
_FEWEST_SCORES = 2**12


@functools.partial(jax.jit, static_argnames="options")
def attend(
    heads: Sequence[Array], masks: Sequence[Array], rng: Array | None, options: Options
) -> Array:
    """`softmax(scale * q @ k.T + masks) @ v`, laid out like the queries. `rng` is for dropout."""
    inputs = _inputs(heads, masks, rng, options)
    if not masks and attention_cudnn.is_available():
        q, k, v = _unpacked(inputs, options)
        if attention_cudnn.suits(q, k, v, options):
            return jnp.moveaxis(attention_cudnn.attention(q, k, v, options), -2, options.time)
    return _Attention(options)(*inputs)[0]


@functools.partial(jax.jit, static_argnames="options")
def attention_weights(
    heads: Sequence[Array], masks: Sequence[Array], rng: Array | None, options: Options
) -> Array:
    """The weights `(*batch, heads, queries, keys)` that `attend` uses, after their dropout."""
    inputs = _inputs(heads, masks, rng, options)
    q, k, _ = _unpacked(inputs, options)
    return attention_jax.weights(q, k, inputs[_MASKS], _noise(inputs), options)


def _inputs(
    heads: Sequence[Array], masks: Sequence[Array], rng: Array | None, options: Options
) -> Arrays:
    """`(q, k, v, starts, salts, *masks)`, with None for what is packed and for absent noise."""
    arrays = (heads[0], None, None) if len(heads) == 1 else tuple(heads)
    *rows, keys = _shape_of_scores(arrays, options)
    noise = (None, None) if rng is None else attention_jax.draw_noise(rng, (*rows,), keys)
    rank = heads[0].ndim
    return *arrays, *noise, *(lax.expand_dims(mask, range(rank - mask.ndim)) for mask in masks)


def _shape_of_scores(inputs: Arrays, options: Options) -> tuple[int, ...]:
    q, k = inputs[:2]
    *batch, heads = (size for axis, size in enumerate(q.shape[:-1]) if axis != options.time)
    if k is None:
        k, heads = q, heads // 3
    return *batch, heads, q.shape[options.time], k.shape[options.time]


def _unpacked(inputs: Arrays, options: Options) -> list[Array]:
    """The queries, the keys and the values, each as `(*batch, heads, time, size)`."""
    arrays = [jnp.moveaxis(x, options.time, -2) for x in inputs[_HEADS] if x is not None]
    return arrays if len(arrays) == 3 else jnp.split(arrays[0], 3, -3)


def _noise(inputs: Arrays) -> Noise | None:
    starts, salts = inputs[_NOISE]
    return None if starts is None else Noise(starts, salts)


def _for_kernel(inputs: Arrays) -> Arrays:
    """A kernel's vectors are float32, so the noise's integers travel as the bits of floats."""
    noise = [x if x is None else lax.bitcast_convert_type(x, jnp.float32) for x in inputs[_NOISE]]
    return *inputs[_HEADS], *noise, *inputs[_MASKS]


@dataclass(frozen=True)
class _Attention(Operation):
    options: Options

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        q, k, v = _unpacked(inputs, self.options)
        output = attention_jax.output(q, k, v, inputs[_MASKS], _noise(inputs), self.options)
        return (jnp.moveaxis(output, -2, self.options.time),)

    def saved(self, *inputs: Any) -> tuple[Array, ...]:
        q, k, _ = _unpacked(inputs, self.options)
        return attention_jax.statistics(q, k, inputs[_MASKS], self.options)

    def suits(self, target: Target, *inputs: Any) -> bool:
        masks_suit = all(mask.dtype in (bool, *_DTYPES) for mask in inputs[_MASKS])
        return inputs[0].dtype in _DTYPES and masks_suit and self.options.rate < 1

    def pays(self, target: Target, members: int, *inputs: Any) -> bool:
        shape = _shape_of_scores(inputs, self.options)
        return shape[-2] >= FEWEST_QUERIES and members * math.prod(shape) >= _FEWEST_SCORES

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Sequence[Array]:
        arrays = _for_kernel(inputs)
        output, *saved = launch(compiled.attention, target, *arrays, options=self.options)
        return [output.astype(inputs[0].dtype), *(saved if save else ())]

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        arrays = *results, *cotangents, *_for_kernel(inputs)
        found = iter(launch(compiled.attention_gradients, target, *arrays, options=self.options))
        d_heads = [x if x is None else next(found).astype(x.dtype) for x in inputs[_HEADS]]
        d_masks = [
            self._mask_gradient(inputs, place, cotangents[0]) if wanted[place] else None
            for place in range(_MASKS.start, len(inputs))
        ]
        return *d_heads, None, None, *d_masks

    def _mask_gradient(self, inputs: Arrays, place: int, d_output: Array) -> Array:
        """This is left to JAX, since tasks that share a broadcast mask would write to one place."""

        def of_mask(mask: Array) -> Array:
            return self.reference(*inputs[:place], mask, *inputs[place + 1 :])[0]

        gradient: Array = jax.vjp(of_mask, inputs[place])[1](d_output)[0]
        return gradient
