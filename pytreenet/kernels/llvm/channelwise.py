"""A bias or a batch norm, and perhaps an activation and a max pool, with nothing stored between.

    z = (x - mean) * scale + shift      scale = weight / sqrt(var + eps)
    y = pool(activation(z))             shift = bias - rest * scale

`rest` is what a batch's true mean has beyond `mean`. Any of the five parameters may be None.
The only activation that goes with a pool is the ReLU.

Let g be the gradient of z. Then `dbias = sum(g)` and `dweight = sum(g * normal)`, where `normal`
is x normalised. If the statistics are constants, `dx = g * scale`. If they are those of the n
pixels of x itself, `dx = (g - dbias / n - normal * dweight / n) * scale`, in a second pass.

These kernels run at the speed of memory, so they win by the passes that they leave out. Their
error is that of the same arithmetic in float32.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm import functions, pool
from pytreenet.kernels.llvm.activations import Activation, activate, pull_back
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.rows import Rows
from pytreenet.kernels.llvm.values import Int, Vector, where


class _Parameters(NamedTuple):
    weight: Buffer | None
    bias: Buffer | None
    mean: Buffer | None
    var: Buffer | None
    rest: Buffer | None


class _Affine:
    """The map from x to z. Making it adds a phase that fills its tables."""

    def __init__(self, p: Program, rows: Rows, given: _Parameters, eps: float) -> None:
        self._p, self._given, self._eps = p, given, eps
        self.is_norm = given.var is not None
        self._mean, self._scale, self._shift = rows.table(), rows.table(), rows.table()
        for channel, lanes in rows.each_channel():
            shift = self._read(given.bias, channel, lanes)
            if self.is_norm:
                scale = self._read(given.weight, channel, lanes, 1.0) * self.gain(channel, lanes)
                shift = self.rest(channel, lanes).intrinsic("fma", -scale, shift)
                rows.repeat(self._mean, channel, lanes, self._read(given.mean, channel, lanes))
                rows.repeat(self._scale, channel, lanes, scale)
            rows.repeat(self._shift, channel, lanes, shift)

    def _read(self, array: Buffer | None, channel: Int, lanes: int, absent: float = 0.0) -> Vector:
        return self._p.vector(absent) if array is None else array.load(channel, lanes)

    def gain(self, channel: Int, lanes: int) -> Vector:
        """`1 / sqrt(var + eps)`."""
        return 1.0 / functions.sqrt(self._read(self._given.var, channel, lanes) + self._eps)

    def rest(self, channel: Int, lanes: int) -> Vector:
        return self._read(self._given.rest, channel, lanes)

    def centred(self, x: Vector, column: Int, lanes: int) -> Vector:
        return x - self._mean.load(column, lanes)

    def scaled(self, value: Vector, column: Int, lanes: int) -> Vector:
        return value * self._scale.load(column, lanes) if self.is_norm else value

    def at(self, column: Int, lanes: int) -> Callable[[Vector], Vector]:
        """The map for one vector. Its rounding is fixed, so both passes find the same signs."""
        shift = self._shift.load(column, lanes)
        if not self.is_norm:
            return lambda x: x + shift
        mean, scale = self._mean.load(column, lanes), self._scale.load(column, lanes)
        return lambda x: (x - mean).intrinsic("fma", scale, shift)


def _needs_x(affine: _Affine, activation: Activation | None) -> bool:
    """Whether the gradient reads x. After a bias alone, y itself tells where a ReLU was open."""
    return affine.is_norm or activation not in (None, "relu")


def channelwise(
    p: Program,
    x: Buffer,
    *parameters: Buffer | None,
    eps: float,
    activation: Activation | None,
    g: Geometry | None,
    save: bool,
) -> None:
    """y. With a pool and `save`, also the winning taps, and for a norm the elements of x there."""
    rows = Rows(p, x)
    affine = _Affine(p, rows, _Parameters(*parameters), eps)
    if g is not None:
        _pooled(p, x, affine, activation == "relu", g, save)
        return
    y = p.output(x.shape, reuse=None if save and _needs_x(affine, activation) else x)
    with p.tasks(rows.tasks, cycles=6 * rows.vectors) as (task,):
        for _, row in rows.of_task(task):
            for column, lanes in rows.columns():
                z = affine.at(column, lanes)(x.load(row + column, lanes))
                y.store(row + column, activate(activation, z), lanes)


def _pooled(p: Program, x: Buffer, affine: _Affine, relu: bool, g: Geometry, save: bool) -> None:
    """A ReLU keeps values in order, so it can follow the pool. Where it gives 0, no tap wins."""
    y = p.output(pool.pooled_shape(x, g))
    winners = p.output(y.shape, pool.tap_dtype(g)) if save else None
    sources = p.output(y.shape) if save and affine.is_norm else None
    for spot in pool.spots(p, y, g.taps):
        z, source, tap = pool.window_maximum(p, g, x, spot, affine.at(spot.channel, spot.lanes))
        y.store(spot.offset, functions.relu(z) if relu else z, spot.lanes)
        if winners is not None:
            winners.store(spot.offset, where(z <= 0.0, g.taps, tap) if relu else tap, spot.lanes)
        if sources is not None:
            sources.store(spot.offset, source, spot.lanes)


class _Backward:
    """The steps of the gradient. `source` has dy's shape, and gives the activation's slope.

    It holds the element of x behind each element of y, or where `_needs_x` is false, y itself.
    """

    def __init__(
        self,
        p: Program,
        dy: Buffer,
        source: Buffer | None,
        given: _Parameters,
        eps: float,
        activation: Activation | None,
    ) -> None:
        self._p, self._dy, self._source, self._activation = p, dy, source, activation
        self._rows = rows = Rows(p, dy)
        self._affine = _Affine(p, rows, given, eps)
        self._sums, self._products = rows.partials(), rows.partials()
        self._slope, self._offset = rows.table(), rows.table()

    def _gated(self, offset: Int, column: Int, lanes: int) -> Vector:
        """g, which is dy times the activation's slope."""
        change = self._dy.load(offset, lanes)
        if self._source is None or self._activation is None:
            return change
        value = self._source.load(offset, lanes)
        if _needs_x(self._affine, self._activation):
            value = self._affine.at(column, lanes)(value)
        return pull_back(self._activation, value, change)

    def sum_rows(self, dx: Buffer | None) -> None:
        """Sum g and `g * (x - mean)` within each task. Given dx, write `g * scale` on the way."""
        rows, affine = self._rows, self._affine
        with self._p.tasks(rows.tasks, cycles=10 * rows.vectors) as (task,):
            sums, products = rows.zeroed(self._sums, task), rows.zeroed(self._products, task)
            for _, row in rows.of_task(task):
                for column, lanes in rows.columns():
                    change = self._gated(row + column, column, lanes)
                    if affine.is_norm and self._source is not None:
                        x = affine.centred(self._source.load(row + column, lanes), column, lanes)
                        products.store(column, products.load(column) + change * x)
                    sums.store(column, sums.load(column) + change)
                    if dx is not None:
                        dx.store(row + column, affine.scaled(change, column, lanes), lanes)

    def finish_sums(self, dweight: Buffer, dbias: Buffer, pixels: int | None) -> None:
        """Add up the tasks' sums. For statistics of so many `pixels`, also prepare `_dx`."""
        rows, affine = self._rows, self._affine
        for channel, lanes in rows.each_channel():
            total, weighted = rows.total(self._sums, channel, lanes), self._p.vector(0.0)
            gain, rest = affine.gain(channel, lanes), affine.rest(channel, lanes)
            if affine.is_norm:
                weighted = (rows.total(self._products, channel, lanes) - rest * total) * gain
            dbias.store(channel, total, lanes)
            dweight.store(channel, weighted, lanes)
            if pixels is not None:
                slope = weighted * gain / pixels
                rows.repeat(self._slope, channel, lanes, slope)
                rows.repeat(self._offset, channel, lanes, total / pixels - slope * rest)

    def _dx(self, change: Vector, x: Buffer | None, offset: Int, column: Int, lanes: int) -> Vector:
        """The gradient of x from that of z. x is given if the statistics are its own."""
        if x is not None:
            centred = self._affine.centred(x.load(offset, lanes), column, lanes)
            slope, constant = self._slope.load(column, lanes), self._offset.load(column, lanes)
            change = change - (centred * slope + constant)
        return self._affine.scaled(change, column, lanes)

    def write_rows(self, dx: Buffer) -> None:
        """The second pass of a batch norm that has no pool."""
        rows = self._rows
        with self._p.tasks(rows.tasks, cycles=10 * rows.vectors) as (task,):
            for _, row in rows.of_task(task):
                for column, lanes in rows.columns():
                    change = self._gated(row + column, column, lanes)
                    result = self._dx(change, self._source, row + column, column, lanes)
                    dx.store(row + column, result, lanes)

    def write_pixels(self, dx: Buffer, x: Buffer | None, winners: Buffer, g: Geometry) -> None:
        """The pass that takes the gradient back through a pool."""
        for spot in pool.spots(self._p, dx, math.prod(pool.overlap(g))):
            change = pool.pixel_gradient(self._p, g, self._dy, winners, spot)
            result = self._dx(change, x, spot.offset, spot.channel, spot.lanes)
            dx.store(spot.offset, result, spot.lanes)


