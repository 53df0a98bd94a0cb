"""The scores of a block of keys for a panel of queries: their masks, powers and dropout."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pytreenet.kernels.attention_jax import HASH_FACTORS, POSITION_STEP, Options
from pytreenet.kernels.llvm.attention_blocks import (
    SPARE_ROWS,
    Matrix,
    Plan,
    Range,
    copy_transposed,
    multiply_keys,
    scratch,
)
from pytreenet.kernels.llvm.functions import maximum
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Condition, Int, Vector, larger, ravel, smaller, where

# Adding this to a small float32 rounds it to an integer n, and leaves n + 127 in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127

_LOG2_E = 1 / math.log(2)

# These are the factors of f^5 down to f, in a polynomial within 2e-7 of 2^f - 1 for |f| <= 1/2.
_POWER_TERMS = 0.00132647273, 0.00967151305, 0.0555073375, 0.240222421, 0.693146978


class Scores:
    """`matrix` has a row for each key of a block, and a column for each query of a panel."""

    def __init__(self, p: Program, plan: Plan, masks: Sequence[Buffer], options: Options) -> None:
        self._p, self._plan, self._masks, self._options = p, plan, masks, options
        self.matrix = scratch(p, plan.block + SPARE_ROWS, plan.panel)
        if any(min(mask.shape[-2:]) > 1 for mask in masks):
            self._mask_rows = scratch(p, plan.panel, plan.block)
            self._mask_columns = scratch(p, plan.block, plan.panel)

    def compute(
        self, block: Matrix, panel: Matrix, head: Sequence[Int], queries: Range, keys: Range
    ) -> None:
        """Set the scores to `block @ panel`, and apply every mask."""
        multiply_keys(self._p, self.matrix, block, panel, keys.count, block.columns)
        for mask in self._masks:
            self._apply(mask, head, queries, keys)
        if self._options.causal:
            self._hide_future(queries, keys)

    def _apply(self, mask: Buffer, head: Sequence[Int], queries: Range, keys: Range) -> None:
        entries = self._entries(mask, head, queries, keys)
        with self._p.loop(keys.count) as key:
            row = self.matrix.row(key)
            for lane in self._plan.lanes:
                score, entry = row.load(lane), entries(key, lane)
                if mask.dtype == bool:
                    row.store(lane, where(entry > 0, score, -math.inf))
                else:  # A key that -inf hides stays hidden if its score is NaN or infinite.
                    row.store(lane, where(entry.equals(-math.inf), entry, score + entry))

    def _entries(
        self, mask: Buffer, head: Sequence[Int], queries: Range, keys: Range
    ) -> Callable[[Int, int], Vector]:
        """A function from a key of the block and a lane of the panel to the mask's vector."""
        p, (rows, columns) = self._p, mask.shape[-2:]
        position = zip((*head, queries.first, keys.first), mask.shape, strict=True)
        corner = mask.at(ravel([index if size > 1 else 0 for index, size in position], mask.shape))
        if rows == 1:
            return lambda key, lane: corner.broadcast(key if columns > 1 else 0)
        if columns == 1:
            return lambda key, lane: corner.load(lane, queries.count - lane)
        with p.loop(queries.count) as query:
            p.copy(self._mask_rows.row(query), corner.at(query * columns), keys.count)
        copy_transposed(p, self._mask_columns, self._mask_rows)
        return lambda key, lane: self._mask_columns.row(key).load(lane)

    def _hide_future(self, queries: Range, keys: Range) -> None:
        p = self._p
        # The panel's first query sees up to this key.
        own_key = self._plan.earlier + queries.first - keys.first
        stop = smaller(keys.count, self._plan.keys - self._options.open_keys - keys.first)
        with p.loop(stop, start=larger(0, own_key + 1)) as key:
            row, first_to_see = self.matrix.row(key), p.vector(key - own_key)
            for lane in self._plan.lanes:
                hidden = p.vector(range(lane, lane + p.width)) < first_to_see
                row.store(lane, where(hidden, -math.inf, row.load(lane)))


def powers(exponents: Sequence[Vector]) -> list[Vector]:
    """`e^x` for each `x <= 0`, in fewer steps than `functions.exp`. It is exactly 0 below -87.7.

    It is `2^n * 2^f`, where `x / ln 2 = n + f`. Each step waits for the step before it, so the
    vectors take their steps in turn.
    """
    exponents = [maximum(-88.0, x) for x in exponents]
    rounded = [x.intrinsic("fma", _LOG2_E, _ROUNDER) for x in exponents]
    pairs = zip(exponents, rounded, strict=True)
    fractions = [x.intrinsic("fma", _LOG2_E, _ROUNDER - n) for x, n in pairs]
    series = [f * _POWER_TERMS[0] + _POWER_TERMS[1] for f in fractions]
    for term in (*_POWER_TERMS[2:], 1.0):
        series = [partial * f + term for partial, f in zip(series, fractions, strict=True)]
    return [value * _power_of_two(n) for value, n in zip(series, rounded, strict=True)]


def _power_of_two(rounded: Vector) -> Vector:
    """`2^n`, from `n + _ROUNDER`."""
    code = rounded.code
    bits = code.let(f"shl {code.integers} {_words(rounded)}, splat (i32 23)")
    return Vector(code, code.let(f"bitcast {code.integers} {bits} to {code.vector}"))


class Dropout:
    """Which weights of a panel are kept. The noise's words come in the bits of float32."""

    def __init__(self, plan: Plan, noise: Sequence[Buffer], row: Int, count: Int, rate: float):
        self._code, self._threshold = noise[0].code, int(np.uint32(rate * 2**32))
        self._starts, self._salts = (
            {lane: _words(each.load(row + lane, count - lane)) for lane in plan.lanes}
            for each in noise
        )

    def keeps(self, key: Int, lane: int) -> Condition:
        code = self._code
        step = code.splat("i32", code.let(f"trunc i64 {key * POSITION_STEP} to i32"))
        bits = self._scramble(self._apply("add", self._starts[lane], step))
        bits = self._scramble(self._apply("xor", bits, self._salts[lane]))
        return Condition(code, self._apply("icmp uge", bits, self._threshold), code.mask)

    def _scramble(self, x: str) -> str:
        for shift, factor in zip((16, 13), HASH_FACTORS, strict=True):
            x = self._apply("mul", self._apply("xor", x, self._apply("lshr", x, shift)), factor)
        return self._apply("xor", x, self._apply("lshr", x, 16))

    def _apply(self, operation: str, first: str, second: str | int) -> str:
        operand = second if isinstance(second, str) else f"splat (i32 {second})"
        return self._code.let(f"{operation} {self._code.integers} {first}, {operand}")


def _words(x: Vector) -> str:
    return x.code.let(f"bitcast {x.code.vector} {x.name} to {x.code.integers}")
