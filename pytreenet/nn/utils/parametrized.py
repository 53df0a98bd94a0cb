"""A layer whose weight is computed by modules each time that it is used.

As in PyTorch, the layer's class becomes a subclass in which the weight is a property, and its new
field `parametrizations` has a `ParametrizationList` for each such weight. The weight's own field
holds None, which keeps its place in the order of the fields.
"""

import contextlib
import copy
import copyreg
import fnmatch
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from pytreenet._base import describe, nearest, printable, warn_if_discarded
from pytreenet.extend import (
    LoadingRules,
    Module,
    ModuleDict,
    Parameter,
    Undrawn,
    is_running,
    require_initialised,
    stack_axes,
)
from pytreenet.nn.utils._originals import (
    Axes,
    ParametrizationList,
    has_undrawn,
    is_frozen,
    with_module,
)
from pytreenet.nn.utils._variants import require_plain_weight

M = TypeVar("M", bound=Module)

# While `forward` runs, the layer's `__dict__` has its computed weights under this key.
_COMPUTED = "computed weights"


def parametrize(module: M, name: str, parametrization: Module) -> M:
    """Returns the layer with its parameter `name` computed by a module, whose arrays train too.

        layer.weight = parametrization(layer.parametrizations.weight.original)

    `original` starts as the weight. If the module has a method `right_inverse(weight)`, it starts
    as that method's result, which may be a tuple of several arrays for `forward` to take. The
    method may also assign to the module's buffers. A second module takes the first one's output.

    Arguments:

    - `module`: any layer. It may be undrawn or lazy.
    - `name`: the name of one of its own parameters.
    - `parametrization`: a module that gives an array of the parameter's shape.

    >>> layer = nn.utils.parametrize(nn.Linear(3, 2), "weight", nn.Softplus()).init(0)
    >>> bool((layer.weight > 0).all()), list(layer.state_dict())
    (True, ['bias', 'parametrizations.weight.original'])
    """
    warn_if_discarded("parametrize", "layer", "nn.utils")
    return add_parametrization(module, name, parametrization)


def add_parametrization(layer: M, name: str, module: Module) -> M:
    require_one_layer(layer)
    require_plain_weight(layer)
    if not isinstance(module, Module):
        raise TypeError(
            f"A parametrization must be a module, not {describe(module)}. "
            "Wrap a function as nn.Sequential(function)."
        )
    lists = _lists_of(layer)
    plain = _with_class(layer, _plain_class(layer), ())
    if name not in lists:
        lists[name] = _new_list(plain, name)
        plain = _without_parameter(plain, name)
    lists[name] = _in_mode_of(layer, with_module(lists[name], module))
    return _with_lists(plain, lists)


def remove_parametrizations(
    module: M, name: str | None = None, leave_parametrized: bool = True
) -> M:
    """Returns the model with plain parameters in place of computed ones, and its old classes.

    Arguments:

    - `module`: a layer, or a whole model.
    - `name`: one of the layer's own computed parameters. None removes all, in every layer.
    - `leave_parametrized`: whether the parameter gets its computed value, as in eval mode. If not,
      it gets the value of `original`.

    >>> layer = nn.utils.weight_norm(nn.Linear(3, 2)).init(0)
    >>> nn.utils.remove_parametrizations(layer)
    Linear(in_features=3, out_features=2, bias=True)
    """
    warn_if_discarded("remove_parametrizations", "layer", "nn.utils")
    require_one_layer(module)
    require_initialised(module)
    if name is not None:
        return _without_list(module, name, leave_parametrized)

    def remove_all(layer: Module) -> Module:
        for each in _lists_of(layer):
            layer = _without_list(layer, each, leave_parametrized)
        return layer

    return copy.copy(module).apply(remove_all)


def require_one_layer(layer: Any) -> None:
    if not isinstance(layer, Module):
        raise TypeError(f"Expected a layer, not {describe(layer)}. Pass the module itself.")
    if stack_axes(layer):
        raise ValueError(
            f"This {type(layer).__name__} is a stack, as inside an nn.Scan or an nn.Ensemble. "
            "Change each model and stack them again: nn.Scan([change(block) for block in scan])."
        )


# Editing a layer


