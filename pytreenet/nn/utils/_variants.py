"""The classes of layers that have an adapter, an int8 weight, or both.

Such a layer keeps its other fields, its hooks and its ties, and only its class changes. A subclass
of `Linear` gets a class in which the variant comes between it and `Linear`. So `Dense`, which calls
`super().forward`, applies its activation to the adapted product.

`weight` is a property that gives the float weight which the layer stands for. The layer itself
never reads it, but code that does, such as a parent's `forward`, gets the right numbers.

Pickles name these classes and `_combined`.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp

from pytreenet._base import describe, gathered, widened
from pytreenet.extend import Module, Undrawn, as_array, autocast_dtype, is_running
from pytreenet.kernels import dense
from pytreenet.nn.embedding import Embedding, dequantized_embedding
from pytreenet.nn.linear import Linear, linear


class Variant:
    """What all these classes share. `_stored` is the array that has the weight's shape."""

    __slots__ = ()

    _stored: Any

    def _float_weight(self) -> jax.Array:
        raise NotImplementedError

    def _weight(self) -> Any:
        if isinstance(self._stored, Undrawn):
            return self._stored
        return self._float_weight()

    def _refuse_weight(self, value: Any) -> NoReturn:
        raise AttributeError(
            f"The weight of a {type(self).__name__} is computed, so it cannot be assigned. "
            "Change it before lora or quantize, or after merge_lora."
        )


class Int8(Variant):
    """A layer whose weight is `weight_int8 * weight_scale[:, None]`."""

    __slots__ = ()

    weight_int8: jax.Array
    weight_scale: jax.Array

    @property
    def _stored(self) -> Any:
        return self.weight_int8

    def _float_weight(self) -> jax.Array:
        return self.weight_int8.astype(jnp.float32) * self.weight_scale[..., None]


class _DenseVariant(Variant, Linear, init=False):
    @property
    def in_features(self) -> int:
        return int(self._stored.shape[-1])

    @property
    def out_features(self) -> int:
        return int(self._stored.shape[-2])


class Int8Linear(Int8, _DenseVariant, init=False):
    """A `Linear` from `nn.utils.quantize`."""

    def forward(self, input: Any) -> jax.Array:
        x = as_array(input)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"Expected an input of shape (..., {self.in_features}), got {x.shape}."
            )
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            x = x.astype(jnp.float32)
        if autocast_dtype() is not None and jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(autocast_dtype())
        y = dense(widened(x), self.weight_int8)
        leading = range(y.ndim - 1)
        y *= jnp.expand_dims(gathered(self.weight_scale), leading).astype(y.dtype)
        if self.bias is not None:
            y += jnp.expand_dims(gathered(self.bias), leading).astype(y.dtype)
        return y.astype(x.dtype)  # type: ignore[no-any-return]


class Int8Embedding(Int8, Embedding, init=False):
    """An `Embedding` that shares the table of a quantised head.

    `output_like` is a scalar with the dtype of the rows. As an array, it follows `Module.to`.
    """

    if TYPE_CHECKING:
        output_like: jax.Array

    @property
    def num_embeddings(self) -> int:
        return self.weight_int8.shape[-2]

    @property
    def embedding_dim(self) -> int:
        return self.weight_int8.shape[-1]

    def _float_weight(self) -> jax.Array:
        return super()._float_weight().astype(self.output_like.dtype)

    def forward(self, input: Any) -> jax.Array:
        rows = dequantized_embedding(input, self.weight_int8, self.weight_scale, self.padding_idx)
        return rows.astype(self.output_like.dtype)


