"""The stock parametrizations, whose arrays have the names and the meanings of PyTorch's."""

import functools
import operator
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp

from pytreenet._base import gathered, warn_if_discarded, widened
from pytreenet.extend import (
    Buffer,
    Module,
    check_choice,
    check_int,
    check_number,
    require_stateful,
)
from pytreenet.nn.conv_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from pytreenet.nn.utils.parametrized import add_parametrization

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)

_FIRST_ITERATIONS = 15  # of the power method, from a random start

_product = functools.partial(jnp.matmul, precision="highest")


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Returns the layer with a weight whose length and direction train apart.

        weight = g * v / norm(v)

    This is from Salimans and Kingma (2016). `g` is `parametrizations.weight.original0`, and `v` is
    `original1`. They start so that the weight is unchanged.

    Arguments:

    - `module`, `name`: the layer, which may be undrawn or lazy, and its parameter.
    - `dim`: the axis that has one length for each index. The norm is over the other axes. None
      gives one length for the whole weight, and so does -1, as in PyTorch.

    >>> layer = nn.utils.weight_norm(nn.Linear(3, 2)).init(0)
    >>> layer.weight.shape, layer.parametrizations.weight.original0.shape
    ((2, 3), (2, 1))
    """
    warn_if_discarded("weight_norm", "layer", "nn.utils")
    if name in getattr(module, "parametrizations", ()):
        raise ValueError(
            f"{name!r} is computed already, and weight_norm must come first, since it stores two "
            "arrays. Apply it before any other parametrization."
        )
    return add_parametrization(module, name, WeightNorm(-1 if dim is None else _check_dim(dim)))


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Returns the layer with its weight divided by that weight's largest singular value.

        weight = original / (u @ original @ v)

    This is from Miyato, Kataoka, Koyama and Yoshida (2018). The buffers `u` and `v` estimate the
    singular vectors. Each call in training mode improves them, so use `step`, as for a batch norm.

    Arguments:

    - `module`, `name`: the layer, which may be undrawn or lazy, and its parameter.
    - `n_power_iterations`: how often each call improves the vectors.
    - `eps`: the least length by which a vector is divided.
    - `dim`: the axis of the matrix's rows. All other axes are its columns. By default it is 1 for a
      transposed convolution, and otherwise 0.

    >>> layer = nn.utils.spectral_norm(nn.Linear(3, 2)).init(0)
    >>> layer, y = layer.step(jnp.ones(3))
    >>> round(float(jnp.linalg.norm(layer.weight, 2)), 2)
    1.0
    """
    warn_if_discarded("spectral_norm", "layer", "nn.utils")
    if dim is None:
        dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))
    iterations = check_int(n_power_iterations, "n_power_iterations")
    norm = SpectralNorm(_check_dim(dim), iterations, check_number(eps, "eps", 0))
    return add_parametrization(module, name, norm)


def orthogonal(module: M, name: str = "weight", orthogonal_map: str | None = None) -> M:
    """Returns the layer with a weight that stays orthogonal, however it is trained.

        weight = base @ orthogonal_map(original)

    The weight's last two axes are a real matrix. Its columns are orthonormal, or its rows if it has
    fewer of those. The buffer `base` starts as the Q of the weight's QR decomposition.

    Arguments:

    - `module`, `name`: the layer, which may be undrawn or lazy, and its parameter.
    - `orthogonal_map`: "matrix_exp", "cayley" or "householder". By default it is the first for a
      square matrix, and otherwise the last.

    >>> w = nn.utils.orthogonal(nn.Linear(3, 2)).init(0).weight
    >>> bool(jnp.allclose(w @ w.T, jnp.eye(2), atol=1e-3))
    True
    """
    warn_if_discarded("orthogonal", "layer", "nn.utils")
    if orthogonal_map is not None:
        check_choice(orthogonal_map, "orthogonal_map", ("matrix_exp", "cayley", "householder"))
    return add_parametrization(module, name, Orthogonal(orthogonal_map))


def _check_dim(dim: Any) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an int, not {dim!r}.")
    return operator.index(dim)


def _axis_of(weight: jax.Array, dim: int) -> int:
    if not -weight.ndim <= dim < weight.ndim:
        raise ValueError(f"dim={dim} is not an axis of a weight of shape {weight.shape}.")
    return dim % weight.ndim