def _lists_of(layer: Any) -> dict[str, ParametrizationList]:
    frozen: Any = copy.copy(layer)
    return dict(frozen.parametrizations) if isinstance(layer, _Parametrized) else {}


def _in_mode_of(layer: Module, steps: ParametrizationList) -> ParametrizationList:
    return steps.train(layer.training)


def _new_list(layer: Module, name: str) -> ParametrizationList:
    """A list with no modules yet, which holds the layer's parameter."""
    if hasattr(layer, "parametrizations") and not isinstance(layer.parametrizations, ModuleDict):
        raise ValueError(f"{type(layer).__name__} has a field 'parametrizations'. Rename it.")
    if "." in name:
        path, _, own_name = name.rpartition(".")
        raise ValueError(
            f"{name!r} is not a parameter of the layer itself. Pass the submodule {path!r} and "
            f"{own_name!r}, and put the result back with set_submodule."
        )
    if getattr(layer, name, None) is None and _is_lazy(layer):  # `build` is yet to assign it.
        return ParametrizationList(None, False, _axes_of(layer, name))
    weight = layer.get_parameter(name)
    return ParametrizationList(weight, is_frozen(layer, name), _axes_of(layer, name))


def _is_lazy(layer: Module) -> bool:
    try:
        layer.named_parameters()
    except RuntimeError:
        return type(layer).build is not Module.build
    return False


def _axes_of(layer: Module, name: str) -> Axes:
    declared = getattr(layer, "__weight_axes__", {})
    return next((declared[glob] for glob in declared if fnmatch.fnmatchcase(name, glob)), None)


def _without_parameter(layer: M, name: str) -> M:
    emptied = layer.register_parameter(name, None)
    with contextlib.suppress(RuntimeError):  # A lazy layer cannot list its parameters yet.
        before, after = (
            {each for each, _ in version.named_parameters(remove_duplicate=False)}
            for version in (layer, emptied)
        )
        if aliases := before - after - {name}:
            raise ValueError(
                f"{printable(min(aliases))} is tied to {name!r}, and cannot be tied to a computed "
                f"weight. Read self.{name} in its place."
            )
    return emptied


def _with_lists(plain: M, lists: dict[str, ParametrizationList]) -> M:
    layer = plain.add_module("parametrizations", ModuleDict(lists).train(plain.training))
    return _with_class(layer, type(plain), tuple(sorted(lists)))


def _without_list(layer: M, name: str, keeps_value: bool) -> M:
    require_one_layer(layer)
    lists = _lists_of(layer)
    if name not in lists:
        raise ValueError(
            f"{type(layer).__name__} has no computed parameter {name!r}.{nearest(name, lists)} "
            "Leave the name out to remove every parametrization in a model."
        )
    steps = lists.pop(name)
    if not keeps_value and steps._names != ("original",):
        raise ValueError(
            f"{name!r} is computed from several arrays, so it has no one original value. "
            "Use leave_parametrized=True."
        )
    weight = steps.eval()() if keeps_value else steps.original
    restored = Parameter(weight, not is_frozen(steps, steps._names[0]))
    plain = _with_class(layer, _plain_class(layer), ()).replace(**{name: restored})
    if lists:
        return _with_lists(plain, lists)
    return plain.replace(parametrizations=_Removed()).apply(_delete_removed)


class _Removed(Module):
    """Marks the field to delete, since `apply` visits every module beneath the layer as well."""


def _delete_removed(layer: Any) -> None:
    if isinstance(getattr(layer, "parametrizations", None), _Removed):
        del layer.parametrizations


# The layer's new class


class _Parametrized(LoadingRules):
    """The first base of each class that `_parametrized_class` makes."""

    __slots__ = ()

    def rename_on_load(self: Any, name: str) -> str | None:
        """Also read the names that PyTorch's older `weight_norm` and `spectral_norm` wrote."""
        weight, _, suffix = name.rpartition("_")
        if weight in self.parametrizations:
            older_names = getattr(self.parametrizations[weight][0], "_OLDER_NAMES", {})
            if suffix in older_names:
                return f"parametrizations.{weight}.{older_names[suffix]}"
        return super().rename_on_load(name)

    def __copy__(self) -> Any:
        """`Module`'s own would let each weight's empty field hide its property."""
        return jax.tree.map(lambda array: array, self)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """Pickle the layer with its plain class, for the same reason."""
        cls, names = _plain_class(self), tuple(sorted(self.parametrizations))
        return _with_class, (_with_class(self, cls, ()), cls, names)


