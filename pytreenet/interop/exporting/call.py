"""The call that is exported: a model, an example of its inputs, and names for all the arrays."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import checked_numpy, describe, is_array, to_numpy
from pytreenet.extend import Module


@dataclasses.dataclass(frozen=True)
class Input:
    """One array of the example. `argument` names the argument that it is, or is a part of."""

    name: str
    argument: str
    example: np.ndarray
    was_int64: bool  # JAX narrows such an array, but an ONNX file takes it as it is.


class Call:
    """`model(*args, **kwargs)` as a function of the arrays among the arguments.

    The model is a module, a method of one, or any other function. `module` is None for the last.
    """

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not callable(model) or isinstance(model, type):
            raise TypeError(f"export takes the path and then a model, not {describe(model)}.")
        owner = model.__self__ if inspect.ismethod(model) else model
        if any(cls.__module__ == "torch.nn.modules.module" for cls in type(owner).__mro__):
            raise TypeError("This is a PyTorch module. Export ptn.from_torch(module, *inputs).")
        self.module: Module | None = owner if isinstance(owner, Module) else None
        self._function = model
        if self.module is not None:
            _require_eval_mode(self.module)
            self.module = jax.tree.map(_on_one_device, self.module)

        self._positional = _positional_names(model, len(args), kwargs)
        self.inputs: list[Input] = []
        self._templates = {
            name: self._template(name, value)
            for name, value in [*zip(self._positional, args, strict=True), *kwargs.items()]
        }
        if not self.inputs:
            raise TypeError(
                "export needs an example of the model's input, as an array: "
                "ptn.export(path, model, x)."
            )

    def _template(self, argument: str, value: Any) -> tuple[Any, list[Any]]:
        """The argument's structure and its leaves, of which each array becomes an `Input`."""
        if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
            value = dict(value)  # A tokenizer's result is a mapping, but no pytree.
        pairs, structure = jax.tree.flatten_with_path(value)
        leaves = []
        for path, leaf in pairs:
            if is_array(leaf) or isinstance(leaf, np.generic):
                leaf = _as_input(_joined(argument, path), argument, leaf)
                self.inputs.append(leaf)
            leaves.append(leaf)
        return structure, leaves

    def arguments(self, arrays: Sequence[Any], settings: bool = True) -> dict[str, Any]:
        """Each argument by name, with `arrays` in place of the example's.

        Without `settings`, whatever is no array is None, or is left out if it is a whole argument.
        """
        given, arguments = iter(arrays), {}
        for name, (structure, leaves) in self._templates.items():
            if settings or any(isinstance(leaf, Input) for leaf in leaves):
                arguments[name] = structure.unflatten(
                    next(given) if isinstance(leaf, Input) else leaf if settings else None
                    for leaf in leaves
                )
        return arguments

    def split(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional arguments, and the others."""
        args = [value for name, value in arguments.items() if name in self._positional]
        return args, {k: v for k, v in arguments.items() if k not in self._positional}

    def run(self, module: Any, arrays: Sequence[Any]) -> Any:
        """The output in plain containers. `module` is `self.module`, or a traced copy of it."""
        function = self._function
        if module is not None:
            function = getattr(module, function.__name__) if inspect.ismethod(function) else module
        args, kwargs = self.split(self.arguments(arrays))
        return plain(function(*args, **kwargs))

    def weight_names(self) -> dict[int, str]:
        """The name of each of the model's arrays, by its `id`."""
        leaves = jax.tree.leaves_with_path(self.module)
        return {id(leaf): _joined("", path) for path, leaf in leaves}


def plain(value: Any) -> Any:
    """The value in dicts, tuples and lists alone, which a process without our classes can read.

    A mapping, a named tuple, a dataclass or any other pytree becomes a dict.
    """
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, tuple | list):
        items = [plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or is_array(value):
        return value
    children = jax.tree.leaves_with_path(value, is_leaf=lambda part: part is not value)
    if not children or children[0][1] is not value:
        return {_joined("", path): plain(child) for path, child in children}
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return value


def named_outputs(output: Any) -> tuple[dict[str, jax.Array], Any]:
    """The arrays of a `plain` output by name, and the output with each array's place among them.

    `{"y": a, "state": (b, c)}` has the names "y", "state.0" and "state.1", in that order.
    """
    arrays: dict[str, jax.Array] = {}

    def visit(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {k: visit(item, f"{name}.{k}" if name else k) for k, item in value.items()}
        name = name or "output"
        if isinstance(value, tuple | list):
            return type(value)(visit(item, f"{name}.{i}") for i, item in enumerate(value))
        if value is None:
            return None
        is_number = isinstance(value, int | float | np.generic) or jax.export.is_symbolic_dim(value)
        if not is_array(value) and not is_number:
            raise TypeError(
                f"The model's {name} is {describe(value)}, and a file can give only arrays. "
                "Export a model that returns just those."
            )
        if name in arrays:
            raise ValueError(f"Two of the model's outputs would be named {name!r}. Rename one.")
        arrays[name] = jnp.asarray(value)
        return len(arrays) - 1

    places = visit(output, "")
    if not arrays:
        raise ValueError("The model returns no array, so there is nothing to export.")
    return arrays, places


def _joined(name: str, path: Any) -> str:
    return f"{name}.{jax.tree_util.keystr(path, simple=True, separator='.')}".strip(".")


def _as_input(name: str, argument: str, value: Any) -> Input:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"{name} is a random key, which a file cannot take. Pass the noise itself as an input."
        )
    if isinstance(value, jax.ShapeDtypeStruct):
        value = np.zeros(value.shape, value.dtype)
    array = checked_numpy(value, name)
    return Input(name, argument, to_numpy(array, name), array.dtype == np.int64)


def _positional_names(model: Any, count: int, kwargs: Mapping[str, Any]) -> list[str]:
    """The names in the model's signature, or else "input", or "input_0", "input_1" and so on."""
    if isinstance(model, Module):
        classes = type(model).__mro__
        model = next(
            getattr(model, n) for c in classes for n in ("forward", "call") if n in vars(c)
        )
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [p.name for p in inspect.signature(model).parameters.values() if p.kind in kinds]
    names += ["input" if count == 1 else f"input_{index}" for index in range(len(names), count)]
    if twice := [name for name in names[:count] if name in kwargs]:
        raise TypeError(f"The input {twice[0]} is given twice, by position and by name.")
    return names[:count]


def _require_eval_mode(model: Module) -> None:
    for path, layer in model.named_modules():
        if layer.training:
            which = f"The layer {path} ({type(layer).__name__})" if path else "The model"
            raise ValueError(
                f"{which} is in training mode, and a file can neither draw dropout's masks nor "
                "update statistics. Export model.eval()."
            )


def _on_one_device(leaf: Any) -> Any:
    """A sharded weight as a whole one, since a file knows no mesh."""
    is_on_a_mesh = isinstance(getattr(leaf, "sharding", None), jax.sharding.NamedSharding)
    return jnp.asarray(np.asarray(leaf)) if is_on_a_mesh else leaf
