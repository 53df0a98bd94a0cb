"""Factorisations, solvers and matrix functions.

Where PyTorch raises for a singular or indefinite matrix, these give NaN or infinity. The signs of
eigenvectors and singular vectors are LAPACK's choice, and may differ from PyTorch's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import linalg

from pytreenet.interop.operators.operands import (
    Size,
    Tensor,
    aligned,
    cast,
    index_dtype,
    is_empty,
)
from pytreenet.interop.operators.shapes import adjoint, diagonal, tril, triu
from pytreenet.interop.operators.table import implements


def _same_batch(*matrices: Tensor) -> list[Tensor]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


def _identity_like(x: Tensor) -> Tensor:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def _hermitian(x: Tensor, upper: bool) -> Tensor:
    """The Hermitian matrix that one triangle of `x` stands for.

    As in PyTorch, the gradient is spread over both triangles.
    """
    fixed = lax.stop_gradient(adjoint(x) if upper else x)
    zeros = x - lax.stop_gradient(x)
    zeros = jnp.where(jnp.isnan(zeros), 0, zeros)
    return tril(fixed) + adjoint(tril(fixed, -1)) + (zeros + adjoint(zeros)) / 2


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: 0, or the position from 1 of the first pivot that failed."""
    return cast((jnp.cumsum(failed, -1) == 0).sum(-1) + 1, "int32") * failed.any(-1)


@implements("linalg_cholesky", "cholesky")
def cholesky(x: Tensor, upper: bool) -> Tensor:
    lower = linalg.cholesky(_hermitian(x, upper), symmetrize_input=False)
    return adjoint(lower) if upper else lower


