"""PyTorch's views and writes in place, on arrays that cannot change.

After `row = x[0]; row += 1`, PyTorch's `x` has changed too. So a `View` remembers how it was made
from its base. A write goes back into the base, and the base's other views are then made again.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


class Value:
    """Holds the current array of one tensor."""

    def __init__(self, array: Any) -> None:
        self._array, self._writes = array, 0

    @property
    def writes(self) -> int:
        """How often this tensor's memory has been written."""
        return self._writes

    def read(self) -> Any:
        return self._array

    def write(self, array: Any) -> None:
        self._array = array
        self._writes += 1


class Constant(Value):
    """A constant of the graph. Each read makes a JAX array, under the trace of that read."""

    def read(self) -> Any:
        return jnp.asarray(super().read())


class Field(Value):
    """A parameter or a buffer, which stays in its module."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        super().__init__(None)
        self._read, self._write = read, write

    def read(self) -> Any:
        return self._read()

    def write(self, array: Any) -> None:
        self._write(array)
        self._writes += 1


class View(Value):
    """A tensor that shares its memory with `base`. `select` makes it from the base's array."""

    def __init__(self, array: Any, base: Value, select: Callable[[Any], Any]) -> None:
        super().__init__(array)
        self._base, self._select, self._made_at = base, select, base.writes

    @property
    def writes(self) -> int:
        return self._base.writes

    def read(self) -> Any:
        if self._made_at != self.writes:
            self._array, self._made_at = self._select(self._base.read()), self.writes
        return self._array

    def write(self, array: Any) -> None:
        self._base.write(self._put_back(self._base.read(), array))
        self.show(array)

    def show(self, array: Any) -> None:
        """Let the view read as `array`, until its memory is next written."""
        self._array, self._made_at = array, self.writes

    def _put_back(self, whole: Any, part: Any) -> Any:
        """`whole`, with `part` in the places that the view shows.

        A view only moves elements, so it is linear, and its transpose moves them back.
        """
        is_mask = whole.dtype == bool

        def moved_back(array: Any) -> Any:
            like = jax.ShapeDtypeStruct(whole.shape, jnp.int32 if is_mask else whole.dtype)
            transpose = jax.linear_transpose(self._select, like)
            return transpose(array.astype(jnp.int32) if is_mask else array)[0].astype(whole.dtype)

        if part.size == whole.size:
            return moved_back(part)
        ones = jnp.full(part.shape, 1 + 1j if jnp.iscomplexobj(part) else 1, part.dtype)
        return jnp.where(moved_back(ones) != 0, moved_back(part), whole)


class Detached(View):
    """The view that `detach` gives. A write changes the base's values, and not its gradient."""

    def _put_back(self, whole: Any, part: Any) -> Any:
        return with_gradient_of(whole, part)


def with_gradient_of(old: Any, new: Any) -> Any:
    """The values of `new`, through which gradients flow to `old` as if nothing had changed."""
    if not jnp.issubdtype(old.dtype, jnp.inexact):
        return new
    return _replace_values(old, lax.stop_gradient(new).astype(old.dtype))


@jax.custom_jvp
def _replace_values(old: Any, new: Any) -> Any:
    return new


_replace_values.defjvp(lambda arrays, tangents: (arrays[1], tangents[0]))
