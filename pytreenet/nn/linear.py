"""Affine layers."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pytreenet._base import gathered
from pytreenet.extend import (
    Module,
    as_array,
    cast_operands,
    check_flag,
    check_int,
    declare_parameter,
)
from pytreenet.kernels import fusing_dense
from pytreenet.nn._inputs import require_rank, with_equal_ranks
from pytreenet.nn._parameters import (
    Initializer,
    choose_initializer,
    complete_with_fan_in,
    fan_in_uniform,
)
from pytreenet.nn.activation import by_name


def linear(input: Any, weight: Any, bias: Any = None) -> jax.Array:
    """`input @ weight.T + bias`, over any leading axes. `weight` is `(out, in)`."""
    x, weight = as_array(input), as_array(weight, "The weight")
    bias = None if bias is None else as_array(bias, "The bias")
    require_rank(weight, 2, "a weight")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"Expected a bias of shape {weight.shape[:1]}, got {bias.shape}.")
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"Expected an input of shape (..., {weight.shape[1]}), got {x.shape}.")
    return fusing_dense(*cast_operands(x, weight, gathered(bias)))


def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> jax.Array:
    """`y[o] = input1 @ weight[o] @ input2 + bias[o]`, over any leading axes that both share."""
    a, b = as_array(input1, "input1"), as_array(input2, "input2")
    weight = as_array(weight, "The weight")
    bias = None if bias is None else as_array(bias, "The bias")
    require_rank(weight, 3, "a weight")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"Expected a bias of shape {weight.shape[:1]}, got {bias.shape}.")
    if a.shape[-1:] + b.shape[-1:] != weight.shape[1:] or a.shape[:-1] != b.shape[:-1]:
        raise ValueError(
            f"Expected inputs of shape (..., {weight.shape[1]}) and (..., {weight.shape[2]}) with "
            f"the same leading axes, got {a.shape} and {b.shape}."
        )
    a, b, weight, bias = cast_operands(a, b, gathered(weight), gathered(bias))
    output: jax.Array = jnp.einsum("...i,oij,...j->...o", a, weight, b)
    return output if bias is None else output + with_equal_ranks(bias, output)[0]


class Identity(Module):
    """Returns its input, so that it can take the place of a layer that you want to remove.

        y = x

    The input may be any value, of any shape.

    Arguments:

    - `*args`, `**kwargs`: accepted and ignored.

    >>> nn.Identity(3, bias=False)(jnp.array([1.0, 2.0])).tolist()
    [1.0, 2.0]
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Module):
    """Applies an affine map to the last axis.

        y = x @ weight.T + bias

    The input is `(..., in_features)` and the output is `(..., out_features)`. `weight` is
    `(out_features, in_features)`. The weight and the bias start uniform within
    `1 / sqrt(in_features)` of zero.

    Arguments:

    - `in_features`: the size of the input's last axis.
    - `out_features`: the size of the output's last axis.
    - `bias`: whether the layer has a bias.
    - `device`, `dtype`: where the parameters are placed, and their floating dtype.
    - `weight_init`, `bias_init`: functions of `(key, shape, dtype)` that replace the default
      initialisers, such as those in `jax.nn.initializers`.

    >>> ones = jax.nn.initializers.ones
    >>> layer = nn.Linear(3, 2, weight_init=ones, bias_init=ones).init(0)
    >>> layer(jnp.array([1.0, 2.0, 3.0])).tolist()
    [7.0, 7.0]
    """

    __weight_axes__: ClassVar = {"weight": (1, 0)}

    weight: jax.Array
    bias: jax.Array | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        sizes = check_int(out_features, "out_features", 0), check_int(in_features, "in_features", 0)
        self._declare_parameters(sizes, bias, device, dtype, weight_init, bias_init)

    def _declare_parameters(
        self,
        shape: tuple[int, Any],
        bias: bool,
        device: Any,
        dtype: Any,
        weight_init: Any,
        bias_init: Any,
    ) -> None:
        """Declare a weight `(out, in)` and a bias. A lazy layer passes None as the input size."""
        out_features, in_features = shape
        default = fan_in_uniform(in_features)
        weight_init = choose_initializer(weight_init, default, "weight_init")
        self.weight = declare_parameter(shape, weight_init, device, dtype)
        bias_init = choose_initializer(bias_init, default, "bias_init")
        if check_flag(bias, "bias"):
            self.bias = declare_parameter((out_features,), bias_init, device, dtype)
        else:
            self.bias = None

    @property
    def in_features(self) -> int:
        return self.weight.shape[-1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[-2]

    def forward(self, input: Any) -> jax.Array:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class LazyLinear(Linear):
    """A `Linear` that takes `in_features` from `init`'s example input, or from loaded weights.

        y = x @ weight.T + bias

    The input is `(..., in_features)` and the output is `(..., out_features)`. Until the layer is
    built, `in_features` is None.

    Arguments:

    - `out_features`: the size of the output's last axis.
    - `bias`, `device`, `dtype`, `weight_init`, `bias_init`: as for `Linear`.

    >>> layer = nn.LazyLinear(2)
    >>> layer.in_features, layer.init(0, jnp.ones((4, 3))).in_features
    (None, 3)
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        shape = check_int(out_features, "out_features", 0), None
        self._declare_parameters(shape, bias, device, dtype, weight_init, bias_init)

    def build(self, input: Any) -> None:
        shape = as_array(input).shape
        if not shape:
            raise ValueError("Expected an input of shape (..., features), got a scalar.")
        in_features = shape[-1]
        self.weight = complete_with_fan_in(
            self.weight, (self.out_features, in_features), in_features
        )
        self.bias = complete_with_fan_in(self.bias, (self.out_features,), in_features)


class Dense(LazyLinear):
    """A `LazyLinear` followed by an activation, under its Keras name.

        y = activation(x @ weight.T + bias)

    The input is `(..., in_features)` and the output is `(..., units)`. The weight is
    `(units, in_features)` and starts as in `Linear`, not as in Keras.

    Arguments:

    - `units`: the number of output features.
    - `activation`: a name such as "relu", a function, a module, or None for no activation.
    - `bias`, `device`, `dtype`, `weight_init`, `bias_init`: as for `Linear`.

    >>> nn.Dense(4, "relu").init(0, jnp.ones((2, 3))).weight.shape
    (4, 3)
    """

    def __init__(
        self,
        units: int,
        activation: str | Callable[..., Any] | None = None,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        shape = check_int(units, "units"), None
        self._declare_parameters(shape, bias, device, dtype, weight_init, bias_init)
        self.activation = by_name(activation)

    @property
    def units(self) -> int:
        return self.out_features

    def forward(self, input: Any) -> jax.Array:
        output = super().forward(input)
        return output if self.activation is None else self.activation(output)

    def extra_repr(self) -> str:
        name = getattr(self.activation, "__name__", None)
        return super().extra_repr() + (f", activation={name}" if name else "")


class Bilinear(Module):
    """Combines two inputs through one matrix for each output feature.

        y[o] = x1 @ weight[o] @ x2 + bias[o]

    The inputs are `(..., in1_features)` and `(..., in2_features)`, and the output is
    `(..., out_features)`. `weight` is `(out_features, in1_features, in2_features)`. The weight and
    the bias start uniform within `1 / sqrt(in1_features)` of zero.

    Arguments:

    - `in1_features`, `in2_features`: the sizes of the two inputs' last axes.
    - `out_features`: the size of the output's last axis.
    - `bias`, `device`, `dtype`, `weight_init`, `bias_init`: as for `Linear`.

    >>> layer = nn.Bilinear(2, 3, 1, bias=False, weight_init=jax.nn.initializers.ones).init(0)
    >>> layer(jnp.array([1.0, 2.0]), jnp.array([1.0, 1.0, 2.0])).tolist()
    [12.0]
    """

    __weight_axes__: ClassVar = {"weight": (1, 0)}

    weight: jax.Array
    bias: jax.Array | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
    ) -> None:
        shape = (
            check_int(out_features, "out_features", 0),
            check_int(in1_features, "in1_features"),
            check_int(in2_features, "in2_features", 0),
        )
        default = fan_in_uniform(in1_features)
        weight_init = choose_initializer(weight_init, default, "weight_init")
        self.weight = declare_parameter(shape, weight_init, device, dtype)
        bias_init = choose_initializer(bias_init, default, "bias_init")
        if check_flag(bias, "bias"):
            self.bias = declare_parameter(shape[:1], bias_init, device, dtype)
        else:
            self.bias = None

    @property
    def in1_features(self) -> int:
        return self.weight.shape[-2]

    @property
    def in2_features(self) -> int:
        return self.weight.shape[-1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[-3]

    def forward(self, input1: Any, input2: Any) -> jax.Array:
        return bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        inputs = f"in1_features={self.in1_features}, in2_features={self.in2_features}"
        return f"{inputs}, out_features={self.out_features}, bias={self.bias is not None}"
