"""Random numbers, and the layers that draw them. They follow PyTorch's distributions, not its bits.

A name that ends in an underscore has no out-of-place form in PyTorch. It returns the new value.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax, random

from pytreenet.interop.operators.arithmetic import add, mul
from pytreenet.interop.operators.creation import given_or
from pytreenet.interop.operators.operands import (
    DType,
    Rng,
    Scalar,
    Size,
    Tensor,
    cast,
    index_dtype,
    is_complex,
    is_number,
    result_dtype,
    spoiled,
    wide,
)
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F

Shape = Sequence[Size]

# The value that SELU tends to at minus infinity.
_SELU_FLOOR = -1.7580993408473766


@implements("rand")
def rand(size: Shape, *, dtype: DType = None, rng: Rng) -> Tensor:
    dtype = given_or(dtype)
    if is_complex(dtype):
        return lax.complex(*random.uniform(rng(), (2, *size), jnp.finfo(dtype).dtype))
    return random.uniform(rng(), size, dtype)


@implements("randn")
def randn(size: Shape, *, dtype: DType = None, rng: Rng) -> Tensor:
    return cast(random.normal(rng(), size, wide(given_or(dtype))), given_or(dtype))


@implements("rand_like")
def rand_like(x: Tensor, *, dtype: DType = None, rng: Rng) -> Tensor:
    return rand(x.shape, dtype=given_or(dtype, x.dtype), rng=rng)


@implements("randn_like")
def randn_like(x: Tensor, *, dtype: DType = None, rng: Rng) -> Tensor:
    return randn(x.shape, dtype=given_or(dtype, x.dtype), rng=rng)


@implements("randint.low", "randint.low_generator")
def randint(low: Size, high: Size, size: Shape, *, dtype: DType = None, rng: Rng) -> Tensor:
    bounds = cast(low, index_dtype()), cast(high, index_dtype())
    return cast(random.randint(rng(), size, *bounds), given_or(dtype, index_dtype()))


@implements("randint.default", "randint.generator")
def randint_below(high: Size, size: Shape, *, dtype: DType = None, rng: Rng) -> Tensor:
    return randint(0, high, size, dtype=dtype, rng=rng)


@implements("randint_like.low_dtype", "randint_like.low_generator_dtype", "random_.from")
def randint_like(x: Tensor, low: Size, high: Size, *, dtype: DType = None, rng: Rng) -> Tensor:
    if high is None:
        raise NotImplementedError("the range has no end. Pass one")
    return randint(low, high, x.shape, dtype=given_or(dtype, x.dtype), rng=rng)


@implements("randint_like", "random_.to")
def randint_like_below(x: Tensor, high: Size, *, dtype: DType = None, rng: Rng) -> Tensor:
    return randint_like(x, 0, high, dtype=dtype, rng=rng)


@implements("randperm")
def randperm(length: Size, *, dtype: DType = None, rng: Rng) -> Tensor:
    order = random.permutation(rng(), jnp.arange(length))
    return cast(order, given_or(dtype, index_dtype()))


@implements("uniform_", "uniform")
def uniform(x: Tensor, low: float, high: float, *, rng: Rng) -> Tensor:
    if is_complex(x.dtype):
        return lax.complex(uniform(x.real, low, high, rng=rng), uniform(x.imag, low, high, rng=rng))
    return cast(random.uniform(rng(), x.shape, wide(x.dtype), low, high), x.dtype)


@implements("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
@implements("normal.float_float")
def normal(
    mean: Tensor, std: Tensor, size: Shape | None = None, *, dtype: DType = None, rng: Rng
) -> Tensor:
    """As in PyTorch, no gradient reaches the mean or the deviation."""
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std)) if size is None else size
    noise = randn(shape, dtype=given_or(dtype, result_dtype(mean, std, 1.0)), rng=rng)
    return lax.stop_gradient(add(mul(noise, std), mean))


@implements("normal_", "normal_functional")
def normal_like(x: Tensor, mean: float, std: float, *, rng: Rng) -> Tensor:
    return normal(mean, std, x.shape, dtype=x.dtype, rng=rng)


@implements("log_normal_", "log_normal")
def log_normal(x: Tensor, mean: float, std: float, *, rng: Rng) -> Tensor:
    return jnp.exp(normal_like(x, mean, std, rng=rng))


@implements("exponential_", "exponential")
def exponential(x: Tensor, rate: float, *, rng: Rng) -> Tensor:
    """It is never 0, as `gumbel_softmax` takes its logarithm."""
    values = random.exponential(rng(), x.shape, wide(x.dtype)) / rate
    return jnp.maximum(cast(values, x.dtype), jnp.finfo(x.dtype).tiny)


@implements("cauchy_", "cauchy")
def cauchy(x: Tensor, median: float, sigma: float, *, rng: Rng) -> Tensor:
    return cast(median + sigma * random.cauchy(rng(), x.shape), x.dtype)


@implements("geometric_", "geometric")
def geometric(x: Tensor, p: float, *, rng: Rng) -> Tensor:
    return cast(random.geometric(rng(), p, x.shape), x.dtype)


@implements("bernoulli_", "bernoulli")
def bernoulli(x: Tensor, p: Tensor = None, *, rng: Rng) -> Tensor:
    """Without `p`, `x` holds the probabilities."""
    chances = jnp.broadcast_to(cast(x if p is None else p, "float32"), x.shape)
    drawn = cast(random.uniform(rng(), x.shape, "float32") < chances, x.dtype)
    return drawn if is_number(p) else spoiled(~((chances >= 0) & (chances <= 1)), drawn)


@implements("poisson")
def poisson(rates: Tensor, *, rng: Rng) -> Tensor:
    return spoiled(~(rates >= 0), cast(random.poisson(rng(), rates), rates.dtype))


@implements("binomial")
def binomial(count: Tensor, p: Tensor, *, rng: Rng) -> Tensor:
    count, p = lax.stop_gradient(jnp.broadcast_arrays(count, p))
    return random.binomial(rng(), count, p, dtype=count.dtype)


@implements("_standard_gamma")
def standard_gamma(concentration: Tensor, *, rng: Rng) -> Tensor:
    values = random.gamma(rng(), concentration, dtype=concentration.dtype)
    return jnp.maximum(values, jnp.finfo(values.dtype).tiny)


@implements("multinomial")
def multinomial(weights: Tensor, count: Size, replacement: bool, *, rng: Rng) -> Tensor:
    """A row that is no distribution gives indices that are out of range."""
    logits = jnp.log(cast(lax.stop_gradient(weights), wide(weights.dtype)))
    if replacement:
        drawn = random.categorical(rng(), logits[..., None, :], shape=(*logits.shape[:-1], count))
    else:
        drawn = lax.top_k(logits + random.gumbel(rng(), logits.shape, logits.dtype), count)[1]
    is_valid = (logits < jnp.inf).all(-1, keepdims=True) & (weights > 0).any(-1, keepdims=True)
    return spoiled(~is_valid, cast(drawn, index_dtype()))


def _kept(shape: Shape, p: float, rng: Rng) -> Tensor:
    return random.uniform(rng(), shape) >= p


def _one_for_each_channel(x: Tensor) -> Shape:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@implements("dropout")
def dropout(x: Tensor, p: float, train: bool, *, rng: Rng) -> Tensor:
    return F.dropout(x, p, rng=rng()) if train and p else x


@implements("native_dropout")
def dropout_with_mask(
    x: Tensor, p: float, train: bool | None, *, rng: Rng
) -> tuple[Tensor, Tensor]:
    factors = dropout(jnp.ones(x.shape), p, train is None or train, rng=rng)
    return cast(x * factors, x.dtype), factors != 0


@implements("feature_dropout")
def feature_dropout(x: Tensor, p: float, train: bool, *, rng: Rng) -> Tensor:
    if not train or not p:
        return x
    return cast(x * dropout(jnp.ones(_one_for_each_channel(x)), p, True, rng=rng), x.dtype)


def _alpha_dropout(name: str, mask_shape: Callable[[Tensor], Shape]) -> None:
    @implements(name)
    def drop(x: Tensor, p: float, train: bool, *, rng: Rng) -> Tensor:
        """Dropped values go to SELU's floor. Then the mean and the variance are restored."""
        if not train or not p:
            return x
        if p == 1:
            return x * 0
        scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        return scale * (jnp.where(_kept(mask_shape(x), p, rng), x, _SELU_FLOOR) - p * _SELU_FLOOR)


_alpha_dropout("alpha_dropout", jnp.shape)
_alpha_dropout("feature_alpha_dropout", _one_for_each_channel)


@implements("rrelu")
def rrelu(x: Tensor, low: Scalar, high: Scalar, training: bool, *, rng: Rng) -> Tensor:
    slopes = uniform(x, low, high, rng=rng) if training else (low + high) / 2
    return jnp.where(x > 0, x, slopes * x)
