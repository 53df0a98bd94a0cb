"""Put compiled kernels behind a JAX function, so that every transform still works on it.

An `Operation` is a function written twice: in JAX, and as kernels for its value and its gradient.
The kernels serve plain calls, `grad` and `vmap`. The JAX version serves all the rest: forward mode,
higher derivatives, other platforms, exported programs and programs on several devices.

One primitive carries this. Its parameter is a `_Step`, which can be computed in either way:

    value       _Forward(inputs)                            -> outputs
    jvp         _Forward(inputs)                            -> outputs, saved
                _Tangent(inputs, outputs, saved, tangents)  -> tangents of the outputs
    transposed  _Backward(inputs, outputs, saved, cotangents) -> cotangents of the inputs

Which way is decided at lowering. The JAX way of the last two steps works from the inputs alone,
so differentiating it again needs no derivative of what was saved.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pytreenet.kernels.backends import current_target, may_compile
from pytreenet.kernels.llvm.launch import result_type
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.sharding import varying_alike

Arrays = Sequence[Any]  # each an array or None


class Operation(abc.ABC):
    """A function of arrays with compiled kernels. A subclass is a frozen dataclass of options.

    Inputs may be None, or arrays that have no gradient, such as masks. Outputs are floating arrays.
    Call an instance, inside a jitted function, to get the tuple of its outputs.

    The first `example_inputs` inputs, and all results, may have any leading axes of independent
    examples. A `vmap` over only those inputs adds such an axis, so the others get one gradient.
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
        """The outputs, by `launch`. If `save` is set, they are followed by the arrays of `saved`."""

    @abc.abstractmethod
    def backward(
        self,
        target: Target,
        inputs: Arrays,
        results: Sequence[Array],
        cotangents: Arrays,
        wanted: tuple[bool, ...],
    ) -> Arrays:
        """A cotangent for each input, by `launch`. One that is not `wanted` may be None.

        `results` is what `forward` gave. An output whose cotangent is zero has None.
        """

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        target = usable_target(*inputs)
        if target is None or not self.suits(target, *inputs):
            return self.reference(*inputs)
        return tuple(_value(self, target, *varying_alike(*inputs)))


def usable_target(*arrays: Any) -> Target | None:
    """The target to compile for, unless an array is empty, symbolic in size or on a mesh."""
    for kind in (jax.typeof(x) for x in arrays if x is not None):
        mesh = kind.sharding.mesh
        if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return None
        if not all(isinstance(size, int) and size > 0 for size in kind.shape):
            return None
    return current_target()


class _Step(abc.ABC):
    """A function of a tree of arrays that gives a list of arrays."""

    @abc.abstractmethod
    def plain(self, *arguments: Any) -> list[Array]: ...

    def compiled(self, *arguments: Any) -> list[Array]:
        return self.plain(*arguments)

    def pays(self, members: int, *arguments: Any) -> bool:
        return True

    def with_examples(self, *mapped: Any) -> Any:
        """Given which arguments a `vmap` maps, those that would need its axis to take it as examples.

        Both are trees of booleans. None means that the axis can only be one of members.
        """
        return None

    def transposed(self, known: Any, linear: Any, cotangents: Arrays) -> Arrays:
        """Given the types of the last argument, in which the step is linear, its cotangents."""
        outputs, pull_back = jax.vjp(lambda last: self.plain(*known, last), _zeros(linear))
        return pull_back(_filled(cotangents, outputs))[0]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Forward(_Step):
    operation: Operation
    target: Target
    save: bool

    def plain(self, *inputs: Any) -> list[Array]:
        saved = self.operation.saved(*inputs) if self.save else ()
        return [*self.operation.reference(*inputs), *saved]

    def compiled(self, *inputs: Any) -> list[Array]:
        return [*self.operation.forward(self.target, inputs, self.save)]

    def pays(self, members: int, *inputs: Any) -> bool:
        return self.operation.pays(self.target, members, *inputs)

    def with_examples(self, *mapped: Any) -> Any:
        return _examples_among(self.operation, mapped)


@dataclass(frozen=True)
class _Tangent(_Step):
    operation: Operation
    target: Target

    def plain(self, *arguments: Any) -> list[Array]:
        inputs, _, tangents = arguments
        changing = [t is not None for t in tangents]
        function, values = _of_some(self.operation.reference, inputs, changing)
        return [*jax.jvp(function, values, [t for t in tangents if t is not None])[1]]

    def with_examples(self, *mapped: Any) -> Any:
        inputs, results, tangents = mapped
        if not any(inputs):  # as in a Jacobian, whose columns share one value
            return None
        op = self.operation
        return _examples_among(op, inputs), _all(results), _examples_among(op, tangents)

    def transposed(self, known: Any, linear: Any, cotangents: Arrays) -> Arrays:
        wanted = tuple(t is not None for t in linear)
        step = _Backward(self.operation, self.target, wanted)
        found = iter(_bind(step, jax.tree.leaves(linear), *known, [*cotangents]))
        return [next(found) if is_wanted else None for is_wanted in wanted]


