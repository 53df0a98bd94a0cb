"""Counting the floating-point operations of a jaxpr.

A multiply-add of a matrix product or a convolution counts two, and nothing else counts. A
convolution counts as its definition does, whatever algorithm will run it: every weight at every
output position, padding included. A transposed convolution counts every input position instead.
"""

import math
from typing import Any

import jax

_OUR_CONVOLUTIONS = "conv_forward", "conv_input_grad", "conv_weight_grad"

# The jaxpr does not say how often these primitives run their bodies. Notes call them as follows.
_UNKNOWN_REPEATS = {"while": "a while loop", "pallas_call": "a Pallas kernel"}


class FlopCounter:
    """Counts the FLOPs of equations, and remembers the count of each inner jaxpr.

    `counted_once` collects the kinds of loop whose body was counted once but may run more often.
    """

    def __init__(self) -> None:
        self.counted_once: set[str] = set()
        self._flops_by_id: dict[int, int] = {}
        # We keep the jaxprs that we make alive, so that no other jaxpr gets one of their ids.
        self._own_jaxprs: list[Any] = []

    def of_equation(self, equation: Any) -> int:
        """The FLOPs of an equation and of all within it. A `cond` counts its costliest branch."""
        name = equation.primitive.name
        if name in ("dot_general", "ragged_dot_general"):
            return 2 * _multiply_adds_of_dot(equation)
        if name == "conv_general_dilated":
            return 2 * _multiply_adds_of_lax_convolution(equation)
        if name in _OUR_CONVOLUTIONS:
            return 2 * _multiply_adds_of_our_convolution(equation)
        if name == "compiled_step":
            return self._of_compiled_step(equation)
        counts = [repeats * self._of_jaxpr(body) for body, repeats in inner_jaxprs(equation)]
        if any(counts) and name in _UNKNOWN_REPEATS:
            self.counted_once.add(_UNKNOWN_REPEATS[name])
        return max(counts) if name == "cond" else sum(counts)

    def _of_compiled_step(self, equation: Any) -> int:
        """A compiled kernel counts as its JAX version does. See `kernels/operation.py`."""
        arguments = equation.params["tree"].unflatten([each.aval for each in equation.invars])
        jax_version = jax.make_jaxpr(equation.params["step"].plain)(*arguments)
        self._own_jaxprs.append(jax_version)
        return self._of_jaxpr(jax_version)

    def _of_jaxpr(self, jaxpr: Any) -> int:
        if id(jaxpr) not in self._flops_by_id:
            self._flops_by_id[id(jaxpr)] = sum(map(self.of_equation, getattr(jaxpr, "eqns", ())))
        return self._flops_by_id[id(jaxpr)]


def inner_jaxprs(equation: Any) -> list[tuple[Any, int]]:
    """Each jaxpr inside the equation, and how many times that jaxpr runs."""
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return [(branch, 1) for branch in params["branches"]]
    if name == "custom_linear_solve":
        return [(params["jaxprs"].solve, 1)]
    repeats = 1
    if name == "scan":
        repeats = int(params["length"])
    elif name == "shard_map":  # Its body has the shapes of one device's shards.
        repeats = math.prod(int(params["mesh"].shape[axis]) for axis in _manual_axes(params))
    return [(value, repeats) for value in params.values() if hasattr(value, "eqns")]


def _manual_axes(params: dict[str, Any]) -> Any:
    """The mesh axes that a `shard_map` maps over. The parameter's name depends on JAX's version."""
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def _shapes(equation: Any) -> list[tuple[int, ...]]:
    """The shapes of the two operands and of the result."""
    return [each.aval.shape for each in (*equation.invars[:2], equation.outvars[0])]


def _multiply_adds_of_dot(equation: Any) -> int:
    """Each number on the left meets each free position on the right: m k n for (m, k) @ (k, n)."""
    left, right, _ = _shapes(equation)
    ragged = equation.params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"]
    (_, contracted_axes), (_, batch_axes) = numbers
    group_axes = ragged.rhs_group_dimensions if ragged else ()
    paired_axes = {*contracted_axes, *batch_axes, *group_axes}
    free_sizes = [size for axis, size in enumerate(right) if axis not in paired_axes]
    return math.prod(left) * math.prod(free_sizes)


def _multiply_adds_of_lax_convolution(equation: Any) -> int:
    """Each weight is used once for each example and each position."""
    x, weight, y = _shapes(equation)
    x_axes, _, y_axes = equation.params["dimension_numbers"]  # batch, channel, then the spatial
    dilations = equation.params["lhs_dilation"]
    positions = 1
    for x_axis, y_axis, dilation in zip(x_axes[2:], y_axes[2:], dilations, strict=True):
        is_transposed = dilation > 1
        positions *= min(x[x_axis], y[y_axis]) if is_transposed else y[y_axis]
    return int(y[y_axes[0]] * positions * math.prod(weight))


def _multiply_adds_of_our_convolution(equation: Any) -> int:
    """The same count for each member.

    `kernels/convolution/primitives.py` gives the layout of the operands.
    """
    first, second, result = _shapes(equation)
    geometry = equation.params["geometry"]
    rank = geometry.rank + 2  # Any axes before the last `rank` are those of an ensemble's members.
    weight = result if equation.primitive.name == "conv_weight_grad" else second
    members, batch_size = math.prod(result[:-rank]), first[-rank]
    return int(members * batch_size * math.prod(geometry.out) * math.prod(weight[-rank:]))
