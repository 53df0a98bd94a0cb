"""From the flat graph of `torch.export` to steps that are nested as the layers' calls are."""

import operator
from typing import Any

import torch
from jax import lax
from torch.export.graph_signature import InputKind

from pytreenet._base import KeyPath, dotted, to_numpy, warn_user
from pytreenet.interop.importing.copying import jax_dtype
from pytreenet.interop.importing.marks import MARK, TENSOR, Mark
from pytreenet.interop.importing.problems import Line, Problem, refusal
from pytreenet.interop.importing.recording import Recording
from pytreenet.interop.importing.resolving import (
    ON_SCALARS,
    Plan,
    arguments_for_jax,
    decompose,
    plan_for,
)
from pytreenet.interop.importing.sizes import SYMBOLIC, depends_on_data, size_or_number
from pytreenet.interop.importing.steps import (
    Arm,
    Branch,
    Call,
    Context,
    CustomGradient,
    Operation,
    Program,
    Ref,
    Step,
    find_last_reads,
    refs_in,
    walk,
    without_unused,
)
from pytreenet.interop.importing.trees import map_leaves
from pytreenet.interop.importing.watching import STRAY_WEIGHT
from pytreenet.interop.operators import find_operator

_SHAPE_FROM_DATA = (
    "gives a shape that depends on a tensor's values",
    "Keep the shape, and mask with torch.where.",
)
_OVERFLOWS = (
    "a product of 64-bit integers may not fit in JAX's 32 bits",
    'Use jax.config.update("jax_enable_x64", True).',
)
_LARGEST_SAFE_FACTOR = 2**20
_CHECKS = ("aten._assert", "aten.sym_constrain", "aten._print", "profiler.")
_READS_SCALAR = ("aten.item.default", "aten._local_scalar_dense.default")
_DEEPEST_DECOMPOSITION = 6


def translate(recording: Recording) -> Program:
    return _Translator(recording).program()


