"""The compiled form of "taps": `y[p, o] = sum(x[p shifted by t, i] * w[t, i, o])`, lane by lane.

Vectors lie across the groups, so they are full however few channels a group has. It wins on
depthwise convolutions with a small multiplier, and on small groups as in ResNeXt. Neighbouring
results along the last axis are summed together in registers, so that a vector of the input is
loaded once for a whole row of taps. The error is that of direct arithmetic, in which the padding
counts as zeros.

`depthwise_plan.py` explains phases, pieces, windows and planes.
"""

import math
from collections.abc import Iterator, Sequence

from jax import Array

from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry, taps_first, taps_last
from pytreenet.kernels.llvm.conv.depthwise_plan import (
    Lanes,
    Plan,
    Span,
    Window,
    backward_axes,
    forward_axes,
)
from pytreenet.kernels.llvm.functions import total
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.llvm.tiles import transpose, transposed_quads
from pytreenet.kernels.llvm.values import (
    Int,
    Variable,
    Vector,
    ceil_div,
    equal,
    ravel,
    smaller,
    unravel,
)

_SUMS_IN_FLIGHT = 8  # It takes this many independent sums to keep both multipliers busy.
_WEIGHT_TASKS = 16  # About so many tasks share a weight gradient, each with its own partial sums.


def applies(role: str, problem: Problem) -> bool:
    """Whether a group's channels fit in a vector."""
    return max(problem.inputs, problem.outputs) <= problem.lanes


