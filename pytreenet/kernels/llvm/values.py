"""What a kernel computes with: 64-bit indices, vectors of float32, and conditions on either.

Each operator writes an instruction and stands for its result. Python's own numbers mix in freely,
and arithmetic on them alone is done while the kernel is written.
"""

import struct
from collections.abc import Sequence
from typing import Generic, NoReturn, TypeVar, overload

import numpy as np

from pytreenet.kernels.llvm.code import Code


class Condition:
    """A truth that is known only when the kernel runs: one in all, or one for each lane."""

    def __init__(self, code: Code, name: str, kind: str = "i1") -> None:
        self.code, self.name, self.kind = code, name, kind

    def _combine(self, operation: str, other: "Condition") -> "Condition":
        name = self.code.let(f"{operation} {self.kind} {self.name}, {other.name}")
        return Condition(self.code, name, self.kind)

    def __and__(self, other: "Condition | bool") -> "Condition | bool":
        if isinstance(other, bool):
            return self if other else False
        return self._combine("and", other)

    def __or__(self, other: "Condition | bool") -> "Condition | bool":
        if isinstance(other, bool):
            return True if other else self
        return self._combine("or", other)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> NoReturn:
        raise TypeError("This is known only when the kernel runs. Use Program.when or where.")


class Index:
    """A 64-bit integer. A constant term is kept apart, so that it ends up inside an address."""

    def __init__(self, code: Code, name: str, constant: int = 0) -> None:
        self.code, self.name, self.constant = code, name, constant

    def __str__(self) -> str:
        if self.constant:
            return self.code.let(f"add i64 {self.name}, {self.constant}")
        return self.name

    def _apply(self, operation: str, first: "Int", second: "Int") -> "Index":
        return Index(self.code, self.code.let(f"{operation} i64 {first}, {second}"))

    def _compare(self, relation: str, other: "Int") -> Condition:
        return Condition(self.code, self.code.let(f"icmp {relation} i64 {self}, {other}"))

    def __add__(self, other: "Int") -> "Index":
        if not isinstance(other, Index):
            return Index(self.code, self.name, self.constant + other)
        name = self.code.let(f"add i64 {self.name}, {other.name}")
        return Index(self.code, name, self.constant + other.constant)

    def __mul__(self, other: "Int") -> "Int":
        if isinstance(other, Index):
            return self._apply("mul", self, other)
        if other in (0, 1):
            return self if other else 0
        name = self.code.let(f"mul i64 {self.name}, {other}")
        return Index(self.code, name, self.constant * other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Int") -> "Index":
        return self._apply("sub", self, other) if isinstance(other, Index) else self + -other

    def __rsub__(self, other: int) -> "Index":
        return self._apply("sub", other, self)

    def __floordiv__(self, other: "Int") -> "Index":
        """Like `%`, this is only for numbers that are not negative."""
        return self if is_constant(other, 1) else self._apply("udiv", self, other)

    def __mod__(self, other: "Int") -> "Int":
        return 0 if is_constant(other, 1) else self._apply("urem", self, other)

    def __rfloordiv__(self, other: int) -> "Index":
        return self._apply("udiv", other, self)

    def __rmod__(self, other: int) -> "Index":
        return self._apply("urem", other, self)

    def __lt__(self, other: "Int") -> Condition:
        return self._compare("slt", other)

    def __le__(self, other: "Int") -> Condition:
        return self._compare("sle", other)

    def __gt__(self, other: "Int") -> Condition:
        return self._compare("sgt", other)

    def __ge__(self, other: "Int") -> Condition:
        return self._compare("sge", other)

    def __bool__(self) -> NoReturn:
        raise TypeError("This is known only when the kernel runs. Use Program.when or where.")


Int = Index | int
Truth = Condition | bool


class Vector:
    """As many float32 as a register holds. A scalar is a vector whose lanes are all equal."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self.name = code, name

    def _operand(self, other: "Real") -> str:
        return other.name if isinstance(other, Vector) else constant(self.code, other).name

    def _apply(self, operation: str, first: "Real", second: "Real") -> "Vector":
        # `contract` lets a product and a sum become one instruction. Nothing else is reordered.
        operands = f"{self._operand(first)}, {self._operand(second)}"
        name = self.code.let(f"{operation} contract {self.code.vector} {operands}")
        return Vector(self.code, name)

    def _compare(self, relation: str, other: "Real") -> Condition:
        operands = f"{self.name}, {self._operand(other)}"
        name = self.code.let(f"fcmp {relation} {self.code.vector} {operands}")
        return Condition(self.code, name, self.code.mask)

    def __add__(self, other: "Real") -> "Vector":
        return self._apply("fadd", self, other)

    def __mul__(self, other: "Real") -> "Vector":
        return self._apply("fmul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Real") -> "Vector":
        return self._apply("fsub", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._apply("fsub", other, self)

    def __truediv__(self, other: "Real") -> "Vector":
        return self._apply("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._apply("fdiv", other, self)

    def __neg__(self) -> "Vector":
        return Vector(self.code, self.code.let(f"fneg {self.code.vector} {self.name}"))

    def __lt__(self, other: "Real") -> Condition:
        return self._compare("olt", other)

    def __le__(self, other: "Real") -> Condition:
        return self._compare("ole", other)

    def __gt__(self, other: "Real") -> Condition:
        return self._compare("ogt", other)

    def __ge__(self, other: "Real") -> Condition:
        return self._compare("oge", other)

    def equals(self, other: "Real") -> Condition:
        return self._compare("oeq", other)

    def is_nan(self) -> Condition:
        return self._compare("uno", self)

    def intrinsic(self, function: str, *others: "Real") -> "Vector":
        """Apply one of LLVM's lane-wise functions, such as `sqrt`, `fabs` or `fma`."""
        kind = self.code.vector
        arguments = [(kind, self._operand(value)) for value in (self, *others)]
        full_name = f"llvm.{function}.v{self.code.target.width}f32"
        return Vector(self.code, self.code.call(kind, full_name, *arguments))

    def shuffle(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes by number. Those of `other` are numbered on from this vector's."""
        second = "poison" if other is None else other.name
        return Vector(self.code, self.code.shuffle(self.code.vector, self.name, second, [*lanes]))


Real = Vector | float
Value = TypeVar("Value", Index, Vector)


class Variable(Generic[Value]):
    """A register that keeps its `value` through loops and branches."""

    def __init__(self, initial: Value) -> None:
        self._code: Code = initial.code
        self._class: type[Value] = type(initial)
        self._kind: str = "i64" if isinstance(initial, Index) else initial.code.vector
        self._place: str = f"%{self._code.name()}"
        self._code.variables.append(f"{self._place} = alloca {self._kind}")
        self.value = initial

    @property
    def value(self) -> Value:
        return self._class(self._code, self._code.let(f"load {self._kind}, ptr {self._place}"))

    @value.setter
    def value(self, new: Value) -> None:
        name = str(new) if isinstance(new, Index) else new.name
        self._code.do(f"store {self._kind} {name}, ptr {self._place}")


def constant(code: Code, value: float | Sequence[float]) -> Vector:
    """A vector of one number, or of one for each lane."""

    def literal(number: float) -> str:
        with np.errstate(over="ignore"):
            return "float 0x" + struct.pack(">d", float(np.float32(number))).hex()

    if isinstance(value, Sequence):
        return Vector(code, f"<{', '.join(map(literal, value))}>")
    return Vector(code, f"splat ({literal(value)})")


def is_constant(value: Int, number: int) -> bool:
    """Whether `value` is known, while the kernel is written, to be `number`."""
    return not isinstance(value, Index) and value == number


def equal(first: Int, second: Int) -> Truth:
    """`first == second`."""
    if isinstance(first, Index):
        return first._compare("eq", second)
    return second._compare("eq", first) if isinstance(second, Index) else first == second


def within(value: Int, stop: Int) -> Truth:
    """`0 <= value < stop`, for a `stop` that is not negative."""
    if isinstance(value, Index):
        return value._compare("ult", stop)
    return value >= 0 and value < stop


def pick(condition: Truth, if_true: Int, if_false: Int) -> Int:
    """One of two integers."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    code = condition.code
    return Index(code, code.let(f"select i1 {condition.name}, i64 {if_true}, i64 {if_false}"))


def smaller(first: Int, second: Int) -> Int:
    return pick(first < second, first, second)


def larger(first: Int, second: Int) -> Int:
    return pick(first > second, first, second)


@overload
def where(condition: Truth, if_true: Vector, if_false: Real) -> Vector: ...
@overload
def where(condition: Truth, if_true: float, if_false: Vector) -> Vector: ...
@overload
def where(condition: Condition, if_true: float, if_false: float) -> Vector: ...
def where(condition: Truth, if_true: Real, if_false: Real) -> Vector:
    """One of two vectors, as a whole or lane by lane."""
    code = next(v.code for v in (condition, if_true, if_false) if isinstance(v, Condition | Vector))
    first, second = (v if isinstance(v, Vector) else constant(code, v) for v in (if_true, if_false))
    if isinstance(condition, bool):
        return first if condition else second
    options = f"{code.vector} {first.name}, {code.vector} {second.name}"
    return Vector(code, code.let(f"select {condition.kind} {condition.name}, {options}"))


def unravel(number: Int, shape: Sequence[Int]) -> tuple[Int, ...]:
    """The position in `shape` of the element that is `number` in row-major order."""
    position = []
    for size in reversed(shape[1:]):
        position.append(number % size)
        number = number // size
    return (0 if is_constant(shape[0], 1) else number, *reversed(position))


def ravel(position: Sequence[Int], shape: Sequence[int]) -> Int:
    """The inverse of `unravel`."""
    number: Int = 0
    for index, size in zip(position, shape, strict=True):
        number = number * size + index
    return number


@overload
def ceil_div(total: int, size: int) -> int: ...
@overload
def ceil_div(total: Int, size: int) -> Int: ...
def ceil_div(total: Int, size: int) -> Int:
    """How many pieces of `size` it takes to cover `total`."""
    return (total + (size - 1)) // size


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


def even_size(total: int, most: int) -> int:
    """The size that cuts `total` into as few pieces as `most` allows, as evenly as it can."""
    return ceil_div(total, ceil_div(total, max(most, 1)))
