"""Call a kernel from JAX.

A launch can be traced and vmapped, but not differentiated, sharded or exported. So it is made only
while a primitive is lowered for a single CPU device: see `convolution/primitives.py` and
`operation.py`.
"""

import copy
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from pytreenet.kernels.llvm import machine
from pytreenet.kernels.llvm.assembly import Level, assemble
from pytreenet.kernels.llvm.program import Program
from pytreenet.kernels.llvm.target import Target

Kernel = Callable[..., None]
Types = tuple[jax.ShapeDtypeStruct, ...]


@dataclass(frozen=True)
class _Call:
    """All that a kernel's code depends on. An input that is None is passed on as None."""

    kernel: Kernel
    target: Target
    cores: int
    inputs: tuple[jax.ShapeDtypeStruct | None, ...]
    options: tuple[tuple[str, Hashable], ...]
    levels: tuple[Level, ...] = ()


def launch(kernel: Kernel, target: Target, *arrays: Array | None, **options: Hashable) -> Any:
    """The outputs of `kernel(program, *buffers, **options)`, as a list, in their declared order."""
    inputs = tuple(None if a is None else jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays)
    call = _Call(kernel, target, len(os.sched_getaffinity(0)), inputs, tuple(options.items()))
    return _launch_p.bind(*(a for a in arrays if a is not None), call=call)


def result_type(like: ShapedArray, shape: Sequence[int], dtype: Any) -> ShapedArray:
    """The type of an unsharded result that, under `shard_map`, varies as `like` does."""
    sharding = like.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    result: ShapedArray = like.update(
        shape=(*shape,), dtype=dtype, sharding=sharding, weak_type=False
    )
    return result


@functools.lru_cache(64)  # An entry must last from a call's tracing to its lowering.
def _program(call: _Call) -> Program:
    """What the kernel writes for one member. All threads share it, so nothing may change it."""
    program = Program(call.target, call.cores)
    buffers = [None if t is None else program.input(t.shape, t.dtype) for t in call.inputs]
    call.kernel(program, *buffers, **dict(call.options))
    if call.target.checked:
        program.poison()
    program.code.lines, program.code.variables = [], []  # The last phase has its own copy.
    return program


def _results(call: _Call) -> Types:
    members = [level.count for level in call.levels]
    outputs = _program(replace(call, levels=())).buffers["output"]
    return tuple(jax.ShapeDtypeStruct((*members, *each.shape), each.dtype) for each in outputs)


def _abstract(*inputs: ShapedArray, call: _Call) -> list[ShapedArray]:
    return [result_type(inputs[0], each.shape, each.dtype) for each in _results(call)]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> Any:
    """A `vmap` adds a level of members to the same call."""
    pairs = list(zip(arrays, axes, strict=True))
    count = next(a.shape[axis] for a, axis in pairs if axis is not None)
    level = Level(count, tuple(axis is not None for axis in axes))
    moved = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    results = _launch_p.bind(*moved, call=replace(call, levels=(level, *call.levels)))
    return results, [0] * len(results)


def _run(*arrays: Array, call: _Call) -> Sequence[Array]:
    """Compile the kernel and call it. XLA provides the scratch memory, as one more result."""
    results = _results(call)
    if any(level.count == 0 for level in call.levels):
        return [jnp.zeros(each.shape, each.dtype) for each in results]
    # Assembling writes to the program. With a copy, the text and its hash depend on the call alone.
    program = copy.deepcopy(_program(replace(call, levels=())))
    name = call.kernel.__name__.strip("_")
    module = assemble(program, name, call.levels, call.cores)
    symbol = machine.register(name, module.text, call.target)
    # An input that all members share cannot become their results.
    reused = {
        source: result
        for source, result in program.reused.items()
        if all(level.has_axis[source] for level in call.levels)
    }
    scratch = jax.ShapeDtypeStruct((module.scratch,), jnp.float32)
    function = jax.ffi.ffi_call(symbol, [*results, scratch], input_output_aliases=reused)
    return function(*arrays)[:-1]


_launch_p = Primitive("launch_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(_run)
_launch_p.def_abstract_eval(_abstract)
batching.primitive_batchers[_launch_p] = _batch
mlir.register_lowering(_launch_p, mlir.lower_fun(_run), platform="cpu")
