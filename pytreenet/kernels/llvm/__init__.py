"""The compiled back end: Python functions that emit vector code, which XLA runs on its threads.

The builder is `program` (buffers, tasks and loops), `values`, `memory`, `functions` and `tiles`.
`launch` turns a kernel into a JAX call, through `machine`, `runtime` and `frame`. Each other file
holds one family of kernels. Only `machine` imports llvmlite, when the first kernel is compiled.
"""
