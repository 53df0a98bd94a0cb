"""Affine layers."""

from collections.abc import Callable
from typing import Any

import jax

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
from pytreenet.nn._inputs import require_rank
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


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for a layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Module):
    """`y = x @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)`.

    >>> nn.Linear(3, 5).init(0)(jnp.ones((2, 3))).shape
    (2, 5)
    """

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
        weight_init = choose_initializer(weight_init, default, "weight_init", (1, 0))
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
    """A `Linear` that takes `in_features` from `init`'s example input, or from loaded weights."""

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
    """Keras's name for a lazy linear layer and an activation, given by name or as a function.

    >>> nn.Dense(5, "relu").init(0, jnp.ones((2, 3))).weight.shape
    (5, 3)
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
