"""Where the windows of a convolution or a pool lie, and the array moves that follow from it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

Ints = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Geometry:
    """Sliding windows over the spatial axes of a channels-last array `(N, *size, C)`.

    Along the `time_axes`, no value from outside a window may enter its result in any way.
    """

    size: Ints
    kernel: Ints
    stride: Ints
    padding: Pairs
    dilation: Ints
    groups: int = 1
    time_axes: Ints = ()

    def __post_init__(self) -> None:
        """A compiled kernel trusts these numbers to keep it within its arrays."""
        given = self.kernel, self.stride, self.padding, self.dilation
        if any(len(each) != self.rank for each in given):
            raise ValueError(
                f"Expected a window, stride, padding and dilation with one entry for each of the "
                f"input's {self.rank} spatial axes, got {given}."
            )
        if any(step < 1 for step in (*self.stride, *self.dilation)):
            raise ValueError(
                f"Expected a stride and a dilation of at least 1, got {self.stride} and "
                f"{self.dilation}."
            )

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.size)

    @property
    def taps(self) -> int:
        """The number of positions in a window."""
        return math.prod(self.kernel)

    @property
    def span(self) -> Ints:
        """The extent of a window, with the gaps that dilation leaves."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def out(self) -> Ints:
        """The number of windows along each axis."""
        axes = zip(self.size, self.padding, self.span, self.stride, strict=True)
        return tuple(
            max_dim((n + low + high - span) // s + 1, 0) for n, (low, high), span, s in axes
        )

    def offsets(self) -> Iterator[Ints]:
        """The offset of each tap from its window's corner, in row-major order."""
        axes = zip(self.span, self.dilation, strict=True)
        return itertools.product(*(range(0, span, d) for span, d in axes))

    def padded(self, x: Array, size: Sequence[int] | None = None, fill: float = 0) -> Array:
        """Pad x; with `size`, move the high edges so that the result has that size."""
        edges = self.padding
        if size is not None:
            axes = zip(self.padding, self.size, size, strict=True)
            edges = tuple((low, total - n - low) for (low, _), n, total in axes)
        return pad(x, edges, fill)

    def shifted(self, padded: Array) -> list[Array]:
        """What each tap sees of the padded input: `taps` arrays of shape `(N, *out, ...)`."""
        return [window(padded, offset, self.out, self.stride) for offset in self.offsets()]

    def mirrored(self) -> "Geometry":
        """For stride 1: the windows that go from the output to the input, given a `flipped` kernel.

        The mirror's forward pass is the original's input gradient, and the other way round.
        """
        axes = zip(self.span, self.padding, strict=True)
        edges = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in axes)
        return replace(self, size=self.out, padding=edges)

    def unpadded(self, x: Array) -> Array:
        """The transpose of `padded`: crop or extend x, whatever its size, to the input's size."""
        axes = zip(self.padding, self.size, x.shape[1:], strict=False)
        return pad(x, [(-low, n + low - total) for (low, _), n, total in axes])


def pad(x: Array, edges: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    """Pad the axes after the first; a negative edge crops."""
    if all(edge == (0, 0) for edge in edges):
        return x
    rest = [(0, 0, 0)] * (x.ndim - 1 - len(edges))
    return lax.pad(x, np.array(fill, x.dtype), [(0, 0, 0), *((a, b, 0) for a, b in edges), *rest])


def window(x: Array, start: Sequence[int], count: Sequence[int], step: Ints | None = None) -> Array:
    """Take `count` elements, `step` apart, along each of the axes after the first."""
    step = step or (1,) * len(start)
    stop = [a + (n - 1) * s + 1 for a, n, s in zip(start, count, step, strict=True)]
    rest = x.shape[1 + len(start) :]
    return lax.slice(
        x, (0, *start, *[0] * len(rest)), (x.shape[0], *stop, *rest), (1, *step, *[1] * len(rest))
    )


def flipped(w: Array, groups: int = 1) -> Array:
    """Reverse the taps of w `(*kernel, in/groups, out)` and swap its channels within each group."""
    *kernel, inputs, outputs = w.shape
    w = lax.rev(w, range(len(kernel))).reshape(*kernel, inputs, groups, outputs // groups)
    return jnp.swapaxes(w, -1, -3).reshape(*kernel, outputs // groups, groups * inputs)


def channels_last(x: Array) -> Array:
    """`(N, C, *size)` to `(N, *size, C)`. XLA cancels this against the previous layer's inverse."""
    return jnp.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    """`(N, *size, C)` to `(N, C, *size)`."""
    return jnp.moveaxis(x, -1, 1)


def taps_first(weight: Array) -> Array:
    """From PyTorch's `(out, in/groups, *kernel)` to the algorithms' `(*kernel, in/groups, out)`."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def taps_last(w: Array) -> Array:
    """The inverse of `taps_first`. XLA cancels the pair, so a weight is read where it is stored."""
    return w.transpose(w.ndim - 1, w.ndim - 2, *range(w.ndim - 2))


def per_channel(v: Array, x: Array) -> Array:
    """Give a vector `(C,)` the rank of a channels-last x."""
    return lax.expand_dims(v, range(x.ndim - 1))
