"""Writes docs/api.md from the signatures and docstrings: `make reference`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytreenet as ptn
from pytreenet.inspection.costs import Cost, Summary
from pytreenet.inspection.views import Blob, Layer

PAGE = Path(__file__).with_name("api.md")
MODULES = {"ptn": ptn, "nn": ptn.nn, "F": ptn.nn.functional, "models": ptn.models}
MODULES |= {"nn.init": ptn.nn.init, "nn.utils": ptn.nn.utils, "nn.utils.rnn": ptn.nn.utils.rnn}
MODULES |= {"kernels": ptn.kernels, "extend": ptn.extend}
MODULES |= {"metrics": ptn.metrics, "callbacks": ptn.callbacks}
CONSTRUCTED = ptn.Module, ptn.extend.Lift, ptn.extend.StackLift  # Their signatures are public.
STOCK_CALLBACKS = {getattr(ptn.callbacks, name) for name in ptn.callbacks.__all__}
STOCK_CALLBACKS -= {ptn.callbacks.Callback, ptn.callbacks.Run}
RESULTS = Blob, Layer, Summary, Cost  # handed out, and never constructed by a user

INTRODUCTION = """# API reference

Every public name, from the docstrings. `make reference` writes this page. The examples assume
`import jax, jax.numpy as jnp, optax, pytreenet as ptn`,
`from pytreenet import callbacks, extend, kernels, metrics, models, nn` and
`from pytreenet.nn import functional as F`.
"""


class Item(NamedTuple):
    section: str
    name: str
    call: str  # the name and its signature, without annotations
    text: str
    member: bool = False


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _signature(function: Any, bound: bool = False) -> str:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if callable(default) and default is not parameter.empty:
            default = _Shown(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [*inspect.signature(function).parameters.values()][bound:]
    return str(inspect.Signature([*map(plain, parameters)]))


def _members(section: str, name: str, cls: type) -> Iterator[Item]:
    """Methods and properties. Those that every module has are listed once, under `Module`."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pytreenet")]
    bases = [base for base in ours if base is not ptn.Module or cls is ptn.Module]
    keys = dict.fromkeys(key for base in bases for key in vars(base) if not key.startswith("_"))
    for key in keys:
        raw, label = inspect.getattr_static(cls, key), f"{name}.{key}"
        if key in ("build", "extra_repr") and cls is not ptn.Module:
            continue
        if key.endswith("_on_load") and cls is not ptn.extend.LoadingRules:
            continue
        if cls in STOCK_CALLBACKS:
            continue  # Their events are listed under `Callback`.
        if cls is ptn.extend.Undrawn and key not in ("ndim", "size"):
            continue  # The others only raise.
        if inspect.isfunction(raw) or isinstance(raw, classmethod):
            function = getattr(raw, "__func__", raw)
            yield Item(section, label, label + _signature(function, True), _text(function), True)
        elif type(raw).__name__ in ("property", "cached_property"):
            yield Item(section, label, label, _text(raw), True)


def _text(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def items() -> Iterator[Item]:
    first: dict[int, str] = {}
    for section, module in MODULES.items():
        for key in module.__all__:
            thing, name = getattr(module, key), f"{section}.{key}"
            if inspect.ismodule(thing):
                continue
            if first.setdefault(id(thing), name) != name:
                yield Item(section, name, f"{name} = {first[id(thing)]}", "")
                continue
            made = not inspect.isclass(thing) or issubclass(thing, (*CONSTRUCTED, *STOCK_CALLBACKS))
            yield Item(section, name, name + (_signature(thing) if made else ""), _text(thing))
            if inspect.isclass(thing):
                yield from _members(section, name, thing)
    for cls in RESULTS:
        yield Item("Results", cls.__name__, cls.__name__, _text(cls))
        yield from _members("Results", cls.__name__, cls)


def page() -> str:
    parts, section = [INTRODUCTION], None
    for item in items():
        if item.section != section:
            parts.append(f"## {(section := item.section)}\n")
        text = re.sub(r"^(>>> .*?)(?=\n\n|\Z)", r"```pycon\n\1\n```", item.text, flags=re.M | re.S)
        if item.member:
            body = re.sub(r"\n(?=.)", "\n  ", text)
            parts.append(f"- `{item.call}`{': ' if text else ''}{body}\n")
        else:
            call = "" if item.call == item.name else f"`{item.call}`\n\n"
            parts.append(f"### {item.name}\n\n{call}{text}".rstrip() + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
