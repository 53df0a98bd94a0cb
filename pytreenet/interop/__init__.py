"""PyTorch models in, and any model out. Nothing here loads PyTorch or ONNX until it is called."""

from pytreenet.interop.comparison import compare
from pytreenet.interop.exporting import export
from pytreenet.interop.importing import from_torch
from pytreenet.interop.operators import register_operator

__all__ = ["compare", "export", "from_torch", "register_operator"]