def _plain_class(layer: Module) -> type:
    return type(layer).__bases__[1] if isinstance(layer, _Parametrized) else type(layer)


def _with_class(layer: M, plain: type, names: tuple[str, ...]) -> M:
    """A copy of the layer whose class computes `names`. Pickles name this function."""
    changed = copy.copy(layer)
    object.__setattr__(changed, "__class__", _parametrized_class(plain, names) if names else plain)
    return changed


@functools.cache
def _parametrized_class(plain: Any, names: tuple[str, ...]) -> type:
    method = next(n for cls in plain.__mro__ for n in ("forward", "call") if n in vars(cls))
    # The module's name tells the library whether the class is a user's, whose code may change.
    members = {"__module__": plain.__module__, method: _computing_once(plain, method)}
    metaclass: Any = type(plain)
    cls: type = _picklable(metaclass)(
        f"Parametrized{plain.__name__}", (_Parametrized, plain), members
    )
    for name in names:
        setattr(cls, name, property(functools.partial(_get, name), functools.partial(_set, name)))
    return cls


@functools.cache
def _picklable(metaclass: type) -> Any:
    """A metaclass whose classes can be pickled, as they are within the structure of a pytree."""

    def reduce(cls: Any) -> Any:
        names = [name for name, member in vars(cls).items() if isinstance(member, property)]
        return _parametrized_class, (cls.__bases__[1], tuple(sorted(names)))

    subclass = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(subclass, reduce)
    return subclass


def _computing_once(plain: type, method: str) -> Callable[..., Any]:
    """The class's `forward`, with each weight computed once, however often `forward` reads it."""

    @functools.wraps(getattr(plain, method))
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_running(self) or _COMPUTED in vars(self):
            return getattr(plain, method)(self, *args, **kwargs)
        vars(self)[_COMPUTED] = {name: _get(name, self) for name in self.parametrizations}
        try:
            return getattr(plain, method)(self, *args, **kwargs)
        finally:
            del vars(self)[_COMPUTED]

    return forward


def _get(name: str, layer: Any) -> Any:
    """The weight. Outside a call nothing may be written or drawn, so it is that of eval mode."""
    if name in vars(layer).get(_COMPUTED, ()):
        return vars(layer)[_COMPUTED][name]
    steps = layer.parametrizations[name]
    if is_running(layer):
        if not steps._is_started:
            raise ValueError(
                f"{type(layer).__name__}.build did not assign {name!r}. "
                "Parametrize one of the layer's parameters."
            )
        return steps()
    if not steps._is_started:
        return steps.original
    first = getattr(steps, steps._names[0])
    axes = stack_axes(steps)
    if has_undrawn(steps):  # A constructor may ask for its shape, as `in_features` does.
        return Undrawn((*first.shape[:axes], *steps._shape), first.dtype, _never_drawn)
    compute: Any = ParametrizationList.__call__
    for _ in range(axes):
        compute = jax.vmap(compute)
    return compute(steps.eval())


def _never_drawn(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    raise RuntimeError("A computed weight was copied before init drew it. Call init first.")


def _set(name: str, layer: Any, value: Any) -> None:
    """Start the parametrizations again from a new weight, as a lazy layer's `build` needs."""
    require_one_layer(layer)
    old = copy.copy(layer.parametrizations[name])
    was_frozen = old._shape is not None and is_frozen(old, old._names[0])
    given = _Holder(value, was_frozen)
    steps = ParametrizationList(given.weight, is_frozen(given, "weight"), old._axes)
    for module in old:
        steps = with_module(steps, module)
    layer.parametrizations[name] = _in_mode_of(layer, steps)
    vars(layer).get(_COMPUTED, {}).pop(name, None)


class _Holder(Module):
    """Turns an array or a `Parameter` into a field, which is frozen if the old one was."""

    def __init__(self, value: Any, was_frozen: bool) -> None:
        self.weight = Parameter(shape=(), init=_never_drawn, requires_grad=not was_frozen)
        self.weight = value
