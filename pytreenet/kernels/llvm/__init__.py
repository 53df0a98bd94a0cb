"""The compiled back end: Python functions that emit vector code, which XLA runs on its threads.

The builder is `program` (buffers, tasks and loops), `values`, `memory`, `functions` and `tiles`.
`launch` turns a kernel into a JAX call, through `machine`, `runtime` and `frame`. `conv` has the
convolutions, and each other file one family of kernels or a part of one. Only `machine` imports
llvmlite, when the first kernel is compiled.
"""
