"""The special functions of `torch.special`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from pytreenet.interop.operators.arithmetic import absolute, binary, clamp, unary
from pytreenet.interop.operators.operands import Tensor, pointwise, promoted
from pytreenet.interop.operators.table import implements


@implements("logit", "special_logit")
def logit(x: Tensor, eps: float | None) -> Tensor:
    def function(x: Tensor) -> Tensor:
        return special.logit(x if eps is None else clamp(x, eps, 1 - eps))

    return pointwise(function, x, to_float=True)


@implements("polygamma", "special_polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    def function(x: Tensor) -> Tensor:
        if order == 0:
            return _digamma(x)
        return (-1) ** (order + 1) * float(math.factorial(order)) * _zeta(order + 1.0, x)

    return pointwise(function, x, to_float=True)


@jax.custom_jvp
def _digamma(x: Tensor) -> Tensor:
    return jnp.where(x == 0, -1 / x, lax.digamma(x))


@jax.custom_jvp
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` over `k` from 0.

    XLA's series is wrong for a `q` far below 0. There the negative terms are summed as the
    difference of two series whose terms are positive.
    """
    s, q = jnp.broadcast_arrays(*promoted(s, q))
    fraction = q - jnp.floor(q)
    negative_terms = (-1) ** s * (lax.zeta(s, 1 - fraction) - lax.zeta(s, 1 - q))
    is_reflected = (q < 0) & (fraction != 0) & (s > 1)
    y = jnp.where(is_reflected, lax.zeta(s, fraction) + negative_terms, lax.zeta(s, q))
    y = jnp.where((s == 1) | ((q <= 0) & (fraction == 0)), jnp.inf, y)
    return jnp.where(s < 1, jnp.nan, y)


_digamma.defjvps(lambda dx, _, x: dx * _zeta(2.0, x))
_zeta.defjvps(None, lambda dq, _, s, q: -dq * s * _zeta(s + 1, q))  # PyTorch has none for `s`.


def _times_log(log: Callable[[Tensor], Tensor], pole: float) -> Callable[..., Tensor]:
    """`x * log(y)`, which is 0 where `x` is, unless `y` is NaN."""
    return lambda x, y: x * log(jnp.where((x == 0) & ((y <= pole) | jnp.isinf(y)), pole + 1, y))


def _entropy(x: Tensor) -> Tensor:
    return jnp.where(x < 0, -jnp.inf, -x * jnp.log(jnp.where(x <= 0, 1, x)))


def _scaled_erfc(x: Tensor) -> Tensor:
    """`exp(x**2) * erfc(x)`. Where that would overflow, a continued fraction takes over."""
    is_large = x > 4
    small, large = jnp.where(is_large, 0, x), jnp.where(is_large, x, 4)
    fraction = large
    for term in range(24, 0, -1):
        fraction = large + term / 2 / fraction
    direct = jnp.exp(small * small) * lax.erfc(small)
    return jnp.where(is_large, 1 / math.sqrt(math.pi) / fraction, direct)


def _log_normal_cdf(x: Tensor) -> Tensor:
    is_tail = x < -1
    tail, rest = jnp.where(is_tail, x, -1) / math.sqrt(2), jnp.where(is_tail, 0, x) / math.sqrt(2)
    in_tail = jnp.log(_scaled_erfc(-tail) / 2) - tail * tail
    return jnp.where(is_tail, in_tail, jnp.log1p(-lax.erfc(rest) / 2))


def _broadcasting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(*jnp.broadcast_arrays(x, y))


def _polynomials(name: str, first: Callable[..., Tensor], step: Callable[..., Tensor]) -> None:
    """Enter a family whose member 0 is 1, and whose member `k + 1` is `step(x, k, now, before)`.

    A negative degree gives 0. PyTorch has no gradient for these.
    """

    def evaluate(x: Tensor, degree: Tensor) -> Tensor:
        x, degree = jax.lax.stop_gradient(jnp.broadcast_arrays(x, jnp.trunc(degree)))
        x = 2 * x - 1 if name.startswith("shifted") else x

        def advance(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            k, now, before = state
            return k + 1, jnp.where(k < degree, step(x, k, now, before), now), now

        start = jnp.ones((), x.dtype), first(x), jnp.ones_like(x)
        _, y, _ = lax.while_loop(lambda state: (state[0] < degree).any(), advance, start)
        return jnp.where(degree < 0, 0, jnp.where(degree == 0, 1, y))

    binary(f"special_{name}", evaluate, to_float=True)


def _chebyshev_step(x: Tensor, k: Tensor, now: Tensor, before: Tensor) -> Tensor:
    return 2 * x * now - before


for _family in ("chebyshev", "shifted_chebyshev"):
    _polynomials(f"{_family}_polynomial_t", lambda x: x, _chebyshev_step)
    _polynomials(f"{_family}_polynomial_u", lambda x: 2 * x, _chebyshev_step)
    _polynomials(f"{_family}_polynomial_v", lambda x: 2 * x - 1, _chebyshev_step)
    _polynomials(f"{_family}_polynomial_w", lambda x: 2 * x + 1, _chebyshev_step)
_polynomials(
    "hermite_polynomial_h", lambda x: 2 * x, lambda x, k, now, before: 2 * (x * now - k * before)
)
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, now, before: x * now - k * before)
_polynomials(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, now, before: ((2 * k + 1 - x) * now - k * before) / (k + 1),
)
_polynomials(
    "legendre_polynomial_p",
    lambda x: x,
    lambda x, k, now, before: ((2 * k + 1) * x * now - k * before) / (k + 1),
)

unary("erfc special_erfc", lax.erfc)
unary("erfinv special_erfinv", lax.erf_inv)
unary("special_erfcx", _scaled_erfc)
unary("lgamma special_gammaln", lax.lgamma)
unary("digamma special_digamma special_psi", _digamma)
unary("sinc special_sinc", jnp.sinc)
unary("special_spherical_bessel_j0", lambda x: jnp.where(jnp.isinf(x), 0, jnp.sinc(x / math.pi)))
unary("i0 special_i0 special_modified_bessel_i0", lambda x: special.i0(absolute(x)))
unary("special_i1 special_modified_bessel_i1", special.i1)
unary("special_i0e", special.i0e)
unary("special_i1e", special.i1e)
unary("special_ndtr", special.ndtr)
unary("special_ndtri", special.ndtri)
unary("special_log_ndtr", _log_normal_cdf)
unary("special_entr", _entropy)

binary("xlogy special_xlogy", _times_log(jnp.log, 0), to_float=True)
binary("special_xlog1py", _times_log(jnp.log1p, -1), to_float=True)
binary("igamma special_gammainc", _broadcasting(lax.igamma), to_float=True)
binary("igammac special_gammaincc", _broadcasting(lax.igammac), to_float=True)
binary("special_zeta", _zeta, to_float=True)
