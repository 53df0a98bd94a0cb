"""`Stacked`: the base of a layer that holds a stack of models, and what such layers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import check_int, describe, gathered, is_array, is_traced, to_jax, warn_user
from pytreenet.core.assignment import assign
from pytreenet.core.call import forward_of
from pytreenet.core.containers import ModuleList
from pytreenet.core.differing import differing_names, with_plain_numbers
from pytreenet.core.drafts import draft_of
from pytreenet.core.fields import Undrawn
from pytreenet.core.init import build_lazy_layers, has_lazy_layers
from pytreenet.core.layout import Rank, StackedChild
from pytreenet.core.module import Module
from pytreenet.core.partition import Partition, split_arrays
from pytreenet.core.reading import read, stack_axes
from pytreenet.core.sharing import Rows, shares_frozen
from pytreenet.core.stacks import add_stack_axis, require_stack_size, size_of_stack, stack_models
from pytreenet.core.traversal import array_ranks, require_initialised

F = TypeVar("F", bound=Callable[..., Any])

InAxes = int | None | Sequence[int | None]


class Stacked(Module):
    """The base of a layer that keeps `n` models as one stack, and maps over them in `forward`.

    The class line names the field for the stack: `class Mine(Stacked, child="block")`. With
    `numbered=True`, `state_dict` and `inspect` show each model under its index, as if it were in a
    list. Without it, they show the stack whole. `forward` runs the models through a `StackLift`.

    Give one model that `init` has not yet drawn and `n`, or a list of drawn models, or a stack.
    `len`, iteration and indexing give the plain models.
    """

    n: int

    def __init_subclass__(
        cls, child: str | None = None, numbered: bool = False, **kwargs: Any
    ) -> None:
        if child is not None:
            cls.__stacked_child__ = StackedChild(child, numbered)
        elif numbered or cls.__stacked_child__ is None:
            raise TypeError(
                f"{cls.__name__} must name the field that holds its stack. "
                f'Write class {cls.__name__}(Stacked, child="block").'
            )
        super().__init_subclass__(**kwargs)

    def __init__(self, models: Module | Iterable[Module], n: int | None = None) -> None:
        declared, draft = _declaration(self), draft_of(self)
        if declared.numbered:
            assign(draft, "_ranks", None)  # `_note_ranks` fills this in.
        given, self.n, is_one_model = _sorted_out(self, models, n)
        setattr(self, declared.field, given)
        if is_one_model and has_lazy_layers(_stack_of(self)):
            return  # `build` makes the stack, once the model's shapes are known.
        draft.settings = draft.settings._replace(unbuilt=None)
        if is_one_model:
            _warn_of_equal_copies(self)
            _repeat_the_model(self)
        _note_ranks(self)

    def build(self, *args: Any, **kwargs: Any) -> None:
        """Build a lazy model from the inputs of one model. Override this if yours differ."""
        build_lazy_layers(_stack_of(self), (args, kwargs))
        with jax.ensure_compile_time_eval():
            _repeat_the_model(self)
        _note_ranks(self)

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.n))

    def __getitem__(self, index: Any) -> Any:
        """A copy of one plain model, or for a slice or a list of indices a shorter stack."""
        field = _declaration(self).field
        if is_traced(index):
            raise TypeError(
                f"{type(self).__name__} needs a Python index. "
                f"Use jax.tree.map(lambda x: x[index], model.{field})."
            )
        require_initialised(self)
        require_stack_size(_stack_of(self), self.n, (field,), shares_frozen(self))
        try:
            rows = np.arange(self.n)[index if isinstance(index, slice) else np.asarray(index)]
        except IndexError:
            rows = np.arange(0)
        if not rows.size or rows.ndim > 1:
            raise IndexError(f"Index {index} is out of range for {self.n} models.")
        split = Rows(_stack_of(self), shares_frozen(self))
        taken = [gathered(array, 1)[rows] for array in split.mapped]
        if not rows.ndim:
            return with_plain_numbers(split.model(taken))
        return self.replace(**{field: split.stack(taken)}, n=len(rows))


# These helpers are functions and not methods, so that a subclass may give its fields any name.


def _declaration(holder: Stacked) -> StackedChild:
    declared = type(holder).__stacked_child__
    if declared is None:
        raise TypeError('Stacked is a base class. Write class Mine(Stacked, child="block").')
    return declared


def _stack_of(holder: Stacked) -> Any:
    return read(holder, _declaration(holder).field)


def _sorted_out(holder: Stacked, models: Any, n: int | None) -> tuple[Module, int, bool]:
    """The module to hold, the number of models, and whether the module is one model to repeat."""
    name = type(holder).__name__
    if isinstance(models, list | tuple | Iterator) or type(models) is ModuleList:
        listed = list(models)
        if n not in (None, len(listed)):
            raise ValueError(f"{name} got {len(listed)} models and n={n}. Leave n out.")
        return stack_models(listed, shares_frozen(holder)), len(listed), False
    if not isinstance(models, Module):
        raise TypeError(f"{name} takes a module and n, or a list of them, not {describe(models)}.")
    if n is not None:
        if stack_axes(models):
            raise ValueError(f"This {type(models).__name__} is a stack already. Leave n out.")
        return models, check_int(n, "n"), True
    try:
        return models, size_of_stack(models), False
    except ValueError as error:
        raise ValueError(f"{name} needs a number: {name}(model, n). {error}") from None


def _repeat_the_model(holder: Stacked) -> None:
    add_stack_axis(_stack_of(holder), holder.n, shares_frozen(holder))
    entry = draft_of(holder).entries[_declaration(holder).field]
    entry.slot = entry.slot._replace(rank=Rank(1))  # The holder itself has not become a stack.


def _note_ranks(holder: Stacked) -> None:
    """Record one array's ndim. If the layer is stacked again, that shows where its axis went."""
    if _declaration(holder).numbered:
        ranks, numbers = array_ranks(_stack_of(holder)), differing_names(_stack_of(holder))
        # A buffer that stands for a number comes last, because it may become a number again.
        first = sorted(ranks.items(), key=lambda pair: pair[0] in numbers)[:1]
        assign(draft_of(holder), "_ranks", dict(first) or None)