@implements("linalg_cholesky_ex.default")
def cholesky_with_info(x: Tensor, *, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    """After a failure the whole factor is NaN, so `info` is 1 wherever the failure was."""
    factor = cholesky(x, upper)
    return factor, _first_failure(jnp.isnan(diagonal(factor, 0, -2, -1)))


@implements("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """As in PyTorch, the triangle that is not read has a gradient too."""
    lower = adjoint(factor) if upper else factor
    lower, b = _same_batch(lower - lax.stop_gradient(triu(lower, 1)), b)

    def by_substitution(_: Any, b: Tensor) -> Tensor:
        halfway = solve_triangular(lower, b, upper=False)
        return solve_triangular(adjoint(lower), halfway, upper=True)

    def transposed(_: Any, b: Tensor) -> Tensor:
        return by_substitution(None, b.conj()).conj()

    return lax.custom_linear_solve(
        lambda x: lower @ (adjoint(lower) @ x), b, by_substitution, transposed
    )


@implements("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(_identity_like(factor), factor, upper)


@implements("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a, b = _same_batch(a, b)
    return linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@implements("triangular_solve.default")
def solve_triangular_keeping(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Tensor, Tensor]:
    a, b = _same_batch(a, b)
    matrix = a.mT if transpose else a
    return solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular), a


@implements("linalg_solve")
def solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return solve(a, b[..., None], left=left)[..., 0]
    return _solve_matrices(a, b) if left else _solve_matrices(a.mT, b.mT).mT


def _solve_matrices(a: Tensor, b: Tensor) -> Tensor:
    a, b = _same_batch(a, b)
    return b if is_empty(b) else jnp.linalg.solve(a, b)


@implements("linalg_solve_ex.default")
def solve_with_info(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> Any:
    return solve(a, b, left=left), lu_factor_with_info(a)[2]


@implements("linalg_tensorsolve")
def tensorsolve(a: Tensor, b: Tensor, dims: list[int] | None) -> Tensor:
    if dims:
        a = jnp.moveaxis(a, dims, range(-len(dims), 0))
    return solve(a.reshape(b.size, b.size), b.ravel()).reshape(a.shape[b.ndim :])


@implements("linalg_inv", "inverse")
def inverse(a: Tensor) -> Tensor:
    return _solve_matrices(a, _identity_like(a))


@implements("linalg_inv_ex.default")
def inverse_with_info(a: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    return inverse(a), lu_factor_with_info(a)[2]


@implements("linalg_det", "det")
def det(a: Tensor) -> Tensor:
    return jnp.ones(a.shape[:-2], a.dtype) if is_empty(a) else jnp.linalg.det(a)


@implements("linalg_slogdet", "slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    if is_empty(a):
        return det(a), jnp.zeros(a.shape[:-2], a.real.dtype)
    return tuple(jnp.linalg.slogdet(a))


@implements("logdet")
def logdet(a: Tensor) -> Tensor:
    sign, magnitude = slogdet(a)
    return jnp.log(sign) + magnitude


@implements("linalg_lu_factor_ex.default")
def lu_factor_with_info(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    """The pivots count from 1."""
    if not pivot:
        raise NotImplementedError("LU without pivoting is not supported")
    if is_empty(a):
        pivots = jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), "int32")
        return a, pivots, jnp.zeros(a.shape[:-2], "int32")
    packed, pivots, _ = linalg.lu(a)
    return packed, pivots + 1, _first_failure(diagonal(packed, 0, -2, -1) == 0)


@implements("linalg_lu_factor")
def lu_factor(a: Tensor, *, pivot: bool) -> Any:
    return lu_factor_with_info(a, pivot=pivot)[:2]


@implements("lu_unpack")
def lu_unpack(packed: Tensor, pivots: Tensor, with_data: bool, with_pivots: bool) -> Any:
    rows, rank = packed.shape[-2], min(packed.shape[-2:])
    permutation = lower = upper = jnp.zeros(0, packed.dtype)
    if with_data:
        ones = lax.broadcast_to_rank(jnp.eye(rows, rank, dtype=packed.dtype), packed.ndim)
        lower, upper = tril(packed[..., :rank], -1) + ones, triu(packed[..., :rank, :])
    if with_pivots:
        order = linalg.lu_pivots_to_permutation(pivots - 1, rows)
        permutation = jax.nn.one_hot(order, rows, dtype=packed.dtype).mT
    return permutation, lower, upper


@implements("linalg_lu")
def lu(a: Tensor, *, pivot: bool) -> Any:
    packed, pivots = lu_factor(a, pivot=pivot)
    return lu_unpack(packed, pivots, True, True)


@implements("linalg_lu_solve")
def lu_solve(packed: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    if not left:
        return lu_solve(packed, pivots, b.mT.conj(), left=True, adjoint=not adjoint).mT.conj()
    permutation, lower, upper = lu_unpack(packed, pivots, True, True)
    if adjoint:
        halfway = solve_triangular(upper.mT.conj(), b, upper=False)
        return permutation @ solve_triangular(lower.mT.conj(), halfway, upper=True)
    halfway = solve_triangular(lower, permutation.mT @ b, upper=False)
    return solve_triangular(upper, halfway, upper=True)


@implements("linalg_qr")
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = linalg.qr(a, full_matrices=mode == "complete")
    return jnp.zeros(0, a.dtype) if mode == "r" else q, r


@implements("geqrf.default")
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    transposed, factors = jnp.linalg.qr(a, "raw")
    return transposed.mT, factors


def _reflect(vectors: Tensor, factors: Tensor, x: Tensor) -> Tensor:
    """The product of the Householder reflections that `geqrf` gave, times `x`."""
    rows = jnp.arange(vectors.shape[-2])
    for k in reversed(range(factors.shape[-1])):
        below, on_diagonal, column = aligned(rows > k, rows == k, vectors[..., k])
        v = jnp.where(below, column, cast(on_diagonal, vectors.dtype))[..., None]
        x = x - factors[..., k, None, None] * v * (adjoint(v) @ x)
    return x


@implements("linalg_householder_product", "orgqr")
def householder_product(vectors: Tensor, factors: Tensor) -> Tensor:
    identity = jnp.eye(vectors.shape[-2], vectors.shape[-1], dtype=vectors.dtype)
    return _reflect(vectors, factors, jnp.broadcast_to(identity, vectors.shape))


@implements("ormqr")
def ormqr(vectors: Tensor, factors: Tensor, x: Tensor, left: bool, transpose: bool) -> Tensor:
    size = vectors.shape[-2]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=x.dtype), (*vectors.shape[:-1], size))
    q = _reflect(vectors, factors, identity)
    q = adjoint(q) if transpose else q
    return q @ x if left else x @ q


@implements("linalg_eigh.default", "_linalg_eigh.default")
def eigh(a: Tensor, triangle: str, with_vectors: bool = True) -> tuple[Tensor, Tensor]:
    if is_empty(a):
        return jnp.zeros(a.shape[:-1], a.real.dtype), a
    upper = triangle == "U"
    vectors, values = linalg.eigh(_hermitian(a, upper), lower=not upper, symmetrize_input=False)
    return values, vectors if with_vectors else jnp.zeros(0, a.dtype)


@implements("linalg_eigvalsh")
def eigvalsh(a: Tensor, triangle: str) -> Tensor:
    return eigh(a, triangle)[0]


@implements("linalg_eig.default")
def eig(a: Tensor) -> tuple[Tensor, Tensor]:
    if is_empty(a):
        return eigvals(a), cast(a, jnp.promote_types(a.dtype, "complex64"))
    values, vectors = linalg.eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)
    return values, vectors


@implements("linalg_eigvals", "_linalg_eigvals")
def eigvals(a: Tensor) -> Tensor:
    return jnp.linalg.eigvals(a)


@implements("linalg_svd.default", "_linalg_svd.default")
def svd(a: Tensor, full: bool, with_vectors: bool = True, *, driver: str | None = None) -> Any:
    """As in PyTorch, the vectors that only complete a basis have no gradient."""
    if not with_vectors:
        return jnp.zeros(0, a.dtype), svdvals(a), jnp.zeros(0, a.dtype)
    u, s, vh = linalg.svd(a, full_matrices=False)
    if full and a.shape[-2] != a.shape[-1]:
        full_u, _, full_vh = linalg.svd(lax.stop_gradient(a), full_matrices=True)
        u = jnp.concatenate([u, full_u[..., s.shape[-1] :]], -1)
        vh = jnp.concatenate([vh, full_vh[..., s.shape[-1] :, :]], -2)
    return u, s, vh


@implements("linalg_svdvals")
def svdvals(a: Tensor, *, driver: str | None = None) -> Tensor:
    return linalg.svd(a, compute_uv=False)


def _cutoff(a: Tensor, values: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
    """The size up to which a singular value counts as 0, for each matrix."""
    atol = cast(0 if atol is None else atol, values.dtype)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(values.dtype).eps * max(a.shape[-2:]))
    atol, rtol, largest = aligned(atol, cast(rtol, values.dtype), values.max(-1, initial=0))
    return jnp.maximum(atol, rtol * largest)[..., None]


@implements("linalg_matrix_rank.atol_rtol_tensor", "linalg_matrix_rank.atol_rtol_float")
def matrix_rank(a: Tensor, *, atol: Tensor, rtol: Tensor, hermitian: bool) -> Tensor:
    values = lax.stop_gradient(svdvals(_hermitian(a, False) if hermitian else a))
    return jnp.greater(*aligned(values, _cutoff(a, values, atol, rtol))).sum(-1, index_dtype())


@implements("linalg_pinv.atol_rtol_tensor", "linalg_pinv.atol_rtol_float")
def pinv(a: Tensor, *, atol: Tensor = None, rtol: Tensor = None, hermitian: bool = False) -> Tensor:
    if is_empty(a):
        return a.mT
    if hermitian:  # PyTorch reads one triangle, but differentiates as for any matrix.
        a = a + lax.stop_gradient(_hermitian(a, False) - a)
    values = svdvals(lax.stop_gradient(a))
    largest = jnp.where(values[..., 0] == 0, 1, values[..., 0])
    share = lax.stop_gradient(_cutoff(a, values, atol, rtol)[..., 0] / largest)
    return jnp.linalg.pinv(a, rtol=share)


@implements("linalg_matrix_exp", "matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    return a if is_empty(a) else jax.scipy.linalg.expm(a, max_squarings=32)


@implements("linalg_matrix_power", "matrix_power")
def matrix_power(a: Tensor, exponent: Size) -> Tensor:
    return jnp.linalg.matrix_power(inverse(a) if exponent < 0 else a, abs(exponent))
