"""PyTorch's symbolic sizes, worked out for the inputs of one call."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Size:
    """A number that follows from the sizes of the model's inputs, such as `2 * batch`."""

    def __init__(self, formula: Any) -> None:
        self.formula = formula


def size_or_number(value: Any) -> Any:
    """A `Size` for one of PyTorch's symbolic numbers, unless it has turned out to be a constant."""
    if not isinstance(value, SYMBOLIC):
        return value
    formula = value.node.expr
    return Size(formula) if formula.free_symbols else _as_python(formula)


def depends_on_data(value: Any) -> bool:
    """Whether a symbolic number, or the shape of a tensor, comes from some tensor's values."""
    if isinstance(value, torch.Tensor):
        return any(map(depends_on_data, value.shape))
    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value))


def is_free(size: Any) -> bool:
    """Whether this is one of the sizes that `jax.export` leaves open."""
    return bool(jax.export.is_symbolic_dim(size))


class Sizes:
    """Gives the value of any `Size`, from the values of PyTorch's symbols."""

    def __init__(self, symbols: Mapping[Any, Any]) -> None:
        self.symbols = dict(symbols)
        self.are_free = any(map(is_free, symbols.values()))
        self._known: dict[Any, Any] = {}

    def __call__(self, size: Any) -> Any:
        """The value of a `Size`. Anything else is returned as it is."""
        if not isinstance(size, Size):
            return size
        if size.formula not in self._known:
            evaluate = self._with_free_sizes if self.are_free else self._with_numbers
            self._known[size.formula] = evaluate(size.formula)
        return self._known[size.formula]

    def _with_numbers(self, formula: Any) -> Any:
        numbers = {symbol: sympy.Integer(size) for symbol, size in self.symbols.items()}
        return _as_python(formula.xreplace(numbers))

    def _with_free_sizes(self, formula: Any) -> Any:
        if formula.is_Symbol:
            return self.symbols[formula]
        if not formula.free_symbols:
            return _as_python(formula)
        name, parts = type(formula).__name__, [self._with_free_sizes(part) for part in formula.args]
        if name in _ROUNDED and type(formula.args[0]).__name__ == "IntTrueDiv":
            return _ROUNDED[name](*map(self._with_free_sizes, formula.args[0].args))
        if name not in _FUNCTIONS:
            raise NotImplementedError(
                f"PyTorch's code computes {formula} from a size, so that size cannot be left free. "
                "Give it a number in shapes=."
            )
        return functools.reduce(_FUNCTIONS[name], parts) if parts[1:] else _FUNCTIONS[name](*parts)


def _as_python(number: Any) -> Any:
    if isinstance(number, sympy.logic.boolalg.BooleanAtom | bool):
        return bool(number)
    return int(number) if number.is_Integer else float(number)


def _as_float(size: Any) -> Any:
    return jnp.asarray(size).astype(float) if is_free(size) else size


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": jax.core.max_dim,
    "Min": jax.core.min_dim,
    "Identity": lambda size: size,
    "ToFloat": _as_float,
    "IntTrueDiv": lambda a, b: _as_float(a) / _as_float(b),
    "FloatTrueDiv": operator.truediv,
    "OpaqueUnaryFn_sqrt": lambda size: _as_float(size) ** 0.5,
    "OpaqueUnaryFn_log2": lambda size: jnp.log(_as_float(size)) / math.log(2),
}

# A quotient of sizes that is rounded to a whole number is a size again.
_ROUNDED: dict[str, Callable[[Any, Any], Any]] = {
    "FloorToInt": operator.floordiv,
    "TruncToInt": operator.floordiv,
    "CeilToInt": lambda a, b: (a + b - 1) // b,
}
