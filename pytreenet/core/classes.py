"""What subclassing `Module` does: check the class, make it a dataclass, register it with JAX."""

import abc
import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax

from pytreenet.core.drafts import Mode, Scope, blank, draft_of
from pytreenet.core.fields import Declared, Role
from pytreenet.core.layout import Node, Settings, Unbuilt, register
from pytreenet.core.reading import expose

_ARRAY = re.compile(r"((jax\.)?Array|(jnp|jax\.numpy)\.ndarray|[\w.]+\[(jax\.)?Array, *['\"].*)")


class ModuleMeta(abc.ABCMeta):
    """Runs `__init__` on a draft and freezes it when the outermost `__init__` returns."""

    if not TYPE_CHECKING:  # so that type checkers keep reading each class's own `__init__`

        def __call__(cls, /, *args, **kwargs):
            if (
                getattr(cls, "_init_fields", cls.__dataclass_fields__)
                is not cls.__dataclass_fields__
            ):
                raise TypeError(f"{cls.__name__} is a dataclass already. Remove @dataclass.")
            with Scope(Mode.EDIT) as scope:
                lazy = Unbuilt() if overrides(cls, "build") else None
                module = scope.owner = blank(cls, scope, (), Settings(unbuilt=lazy))
                scope.constructing = True
                module.__init__(*args, **kwargs)
                _fill_defaults(module, dataclasses.fields(cls))
            return module

        @property
        def __signature__(cls):
            signature = inspect.signature(cls.__init__)
            return signature.replace(parameters=[*signature.parameters.values()][1:])


def base_module(cls: type) -> type:
    return next(base for base in reversed(cls.__mro__) if isinstance(base, ModuleMeta))


def overrides(cls: type, method: str) -> bool:
    return getattr(cls, method) is not getattr(base_module(cls), method)


def check_name(cls: type, name: str) -> None:
    if name != "training" and any(name in vars(base) for base in base_module(cls).__mro__):
        raise TypeError(
            f"{cls.__name__}.{name} would shadow Module.{name}. Give the field another name."
        )


def prepare(cls: Any, init: bool, kw_only: bool) -> None:
    own = vars(cls)
    if "__call__" in own or overrides(cls, "__call__"):
        raise TypeError(
            f"{cls.__name__} defines __call__, which would bypass hooks, building and rng=. "
            "Name the method forward."
        )
    for name in ("forward", "call"):
        if inspect.isfunction(own.get(name)):
            refuse_rng(own[name])
    annotated = inspect.get_annotations(cls)
    for name in annotated:
        check_name(cls, name)
    if "training" in annotated:
        raise TypeError(f"{cls.__name__}.training would shadow Module.training. Remove the field.")

    parent: Any = next(base for base in cls.__mro__[1:] if "__init__" in vars(base))
    by_hand = parent is not base_module(cls) and not vars(parent).get("_init_is_generated")
    post_init = getattr(cls, "__post_init__", None)
    calls_parent = post_init is not None and "__init__" in post_init.__code__.co_names
    needs_init = init and "__init__" not in own and bool(annotated or "__post_init__" in own)
    generate = needs_init and (calls_parent or not by_hand)
    documented = cls.__doc__
    cls.__doc__ = documented or " "  # or dataclass would write one
    dataclasses.dataclass(cls, init=generate, kw_only=kw_only, eq=False, repr=False)
    cls.__doc__, cls._init_is_generated = documented, generate
    cls._init_fields = cls.__dataclass_fields__  # a second @dataclass would lose their options
    if needs_init and not generate:
        cls.__init__ = _extend_init(cls, parent)
    for name, value in [*own.items()]:
        if not hasattr(base_module(cls), name) and not name.startswith(("__", "_abc", "_init_")):
            if isinstance(value, Node | Declared) and name not in annotated:
                raise TypeError(f"{cls.__name__}.{name} would never train. Annotate it as a field.")
            plain = not hasattr(type(value), "__get__")
            if plain or name in cls.__dataclass_fields__:
                expose(cls, name)
    register(cls)


def refuse_rng(function: Callable[..., Any]) -> None:
    if "rng" in inspect.signature(function).parameters:
        raise TypeError(
            f"{getattr(function, '__qualname__', function)} has an argument named rng, but rng= "
            "is never passed on. Remove it and draw keys with self.next_key()."
        )


def _extend_init(cls: Any, parent: Any) -> Callable[..., None]:
    """The `__init__` of a class that adds annotated fields to a hand-written `__init__`.

    The new fields are keywords, and positional too if the parent takes no argument.
    """
    added = [f for f in dataclasses.fields(cls) if f.name not in parent.__dataclass_fields__]
    names = [field.name for field in added if field.init]
    signature = inspect.signature(parent.__init__)
    # A generated `__init__` further up ends by calling `__post_init__`, which must not run twice.
    post_init_runs = "__init__" in parent.__init__.__code__.co_names and any(
        vars(base).get("_init_is_generated") and hasattr(base, "__post_init__")
        for base in parent.__mro__
    )

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(names, args, strict=False)) if len(signature.parameters) == 1 else {}
        args = args[len(given) :]
        given |= {name: kwargs.pop(name) for name in names if name in kwargs and name not in given}
        for name in filter(given.__contains__, names):
            setattr(self, name, given[name])
        _fill_defaults(self, added)
        taken = signature.bind_partial(self, *args, **kwargs).arguments
        for name in [*signature.parameters.keys() & names]:  # the parent builds from this one
            given.pop(name, None)
            if name not in taken and name in draft_of(self).entries:
                kwargs[name] = getattr(self, name)
        parent.__init__(self, *args, **kwargs)
        if missing := [name for name in names if name not in draft_of(self).entries]:
            raise TypeError(f"{cls.__name__}() is missing {missing[0]}=. Pass it by keyword.")
        for name, value in given.items():  # a value set by the parent must not undo the caller's
            setattr(self, name, value)
        outermost = type(self).__init__ is __init__
        if outermost and not post_init_runs and hasattr(self, "__post_init__"):
            self.__post_init__()

    return __init__


def _fill_defaults(module: Any, fields: Any) -> None:
    for field in fields:
        if field.name not in draft_of(module).entries and field.name not in vars(module):
            if field.default is not dataclasses.MISSING:
                setattr(module, field.name, field.default)
            elif field.default_factory is not dataclasses.MISSING:
                setattr(module, field.name, field.default_factory())


def declared_role(cls: Any, key: Hashable) -> Role:
    field = cls.__dataclass_fields__.get(key)
    return field.metadata.get("pytreenet", Role()) if field else Role()


def wants_array(cls: Any, key: Hashable) -> bool:
    """Whether the field is annotated `jax.Array`, or optionally so."""
    field = cls.__dataclass_fields__.get(key)
    return field is not None and _names_array(field.type)


def _names_array(annotation: Any) -> bool:
    if isinstance(annotation, str):
        text = annotation.strip("'\"").removeprefix("typing.")
        text = text[9:-1] if text.startswith("Optional[") else text
        return _only_arrays([part.strip() for part in text.split("|")], "None", _ARRAY.fullmatch)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return _only_arrays(typing.get_args(annotation), type(None), _names_array)
    return getattr(annotation, "array_type", annotation) is jax.Array  # jaxtyping sets array_type


def _only_arrays(options: Any, none: Any, test: Callable[[Any], Any]) -> bool:
    return any(map(test, options)) and all(option == none or test(option) for option in options)
