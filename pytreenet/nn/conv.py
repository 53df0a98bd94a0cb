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
from pytreenet.nn._parameters import Initializer, choose, complete, fan_in_uniform
from pytreenet.nn._spatial import over_batch, require_channels, too_small
from pytreenet.nn.padding import pad_edges

Size = int | Sequence[int]
Ints = tuple[int, ...]


def _padding(padding: Any, stride: Ints) -> str | Ints:
    if not isinstance(padding, str):
        return check_sizes(padding, "padding", len(stride), 0)
    if check_choice(padding, "padding", ("same", "valid")) == "same" and max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}. Give it as a number.")
    return padding


def _output_padding(output_padding: Any, stride: Ints, dilation: Ints) -> Ints:
    extra = check_sizes(output_padding, "output_padding", len(stride), 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ValueError(
            f"output_padding must be less than the stride {stride} or the dilation {dilation}, "
            f"not {extra}."
        )
    return extra


def _operands(
    rank: int, input: Any, weight: Any, bias: Any, groups: int, transposed: bool
) -> list[Any]:
    x, weight = as_array(input), as_array(weight, "The weight")
    bias = None if bias is None else as_array(bias, "The bias")
    require_rank(weight, rank + 2, "a weight")
    if weight.shape[0] % check_int(groups, "groups"):
        raise ValueError(f"groups={groups} must divide axis 0 of the weight, {weight.shape}.")
    inputs, outputs = weight.shape[1] * groups, weight.shape[0]
    if transposed:
        inputs, outputs = outputs, inputs
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"Expected a bias of shape {(outputs,)}, got {bias.shape}.")
    require_channels(x, rank, inputs)
    return cast_operands(x, weight, bias)