def _warn_of_equal_copies(holder: Stacked) -> None:
    model = _stack_of(holder)
    drawn = [not isinstance(array, Undrawn) for array in model.parameters()]
    if drawn and all(drawn) and holder.n > 1:
        warn_user(
            f"This {type(model).__name__} has all its parameters, so "
            f"{type(holder).__name__} holds {holder.n} equal copies. Pass it before init to draw "
            f"each one afresh, or pass [model] * {holder.n} if you mean that."
        )


# Stacks of independent models


def independent_members(in_axes: Callable[[Any], InAxes]) -> Callable[[F], F]:
    """Mark the `forward` of a `Stacked` layer that only runs each of its models on its own.

    `Trainer` then skips that `forward`, and trains each model as if it were alone, with its own
    loss and optimizer state. `in_axes(layer)` tells it how the inputs are shared out, as for
    `split_by_member`. A subclass that overrides `forward` is one model again.
    """

    def mark(forward: F) -> F:
        vars(forward)["_member_axes"] = forward, in_axes
        return forward

    return mark


class Members(NamedTuple):
    """The independent models of a layer whose `forward` is marked with `independent_members`."""

    field: str
    stack: Any
    n: int
    in_axes: InAxes
    share_frozen: bool

    def rows(self) -> Rows:
        return Rows(self.stack, self.share_frozen)


def members_of(model: Any) -> Members | None:
    if not isinstance(model, Stacked):
        return None
    forward = getattr(forward_of(model), "__func__", None)
    marked, in_axes = getattr(forward, "_member_axes", (None, None))
    if in_axes is None or marked is not forward:  # `functools.wraps` copies the mark to a wrapper.
        return None
    field = _declaration(model).field
    return Members(field, _stack_of(model), model.n, in_axes(model), shares_frozen(model))


def axis_of_each_input(in_axes: InAxes, count: int, has_target: bool) -> tuple[int | None, ...]:
    """For each of `count` inputs, the axis that has a row for each member, or None if it is shared.

    A tuple may end with an entry for the target. Without that entry, a batch's target is shared.
    """
    if not count and in_axes is not None:
        raise ValueError("in_axes is for positional inputs, and there are none. Pass them so.")
    if not isinstance(in_axes, Sequence):
        return (in_axes,) * count
    fewest = count - 1 if has_target else count
    if not fewest <= len(in_axes) <= count + 1:
        raise ValueError(
            f"in_axes is {in_axes}, for {count} positional inputs. Give each one entry."
        )
    return (*in_axes, None)[:count]


def split_by_member(
    inputs: tuple[Any, ...], in_axes: InAxes, n: int, *, has_target: bool = False
) -> tuple[list[jax.Array], Callable[[list[Any]], tuple[Any, ...]]]:
    """Share positional inputs out among `n` members, where `in_axes` is as for `nn.Ensemble`.

    This gives the arrays to map over, each with the members on its first axis, and a function that
    makes one member's inputs from its rows of those arrays. With `has_target`, the last input is a
    batch's target, for which `in_axes` need not have an entry.

    >>> arrays, inputs_of = extend.split_by_member((jnp.ones((3, 2)), "shared"), (1, None), n=2)
    >>> arrays[0].shape, inputs_of([arrays[0][0]])[1]
    ((2, 3), 'shared')
    """
    axes = axis_of_each_input(in_axes, len(inputs), has_target)
    mapped: dict[int, Partition] = {}
    arrays = []
    for position, (given, axis) in enumerate(zip(inputs, axes, strict=True)):
        if axis is not None:
            mapped[position] = split_arrays(
                to_jax(given, "The input") if is_array(given) else given
            )
            arrays += [_members_first(x, axis, n, position) for x in mapped[position].arrays]

    def inputs_of(rows: list[Any]) -> tuple[Any, ...]:
        remaining = iter(rows)
        own = {position: each.map(lambda _: next(remaining)) for position, each in mapped.items()}
        return tuple(own.get(position, given) for position, given in enumerate(inputs))

    return arrays, inputs_of


def _members_first(array: Any, axis: int, n: int, position: int) -> jax.Array:
    if not -array.ndim <= axis < array.ndim or array.shape[axis] != n:
        raise ValueError(
            f"Input {position} is {describe(array)}, but in_axes says that its axis {axis} has "
            f"one for each of {n} members. To share it, use replace(in_axes=None)."
        )
    return jnp.moveaxis(array, axis, 0)
