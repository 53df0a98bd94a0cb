"""The matrix product of a dense layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from pytreenet.kernels import nans
from pytreenet.kernels.activations import activate, each_activation
from pytreenet.kernels.backends import matmul_precision
from pytreenet.kernels.channelwise import add_bias, has_kernels
from pytreenet.kernels.fusing import fused, offer
from pytreenet.kernels.geometry import channels_first, channels_last
from pytreenet.kernels.llvm import dense as compiled
from pytreenet.kernels.llvm import dots, small_dense
from pytreenet.kernels.llvm.activations import Activation
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.operation import Arrays, Operation
from pytreenet.kernels.xla_loops import total

_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16

# A kernel spends about as long on reading a weight as on multiplying it by so many rows.
_ROWS_FOR_READING = 8

# With fewer multiplications than this, a kernel saves too little to be worth compiling.
_LEAST_WORK = 2**19

# With fewer rows or outputs, XLA is faster, since it fuses each gradient into its reader's loop.
_FEWEST_ROWS = 8
_FEWEST_OUTPUTS = 4


@jax.jit
def dense(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight.T + bias`, for x `(..., in)` and weight `(out, in)`.

    On a CPU, compiled kernels compute all but small products, and read the weight as it is stored.
    bfloat16 and float16 accumulate in float32 and are rounded once, after the bias. The weight may
    also be int8. The result has the dtype of x.
    """
    return _Dense()(x, weight, bias)[0]


def fusing_dense(x: Array, weight: Array, bias: Array | None) -> Array:
    """`dense`, with an offer to take on the next activation (see `fusing.py`).

    If x is the ReLU of an earlier dense layer, that layer has offered the step "linear", and the
    product then skips the zeros of x.
    """
    y = fused("linear", x, operands=(x, weight, bias))
    if y is not None:
        return y
    return _offering_activations(dense(x, weight, bias), (x, weight, bias), after_relu=False)


def _offering_activations(y: Array, operands: Sequence[Any], after_relu: bool) -> Array:
    """A ReLU joins the product. The other activations cost more, and join the bias instead."""
    x, weight, bias = operands
    rows = jax.ShapeDtypeStruct((_rows(y), y.shape[-1]), y.dtype)

    def with_activation(name: Activation) -> Array | None:
        if name == "relu":
            rectified = _dense_beside_relu(*operands, relu=True, after_relu=after_relu)
            return offer(rectified, linear=_after_relu)
        if bias is None or not has_kernels(rows, x, weight, bias):
            return None
        product = _dense_beside_relu(x, weight, None, relu=False, after_relu=after_relu)
        # XLA cancels these transposes, but would copy the product if it were reshaped into rows.
        z = add_bias(channels_first(jnp.atleast_2d(product)), bias)
        return channels_last(activate(name, z)).reshape(product.shape)

    return offer(y, **each_activation(with_activation))


def _after_relu(operands: Sequence[Any]) -> Array:
    y = _dense_beside_relu(*operands, relu=False, after_relu=True)
    return _offering_activations(y, operands, after_relu=True)


@partial(jax.jit, static_argnames=("relu", "after_relu"))
def _dense_beside_relu(
    x: Array, weight: Array, bias: Array | None, *, relu: bool, after_relu: bool
) -> Array:
    """`dense`, and with `relu` its ReLU in the same pass.

    `after_relu` says that x is the result of a ReLU, so that its zeros are worth skipping.
    """
    return _Dense(relu, after_relu)(x, weight, bias)[0]


@dataclass(frozen=True)
class _Dense(Operation):
    relu: bool = False
    after_relu: bool = False
    example_inputs = 1

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        y = _dense_in_jax(*inputs)
        return (nans.relu(y) if self.relu else y,)

    def suits(self, target: Target, *inputs: Any) -> bool:
        x, weight, bias = inputs
        fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
        fits = fits and (bias is None or bias.shape == weight.shape[:1])
        fits = fits and weight.dtype in (*_DTYPES, jnp.int8)
        return fits and all(v.dtype in _DTYPES for v in (x, bias) if v is not None)

    def pays(self, target: Target, members: int, *inputs: Any) -> bool:
        x, weight, _ = inputs
        outputs, depth = weight.shape
        if members > 1 and _is_small(x, weight):  # XLA is slow at a batch of thin products.
            outputs = max(outputs, _FEWEST_OUTPUTS)
        return bool(members * (_rows(x) + _ROWS_FOR_READING) * outputs * depth >= _LEAST_WORK)

    def forward(self, target: Target, inputs: Arrays, save: bool) -> Sequence[Array]:
        x, weight, bias = inputs
        arrays = x.astype(jnp.float32), weight, bias
        if _prefers_dots(target, x, weight):
            (y,) = launch(dots.by_dots, target, *arrays, relu=self.relu)
        elif _is_small(x, weight):
            (y,) = launch(small_dense.value, target, *arrays, relu=self.relu)
        else:
            options = {"relu": self.relu, "has_zeros": self.after_relu}
            (y,) = launch(compiled.by_panels, target, *arrays, **options)
        return [y.astype(x.dtype)]

    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        x, weight, _ = inputs
        dy = cotangents[0].astype(jnp.float32)
        rectified = results[0] if self.relu else None
        found = dense_gradients(target, dy, x, weight, wanted, rectified)
        return [
            d.astype(v.dtype) if w else None for d, v, w in zip(found, inputs, wanted, strict=True)
        ]


