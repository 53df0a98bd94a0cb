"""The layers as functions of arrays. Each is defined beside its layer."""

from pytreenet.nn.linear import linear

__all__ = ["linear"]