def wins(role: str, problem: Problem) -> bool:
    """Whether a vector holds several groups, where the direct kernel holds only one group."""
    results = problem.inputs if role == "input_grad" else problem.outputs
    return min(problem.geometry.groups, problem.lanes // results) > 1


def forward(x: Array, w: Array, g: Geometry, target: Target) -> Array:
    y: Array = launch(_depthwise, target, x, taps_last(w), g=g, backward=False)[0]
    return y


def input_grad(y: Array, w: Array, g: Geometry, target: Target) -> Array:
    x: Array = launch(_depthwise, target, y, taps_last(w), g=g, backward=True)[0]
    return x


def weight_grad(x: Array, y: Array, g: Geometry, target: Target) -> Array:
    w: Array = launch(_depthwise_weight_grad, target, x, y, g=g)[0]
    return taps_first(w)


def _depthwise(p: Program, source: Buffer, w: Buffer, *, g: Geometry, backward: bool) -> None:
    """y from x, or with `backward`, the gradient of x from that of y."""
    inputs, outputs = w.shape[1], w.shape[0] // g.groups
    axes = backward_axes(g) if backward else forward_axes(g)
    sources, results = (outputs, inputs) if backward else (inputs, outputs)
    lanes = Lanes(g.groups, sources, results, p.width)
    plan = Plan(p, axes, lanes, batch=source.shape[0])
    result = p.output((plan.batch, *(axis.result for axis in axes), g.groups * lanes.results))
    weights = _packed_weights(plan, w, backward)
    window = Window(plan, plan.reach, [axis.source_step for axis in axes], lanes)

    tasks = plan.batch, plan.channel_blocks, *plan.pieces
    with p.tasks(*tasks, cycles=plan.cycles) as (image, block, *position):
        for spans in plan.phases(position):
            window.fill(source, image, block, [span.source for span in spans])
            for slot, vector in plan.vectors_of(block):
                with (
                    p.loops(*(span.count for span in spans[:-1])) as row,
                    p.loop(spans[-1].count, step=plan.tile) as column,
                ):
                    corner = [*row, column]
                    sums = _tile(plan, spans, corner, window, slot, weights, vector)
                    _store_tile(plan, spans, corner, sums, result, image, vector)


def _packed_weights(plan: Plan, w: Buffer, backward: bool) -> Buffer:
    """A phase that turns PyTorch's layout into `(vector, plane, *kernel, lane)`."""
    p, lanes, taps = plan.p, plan.lanes, math.prod(w.shape[2:])
    packed = p.shared(lanes.vectors, lanes.sources, *w.shape[2:], p.width)
    of_output, of_group = w.shape[1] * taps, w.size // lanes.groups
    lane_step, plane_step = (taps, of_output) if backward else (of_output, taps)
    with p.tasks(plan.channel_blocks, cycles=w.size) as (block,):
        for _, vector in plan.vectors_of(block):
            for group, groups in plan.groups_of(vector):
                starts = [
                    number * of_group + channel * lane_step
                    for number in range(groups)
                    for channel in range(lanes.results)
                ]
                with p.loop(lanes.sources) as plane:
                    source = w.at(group * of_group + plane * plane_step)
                    target = packed.at((vector * lanes.sources + plane) * taps * p.width)
                    for tap, count in p.blocks(taps, 4):
                        values = transposed_quads(p, source.at(tap), starts, count)
                        for t, value in enumerate(values):
                            target.store((tap + t) * p.width, value)
    return packed


def _tile(
    plan: Plan,
    spans: Sequence[Span],
    corner: Sequence[Int],
    window: Window,
    slot: Int,
    weights: Buffer,
    vector: Int,
) -> list[Vector]:
    """The `plan.tile` results that start at `corner` of the piece."""
    p, last = plan.p, plan.axes[-1]
    sums = [p.variable() for _ in range(plan.tile)]
    # The number of taps along the last axis is a constant of the code. It has two values at most.
    for length in sorted(set(last.taps) - {0}):
        with (
            p.when(equal(spans[-1].taps, length)),
            p.loops(*(span.taps for span in spans[:-1]), plan.lanes.sources) as (*row, plane),
        ):
            for first, run in p.blocks(length, plan.run):
                steps = list(zip(plan.axes, spans, corner, [*row, first], strict=True))
                tap = [span.first_tap + t * axis.tap_step for axis, span, _, t in steps]
                taps = weights.at(ravel([vector, plane, *tap, 0], weights.shape))
                factors = [taps.load(t * last.tap_step * p.width) for t in range(run)]
                source = window.at(slot, [q * axis.stride + t for axis, _, q, t in steps])
                source = source.at(plane * p.width)
                for value, q, t in _slide(source, window.pixel, plan.tile, run, last.stride):
                    _add_product(sums[q], value, factors[t])
    return [running.value for running in sums]


def _slide(
    source: Buffer, pixel: int, count: int, run: int, stride: int
) -> Iterator[tuple[Vector, int, int]]:
    """`(source[stride * q + t], q, t)` for `count` results and `run` taps.

    Each vector is loaded once. With 2 results, 3 taps and stride 1, `source[1]` is given both as
    tap 1 of result 0 and as tap 0 of result 1.
    """
    for column in range((count - 1) * stride + run):
        readers = [q for q in range(count) if 0 <= column - q * stride < run]
        if readers:
            value = source.load(column * pixel)
            for q in readers:
                yield value, q, column - q * stride


def _add_product(running: Variable[Vector], first: Vector, second: Vector) -> None:
    running.value = first.intrinsic("fma", second, running.value)


def _store_tile(
    plan: Plan,
    spans: Sequence[Span],
    corner: Sequence[Int],
    sums: Sequence[Vector],
    result: Buffer,
    image: Int,
    vector: Int,
) -> None:
    last, each = plan.axes[-1], plan.lanes.results
    steps = zip(plan.axes, spans, corner, strict=True)
    pixel = [span.result + q * axis.result_step for axis, span, q in steps]
    shortest = min(_tile_lengths(plan))
    left = spans[-1].count - corner[-1]
    for group, groups in plan.groups_of(vector):
        target = result.at(ravel([image, *pixel, group * each], result.shape))
        for q, value in enumerate(sums):
            with plan.p.when(q < shortest or q < left):
                target.store(q * last.result_step * result.shape[-1], value, groups * each)


def _tile_lengths(plan: Plan) -> set[int]:
    """How many results a tile can have: the last tile of a phase may be short."""
    last = plan.axes[-1]
    counts = last.count, last.result // last.result_step
    return {plan.tile, *(count % plan.tile for count in counts)} - {0}


def _depthwise_weight_grad(p: Program, x: Buffer, y: Buffer, *, g: Geometry) -> None:
    """`w[t, i, o] = sum(x[p shifted by t, i] * y[p, o])`, over the pixels of all images."""
    inputs, outputs = x.shape[-1] // g.groups, y.shape[-1] // g.groups
    axes, lanes = forward_axes(g), Lanes(g.groups, inputs, outputs, p.width)
    plan = Plan(p, axes, lanes, batch=x.shape[0])
    of_x = Window(plan, plan.reach, [axis.source_step for axis in axes], lanes)
    of_y = Window(plan, plan.piece, [axis.result_step for axis in axes], lanes.of_results())

    # Each task sums a share of the pieces, for one block of channels.
    pieces = plan.batch * math.prod(plan.pieces)
    share = ceil_div(pieces, ceil_div(_WEIGHT_TASKS, plan.channel_blocks))
    parts = p.shared(ceil_div(pieces, share), lanes.vectors, inputs, *g.kernel, p.width)
    one_vector = math.prod(parts.shape[2:])
    with p.tasks(parts.shape[0], plan.channel_blocks, cycles=plan.cycles) as (part, block):
        own = parts.at(part * lanes.vectors * one_vector)
        for _, vector in plan.vectors_of(block):
            own.fill(vector * one_vector, one_vector)
        with p.loop(smaller(pieces, (part + 1) * share), part * share) as piece:
            image, *position = unravel(piece, (plan.batch, *plan.pieces))
            for spans in plan.phases(position):
                of_x.fill(x, image, block, [span.source for span in spans])
                of_y.fill(y, image, block, [span.result for span in spans])
                for slot, vector in plan.vectors_of(block):
                    with p.loops(*g.kernel[:-1], inputs) as (*row, plane):
                        for first, run in p.blocks(g.kernel[-1], plan.run):
                            tap = [*row, first]
                            sums = _tap_sums(plan, spans, of_x, of_y, slot, plane, tap, run)
                            target = own.at(ravel([vector, plane, *tap, 0], parts.shape[1:]))
                            for t, value in enumerate(sums):
                                target.store(t * p.width, target.load(t * p.width) + value)
    _add_parts(plan, parts, p.output((y.shape[-1], inputs, *g.kernel)))


def _tap_sums(
    plan: Plan,
    spans: Sequence[Span],
    of_x: Window,
    of_y: Window,
    slot: Int,
    plane: Int,
    tap: Sequence[Int],
    run: int,
) -> list[Vector]:
    """What a piece adds to the gradients of `run` taps, from `tap` on along the last axis."""
    p, stride = plan.p, plan.axes[-1].stride
    # A short run is summed in several copies, which neighbouring pixels add to in turn.
    copies = min(ceil_div(_SUMS_IN_FLIGHT, run), (p.registers - 1) // run - 1, plan.tile)
    sums = [[p.variable() for _ in range(copies)] for _ in range(run)]
    with (
        p.loops(*(span.count for span in spans[:-1])) as row,
        p.loop(spans[-1].count, step=plan.tile) as column,
    ):
        steps = zip(plan.axes, [*row, column], tap, strict=True)
        source = of_x.at(slot, [q * axis.stride + t for axis, q, t in steps]).at(plane * p.width)
        changes = of_y.at(slot, [*row, column])
        # A short tile has code of its own, since a zero of y times an infinite x would give NaN.
        lengths = sorted(_tile_lengths(plan))
        left = smaller(plan.tile, spans[-1].count - column)
        for length in lengths:
            with p.when(len(lengths) == 1 or equal(left, length)):
                factors: list[Vector] = []
                for value, q, t in _slide(source, of_x.pixel, length, run, stride):
                    if t == 0:
                        factors.append(changes.load(q * p.width))
                    _add_product(sums[t][q % copies], value, factors[q])
    return [total([running.value for running in of_tap]) for of_tap in sums]


def _add_parts(plan: Plan, parts: Buffer, w: Buffer) -> None:
    """A phase that adds up `(part, vector, plane, *kernel, lane)` into PyTorch's layout."""
    p, each = plan.p, plan.lanes.results
    rows = math.prod(w.shape[1:])
    added = p.private(rows, p.width)
    with p.tasks(plan.channel_blocks, cycles=parts.size / 4 + w.size) as (block,):
        for _, vector in plan.vectors_of(block):
            with p.loop(rows) as row:
                running = p.variable()
                with p.loop(parts.shape[0]) as part:
                    place = (part * plan.lanes.vectors + vector) * rows + row
                    running.value += parts.load(place * p.width)
                added.store(row * p.width, running.value)
            for group, groups in plan.groups_of(vector):
                target = w.at(group * each * rows)
                transpose(p, target, rows, added, p.width, (rows, groups * each))