class WeightNorm(Module):
    """`g * v / norm(v)`."""

    _OLDER_NAMES: ClassVar = {"g": "original0", "v": "original1"}

    dim: int

    def forward(self, g: jax.Array, v: jax.Array) -> jax.Array:
        return (widened(v) * (widened(g) / self._norm(v))).astype(v.dtype)

    def right_inverse(self, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A row of zeros, such as an embedding's padding, has no direction. Any will do for it.
        length = self._norm(weight)
        return length.astype(weight.dtype), jnp.where(length == 0, 1, weight)

    def _norm(self, v: jax.Array) -> jax.Array:
        squares = jnp.real(widened(v) * widened(v).conj())
        if self.dim == -1:
            return jnp.sqrt(squares.sum())
        others = [axis for axis in range(v.ndim) if axis != _axis_of(v, self.dim)]
        return jnp.sqrt(squares.sum(others, keepdims=True))


class SpectralNorm(Module):
    """`weight / sigma`, where the power method finds the largest singular value `sigma`."""

    _OLDER_NAMES: ClassVar = {"orig": "original", "u": "0._u", "v": "0._v"}

    def __init__(self, dim: int, n_power_iterations: int, eps: float) -> None:
        self.dim, self.n_power_iterations, self.eps = dim, n_power_iterations, eps
        self._u, self._v = Buffer(None), Buffer(None)

    def forward(self, weight: jax.Array) -> jax.Array:
        if weight.ndim == 1:
            return _unit(widened(weight), self.eps).astype(weight.dtype)
        matrix = self._as_matrix(weight)
        if self.training:
            require_stateful(self, "its estimate of the singular vectors")
            u, v = _iterate(matrix, self._v, self.n_power_iterations, self.eps)
            self._u, self._v = u.astype(self._u.dtype), v.astype(self._v.dtype)
        sigma = _product(gathered(self._u).conj(), _product(matrix, gathered(self._v)))
        return (widened(weight) / sigma).astype(weight.dtype)

    def right_inverse(self, weight: jax.Array) -> jax.Array:
        if weight.ndim != 1:
            matrix = self._as_matrix(weight)
            v = jax.random.normal(jax.random.key(0), matrix.shape[1:], matrix.dtype)
            u, v = _iterate(matrix, v, _FIRST_ITERATIONS, self.eps)
            self._u, self._v = u.astype(weight.dtype), v.astype(weight.dtype)
        return weight

    def _as_matrix(self, weight: jax.Array) -> jax.Array:
        rows_first = jnp.moveaxis(gathered(widened(weight)), _axis_of(weight, self.dim), 0)
        return rows_first.reshape(len(rows_first), -1)


def _unit(vector: jax.Array, eps: float) -> jax.Array:
    return vector / jnp.maximum(jnp.linalg.norm(vector), eps)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _iterate(matrix: jax.Array, v: jax.Array, times: int, eps: float) -> Any:
    """The left and right singular vectors after some rounds of the power method from `v`."""
    matrix, v = jax.lax.stop_gradient((matrix, gathered(v).astype(matrix.dtype)))

    def improve(_: Any, vectors: Any) -> Any:
        u = _unit(_product(matrix, vectors[1]), eps)
        return u, _unit(_product(u, matrix.conj()), eps)

    first = improve(0, (None, v))
    return first if times == 1 else jax.lax.fori_loop(1, times, improve, first)


class Orthogonal(Module):
    """`base @ Q`, where `Q` is an orthogonal matrix that is made from a lower triangle."""

    def __init__(self, orthogonal_map: str | None) -> None:
        self.orthogonal_map = orthogonal_map
        self.base = Buffer(None)

    def forward(self, original: jax.Array) -> jax.Array:
        x = _tall(gathered(widened(original)))
        default = "matrix_exp" if x.shape[-2] == x.shape[-1] else "householder"
        q = _orthogonal_from(x, self.orthogonal_map or default)
        q = _product(gathered(self.base), q).astype(original.dtype)
        return q if q.shape == original.shape else q.mT

    def right_inverse(self, weight: jax.Array) -> jax.Array:
        if weight.ndim < 2 or jnp.iscomplexobj(weight):
            raise ValueError(
                f"orthogonal needs a real matrix, not {weight.dtype} of shape {weight.shape}."
            )
        q, r = jnp.linalg.qr(_tall(gathered(widened(weight))), mode="complete")
        # With these signs, a weight that is orthogonal already stays as it is.
        signs = _diagonal_signs(r)
        self.base = q.at[..., : signs.shape[-1]].multiply(signs).astype(weight.dtype)
        # Each map takes minus the identity to the identity.
        identity = jnp.eye(weight.shape[-2], weight.shape[-1], dtype=weight.dtype)
        return jnp.broadcast_to(-identity, weight.shape)


def _tall(x: jax.Array) -> jax.Array:
    return x.mT if x.shape[-2] < x.shape[-1] else x


def _diagonal_signs(x: jax.Array) -> jax.Array:
    """One row, with the sign of each column's element on the diagonal."""
    return jnp.where(jnp.diagonal(x, 0, -2, -1) < 0, -1, 1)[..., None, :].astype(x.dtype)


@functools.partial(jax.jit, static_argnums=1)
@functools.partial(jnp.vectorize, excluded={1}, signature="(n,k)->(n,k)")
def _orthogonal_from(x: jax.Array, orthogonal_map: str) -> Any:
    """A tall matrix with orthonormal columns, from the part of `x` below the diagonal."""
    rows, columns = x.shape
    first_columns = jnp.eye(rows, columns, dtype=x.dtype)
    with jax.default_matmul_precision("highest"):
        if orthogonal_map == "householder":
            # The product of the reflections along the columns of V is I - V inverse(T) V', where T
            # is the upper triangle of V'V with half of its diagonal.
            v = jnp.tril(x, -1) + first_columns
            gram = v.T @ v
            t = jnp.triu(gram, 1) + jnp.diag(jnp.diagonal(gram) / 2)
            q = first_columns - v @ jax.scipy.linalg.solve_triangular(t, v[:columns].T)
            return q * _diagonal_signs(x)
        lower = jnp.pad(jnp.tril(x, -1), ((0, 0), (0, rows - columns)))
        skew = lower - lower.T
        if orthogonal_map == "matrix_exp":
            return jax.scipy.linalg.expm(skew)[:, :columns]
        identity = jnp.eye(rows, dtype=x.dtype)
        return jnp.linalg.solve(identity - skew / 2, (identity + skew / 2)[:, :columns])
