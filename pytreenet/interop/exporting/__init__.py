"""Writing a model to a file that runs without this library. docs/export.md is the manual.

| file | job |
|---|---|
| `writing` | `export`: the steps in order |
| `call` | the model and its example; the names of inputs and outputs |
| `sizes`, `free_axes` | arithmetic on free sizes; what `shapes=` frees |
| `tracing` | the model as a jaxpr, and the limits that its code sets on the free sizes |
| `jax_file`, `onnx_file` | making and running each kind of file |
| `translation/` | from a jaxpr to ONNX's operators, one family of primitives a file |
| `unsupported` | the error for an operation that a file cannot hold |
| `checking` | comparing a file with the model at several sizes |
"""

from pytreenet.interop.exporting.writing import export

__all__ = ["export"]
