"""The builder that a kernel is written with: its buffers, its tasks and its loops.

A kernel is a Python function that takes a `Program` and a `Buffer` for each input. It runs once for
each set of shapes, and what it does to those objects becomes machine code:

    def scaled_rows(p, x, gain):
        rows, columns = x.shape
        y = p.output(x.shape)
        with p.tasks(rows, cycles=x.size // p.width) as (row,):
            for column, count in p.blocks(columns, p.width):
                place = row * columns + column
                y.store(place, x.load(place, count) * gain.load(column, count), count)

Python's own `for` and `if` unroll and specialise; `p.loop` and `p.when` remain in the code.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pytreenet.kernels.llvm.code import Code
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.target import Target
from pytreenet.kernels.llvm.values import (
    Index,
    Int,
    Truth,
    Variable,
    Vector,
    constant,
    unravel,
)

Role = Literal["input", "output", "shared", "private"]


@dataclass(frozen=True)
class Phase:
    """`tasks` runs of the function with this `body`, which take about `cycles` in all."""

    body: str
    tasks: int
    cycles: float


class Program:
    """One kernel, for one set of shapes. It is a series of phases, each a set of tasks."""

    def __init__(self, target: Target, cores: int) -> None:
        self.width, self.registers, self.cores = target.width, target.registers, cores
        self.code = Code(target)
        self.buffers: dict[Role, list[Buffer]] = {
            role: [] for role in ("input", "output", "shared", "private")
        }
        self.reused: dict[int, int] = {}  # This maps an input's number to an output's number.
        self.phases: list[Phase] = []

    def _buffer(self, role: Role, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        name = f"%{role}{len(self.buffers[role])}"
        kind: np.dtype[Any] = jnp.dtype(dtype)
        self.buffers[role].append(Buffer(self.code, (*shape,), kind, name, name, role != "input"))
        return self.buffers[role][-1]

    def input(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """The next argument. `launch` declares these for the kernel."""
        return self._buffer("input", shape, dtype)

    def output(
        self, shape: Sequence[int], dtype: DTypeLike = "float32", reuse: Buffer | None = None
    ) -> Buffer:
        """The next result, of which the kernel must write every element.

        It may take over the memory of the input `reuse`, so the kernel must read an element of
        that input before it writes the same element of the result. XLA first copies an input that
        something else still needs.
        """
        if reuse is not None:
            self.reused[self.buffers["input"].index(reuse)] = len(self.buffers["output"])
        return self._buffer("output", shape, dtype)

    def shared(self, *shape: int) -> Buffer:
        """Scratch memory in which one phase leaves values for later phases."""
        return self._buffer("shared", shape, "float32")

    def private(self, *shape: int) -> Buffer:
        """Scratch memory of the running thread. It keeps nothing from one task to the next."""
        return self._buffer("private", shape, "float32")

    def table(self, numbers: Sequence[int]) -> Buffer:
        """Constant integers, to be looked up with `integer`."""
        name = f"@{self.code.name()}"
        bits = 32 if max(map(abs, numbers), default=0) < 2**31 else 64
        items = ", ".join(f"i{bits} {number}" for number in numbers)
        array = f"[{len(numbers)} x i{bits}] [{items}]"
        self.code.declarations[name] = f"{name} = private constant {array}"
        return Buffer(self.code, (len(numbers),), np.dtype(f"int{bits}"), name, name, False)

    def vector(self, value: Int | float | Sequence[float]) -> Vector:
        """A vector of one number or index, or of one number for each lane."""
        if isinstance(value, Index):
            number = self.code.let(f"sitofp i64 {value} to float")
            return Vector(self.code, self.code.splat("float", number))
        return constant(self.code, value)

    def variable(self, initial: Vector | float = 0.0) -> Variable[Vector]:
        """A vector whose `value` can be set inside a loop or a branch."""
        return Variable(initial if isinstance(initial, Vector) else self.vector(initial))

    @contextlib.contextmanager
    def tasks(self, *counts: int, cycles: float) -> Iterator[tuple[Int, ...]]:
        """A phase: the body runs once for each position in `counts`, in any order on any thread.

        A phase starts when the phase before it has ended. Its tasks must write to different places.
        How a sum is split among them must follow from shapes alone and never from `cores`, so that
        its bits are the same on any number. `cycles` is a rough cost of the whole phase: a thread
        is woken only for enough work.
        """
        code = self.code
        code.lines, code.variables = [], []
        yield unravel(Index(code, "%task"), counts)
        body = "\n".join([*code.variables, "br label %body", "body:", *code.lines])
        self.phases.append(Phase(body, math.prod(counts), cycles))

    @contextlib.contextmanager
    def loop(self, stop: Int, start: Int = 0, step: int = 1) -> Iterator[Int]:
        """A loop over `range(start, stop, step)`, for a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        code, first, last = self.code, str(start), str(stop)
        before, body, turn, after, following = (code.name() for _ in range(5))
        with self.when(start < stop):
            code.do(f"br label %{before}\n{before}:\nbr label %{body}\n{body}:")
            counter = code.let(f"phi i64 [{first}, %{before}], [%{following}, %{turn}]")
            yield Index(code, counter)
            code.do(f"br label %{turn}\n{turn}:\n%{following} = add nsw i64 {counter}, {step}")
            more = code.let(f"icmp slt i64 %{following}, {last}")
            code.do(f"br i1 {more}, label %{body}, label %{after}\n{after}:")

    @contextlib.contextmanager
    def loops(self, *stops: Int) -> Iterator[tuple[Int, ...]]:
        """Nested loops from zero, with the last loop innermost."""
        with contextlib.ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(stop)) for stop in stops)

    @contextlib.contextmanager
    def when(self, condition: Truth) -> Iterator[None]:
        """The body runs only if the condition holds."""
        if condition is True:
            yield
            return
        body, after = self.code.name(), self.code.name()
        test = "false" if isinstance(condition, bool) else condition.name
        self.code.do(f"br i1 {test}, label %{body}, label %{after}\n{body}:")
        yield
        self.code.do(f"br label %{after}\n{after}:")

    def branches(self, condition: Truth) -> Iterator[bool]:
        """`for holds in p.branches(condition)` writes its body once for each possible outcome."""
        if isinstance(condition, bool):
            yield condition
            return
        yes, no, after = (self.code.name() for _ in range(3))
        self.code.do(f"br i1 {condition.name}, label %{yes}, label %{no}\n{yes}:")
        yield True
        self.code.do(f"br label %{after}\n{no}:")
        yield False
        self.code.do(f"br label %{after}\n{after}:")

    def blocks(self, total: int, size: int) -> Iterator[tuple[Int, int]]:
        """Go through `total` in blocks, as `(start, length)` with a length that is a constant.

        The body is written twice at most: in a loop over the whole blocks, and for the rest.
        So `blocks(21, 8)` yields `(start, 8)` inside a loop over 0 and 8, and then `(16, 5)`.
        """
        rest = total % size
        if total >= size:
            with self.loop(total - rest, step=size) as start:
                yield start, size
        if rest:
            yield total - rest, rest

    def block(self, number: Int, total: int, size: int) -> Iterator[tuple[Int, int]]:
        """Like `blocks`, for the one block with this number, which is usually a task's."""
        rest = total % size
        is_whole = total >= size and (rest == 0 or number < total // size)
        for whole in self.branches(is_whole):
            yield (number * size, size) if whole else (total - rest, rest)

    def copy(self, target: Buffer, source: Buffer, count: Int) -> None:
        """Copy `count` elements, and convert them if the dtypes differ."""
        if isinstance(count, int):
            for start, lanes in self.blocks(count, self.width):
                target.store(start, source.load(start, lanes), lanes)
            return
        whole = count // self.width * self.width
        with self.loop(whole, step=self.width) as start:
            target.store(start, source.load(start))
        with self.when(whole < count):
            target.store(whole, source.load(whole, count - whole), count - whole)

    def poison(self) -> None:
        """For checked mode: have NaN in all memory that the kernel has not yet written."""

        def spoil(buffers: Sequence[Buffer]) -> None:
            for buffer in buffers:
                buffer.fill(0, buffer.size, byte=255)

        self.code.lines = []
        spoil(self.buffers["private"])
        opening = "\n".join(["body:", *self.code.lines])
        phases = [replace(each, body=each.body.replace("body:", opening)) for each in self.phases]
        outputs = enumerate(self.buffers["output"])
        with self.tasks(1, cycles=0):
            spoil([buffer for number, buffer in outputs if number not in self.reused.values()])
            spoil(self.buffers["shared"])
        self.phases = [self.phases[-1], *phases]