def channelwise_gradient(
    p: Program,
    dy: Buffer,
    source: Buffer | None,
    *parameters: Buffer | None,
    eps: float,
    activation: Activation | None,
    with_dx: bool,
) -> None:
    """dweight, dbias and perhaps dx, where there is no pool. `_Backward` explains `source`."""
    given = _Parameters(*parameters)
    dweight, dbias = p.output(dy.shape[-1:]), p.output(dy.shape[-1:])
    # With no activation, y often goes into a residual sum, whose other branch needs the same dy.
    dx = p.output(dy.shape, reuse=dy if activation else source) if with_dx else None
    steps = _Backward(p, dy, source, given, eps, activation)
    if given.rest is None or dx is None:
        steps.sum_rows(dx)
        steps.finish_sums(dweight, dbias, pixels=None)
    else:
        steps.sum_rows(None)
        steps.finish_sums(dweight, dbias, pixels=math.prod(dy.shape[:-1]))
        steps.write_rows(dx)


def channelwise_pool_gradient(
    p: Program,
    dy: Buffer,
    source: Buffer | None,
    winners: Buffer,
    x: Buffer | None,
    *parameters: Buffer | None,
    eps: float,
    activation: Activation | None,
    g: Geometry,
) -> None:
    """dweight, dbias and dx through a pool. x is given if the statistics are its own.

    Only winners have a gradient, so the sums read nothing larger than the pooled image.
    """
    dweight, dbias = p.output(dy.shape[-1:]), p.output(dy.shape[-1:])
    dx = p.output((dy.shape[0], *g.size, dy.shape[-1]), reuse=x)
    steps = _Backward(p, dy, source, _Parameters(*parameters), eps, activation)
    steps.sum_rows(None)
    steps.finish_sums(dweight, dbias, pixels=None if x is None else math.prod(x.shape[:-1]))
    steps.write_pixels(dx, x, winners, g)
