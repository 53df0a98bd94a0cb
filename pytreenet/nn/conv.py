"""Convolutions over one, two or three axes."""

import functools
from typing import Any, ClassVar

import jax

from pytreenet import kernels
from pytreenet.extend import as_array, check_choice, check_int, check_sizes
from pytreenet.nn._convolving import ConvBase, Ints, Size, check_operands, convolve_and_add_bias
from pytreenet.nn._parameters import Initializer
from pytreenet.nn._spatial import kernel_spans, require_spatial_size, with_one_batch_axis

# Pickles of earlier releases look the transposed convolutions up in this module.
from pytreenet.nn.conv_transpose import (
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from pytreenet.nn.padding import pad_edges

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_tbc",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]


def _check_padding(padding: Any, stride: Ints) -> str | Ints:
    if not isinstance(padding, str):
        return check_sizes(padding, "padding", len(stride), 0)
    if check_choice(padding, "padding", ("same", "valid")) == "same" and max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}. Give it as a number.")
    return padding


def _padding_edges(padding: str | Ints, spans: Ints) -> tuple[tuple[int, int], ...]:
    """The padding `(before, after)` of each axis, for a kernel that spans `spans` positions.

    "same" pads by `span - 1` in all, with the larger half after: a span of 4 gives `(1, 2)`.
    """
    if not isinstance(padding, str):
        return tuple((amount, amount) for amount in padding)
    if padding == "same":
        return tuple(((span - 1) // 2, span // 2) for span in spans)
    return ((0, 0),) * len(spans)


def _conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    mode: str = "zeros",
) -> jax.Array:
    x, weight, bias = check_operands(rank, input, weight, bias, groups, transposed=False)
    stride, dilation = check_sizes(stride, "stride", rank), check_sizes(dilation, "dilation", rank)
    padding = _check_padding(padding, stride)
    spans = kernel_spans(weight.shape[2:], dilation)
    edges = _padding_edges(padding, spans)
    min_size = [max(span - low - high, 1) for span, (low, high) in zip(spans, edges, strict=True)]
    require_spatial_size(x, min_size)
    if mode != "zeros":
        x = pad_edges(x, edges, mode)
        edges = ((0, 0),) * rank
    convolve = functools.partial(
        kernels.conv, weight=weight, stride=stride, padding=edges, dilation=dilation, groups=groups
    )
    return with_one_batch_axis(functools.partial(convolve_and_add_bias, convolve, bias), x, rank)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jax.Array:
    """`nn.Conv1d` with a given weight, `(out, in / groups, length)`."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jax.Array:
    """`nn.Conv2d` with a given weight, `(out, in / groups, height, width)`."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> jax.Array:
    """`nn.Conv3d` with a given weight, `(out, in / groups, depth, height, width)`."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_tbc(input: Any, weight: Any, bias: Any, pad: int = 0) -> jax.Array:
    """`conv1d` for an input `(time, batch, channels)` and a weight `(kernel, in, out)`.

    >>> F.conv_tbc(jnp.ones((5, 2, 3)), jnp.ones((2, 3, 4)), jnp.zeros(4)).shape
    (4, 2, 4)
    """
    x, weight = as_array(input), as_array(weight, "The weight")
    if x.ndim != 3 or weight.ndim != 3 or x.shape[2] != weight.shape[1]:
        raise ValueError(
            "Expected an input of shape (time, batch, channels) and a weight of shape "
            f"(kernel, channels, out), got {x.shape} and {weight.shape}."
        )
    return conv1d(x.transpose(1, 2, 0), weight.T, bias, padding=pad).transpose(2, 0, 1)


class _Conv(ConvBase):
    __weight_axes__: ClassVar = {"weight": (1, 0)}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        self._set_options(stride, padding, dilation, groups, padding_mode)
        in_channels = check_int(in_channels, "in_channels")
        self._declare_parameters(
            in_channels, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

    def _set_options(
        self, stride: Size, padding: Size | str, dilation: Size, groups: int, padding_mode: str
    ) -> None:
        super().__init__(stride, dilation, groups)
        self.padding = _check_padding(padding, self.stride)
        modes = "zeros", "reflect", "replicate", "circular"
        self.padding_mode = check_choice(padding_mode, "padding_mode", modes)

    def forward(self, input: Any) -> jax.Array:
        options = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _conv(self._rank, input, self.weight, self.bias, *options)


class Conv1d(_Conv, init=False):
    """Slides learned filters along a sequence.

        y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])

    The sum runs over the kernel's positions `t` and the input channels `i` in the group of `o`.

    The input is `(..., in_channels, length)` and the output is `(..., out_channels, out_length)`.
    `Conv2d` gives the output's size and the initial weights.

    Arguments:

    - `kernel_size`, `stride`, `padding`, `dilation`: as for `Conv2d`. A size is an int, or a tuple
      of one int.
    - `in_channels`, `out_channels`, `groups`, `bias`, `padding_mode`, `device`, `dtype`,
      `weight_init`, `bias_init`: as for `Conv2d`.

    >>> layer = nn.Conv1d(1, 1, 2, bias=False, weight_init=jax.nn.initializers.ones).init(0)
    >>> layer(jnp.array([[1.0, 2.0, 4.0]])).tolist()  # Each output sums two neighbours.
    [[3.0, 6.0]]
    """

    _rank = 1


class Conv2d(_Conv, init=False):
    """Slides learned filters over an image.

        y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])

    The sum runs over the kernel's positions `t` and the input channels `i` in the group of `o`. The
    kernel is not flipped, so this is a cross-correlation.

    The input is `(..., in_channels, height, width)` and the output is
    `(..., out_channels, out_height, out_width)`. On each axis:

        out_size = (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1

    `weight` is `(out_channels, in_channels / groups, *kernel_size)`. The weight and the bias start
    uniform within `1 / sqrt(in_channels / groups * prod(kernel_size))` of zero. Each size below is
    one int for both axes, or a pair.

    Arguments:

    - `in_channels`, `out_channels`: the numbers of channels in the input and in the output.
    - `kernel_size`: the size of a filter.
    - `stride`: the distance between two positions of the filter.
    - `padding`: the amount added at both ends of an axis. "valid" adds none. "same" keeps the
      input's size, and needs a stride of 1.
    - `dilation`: the distance between two inputs that a filter reads.
    - `groups`: the number of channel groups that are convolved separately. It must divide both
      `in_channels` and `out_channels`.
    - `bias`: whether the layer has a bias.
    - `padding_mode`: what fills the padding: "zeros", "reflect", "replicate" or "circular".
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.
    - `weight_init`, `bias_init`: functions of `(key, shape, dtype)` that replace the default
      initialisers, such as those in `jax.nn.initializers`.

    >>> nn.Conv2d(3, 2, 3, stride=2, padding=1).init(0)(jnp.ones((1, 3, 4, 6))).shape
    (1, 2, 2, 3)
    """

    _rank = 2


class Conv3d(_Conv, init=False):
    """Slides learned filters through a volume.

        y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])

    The sum runs over the kernel's positions `t` and the input channels `i` in the group of `o`.

    The input is `(..., in_channels, depth, height, width)` and the output is
    `(..., out_channels, out_depth, out_height, out_width)`. `Conv2d` gives the output's size and
    the initial weights.

    Arguments:

    - `kernel_size`, `stride`, `padding`, `dilation`: as for `Conv2d`. A size is one int for all
      three axes, or a triple.
    - `in_channels`, `out_channels`, `groups`, `bias`, `padding_mode`, `device`, `dtype`,
      `weight_init`, `bias_init`: as for `Conv2d`.

    >>> nn.Conv3d(1, 2, (1, 2, 3)).init(0)(jnp.ones((1, 4, 4, 4))).shape
    (2, 4, 3, 2)
    """

    _rank = 3


class _LazyConv(_Conv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        self._set_options(stride, padding, dilation, groups, padding_mode)
        self._declare_parameters(
            None, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

    def build(self, input: Any) -> None:
        self._complete_parameters(input)


class LazyConv1d(_LazyConv, Conv1d, init=False):
    """A `Conv1d` that takes `in_channels` from `init`'s example input, or from loaded weights.

        y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])

    The input is `(..., in_channels, length)` and the output is `(..., out_channels, out_length)`.
    Until the layer is built, `in_channels` is None.

    Arguments:

    - `out_channels`, `kernel_size`, `stride`, `padding`, `dilation`, `groups`, `bias`,
      `padding_mode`, `device`, `dtype`, `weight_init`, `bias_init`: as for `Conv1d`.

    >>> nn.LazyConv1d(4, 2).init(0, jnp.ones((3, 4))).weight.shape
    (4, 3, 2)
    """


class LazyConv2d(_LazyConv, Conv2d, init=False):
    """A `Conv2d` that takes `in_channels` from `init`'s example input, or from loaded weights.

        y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])

    The input is `(..., in_channels, height, width)` and the output is
    `(..., out_channels, out_height, out_width)`. Until the layer is built, `in_channels` is None.

    Arguments:

    - `out_channels`, `kernel_size`, `stride`, `padding`, `dilation`, `groups`, `bias`,
      `padding_mode`, `device`, `dtype`, `weight_init`, `bias_init`: as for `Conv2d`.

    >>> nn.LazyConv2d(4, 2).init(0, jnp.ones((3, 4, 4))).weight.shape
    (4, 3, 2, 2)
    """


class LazyConv3d(_LazyConv, Conv3d, init=False):
    """A `Conv3d` that takes `in_channels` from `init`'s example input, or from loaded weights.

        y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])

    The input is `(..., in_channels, depth, height, width)` and the output is
    `(..., out_channels, out_depth, out_height, out_width)`. Until the layer is built, `in_channels`
    is None.

    Arguments:

    - `out_channels`, `kernel_size`, `stride`, `padding`, `dilation`, `groups`, `bias`,
      `padding_mode`, `device`, `dtype`, `weight_init`, `bias_init`: as for `Conv3d`.

    >>> nn.LazyConv3d(4, 2).init(0, jnp.ones((3, 2, 2, 2))).weight.shape
    (4, 3, 2, 2, 2)
    """
