"""The two operations of a key-value cache: appending to it, and attending to it.

Every array is `(*batch, heads, time, size)`. `lengths` is an int32 array of the shape of `batch`,
which counts each row's tokens before the new ones.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pytreenet.kernels import attention_jax
from pytreenet.kernels.attention import FEWEST_QUERIES
from pytreenet.kernels.attention_jax import Options
from pytreenet.kernels.backends import matmul_precision
from pytreenet.kernels.llvm import attention as in_blocks
from pytreenet.kernels.llvm import cache as compiled
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.sharding import varying_alike
from pytreenet.kernels.steps import Step, usable_target

_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16


@jax.jit
def append_to_cache(
    keys: Array, values: Array, new_keys: Array, new_values: Array, lengths: Array
) -> list[Array]:
    """The keys and the values, with the new ones after each row's length, as far as they fit."""
    arrays = keys, values, new_keys, new_values, lengths
    target = _target_for(arrays)
    if target is None:
        return _appended(*arrays)
    return _Append(target)(*varying_alike(*arrays), results=[keys, values])


@functools.partial(jax.jit, static_argnames="scale")
def attend_to_cache(q: Array, keys: Array, values: Array, lengths: Array, *, scale: float) -> Array:
    """Attention in which a row's query `i` sees the first `length + i + 1` keys."""
    arrays = q, keys, values, lengths
    target = _target_for(arrays)
    if target is None:
        return _attended(*arrays, scale)
    result = jax.ShapeDtypeStruct((*q.shape[:-1], values.shape[-1]), q.dtype)
    return _Attend(target, scale, matmul_precision())(*varying_alike(*arrays), results=[result])[0]


def visible_in_cache(lengths: Array, queries: int, capacity: int) -> Array:
    """The mask `(*batch, 1, queries, capacity)` that `attend_to_cache` stands for."""
    last_seen = _slots(lengths, queries)[..., None, :, None]
    return lax.expand_dims(jnp.arange(capacity), range(last_seen.ndim - 1)) <= last_seen


def _slots(lengths: Array, count: int) -> Array:
    """`(*batch, count)`: where in the cache each of the new tokens belongs."""
    return lengths[..., None] + lax.expand_dims(jnp.arange(count), range(lengths.ndim))


def _target_for(arrays: tuple[Array, ...]) -> Target | None:
    return usable_target(*arrays) if all(x.dtype in _DTYPES for x in arrays[:-1]) else None


def _appended(
    keys: Array, values: Array, new_keys: Array, new_values: Array, lengths: Array
) -> list[Array]:
    def write(stored: Array, new: Array, slots: Array) -> Array:
        if lengths.size == 1 and len(slots) == 1:
            # XLA rewrites a scatter to one place in a way that copies the cache. So the token
            # gets a second place, outside the cache.
            new, slots = jnp.repeat(new, 2, 1), jnp.append(slots, stored.shape[1])
        # A dynamic_update_slice would move what does not fit back over the earlier tokens.
        return stored.at[:, slots].set(new, mode="drop")

    for _ in lengths.shape:
        write = jax.vmap(write)
    slots = _slots(lengths, new_keys.shape[-2])
    return [write(keys, new_keys, slots), write(values, new_values, slots)]


def _attended(q: Array, keys: Array, values: Array, lengths: Array, scale: float) -> Array:
    visible = visible_in_cache(lengths, q.shape[-2], keys.shape[-2])
    return attention_jax.output(q, keys, values, [visible], None, Options(q.ndim - 2, scale))


class _OnRows(Step):
    """A step to which a `vmap` adds more rows. So each member writes to its own cache."""

    def with_examples(self, *mapped: Any) -> Any:
        return [True] * len(mapped)


@dataclass(frozen=True)
class _Append(_OnRows):
    target: Target

    def plain(self, *arrays: Any) -> list[Array]:
        return _appended(*arrays)

    def compiled(self, *arrays: Any) -> list[Array]:
        return list(launch(compiled.append, self.target, *arrays))


@dataclass(frozen=True)
class _Attend(_OnRows):
    target: Target
    scale: float
    precision: str | None

    def plain(self, *arrays: Any) -> list[Array]:
        q, keys, values, lengths = arrays
        with jax.default_matmul_precision(self.precision):
            return [_attended(q, keys, values, lengths, self.scale)]

    def compiled(self, *arrays: Any) -> list[Array]:
        q = arrays[0]
        if q.shape[-2] < FEWEST_QUERIES:
            (output,) = launch(compiled.attend_one_by_one, self.target, *arrays, scale=self.scale)
        else:
            options = Options(q.ndim - 2, self.scale, causal=True)
            output, *_ = launch(in_blocks.attention_after, self.target, *arrays, options=options)
        return [output.astype(q.dtype)]
