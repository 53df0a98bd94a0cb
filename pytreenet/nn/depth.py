"""Deep models: blocks that compile once, and blocks that keep no activations."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pytreenet.core import walking
from pytreenet.core.arrays import describe, is_array, to_jax
from pytreenet.core.crossing import Crossing, Same, resolved
from pytreenet.core.drafts import Mode, Scope, draft_of, thaw
from pytreenet.core.meshes import gathered
from pytreenet.core.module import Module
from pytreenet.core.observing import observer_beneath
from pytreenet.core.parcels import Parcel, pack
from pytreenet.core.randomness import Turn
from pytreenet.core.static import Static
from pytreenet.core.unrolling import Rolled
from pytreenet.nn._stacked import Stacked

M = TypeVar("M", bound=Module)


def Remat(block: M, *, policy: Callable[..., bool] | None = None) -> M:
    """`block`, set to compute its activations again in the backward pass and not to keep them.

    It keeps its class, its names and its results. `policy` is one of `jax.checkpoint_policies`.

    >>> nn.Remat(nn.ReLU())
    ReLU() [remat]
    """
    if not isinstance(block, Module):
        raise TypeError(f"Remat takes a module, not {describe(block)}. Use jax.checkpoint on it.")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be one of jax.checkpoint_policies, not {policy!r}.")
    with Scope(Mode.EDIT) as scope:
        draft = draft_of(block := thaw(block, scope))
        draft.settings = draft.settings._replace(remat=Static(policy))
    return block


class Scan(Rolled, Stacked):
    """`n` blocks in a row under `lax.scan`, so that compile time does not grow with `n`.

    Give one block that `init` has not yet drawn and `n`, or a list of drawn ones, or a stack. Each
    block's output is the next one's first input, and any other inputs go to every block. It equals
    `nn.Sequential` of the blocks, down to its dropout masks and the names in its `state_dict`.
    `scan[i]` is a plain block, and `block` the stack.

    >>> model = nn.Scan(nn.Linear(4, 4, bias=False), 2).init(0)
    >>> model.block.weight.shape, list(model.state_dict())
    ((2, 4, 4), ['0.weight', '1.weight'])
    """

    _child = "block"

    block: Any

    def __init__(self, block: Module | Iterable[Module], n: int | None = None) -> None:
        self._ranks: dict[str, int] | None = None
        self._hold(block, n)

    def build(self, *args: Any, **kwargs: Any) -> None:
        self._build(args, kwargs)

    def _stacked(self) -> None:
        self._ranks = dict(self._ranks_now()[:1]) or None

    def _ranks_now(self) -> list[tuple[str, int]]:
        named = walking.by_name((path, x) for path, _, x in walking.leaves(self.block))
        return [(name, array.ndim) for name, array in named.items() if hasattr(array, "ndim")]

    def _turns(self) -> tuple[int, int]:
        """Each stack that this scan is a part of puts an axis before its own."""
        then = self._ranks or {}
        return next((max(n - then[k], 0) for k, n in self._ranks_now() if k in then), 0), self.n

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        loop = _Loop(self, lambda block, x: block(x, *args, **kwargs))
        if observer_beneath(draft_of(self)):
            output = loop.unrolled(input, self.n)
        else:
            try:
                output = loop.scanned(input, 0)
            except _CarryChanged:  # as under autocast, where only the first block gets float32
                output = loop.scanned(loop.unrolled(input, 1), 1)
        loop.finish()
        return output

    def extra_repr(self) -> str:
        return f"n={self.n}"


class _CarryChanged(ValueError):
    pass


class _Loop:
    """One call of a `Scan`: some blocks one by one, then the rest under `lax.scan`."""

    def __init__(self, scan: Scan, apply: Callable[[Any, Any], Any]) -> None:
        self.draft, self.n, self.apply = draft_of(scan), scan.n, apply
        self.crossing = Crossing(scan._checked())
        self.arrays = [gathered(array, 1) for array in self.crossing.arrays]
        self.runs: list[tuple[slice, Any]] = []  # some blocks, and what they wrote

    def unrolled(self, x: Any, count: int) -> Any:
        observer = observer_beneath(self.draft)
        columns = [list(array[:count]) for array in self.arrays]
        for index in range(count):
            arrays, path = [column[index] for column in columns], (*self.draft.path, str(index))
            x, written = self.crossing.run(arrays, path, self._step(x), observer)
            self.runs.append((slice(index, index + 1), written.map(lambda array: array[None])))
        return x

    def scanned(self, x: Any, start: int) -> Any:
        span, streams = range(start, self.n), self.draft.scope.streams
        if not span:
            return x
        draws = [len(stream.log) for stream in streams]

        def body(carry: Parcel, turn: Any) -> tuple[Parcel, Parcel]:
            path = (*self.draft.path, Turn("block", span, turn[0]))
            y, written = self.crossing.run(turn[1], path, self._step(carry.unpack()), None)
            if _types(after := _carried(y)) != _types(carry):
                for stream, count in zip(streams, draws, strict=True):
                    stream.rewind(count)
                raise _CarryChanged(
                    f"The block of {self.draft.name()} turns {describe(carry.unpack())} into "
                    f"{describe(y)}, but a scanned block must give what it takes, in structure, "
                    "shape, dtype and sharding. Put blocks that differ in nn.Sequential."
                )
            return after, written

        arrays = [array[start:] if start else array for array in self.arrays]
        carry, written = jax.lax.scan(body, _carried(x), (jnp.arange(len(span)), arrays))
        self.runs.append((slice(start, None), written.unpack()))
        return carry.unpack()

    def _step(self, x: Any) -> Callable[[Any], Any]:
        return lambda block: self.apply(block, x)

    def finish(self) -> None:
        def join(*parts: Any) -> Any:
            if len(parts) == 1 or (all(isinstance(p, Same) for p in parts) and len({*parts}) == 1):
                return parts[0]
            return jnp.concatenate(
                [
                    resolved(part, self.arrays)[rows] if isinstance(part, Same) else part
                    for part, (rows, _) in zip(parts, self.runs, strict=True)
                ]
            )

        self.crossing.finish(jax.tree.map(join, *(written for _, written in self.runs)))


def _carried(value: Any) -> Parcel:
    """With no weak type, which would make `lax.scan` trace the block a second time."""
    number = isinstance(value, int | float | complex)
    parcel = pack(to_jax(value, "The input") if number or is_array(value) else value)
    return Parcel(parcel.plan, (to_jax(array, "The input") for array in parcel.arrays))


def _types(parcel: Parcel) -> Any:
    def of(array: jax.Array) -> Any:
        kind = jax.typeof(array)
        return kind.shape, kind.dtype, tuple(kind.sharding.spec), kind.mat

    return parcel.plan, [*map(of, parcel.arrays)]
