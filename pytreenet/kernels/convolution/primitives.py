"""Convolution as three JAX primitives, closed under differentiation and vmap.

`sum(conv(x, w) * y)` is linear in each of x, w and y. Each primitive is its gradient in one of
them, as a function of the other two, so the transpose of any primitive is another of the three.
That gives derivatives of every order without differentiating an algorithm. The algorithm is picked
at lowering, when the platform and the shapes that vmap leaves are known.

Arrays are laid out as in `algorithms`, behind one leading axis for each vmap over *members*:
separate convolutions, such as an ensemble's. `members` says which operands have each such axis.
For an ensemble whose members share their input, the forward pass has `((False, True),)`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pytreenet.kernels.backends import may_compile
from pytreenet.kernels.convolution.execute import OPERANDS, Members, execute, result_shape
from pytreenet.kernels.convolution.settings import Settings
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.launch import result_type
from pytreenet.kernels.nans import checkable

_PRIMITIVES = {role: Primitive(f"conv_{role}") for role in OPERANDS}
_RESULT = {"forward": "y", "input_grad": "x", "weight_grad": "w"}
_ROLE = {name: role for role, name in _RESULT.items()}


def bind(
    role: str, a: Array, b: Array, *, geometry: Geometry, settings: Settings, members: Members = ()
) -> Array:
    """Apply the map `role` to its two `OPERANDS`."""
    result: Array = _PRIMITIVES[role].bind(
        a, b, geometry=geometry, settings=settings, members=members
    )
    return result


def _abstract(
    role: str, a: ShapedArray, b: ShapedArray, *, geometry: Geometry, members: Members, **_: Any
) -> ShapedArray:
    shapes, leading = [a.shape, b.shape], []
    for has_axis in members:
        leading.append(shapes[has_axis.index(True)][0])
        shapes = [shape[1:] if has else shape for shape, has in zip(shapes, has_axis, strict=True)]
    shape = (*leading, *result_shape(role, shapes[0], shapes[1], geometry))
    return result_type(a, shape, a.dtype)


def _transpose(
    role: str, wanted: int, cotangent: Array, other: Array, *, members: Members, **params: Any
) -> Array:
    """The cotangent of operand number `wanted`, from the result's cotangent and the other operand.

    For example, `forward` takes (x, w) and gives y. Its operand 1 is w, and the map that gives a w
    is `weight_grad`. That map takes (x, y), so the cotangent of y is its second operand.
    """
    transposed = _ROLE[OPERANDS[role][wanted]]
    other_has_axis = [has[1 - wanted] for has in members]  # The cotangent has every member axis.
    if OPERANDS[transposed][0] == _RESULT[role]:
        levels = tuple((True, has) for has in other_has_axis)
        result = bind(transposed, cotangent, other, members=levels, **params)
    else:
        levels = tuple((has, True) for has in other_has_axis)
        result = bind(transposed, other, cotangent, members=levels, **params)
    # An operand that the members share gets the sum of their cotangents.
    shared = tuple(axis for axis, has in enumerate(members) if not has[wanted])
    return result.sum(shared) if shared else checkable(result)


def _batch(
    role: str,
    args: tuple[Array, Array],
    dims: tuple[int | None, int | None],
    *,
    members: Members,
    **params: Any,
) -> tuple[Array, int]:
    a, b = args
    if role != "weight_grad" and dims[0] is not None and dims[1] is None:
        # The vmap adds examples for the same weights, so its axis joins the batch axis.
        axis = sum(has[0] for has in members)
        a = jnp.moveaxis(a, dims[0], axis)
        counts = a.shape[axis : axis + 2]
        out = bind(role, jax.lax.collapse(a, axis, axis + 2), b, members=members, **params)
        axis = len(members)
        return out.reshape(*out.shape[:axis], *counts, *out.shape[axis + 1 :]), axis
    a, b = (v if d is None else jnp.moveaxis(v, d, 0) for v, d in zip(args, dims, strict=True))
    level = (dims[0] is not None, dims[1] is not None)
    return bind(role, a, b, members=(level, *members), **params), 0


def _register(role: str, primitive: Primitive) -> None:
    def first(cotangent: Array, _: Any, b: Array, **params: Any) -> Array:
        return _transpose(role, 0, cotangent, b, **params)

    def second(cotangent: Array, a: Any, _: Any, **params: Any) -> Array:
        return _transpose(role, 1, cotangent, a, **params)

    def eager(a: Array, b: Array, *, settings: Settings, **params: Any) -> Array:
        settings = replace(settings, target=None)
        return execute(role, jax.default_backend(), a, b, settings=settings, **params)

    def lower(
        platform: str, context: Any, a: Any, b: Any, settings: Settings, **params: Any
    ) -> Any:
        if platform != "cpu" or not may_compile(context):
            settings = replace(settings, target=None)
        run = partial(execute, role, platform, settings=settings, **params)
        return mlir.lower_fun(run, multiple_results=False)(context, a, b)

    primitive.def_impl(eager)
    primitive.def_abstract_eval(partial(_abstract, role))
    ad.defbilinear(primitive, first, second)
    batching.primitive_batchers[primitive] = partial(_batch, role)
    mlir.register_lowering(primitive, partial(lower, "accelerator"))
    mlir.register_lowering(primitive, partial(lower, "cpu"), platform="cpu")


for _role, _primitive in _PRIMITIVES.items():
    _register(_role, _primitive)
