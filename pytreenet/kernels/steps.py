"""A JAX primitive for a function that has two versions: compiled, and in JAX.

The primitive's parameter is a `Step`, which holds both. The version is chosen at lowering, where
the platform and the devices are known. Differentiating a step uses its JAX version, and so does
lowering it for anything but a single CPU device. `operation.py` and `updates.py` define the steps.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pytreenet.kernels.backends import current_target, may_compile
from pytreenet.kernels.llvm.launch import result_type
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.nans import checkable

Arrays = Sequence[Any]  # Each item is an array or None.


def usable_target(*arrays: Any) -> Target | None:
    """The target to compile for, unless an array is empty, symbolic in size or on a mesh."""
    for kind in (jax.typeof(x) for x in arrays if x is not None):
        mesh = kind.sharding.mesh
        if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return None
        if not all(isinstance(size, int) and size > 0 for size in kind.shape):
            return None
    return current_target()


class Step(abc.ABC):
    """A function that takes trees of arrays and gives a list of arrays. It must be hashable."""

    @abc.abstractmethod
    def plain(self, *arguments: Any) -> list[Array]:
        """The results, in JAX."""

    def compiled(self, *arguments: Any) -> list[Array]:
        """The results, by compiled kernels."""
        return self.plain(*arguments)

    def pays(self, members: int, *arguments: Any) -> bool:
        """Whether `compiled` is the faster, for so many members with arguments of these types."""
        return True

    def with_examples(self, *mapped: Any) -> Any:
        """Which arguments need the axis of a `vmap`, if the step is to take it as more examples.

        `mapped` has the structure of the arguments, and is true for those that have the axis. The
        answer has that structure too. None means that the step must run once for each member.

        A dense layer of `(x, weight, bias)` answers `[True, False, False]`. A `vmap` over x then
        adds rows to one product, while a `vmap` over the weight makes a product for each member.
        """
        return None

    def transposed(self, arguments: Any, cotangents: Arrays) -> list[Array]:
        """The cotangent of each argument that is an `Unknown`. The step is linear in those."""
        leaves, tree = _flatten(arguments)
        function, unknowns = function_of_some(
            lambda *each: self.plain(*tree.unflatten(each)),
            leaves,
            [isinstance(leaf, Unknown) for leaf in leaves],
        )
        zeros = [ad.zeros_like_aval(unknown.type) for unknown in unknowns]
        outputs, pull_back = jax.vjp(function, *zeros)
        return [*pull_back(with_zeros(cotangents, outputs))]

    def __call__(self, *arguments: Any, results: Sequence[Any]) -> list[Array]:
        """Apply the step. Its results have the shapes and dtypes of `results`."""
        leaves, tree = _flatten(arguments)
        found = _step_p.bind(*leaves, step=self, tree=tree, results=_types(results))
        return [checkable(y) for y in found]


@dataclass(frozen=True)
class Unknown:
    """While a step is transposed, this stands for an argument whose cotangent is asked for."""

    type: ShapedArray


@dataclass(frozen=True)
class _Mapped(Step):
    """A step under `vmap`. `axes` has a 0 or None for each array among the arguments."""

    step: Step
    axes: tuple[int | None, ...]

    def _map(self, function: Callable[..., list[Array]], arguments: Any) -> list[Array]:
        leaves, tree = _flatten(arguments)
        return jax.vmap(lambda *each: function(*tree.unflatten(each)), self.axes)(*leaves)

    def plain(self, *arguments: Any) -> list[Array]:
        return self._map(self.step.plain, arguments)

    def compiled(self, *arguments: Any) -> list[Array]:
        return self._map(self.step.compiled, arguments)

    def pays(self, members: int, *arguments: Any) -> bool:
        leaves, tree = _flatten(arguments)
        pairs = list(zip(leaves, self.axes, strict=True))
        of_one_member = [
            x if axis is None else jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x, axis in pairs
        ]
        return self.step.pays(members * _member_count(pairs), *tree.unflatten(of_one_member))

    def transposed(self, arguments: Any, cotangents: Arrays) -> list[Array]:
        """Transpose each member. A shared unknown gets the sum of the members' results."""
        leaves, tree = _flatten(arguments)
        pairs = list(zip(leaves, self.axes, strict=True))
        unknown_axes = [axis for x, axis in pairs if isinstance(x, Unknown)]
        known_axes = [axis for x, axis in pairs if not isinstance(x, Unknown)]
        transpose_one, known = function_of_some(
            lambda cotangents, *each: self.step.transposed(tree.unflatten(each), cotangents),
            [cotangents, *(_of_one_member(x, axis) for x, axis in pairs)],
            [True, *(not isinstance(x, Unknown) for x in leaves)],
        )
        found = jax.vmap(transpose_one, (0, *known_axes))(*known)
        return [
            x.sum(0) if axis is None else x for x, axis in zip(found, unknown_axes, strict=True)
        ]


