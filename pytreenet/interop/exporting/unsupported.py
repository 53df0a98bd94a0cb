"""The error for an operation that a file cannot hold."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Unsupported(Exception):
    """Raised with what a file lacks, if that is only some uses of a primitive: "with a stride"."""

    def __init__(self, case: str = "") -> None:
        super().__init__(case)
        self.case = case
        self.primitive = ""
        self.scopes: list[str] = []  # The name stacks of the equations around it, outermost first.
        self.advice = (
            "which cannot be written to ONNX. Export to a .jax file, or compute that step outside "
            "the model."
        )

    def __str__(self) -> str:
        return f"JAX's primitive {self.primitive!r} {self.case}".rstrip() + f", {self.advice}"


@contextlib.contextmanager
def blaming(equation: Any) -> Iterator[None]:
    """Note on an `Unsupported` that it came from this equation, or from one inside it."""
    try:
        yield
    except Unsupported as error:
        error.primitive = error.primitive or equation.primitive.name
        error.scopes.insert(0, str(equation.source_info.name_stack))
        raise
