"""Keys by path: what `init` draws parameters with, and what `next_key` gives a layer."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from pytreenet.core.arrays import describe
from pytreenet.core.drafts import Draft, Mode, shape_pass
from pytreenet.core.errors import Path, dotted
from pytreenet.core.layout import Node
from pytreenet.core.meshes import row

_PASS_OR_EVAL = "Pass rng=key, or use model.eval() for inference."


def as_key(seed: Any, name: str) -> Any:
    """A typed key from a typed key, a `PRNGKey` or an int."""
    if isinstance(seed, int) and not isinstance(seed, bool):
        return jax.random.key(seed)
    dtype, shape = getattr(seed, "dtype", None), getattr(seed, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return seed
        raise ValueError(f"{name} must be one key, not {describe(seed)}. Use jax.vmap over them.")
    if dtype == np.uint32 and shape in ((2,), (4,)):
        return jax.random.wrap_key_data(jnp.asarray(seed))
    if dtype is not None and jnp.issubdtype(dtype, jnp.integer) and shape == ():
        return jax.random.key(seed)
    raise TypeError(f"{name} must be a JAX key or an int, not {describe(seed)}. Pass 0, say.")


def derive(key: jax.Array, label: str) -> jax.Array:
    return _fold(key, _words(label))  # type: ignore[no-any-return]


def _words(label: str) -> np.ndarray:
    """64 bits of hash: with 32, a large model's paths would collide."""
    return np.frombuffer(hashlib.blake2b(label.encode(), digest_size=8).digest(), "<u4")


@jax.jit
def _fold(key: jax.Array, words: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Turn:
    """A step of a path that stands for several: a scan's blocks, or an ensemble's members."""

    field: str = dataclasses.field(metadata={"static": True})
    span: range = dataclasses.field(metadata={"static": True})
    position: Any = dataclasses.field(compare=False)  # within `span`, and traced

    def __str__(self) -> str:
        return self.field


class Stream:
    """One `rng=` argument, and how often each layer beneath its receiver has drawn from it."""

    def __init__(self, key: jax.Array, path: Path) -> None:
        self.key, self.path, self.trace = key, path, get_opaque_trace_state()
        self.counts = collections.Counter[str]()
        self.log: list[str] = []

    def draw(self, path: Path) -> jax.Array:
        """Within a `Turn`, the key that the same layer would get in a plain list."""
        steps = (step.span if isinstance(step, Turn) else (step,) for step in path)
        names = [dotted(each) for each in itertools.product(*steps)]
        self.counts.update(names)
        self.log += names
        words: Any = np.stack([_words(f"{name}#{self.counts[name]}") for name in names])
        turns = [step for step in path if isinstance(step, Turn)]
        words = words.reshape(*(len(turn.span) for turn in turns), 2)
        for turn in turns:
            words = row(words, turn.position)
        return _fold(self.key, words)  # type: ignore[no-any-return]

    def rewind(self, draws: int) -> None:
        self.counts.subtract(self.log[draws:])
        del self.log[draws:]


@contextlib.contextmanager
def serving(draft: Draft, rng: Any) -> Iterator[None]:
    if rng is None:
        yield
        return
    draft.scope.streams.append(Stream(as_key(rng, "rng"), draft.path))
    try:
        yield
    finally:
        draft.scope.streams.pop()


def next_key(node: Node) -> jax.Array:
    if shape_pass.value is not None:
        return jax.random.key(0)
    draft = node._draft
    name = draft.name() if draft else type(node).__name__
    if draft is None or (draft.scope.mode is Mode.EDIT and not draft.scope.streams):
        raise RuntimeError(
            f"{name} draws a random key outside a call, so no rng= reaches it. "
            "Run the method as ptn.stateful(Class.method)(model, ..., rng=key)."
        )
    if not draft.scope.streams:
        raise RuntimeError(
            f"{name} draws random numbers, but the call has no rng=. "
            + ("Pass rng=key." if not draft.settings.training else _PASS_OR_EVAL)
            + ("" if draft.path else " If another model calls it, make it a field of that model.")
        )
    stream = draft.scope.streams[-1]
    if stream.trace != get_opaque_trace_state():
        raise RuntimeError(
            f"{name} draws random numbers inside an inner JAX transform, where one draw would "
            "repeat. Pass a key in: transform(Block.step)(self.block, x, rng=self.next_key())."
        )
    # Relative to the receiver of rng=, so that a layer draws the same alone as inside a parent.
    below = draft.path[: len(stream.path)] == stream.path
    path = draft.path[len(stream.path) :] if below else ("..", *draft.path)
    return stream.draw(path)  # type: ignore[no-any-return]
