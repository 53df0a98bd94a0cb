"""Layers, with PyTorch's arguments, parameter names, shapes and default initialisation."""

from pytreenet.core.containers import ModuleDict, ModuleList
from pytreenet.core.fields import Buffer, Parameter
from pytreenet.core.module import Module
from pytreenet.nn import functional
from pytreenet.nn.linear import Dense, Identity, LazyLinear, Linear
from pytreenet.nn.loss import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from pytreenet.nn.sequential import Sequential

__all__ = [
    "BCEWithLogitsLoss",
    "Buffer",
    "CrossEntropyLoss",
    "Dense",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LazyLinear",
    "Linear",
    "MSELoss",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "Sequential",
    "SmoothL1Loss",
    "functional",
]