class LoRALinear(_DenseVariant, init=False):
    """A `Linear` from `nn.utils.lora`."""

    __weight_axes__: ClassVar = {"weight": (1, 0), "lora_[AB]": (1, 0)}

    if TYPE_CHECKING:  # `lora` adds these to a layer that exists, so they are no constructor's.
        lora_A: jax.Array
        lora_B: jax.Array
        lora_alpha: jax.Array  # As a buffer, it is in the file of the adapters.
        lora_dropout: Module | None

    @property
    def _stored(self) -> Any:
        return self.get_parameter("weight")

    @property
    def _lora_scale(self) -> jax.Array:
        return self.lora_alpha / self.lora_A.shape[-2]

    def _base_output(self, input: Any) -> jax.Array:
        return linear(input, self._stored, self.bias)

    def _base_weight(self) -> jax.Array:
        return self._stored  # type: ignore[no-any-return]

    def forward(self, input: Any) -> jax.Array:
        y, x = self._base_output(input), as_array(input)
        if self.lora_dropout is not None:
            x = self.lora_dropout(x)
        correction = linear(linear(x, self.lora_A) * self._lora_scale, self.lora_B)
        return (y + correction).astype(y.dtype)

    def _float_weight(self) -> jax.Array:
        if is_running(self) and self.lora_dropout is not None and self.lora_dropout.training:
            raise ValueError(
                f"This layer reads the weight of a {type(self).__name__} and does not call it, "
                "which would skip the adapter's dropout. Give that adapter dropout=0."
            )
        base = self._base_weight()
        if isinstance(self.lora_B, Undrawn):  # It will start at zero.
            return base
        factors = gathered(widened(self.lora_B)), gathered(widened(self.lora_A))
        correction = self._lora_scale[..., None, None] * jnp.matmul(*factors, precision="highest")
        return (base + correction).astype(base.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.lora_A.shape[-2]}"


class LoRAInt8Linear(LoRALinear, Int8Linear, init=False):
    """A `Linear` with both an adapter and an int8 weight."""

    @property
    def _stored(self) -> Any:
        return self.weight_int8

    def _base_output(self, input: Any) -> jax.Array:
        return Int8Linear.forward(self, input)

    def _base_weight(self) -> jax.Array:
        return Int8._float_weight(self)


def _compute_weight(cls: type) -> None:
    """In a class's own body, the property would be taken for the default of the field."""
    cls.weight = property(Variant._weight, Variant._refuse_weight)  # type: ignore[attr-defined]


_compute_weight(_DenseVariant)
_compute_weight(Int8Embedding)


def require_plain_weight(layer: Any) -> None:
    if isinstance(layer, Variant):
        raise TypeError(
            f"This {describe(layer)} has an adapter or an int8 weight. "
            "Make this change before lora or quantize, or after merge_lora."
        )


# Changing a layer's class


def plain_class(layer: Module) -> type:
    """The class that the layer had before it became a variant."""
    cls = type(layer)
    if isinstance(cls, _Combined):
        return cls.__bases__[0]
    if isinstance(layer, Variant):
        return Linear if isinstance(layer, Linear) else Embedding
    return cls


def set_variant(draft: Module, variant: type | None) -> None:
    """Change the class of a layer that is being edited. None gives it its plain class again."""
    cls = plain_class(draft)
    if variant is not None:
        cls = variant if issubclass(variant, cls) else _combined(cls, variant)  # type: ignore[arg-type]
    object.__setattr__(draft, "__class__", cls)


class _Combined(type(Module)):  # type: ignore[misc]
    """The metaclass of what `_combined` makes, which tells pickle how to make that class again."""


@functools.cache
def _combined(plain: type, variant: type) -> type:
    prefix = variant.__name__.removesuffix("Linear").removesuffix("Embedding")
    axes = variant.__weight_axes__ | plain.__weight_axes__  # type: ignore[attr-defined]
    # The module's name tells the library whether the class is a user's, whose code may change.
    members = {"__module__": plain.__module__, "__weight_axes__": axes}
    cls: type = _Combined(prefix + plain.__name__, (plain, variant), members, init=False)
    _compute_weight(cls)
    return cls


def _reduce(cls: type) -> tuple[Callable[..., type], tuple[type, ...]]:
    return _combined, cls.__bases__


copyreg.pickle(_Combined, _reduce)  # type: ignore[arg-type]