class _Translator:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.problems = list(recording.problems)
        self.impossible: dict[Step, Problem] = {}  # These count only if their results are used.
        self.constants: dict[Ref, Any] = {}
        self.memory: dict[Ref, Any] = {}  # the storage of each tensor, which its views share
        self.steps: list[Step] = []  # the list to which the next step is added
        self.open: list[tuple[Any, list[Step]]] = []  # each unfinished step, and its parent's list
        self.results: Any = None
        self.context = Context()
        self.line: Line | None = None
        self.depth = 0

    def program(self) -> Program:
        exported = self.recording.exported
        placeholders = exported.graph.find_nodes(op="placeholder")
        refs = [self._ref(node.meta.get("val")) for node in placeholders]
        inputs, fields, removed, plain_tensors = [], {}, set(), {}
        weights = self.recording.replica.weights
        for ref, spec in zip(refs, exported.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                inputs.append(ref)
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                fields[ref] = tuple(spec.target.split(".")[1:])
            else:  # A weight that the code reaches through a list or a closure comes this way.
                tensor = exported.constants[spec.target]
                if tensor.untyped_storage() not in weights:
                    self.constants[ref] = to_numpy(tensor, spec.target)
                    plain_tensors[self.memory[ref]] = spec.target.removeprefix("model.")
                elif (path := weights[tensor.untyped_storage()]) is not None:
                    fields[ref] = path
                else:
                    removed.add(ref)
        try:
            self._inline(exported.graph_module, refs)
        except Exception:
            if not self.problems:  # The graph of code that we refuse anyway may be past reading.
                raise

        needed = set(refs_in(self.results))
        steps = without_unused(self.steps, needed)
        self.problems += [self.impossible[step] for step in walk(steps) if step in self.impossible]
        if not removed.isdisjoint(needed):
            self.problems.append(Problem(*STRAY_WEIGHT, (), None))
        if self.problems:
            raise refusal(type(self.recording.replica.root).__name__, self.problems)
        last_reads = find_last_reads(steps, self.results)
        self._warn_of_lost_state(steps, plain_tensors)
        results, assigned = self.results
        return Program(inputs, fields, self.constants, steps, results, assigned, last_reads)

    def _warn_of_lost_state(self, steps: list[Step], plain_tensors: dict[Any, str]) -> None:
        written = {
            self.memory.get(ref) for step in walk(steps) for ref in getattr(step, "written", ())
        }
        lost = [name for memory, name in plain_tensors.items() if memory in written]
        lost += map(dotted, self.recording.lost_state)
        if lost:
            warn_user(
                f"{type(self.recording.replica.root).__name__} reads and then assigns "
                f"{', '.join(lost[:5])} in forward. Each call of the imported model starts from "
                "the value at the import, which is right only for a cache. Keep state in a buffer "
                "of a fixed shape and dtype."
            )

    def _ref(self, value: Any, arguments: Any = ()) -> Any:
        """A name for what a node gives. A tensor that shares an argument's memory is its view."""
        if isinstance(value, list | tuple):
            return [self._ref(item, arguments) for item in value]
        if isinstance(value, torch.Tensor):
            memory = value.untyped_storage()
            base = next((ref for ref in arguments if self.memory.get(ref) is memory), None)
            ref = Ref(tuple(map(size_or_number, value.shape)), jax_dtype(value.dtype), base)
            self.memory[ref] = memory
            return ref
        if depends_on_data(value):
            kind = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(value))
            return Ref((), jax_dtype(kind or torch.float32))
        return size_or_number(value)

    def _inline(self, module: Any, inputs: list[Any]) -> Any:
        """Add the steps of a graph, and return its outputs."""
        named = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))

        def resolve(tree: Any) -> Any:
            return map_leaves(lambda leaf: _resolved(leaf, named), tree)

        for node in module.graph.nodes:
            if node.op == "get_attr":
                named[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                notes, context = node.meta.get("custom", {}), self.context
                if not self.depth:
                    self.line = notes.get("line")
                if notes.get("is_inference"):
                    self.context = context._replace(has_gradient=False)
                named[node] = self._node(node, resolve)
                self.context = context
        return resolve(module.graph.output_node().args[0])

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        ref = self._ref(value)
        self.constants[ref] = to_numpy(value, "A constant")
        return ref

    def _node(self, node: Any, resolve: Any) -> Any:
        """Add the steps for one node, and return what stands for its result."""
        target, value = node.target, node.meta.get("val")
        if target is MARK:
            tensors, number = node.args
            return self._mark(self.recording.marks.made[number], resolve(tensors))
        if target is operator.getitem:
            items, index = resolve(node.args)
            return None if items is None else items[index]
        if isinstance(value, (*SYMBOLIC, int, float)) and not depends_on_data(value):
            return size_or_number(value)
        if str(target).startswith(_CHECKS):
            return None
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._higher_order(target.name(), resolve(node.args), value)
        if target in ON_SCALARS or str(target) in _READS_SCALAR:
            function = ON_SCALARS.get(target, lambda x: lax.stop_gradient(x.reshape(())))
            return self._add(str(target), function, resolve(node.args), {}, value, [])
        if not isinstance(target, torch._ops.OpOverload):
            return self._lacking(
                getattr(target, "__name__", str(target)), resolve(node.args), value
            )
        return self._operator(plan_for(node), resolve, value, node.target)

    def _operator(self, plan: Plan, resolve: Any, value: Any, original: Any) -> Any:
        name, written = str(plan.operator), resolve(plan.written)
        args, kwargs = resolve(arguments_for_jax(plan))
        if torch.Tag.inplace_view in original.tags and "detach" not in name:
            written = []  # `x.unsqueeze_(0)` changes no values, and later nodes read its result.
        if "detach" in name and written:
            name, written = "aten.detach.default", []
        tensors = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(x, torch.Tensor) and depends_on_data(x) for x in tensors):
            is_first = not any(map(_has_shape_from_data, refs_in(args)))
            cause, fix = _SHAPE_FROM_DATA
            problem = (f"{name} {cause}", fix) if is_first else None
            return self._add(name, None, args, kwargs, value, written, problem)
        if _may_overflow(name, args, value):
            return self._add(name, None, args, kwargs, value, written, _OVERFLOWS)
        if find_operator(name) is not None or self._is_in_our_layer():
            return self._add(name, None, args, kwargs, value, written)
        if (results := self._decomposed(plan, resolve)) is None:
            return self._lacking(name, args, value, written)
        if not written or plan.operator is original:
            return results
        copies = refs_in(results)
        return self._add("aten.copy_", lambda *arrays: arrays, copies, {}, value, written)

    def _decomposed(self, plan: Plan, resolve: Any) -> Any:
        """The results of PyTorch's decomposition, if we have all the operators in that."""
        found = decompose(plan) if self.depth < _DEEPEST_DECOMPOSITION else None
        if found is None:
            return None
        graph, nodes = found
        if graph.graph.find_nodes(op="call_function", target=plan.operator):
            return None
        self.depth += 1
        steps, results = self._apart(graph, resolve(nodes))
        self.depth -= 1
        steps = without_unused(steps, set(refs_in(results)))
        if any(step in self.impossible for step in steps):
            return None
        self.steps += steps
        return results

    def _apart(self, graph: Any, inputs: list[Any]) -> Arm:
        """The steps of a graph in a list of their own, and its outputs."""
        outer, self.steps = self.steps, []
        outputs = self._inline(graph, inputs)
        steps, self.steps = self.steps, outer
        return Arm(steps, outputs)

    def _higher_order(self, name: str, args: Any, value: Any) -> Any:
        before = self.context
        if name == "wrap_with_set_grad_enabled":
            has_gradient, graph, *inputs = args
            self.context = before._replace(has_gradient=has_gradient)
        elif name == "wrap_with_autocast":
            device, dtype, enabled, _, graph, *inputs = args
            if device == "cpu":
                self.context = before._replace(autocast=dtype if enabled else False)
        elif name == "cond":
            condition, if_true, if_false, inputs = args
            arms = self._apart(if_true, inputs), self._apart(if_false, inputs)
            self.steps.append(Branch(condition, arms, results := self._ref(value)))
            return results
        else:
            return self._lacking(f"torch.ops.higher_order.{name}", args, value, fix="Use a loop.")
        outputs = self._inline(graph, inputs)
        self.context = before
        return outputs

    def _lacking(self, name: str, args: Any, value: Any, written: Any = (), fix: str = "") -> Any:
        fix = fix or f"Give it one with ptn.register_operator({name!r}, function)."
        problem = f"the operator {name} has no JAX version", fix
        return self._add(name, None, args, {}, value, list(written), problem)

    def _add(
        self,
        name: str,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        value: Any,
        written: list[Ref],
        problem: tuple[str, str] | None = None,
    ) -> Any:
        results = None if written else self._ref(value, refs_in(args))
        step = Operation(
            name, function, tuple(args), kwargs, results, written, self.context, self.line
        )
        self.steps.append(step)
        if problem is not None:
            self.impossible[step] = Problem(*problem, self._layer(), self.line)
        if not written:
            return results
        return written[0] if isinstance(value, torch.Tensor) else written

    def _layer(self) -> KeyPath:
        return next((step.path for step, _ in self.open[::-1] if isinstance(step, Call)), ())

    def _is_in_our_layer(self) -> bool:
        return any(isinstance(step, Call) and step.source is None for step, _ in self.open)

    def _mark(self, mark: Mark, tensors: list[Ref]) -> None:
        remaining = iter(tensors)
        tree = map_leaves(
            lambda x: next(remaining) if x is TENSOR else size_or_number(x), mark.tree
        )
        if mark.event == "result":
            self.results = tree
        elif mark.event == "call":
            assert mark.layer is not None
            self._begin(Call(mark.layer.path, mark.layer.source, tree, self.context))
        elif mark.event == "return":
            self._end_call(tree, mark)
        elif mark.event == "forward":
            self._begin(CustomGradient(tree))
        elif mark.event == "backward":
            step = self.open[-1][0]
            step.outputs, step.output_gradients = tree
            blanks = set(step.output_gradients)
            step.steps[:] = [
                each for each in step.steps if blanks.isdisjoint(refs_in(each.results))
            ]
            self.steps = step.backward
        else:
            step, self.steps = self.open.pop()
            step.input_gradients, step.results = tree
            del step.backward[len(step.backward) - len(step.results) :]  # These made the results.

    def _begin(self, step: Call | CustomGradient) -> None:
        self.steps.append(step)
        self.open.append((step, self.steps))
        self.steps = step.steps

    def _end_call(self, results: Any, mark: Mark) -> None:
        call, self.steps = self.open.pop()
        call.results = results
        if call.source is not None:
            return
        # Our own layer does the work. All that we keep is whether it returned its input's memory.
        assert mark.layer is not None
        inputs = refs_in(call.inputs)
        overwritten = [ref for step in call.steps for ref in getattr(step, "written", ())]
        is_leaf = not mark.layer.module._modules
        for ref in refs_in(results):
            if ref not in inputs:
                shared = [x for x in inputs if self.memory[x] is self.memory[ref]]
                ref.base = shared[0] if shared and is_leaf else None
        call.written = [ref for ref in inputs[:1] if is_leaf and ref in overwritten]
        call.steps = []


def _resolved(leaf: Any, named: dict[Any, Any]) -> Any:
    if isinstance(leaf, torch.fx.Node):
        return named[leaf]
    if isinstance(leaf, torch.dtype):
        return jax_dtype(leaf)
    return size_or_number(leaf)


def _may_overflow(name: str, args: list[Any], value: Any) -> bool:
    """Whether this multiplies 64-bit integers by a large number, as a hash function does."""
    if not name.startswith("aten.mul.") or value.dtype != torch.int64:
        return False
    is_large = isinstance(args[1], int) and abs(args[1]) > _LARGEST_SAFE_FACTOR
    return is_large and jax_dtype(torch.int64).itemsize < 8


def _has_shape_from_data(ref: Ref) -> bool:
    formulas = [size.formula for size in ref.shape if not isinstance(size, int)]
    return any(symbol.name.startswith("u") for each in formulas for symbol in each.free_symbols)
