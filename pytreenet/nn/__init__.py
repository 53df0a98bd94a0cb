"""Layers, with PyTorch's arguments, parameter names, shapes and default initialisation."""

from pytreenet.core.containers import ModuleDict, ModuleList
from pytreenet.core.fields import Buffer, Parameter
from pytreenet.core.module import Module
from pytreenet.nn import functional
from pytreenet.nn.linear import Dense, Identity, LazyLinear, Linear
from pytreenet.nn.sequential import Sequential

__all__ = [
    "Buffer",
    "Dense",
    "Identity",
    "LazyLinear",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "Sequential",
    "functional",
]
