"""A model's caches, as arrays that go round a loop while the weights stay outside it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet import nn
from pytreenet._base import describe
from pytreenet.models._generation.other_state import step_without_other_state


class GetsCachesLate(nn.Module):
    """A model that has its caches only while it generates, and otherwise no such submodules."""

    n_positions: int

    def _add_caches(self) -> None:
        """Assign each cache. This is called on a draft."""
        raise NotImplementedError


class Stored(NamedTuple):
    """The arrays of one cache. Each is None if the model never writes it.

    Inside a stack such as `nn.Scan`, all three start with the stack's axes. `stack` has only those,
    and serves for its shape.
    """

    keys: Any
    values: Any
    stack: Any


def context_of(model: nn.Module) -> int:
    """The most tokens that all of a model's caches can hold."""
    capacities = [
        module.capacity if isinstance(module, nn.KVCache) else module.n_positions
        for module in model.modules()
        if isinstance(module, nn.KVCache | GetsCachesLate)
    ]
    if not capacities:
        raise TypeError(
            f"{type(model).__name__} has no nn.KVCache, so it would forget all but the last token. "
            "Have each of its attention layers call one."
        )
    return min(capacities)


# The weights are kept as arguments, so that the caches are made on their devices.
@functools.partial(jax.jit, static_argnames=("batch", "capacity"), keep_unused=True)
def empty_caches(model: nn.Module, batch: int, capacity: int) -> list[Stored]:
    """Caches of zeros. Their shapes come from a trace of the model, which does not run."""

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(like.shape, like.dtype, out_sharding=like.sharding)

    for_one_token = jax.tree.map(zeros, _after_one_token.eval_shape(model, batch))
    caches: list[Stored] = resized(for_one_token, capacity)
    return caches


@functools.partial(jax.jit, static_argnames="batch")  # This keeps the trace for other capacities.
def _after_one_token(model: nn.Module, batch: int) -> list[Stored]:
    ids = jnp.zeros((batch, 1), jnp.int32)
    stepped, logits = step_without_other_state(_started(model, 1), ids)
    if getattr(logits, "shape", ())[:-1] != ids.shape:
        raise ValueError(
            f"For ids {describe(ids)}, generate needs logits of shape ({batch}, 1, vocab_size), "
            f"but {type(model).__name__} gave {describe(logits)}. Have forward return only those. "
            "For an ensemble, use jax.vmap over its stack."
        )
    caches = [Stored(cache.keys, cache.values, cache.length) for cache in _caches_in(stepped)]
    if all(cache.stack is None for cache in caches):
        raise ValueError(
            f"{type(model).__name__} calls none of its caches, so it would forget all but the last "
            "token. Have each of its attention layers call one."
        )
    return caches


@functools.partial(jax.jit, static_argnames="capacity")
def resized(caches: list[Stored], capacity: int) -> list[Stored]:
    """A copy of the caches, which the loops may overwrite, padded or cut to `capacity` tokens."""

    def resize(x: jax.Array | None) -> jax.Array | None:
        if x is None:
            return None
        padding = [(0, 0, 0)] * (x.ndim - 2) + [(0, capacity - x.shape[-2], 0), (0, 0, 0)]
        return lax.pad(x, jnp.zeros((), x.dtype), padding)

    return [
        Stored(resize(keys), resize(values), jax.tree.map(jnp.copy, stack))
        for keys, values, stack in caches
    ]


def run_with_caches(
    model: nn.Module, caches: list[Stored], capacity: int, ids: jax.Array, lengths: jax.Array
) -> tuple[list[Stored], jax.Array, jax.Array]:
    """Run the model on the `ids` that follow each row's `lengths` tokens.

    This gives the next caches, the logits, and whether each cache took each token exactly once.
    """
    model, ids = _with_narrow_tables_kept(model, ids)
    remaining = iter(caches)

    def fill(module: Any) -> None:
        if isinstance(module, nn.KVCache):
            module.keys, module.values, stack = next(remaining)
            if stack is not None:
                module.length = lax.broadcast(lengths, stack.shape)

    stepped, logits = nn.Module.step(_started(model, capacity).apply(fill), ids)
    following, is_counted = [], jnp.bool(True)
    for cache, (_, _, stack) in zip(_caches_in(stepped), caches, strict=True):
        following.append(Stored(cache.keys, cache.values, stack))
        if stack is not None:
            is_counted &= (cache.length == lax.broadcast(lengths + ids.shape[1], stack.shape)).all()
    return following, logits, is_counted


def _with_narrow_tables_kept(model: nn.Module, ids: jax.Array) -> tuple[nn.Module, jax.Array]:
    """Keep XLA from making a float32 copy of a whole bfloat16 embedding before the loop.

    Passing the table through a barrier with the ids makes it look as if it changed at each turn.
    """
    embeddings = {path for path, layer in model.named_modules() if isinstance(layer, nn.Embedding)}
    tables = {
        name: array
        for name, array in model.named_parameters()
        if name.rpartition(".")[0] in embeddings and array.dtype == jnp.bfloat16
    }
    if tables:
        tables, ids = lax.optimization_barrier((tables, ids))
        model = model.with_arrays(tables)
    return model, ids


def _started(model: nn.Module, capacity: int) -> nn.Module:
    """The model in eval mode, with empty caches for `capacity` tokens."""

    def add(module: Any) -> None:
        if isinstance(module, GetsCachesLate):
            module._add_caches()

    def start(module: Any) -> None:
        if isinstance(module, nn.KVCache):
            module.capacity, module.start_at_next_call = capacity, True
            module.keys = module.values = module.length = None

    return model.apply(add).apply(start).eval()


def _caches_in(model: nn.Module) -> list[nn.KVCache]:
    return [module for module in model.modules() if isinstance(module, nn.KVCache)]
