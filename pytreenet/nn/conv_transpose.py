"""Transposed convolutions over one, two or three axes."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from pytreenet import kernels
from pytreenet.extend import as_array, check_choice, check_int, check_sizes
from pytreenet.nn._convolving import ConvBase, Ints, Size, check_operands, convolve_and_add_bias
from pytreenet.nn._parameters import Initializer
from pytreenet.nn._spatial import kernel_spans, require_channels, with_one_batch_axis


def _check_output_padding(output_padding: Any, stride: Ints, dilation: Ints) -> Ints:
    extra = check_sizes(output_padding, "output_padding", len(stride), 0)
    limits = map(max, stride, dilation)
    if any(amount >= limit for amount, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"output_padding must be less than the stride {stride} or the dilation {dilation}, "
            f"not {extra}."
        )
    return extra


def _transposed_size(size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Ints:
    """The spatial size of a transposed convolution's output, without `output_padding`."""
    axes = zip(size, kernel_spans(kernel, dilation), stride, padding, strict=True)
    return tuple((length - 1) * step + span - 2 * pad for length, span, step, pad in axes)


def _conv_transpose(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> jax.Array:
    x, weight, bias = check_operands(rank, input, weight, bias, groups, transposed=True)
    stride, dilation = check_sizes(stride, "stride", rank), check_sizes(dilation, "dilation", rank)
    padding = check_sizes(padding, "padding", rank, 0)
    extra = _check_output_padding(output_padding, stride, dilation)
    size = _transposed_size(x.shape[-rank:], weight.shape[2:], stride, padding, dilation)
    output_size = [length + added for length, added in zip(size, extra, strict=True)]
    if 0 in x.shape[-rank:] or any(length < 1 for length in output_size):
        raise ValueError(
            f"An input of shape {x.shape} leaves no output with padding={padding}. "
            "Use a larger input, or less padding."
        )
    convolve = functools.partial(
        kernels.conv_transpose,
        weight=weight,
        stride=stride,
        padding=tuple((amount, amount) for amount in padding),
        output_padding=extra,
        dilation=dilation,
        groups=groups,
    )
    return with_one_batch_axis(functools.partial(convolve_and_add_bias, convolve, bias), x, rank)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> jax.Array:
    """`nn.ConvTranspose1d` with a given weight, `(in, out / groups, length)`."""
    return _conv_transpose(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> jax.Array:
    """`nn.ConvTranspose2d` with a given weight, `(in, out / groups, height, width)`."""
    return _conv_transpose(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> jax.Array:
    """`nn.ConvTranspose3d` with a given weight, `(in, out / groups, depth, height, width)`."""
    return _conv_transpose(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


class _ConvTranspose(ConvBase):
    __weight_axes__: ClassVar = {"weight": (0, 1)}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        self._set_options(stride, padding, output_padding, groups, dilation, padding_mode)
        in_channels = check_int(in_channels, "in_channels")
        self._declare_parameters(
            in_channels, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

    def _set_options(
        self,
        stride: Size,
        padding: Size,
        output_padding: Size,
        groups: int,
        dilation: Size,
        padding_mode: str,
    ) -> None:
        super().__init__(stride, dilation, groups)
        self.padding = check_sizes(padding, "padding", self._rank, 0)
        self.output_padding = _check_output_padding(output_padding, self.stride, self.dilation)
        self.padding_mode = check_choice(padding_mode, "padding_mode", ("zeros",))

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> jax.Array:
        x = as_array(input)
        extra = (
            self.output_padding if output_size is None else self._output_padding_for(x, output_size)
        )
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return _conv_transpose(self._rank, x, self.weight, self.bias, *options)

    def _output_padding_for(self, x: jax.Array, output_size: Sequence[int]) -> Ints:
        """The output padding that gives `output_size`, which may include the leading axes.

        For example, a length of 3 with a kernel of 3 and a stride of 2 grows to 7. An `output_size`
        of 7 or 8 is then possible, with an output padding of 0 or 1.
        """
        rank = self._rank
        require_channels(x, rank, self.in_channels)
        if isinstance(output_size, Sequence) and len(output_size) == x.ndim:
            output_size = output_size[-rank:]
        wanted = check_sizes(output_size, "output_size", rank)
        smallest = _transposed_size(
            x.shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation
        )
        largest = tuple(size + step - 1 for size, step in zip(smallest, self.stride, strict=True))
        axes = zip(smallest, wanted, largest, strict=True)
        if not all(low <= size <= high for low, size, high in axes):
            raise ValueError(
                f"output_size must be from {smallest} to {largest} for an input of shape "
                f"{x.shape}, not {wanted}."
            )
        return tuple(size - low for size, low in zip(wanted, smallest, strict=True))


class ConvTranspose1d(_ConvTranspose, init=False):
    """The transpose of `Conv1d`: each input step adds a scaled copy of the kernel to the output.

        y[o, stride * p + dilation * t - padding] += weight[i, o, t] * x[i, p]

    `y[o]` starts at `bias[o]`. `p` runs over the input's positions, `t` over the kernel's
    positions, and `i` over the input channels in the group of `o`.

    The input is `(..., in_channels, length)` and the output is `(..., out_channels, out_length)`.
    `ConvTranspose2d` gives the output's size and the initial weights.

    Arguments:

    - `kernel_size`, `stride`, `padding`, `output_padding`, `dilation`: as for `ConvTranspose2d`. A
      size is an int, or a tuple of one int.
    - `in_channels`, `out_channels`, `groups`, `bias`, `padding_mode`, `device`, `dtype`,
      `weight_init`, `bias_init`: as for `ConvTranspose2d`.

    >>> ones = jax.nn.initializers.ones
    >>> layer = nn.ConvTranspose1d(1, 1, 3, stride=2, bias=False, weight_init=ones).init(0)
    >>> layer(jnp.array([[1.0, 10.0]])).tolist()  # The two copies overlap in the middle.
    [[1.0, 1.0, 11.0, 10.0, 10.0]]
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose, init=False):
    """The transpose of `Conv2d`: each input pixel adds a scaled copy of the kernel to the output.

        y[o, stride * p + dilation * t - padding] += weight[i, o, t] * x[i, p]

    `y[o]` starts at `bias[o]`. `p` runs over the input's positions, `t` over the kernel's
    positions, and `i` over the input channels in the group of `o`.

    The input is `(..., in_channels, height, width)` and the output is
    `(..., out_channels, out_height, out_width)`. On each axis:

        span = dilation * (kernel_size - 1) + 1
        out_size = (size - 1) * stride + span - 2 * padding + output_padding

    A call may pass `output_size=`, from which the layer works out `output_padding`.

    `weight` is `(in_channels, out_channels / groups, *kernel_size)`. The weight and the bias start
    uniform within `1 / sqrt(out_channels / groups * prod(kernel_size))` of zero. Each size below is
    one int for both axes, or a pair.

    Arguments:

    - `in_channels`, `out_channels`: the numbers of channels in the input and in the output.
    - `kernel_size`: the size of a filter.
    - `stride`: the distance in the output between the copies from two neighbouring pixels.
    - `padding`: the amount cropped from both ends of each output axis.
    - `output_padding`: the amount added at the far end of each output axis. It must be less than
      the stride or less than the dilation.
    - `groups`: the number of channel groups that are convolved separately. It must divide both
      `in_channels` and `out_channels`.
    - `bias`: whether the layer has a bias.
    - `dilation`: the distance in the output between two entries of the kernel.
    - `padding_mode`: it must be "zeros".
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.
    - `weight_init`, `bias_init`: functions of `(key, shape, dtype)` that replace the default
      initialisers, such as those in `jax.nn.initializers`.

    >>> nn.ConvTranspose2d(4, 3, 4, stride=2, padding=1).init(0)(jnp.ones((4, 2, 3))).shape
    (3, 4, 6)
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose, init=False):
    """The transpose of `Conv3d`: each input voxel adds a scaled copy of the kernel to the output.

        y[o, stride * p + dilation * t - padding] += weight[i, o, t] * x[i, p]

    `y[o]` starts at `bias[o]`. `p` runs over the input's positions, `t` over the kernel's
    positions, and `i` over the input channels in the group of `o`.

    The input is `(..., in_channels, depth, height, width)` and the output is
    `(..., out_channels, out_depth, out_height, out_width)`. `ConvTranspose2d` gives the output's
    size and the initial weights.

    Arguments:

    - `kernel_size`, `stride`, `padding`, `output_padding`, `dilation`: as for `ConvTranspose2d`. A
      size is one int for all three axes, or a triple.
    - `in_channels`, `out_channels`, `groups`, `bias`, `padding_mode`, `device`, `dtype`,
      `weight_init`, `bias_init`: as for `ConvTranspose2d`.

    >>> nn.ConvTranspose3d(2, 1, 2, stride=2).init(0)(jnp.ones((2, 1, 2, 3))).shape
    (1, 2, 4, 6)
    """

    _rank = 3


class _LazyConvTranspose(_ConvTranspose):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        self._set_options(stride, padding, output_padding, groups, dilation, padding_mode)
        self._declare_parameters(
            None, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

    def build(self, input: Any, output_size: Sequence[int] | None = None) -> None:
        self._complete_parameters(input)


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d, init=False):
    """A `ConvTranspose1d` that takes `in_channels` from `init`'s example input, or from weights.

        y[o, stride * p + dilation * t - padding] += weight[i, o, t] * x[i, p]

    The input is `(..., in_channels, length)` and the output is `(..., out_channels, out_length)`.
    Until the layer is built, `in_channels` is None.

    Arguments:

    - `out_channels`, `kernel_size`, `stride`, `padding`, `output_padding`, `groups`, `bias`,
      `dilation`, `padding_mode`, `device`, `dtype`, `weight_init`, `bias_init`: as for
      `ConvTranspose1d`.

    >>> nn.LazyConvTranspose1d(4, 2).init(0, jnp.ones((3, 5))).weight.shape
    (3, 4, 2)
    """


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d, init=False):
    """A `ConvTranspose2d` that takes `in_channels` from `init`'s example input, or from weights.

        y[o, stride * p + dilation * t - padding] += weight[i, o, t] * x[i, p]

    The input is `(..., in_channels, height, width)` and the output is
    `(..., out_channels, out_height, out_width)`. Until the layer is built, `in_channels` is None.

    Arguments:

    - `out_channels`, `kernel_size`, `stride`, `padding`, `output_padding`, `groups`, `bias`,
      `dilation`, `padding_mode`, `device`, `dtype`, `weight_init`, `bias_init`: as for
      `ConvTranspose2d`.

    >>> nn.LazyConvTranspose2d(4, 2).init(0, jnp.ones((3, 5, 5))).weight.shape
    (3, 4, 2, 2)
    """


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d, init=False):
    """A `ConvTranspose3d` that takes `in_channels` from `init`'s example input, or from weights.

        y[o, stride * p + dilation * t - padding] += weight[i, o, t] * x[i, p]

    The input is `(..., in_channels, depth, height, width)` and the output is
    `(..., out_channels, out_depth, out_height, out_width)`. Until the layer is built, `in_channels`
    is None.

    Arguments:

    - `out_channels`, `kernel_size`, `stride`, `padding`, `output_padding`, `groups`, `bias`,
      `dilation`, `padding_mode`, `device`, `dtype`, `weight_init`, `bias_init`: as for
      `ConvTranspose3d`.

    >>> nn.LazyConvTranspose3d(4, 2).init(0, jnp.ones((3, 5, 5, 5))).weight.shape
    (3, 4, 2, 2, 2)
    """
