"""An ONNX graph in plain Python. `onnx_file.py` turns it into the `onnx` library's classes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pytreenet.interop.exporting.sizes import Shape, Size, fold, is_fixed

# A constant with no more elements than this is stored once for each value, and not for each use.
_SMALL = 64

_SIZE_OPERATORS = {"Add": "Add", "Sub": "Sub", "Mult": "Mul", "Pow": "Pow", "mod": "Mod"}
_SIZE_OPERATORS |= {"max": "Max", "min": "Min"}


class Origin(NamedTuple):
    """The move that made a value from `source`. A later move may undo it, or have no need of it."""

    move: str
    source: "Value"
    axes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph, with its type in JAX. `known` has the numbers of a small constant."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    origin: Origin | None = None
    known: np.ndarray | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def made_by(self, move: str) -> Origin | None:
        return self.origin if self.origin and self.origin.move == move else None


def computed_in(dtype: Any) -> np.dtype[Any]:
    """The dtype of such a value in the file. Runtimes compute next to nothing in bfloat16."""
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


class Node(NamedTuple):
    """One operator. An attribute may be a dtype or a `Body`. An absent input has the name ""."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    name: str


@dataclasses.dataclass(frozen=True)
class Body:
    """A finished graph: that of a loop or a branch, or the outermost one, which has the weights."""

    name: str
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    weights: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class Graph:
    """Collects nodes. Weights, constants and sizes belong to the outermost graph, and the body of
    a loop or a branch reads them from there.
    """

    def __init__(self, weight_names: dict[int, str], reserved_names: Iterable[str]) -> None:
        self.nodes: list[Node] = []
        self.sizes: dict[str, Value] = {}  # By formula. Each is an int64 vector of one element.
        self._first_nodes: list[Node] = []  # These come before all others.
        self._stored: dict[str, np.ndarray] = {}
        self._constants: dict[object, tuple[Any, Value]] = {}
        self._weight_names = weight_names
        self._names = set(reserved_names)
        self._numbers = itertools.count()

    def new_name(self, wish: str) -> str:
        name = wish
        while name in self._names:
            name = f"{wish}_{next(self._numbers)}"
        self._names.add(name)
        return name

    def node(
        self, operator: str, inputs: Sequence[Value | None], count: int, **attributes: Any
    ) -> list[str]:
        """Add a node with `count` outputs, and give their names. None is an absent input."""
        outputs = [self.new_name(operator) for _ in range(count)]
        names = ["" if x is None else x.name for x in inputs]
        self.nodes.append(Node(operator, names, outputs, attributes, outputs[0]))
        return outputs

    def op(
        self,
        operator: str,
        first: Value,
        *others: Value | None,
        shape: Shape | None = None,
        dtype: Any = None,
        **attributes: Any,
    ) -> Value:
        """The output of an operator. By default it has the shape and the dtype of `first`."""
        (name,) = self.node(operator, [first, *others], 1, **attributes)
        dtype = first.dtype if dtype is None else np.dtype(dtype)
        return Value(name, first.shape if shape is None else tuple(shape), dtype)

    def cast(self, x: Value, dtype: Any) -> Value:
        if computed_in(x.dtype) == computed_in(dtype):
            return dataclasses.replace(x, dtype=np.dtype(dtype))
        return self.op("Cast", x, dtype=dtype, to=computed_in(dtype))

    def widened(self, x: Value) -> Value:
        """x in a dtype that all operators take, as few take booleans or small integers."""
        if x.dtype.kind not in "biu":
            return x
        return self.cast(x, np.int32 if np.can_cast(x.dtype, np.int32) else np.int64)

    def constant(self, array: Any) -> Value:
        """The array as a tensor, which is stored once however often it is used."""
        numbers = np.asarray(array)
        weight_name = self._weight_names.get(id(array))
        is_small = weight_name is None and numbers.size <= _SMALL
        key = (numbers.dtype, numbers.shape, numbers.tobytes()) if is_small else id(array)
        if key not in self._constants:
            name = self.new_name(weight_name or "constant")
            self._stored[name] = numbers
            value = Value(name, numbers.shape, numbers.dtype, known=numbers if is_small else None)
            if numbers.dtype != computed_in(numbers.dtype):
                with self.at_the_start():
                    wide = self.op("Cast", value, to=computed_in(numbers.dtype))
                value = dataclasses.replace(value, name=wide.name)
            self._constants[key] = array, value  # Holding the array keeps its `id` from reuse.
        return self._constants[key][1]

    def scalar(self, number: float, dtype: Any) -> Value:
        return self.constant(np.array(number, dtype))

    def vector(self, sizes: Iterable[Size]) -> Value:
        """An int64 vector of sizes or axes, any of which may be symbolic."""
        sizes = tuple(sizes)
        if is_fixed(*sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [self.size(size) for size in sizes]
        if len(parts) == 1:
            return parts[0]
        key = str(sizes)
        if key not in self.sizes:
            with self.at_the_start():
                self.sizes[key] = self.op("Concat", *parts, shape=(len(parts),), axis=0)
        return self.sizes[key]

    def size(self, size: Size) -> Value:
        """A size as an int64 vector of one element."""
        if str(size) not in self.sizes:
            with self.at_the_start():
                self.sizes[str(size)] = fold(
                    size,
                    lambda leaf: self.sizes[leaf] if isinstance(leaf, str) else self.vector([leaf]),
                    self._combine_sizes,
                )
        return self.sizes[str(size)]

    def count(self, size: Size) -> Value:
        """A size as an int64 scalar."""
        if is_fixed(size):
            return self.scalar(size, np.int64)
        return self.op("Squeeze", self.size(size), self.vector([0]), shape=())

    def _combine_sizes(self, operation: str, left: Value, right: Value) -> Value:
        if operation == "floordiv":  # ONNX's Div rounds towards zero, and its Mod as Python's does.
            return self.op("Div", self.op("Sub", left, self.op("Mod", left, right)), right)
        return self.op(_SIZE_OPERATORS[operation], left, right)

    @contextlib.contextmanager
    def _adding_to(self, nodes: list[Node]) -> Iterator[list[Node]]:
        outer, self.nodes = self.nodes, nodes
        try:
            yield nodes
        finally:
            self.nodes = outer

    def at_the_start(self) -> contextlib.AbstractContextManager[list[Node]]:
        """Add nodes to the start of the outermost graph, where every other node can read them."""
        return self._adding_to(self._first_nodes)

    def inner(self) -> contextlib.AbstractContextManager[list[Node]]:
        """Add nodes to a new list, which is for `body`."""
        return self._adding_to([])

    def placeholder(self, shape: Shape, dtype: Any) -> Value:
        """An input of a loop's body."""
        return Value(self.new_name("carried"), tuple(shape), np.dtype(dtype))

    def body(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Body:
        """The nodes added so far under `inner`, as the graph of a loop or a branch."""
        outputs = [self.op("Identity", y) for y in outputs]  # An output must be the body's own.
        nodes, _ = _needed(self.nodes, {y.name for y in outputs})
        return Body(self.new_name("body"), inputs, nodes, outputs)

    def finish(self, inputs: Sequence[Value], outputs: dict[str, Value]) -> Body:
        """The outermost graph, without the nodes and the weights that no output needs."""
        ends = [Node("Identity", [y.name], [name], {}, name) for name, y in outputs.items()]
        nodes, used = _needed([*self._first_nodes, *self.nodes, *ends], set(outputs))
        weights = {name: array for name, array in self._stored.items() if name in used}
        named = [Value(name, y.shape, y.dtype) for name, y in outputs.items()]
        return Body("model", inputs, nodes, named, weights)


def _needed(nodes: Sequence[Node], names: set[str]) -> tuple[list[Node], set[str]]:
    """The nodes that lead to these names, and all the names that those nodes read."""
    kept, names = [], set(names)
    for node in reversed(nodes):
        if names.intersection(node.outputs):
            kept.append(node)
            names.update(_reads(node))
    return kept[::-1], names


def _reads(node: Node) -> Iterator[str]:
    yield from node.inputs
    for attribute in node.attributes.values():
        for inner in attribute.nodes if isinstance(attribute, Body) else ():
            yield from _reads(inner)