def dense_gradients(
    target: Target,
    dy: Array,
    x: Array,
    weight: Array,
    wanted: tuple[bool, ...],
    rectified: Array | None = None,
) -> Arrays:
    """The `wanted` gradients of x, the weight and the bias, in float32, for an `Operation`.

    If the layer ends in a ReLU, then `rectified` is its result, and `dy` is the gradient of that.
    """
    of_x, of_weight, of_bias = wanted
    dx = d_weight = d_bias = None
    leading = tuple(range(dy.ndim - 1))
    is_small = _is_small(x, weight)
    has_zeros, unmasked = rectified is not None, dy
    if rectified is not None:  # XLA drops this if only the small kernel reads the gradient.
        dy = jnp.where(rectified <= 0, 0, dy)
    if _rows(x) < _FEWEST_ROWS or (len(weight) < _FEWEST_OUTPUTS and not is_small):
        if of_weight:
            d_weight = jnp.tensordot(dy, x.astype(dy.dtype), (leading, leading))
        if of_x and weight.dtype == dy.dtype:  # XLA would first widen all of a narrow weight.
            dx = jnp.tensordot(dy, weight, 1)

    # One kernel computes the products that are still missing.
    lacks_dx, lacks_d_weight = of_x and dx is None, of_weight and d_weight is None
    if lacks_dx or lacks_d_weight:
        operands = (weight if lacks_dx else None), (x if lacks_d_weight else None)
        if is_small:
            arrays = unmasked, rectified, *operands
            found = launch(small_dense.gradients, target, *arrays, of_bias=of_bias)
        else:
            options = {"of_bias": of_bias, "has_zeros": has_zeros}
            found = launch(compiled.gradients, target, dy, *operands, **options)
        if lacks_dx:
            dx = found.pop(0)
        if lacks_d_weight:
            d_weight = found.pop(0)
            d_bias = found.pop(0) if of_bias else None
    if of_bias and d_bias is None:
        d_bias = dy.sum(leading)
    return dx, d_weight, d_bias


def _rows(x: Any) -> int:
    return math.prod(x.shape[:-1])


def _is_small(x: Array, weight: Array) -> bool:
    outputs, depth = weight.shape
    return small_dense.suits(_rows(x), depth, outputs)


def _prefers_dots(target: Target, x: Array, weight: Array) -> bool:
    """Dot products pack nothing, but each ends with a sum across lanes, so they must be long."""
    outputs, depth = weight.shape
    few = outputs < target.width or _rows(x) <= min(32, depth // 16)
    return few and depth >= 2 * target.width


def _dense_in_jax(x: Array, weight: Array, bias: Array | None) -> Array:
    """XLA's product. On a CPU, a few rows under a large weight are `(weight @ x.T).T`."""
    out = _out_sharding(x, weight)
    if out is not None and jax.typeof(weight).sharding.mesh.empty:
        # Without a mesh on the weight, JAX cannot tell how to shard the weight's gradient.
        weight = jax.sharding.reshard(weight, NamedSharding(out.mesh, PartitionSpec()))
    if _is_thin(x, weight):
        y = _thin_product(matmul_precision(), x, weight)
    else:
        y = _product(x, weight, out)
    if bias is not None:
        y = y + lax.expand_dims(bias.astype(y.dtype), range(y.ndim - 1))
    return y.astype(x.dtype)


def _product(x: Array, weight: Array, out: NamedSharding | None = None) -> Array:
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = jnp.promote_types(x.dtype, jnp.float32) if floating else x.dtype
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x, weight, axes, preferred_element_type=wide, out_sharding=out)


def _is_thin(x: Array, weight: Array) -> bool:
    """Whether x has a few rows and the weight is large.

    A lone vector does not count, since it is usually one example of many, under vmap.
    """
    if x.ndim < 2 or not all(isinstance(n, int) for n in (*x.shape, *weight.shape)):
        return False
    plain = all(v.dtype == jnp.float32 and jax.typeof(v).sharding.mesh.empty for v in (x, weight))
    return plain and 0 < math.prod(x.shape[:-1]) <= 32 and min(weight.shape) >= 256


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _thin_product(precision: str | None, x: Array, weight: Array) -> Array:
    """XLA's CPU product first repacks its right operand, so the small x goes on the right."""

    def swapped(x: Array, weight: Array) -> Array:
        # Without the barrier, XLA would swap the operands back.
        y: Array = lax.optimization_barrier(_product(weight, x.reshape(-1, x.shape[-1])))
        return y.T.reshape(*x.shape[:-1], len(weight))

    with jax.default_matmul_precision(precision):
        y: Array = lax.platform_dependent(x, weight, cpu=swapped, default=_product)
    return y


@partial(_thin_product.defjvp, symbolic_zeros=True)
def _thin_product_jvp(
    precision: str | None, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The gradients keep the plain order."""
    (x, weight), (dx, dweight) = primals, tangents
    y, terms = _thin_product(precision, x, weight), []
    with jax.default_matmul_precision(precision):
        if not isinstance(dx, SymbolicZero):
            terms.append(_product(dx, weight))
        if not isinstance(dweight, SymbolicZero):
            terms.append(_product(x, dweight))
    return y, total(terms)


def _out_sharding(x: Array, weight: Array) -> NamedSharding | None:
    """The result's sharding under Explicit axes, and otherwise None.

    The batch is sharded as in x. The outputs are sharded as in the weight, unless the batch already
    uses the same mesh axis.
    """
    of_x, of_weight = jax.typeof(x).sharding, jax.typeof(weight).sharding
    mesh = of_weight.mesh if of_x.mesh.empty else of_x.mesh
    if not mesh.explicit_axes:
        return None
    batch, outputs = tuple(of_x.spec)[:-1], of_weight.spec[0]
    clash = set(jax.tree.leaves(batch)) & set(jax.tree.leaves(outputs))
    return NamedSharding(mesh, PartitionSpec(*batch, None if clash else outputs))
