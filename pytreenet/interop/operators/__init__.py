"""PyTorch's ATen operators, written on JAX arrays. Nothing here imports PyTorch.

An operator takes the arguments of its schema, with defaults filled in, except for `device`,
`layout`, `pin_memory`, `memory_format`, `non_blocking` and `generator`. One with a keyword-only
parameter `rng` also gets a function that gives a fresh key. It never changes an argument, and it
raises `NotImplementedError` for arguments that it cannot serve.

Importing a family's file puts its operators in the table.
"""

from pytreenet.interop.operators import (  # noqa: F401
    activations,
    arithmetic,
    comparisons,
    convolutions,
    creation,
    fourier,
    gathering,
    joining,
    layers,
    linalg,
    losses,
    norms,
    pools,
    products,
    recurrent,
    reductions,
    resizing,
    sampling,
    scattering,
    shapes,
    sorting,
    special,
    strides,
)
from pytreenet.interop.operators.table import Updating, find_operator, register_operator

__all__ = ["Updating", "find_operator", "register_operator"]
