"""A captured call as a list of steps, which name their arrays with `Ref`s."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from pytreenet._base import KeyPath
from pytreenet.interop.importing.problems import Line
from pytreenet.interop.importing.trees import leaves_of


class Ref:
    """Names one array of a capture, and says what PyTorch had there."""

    def __init__(self, shape: tuple[Any, ...], dtype: Any, base: "Ref | None" = None) -> None:
        self.shape, self.dtype = shape, dtype
        self.base = base  # the array of which this one is a view, so that writes reach both


class Submodule:
    """Names one of the model's layers, in the result of a method that returns it."""

    def __init__(self, path: KeyPath) -> None:
        self.path = path


def refs_in(tree: Any) -> list[Ref]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Ref)]


class Context(NamedTuple):
    """The `torch.no_grad` and `torch.autocast` blocks around a step."""

    has_gradient: bool = True
    autocast: Any = None  # a dtype, or False inside a block that turns autocast off


@dataclasses.dataclass(eq=False)
class Operation:
    """One of PyTorch's operators."""

    name: str
    function: Callable[..., Any] | None  # None means the function that is registered for `name`.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # a `Ref`, a list of them, or None
    written: list[Ref]  # the arguments into which the results go, if the operator works in place
    context: Context
    line: Line | None


@dataclasses.dataclass(eq=False)
class Call:
    """A call of a submodule. `steps` is what it does, unless it is one of our own layers."""

    path: KeyPath
    source: Hashable
    inputs: Any  # the pair of positional and keyword arguments
    context: Context
    steps: list["Step"] = dataclasses.field(default_factory=list)
    results: Any = None
    written: list[Ref] = dataclasses.field(default_factory=list)  # as by `ReLU(inplace=True)`


@dataclasses.dataclass(eq=False)
class CustomGradient:
    """A `torch.autograd.Function`: the steps of its `forward`, and those of its `backward`."""

    inputs: list[Ref]
    steps: list["Step"] = dataclasses.field(default_factory=list)
    outputs: list[Ref] = dataclasses.field(default_factory=list)
    backward: list["Step"] = dataclasses.field(default_factory=list)
    output_gradients: list[Ref] = dataclasses.field(default_factory=list)
    input_gradients: list[Ref | None] | None = None  # None if the function has no `backward`
    results: list[Ref] = dataclasses.field(default_factory=list)  # `outputs`, as seen from outside


class Arm(NamedTuple):
    steps: list["Step"]
    outputs: list[Ref]


@dataclasses.dataclass(eq=False)
class Branch:
    """A `torch.cond`."""

    condition: Any
    arms: tuple[Arm, Arm]
    results: list[Ref]


Step = Operation | Call | CustomGradient | Branch


def inner_steps(step: Step) -> list[Step]:
    match step:
        case Call():
            return step.steps
        case CustomGradient():
            return [*step.steps, *step.backward]
        case Branch():
            return [inner for arm in step.arms for inner in arm.steps]
    return []


def own_reads(step: Step) -> list[Ref]:
    """The arrays that the step reads, apart from those that its inner steps do."""
    match step:
        case Operation():
            return refs_in((step.args, step.kwargs, step.written))
        case Call():
            return refs_in((step.inputs, step.results))
        case CustomGradient():
            return refs_in((step.inputs, step.outputs, step.input_gradients))
        case Branch():
            return refs_in((step.condition, [arm.outputs for arm in step.arms]))


def walk(steps: list[Step]) -> Iterator[Step]:
    """Every step, also the inner ones, in the order in which they finish."""
    for step in steps:
        yield from walk(inner_steps(step))
        yield step


def without_unused(steps: list[Step], needed: set[Ref]) -> list[Step]:
    """The steps without the operators whose results nothing reads. `needed` grows as we go."""
    kept: list[Step] = []
    for step in reversed(steps):
        if isinstance(step, Operation) and not _has_effect(step, needed):
            continue
        needed.update(own_reads(step))
        if isinstance(step, CustomGradient):
            step.backward = without_unused(step.backward, needed)
        if isinstance(step, Call | CustomGradient):
            step.steps = without_unused(step.steps, needed)
        else:
            needed.update(ref for inner in walk(inner_steps(step)) for ref in own_reads(inner))
        kept.append(step)
    return kept[::-1]


def _has_effect(step: Operation, needed: set[Ref]) -> bool:
    updates_statistics = "batch_norm" in step.name or "instance_norm" in step.name
    return bool(step.written) or updates_statistics or not needed.isdisjoint(refs_in(step.results))


@dataclasses.dataclass(eq=False)
class Program:
    """The steps of one call, and where their first arrays come from."""

    inputs: list[Ref]
    fields: dict[Ref, KeyPath]  # the model's parameters and buffers
    constants: dict[Ref, Any]
    steps: list[Step]
    results: Any
    assigned: dict[KeyPath, Ref]  # the new values of buffers, which are written at the end
    last_reads: dict[Step, list[Ref]]  # the arrays that are not read again after each step


def find_last_reads(steps: list[Step], results: Any) -> dict[Step, list[Ref]]:
    """Which arrays each step may free. A transform's inner steps count as one step."""
    last: dict[Ref, Step] = {}

    def visit(steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Call):
                visit(step.steps)
            parts = [step] if isinstance(step, Call) else walk([step])
            last.update((ref, step) for part in parts for ref in own_reads(part))

    visit(steps)
    returned = set(refs_in(results))
    by_step: dict[Step, list[Ref]] = {}
    for ref, step in last.items():
        if ref not in returned:
            by_step.setdefault(step, []).append(ref)
    return by_step