@dataclass(frozen=True)
class _Backward(_Step):
    operation: Operation
    target: Target
    wanted: tuple[bool, ...]

    def plain(self, *arguments: Any) -> list[Array]:
        inputs, _, cotangents = arguments
        function, values = _of_some(self.operation.reference, inputs, self.wanted)
        outputs, pull_back = jax.vjp(function, *values)
        return [*pull_back(tuple(_filled(cotangents, outputs)))]

    def compiled(self, *arguments: Any) -> list[Array]:
        inputs, results, cotangents = arguments
        found = self.operation.backward(self.target, inputs, results, cotangents, self.wanted)
        return [value for value, wanted in zip(found, self.wanted, strict=True) if wanted]

    def pays(self, members: int, *arguments: Any) -> bool:
        return self.operation.pays(self.target, members, *arguments[0])

    def with_examples(self, *mapped: Any) -> Any:
        inputs, results, cotangents = mapped
        if any(self.wanted[self.operation.example_inputs :]):  # a gradient for each example
            return None
        return _examples_among(self.operation, inputs), _all(results), _all(cotangents)


@dataclass(frozen=True)
class _Mapped(_Step):
    """A step under `vmap`. `axes` has a 0 or None for each array among the arguments."""

    step: _Step
    axes: tuple[int | None, ...]

    def _map(self, function: Any, arguments: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(arguments)
        mapped = jax.vmap(lambda *each: function(*tree.unflatten(each)), self.axes)
        return mapped(*leaves)  # type: ignore[no-any-return]

    def plain(self, *arguments: Any) -> list[Array]:
        return self._map(self.step.plain, arguments)

    def compiled(self, *arguments: Any) -> list[Array]:
        return self._map(self.step.compiled, arguments)

    def pays(self, members: int, *arguments: Any) -> bool:
        leaves, tree = jax.tree.flatten(arguments)
        pairs = list(zip(leaves, self.axes, strict=True))
        count = next(x.shape[0] for x, axis in pairs if axis is not None)
        one = [
            x if axis is None else jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x, axis in pairs
        ]
        return self.step.pays(members * count, *tree.unflatten(one))

    def transposed(self, known: Any, linear: Any, cotangents: Arrays) -> Arrays:
        leaves, tree = jax.tree.flatten(known)
        types, linear_tree = jax.tree.flatten(linear)
        known_axes, linear_axes = [*self.axes[: len(leaves)]], self.axes[len(leaves) :]
        one_member = [
            t if axis is None else jax.ShapeDtypeStruct(t.shape[1:], t.dtype)
            for t, axis in zip(types, linear_axes, strict=True)
        ]

        def transpose_one(leaves: Any, cotangents: Arrays) -> Any:
            linear = linear_tree.unflatten(one_member)
            return jax.tree.leaves(self.step.transposed(tree.unflatten(leaves), linear, cotangents))

        found = jax.vmap(transpose_one, (known_axes, 0))(leaves, cotangents)
        pairs = zip(found, linear_axes, strict=True)
        return linear_tree.unflatten([x.sum(0) if axis is None else x for x, axis in pairs])  # type: ignore[no-any-return]


def _examples_among(operation: Operation, inputs: Arrays) -> list[bool | None]:
    return [None if x is None else i < operation.example_inputs for i, x in enumerate(inputs)]


def _all(arrays: Any) -> Any:
    return jax.tree.map(lambda _: True, arrays)


def _of_some(function: Any, inputs: Arrays, chosen: Sequence[bool]) -> tuple[Any, list[Any]]:
    """`function` as a function of the chosen inputs alone, and those inputs."""

    def of_chosen(*values: Any) -> Any:
        given = iter(values)
        return function(*(next(given) if c else x for x, c in zip(inputs, chosen, strict=True)))

    return of_chosen, [x for x, c in zip(inputs, chosen, strict=True) if c]


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), types)


def _filled(cotangents: Arrays, outputs: Sequence[Array]) -> list[Array]:
    return [jnp.zeros_like(y) if c is None else c for c, y in zip(cotangents, outputs, strict=True)]


