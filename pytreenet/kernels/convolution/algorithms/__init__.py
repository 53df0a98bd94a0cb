"""Ways to compute a convolution with JAX's own operations, one a module.

Each works on x `(N, *size, in)`, w `(*kernel, in/groups, out)` and y `(N, *out, out)`, and defines
the three maps `forward(x, w, geometry) -> y`, `input_grad(y, w, geometry) -> x` and
`weight_grad(x, y, geometry) -> w`. Nothing here is ever differentiated.

`registry.py` lists them. Their rules for where they win are fitted to
`python -m benchmarks sweep --algorithms`. One that copies its operands also defines
`examples_at_once(role, problem)` and `scratch(problem)`, by which a large batch is split.
"""
