"""Matrix products and distances. The products follow autocast."""

import functools
import math
import re
import string
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from pytreenet.extend import cast_operands
from pytreenet.interop.operators.arithmetic import add, mul, scaled, sub
from pytreenet.interop.operators.operands import (
    DType,
    Scalar,
    Tensor,
    aligned,
    cast,
    equals,
    index_dtype,
    is_empty,
    is_exact,
)
from pytreenet.interop.operators.reductions import total, vector_norm
from pytreenet.interop.operators.table import implements
from pytreenet.nn import functional as F


@implements("matmul", "linalg_matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(x: Tensor, other: Tensor) -> Tensor:
    return jnp.matmul(*cast_operands(x, other))


@implements("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(x, weight, bias)
    y = matmul(x, weight.T)
    return y if bias is None else add(y, cast(bias, y.dtype))


def _blend(x: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """`beta * x + alpha * product`. With a beta of 0, a NaN in `x` has no effect."""
    y = scaled(product, alpha)
    return y if equals(beta, 0) else add(y, cast(x, y.dtype), beta)


@implements("addmm.default", "addmv", "baddbmm.default")
def addmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    return _blend(x, matmul(left, right), beta, alpha)


@implements("addbmm")
def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    return _blend(x, einsum("bij,bjk->ik", [left, right]), beta, alpha)


@implements("transformers.grouped_mm_fallback")
def experts_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, weights, offs=ends)


@implements("_grouped_mm")
def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor, bias: Tensor, dtype: DType) -> Tensor:
    """A mixture of experts: the rows of `x` up to each of `ends` meet one of the matrices."""
    if bias is not None or weights.ndim != 3:
        raise NotImplementedError("only a stack of matrices with no bias is supported")
    x, weights = cast_operands(x, weights)
    if ends is None:
        return x @ weights
    return lax.ragged_dot(x, weights, cast(jnp.diff(ends, prepend=0), "int32"))


@implements("_int_mm")
def integer_matmul(x: Tensor, other: Tensor) -> Tensor:
    return jnp.matmul(x, other, preferred_element_type=jnp.int32)


@implements("outer", "ger")
def outer(x: Tensor, other: Tensor) -> Tensor:
    return mul(x[:, None], other[None])


@implements("vdot")
def vdot(x: Tensor, other: Tensor) -> Tensor:
    return matmul(x.conj(), other)


@implements("tensordot")
def tensordot(x: Tensor, other: Tensor, dims: Sequence[int], other_dims: Sequence[int]) -> Tensor:
    for dim, other_dim in zip(dims, other_dims, strict=True):  # An axis of size 1 broadcasts.
        if equals(x.shape[dim], 1):
            other = other.sum(other_dim, other.dtype, keepdims=True)
        elif equals(other.shape[other_dim], 1):
            x = x.sum(dim, x.dtype, keepdims=True)
    x, other = cast_operands(x, other)
    return jnp.tensordot(x, other, (dims, other_dims))


@implements("einsum")
def einsum(equation: str, arrays: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Tensor:
    equation = _spelled_out(equation.replace(" ", ""), [x.ndim for x in arrays])
    if all(is_exact(x.dtype) for x in arrays):  # For some equations PyTorch widens integers.
        arrays = [cast(x, index_dtype()) for x in arrays]
    return jnp.einsum(equation, *cast_operands(*arrays))


def _spelled_out(equation: str, ranks: Sequence[int]) -> str:
    """An equation with letters for its ellipses, since PyTorch sums over one that the output lacks.

    With ranks 3 and 2, "...i,...i->i" becomes "abi,bi->i".
    """
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        letters = re.findall(r"\w", inputs)
        output = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    terms = inputs.split(",")
    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(each for each in string.ascii_letters if each not in equation)[: max(hidden)]
    terms = [
        term.replace("...", spare[len(spare) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    return f"{','.join(terms)}->{output.replace('...', spare)}"


implements("bilinear")(F.bilinear)
implements("cosine_similarity")(F.cosine_similarity)


@implements("linalg_multi_dot", "chain_matmul")
def multi_dot(arrays: Sequence[Tensor]) -> Tensor:
    return functools.reduce(matmul, arrays)


@implements("linalg_cross")
def cross(x: Tensor, other: Tensor, *, dim: int) -> Tensor:
    x, other = jnp.broadcast_arrays(x, other)
    return jnp.cross(x, other, axis=dim)


@implements("cdist", "_cdist_forward")
def cdist(first: Tensor, second: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """As in PyTorch, large Euclidean tables come from a product, which is faster but less exact."""
    first, second = aligned(first, second)
    is_large = any(not isinstance(x.shape[-2], int) or x.shape[-2] > 25 for x in (first, second))
    if p == 2 and (compute_mode == 1 or (is_large and not compute_mode)):
        norms = total(first**2, -1)[..., None] + total(second**2, -1)[..., None, :]
        squares = norms - 2 * first @ second.mT
        return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))
    return _distance(sub(first[..., None, :], second[..., None, :, :]), p)


@implements("pdist", "_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    rows, columns = jnp.triu_indices(len(x), 1)
    return _distance(x[rows] - x[columns], p)


def _distance(difference: Tensor, p: float) -> Tensor:
    """The norm along the last axis. For an infinite `p`, each of a tie gets the whole gradient."""
    if not math.isinf(p) or is_empty(difference):
        return vector_norm(difference, p, -1)
    fixed = lax.stop_gradient(difference)
    largest = vector_norm(fixed, p, -1, keepdim=True)
    slopes = jnp.where((abs(fixed) == largest) & jnp.isfinite(fixed), jnp.sign(fixed), 0)
    return largest[..., 0] + total(jnp.where(slopes == 0, 0, slopes * (difference - fixed)), -1)
