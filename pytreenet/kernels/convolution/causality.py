"""Which axes of a convolution may stand for time, so that no later input may reach an output.

In a long Winograd tile, each output reads inputs from beyond its own window. Their terms cancel,
but not their rounding errors, and not a NaN. A tile of two outputs has no such terms: its first
input enters only the product that the first output alone uses, and likewise its last input. So
along an axis that may be time, tiles have at most two outputs.

A causal convolution with k taps is written in one of three ways: with `k - 1` zeros at the start
alone, with `k - 1` at both ends and the end cut off afterwards, or with no padding on an input that
the caller has padded. With a stride, `k - stride` zeros are enough. So an axis may be time unless
the padding at its start is more than none and less than that.
"""

from pytreenet.kernels.geometry import Geometry, Ints, Pairs

_LONGEST_TILE = 4
_LONGEST_CAUSAL_TILE = 2

# The kernel, stride and padding that halve an image, and those of the transpose that doubles it.
_HALVING = {(3, 2, (1, 1))}, {(3, 2, (1, 0))}


def time_axes(g: Geometry, earlier: Pairs | None = None) -> Ints:
    """The axes that may be time. `earlier` is the padding that the input has already, if known.

    Two more cases count as images: a square input that is known to have no padding at all, and a
    kernel of 3 with a stride of 2 and a padding of 1 along every axis.
    """
    nothing = ((0, 0),) * g.rank
    if earlier == g.padding == nothing and len(set(g.size)) == 1:
        return ()
    both = zip(g.padding, earlier or nothing, strict=True)
    edges = [(own[0] + other[0], own[1] + other[1]) for own, other in both]
    axes = list(zip(g.kernel, g.stride, edges, strict=True))
    if set(axes) in _HALVING:
        return ()
    return tuple(
        axis for axis, (k, stride, (low, _)) in enumerate(axes) if not 0 < low < k - stride
    )


def longest_tiles(g: Geometry) -> Ints:
    """The most outputs that a Winograd tile may have along each axis."""
    return tuple(
        _LONGEST_CAUSAL_TILE if axis in g.time_axes else _LONGEST_TILE for axis in range(g.rank)
    )


def is_plainly_causal(g: Geometry) -> bool:
    """Whether the kernel extends along one axis alone, or some axis is padded at its start alone.

    Such a convolution gets direct arithmetic, which also treats every time step alike.
    """
    one_sided = any(
        k > 1 and edges == (k - 1, 0) for k, edges in zip(g.kernel, g.padding, strict=True)
    )
    return one_sided or _has_causal_stride(g) or sum(k > 1 for k in g.kernel) < 2


def _has_causal_stride(g: Geometry) -> bool:
    """Whether some axis is padded so that each window ends with the last input of its own stride.

    It does not count if all axes are padded so. That is the padding of the usual transposed
    convolution, which doubles an image with a kernel of 3 and an output padding of 1.
    """
    axes = zip(g.kernel, g.stride, g.padding, strict=True)
    causal = [k > stride and edges == (k - stride, 0) for k, stride, edges in axes if k > 1]
    return any(causal) and not all(causal)
