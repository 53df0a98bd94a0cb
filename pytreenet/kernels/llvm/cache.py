"""Writing to a key-value cache, and attending to the part of it that is filled.

Every array is `(*batch, heads, time, size)`, and `lengths` has the shape of `batch`. A length
counts the tokens before the new ones. The time of each kernel follows from the lengths, and not
from the cache's capacity.
"""

import math
from collections.abc import Sequence

from pytreenet.kernels.llvm.attention_blocks import Heads, Matrix, copy_rows
from pytreenet.kernels.llvm.functions import (
    across_lanes,
    exp,
    maximum,
    sum_of_each,
    sum_of_lanes,
    total,
)
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, larger, ravel, round_up, smaller, where

_MOST_SUMS = 8  # So many vectors of the output are summed at once, in registers.


def append(
    p: Program, keys: Buffer, values: Buffer, new_keys: Buffer, new_values: Buffer, lengths: Buffer
) -> None:
    """Write the new keys and values in place. Those that do not fit are dropped."""
    time = len(keys.shape) - 2
    pairs = [
        (Heads(p.output(old.shape, old.dtype, reuse=old), time), Heads(new, time))
        for old, new in ((keys, new_keys), (values, new_values))
    ]
    capacity, count = keys.shape[time], new_keys.shape[time]
    # One task is enough for a copy, and it spares each new token the waking of a thread.
    with p.tasks(1, cycles=0), p.loops(*keys.shape[:time]) as head:
        first = _length_of(head, lengths)
        for stored, new in pairs:
            fitting = smaller(count, capacity - first)
            copy_rows(p, stored.of(head).below(first), new.of(head), fitting)


def attend_one_by_one(
    p: Program, queries: Buffer, keys: Buffer, values: Buffer, lengths: Buffer, *, scale: float
) -> None:
    """Causal attention for a few queries, each a task, with vectors along a head's size."""
    time = len(keys.shape) - 2
    q, k, v = Heads(queries, time), Heads(keys, time), Heads(values, time)
    output = Heads(p.output((*queries.shape[:-1], v.size)), time)
    group = q.batch[-1] // k.batch[-1]
    scores = p.private(round_up(k.length, p.width))
    cycles = math.prod(queries.shape[:-1]) * k.length * (k.size + v.size) / p.width
    with p.tasks(*q.batch, q.length, cycles=cycles) as (*head, number):
        seen = smaller(_length_of(head, lengths) + number + 1, k.length)
        key_head = (*head[:-1], head[-1] // group)
        top = _write_scores(p, scores, q.of(head).row(number), k.of(key_head), seen, scale)
        powers = p.variable()
        with p.loop(seen, step=p.width) as key:
            power = exp(scores.load(key) - top)
            scores.store(key, power)
            powers.value += power
        inverse = 1.0 / sum_of_lanes(powers.value)
        _write_sum(p, output.of(head).row(number), scores, v.of(key_head), seen, inverse)


def _length_of(head: Sequence[Int], lengths: Buffer) -> Int:
    """The length of the row that a head belongs to. It is never negative."""
    return larger(lengths.integer(ravel(head[:-1], lengths.shape)), 0)


def _write_scores(
    p: Program, scores: Buffer, query: Buffer, keys: Matrix, seen: Int, scale: float
) -> Vector:
    """Write the scores of the keys that are `seen`, padded with -inf. Give the highest."""
    columns = [(at, min(p.width, keys.columns - at)) for at in range(0, keys.columns, p.width)]
    parts = [query.load(at, count) * scale for at, count in columns]
    top = p.variable(-math.inf)
    with p.loop(seen, step=p.width) as first:
        products = []
        for lane in range(p.width):
            key = keys.row(smaller(first + lane, seen - 1))
            pairs = zip(parts, columns, strict=True)
            products.append(total([part * key.load(at, count) for part, (at, count) in pairs]))
        is_seen = p.vector(range(p.width)) < p.vector(seen - first)
        block = where(is_seen, sum_of_each(products), -math.inf)
        scores.store(first, block)
        top.value = maximum(block, top.value)
    return across_lanes(maximum, top.value)


def _write_sum(
    p: Program, output: Buffer, weights: Buffer, values: Matrix, seen: Int, factor: Vector
) -> None:
    """Write `factor` times the weighted sum of the values that are `seen`."""
    for start, length in p.blocks(values.columns, _MOST_SUMS * p.width):
        sums = {at: p.variable() for at in range(0, length, p.width)}
        with p.loop(seen) as key:
            weight, value = weights.broadcast(key), values.row(key).at(start)
            for at, running in sums.items():
                running.value += weight * value.load(at, length - at)
        for at, running in sums.items():
            output.store(start + at, running.value * factor, length - at)