def _types(arrays: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _bind(step: _Step, results: Any, *arguments: Any) -> list[Array]:
    """Apply a step, whose results have the shapes and dtypes of `results`."""
    leaves, tree = jax.tree.flatten(arguments)
    return _step_p.bind(*leaves, step=step, tree=tree, results=_types(results))  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value(operation: Operation, target: Target, *inputs: Any) -> list[Array]:
    outputs = jax.eval_shape(operation.reference, *inputs)
    return _bind(_Forward(operation, target, save=False), outputs, *inputs)


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(operation: Operation, target: Target, inputs: Any, tangents: Any) -> Any:
    outputs = jax.eval_shape(operation.reference, *inputs)
    saved = jax.eval_shape(operation.saved, *inputs)
    results = _bind(_Forward(operation, target, save=True), [*outputs, *saved], *inputs)
    given = [None if isinstance(t, SymbolicZero) else t for t in tangents]
    changes = _bind(_Tangent(operation, target), outputs, [*inputs], results, given)
    return results[: len(outputs)], changes


def _plain(*leaves: Array, step: _Step, tree: Any, results: Any) -> list[Array]:
    return step.plain(*tree.unflatten(leaves))


def _compiled(*leaves: Array, step: _Step, tree: Any, results: Any) -> list[Array]:
    arguments = tree.unflatten(leaves)
    found = step.compiled(*arguments) if step.pays(1, *arguments) else step.plain(*arguments)
    if _types(found) != results:
        raise TypeError(f"The kernels of {step} gave {_types(found)} in place of {results}.")
    return found


def _abstract(*leaves: ShapedArray, results: Any, **_: Any) -> list[ShapedArray]:
    return [result_type(leaves[0], each.shape, each.dtype) for each in results]


def _jvp(leaves: Arrays, tangents: Arrays, **parameters: Any) -> Any:
    changing = [not isinstance(t, ad.Zero) for t in tangents]
    function, values = _of_some(functools.partial(_plain, **parameters), leaves, changing)
    return jax.jvp(function, values, [t for t in tangents if not isinstance(t, ad.Zero)])


def _transpose(cotangents: Arrays, *leaves: Any, step: _Step, tree: Any, results: Any) -> Any:
    *known, linear = tree.unflatten(leaves)
    is_linear = ad.is_undefined_primal
    given = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(leaves)
    if not isinstance(linear, list):  # a value that is linear in an input, such as a product
        function = functools.partial(_plain, step=step, tree=tree, results=results)
        return _transpose_plain(function, leaves, given)
    types = [None if x is None else _types([x.aval if is_linear(x) else x])[0] for x in linear]
    found = jax.tree.leaves(step.transposed(known, types, given))
    padded = [None] * (len(leaves) - len(found)) + found
    return [c if is_linear(x) else None for x, c in zip(leaves, padded, strict=True)]


def _transpose_plain(function: Any, leaves: Arrays, cotangents: Arrays) -> Arrays:
    chosen = [ad.is_undefined_primal(x) for x in leaves]
    function, linear = _of_some(function, leaves, chosen)
    outputs, pull_back = jax.vjp(function, *(ad.zeros_like_aval(x.aval) for x in linear))
    found = iter(pull_back(_filled(cotangents, outputs)))
    return [next(found) if is_chosen else None for is_chosen in chosen]


def _batch(leaves: Arrays, axes: Arrays, *, step: _Step, tree: Any, results: Any) -> Any:
    pairs = list(zip(leaves, axes, strict=True))
    count = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    mapped = _Mapped(step, tuple(None if axis is None else 0 for axis in axes))
    types = [jax.ShapeDtypeStruct((count, *each.shape), each.dtype) for each in results]
    has_axis = [axis is not None for axis in axes]
    needs_axis = jax.tree.leaves(step.with_examples(*tree.unflatten(has_axis)))
    if usable_target(*moved) is None:  # such as a symbolic or sharded number of members
        found = mapped.plain(*tree.unflatten(moved))
    elif needs_axis and all(needs >= has for needs, has in zip(needs_axis, has_axis, strict=True)):
        each = zip(moved, needs_axis, has_axis, strict=True)
        spread = [jax.lax.broadcast(x, (count,)) if needs > has else x for x, needs, has in each]
        found = _bind(step, types, *tree.unflatten(spread))
    else:
        found = _bind(mapped, types, *tree.unflatten(moved))
    return found, [0] * len(found)


def _lower_for_cpu(context: Any, *values: Any, **parameters: Any) -> Any:
    function = _compiled if may_compile(context) else _plain
    return mlir.lower_fun(function)(context, *values, **parameters)


_step_p = Primitive("compiled_step")
_step_p.multiple_results = True
_step_p.def_impl(_plain)
_step_p.def_abstract_eval(_abstract)
ad.primitive_jvps[_step_p] = _jvp
ad.primitive_transposes[_step_p] = _transpose
batching.primitive_batchers[_step_p] = _batch
mlir.register_lowering(_step_p, mlir.lower_fun(_plain))
mlir.register_lowering(_step_p, _lower_for_cpu, platform="cpu")
