"""Ways to compute a convolution, one a module.

Each works on x `(N, *size, in)`, w `(*kernel, in/groups, out)` and y `(N, *out, out)`, and defines
the three maps `forward(x, w, geometry) -> y`, `input_grad(y, w, geometry) -> x` and
`weight_grad(x, y, geometry) -> w`. Nothing here is ever differentiated.
"""
