"""`export`: trace the model, write the file, check it, and only then put it in place."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from pytreenet._base import printable
from pytreenet.checkpoint import PathLike, as_path, replacing
from pytreenet.inspection import LayerScopes
from pytreenet.interop.exporting import jax_file, onnx_file
from pytreenet.interop.exporting.call import Call
from pytreenet.interop.exporting.checking import Reference, check
from pytreenet.interop.exporting.free_axes import Shapes, free_axes
from pytreenet.interop.exporting.tracing import Program, program_of, trace
from pytreenet.interop.exporting.unsupported import Unsupported


def export(
    path: PathLike,
    model: Callable[..., Any],
    /,
    *example_inputs: Any,
    shapes: Shapes = None,
    **keyword_inputs: Any,
) -> None:
    """Write the model and its weights to a file that runs without this library.

    The file is checked against the model at the example's size, at others, and at size 1 of each
    free axis. If anything fails, a file that was at `path` stays as it is.

    Args:
        path: ends in ".onnx", which needs the `onnx` extra, or in ".jax", for
            `jax.export.deserialize`.
        model: a module in evaluation mode, or one of its methods.
        example_inputs, keyword_inputs: what to call the model with. Each array becomes an input of
            the file, under its argument's name. Any other value is fixed in the file.
        shapes: the free axes, by default axis 0 of each input. `"b, t"` frees the first two axes of
            all inputs, `"_"` keeps an axis fixed, and `"8*h"` allows only multiples of 8. A list
            has one such string for each input, and a dict has them by name.

    >>> import pathlib, tempfile
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU()).init(0).eval()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "net.jax")
    ...     ptn.export(path, model, jnp.ones((2, 4)))
    ...     net = jax.export.deserialize(bytearray(path.read_bytes()))
    >>> net.call(jnp.ones((7, 4))).shape
    (7, 3)
    """
    path = as_path(path)
    kind = _kind_of_file(path.name)
    if path.is_dir():
        raise IsADirectoryError(f"{printable(path)} is a folder. Name a file.")
    with jax.set_mesh(None):  # A file knows no mesh.
        call = Call(model, example_inputs, keyword_inputs)
        axes = free_axes(shapes, call.inputs)
        reference = Reference(call, axes)
        reference.require_runs(axes.example)
        program = trace(call, axes)
        try:
            contents = kind.serialize(call, program)
        except Unsupported as error:
            raise _naming_the_layer(error, kind, call, program) from None
        check(kind.runner(contents, call, program), reference, program)
    with replacing(path) as partial:
        partial.write_bytes(contents)


def _kind_of_file(name: str) -> ModuleType:
    """The module that has `serialize` and `runner` for a file of this name."""
    if name.lower().endswith(".jax"):
        return jax_file
    if not name.lower().endswith(".onnx"):
        raise ValueError(
            f"The name {printable(name)} must end in .onnx or .jax, to say the format."
        )
    try:
        for library in ("onnx", "onnxruntime"):
            importlib.import_module(library)
    except ImportError as error:
        raise ImportError(
            "An .onnx file needs onnx and onnxruntime. In a clone of pytreenet, run: "
            'pip install ".[onnx]"'
        ) from error
    return onnx_file


def _naming_the_layer(
    error: Unsupported, kind: ModuleType, call: Call, program: Program
) -> NotImplementedError:
    """Trace the model again with each equation marked by its layer, to find whose it was."""
    scopes = LayerScopes()
    if (module := call.module) is not None:
        marked = program_of(
            lambda arrays: scopes.watch(module, lambda draft: call.run(draft, arrays)),
            program.inputs,
            program.limits,
        )
        try:
            kind.serialize(call, marked)
        except Unsupported as again:
            error = again
    layer = scopes.innermost("/".join(error.scopes))
    user = f"The layer {layer}" if layer else "The model"
    return NotImplementedError(printable(f"{user} uses {error}"))
