"""The text of an LLVM module, as it is being written.

llvmlite has an object model for this too, but building it takes about as long as compiling it.
"""

from pytreenet.kernels.llvm.target import Target


class Code:
    """Collects the instructions of the current function, and what they need declared."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.vector = f"<{target.width} x float>"
        self.mask = f"<{target.width} x i1>"
        self.integers = f"<{target.width} x i32>"
        self.declarations: dict[str, str] = {}
        self.variables: list[str] = []
        self.lines: list[str] = []
        self._names = 0

    def name(self) -> str:
        """A name that nothing in the module has yet."""
        self._names += 1
        return f"n{self._names}"

    def do(self, line: str) -> None:
        """Add an instruction that has no result, or a label."""
        self.lines.append(line)

    def let(self, instruction: str) -> str:
        """Add an instruction, and give the name of its result."""
        result = f"%{self.name()}"
        self.lines.append(f"{result} = {instruction}")
        return result

    def call(self, returns: str, function: str, *arguments: tuple[str, str]) -> str:
        """Call an intrinsic or a C function. Each argument is a type and a value."""
        types = ", ".join(kind for kind, _ in arguments)
        self.declarations.setdefault(function, f"declare {returns} @{function}({types})")
        call = f"call {returns} @{function}({', '.join(map(' '.join, arguments))})"
        if returns == "void":
            self.do(call)
            return ""
        return self.let(call)

    def shuffle(self, kind: str, first: str, second: str, lanes: list[int]) -> str:
        """Pick `lanes` from two vectors of type `kind`, laid end to end."""
        picks = ", ".join(f"i32 {lane}" for lane in lanes)
        return self.let(
            f"shufflevector {kind} {first}, {kind} {second}, <{len(lanes)} x i32> <{picks}>"
        )

    def splat(self, element: str, value: str) -> str:
        """A whole vector with the scalar `value`, of type `element`, in every lane."""
        kind = f"<{self.target.width} x {element}>"
        first = self.let(f"insertelement {kind} poison, {element} {value}, i32 0")
        return self.let(
            f"shufflevector {kind} {first}, {kind} poison, {self.integers} zeroinitializer"
        )