def _flatten(arguments: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose annotations hide the methods of its second result."""
    return jax.tree.flatten(arguments)


def _of_one_member(x: Any, axis: int | None) -> Any:
    """An `Unknown` without the axis of the members. `vmap` itself removes an array's axis."""
    if axis is None or not isinstance(x, Unknown):
        return x
    return Unknown(result_type(x.type, x.type.shape[1:], x.type.dtype))


def _member_count(arrays_and_axes: Sequence[tuple[Any, int | None]]) -> int:
    count: int = next(x.shape[axis] for x, axis in arrays_and_axes if axis is not None)
    return count


def function_of_some(
    function: Callable[..., Any], inputs: Arrays, chosen: Sequence[bool]
) -> tuple[Callable[..., Any], list[Any]]:
    """`function` as a function of the chosen inputs alone, and those inputs.

    `function_of_some(f, [a, b, c], [True, False, True])` is `(lambda x, z: f(x, b, z), [a, c])`.
    """

    def of_chosen(*values: Any) -> Any:
        given = iter(values)
        return function(*(next(given) if c else x for x, c in zip(inputs, chosen, strict=True)))

    return of_chosen, [x for x, c in zip(inputs, chosen, strict=True) if c]


def with_zeros(cotangents: Arrays, outputs: Sequence[Array]) -> list[Array]:
    """The cotangents of some outputs, with zeros in place of None."""
    return [jnp.zeros_like(y) if c is None else c for c, y in zip(cotangents, outputs, strict=True)]


def _types(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _plain(*leaves: Array, step: Step, tree: Any, results: Any) -> list[Array]:
    return step.plain(*tree.unflatten(leaves))


def _compiled(*leaves: Array, step: Step, tree: Any, results: Any) -> list[Array]:
    arguments = tree.unflatten(leaves)
    found = step.compiled(*arguments) if step.pays(1, *arguments) else step.plain(*arguments)
    if _types(found) != results:
        raise TypeError(f"The kernels of {step} gave {_types(found)} in place of {results}.")
    return found


def _abstract(*leaves: ShapedArray, results: Any, **_: Any) -> list[ShapedArray]:
    return [result_type(leaves[0], each.shape, each.dtype) for each in results]


def _jvp(leaves: Arrays, tangents: Arrays, **parameters: Any) -> Any:
    changing = [not isinstance(t, ad.Zero) for t in tangents]
    function, values = function_of_some(functools.partial(_plain, **parameters), leaves, changing)
    return jax.jvp(function, values, [t for t in tangents if not isinstance(t, ad.Zero)])


def _transpose(cotangents: Arrays, *leaves: Any, step: Step, tree: Any, results: Any) -> Arrays:
    given = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(leaves)
    marked = [Unknown(x.aval) if ad.is_undefined_primal(x) else x for x in leaves]
    found = iter(step.transposed(tree.unflatten(marked), given))
    return [next(found) if isinstance(x, Unknown) else None for x in marked]


def _batch(leaves: Arrays, axes: Arrays, *, step: Step, tree: Any, results: Any) -> Any:
    """The new axis counts examples if the step allows that, and otherwise counts members."""
    pairs = list(zip(leaves, axes, strict=True))
    count = _member_count(pairs)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    types = [jax.ShapeDtypeStruct((count, *each.shape), each.dtype) for each in results]
    mapped = _Mapped(step, tuple(None if axis is None else 0 for axis in axes))
    if usable_target(*moved) is None:  # The new axis may be empty, symbolic or sharded.
        found = mapped.plain(*tree.unflatten(moved))
    elif (examples := _as_examples(step, tree, moved, mapped.axes, count)) is not None:
        found = step(*tree.unflatten(examples), results=types)
    else:
        found = mapped(*tree.unflatten(moved), results=types)
    return found, [0] * len(found)


def _as_examples(step: Step, tree: Any, leaves: Arrays, axes: Arrays, count: int) -> Arrays | None:
    """The arguments with `count` examples along their first axis, if the step can take them so."""
    has_axis = [axis is not None for axis in axes]
    needs_axis = step.with_examples(*tree.unflatten(has_axis))
    if needs_axis is None:
        return None
    each = list(zip(leaves, has_axis, jax.tree.leaves(needs_axis), strict=True))
    if any(has and not needs for _, has, needs in each):
        return None
    return [jax.lax.broadcast(x, (count,)) if needs and not has else x for x, has, needs in each]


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
