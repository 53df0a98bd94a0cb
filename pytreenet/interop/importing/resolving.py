"""Finding how to run one of PyTorch's operators: by our function, or by PyTorch's decomposition."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from pytreenet.interop.importing.sizes import SYMBOLIC
from pytreenet.interop.operators import find_operator

_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"}

_DTYPES_BY_NUMBER = {3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64}

# What Python does with a number that `item()` gave. For us that number is an array of no axes.
ON_SCALARS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in [
            "add",
            "sub",
            "mul",
            "truediv",
            "floordiv",
            "mod",
            "pow",
            "neg",
            "abs",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "and_",
            "or_",
        ]
    },
    torch.sym_float: lambda x: jnp.asarray(x, float),
    torch.sym_max: jnp.maximum,
    torch.sym_min: jnp.minimum,
    torch.sym_not: jnp.logical_not,
    torch.sym_ite: jnp.where,
    math.trunc: jnp.trunc,
    math.floor: jnp.floor,
    math.ceil: jnp.ceil,
}


class Plan(NamedTuple):
    """An operator that changes nothing, its arguments, and the tensors that take its results."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    written: list[Any]


def plan_for(node: Any) -> Plan:
    """`x.add_(y)` and `add(a, b, out=x)` are both `add`, whose result is then written to `x`."""
    op, schema = node.target, node.target._schema
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
    given |= node.kwargs
    values = {a.name: given.get(a.name, a.default_value) for a in schema.arguments}
    mutated = [a for a in schema.arguments if _is_written(a)]
    outs = [a.name for a in mutated if a.kwarg_only]
    is_in_place = schema.name.endswith("_") and bool(mutated) and not outs
    written = [values[name] for name in outs] or ([node.args[0]] if is_in_place else [])
    arguments = [a for a in schema.arguments if a.name not in outs]
    if written and (outs or find_operator(str(op)) is None):
        op = _twin_that_changes_nothing(op, arguments) or op
    args = [values[a.name] for a in arguments if not a.kwarg_only]
    kwargs = {a.name: values[a.name] for a in arguments if a.kwarg_only}
    return Plan(op, args, kwargs, pytree.tree_leaves(written))


def _twin_that_changes_nothing(op: Any, arguments: list[Any]) -> Any:
    namespace, name = op._schema.name.split("::")
    is_dunder = name.startswith("__i")  # as `__iand__`
    name = name.replace("__i", "__") if is_dunder else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), name, None)

    def described(arguments: list[Any]) -> list[tuple[str, bool]]:
        return [(str(a.type), a.kwarg_only) for a in arguments if a.name not in _IGNORED]

    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        positional = [a for a in twin._schema.arguments if not a.kwarg_only]
        is_alike = described(positional) == described([a for a in arguments if not a.kwarg_only])
        names = {a.name for a in twin._schema.arguments}
        has_keywords = all(a.name in names for a in arguments if a.kwarg_only)
        if is_alike and has_keywords and not twin._schema.is_mutable:
            return twin
    return None


def arguments_for_jax(plan: Plan) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as our operators take them: every default filled in, and no device."""
    schema = [a for a in plan.operator._schema.arguments if a.name not in _IGNORED]
    positions = [a.name for a in plan.operator._schema.arguments if not a.kwarg_only]
    values = dict(zip(positions, plan.args, strict=False)) | plan.kwargs

    def value_of(argument: Any) -> Any:
        value = values.get(argument.name, argument.default_value)
        if "ScalarType" in str(argument.real_type) and isinstance(value, int):
            return _DTYPES_BY_NUMBER[value]  # A schema gives its default dtype as a number.
        return value

    args = [value_of(a) for a in schema if not a.kwarg_only]
    kwargs = {a.name: value_of(a) for a in schema if a.kwarg_only and not _is_written(a)}
    if "as_strided" in str(plan.operator):  # These read their input's memory as it is laid out.
        tensor = args[0].meta["val"]
        kwargs["source_layout"] = list(tensor.stride()), tensor.storage_offset()
    return args, kwargs


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **torch._decomp.decomposition_table,
        **torch.export.default_decompositions().materialize(),
    }


def decompose(plan: Plan) -> tuple[Any, list[Any]] | None:
    """A graph of simpler operators that does the same, and the nodes that are its inputs."""
    op = plan.operator
    function = _decompositions().get(op, op.decompose)
    leaves, structure = pytree.tree_flatten((plan.args, plan.kwargs))
    nodes = [leaf for leaf in leaves if isinstance(leaf, torch.fx.Node)]
    examples = [node.meta["val"] for node in nodes]

    def run(*inputs: Any) -> Any:
        remaining = iter(inputs)
        values = [next(remaining) if isinstance(x, torch.fx.Node) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(values, structure)
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return result

    modes = [x.fake_mode for x in examples if isinstance(x, torch.Tensor)]
    mode = modes[0] if modes else torch._subclasses.FakeTensorMode()
    try:
        with mode, torch.no_grad(), torch._dispatch.python.enable_python_dispatcher():
            inputs = [x if isinstance(x, SYMBOLIC) else x.detach() for x in examples]
            return make_fx(run)(*inputs), nodes
    except Exception:  # PyTorch has no decomposition, or it does not work for these arguments.
        return None
