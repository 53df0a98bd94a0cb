"""Random keys by path: those that `init` draws parameters with, and those of `next_key`.

A key is the caller's key with a hash of the layer's dotted path folded in. So adding a layer to a
model does not change what the other layers draw.
"""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from pytreenet._base import KeyPath, check_key, dotted, take_row
from pytreenet.core.drafts import Draft, Mode, is_building
from pytreenet.core.layout import Node


def derive_key(key: jax.Array, label: str) -> jax.Array:
    """A key that is independent of `key`, and of the key for any other label."""
    return _fold_in(key, _hash(label))  # type: ignore[no-any-return]


def _hash(label: str) -> np.ndarray:
    """Two 32-bit words. With one word, the paths of a large model would collide."""
    data = label.encode(errors="surrogatepass")
    return np.frombuffer(hashlib.blake2b(data, digest_size=8).digest(), "<u4")


@jax.jit
def _fold_in(key: jax.Array, words: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A step of a path that stands for several indices, because one trace runs for all of them."""

    field: str = dataclasses.field(metadata={"static": True})  # how messages show the step
    span: range = dataclasses.field(metadata={"static": True})  # the indices
    position: Any = dataclasses.field(compare=False)  # the traced position within `span`

    def __str__(self) -> str:
        return self.field


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MemberStep(TracedStep):
    """The step into an unnumbered stack, as under `vmap`. Its models share their blobs' names."""


@dataclasses.dataclass(frozen=True)
class BlockStep(TracedStep):
    """The step into a numbered stack that runs as a loop, as under `lax.scan`."""


class BlockIndex(str):
    """The step into one block of a numbered stack whose loop is unrolled, such as "3"."""


class KeyStream:
    """One `rng=` argument, and how often each layer beneath its receiver has drawn from it."""

    def __init__(self, key: jax.Array, path: KeyPath) -> None:
        self.key = key
        self.path = path  # the path of the module that was given `rng=`
        self.trace = get_opaque_trace_state()
        self.counts = collections.Counter[str]()
        self.log: list[str] = []  # the name of the layer behind each draw, in order

    def draw(self, path: KeyPath) -> jax.Array:
        """The next key for the layer at `path`.

        Inside a scan of three blocks, the path of a dropout layer stands for "0.drop", "1.drop"
        and "2.drop". We hash all three, and pick one at run time by the traced position. So each
        block gets the key that it would get in a plain list.
        """
        options = [step.span if isinstance(step, TracedStep) else (step,) for step in path]
        paths: Iterator[tuple[Hashable, ...]] = itertools.product(*options)
        names = [dotted(each) for each in paths]
        self.counts.update(names)
        self.log += names
        hashes: Any = np.stack([_hash(f"{name}#{self.counts[name]}") for name in names])
        traced_steps = [step for step in path if isinstance(step, TracedStep)]
        hashes = hashes.reshape(*(len(step.span) for step in traced_steps), 2)
        for step in traced_steps:
            hashes = take_row(hashes, step.position)
        return _fold_in(self.key, hashes)  # type: ignore[no-any-return]

    def rewind(self, draws: int) -> None:
        """Forget all draws but the first `draws`."""
        self.counts.subtract(self.log[draws:])
        del self.log[draws:]


@contextlib.contextmanager
def using_rng(draft: Draft, rng: Any) -> Iterator[None]:
    """Within the block, `rng` serves `next_key` in every layer. None changes nothing."""
    if rng is None:
        yield
        return
    draft.scope.streams.append(KeyStream(check_key(rng, "rng"), draft.path))
    try:
        yield
    finally:
        draft.scope.streams.pop()


def next_key(node: Node) -> jax.Array:
    if is_building():
        return jax.random.key(0)
    draft = node._draft
    name = draft.name() if draft else type(node).__name__
    if draft is None or (draft.scope.mode is Mode.EDIT and not draft.scope.streams):
        raise RuntimeError(
            f"{name} draws a random key outside a call, so no rng= reaches it. "
            "Run the method as ptn.stateful(Class.method)(model, ..., rng=key)."
        )
    if not draft.scope.streams:
        fix = "Pass rng=key."
        if draft.settings.training:
            fix = "Pass rng=key, or use model.eval() for inference."
        if not draft.path:
            fix += " If another model calls it, make it a field of that model."
        raise RuntimeError(f"{name} draws random numbers, but the call has no rng=. {fix}")
    stream: KeyStream = draft.scope.streams[-1]
    if stream.trace != get_opaque_trace_state():
        raise RuntimeError(
            f"{name} draws random numbers inside an inner JAX transform, where one draw would "
            "repeat. Pass a key in: transform(Block.step)(self.block, x, rng=self.next_key())."
        )
    # The path counts from the receiver of rng=, so a layer draws the same alone as in a parent.
    depth = len(stream.path)
    is_beneath = draft.path[:depth] == stream.path
    return stream.draw(draft.path[depth:] if is_beneath else ("..", *draft.path))