def _with_bias(convolve: Callable[..., jax.Array], bias: Any, x: jax.Array) -> jax.Array:
    """With compiled kernels the bias is a step of its own, which an activation can join."""
    if bias is None or x.dtype != "float32" or usable_target(x, bias) is None:
        return convolve(x, bias=bias)
    return add_bias(convolve(x), bias)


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
    x, weight, bias = _operands(rank, input, weight, bias, groups, transposed=False)
    stride, dilation = check_sizes(stride, "stride", rank), check_sizes(dilation, "dilation", rank)
    padding = _padding(padding, stride)
    reach = [d * (k - 1) for k, d in zip(weight.shape[2:], dilation, strict=True)]
    none = ((0, 0),) * rank
    if isinstance(padding, str):
        edges = tuple((r // 2, r - r // 2) for r in reach) if padding == "same" else none
    else:
        edges = tuple((p, p) for p in padding)
    least = [max(r + 1 - low - high, 1) for r, (low, high) in zip(reach, edges, strict=True)]
    if any(n < need for n, need in zip(x.shape[-rank:], least, strict=True)):
        raise too_small(x, least)
    if mode != "zeros":
        x, edges = pad_edges(x, edges, mode), none
    options = {"stride": stride, "padding": edges, "dilation": dilation, "groups": groups}
    kernel = functools.partial(kernels.conv, weight=weight, **options)
    return over_batch(functools.partial(_with_bias, kernel, bias), x, rank)


def _transposed_size(size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Ints:
    """The output's size before `output_padding`."""
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    return tuple((n - 1) * s + d * (k - 1) + 1 - 2 * p for n, k, s, p, d in axes)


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
    x, weight, bias = _operands(rank, input, weight, bias, groups, transposed=True)
    stride, dilation = check_sizes(stride, "stride", rank), check_sizes(dilation, "dilation", rank)
    padding = check_sizes(padding, "padding", rank, 0)
    extra = _output_padding(output_padding, stride, dilation)
    size = _transposed_size(x.shape[-rank:], weight.shape[2:], stride, padding, dilation)
    if 0 in x.shape[-rank:] or any(n + e < 1 for n, e in zip(size, extra, strict=True)):
        raise ValueError(
            f"An input of shape {x.shape} leaves no output with padding={padding}. "
            "Use a larger input, or less padding."
        )
    kernel = functools.partial(
        kernels.conv_transpose,
        weight=weight,
        stride=stride,
        padding=tuple((p, p) for p in padding),
        output_padding=extra,
        dilation=dilation,
        groups=groups,
    )
    return over_batch(functools.partial(_with_bias, kernel, bias), x, rank)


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


class _Filters(Module):
    """The weights and options that a convolution and its transpose share."""

    _rank: ClassVar[int]
    _in_out_axes: ClassVar[tuple[int, int]]

    weight: jax.Array
    bias: jax.Array | None

    def __init__(self, stride: Size, dilation: Size, groups: int) -> None:
        self.stride = check_sizes(stride, "stride", self._rank)
        self.dilation = check_sizes(dilation, "dilation", self._rank)
        self.groups = check_int(groups, "groups")

    def _declare(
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
        channels = in_channels, check_int(out_channels, "out_channels")
        for name, size in zip(("in_channels", "out_channels"), channels, strict=True):
            if size is not None and size % self.groups:
                raise ValueError(f"{name} must be a multiple of groups={self.groups}, not {size}.")
        whole, grouped = channels if self._in_out_axes == (0, 1) else channels[::-1]
        kernel = check_sizes(kernel_size, "kernel_size", self._rank)
        shape = whole, grouped and grouped // self.groups, *kernel
        default = fan_in_uniform(shape[1] and shape[1] * math.prod(kernel))
        weight_init = choose(weight_init, default, "weight_init", self._in_out_axes)
        bias_init = choose(bias_init, default, "bias_init")
        self.weight = declare_parameter(shape, weight_init, device, dtype)
        self.bias = (
            declare_parameter(channels[1:], bias_init, device, dtype)
            if check_flag(bias, "bias")
            else None
        )

    def _channels(self, axis: int) -> int:
        size = self.weight.shape[axis - self._rank - 2]
        return size and size * self.groups if axis else size

    @property
    def in_channels(self) -> int:
        return self._channels(self._in_out_axes[0])

    @property
    def out_channels(self) -> int:
        return self._channels(self._in_out_axes[1])

    @property
    def kernel_size(self) -> Ints:
        return self.weight.shape[-self._rank :]

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        shown = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in {"stride": None, **defaults, "padding_mode": "zeros"}.items():
            if (value := getattr(self, name, default)) != default:
                shown.append(f"{name}={value!r}")
        return ", ".join(shown) + (", bias=False" if self.bias is None else "")


class _Conv(_Filters):
    _in_out_axes = (1, 0)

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
        self._configure(stride, padding, dilation, groups, padding_mode)
        inputs = check_int(in_channels, "in_channels")
        self._declare(
            inputs, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

    def _configure(
        self, stride: Size, padding: Size | str, dilation: Size, groups: int, padding_mode: str
    ) -> None:
        super().__init__(stride, dilation, groups)
        self.padding = _padding(padding, self.stride)
        modes = "zeros", "reflect", "replicate", "circular"
        self.padding_mode = check_choice(padding_mode, "padding_mode", modes)

    def forward(self, input: Any) -> jax.Array:
        options = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _conv(self._rank, input, self.weight, self.bias, *options)


class Conv1d(_Conv, init=False):
    """`Conv2d` for inputs of shape `(..., in_channels, length)`."""

    _rank = 1


class Conv2d(_Conv, init=False):
    """Cross-correlation of inputs of shape `(..., in_channels, height, width)`.

    `y[o, p] = bias[o] + sum(weight[o, i, t] * x[i, stride * p + dilation * t - padding])`, over the
    taps t and the input channels i of o's group. `padding` is a number, "valid" or "same". Weight
    and bias start uniform within `1 / sqrt(in_channels / groups * taps)`.

    >>> nn.Conv2d(3, 8, 3, stride=2, padding=1).init(0)(jnp.ones((4, 3, 10, 6))).shape
    (4, 8, 5, 3)
    """

    _rank = 2


class Conv3d(_Conv, init=False):
    """`Conv2d` for inputs of shape `(..., in_channels, depth, height, width)`."""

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
        self._configure(stride, padding, dilation, groups, padding_mode)
        self._declare(None, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init)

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
        self.weight = complete(self.weight, shape, math.prod(shape[1:]))
        self.bias = complete(self.bias, shape[:1], math.prod(shape[1:]))


class LazyConv1d(_LazyConv, Conv1d, init=False):
    """A `Conv1d` that takes `in_channels` from `init`'s example input, or from loaded weights."""


class LazyConv2d(_LazyConv, Conv2d, init=False):
    """A `Conv2d` that takes `in_channels` from `init`'s example input, or from loaded weights.

    >>> nn.LazyConv2d(8, 3).init(0, jnp.ones((1, 5, 9, 7))).weight.shape
    (8, 5, 3, 3)
    """


class LazyConv3d(_LazyConv, Conv3d, init=False):
    """A `Conv3d` that takes `in_channels` from `init`'s example input, or from loaded weights."""


class _ConvTranspose(_Filters):
    _in_out_axes = (0, 1)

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
        self.output_padding = _output_padding(output_padding, self.stride, self.dilation)
        self.padding_mode = check_choice(padding_mode, "padding_mode", ("zeros",))
        inputs = check_int(in_channels, "in_channels")
        self._declare(
            inputs, out_channels, kernel_size, bias, device, dtype, weight_init, bias_init
        )

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> jax.Array:
        x = as_array(input)
        extra = self.output_padding if output_size is None else self._padding_to(x, output_size)
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return _conv_transpose(self._rank, x, self.weight, self.bias, *options)

    def _padding_to(self, x: jax.Array, output_size: Sequence[int]) -> Ints:
        """The output padding that gives `output_size`, with or without its leading axes."""
        rank = self._rank
        require_channels(x, rank, self.in_channels)
        if isinstance(output_size, Sequence) and len(output_size) == x.ndim:
            output_size = output_size[-rank:]
        wanted = check_sizes(output_size, "output_size", rank)
        options = self.kernel_size, self.stride, self.padding, self.dilation
        least = _transposed_size(x.shape[-rank:], *options)
        most = tuple(n + s - 1 for n, s in zip(least, self.stride, strict=True))
        if not all(a <= n <= b for a, n, b in zip(least, wanted, most, strict=True)):
            raise ValueError(
                f"output_size must be from {least} to {most} for an input of shape {x.shape}, "
                f"not {wanted}."
            )
        return tuple(n - a for n, a in zip(wanted, least, strict=True))


class ConvTranspose1d(_ConvTranspose, init=False):
    """`ConvTranspose2d` for inputs of shape `(..., in_channels, length)`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose, init=False):
    """The transpose of `Conv2d`: each input pixel adds a copy of the kernel to the output.

    An axis grows to `(size - 1) * stride + dilation * (kernel_size - 1) + 1 - 2 * padding +
    output_padding`; `output_size=` in the call picks `output_padding` instead. The weight is
    `(in_channels, out_channels / groups, *kernel_size)`. Weight and bias start uniform within
    `1 / sqrt(out_channels / groups * taps)`.

    >>> nn.ConvTranspose2d(8, 3, 4, stride=2, padding=1).init(0)(jnp.ones((8, 5, 3))).shape
    (3, 10, 6)
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose, init=False):
    """`ConvTranspose2d` for inputs of shape `(..., in_channels, depth, height, width)`."""

    _rank = 3
