"""Attention through cuDNN's fused kernel, on NVIDIA GPUs.

`jax.nn.dot_product_attention` reaches that kernel, but only for plain calls and first gradients. So
that function is called as late as possible, when a program is lowered for one GPU. Until then a
primitive stands for the call, and sends forward mode, higher derivatives and `vmap` to
`attention_jax`.

Here a query, key or value is `(*batch, heads, time, size)`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from pytreenet.kernels import attention_jax, backends
from pytreenet.kernels.attention_jax import Options

# After `(q, k, v)`, a "tangent" takes their tangents, and "gradients" the output's cotangent.
Step = Literal["value", "tangent", "gradients"]

# These limits hold on every GPU from Ampere on. Newer GPUs take more.
_OLDEST_GPU = 8.0
_LARGEST_HEAD = 128
_MOST_HEADS = 2**16 - 1  # This counts the heads of the whole batch.
_MOST_ELEMENTS = 2**31 - 1

# cuDNN has gaps below one tile of queries or keys, where it would gain little.
_SHORTEST = 64


def is_available() -> bool:
    """Whether JAX computes on GPUs that have the kernel, and `use_backend` has not ruled it out."""
    if jax.default_backend() != "gpu" or backends.jax_is_asked_for():
        return False
    return all(
        "cuda" in device.client.platform_version and float(device.compute_capability) >= _OLDEST_GPU
        for device in jax.local_devices()
    )


def suits(q: Array, k: Array, v: Array, options: Options) -> bool:
    """Whether cuDNN takes these inputs, which have no mask, and gives what `attention_jax` does."""
    for x in (q, k, v):
        if not jax.typeof(x).sharding.mesh.empty or not all(isinstance(n, int) for n in x.shape):
            return False
    *heads, queries, size = q.shape
    keys = k.shape[-2]
    return (
        q.dtype in (jnp.bfloat16, jnp.float16)
        and size == v.shape[-1]
        and size in range(8, _LARGEST_HEAD + 1, 8)
        and min(queries, keys) >= _SHORTEST
        and 0 < math.prod(heads) <= _MOST_HEADS
        and math.prod(heads) * max(queries, keys) * size <= _MOST_ELEMENTS
        and (not options.causal or (queries == keys and not options.open_keys))
        and options.rate == 0
        and options.scale > 0
        and _jax_accepts(q, k, v, options)
    )


def _jax_accepts(q: Array, k: Array, v: Array, options: Options) -> bool:
    """JAX makes its own checks, of cuDNN's version and of the GPU, while it traces."""
    try:
        jax.eval_shape(functools.partial(_compute, _with_cudnn, "gradients", options), q, k, v, q)
    except (RuntimeError, ValueError):
        return False
    return True


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def attention(q: Array, k: Array, v: Array, options: Options) -> Array:
    """The output, for inputs that `suits` accepts. Its gradient computes the output again."""
    output: Array = _cudnn_p.bind(q, k, v, step="value", options=options)[0]
    return output


@attention.defjvp
def _attention_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Array, Array]:
    q, k, v = primals
    (change,) = _cudnn_p.bind(q, k, v, *tangents, step="tangent", options=options)
    return attention(q, k, v, options), change


def _with_cudnn(q: Array, k: Array, v: Array, options: Options) -> Array:
    arrays = [x.reshape(-1, *x.shape[-3:]).swapaxes(1, 2) for x in (q, k, v)]
    output: Array = jax.nn.dot_product_attention(
        *arrays, scale=options.scale, is_causal=options.causal, implementation="cudnn"
    )
    return output.swapaxes(1, 2).reshape(q.shape)


def _with_jax(q: Array, k: Array, v: Array, options: Options) -> Array:
    return attention_jax.output(q, k, v, (), None, options)


def _compute(
    attend: Callable[..., Array], step: Step, options: Options, *arrays: Array
) -> list[Array]:
    function, heads, others = functools.partial(attend, options=options), arrays[:3], arrays[3:]
    if step == "value":
        return [function(*heads)]
    if step == "tangent":
        return [jax.jvp(function, heads, others)[1]]
    return [*jax.vjp(function, *heads)[1](*others)]


def _plain(*arrays: Array, step: Step, options: Options) -> list[Array]:
    return _compute(_with_jax, step, options, *arrays)


def _abstract(*arrays: ShapedArray, step: Step, options: Options) -> list[ShapedArray]:
    results = arrays[:3] if step == "gradients" else arrays[:1]
    return [x.update(weak_type=False) for x in results]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    filled = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(functools.partial(_plain, **parameters), [*arrays], filled)


def _transpose(cotangents: Sequence[Any], *arrays: Any, step: Step, options: Options) -> Any:
    given = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    linear = [ad.is_undefined_primal(x) for x in arrays]
    if step == "tangent":
        gradients = _cudnn_p.bind(*arrays[:3], *given, step="gradients", options=options)
        found = [None, None, None, *gradients]
    else:  # The value is linear in v, and the gradients are linear in the cotangent.
        point = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in arrays]
        found = jax.vjp(functools.partial(_plain, step=step, options=options), *point)[1](given)
    return [x if is_linear else None for x, is_linear in zip(found, linear, strict=True)]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], **parameters: Any) -> Any:
    results = jax.vmap(functools.partial(_plain, **parameters), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _lower_for_cuda(context: Any, *values: Any, step: Step, options: Options) -> Any:
    is_one_device = getattr(context.module_context.axis_context, "num_devices", None) == 1
    if step == "tangent" or not is_one_device or not backends.may_compile(context):
        return mlir.lower_fun(_plain)(context, *values, step=step, options=options)
    # Outside a `shard_map`, JAX's call asks for the program's devices, which are unknown here.
    function = jax.shard_map(
        functools.partial(_compute, _with_cudnn, step, options),
        mesh=AbstractMesh((1,), ("gpu",), (AxisType.Auto,)),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return mlir.lower_fun(function)(context, *values)


_cudnn_p = Primitive("cudnn_attention")
_cudnn_p.multiple_results = True
_cudnn_p.def_impl(_plain)
_cudnn_p.def_abstract_eval(_abstract)
ad.primitive_jvps[_cudnn_p] = _jvp
ad.primitive_transposes[_cudnn_p] = _transpose
batching.primitive_batchers[_cudnn_p] = _batch
mlir.register_lowering(_cudnn_p, mlir.lower_fun(_plain))
mlir.register_lowering(_cudnn_p, _lower_for_cuda, platform="cuda")
