"""Steer how XLA fuses JAX's operations into loops on a CPU.

XLA fuses any cheap producer into each of its consumers, however often they read it. Two passes of
six terms then become one pass of 36, and a loop that gains a reshape or a padding may no longer be
vectorised.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pytreenet.kernels.backends import is_portable


def materialize(x: Array) -> Array:
    """The identity. On a CPU, x is computed once into memory, and so is its gradient."""
    result: Array = x if is_portable() else _materialize_p.bind(x)
    return result


def delay(x: Array, until: Array) -> Array:
    """Like `materialize`, but with no gradient, and whatever reads the result waits for `until`.

    XLA runs each operation as early as it can, so it would hold a gradient's large temporaries from
    the forward pass on.
    """
    return _barrier(x, until)


def total(terms: Iterable[Array]) -> Array:
    """Add arrays one by one, which fuses into a single vectorised loop."""
    return functools.reduce(operator.add, terms)


def _barrier(x: Array, until: Array | None = None) -> Array:
    if jax.__version_info__ >= (0, 12):
        kept: Array = lax.optimization_barrier((x, until))[0]
        return kept
    if x.size == 0 or jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    # Older compilers drop barriers before they fuse, but never fuse a scatter. This scatter works
    # in place and writes nothing, since both of its indices are out of range.
    values = jnp.full(2, 0 if until is None else until[(0,) * until.ndim], x.dtype)
    nowhere, axes = np.full((2, x.ndim), -1, np.int32), tuple(range(x.ndim))
    return lax.scatter(x, nowhere, values, lax.ScatterDimensionNumbers((), axes, axes), mode="drop")


def _identity(x: Any) -> Any:
    return x


_materialize_p = Primitive("materialize")
_materialize_p.def_impl(_identity)
_materialize_p.def_abstract_eval(_identity)
ad.deflinear2(_materialize_p, lambda cotangent, _: [materialize(cotangent)])
batching.primitive_batchers[_materialize_p] = lambda args, dims: (materialize(args[0]), dims[0])
mlir.register_lowering(_materialize_p, lambda _, x: [x])
mlir.register_lowering(_materialize_p, mlir.lower_fun(_barrier, False), platform="cpu")
