"""The axes of a weight that hold its inputs and its outputs, as its layer declares them.

A class declares them in `__weight_axes__`, a dict from a field's name or glob to `(in, out)`.
`Linear` has `{"weight": (1, 0)}`. The axes are those of one layer's array, without a stack's.
Where they depend on the instance, `__weight_axes__` may be a property.
"""

import fnmatch
import functools
import inspect
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from pytreenet.core.fields import Initializer
from pytreenet.core.layout import Node
from pytreenet.core.stacks import _ForEach


def declared_axes(layer: Node, field: Hashable, ndim: int) -> tuple[int, int] | None:
    """The input axis and the output axis of the array in `field`, if it is a weight."""
    declared = getattr(layer, "__weight_axes__", {})
    axes = next(
        (declared[glob] for glob in declared if fnmatch.fnmatchcase(str(field), glob)), None
    )
    if axes is None or ndim < 2:
        return None
    is_pair = isinstance(axes, tuple) and len(axes) == 2
    in_range = is_pair and all(type(axis) is int and -ndim <= axis < ndim for axis in axes)
    if not in_range or axes[0] % ndim == axes[1] % ndim:
        raise ValueError(
            f"{type(layer).__name__}.__weight_axes__ gives {axes!r} for {field}, which has {ndim} "
            "axes. Give the input axis and the output axis, such as (1, 0)."
        )
    return axes[0] % ndim, axes[1] % ndim


def for_weight(init: Initializer, axes: tuple[int, int], stack_axes: int) -> Initializer:
    """`init`, made right for a weight with these `(in, out)` axes that follow a stack's axes.

    JAX's initialisers assume that a weight is `(*kernel, in, out)`, so on PyTorch's layout
    `he_normal()` would scale by the wrong fan. Those of `nn.init` must not see a stack's axes
    either. Any other initialiser stays as it is.
    """
    if isinstance(init, _ForEach):
        return _ForEach(for_weight(init.init, axes, stack_axes - 1))
    reads_shape = getattr(getattr(init, "func", init), "__module__", "") == "pytreenet.nn.init"
    if stack_axes > 0 and (reads_shape or _assumes_jax_layout(init)):
        return _ForEach(for_weight(init, axes, stack_axes - 1))
    if not _assumes_jax_layout(init):
        return init
    return functools.partial(_in_jax_layout, init, axes)


def _assumes_jax_layout(init: Any) -> bool:
    """Whether `init` is one of JAX's initialisers and has its default input and output axes."""
    if not inspect.isfunction(init) or not str(init.__module__).startswith("jax."):
        return False
    options = inspect.getclosurevars(init).nonlocals
    fan_axes = options.get("in_axis"), options.get("out_axis")
    return fan_axes == (-2, -1) or options.get("column_axis") == -1


def _in_jax_layout(
    init: Initializer, axes: tuple[int, int], key: jax.Array, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    """Draw a weight as `(*kernel, in, out)`, and then move its last two axes to `axes`.

    For example, the weight of `Conv2d(3, 8, 5)` is `(8, 3, 5, 5)` with `axes=(1, 0)`. It is drawn
    as `(5, 5, 3, 8)`.
    """
    kernel = [size for axis, size in enumerate(shape) if axis not in axes]
    drawn = init(key, (*kernel, shape[axes[0]], shape[axes[1]]), dtype)
    return jnp.moveaxis(drawn, (-2, -1), axes)
