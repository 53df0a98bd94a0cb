"""Attention and its gradients, a block of keys at a time, without ever holding all the scores.

With `s = scale * q @ k.T` after the masks, `top` a query's highest score and `p = exp(s - top)`:

    output = p @ v * inverse,  where inverse = 1 / sum(p)

The forward pass keeps a running `top`, and rescales its sums when that rises (Milakov and
Gimelshein, 2018; Dao et al., 2022). The gradients compute `p` again from the saved `top`. With
`g = d_output * inverse` and `d_s = p * (g @ v.T - sum(g * output))`, they are

    d_q = scale * d_s @ k,   d_k = scale * d_s.T @ q,   d_v = p.T @ g

This wins unless the queries are few, and most on long inputs. The error is about 1e-6 of the
largest value.
"""

import math
from collections.abc import Sequence

import numpy as np

from pytreenet.kernels.attention_jax import Options
from pytreenet.kernels.llvm.attention_blocks import (
    FEWEST_TASKS,
    SPARE_ROWS,
    Heads,
    Matrix,
    Plan,
    Range,
    add_rows,
    clear,
    copy_rows,
    copy_transposed,
    multiply_keys,
    scratch,
    sum_over_keys,
    three_heads,
    vectors_of,
    write_rows,
)
from pytreenet.kernels.llvm.attention_scores import Dropout, Scores, powers
from pytreenet.kernels.llvm.functions import has_nan, maximum, sum_of_lanes
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, Vector, ceil_div, ravel, unravel, where

_LOWEST = float(np.finfo(np.float32).min)


def attention(p: Program, *inputs: Buffer | None, options: Options) -> None:
    """From `(q, k, v, starts, salts, *masks)` to the output, `top` and `inverse`.

    If `q` packs all three, `k` and `v` are None. So are the two arrays of noise without dropout.
    """
    _Forward(p, inputs, options).write()


def attention_after(
    p: Program, q: Buffer, k: Buffer, v: Buffer, lengths: Buffer, *, options: Options
) -> None:
    """Causal `attention` for queries whose own keys follow `lengths` earlier ones, in each row."""
    _Forward(p, (q, k, v), options).write(lengths)


def attention_gradients(
    p: Program,
    output: Buffer,
    tops: Buffer,
    inverses: Buffer,
    d_output: Buffer,
    *inputs: Buffer | None,
    options: Options,
) -> None:
    """The gradient of each of `q`, `k` and `v` that is not None."""
    _Backward(p, inputs, options, (output, tops, inverses, d_output)).write()


