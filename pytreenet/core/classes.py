"""What subclassing `Module` does: check the class, make it a dataclass, register it with JAX."""

import abc
import contextvars
import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax

from pytreenet._fingerprints import drop_old_code
from pytreenet.core.drafts import MAX_DEPTH, Mode, Scope, blank, draft_of
from pytreenet.core.fields import Declared, Role
from pytreenet.core.layout import Node, Settings, Unbuilt, code_in, register
from pytreenet.core.reading import keys_of, read
from pytreenet.core.signatures import annotations_of, signature_of
from pytreenet.core.untied import warn_about_untied, watching_arrays

# The ways to write the type of an array, where an annotation is a string.
_ARRAY = re.compile(r"((jax\.)?Array|(jnp|jax\.numpy)\.ndarray|[\w.]+\[(jax\.)?Array, *['\"].*)")

# The names of the classes whose constructors are running, the outermost first.
_under_construction = contextvars.ContextVar[tuple[str, ...]]("under_construction", default=())


class ModuleMeta(abc.ABCMeta):
    """Runs `__init__` on a draft, and freezes the draft when `__init__` returns."""

    if not TYPE_CHECKING:  # so that type checkers keep reading each class's own `__init__`

        def __call__(cls, /, *args, **kwargs):
            fields = cls.__dataclass_fields__
            if getattr(cls, "_init_fields", fields) is not fields:
                raise TypeError(f"{cls.__name__} is a dataclass already. Remove @dataclass.")
            callers = _under_construction.get()
            if len(callers) > MAX_DEPTH:
                raise _endless_construction(callers)
            token = _under_construction.set((*callers, cls.__name__))
            try:
                with watching_arrays():
                    with Scope(Mode.EDIT) as scope:
                        unbuilt = Unbuilt() if overrides(cls, "build") else None
                        module = blank(cls, scope, (), Settings(unbuilt=unbuilt))
                        scope.owner, scope.constructing = module, True
                        module.__init__(*args, **kwargs)
                        _fill_defaults(module, dataclasses.fields(cls))
                    warn_about_untied(module)
            finally:
                _under_construction.reset(token)
            if not callers:
                drop_old_code(code_in(module))
            return module

        @property
        def __signature__(cls):
            signature = signature_of(cls.__init__)
            return signature.replace(parameters=[*signature.parameters.values()][1:])


def _endless_construction(callers: tuple[str, ...]) -> ValueError:
    name = max(callers, key=callers.count)
    return ValueError(
        f"The constructor of {name} constructs another {name} without end: the model is nested "
        f"more than {MAX_DEPTH} deep. Give the recursion a case at which it stops."
    )


class ClassDefault:
    """A class attribute that gives way to an instance's field of the same name."""

    def __init__(self, name: str, default: Any) -> None:
        self.name, self.default = name, default

    def __get__(self, node: Node | None, cls: type) -> Any:
        if node is not None and self.name in keys_of(node):
            return read(node, self.name)
        bind = getattr(type(self.default), "__get__", None)
        return bind(self.default, node, cls) if bind else self.default


def expose(cls: type, name: str) -> None:
    """Stop a class attribute from hiding the field `name`, as Python's lookup would let it."""
    for base in cls.__mro__:
        if name in vars(base):
            if not isinstance(vars(base)[name], ClassDefault):
                setattr(cls, name, ClassDefault(name, vars(base)[name]))
            return


def base_module(cls: type) -> type:
    """The class `Module`, which this file cannot import."""
    return next(base for base in reversed(cls.__mro__) if isinstance(base, ModuleMeta))


def overrides(cls: type, method: str) -> bool:
    return getattr(cls, method) is not getattr(base_module(cls), method)


def check_name(cls: type, name: str) -> None:
    if name != "training" and any(name in vars(base) for base in base_module(cls).__mro__):
        raise TypeError(
            f"{cls.__name__}.{name} would shadow Module.{name}. Give the field another name."
        )


def prepare(cls: Any, init: bool, kw_only: bool) -> None:
    """Set up a new subclass of `Module`."""
    annotated = annotations_of(cls)
    _check_class(cls, annotated)
    _make_dataclass(cls, annotated, init, kw_only)
    _expose_fields(cls, annotated)
    register(cls)


