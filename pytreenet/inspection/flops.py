"""Counting the floating-point operations of a jaxpr.

A multiply-add of a matrix product or a convolution counts two, and nothing else counts. A
convolution counts as its definition does, whatever algorithm will run it: every tap at every
output position, padding included, and for a transposed one at every input position.
"""

import math
from typing import Any

import jax

_KERNELS = "conv_forward", "conv_input_grad", "conv_weight_grad"

_UNKNOWN_REPEATS = {"while": "a while loop", "pallas_call": "a Pallas kernel"}


class Counter:
    """`repeats` gathers the things whose body was counted once, though it may run more often."""

    def __init__(self) -> None:
        self.repeats: set[str] = set()
        self._known: dict[int, int] = {}
        self._traced: list[Any] = []  # kept, so that no other jaxpr gets the id of one in `_known`

    def of_equation(self, equation: Any) -> int:
        name = equation.primitive.name
        if name in ("dot_general", "ragged_dot_general"):
            return 2 * _product(equation)
        if name == "conv_general_dilated":
            return 2 * _convolution(equation)
        if name in _KERNELS:
            return 2 * _kernel(equation)
        if name == "compiled_step":
            return self._of_compiled_step(equation)
        bodies = self.bodies(equation)
        counts = [times * self._of_jaxpr(body) for body, times in bodies]
        if any(counts) and name in _UNKNOWN_REPEATS:
            self.repeats.add(_UNKNOWN_REPEATS[name])
        return max(counts) if name == "cond" else sum(counts)

    def bodies(self, equation: Any) -> list[tuple[Any, int]]:
        """Each jaxpr inside the equation, and how many times it runs."""
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            return [(branch, 1) for branch in params["branches"]]
        if name == "custom_linear_solve":
            return [(params["jaxprs"].solve, 1)]
        times = int(params["length"]) if name == "scan" else 1
        if name == "shard_map":  # Its body has the shapes of one device's shards.
            times = math.prod(int(params["mesh"].shape[axis]) for axis in _manual_axes(params))
        return [(value, times) for value in params.values() if hasattr(value, "eqns")]

    def _of_compiled_step(self, equation: Any) -> int:
        """Compiled kernels count as their JAX version does: see `kernels/operation.py`."""
        arguments = equation.params["tree"].unflatten([each.aval for each in equation.invars])
        plain = jax.make_jaxpr(equation.params["step"].plain)(*arguments)
        self._traced.append(plain)
        return self._of_jaxpr(plain)

    def _of_jaxpr(self, jaxpr: Any) -> int:
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = sum(map(self.of_equation, getattr(jaxpr, "eqns", ())))
        return self._known[id(jaxpr)]


def _manual_axes(params: dict[str, Any]) -> Any:
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def _shapes(equation: Any) -> list[tuple[int, ...]]:
    """Those of the two operands and of the result."""
    return [each.aval.shape for each in (*equation.invars[:2], equation.outvars[0])]


def _product(equation: Any) -> int:
    left, right, _ = _shapes(equation)
    ragged = equation.params.get("ragged_dot_dimension_numbers")
    numbers = ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"]
    (_, contracted), (_, batch) = numbers
    paired = {*contracted, *batch, *(ragged.rhs_group_dimensions if ragged else ())}
    return math.prod(left) * math.prod(n for axis, n in enumerate(right) if axis not in paired)


def _convolution(equation: Any) -> int:
    x, weight, y = _shapes(equation)
    x_axes, _, y_axes = equation.params["dimension_numbers"]
    axes = zip(x_axes[2:], y_axes[2:], equation.params["lhs_dilation"], strict=True)
    positions = (min(x[i], y[o]) if dilation > 1 else y[o] for i, o, dilation in axes)
    return int(y[y_axes[0]] * math.prod(positions) * math.prod(weight))


def _kernel(equation: Any) -> int:
    """See `kernels/primitives.py` for the layout."""
    first, second, result = _shapes(equation)
    geometry = equation.params["geometry"]
    own = geometry.rank + 2  # the axes before these are the members'
    weight = result if equation.primitive.name == "conv_weight_grad" else second
    return int(math.prod((*result[:-own], first[-own], *geometry.out, *weight[-own:])))
