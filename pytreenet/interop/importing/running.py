"""Running the steps of a capture on JAX's arrays.

A submodule is called as in any other model, so its hooks run and `inspect` sees it. If it is an
imported one, its `forward` claims the call that its parent has announced, and runs that call's
steps as part of the same `Run`.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytreenet._base import (
    KeyPath,
    autocast_dtype,
    compute_dtype,
    describe,
    detach,
    dotted,
    is_array,
    is_inexact,
    printable,
)
from pytreenet.core import Mode, assign, draft_of, read, require_stateful
from pytreenet.interop.importing.problems import Problem, refusal
from pytreenet.interop.importing.replica import is_computed
from pytreenet.interop.importing.sizes import Sizes
from pytreenet.interop.importing.steps import (
    Branch,
    Call,
    Context,
    CustomGradient,
    Operation,
    Program,
    Ref,
    Step,
    Submodule,
    refs_in,
)
from pytreenet.interop.importing.transforms import (
    reads_from_outside,
    run_branch,
    run_with_custom_gradient,
)
from pytreenet.interop.importing.trees import leaves_of, map_leaves, structure_of
from pytreenet.interop.importing.values import (
    Constant,
    Detached,
    Field,
    Value,
    View,
    with_gradient_of,
)
from pytreenet.interop.operators import Updating, find_operator

_announced = contextvars.ContextVar["tuple[Run, Call] | None"]("announced", default=None)


def claim_call(module: Any, inputs: Any) -> Callable[[], Any] | None:
    """A function that runs the steps which the module's parent has captured for this call.

    This is None if there is no such parent, or if a hook has changed the shapes of the inputs.
    """
    announced = _announced.get()
    if announced is None or announced[1].source is not module._source:
        return None
    run, call = announced
    arrays = run.match(call.inputs, inputs)
    return None if arrays is None else functools.partial(run.enter, module, call, arrays)


@contextlib.contextmanager
def _announcing(call: "tuple[Run, Call] | None") -> Iterator[None]:
    token = _announced.set(call)
    try:
        yield
    finally:
        _announced.reset(token)


def _field(module: Any, key: Any) -> Any:
    return getattr(module, key) if is_computed(module, key) else read(module, key)


class Run:
    """One call of an imported module, with all the calls of its submodules."""

    def __init__(self, module: Any, program: Program, sizes: Sizes) -> None:
        self.program, self.sizes = program, sizes
        self.modules: list[tuple[KeyPath, Any]] = [((), module)]  # the calls that are under way
        self.values: dict[Ref, Value] = {}
        self.written: set[KeyPath] = set()
        self.passing: dict[KeyPath, Any] = {}  # written weights that last only for this call
        self.problems: list[Problem] = []

    def start(self, arrays: list[Any]) -> Any:
        self.values = dict(zip(self.program.inputs, map(Value, arrays), strict=True))
        with _announcing(None):
            self._run(self.program.steps)
        if self.problems:
            raise refusal(type(self.modules[0][1]).__name__, self.problems)
        results, assigned = self._read((self.program.results, self.program.assigned))
        for path, array in assigned.items():
            self._write_field(path, array)
        for path in list(self.written):  # Gradients pass through a write only within this call.
            self._write_field(path, detach(self._find(path)))
        return map_leaves(lambda x: self._find(x.path) if isinstance(x, Submodule) else x, results)

    # Arrays

    def _value(self, ref: Ref) -> Value:
        if ref not in self.values:
            if ref in self.program.fields:
                write = functools.partial(self._write_field, self.program.fields[ref])
                self.values[ref] = Field(functools.partial(self._read_field, ref), write)
            elif ref in self.program.constants:
                self.values[ref] = Constant(self.program.constants[ref])
            else:
                raise RuntimeError(
                    "PyTorch's code takes a tensor out of a layer by another way than its result, "
                    "and a hook has changed the shapes of that layer's inputs. Remove the hook."
                )
        return self.values[ref]

    def _read(self, tree: Any) -> Any:
        return map_leaves(
            lambda x: self._value(x).read() if isinstance(x, Ref) else self.sizes(x), tree
        )

    def _find(self, path: KeyPath) -> Any:
        """The field at a path. We start at the innermost call, which may be inside a transform."""
        start, found = next(each for each in self.modules[::-1] if path[: len(each[0])] == each[0])
        return functools.reduce(_field, path[len(start) :], found)

    def _read_field(self, ref: Ref) -> Any:
        path = self.program.fields[ref]
        array = self.passing[path] if path in self.passing else self._find(path)
        return array if jnp.issubdtype(ref.dtype, jnp.inexact) else array.astype(ref.dtype)

    def _write_field(self, path: KeyPath, array: Any) -> None:
        holder, name = self._find(path[:-1]), path[-1]
        if is_computed(holder, name):
            setattr(holder, str(name), array)
            return
        draft = draft_of(holder)
        # A masked layer rewrites its weight before each use, which a plain call need not keep.
        is_own_weight = hasattr(holder, "_source") and not draft.entries[name].slot.role.buffer
        if is_own_weight and draft.scope.mode is Mode.CALL and not holder.training:
            self.passing[path] = array
            return
        require_stateful(holder, repr(name))
        assign(draft, name, array.astype(read(holder, name).dtype))
        self.written.add(path)

    def _write(self, ref: Ref, array: Any, context: Context) -> None:
        value = self._value(ref)
        if not context.has_gradient:
            array = with_gradient_of(value.read(), array)
        value.write(array)

    def _shape(self, ref: Ref) -> tuple[Any, ...]:
        return tuple(map(self.sizes, ref.shape))

    def match(self, expected: Any, given: Any) -> dict[Ref, Any] | None:
        """The array in `given` for each `Ref` in `expected`, or None if the two do not fit."""
        if structure_of(expected) != structure_of(given):
            return None
        arrays: dict[Ref, Any] = {}
        for wanted, leaf in zip(leaves_of(expected), leaves_of(given), strict=True):
            if isinstance(wanted, Ref):
                fits = is_array(leaf) and leaf.shape == self._shape(wanted)
                fits = fits and arrays.setdefault(wanted, leaf) is leaf
            else:
                value = self.sizes(wanted)
                fits = leaf is value or (not is_array(leaf) and leaf == value)
            if not fits:
                return None
        return arrays

    # Steps

    def _run(self, steps: list[Step]) -> None:
        for step in steps:
            match step:
                case Operation():
                    self._operation(step)
                case Call():
                    self._call(step)
                case _:
                    self._transform(step)
            for ref in self.program.last_reads.get(step, ()):
                if ref not in self.program.fields:
                    self.values.pop(ref, None)

    def _operation(self, step: Operation) -> None:
        refs = step.written or leaves_of(step.results)
        try:
            result = self._compute(step, *self._read((step.args, step.kwargs)))
        except NotImplementedError as error:
            cause, fix = f"{step.name}: {error}".rstrip("."), "Register your own version of it."
            self.problems.append(Problem(cause, fix, self.modules[-1][0], step.line))
            result = [ref and jnp.zeros(self._shape(ref), ref.dtype) for ref in refs]
        except Exception as error:
            if step.line is not None:
                error.add_note(printable(f"In {step.name}, from PyTorch's line: {step.line.text}"))
            raise
        if isinstance(result, Updating):
            result, updates = result
            for position, array in updates.items():
                self._write(step.args[position], array, step.context)
        for index, (ref, array) in enumerate(zip(refs, leaves_of(result), strict=False)):
            if ref is None or array is None:  # Only PyTorch's backward pass would read this result.
                continue
            array = self._as_in_pytorch(array, ref, step)
            if step.written:
                self._write(ref, array, step.context)
            elif ref.base is None:
                self.values[ref] = Value(array)
            else:
                self.values[ref] = self._view(step, ref.base, index, array)

    def _compute(self, step: Operation, args: Any, kwargs: Any) -> Any:
        function: Any = step.function or find_operator(step.name)
        if _draws(function):
            kwargs = kwargs | {"rng": self.modules[-1][1].next_key}
        with _computing_in(step.context):
            return function(*args, **kwargs)

    def _as_in_pytorch(self, array: Any, ref: Ref, step: Operation) -> Any:
        """An operator's result in PyTorch's dtype, once we know that it has PyTorch's shape."""
        array = array if isinstance(array, jax.Array) else jnp.asarray(array)
        if array.shape != self._shape(ref) and not self.sizes.are_free:
            raise RuntimeError(
                f"{step.name} gave {describe(array)}, where PyTorch gives the shape "
                f"{self._shape(ref)}. Correct it with ptn.register_operator."
            )
        is_narrowed = autocast_dtype() is not None and is_inexact(array) and is_inexact(ref)
        if not is_narrowed and (array.dtype != ref.dtype or array.weak_type):
            array = array.astype(ref.dtype)
        return array if step.context.has_gradient else detach(array)

    def _view(self, step: Operation, base: Ref, index: int, array: Any) -> View:
        others = {ref: self._value(ref).read() for ref in refs_in((step.args, step.kwargs))}
        keeps_dtype = others.pop(base).dtype == array.dtype

        def select(whole: Any) -> Any:
            arrays = others | {base: whole}
            args, kwargs = map_leaves(
                lambda x: arrays[x] if isinstance(x, Ref) else self.sizes(x),
                (step.args, step.kwargs),
            )
            part = leaves_of(self._compute(step, args, kwargs))[index]
            return part.astype(whole.dtype) if keeps_dtype else part

        kind = Detached if "detach" in step.name else View
        return kind(array, self._value(base), select)

    def _call(self, call: Call) -> None:
        args, kwargs = self._read(call.inputs)
        with _announcing((self, call)), _computing_in(call.context):
            output = self._find(call.path)(*args, **kwargs)
        refs, arrays = refs_in(call.results), [x for x in leaves_of(output) if is_array(x)]
        self._check_output(call, refs, arrays, output)
        for ref, array in zip(refs, arrays, strict=True):
            array = array if call.context.has_gradient or call.source else detach(array)
            if call.written:
                self._write(call.written[0], array, call.context)
            value = self.values.get(ref)
            if call.source is None and ref.base is not None:
                reshape = functools.partial(lax.reshape, new_sizes=array.shape)
                self.values[ref] = View(array, self._value(ref.base), reshape)
            elif isinstance(value, View):
                value.show(array)
            elif value is None or value.read() is not array:
                self.values[ref] = Value(array)

    def _check_output(self, call: Call, refs: list[Ref], arrays: list[Any], output: Any) -> None:
        expected = [self._shape(ref) for ref in refs]
        shapes = [array.shape for array in arrays]
        if self.sizes.are_free:  # Two formulas for one size may look different.
            expected, shapes = _without_free_sizes(expected), _without_free_sizes(shapes)
        if shapes != expected:
            raise ValueError(
                f"{printable(dotted(call.path))} gave {describe(output)}, where PyTorch's code "
                f"around it was captured for the shapes {expected}. A hook must keep the shapes of "
                "a result. To change them, replace the layer."
            )

    def enter(self, module: Any, call: Call, arrays: dict[Ref, Any]) -> Any:
        """Run the steps of a submodule's call. A hook may have given it other arrays."""
        outer = {ref: self._value(ref) for ref in arrays}
        inner = {ref: Value(x) for ref, x in arrays.items() if x is not outer[ref].read()}
        self.values |= inner
        self.modules.append((call.path, module))
        try:
            with _announcing(None):
                self._run(call.steps)
            output = self._read(call.results)
        finally:
            self.modules.pop()
            self.values |= outer
        for ref, value in inner.items():
            if value.writes:
                outer[ref].write(value.read())
        return output

    def _inside(self, arrays: dict[Ref, Any], steps: list[Step], outputs: Any) -> Any:
        """Run steps inside one of JAX's transforms, where they see only these arrays."""
        run = Run(None, self.program, self.sizes)
        run.modules, run.problems = self.modules, self.problems
        run.values = {ref: Value(array) for ref, array in arrays.items()}
        run._run(steps)
        return run._read(outputs)

    def _transform(self, step: Branch | CustomGradient) -> None:
        outside = {ref: self._value(ref).read() for ref in reads_from_outside(step)}
        if isinstance(step, Branch):
            arrays = run_branch(step, outside, self._inside)
        else:
            arrays, written = run_with_custom_gradient(step, outside, self._inside)
            for ref, array in written.items():
                self._write(ref, array, Context(has_gradient=False))
        self.values |= dict(zip(step.results, map(Value, arrays), strict=True))


def _without_free_sizes(shapes: list[Any]) -> list[Any]:
    return [[size if isinstance(size, int) else None for size in shape] for shape in shapes]


def _computing_in(context: Context) -> Any:
    if context.autocast is False:
        return compute_dtype(None)
    return contextlib.nullcontext() if context.autocast is None else compute_dtype(context.autocast)


@functools.cache
def _draws(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:  # A function that is written in C may have no signature.
        return False
