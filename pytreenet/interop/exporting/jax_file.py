"""A ".jax" file: StableHLO, as `jax.export` serialises it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from pytreenet.interop.exporting.call import Call, plain
from pytreenet.interop.exporting.checking import Runner
from pytreenet.interop.exporting.tracing import Program
from pytreenet.interop.exporting.unsupported import Unsupported, blaming

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"
_CALLS_OF_PYTHON = "pure_callback", "io_callback", "debug_callback", "debug_print"


def serialize(call: Call, program: Program) -> bytes:
    program.require_room()
    _require_no_python(program.jaxpr.jaxpr)
    input_order = jax.tree.leaves(_arguments(call, range(len(program.inputs))))

    def model(*args: Any, **kwargs: Any) -> Any:
        outputs = jaxpr_as_fun(program.jaxpr)(*_in_order((args, kwargs), input_order))
        return jax.tree.map(outputs.__getitem__, program.places)

    args, kwargs = _arguments(call, program.inputs)
    exported = jax.export.export(jax.jit(model), platforms=_PLATFORMS)(*args, **kwargs)
    return bytes(exported.serialize())


def runner(contents: bytes, call: Call, program: Program) -> Runner:
    exported = jax.export.deserialize(bytearray(contents))

    def run(arrays: Sequence[np.ndarray]) -> list[Any]:
        args, kwargs = _arguments(call, arrays)
        return _in_order(exported.call(*args, **kwargs), jax.tree.leaves(program.places))

    return run


def _arguments(call: Call, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """What the file takes: the model's arguments, without those that hold no array."""
    return call.split(plain(call.arguments(arrays, settings=False)))


def _in_order(tree: Any, places: list[int]) -> list[Any]:
    """The tree's leaves in the program's order, since JAX's order has each dict's keys sorted."""
    leaves = dict(zip(places, jax.tree.leaves(tree), strict=True))
    return [leaves[place] for place in range(len(places))]


def _require_no_python(jaxpr: Any) -> None:
    for equation in jaxpr.eqns:
        with blaming(equation):
            if equation.primitive.name in _CALLS_OF_PYTHON:
                error = Unsupported()
                error.advice = "which calls Python, and a file cannot. Remove that call."
                raise error
            for inner in jaxprs_in_params(equation.params):
                _require_no_python(inner)