class _Pass:
    """What the two kernels have in common. A name that ends in `_t` holds transposed panels."""

    def __init__(self, p: Program, inputs: Sequence[Buffer | None], options: Options) -> None:
        self.p, self.options = p, options
        self.arrays, self.noise, masks = (
            [each for each in group if each is not None]
            for group in (inputs[:3], inputs[3:5], inputs[5:])
        )
        self.q, self.k, self.v = three_heads(self.arrays, options.time)
        self.group = self.q.batch[-1] // self.k.batch[-1]
        self.gain = 1 / (1 - options.rate)
        self.plan = plan = Plan(p, self.q, self.k, options)
        self.scores = Scores(p, plan, masks, options)
        self.hides_keys = bool(masks) or options.causal
        self.queries = scratch(p, plan.span, self.q.size)
        self.queries_t = scratch(p, plan.panels * self.q.size, plan.panel)
        self.keys = scratch(p, plan.block + SPARE_ROWS, self.k.size)
        self.values = scratch(p, plan.block + SPARE_ROWS, self.v.size)

    def cycles(self, depth: int) -> int:
        """The cost of products whose inner sizes add up to `depth`, and of the softmax."""
        vectors = math.prod(self.q.batch) * ceil_div(self.q.length, self.p.width) * self.k.length
        return vectors * (depth + 16) // 2

    def row_of(self, head: Sequence[Int], query: Int) -> Int:
        """A query's place in an array that has one number for each."""
        return ravel((*head, query), (*self.q.batch, self.q.length))

    def transpose_panels(self, rows: Matrix, panels: Matrix, span: Range) -> None:
        """Lanes past the last query get whatever lies in `rows`. No other lane depends on them."""
        with self.plan.each_panel(span) as (panel, _):
            source = rows.below(panel * self.plan.panel)
            copy_transposed(self.p, panels.below(panel * rows.columns), source)

    def load_queries(self, head: Sequence[Int], span: Range) -> None:
        source = self.q.of(head).below(span.first)
        copy_rows(self.p, self.queries, source, span.count, lambda _: self.options.scale)
        self.transpose_panels(self.queries, self.queries_t, span)

    def load_block(self, head: Sequence[Int], keys: Range) -> None:
        key_head = (*head[:-1], head[-1] // self.group)
        for block, source in ((self.keys, self.k), (self.values, self.v)):
            copy_rows(self.p, block, source.of(key_head).below(keys.first), keys.count)
        if self.hides_keys:
            self.move_nans_to_keys(keys.count)

    def move_nans_to_keys(self, count: Int) -> None:
        """Set to zero each of the block's values that is not finite, and set its key to NaN.

        A hidden key has a weight of zero, but zero times NaN is NaN. From the key, the NaN reaches
        only the queries that see that key.
        """
        p = self.p
        with p.loop(count) as key:
            values, zero_if_finite = self.values.row(key), p.variable()
            for column, lanes in vectors_of(p, self.v.size):
                zero_if_finite.value += values.load(column, lanes) * 0.0
            with p.when(has_nan(zero_if_finite.value)):
                clear(self.values.below(key), 1)
                self.keys.row(key).store(0, p.vector(math.nan), 1)

    def compute_scores(self, head: Sequence[Int], panel: Int, queries: Range, keys: Range) -> None:
        queries_t = self.queries_t.below(panel * self.q.size)
        self.scores.compute(self.keys, queries_t, head, queries, keys)

    def dropout(self, head: Sequence[Int], queries: Range) -> Dropout | None:
        if not self.noise:
            return None
        row = self.row_of(head, queries.first)
        return Dropout(self.plan, self.noise, row, queries.count, self.options.rate)


class _Forward(_Pass):
    def __init__(self, p: Program, inputs: Sequence[Buffer | None], options: Options) -> None:
        super().__init__(p, inputs, options)
        batch, time, plan = self.q.batch, options.time, self.plan
        shape = (*batch[:time], self.q.length, *batch[time:], self.v.size)
        self.output = Heads(p.output(shape), time)
        self.saved_tops, self.saved_inverses = (p.output((*batch, plan.queries)) for _ in range(2))
        self.tops, self.sums = p.private(plan.span), p.private(plan.span)
        self.outputs = scratch(p, plan.panel, self.v.size)
        self.outputs_t = scratch(p, plan.panels * self.v.size, plan.panel)

    def write(self, lengths: Buffer | None = None) -> None:
        p, plan, cycles = self.p, self.plan, self.cycles(self.q.size + self.v.size)
        with p.tasks(*self.q.batch, plan.spans, cycles=cycles) as (*head, number):
            if lengths is not None:
                plan.earlier = lengths.integer(ravel(head[:-1], lengths.shape))
            span = plan.span_of(number)
            self.load_queries(head, span)
            clear(self.outputs_t, plan.panels * self.v.size)
            with p.loop(plan.span, step=p.width) as lane:
                self.tops.store(lane, p.vector(_LOWEST))
                self.sums.store(lane, p.vector(0.0))
            with plan.each_block(span) as block:
                self.load_block(head, block)
                with (
                    plan.each_panel(span) as (panel, queries),
                    plan.if_seen(block, queries) as keys,
                ):
                    self.compute_scores(head, panel, queries, keys)
                    self.add_block(panel, keys, self.dropout(head, queries))
            with plan.each_panel(span) as (panel, queries):
                self.store_panel(head, panel, queries)

    def add_block(self, panel: Int, keys: Range, dropout: Dropout | None) -> None:
        """Turn the scores into powers, and add them and their weighted values to a panel's sums."""
        p, scores = self.p, self.scores.matrix
        tops = self.raise_tops(panel, keys)
        sums = {lane: p.variable() for lane in self.plan.lanes}
        with p.loop(keys.count) as key:
            row = scores.row(key)
            weights = powers([row.load(lane) - tops[lane] for lane in sums])
            for (lane, running), weight in zip(sums.items(), weights, strict=True):
                running.value += weight
                if dropout:
                    weight = where(dropout.keeps(keys.first + key, lane), weight, 0.0)
                row.store(lane, weight)
        earlier = self.sums.at(panel * self.plan.panel)
        for lane, running in sums.items():
            earlier.store(lane, earlier.load(lane) + running.value)
        sum_over_keys(p, self.outputs_t.below(panel * self.v.size), self.values, scores, keys.count)

    def raise_tops(self, panel: Int, keys: Range) -> dict[int, Vector]:
        """Each query's highest score so far. The earlier sums are rescaled to that score."""
        p, lanes = self.p, self.plan.lanes
        tops, sums = (each.at(panel * self.plan.panel) for each in (self.tops, self.sums))
        highest = {lane: p.variable(tops.load(lane)) for lane in lanes}
        with p.loop(keys.count) as key:
            for lane, running in highest.items():
                running.value = maximum(self.scores.matrix.row(key).load(lane), running.value)
        if self.plan.blocks > 1:
            rises = [tops.load(lane) - highest[lane].value for lane in lanes]
            factors = dict(zip(lanes, powers(rises), strict=True))
            for lane in lanes:
                sums.store(lane, sums.load(lane) * factors[lane])
            with p.loop(self.v.size) as feature:
                row = self.outputs_t.row(panel * self.v.size + feature)
                for lane in lanes:
                    row.store(lane, row.load(lane) * factors[lane])
        for lane in lanes:
            tops.store(lane, highest[lane].value)
        return {lane: highest[lane].value for lane in lanes}

    def store_panel(self, head: Sequence[Int], panel: Int, queries: Range) -> None:
        p, row = self.p, self.row_of(head, queries.first)
        tops, sums = (each.at(panel * self.plan.panel) for each in (self.tops, self.sums))
        for lane in self.plan.lanes:
            # A query that sees a key has exp(0) in its sum, so the floor changes only a zero.
            inverse = 1.0 / maximum(1.0, sums.load(lane))
            sums.store(lane, inverse * self.gain)
            self.saved_inverses.store(row + lane, inverse, queries.count - lane)
            self.saved_tops.store(row + lane, tops.load(lane), queries.count - lane)
        copy_transposed(p, self.outputs, self.outputs_t.below(panel * self.v.size))
        target = self.output.of(head).below(queries.first)
        copy_rows(p, target, self.outputs, queries.count, sums.broadcast)


class _Backward(_Pass):
    """A task sums the gradients of one key head over the spans of all its query heads.

    With few key heads, the spans are dealt out to several `parts`, which a second phase adds up.
    """

    def __init__(
        self,
        p: Program,
        inputs: Sequence[Buffer | None],
        options: Options,
        given: Sequence[Buffer],
    ) -> None:
        super().__init__(p, inputs, options)
        plan, time = self.plan, options.time
        output, self.saved_tops, self.saved_inverses, d_output = given
        self.output, self.d_output = Heads(output, time), Heads(d_output, time)
        self.d_q, *self.d_kv = three_heads([p.output(each.shape) for each in self.arrays], time)
        self.parts = min(self.group * plan.spans, ceil_div(FEWEST_TASKS, math.prod(self.k.batch)))
        if self.parts > 1:
            shape = (self.parts, *self.k.batch, plan.keys)
            self.sums_of_parts = [
                Heads(p.shared(*shape, x.size), len(shape) - 1) for x in self.d_kv
            ]

        self.changes = scratch(p, plan.span, self.v.size)  # This is g in the algebra above.
        self.changes_t = scratch(p, plan.panels * self.v.size, plan.panel)
        self.means = p.private(plan.span)  # This holds `sum(g * output)` for each query.
        self.d_scores = scratch(p, plan.block + SPARE_ROWS, plan.panel)
        self.d_queries = scratch(p, plan.panel, self.q.size)
        self.d_queries_t = scratch(p, plan.panels * self.q.size, plan.panel)
        self.d_block = [scratch(p, plan.block + SPARE_ROWS, x.size) for x in self.d_kv]

    def write(self) -> None:
        p, plan, cycles = self.p, self.plan, self.cycles(3 * self.q.size + 2 * self.v.size)
        with p.tasks(*self.k.batch, self.parts, cycles=cycles) as (*key_head, part):
            for totals in self.totals(key_head, part):
                write_rows(p, totals, plan.keys, lambda *_: p.vector(0.0))
            with p.loop(self.group * plan.spans, start=part, step=self.parts) as unit:
                member, number = unravel(unit, (self.group, plan.spans))
                head = (*key_head[:-1], key_head[-1] * self.group + member)
                self.add_span(head, plan.span_of(number), self.totals(key_head, part))
        if self.parts > 1:
            self.add_up_parts()

    def totals(self, key_head: Sequence[Int], part: Int) -> list[Matrix]:
        """Where a task sums the gradients of its keys and values."""
        if self.parts == 1:
            return [result.of(key_head) for result in self.d_kv]
        return [sums.of((part, *key_head)) for sums in self.sums_of_parts]

    def add_span(self, head: Sequence[Int], span: Range, totals: Sequence[Matrix]) -> None:
        """Store the gradients of a span's queries, and add its share to those of the keys."""
        p, plan = self.p, self.plan
        self.load_queries(head, span)
        self.load_changes(head, span)
        clear(self.d_queries_t, plan.panels * self.q.size)
        with plan.each_block(span) as block:
            self.load_block(head, block)
            for sums in self.d_block:
                clear(sums, plan.block + SPARE_ROWS)
            with plan.each_panel(span) as (panel, queries), plan.if_seen(block, queries) as keys:
                self.add_panel(head, panel, queries, keys)
            for total, sums in zip(totals, self.d_block, strict=True):
                add_rows(p, total.below(block.first), [total.below(block.first), sums], block.count)
        with plan.each_panel(span) as (panel, queries):
            copy_transposed(p, self.d_queries, self.d_queries_t.below(panel * self.q.size))
            target = self.d_q.of(head).below(queries.first)
            copy_rows(p, target, self.d_queries, queries.count, lambda _: self.options.scale)

    def load_changes(self, head: Sequence[Int], span: Range) -> None:
        p, inverses = self.p, self.saved_inverses.at(self.row_of(head, span.first))
        output, d_output = (x.of(head).below(span.first) for x in (self.output, self.d_output))
        with p.loop(span.count) as query:
            inverse, mean = inverses.broadcast(query), p.variable()
            for column, count in vectors_of(p, self.v.size):
                change = d_output.row(query).load(column, count) * inverse
                mean.value += change * output.row(query).load(column, count)
                self.changes.row(query).store(column, change * self.gain)
            self.means.store(query, sum_of_lanes(mean.value), 1)
        self.transpose_panels(self.changes, self.changes_t, span)

    def add_panel(self, head: Sequence[Int], panel: Int, queries: Range, keys: Range) -> None:
        """The five products of a block of keys with a panel of queries."""
        p, first = self.p, panel * self.plan.panel
        self.compute_scores(head, panel, queries, keys)
        changes_t = self.changes_t.below(panel * self.v.size)
        multiply_keys(p, self.d_scores, self.values, changes_t, keys.count, self.v.size)
        self.differentiate_softmax(head, panel, queries, keys)
        if self.options.causal:  # A tile's spare rows may be keys that a later panel sees.
            for matrix in (self.scores.matrix, self.d_scores):
                clear(matrix.below(keys.count), SPARE_ROWS)
        d_keys, d_values = self.d_block
        sizes = keys.count, queries.count
        multiply_keys(p, d_values, self.scores.matrix, self.changes.below(first), *sizes, add=True)
        multiply_keys(p, d_keys, self.d_scores, self.queries.below(first), *sizes, add=True)
        d_queries_t = self.d_queries_t.below(panel * self.q.size)
        sum_over_keys(p, d_queries_t, self.keys, self.d_scores, keys.count)

    def differentiate_softmax(
        self, head: Sequence[Int], panel: Int, queries: Range, keys: Range
    ) -> None:
        """Turn the scores into `p`, and `g @ v.T` into `d_s`, in place."""
        p, lanes, dropout = self.p, self.plan.lanes, self.dropout(head, queries)
        saved_tops = self.saved_tops.at(self.row_of(head, queries.first))
        tops = {lane: saved_tops.load(lane, queries.count - lane) for lane in lanes}
        means = self.means.at(panel * self.plan.panel)
        with p.loop(keys.count) as key:
            scores, d_scores = self.scores.matrix.row(key), self.d_scores.row(key)
            weights = powers([scores.load(lane) - tops[lane] for lane in lanes])
            for lane, weight in zip(lanes, weights, strict=True):
                kept = dropout.keeps(keys.first + key, lane) if dropout else True
                d_weight = where(kept, d_scores.load(lane), 0.0)
                d_scores.store(lane, weight * (d_weight - means.load(lane)))
                scores.store(lane, where(kept, weight, 0.0))

    def add_up_parts(self) -> None:
        p, plan = self.p, self.plan
        rows = self.parts * math.prod(self.k.batch) * plan.keys
        cycles = rows * (self.k.size + self.v.size) // p.width
        with p.tasks(*self.k.batch, plan.blocks, cycles=cycles) as (*head, number):
            keys = plan.block_of(number)
            for total, sums in zip(self.d_kv, self.sums_of_parts, strict=True):
                parts = [sums.of((part, *head)).below(keys.first) for part in range(self.parts)]
                add_rows(p, total.of(head).below(keys.first), parts, keys.count)
