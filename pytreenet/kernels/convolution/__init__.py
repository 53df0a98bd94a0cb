"""Convolution, from the public functions down to the choice of an algorithm.

A call passes through these files in order:

    functions   `conv` and `conv_transpose` check the shapes, and move the channels last
    settings    records the user's override, precision and back end while the call is traced
    primitives  gives JAX the forward pass and the two gradients, with their rules for transforms
    execute     runs at lowering, describes the call as a `problem`, and applies the algorithm
    registry    chooses that algorithm, from `algorithms/` (JAX) or `../llvm/conv/` (compiled)
"""
