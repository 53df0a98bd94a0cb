"""What a convolution and its transpose share: their operands, weights and options."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from pytreenet import kernels
from pytreenet.extend import (
    Module,
    as_array,
    cast_operands,
    check_flag,
    check_int,
    check_sizes,
    declare_parameter,
)
from pytreenet.kernels import add_bias, usable_target
from pytreenet.nn._inputs import require_rank
from pytreenet.nn._parameters import (
    choose_initializer,
    complete_with_fan_in,
    fan_in_uniform,
)
from pytreenet.nn._spatial import (
    require_channels,
)

Size = int | Sequence[int]
Ints = tuple[int, ...]


def check_operands(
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


def convolve_and_add_bias(convolve: Callable[..., jax.Array], bias: Any, x: jax.Array) -> jax.Array:
    """With compiled kernels, add the bias separately, so that an activation can fuse with it."""
    if bias is None or x.dtype != "float32" or usable_target(x, bias) is None:
        return convolve(x, bias=bias)
    y = convolve(x)
    return kernels.note_rescaled(add_bias(y, bias), y)


class ConvBase(Module):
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

    def _complete_parameters(self, input: Any) -> None:
        """Give a lazy layer the input channels of an example input."""
        x = as_array(input)
        require_channels(x, self._rank)
        channels = x.shape[-self._rank - 1]
        if channels % self.groups:
            raise ValueError(
                f"Expected input channels that are a multiple of groups={self.groups}, got "
                f"{channels} in an input of shape {x.shape}."
            )
        is_transposed = self.__weight_axes__["weight"] == (0, 1)
        whole = channels if is_transposed else self.out_channels
        grouped = self.out_channels if is_transposed else channels
        shape = whole, grouped // self.groups, *self.kernel_size
        fan_in = math.prod(shape[1:])
        self.weight = complete_with_fan_in(self.weight, shape, fan_in)
        self.bias = complete_with_fan_in(self.bias, (self.out_channels,), fan_in)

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
