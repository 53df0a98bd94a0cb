"""Loads and stores. Every access of a kernel passes through here, which is where it is checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytreenet.kernels.llvm.code import Code
from pytreenet.kernels.llvm.values import Index, Int, Vector

LINE = 16  # A cache line holds this many float32.

# For each dtype: LLVM's type, its name in an intrinsic, and the conversions to and from float32.
_ELEMENTS = {
    "float32": ("float", "f32", "", ""),
    "float16": ("half", "f16", "fpext", "fptrunc"),
    "bfloat16": ("i16", "i16", "", ""),  # This is the upper half of a float32.
    "int32": ("i32", "i32", "sitofp", "fptosi"),
    "int8": ("i8", "i8", "sitofp", "fptosi"),
    "uint8": ("i8", "i8", "uitofp", "fptoui"),
    "bool": ("i8", "i8", "uitofp", "fptoui"),
}


@dataclass(frozen=True)
class Buffer:
    """A place in a row-major array. Offsets count elements, and values travel as float32.

    `start` names the array's first element and `pointer` this place. A `count` is a number of
    lanes. The other lanes are not touched in memory, and are loaded as zeros. A `count` may be an
    `Index`. A value under 0 means no lane, and a value over the width means all lanes.
    """

    code: Code
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: str
    pointer: str
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, offset: Int) -> "Buffer":
        """The place `offset` elements further on. It may lie outside the array until it is used."""
        step = f"getelementptr [{self.dtype.itemsize} x i8], ptr"
        pointer = self.pointer
        if isinstance(offset, Index):
            pointer = self.code.let(f"{step} {pointer}, i64 {offset.name}")
            offset = offset.constant
        if offset:
            pointer = self.code.let(f"{step} {pointer}, i64 {offset}")
        return replace(self, pointer=pointer)

    def load(self, offset: Int = 0, count: Int | None = None) -> Vector:
        """The vector that starts at `offset`."""
        code, width = self.code, self.code.target.width
        element, suffix, _, _ = _ELEMENTS[self.dtype.name]
        count = self._lanes(count)
        pointer = self._address(offset, count)
        if isinstance(count, int) and self._is_plain(count):
            kind = f"<{count} x {element}>"
            raw = code.let(f"load {kind}, ptr {pointer}, align 1")
            if count < width:
                lanes = [min(lane, count) for lane in range(width)]
                raw = code.shuffle(kind, raw, "zeroinitializer", lanes)
        else:
            kind = f"<{width} x {element}>"
            arguments = ("ptr", pointer), ("i32", "1"), self._mask(count), (kind, "zeroinitializer")
            raw = code.call(kind, f"llvm.masked.load.v{width}{suffix}.p0", *arguments)
        return self._widened(raw)

    def store(self, offset: Int, value: Vector, count: Int | None = None) -> None:
        """Write a vector from `offset` on.

        A bfloat16 buffer gets each value's upper half, with no rounding. So store there only values
        that were loaded from bfloat16.
        """
        self._require_writable()
        code, width = self.code, self.code.target.width
        element, suffix, _, _ = _ELEMENTS[self.dtype.name]
        kind, count = f"<{width} x {element}>", self._lanes(count)
        raw = self._narrowed(value)
        pointer = self._address(offset, count)
        if isinstance(count, int) and self._is_plain(count):
            if count < width:
                raw = code.shuffle(kind, raw, "poison", list(range(count)))
            code.do(f"store <{count} x {element}> {raw}, ptr {pointer}, align 1")
        else:
            arguments = (kind, raw), ("ptr", pointer), ("i32", "1"), self._mask(count)
            code.call("void", f"llvm.masked.store.v{width}{suffix}.p0", *arguments)

    def broadcast(self, offset: Int = 0) -> Vector:
        """One element, in every lane."""
        element = _ELEMENTS[self.dtype.name][0]
        one = self.code.let(f"load {element}, ptr {self._address(offset, 1)}, align 1")
        return self._widened(self.code.splat(element, one))

    def load_quads(self, offsets: Sequence[Int], count: int = 4) -> Vector:
        """A vector put together from runs of four elements, of which only `count` are read."""
        code, element = self.code, _ELEMENTS[self.dtype.name][0]
        kind, lanes = f"<{count} x {element}>", 4
        parts = [code.let(f"load {kind}, ptr {self._address(o, count)}, align 1") for o in offsets]
        is_half = element == "half"
        if is_half:  # LLVM loses lanes when it shuffles short vectors of float16, so widen first.
            parts = [code.let(f"fpext {kind} {part} to <{count} x float>") for part in parts]
            element, kind = "float", f"<{count} x float>"
        if count < 4:
            padded = [min(lane, count) for lane in range(4)]
            parts = [code.shuffle(kind, part, "zeroinitializer", padded) for part in parts]
        while len(parts) > 1:
            kind, lanes = f"<{lanes} x {element}>", 2 * lanes
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [code.shuffle(kind, *pair, list(range(lanes))) for pair in pairs]
        return Vector(code, parts[0]) if is_half else self._widened(parts[0])

    def integer(self, offset: Int = 0) -> Index:
        """One element of an integer array, as an index."""
        kind = f"i{8 * self.dtype.itemsize}"
        name = self.code.let(f"load {kind}, ptr {self._address(offset, 1)}, align 1")
        if kind != "i64":
            extend = "sext" if self.dtype.kind == "i" else "zext"
            name = self.code.let(f"{extend} {kind} {name} to i64")
        return Index(self.code, name)

    def fill(self, offset: Int, count: Int, byte: int = 0) -> None:
        """Set each byte of `count` elements, which must not be a negative number. 255 gives NaN."""
        self._require_writable()
        length = count * self.dtype.itemsize
        arguments = ("ptr", self._address(offset, count)), ("i8", str(byte)), ("i64", str(length))
        self.code.call("void", "llvm.memset.p0.i64", *arguments, ("i1", "false"))

    def prefetch(self, offset: Int, is_near: bool = False) -> None:
        """Ask for a cache line ahead of its use. This reads nothing, so any offset is safe.

        The line goes into the second-level cache, or into the first if its use `is_near`.
        """
        for_reading, level, data = ("i32", "0"), ("i32", "3" if is_near else "2"), ("i32", "1")
        place = ("ptr", self.at(offset).pointer)
        self.code.call("void", "llvm.prefetch.p0", place, for_reading, level, data)

    def of_next_member(self) -> "Buffer":
        """The start of this input or result for the next member of a `vmap`, to prefetch from.

        If the members share the array, or there is no `vmap`, that is the start of this one.
        """
        return replace(self, pointer=f"{self.start}.next")

    def _require_writable(self) -> None:
        if not self.writable:
            raise TypeError("A kernel cannot write to its input. Use Program.output or a scratch.")

    def _lanes(self, count: Int | None) -> Int:
        code, width = self.code, self.code.target.width
        if isinstance(count, Index):
            at_most = code.call("i64", "llvm.smin.i64", ("i64", str(count)), ("i64", str(width)))
            return Index(code, code.call("i64", "llvm.smax.i64", ("i64", at_most), ("i64", "0")))
        return width if count is None else max(0, min(count, width))

    def _is_plain(self, count: int) -> bool:
        """Whether to do without a mask. Before AVX-512, masks are slower than several moves."""
        return count > 0 and (self.code.target.width < 16 or count.bit_count() == 1)

    def _mask(self, count: Int) -> tuple[str, str]:
        code = self.code
        numbers = ", ".join(f"i32 {lane}" for lane in range(code.target.width))
        limit = code.splat("i32", code.let(f"trunc i64 {count} to i32"))
        return code.mask, code.let(f"icmp slt {code.integers} <{numbers}>, {limit}")

    def _widened(self, raw: str) -> Vector:
        code = self.code
        element, _, widen, _ = _ELEMENTS[self.dtype.name]
        kind = f"<{code.target.width} x {element}>"
        if self.dtype.name == "bfloat16":
            bits = code.let(f"zext {kind} {raw} to {code.integers}")
            bits = code.let(f"shl {code.integers} {bits}, splat (i32 16)")
            return Vector(code, code.let(f"bitcast {code.integers} {bits} to {code.vector}"))
        return Vector(code, code.let(f"{widen} {kind} {raw} to {code.vector}") if widen else raw)

    def _narrowed(self, value: Vector) -> str:
        code = self.code
        element, _, _, narrow = _ELEMENTS[self.dtype.name]
        kind = f"<{code.target.width} x {element}>"
        if self.dtype.name == "bfloat16":
            bits = code.let(f"bitcast {code.vector} {value.name} to {code.integers}")
            bits = code.let(f"lshr {code.integers} {bits}, splat (i32 16)")
            return code.let(f"trunc {code.integers} {bits} to {kind}")
        return code.let(f"{narrow} {code.vector} {value.name} to {kind}") if narrow else value.name

    def _address(self, offset: Int, count: Int) -> str:
        """The address of `count` elements. In checked mode, a bad address ends the task here."""
        code, pointer = self.code, self.at(offset).pointer
        if code.target.checked:
            arguments = [
                ("ptr", pointer),
                ("i64", str(count * self.dtype.itemsize)),
                ("ptr", self.start),
                ("i64", str(self.size * self.dtype.itemsize)),
            ]
            inside, go_on = code.call("i1", "pytreenet_is_inside", *arguments), code.name()
            code.do(f"br i1 {inside}, label %{go_on}, label %outside\n{go_on}:")
        return pointer
