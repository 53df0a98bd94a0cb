"""A large convolution with one tap, as the matrix products of a dense layer over its pixels.

With a stride, the products read only the pixels under the windows, and copy no smaller image.
"""

import math
from dataclasses import replace

from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm import products
from pytreenet.kernels.llvm.conv import weights
from pytreenet.kernels.llvm.matrices import Lines, Matrix
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.products import Ending
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.values import Int, ravel, unravel

_FEWEST_CHANNELS = 64
_LEAST_WORK = 2**25


def suits(g: Geometry, batch: int, inputs: int, outputs: int) -> bool:
    """Whether the convolution is such a product, and large enough to be faster as one."""
    is_product = g.taps == g.groups == 1 and all(edges == (0, 0) for edges in g.padding)
    work = batch * math.prod(g.out) * inputs * outputs
    return is_product and min(inputs, outputs) >= _FEWEST_CHANNELS and work >= _LEAST_WORK


def convolve(p: Program, source: Buffer, w: Buffer, *, g: Geometry, backward: bool) -> None:
    """The forward pass of x, or with `backward` the input gradient of y."""
    (outputs, inputs, *_), batch = w.shape, source.shape[0]
    w, pixels = replace(w, shape=(outputs, inputs)), _pixels_under_windows(g, batch)
    if not backward:
        y = p.output((batch, *g.out, outputs))
        products.multiply(p, y, Matrix(source, chosen=pixels), Matrix(w, transposed=True), Ending())
        return
    dx = p.output((batch, *g.size, inputs))
    if pixels is not None:
        row = g.size[-1] * inputs
        with p.tasks(dx.size // row, cycles=4 * dx.size / p.width) as (task,):
            dx.fill(task * row, row)
    products.multiply(p, dx, Matrix(source), Matrix(w), Ending(), into=pixels)


def correlate(p: Program, x: Buffer, y: Buffer, *, g: Geometry) -> None:
    """The gradient of the weights, in PyTorch's layout."""
    gradient = weights.gradient_output(p, x, y, g)
    pixels = Matrix(x, chosen=_pixels_under_windows(g, x.shape[0]))
    products.multiply(p, gradient, Matrix(y, transposed=True), pixels, Ending())


def _pixels_under_windows(g: Geometry, batch: int) -> Lines | None:
    """None stands for all pixels."""
    if g.out == g.size:
        return None

    def place(window: Int) -> Int:
        image, *position = unravel(window, (batch, *g.out))
        pixel = [index * stride for index, stride in zip(position, g.stride, strict=True)]
        return ravel((image, *pixel), (batch, *g.size))

    windows = batch * math.prod(g.out)
    return Lines(windows, place, lambda: windows)
