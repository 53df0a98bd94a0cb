"""Put compiled kernels behind a JAX function, so that every transform still works on it.

An `Operation` is a function written twice: in JAX, and as kernels for its value and its gradient.
The kernels serve plain calls, `grad` and `vmap`. The JAX version serves all the rest: forward mode,
higher derivatives, other platforms, exported programs and programs on several devices.

A call becomes up to three steps, each of which can be computed in either way (see `steps.py`):

    value       _Forward(inputs)                              -> outputs
    jvp         _Forward(inputs)                              -> outputs, saved
                _Tangent(inputs, outputs, saved, tangents)    -> tangents of the outputs
    transposed  _Backward(inputs, outputs, saved, cotangents) -> cotangents of the inputs

The JAX way of the last two steps works from the inputs alone, so differentiating it again needs no
derivative of what was saved. `tests/kernels/test_operation.py` has a small, complete example.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from pytreenet.kernels.backends import matmul_precision
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.sharding import varying_alike
from pytreenet.kernels.steps import (
    Arrays,
    Step,
    Unknown,
    function_of_some,
    usable_target,
    with_zeros,
)

__all__ = ["Arrays", "Operation", "have_shape", "usable_target"]


class Operation(abc.ABC):
    """A function of arrays with compiled kernels. A subclass is a frozen dataclass of options.

    Inputs may be None, or arrays that have no gradient, such as masks. Outputs are floating arrays.
    Call an instance, inside a jitted function, to get the tuple of its outputs.

    The first `example_inputs` inputs, and all results, may have any leading axes of independent
    examples. A `vmap` over only those inputs adds such an axis, so the others get one gradient.
    Any other `vmap` runs the kernels once for each of its *members*, all in one call.
    """

    example_inputs: ClassVar[int] = 0

    @abc.abstractmethod
    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        """The outputs, in JAX."""

    def saved(self, *inputs: Any) -> tuple[Array, ...]:
        """What `forward` saves for `backward` besides the inputs and the outputs, in JAX."""
        return ()

    def suits(self, target: Target, *inputs: Any) -> bool:
        """Whether to use the kernels on inputs of these shapes, none of which is empty."""
        return all(x.dtype == jnp.float32 for x in inputs if x is not None)

    def pays(self, target: Target, members: int, *inputs: Any) -> bool:
        """Like `suits`, but asked at lowering, when `vmap` has added its examples or `members`."""
        return True

    @abc.abstractmethod
    def forward(self, target: Target, inputs: Arrays, save: bool) -> Sequence[Array]:
        """The outputs, by `launch`. If `save` is set, the arrays of `saved` follow them."""

    @abc.abstractmethod
    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        """A cotangent for each input, by `launch`. An input that is not `wanted` may get None.

        `results` is what `forward` gave. An output whose cotangent is zero has None.
        """

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        target = usable_target(*inputs)
        if target is None or not self.suits(target, *inputs):
            return self.reference(*inputs)
        return tuple(_value(_Call(self, target, matmul_precision()), *varying_alike(*inputs)))


def have_shape(shape: tuple[int, ...], arrays: Arrays) -> bool:
    """Whether all arrays that are given have this shape, for use in `suits`.

    JAX would broadcast a smaller array, but a kernel would read past its end.
    """
    return all(x.shape == shape for x in arrays if x is not None)


@dataclass(frozen=True)
class _Call:
    """An operation with the settings that it was traced under. Its steps are traced again later."""

    operation: Operation
    target: Target
    precision: str | None

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        with jax.default_matmul_precision(self.precision):
            return self.operation.reference(*inputs)

    def saved(self, *inputs: Any) -> tuple[Array, ...]:
        with jax.default_matmul_precision(self.precision):
            return self.operation.saved(*inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(call: _Call, *inputs: Any) -> list[Array]:
    outputs = jax.eval_shape(call.reference, *inputs)
    return _Forward(call, save=False)(*inputs, results=outputs)


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(call: _Call, inputs: Any, tangents: Any) -> Any:
    outputs = jax.eval_shape(call.reference, *inputs)
    saved = jax.eval_shape(call.saved, *inputs)
    results = _Forward(call, save=True)(*inputs, results=[*outputs, *saved])
    given = [None if isinstance(t, SymbolicZero) else t for t in tangents]
    changes = _Tangent(call)([*inputs], results, given, results=outputs)
    return results[: len(outputs)], changes


@dataclass(frozen=True)
class _Forward(Step):
    """Takes the inputs. Gives the outputs, and then what is saved if `save` is set."""

    call: _Call
    save: bool

    def plain(self, *inputs: Any) -> list[Array]:
        saved = self.call.saved(*inputs) if self.save else ()
        return [*self.call.reference(*inputs), *saved]

    def compiled(self, *inputs: Any) -> list[Array]:
        return [*self.call.operation.forward(self.call.target, inputs, self.save)]

    def pays(self, members: int, *inputs: Any) -> bool:
        return self.call.operation.pays(self.call.target, members, *inputs)

    def with_examples(self, *mapped: Any) -> Any:
        return _examples_among(self.call.operation, mapped)


@dataclass(frozen=True)
class _Tangent(Step):
    """Takes lists of the inputs, of `_Forward`'s results and of the inputs' tangents.

    It gives the outputs' tangents. It has no kernels: under `grad`, it is only ever transposed.
    """

    call: _Call

    def plain(self, *arguments: Any) -> list[Array]:
        inputs, _, tangents = arguments
        changing = [t is not None for t in tangents]
        function, values = function_of_some(self.call.reference, inputs, changing)
        return [*jax.jvp(function, values, [t for t in tangents if t is not None])[1]]

    def with_examples(self, *mapped: Any) -> Any:
        inputs, results, tangents = mapped
        if not any(inputs):  # The columns of a Jacobian, for example, share one value.
            return None
        operation = self.call.operation
        return (
            _examples_among(operation, inputs),
            _all_true(results),
            _examples_among(operation, tangents),
        )

    def transposed(self, arguments: Any, cotangents: Arrays) -> list[Array]:
        inputs, results, tangents = arguments
        # A product is linear in an input too, and `jax.linear_transpose` may ask for that input.
        if any(isinstance(x, Unknown) for x in (*inputs, *results)):
            return super().transposed(arguments, cotangents)
        wanted = tuple(isinstance(t, Unknown) for t in tangents)
        types = [t.type for t in tangents if isinstance(t, Unknown)]
        step = _Backward(self.call, wanted)
        return step(inputs, results, [*cotangents], results=types)


@dataclass(frozen=True)
class _Backward(Step):
    """Takes lists of the inputs, of `_Forward`'s results and of the outputs' cotangents.

    It gives the cotangents of the inputs that are `wanted`.
    """

    call: _Call
    wanted: tuple[bool, ...]

    def plain(self, *arguments: Any) -> list[Array]:
        inputs, _, cotangents = arguments
        function, values = function_of_some(self.call.reference, inputs, self.wanted)
        outputs, pull_back = jax.vjp(function, *values)
        return [*pull_back(tuple(with_zeros(cotangents, outputs)))]

    def compiled(self, *arguments: Any) -> list[Array]:
        inputs, results, cotangents = arguments
        operation, target = self.call.operation, self.call.target
        found = operation.backward(target, inputs, results, cotangents, self.wanted)
        return [value for value, wanted in zip(found, self.wanted, strict=True) if wanted]

    def pays(self, members: int, *arguments: Any) -> bool:
        inputs, _, _ = arguments
        return self.call.operation.pays(self.call.target, members, *inputs)

    def with_examples(self, *mapped: Any) -> Any:
        inputs, results, cotangents = mapped
        operation = self.call.operation
        if any(self.wanted[operation.example_inputs :]):  # Each example needs its own gradient.
            return None
        return _examples_among(operation, inputs), _all_true(results), _all_true(cotangents)


def _examples_among(operation: Operation, inputs: Arrays) -> list[bool | None]:
    """For each input that is not None, whether that input may have axes of examples."""
    return [None if x is None else i < operation.example_inputs for i, x in enumerate(inputs)]


def _all_true(arrays: Arrays) -> list[bool | None]:
    return [None if x is None else True for x in arrays]
