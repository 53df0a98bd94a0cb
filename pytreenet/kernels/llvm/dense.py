"""The products of a dense layer: `y = x @ weight.T + bias`, and its gradients.

`by_panels` and `gradients` use `products.py`, which copies the right operand into panels, and
sweeps register tiles of the result over them. Few rows or columns are left to `dots.py`.
An operand that has come through a ReLU goes to `sparse.py`, which skips its zeros. Other large
gradients leave out the rows that `idle_rows.py` finds.

All of these are direct arithmetic in float32. A narrow weight is widened as it is loaded.
"""

from pytreenet.kernels.llvm import idle_rows, products, sparse
from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.memory import Buffer
from pytreenet.kernels.llvm.products import Ending
from pytreenet.kernels.llvm.program import Program


def by_panels(
    p: Program,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    *,
    relu: bool,
    has_zeros: bool = False,
) -> None:
    """`x @ weight.T + bias`, and perhaps its ReLU, for many rows and outputs.

    `has_zeros` says that much of `x` is likely to be zero. It is only a hint, for speed.
    """
    y = p.output((*x.shape[:-1], weight.shape[0]))
    _multiply(p, y, Matrix(x), Matrix(weight, transposed=True), Ending(bias, relu), None, has_zeros)


def gradients(
    p: Program,
    dy: Buffer,
    weight: Buffer | None,
    x: Buffer | None,
    *,
    of_bias: bool,
    has_zeros: bool = False,
) -> None:
    """`dy @ weight` if there is a weight. Then, if there is an x, `dy.T @ x` and `dy.sum(0)`.

    `has_zeros` is the hint of `by_panels`, about `dy`.
    """
    outputs, inputs = dy.shape[-1], next(each for each in (weight, x) if each).shape[-1]
    rows = None
    if not has_zeros and idle_rows.are_worth_finding(Matrix(dy).lines, inputs, outputs):
        rows = idle_rows.put_last(p, dy, x)
    if weight is not None:
        dx = p.output((*dy.shape[:-1], inputs))
        if rows is None:
            _multiply(p, dx, Matrix(dy), Matrix(weight), Ending(), None, has_zeros)
        else:
            products.multiply(p, dx, Matrix(dy, chosen=rows), Matrix(weight), Ending(), into=rows)
            idle_rows.fill_in(p, dx, rows)
    if x is not None:
        d_weight = p.output((outputs, inputs))
        d_bias = p.output((outputs,)) if of_bias else None
        left, right = Matrix(dy, transposed=True, chosen=rows), Matrix(x, chosen=rows)
        _multiply(p, d_weight, left, right, Ending(), d_bias, has_zeros)


def _multiply(
    p: Program,
    result: Buffer,
    left: Matrix,
    right: Matrix,
    ending: Ending,
    sums: Buffer | None,
    has_zeros: bool,
) -> None:
    if has_zeros and sparse.suits(p, left, right):
        sparse.multiply(p, result, left, right, ending, sums)
    else:
        products.multiply(p, result, left, right, ending, sums)
