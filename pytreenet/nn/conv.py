"""Convolutions and transposed convolutions over one, two or three axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from pytreenet import kernels
from pytreenet.extend import (
    Module,
    as_array,
    cast_operands,
    check_choice,
    check_flag,
    check_int,
    check_sizes,
    declare_parameter,
)
from pytreenet.kernels import add_bias, usable_target
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._parameters import (
    Initializer,
    choose_initializer,
    complete_with_fan_in,
    fan_in_uniform,
)
from pytreenet.nn._spatial import (
    kernel_spans,
    require_channels,
    require_spatial_size,
    with_one_batch_axis,
)
from pytreenet.nn.padding import pad_edges

Size = int | Sequence[int]
Ints = tuple[int, ...]


def _check_padding(padding: Any, stride: Ints) -> str | Ints:
    if not isinstance(padding, str):
        return check_sizes(padding, "padding", len(stride), 0)
    if check_choice(padding, "padding", ("same", "valid")) == "same" and max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}. Give it as a number.")
    return padding


def _check_output_padding(output_padding: Any, stride: Ints, dilation: Ints) -> Ints:
    extra = check_sizes(output_padding, "output_padding", len(stride), 0)
    limits = map(max, stride, dilation)
    if any(amount >= limit for amount, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"output_padding must be less than the stride {stride} or the dilation {dilation}, "
            f"not {extra}."
        )
    return extra


def _check_operands(
    rank: int, input: Any, weight: Any, bias: Any, groups: int, transposed: bool
) -> list[Any]:
    """Check that the input, weight and bias fit each other, and cast them to one dtype."""
    x, weight = as_array(input), as_array(weight, "The weight")
    bias = None if bias is None else as_array(bias, "The bias")
    require_rank(weight, rank + 2, "a weight")
    if weight.shape[0] % check_int(groups, "groups"):
        raise ValueError(f"groups={groups} must divide axis 0 of the weight, {weight.shape}.")
    in_channels, out_channels = weight.shape[1] * groups, weight.shape[0]
    if transposed:
        in_channels, out_channels = out_channels, in_channels
    if bias is not None and bias.shape != (out_channels,):
        raise ValueError(f"Expected a bias of shape {(out_channels,)}, got {bias.shape}.")
    require_channels(x, rank, in_channels)
    return cast_operands(x, weight, bias)


def _convolve_and_add_bias(
    convolve: Callable[..., jax.Array], bias: Any, x: jax.Array
) -> jax.Array:
    """With compiled kernels, add the bias separately, so that an activation can fuse with it."""
    if bias is None or x.dtype != "float32" or usable_target(x, bias) is None:
        return convolve(x, bias=bias)
    y = convolve(x)
    return kernels.note_rescaled(add_bias(y, bias), y)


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
    x, weight, bias = _check_operands(rank, input, weight, bias, groups, transposed=False)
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
    return with_one_batch_axis(functools.partial(_convolve_and_add_bias, convolve, bias), x, rank)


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
    x, weight, bias = _check_operands(rank, input, weight, bias, groups, transposed=True)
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
    return with_one_batch_axis(functools.partial(_convolve_and_add_bias, convolve, bias), x, rank)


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


class _ConvBase(Module):
    """The weights and options that a convolution and its transpose share."""

    _rank: ClassVar[int]
    # These are the axes of the weight that hold the input channels and the output channels.
    __weight_axes__: ClassVar[dict[str, tuple[int, int]]]

    weight: jax.Array
    bias: jax.Array | None

    def __init__(self, stride: Size, dilation: Size, groups: int) -> None:
        self.stride = check_sizes(stride, "stride", self._rank)
        self.dilation = check_sizes(dilation, "dilation", self._rank)
        self.groups = check_int(groups, "groups")

    def _declare_parameters(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Size,
        bias: bool,
        device: Any,
        dtype: Any,
        weight_init: Any,
        bias_init: Any,
    ) -> None:
        """Declare the weight and the bias. A lazy layer passes None as `in_channels`."""
        out_channels = check_int(out_channels, "out_channels")
        for name, size in (("in_channels", in_channels), ("out_channels", out_channels)):
            if size is not None and size % self.groups:
                raise ValueError(f"{name} must be a multiple of groups={self.groups}, not {size}.")
        kernel = check_sizes(kernel_size, "kernel_size", self._rank)

        # The weight is (out, in / groups, *kernel), or (in, out / groups, *kernel) if transposed.
        is_transposed = self.__weight_axes__["weight"] == (0, 1)
        whole = in_channels if is_transposed else out_channels
        grouped = out_channels if is_transposed else in_channels
        per_group = None if grouped is None else grouped // self.groups
        fan_in = None if per_group is None else per_group * math.prod(kernel)

        default = fan_in_uniform(fan_in)
        weight_init = choose_initializer(weight_init, default, "weight_init")
        bias_init = choose_initializer(bias_init, default, "bias_init")
        self.weight = declare_parameter((whole, per_group, *kernel), weight_init, device, dtype)
        if check_flag(bias, "bias"):
            self.bias = declare_parameter((out_channels,), bias_init, device, dtype)
        else:
            self.bias = None

    def _channels_on_axis(self, axis: int) -> int:
        """The number of channels that axis 0 or 1 of the weight stands for, or None if unknown."""
        # The axis is counted from the end, because a stack of layers has more axes in front.
        size = self.weight.shape[axis - self._rank - 2]
        if axis == 0 or size is None:
            return size
        return size * self.groups  # Axis 1 holds the channels of one group.

    @property
    def in_channels(self) -> int:
        return self._channels_on_axis(self.__weight_axes__["weight"][0])

    @property
    def out_channels(self) -> int:
        return self._channels_on_axis(self.__weight_axes__["weight"][1])

    @property
    def kernel_size(self) -> Ints:
        return self.weight.shape[-self._rank :]

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        defaults = {
            "padding": zeros,
            "dilation": ones,
            "output_padding": zeros,
            "groups": 1,
            "padding_mode": "zeros",
        }
        shown = [
            f"{self.in_channels}, {self.out_channels}",
            f"kernel_size={self.kernel_size}",
            f"stride={self.stride!r}",
        ]
        for name, default in defaults.items():
            value = getattr(self, name, default)  # Only a transposed layer has `output_padding`.
            if value != default:
                shown.append(f"{name}={value!r}")
        if self.bias is None:
            shown.append("bias=False")
        return ", ".join(shown)


class _Conv(_ConvBase):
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
        x = as_array(input)
        require_channels(x, self._rank)
        channels = x.shape[-self._rank - 1]
        if channels % self.groups:
            raise ValueError(
                f"Expected input channels that are a multiple of groups={self.groups}, got "
                f"{channels} in an input of shape {x.shape}."
            )
        shape = self.out_channels, channels // self.groups, *self.kernel_size
        fan_in = math.prod(shape[1:])
        self.weight = complete_with_fan_in(self.weight, shape, fan_in)
        self.bias = complete_with_fan_in(self.bias, (self.out_channels,), fan_in)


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


class _ConvTranspose(_ConvBase):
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
        super().__init__(stride, dilation, groups)
        self.padding = check_sizes(padding, "padding", self._rank, 0)
        self.output_padding = _check_output_padding(output_padding, self.stride, self.dilation)
        self.padding_mode = check_choice(padding_mode, "padding_mode", ("zeros",))
        in_channels = check_int(in_channels, "in_channels")
        self._declare_parameters(
            in_channels, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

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
