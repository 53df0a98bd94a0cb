"""The table from an operator's name to its function.

PyTorch calls `aten.max` a *packet*, and `aten.max.dim` one of its *overloads*.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from pytreenet._base import describe

Operator = Callable[..., Any]
Function = TypeVar("Function", bound=Operator)

_built_in: dict[str, Operator] = {}
_from_users: dict[str, Operator] = {}

# The overloads that write their result into an argument, such as `add.out` and `topk.values`.
_WRITES_RESULT = re.compile(
    r"(.*_)?out(_.*|\d)?|Out.*|output|grad_input|values(_stable)?|dim_values"
)


class Updating(NamedTuple):
    """An operator's result, with new values for arguments that PyTorch changes in place."""

    result: Any
    updates: dict[int, Any]  # by the argument's position


def implements(*names: str) -> Callable[[Function], Function]:
    """Put a function in the table under each name, in the namespace `aten` unless it has another.

    A packet's name stands for all of its overloads that have no entry of their own.
    """

    def enter(function: Function) -> Function:
        for name in names:
            full_name = (
                name
                if name.startswith(("prims.", "torch_nn.", "transformers."))
                else f"aten.{name}"
            )
            assert full_name not in _built_in, f"{full_name} has two entries."
            _built_in[full_name] = function
        return function

    return enter


def find_operator(name: str) -> Operator | None:
    """The function for an overload such as "aten.max.dim", or None if there is none."""
    namespace, packet, *overload_name = name.split(".")
    candidates = [name]
    if overload_name and not _WRITES_RESULT.fullmatch(overload_name[0]):
        candidates.append(f"{namespace}.{packet}")
    for table in (_from_users, _built_in):
        for candidate in candidates:
            if candidate in table:
                return table[candidate]
    return None


@overload
def register_operator(name: Any, function: None = None) -> Callable[[Function], Function]: ...
@overload
def register_operator(name: Any, function: Function) -> Function: ...
def register_operator(name: Any, function: Operator | None = None) -> Operator:
    """Tell `from_torch` how to compute a PyTorch operator in JAX.

    Use it for a custom operator, for one that `from_torch` reports as missing, or to replace a
    built-in one. Register before you import the model. The entry lasts as long as the process.

    Arguments:

    - `name`: the operator, as "mylib.op", "mylib::op" or `torch.ops.mylib.op`. That covers all its
      overloads; "aten.max.dim" names a single one.
    - `function`: takes the arguments of the operator's schema, with defaults filled in. Those after
      the schema's `*` come by keyword. Tensors are JAX arrays and dtypes are NumPy's. `device`,
      `layout`, `pin_memory`, `memory_format`, `non_blocking` and `generator` are left out. It
      returns an array, or a tuple for several results, and JAX differentiates it. To draw random
      numbers, give it a keyword-only parameter `rng`: each call of `rng()` gives a fresh key.
      Without `function`, this returns a decorator.

    >>> @ptn.register_operator("mylib::soft_clip")
    ... def soft_clip(x, limit):
    ...     return limit * jnp.tanh(x / limit)
    >>> soft_clip(jnp.array([0.0, 100.0]), 2.0).tolist()
    [0.0, 2.0]
    """
    full_name = _name_of(name)

    def enter(function: Operator) -> Operator:
        if not callable(function):
            raise TypeError(f"{full_name} needs a function of arrays, not {describe(function)}.")
        _from_users[full_name] = function
        return function

    return enter if function is None else enter(function)


def _name_of(operator: Any) -> str:
    """The dotted name of an operator that is given by name or as PyTorch's object."""
    if type(operator).__module__ == "torch._ops":
        operator = str(operator)
    if not isinstance(operator, str):
        raise TypeError(
            f'The operator must be a name such as "mylib.op", or torch.ops.mylib.op, not '
            f"{describe(operator)}."
        )
    name = operator.removeprefix("torch.ops.").replace("::", ".")
    if not re.fullmatch(r"\w+(\.\w+){1,2}", name):
        raise ValueError(
            f'{operator!r} is not an operator\'s name. Give its namespace too, as in "aten.relu" '
            f'or "mylib.op".'
        )
    return name
