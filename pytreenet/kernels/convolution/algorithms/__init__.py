"""Ways to compute a convolution with JAX's own operations. Each module is one algorithm.

An algorithm works on x `(N, *size, in)`, w `(*kernel, in/groups, out)` and y `(N, *out, out)`. It
defines three *maps*, and the name of a map is called its *role*:

    forward(x, w, geometry)     -> y
    input_grad(y, w, geometry)  -> x
    weight_grad(x, y, geometry) -> w

JAX never differentiates these maps. `../registry.py` lists the algorithms, and the rule in each
`wins` is fitted to `python -m benchmarks sweep --algorithms`. An algorithm that copies its operands
also defines `scratch(problem)` and `examples_at_once(role, problem)`, which tell `../execute.py`
how to split a large batch. `split.py` is no algorithm: it holds the code for that splitting.
"""