def _check_class(cls: Any, annotated: dict[str, Any]) -> None:
    own = vars(cls)
    if "__call__" in own or overrides(cls, "__call__"):
        raise TypeError(
            f"{cls.__name__} defines __call__, which would bypass hooks, building and rng=. "
            "Name the method forward."
        )
    for name in ("forward", "call"):
        if inspect.isfunction(own.get(name)):
            refuse_rng(own[name])
    for name in annotated:
        check_name(cls, name)
    if "training" in annotated:
        raise TypeError(f"{cls.__name__}.training would shadow Module.training. Remove the field.")


def _make_dataclass(cls: Any, annotated: dict[str, Any], init: bool, kw_only: bool) -> None:
    """Make the class a dataclass, and give it an `__init__` if it adds fields and writes none.

    A generated `__init__` would skip a parent's hand-written one. So in that case we extend the
    parent's, unless `__post_init__` calls it.
    """
    own = vars(cls)
    parent: Any = next(base for base in cls.__mro__[1:] if "__init__" in vars(base))
    parent_by_hand = parent is not base_module(cls) and not vars(parent).get("_init_is_generated")
    post_init = getattr(cls, "__post_init__", None)
    calls_parent = post_init is not None and "__init__" in post_init.__code__.co_names
    needs_init = init and "__init__" not in own and bool(annotated or "__post_init__" in own)
    generate = needs_init and (calls_parent or not parent_by_hand)
    documented = cls.__doc__
    cls.__doc__ = documented or " "  # With no docstring, dataclass would write one.
    dataclasses.dataclass(cls, init=generate, kw_only=kw_only, eq=False, repr=False)
    cls.__doc__, cls._init_is_generated = documented, generate
    cls._init_fields = cls.__dataclass_fields__  # This lets us notice a second @dataclass.
    if needs_init and not generate:
        cls.__init__ = _extend_init(cls, parent)


def _expose_fields(cls: Any, annotated: dict[str, Any]) -> None:
    """Let an instance's fields win over the class's defaults and constants of the same names."""
    for name, value in list(vars(cls).items()):
        if not hasattr(base_module(cls), name) and not name.startswith(("__", "_abc", "_init_")):
            if isinstance(value, Node | Declared) and name not in annotated:
                raise TypeError(f"{cls.__name__}.{name} would never train. Annotate it as a field.")
            is_descriptor = hasattr(type(value), "__get__")
            if not is_descriptor or name in cls.__dataclass_fields__:
                expose(cls, name)


def refuse_rng(function: Callable[..., Any]) -> None:
    if "rng" in signature_of(function).parameters:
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
    signature = signature_of(parent.__init__)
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
        for name in signature.parameters.keys() & names:  # The parent takes these as well.
            given.pop(name, None)
            if name not in taken and name in draft_of(self).entries:
                kwargs[name] = getattr(self, name)
        parent.__init__(self, *args, **kwargs)
        if missing := [name for name in names if name not in draft_of(self).entries]:
            raise TypeError(f"{cls.__name__}() is missing {missing[0]}=. Pass it by keyword.")
        for name, value in given.items():  # The caller's values win over the parent's.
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
    """The role that `ptn.field` gave to the field, or else that of a parameter."""
    field = cls.__dataclass_fields__.get(key)
    return field.metadata.get("pytreenet", Role()) if field else Role()


def wants_array(cls: Any, key: Hashable) -> bool:
    """Whether the field is annotated `jax.Array`, or optionally so."""
    field = cls.__dataclass_fields__.get(key)
    return field is not None and _names_array(field.type)


def _names_array(annotation: Any) -> bool:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        text = annotation.strip("'\"").removeprefix("typing.")
        if text.startswith("Optional["):
            text = text.removeprefix("Optional[").removesuffix("]")
        return _only_arrays([part.strip() for part in text.split("|")], "None", _ARRAY.fullmatch)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return _only_arrays(typing.get_args(annotation), type(None), _names_array)
    return getattr(annotation, "array_type", annotation) is jax.Array  # jaxtyping sets array_type


def _only_arrays(options: Any, none: Any, is_array: Callable[[Any], Any]) -> bool:
    """Whether the options of a union are arrays, apart from None."""
    others = [option for option in options if option != none]
    return bool(others) and all(map(is_array, others))
