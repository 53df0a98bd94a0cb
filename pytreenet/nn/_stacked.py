"""What `Ensemble` and `Scan` share: one child that is a stack of models."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from pytreenet.core import initialising, stacking, walking
from pytreenet.core.arrays import describe, is_traced
from pytreenet.core.containers import ModuleList
from pytreenet.core.drafts import draft_of, stack_axes
from pytreenet.core.fields import Undrawn
from pytreenet.core.layout import Rank
from pytreenet.core.meshes import gathered
from pytreenet.core.module import Module
from pytreenet.nn._inputs import count


class Stacked(Module, init=False):
    _child: ClassVar[str]

    n: int

    def _hold(self, given: Module | Iterable[Module], n: int | None) -> None:
        """Take one model to repeat `n` times, a list of models, or a stack."""
        name = type(self).__name__
        if isinstance(given, list | tuple | Iterator) or type(given) is ModuleList:
            models = list(given)
            if n not in (None, len(models)):
                raise ValueError(f"{name} got {len(models)} models and n={n}. Leave n out.")
            self.n, given, n = len(models), stacking.stack(models), None
        elif not isinstance(given, Module):
            raise TypeError(
                f"{name} takes a module and n, or a list of them, not {describe(given)}."
            )
        elif n is not None:
            if stack_axes(given):
                raise ValueError(f"This {type(given).__name__} is a stack already. Leave n out.")
            self.n = count(n, "n")
        else:
            try:
                self.n = stacking.size_of_stack(given)
            except ValueError as error:
                raise ValueError(f"{name} needs a number: {name}(model, n). {error}") from None
        setattr(self, self._child, given)
        if n is not None and initialising.is_lazy(self._stack):
            return  # `build` goes on from here
        draft_of(self).settings = draft_of(self).settings._replace(unbuilt=None)
        if n is not None:
            self._warn_of_copies()
            self._widen()
        self._stacked()

    def _build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        initialising.build(self._stack, (args, kwargs))
        with jax.ensure_compile_time_eval():
            self._widen()
        self._stacked()

    def _widen(self) -> None:
        stacking.widen(self._stack, self.n)
        entry = draft_of(self).entries[self._child]
        entry.slot = entry.slot._replace(rank=Rank(1))

    def _stacked(self) -> None:
        """Called once the child has its first axis."""

    def _warn_of_copies(self) -> None:
        drawn = [not isinstance(array, Undrawn) for array in self._stack.parameters()]
        if drawn and all(drawn) and self.n > 1:
            warnings.warn(
                f"This {type(self._stack).__name__} has all its parameters, so "
                f"{type(self).__name__} holds {self.n} equal copies. Pass it before init to draw "
                f"each one afresh, or pass [model] * {self.n} if you mean that.",
                stacklevel=5,
            )

    @property
    def _stack(self) -> Any:
        return getattr(self, self._child)

    def _checked(self) -> Any:
        """The child, for `forward`."""
        stacking.require_size(self._stack, self.n, draft_of(self._stack).path)
        return self._stack

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.n))

    def __getitem__(self, index: Any) -> Any:
        """A copy of one plain model, or for a slice or a list of indices a shorter stack."""
        if is_traced(index):
            raise TypeError(
                f"{type(self).__name__} needs a Python index. "
                f"Use jax.tree.map(lambda x: x[index], model.{self._child})."
            )
        walking.require_initialised(self)
        stacking.require_size(self._stack, self.n, (self._child,))
        try:
            rows = np.arange(self.n)[index if isinstance(index, slice) else np.asarray(index)]
        except IndexError:
            rows = np.arange(0)
        if not rows.size or rows.ndim > 1:
            raise IndexError(f"Index {index} is out of range for {self.n} models.")
        taken = jax.tree.map(lambda array: gathered(array, 1)[rows], self._stack)
        return self.replace(**{self._child: taken}, n=len(rows)) if rows.ndim else taken
