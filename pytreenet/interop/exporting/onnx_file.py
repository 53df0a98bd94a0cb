"""An ".onnx" file: its inputs and outputs around the translated program, and running it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytreenet.interop.exporting.call import Call, Input
from pytreenet.interop.exporting.checking import Runner
from pytreenet.interop.exporting.sizes import as_line, is_fixed
from pytreenet.interop.exporting.tracing import Program
from pytreenet.interop.exporting.translation import Body, Graph, Value, computed_in, translate

_OPSET, _IR_VERSION = 19, 9
_ONLY_FATAL_ERRORS = 4  # Any other error of onnxruntime's is raised, and need not be logged too.


def serialize(call: Call, program: Program) -> bytes:
    from onnx import helper

    program.require_room()
    model = helper.make_model(
        _graph_proto(_graph_of(call, program)),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="pytreenet",
    )
    contents: bytes = model.SerializeToString()
    return contents


def _graph_proto(body: Body) -> Any:
    from onnx import helper, numpy_helper

    def declared(x: Value) -> Any:
        sizes = [int(size) if is_fixed(size) else str(size) for size in x.shape]
        return helper.make_tensor_value_info(x.name, attribute(computed_in(x.dtype)), sizes)

    def attribute(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        return _graph_proto(value) if isinstance(value, Body) else value

    nodes = [
        helper.make_node(
            node.operator,
            node.inputs,
            node.outputs,
            node.name,
            **{key: attribute(value) for key, value in node.attributes.items()},
        )
        for node in body.nodes
    ]
    inputs, outputs = [*map(declared, body.inputs)], [*map(declared, body.outputs)]
    graph = helper.make_graph(nodes, body.name, inputs, outputs)
    for name, array in body.weights.items():
        graph.initializer.append(numpy_helper.from_array(array, name))
    return graph


def _graph_of(call: Call, program: Program) -> Body:
    input_names = [each.name for each in call.inputs]
    output_names = [f"output.{n}" if n in input_names else n for n in program.outputs]
    graph = Graph(call.weight_names(), [*input_names, *output_names])

    pairs = zip(call.inputs, program.inputs, strict=True)
    inputs = [Value(each.name, kind.shape, _file_dtype(each)) for each, kind in pairs]
    with graph.at_the_start():
        rules = _read_sizes(graph, inputs, program)
        for x, kind in zip(inputs, program.inputs, strict=True):
            if x.dtype == np.int64 and kind.dtype != np.int64:
                rules[f"the values of {x.name} to fit in 32 bits"] = _fits_in_32_bits(graph, x)
        zero = _guarded_zero(graph, rules)
    narrowed = [graph.cast(x, kind.dtype) for x, kind in zip(inputs, program.inputs, strict=True)]

    outputs = {}
    for name, y in zip(output_names, translate(graph, program.jaxpr, narrowed), strict=True):
        if zero is not None:  # An output that needs the guards keeps a runtime from dropping them.
            y = graph.op("Reshape", y, graph.op("Add", graph.op("Shape", y), zero), allowzero=1)
        outputs[name] = y
    return graph.finish(inputs, outputs)


def _file_dtype(each: Input) -> np.dtype[Any]:
    return np.dtype(np.int64) if each.was_int64 else computed_in(each.example.dtype)


def _read_sizes(graph: Graph, inputs: Sequence[Value], program: Program) -> dict[str, Value]:
    """Give the graph each free size, from the first axis that has it.

    Returns the rules that the sizes must keep, each as its text and whether it holds. A runtime
    does not check that axes with one name have one size, so that is a rule too.
    """
    rules: dict[str, Value] = {}
    for x in inputs:
        for axis, size in enumerate(x.shape):
            line = None if is_fixed(size) else as_line(size)
            if line is None:
                continue
            name, factor, offset = line
            actual = graph.op("Shape", x, shape=(1,), dtype=np.int64, start=axis, end=axis + 1)
            if str(size) == name and name not in graph.sizes:
                graph.sizes[name] = actual
                continue
            multiple = graph.op("Sub", actual, graph.size(offset))
            graph.sizes.setdefault(name, graph.op("Div", multiple, graph.size(factor)))
            rules[f"axis {axis} of {x.name} to be {size}"] = graph.op(
                "Equal", actual, graph.size(size)
            )
    for limit in program.limits:
        rules[str(limit)] = graph.op("LessOrEqual", graph.size(limit.low), graph.size(limit.high))
    return rules


def _fits_in_32_bits(graph: Graph, x: Value) -> Value:
    """Whether an int64 input survives the cast to JAX's int32, which would wrap it around."""
    flat = graph.op("Reshape", x, graph.vector([-1]), shape=(math.prod(x.shape),))
    bounds = np.iinfo(np.int32)
    below = graph.op("Less", flat, graph.scalar(bounds.min, np.int64), dtype=bool)
    above = graph.op("Greater", flat, graph.scalar(bounds.max, np.int64), dtype=bool)
    count = graph.op("ReduceSum", graph.cast(graph.op("Or", below, above), np.int64), shape=(1,))
    return graph.op("Equal", count, graph.vector([0]), dtype=bool)


def _guarded_zero(graph: Graph, rules: dict[str, Value]) -> Value | None:
    """A zero that can be computed only if all the rules hold, or None if there are none."""
    # ONNX has no assertion. An index out of range is an error, and it shows the node's name.
    zero = None
    for text, holds in rules.items():
        index = graph.cast(graph.op("Not", holds, dtype=bool), np.int64)
        zero = graph.op("Gather", graph.vector([0]) if zero is None else zero, index)
        graph.nodes[-1] = graph.nodes[-1]._replace(name=f"this model needs {text}")
    return zero


def runner(contents: bytes, call: Call, program: Program) -> Runner:
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    try:
        onnx.checker.check_model(contents)
        session = onnxruntime.InferenceSession(contents, options, ["CPUExecutionProvider"])
    except Exception as error:  # These libraries' errors have no common class.
        raise NotImplementedError(
            f"Nothing was exported, as onnxruntime cannot load the result: {error}\n"
            "It lacks many operators for float64, so export model.float(), or to a .jax file."
        ) from error

    def run(arrays: Sequence[np.ndarray]) -> list[Any]:
        pairs = zip(call.inputs, arrays, strict=True)
        return list(
            session.run(None, {each.name: x.astype(_file_dtype(each)) for each, x in pairs})
        )

    return run
