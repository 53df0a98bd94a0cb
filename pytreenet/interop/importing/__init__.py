"""`from_torch`. Every other file of this package imports PyTorch, so this one loads them late.

A PyTorch model becomes a tree of our modules. A stock layer becomes our layer of the same name. Any
other module becomes an `Imported`, which keeps a copy of it that has no weights. When an `Imported`
is called in a way that it has not seen, `torch.export` records what that copy does.

| file | job |
|---|---|
| `converting`, `stock` | the tree of our modules; which of PyTorch's layers have a twin |
| `imported`, `source`, `copying` | the modules that hold PyTorch's code; that code; copying it |
| `captures`, `free_sizes` | finding the capture for a call; the one for `ptn.export` |
| `replica`, `stand_ins` | a PyTorch model shaped as ours is now; the layers that a user put in |
| `recording`, `marks`, `gradients` | `torch.export`; where layers start and end; custom gradients |
| `watching`, `draws`, `problems` | Python that a graph cannot hold; the error that lists it |
| `assignments`, `modes` | what `forward` assigns to attributes; a class's own `train` |
| `semantics` | what PyTorch does when it runs, and `torch.export` would not record |
| `leftovers` | undoing what a capture leaves in global caches |
| `translating`, `resolving`, `steps` | from PyTorch's graph to steps; their operators; the steps |
| `running`, `values`, `sizes` | running the steps; views and writes in place; symbolic sizes |
| `transforms` | the steps that run inside one of JAX's transforms |
| `trees` | the structures in which layers pass arrays to each other |
"""

import importlib.util
from typing import Any


def from_torch(module: Any, /, *example_args: Any, **example_kwargs: Any) -> Any:
    """A model that computes what a `torch.nn.Module` does, on JAX and this library's kernels.

    It has the same submodules, `state_dict` names, tied weights, frozen parameters and mode, and
    `module` is left as it is. Call the result with arrays of any size that PyTorch's code takes.

    Arguments:

    - `module`: the PyTorch model.
    - `*example_args`, `**example_kwargs`: inputs on which `module` runs, as tensors or arrays.

    An operator that has no JAX version, or control flow that depends on a tensor's values, raises
    one `NotImplementedError` that lists all such places. `register_operator` adds an operator.
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError("from_torch needs PyTorch. Run: pip install torch")
    from pytreenet.interop.importing.converting import import_model

    return import_model(module, example_args, example_kwargs)
