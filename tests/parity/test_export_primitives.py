"""Each family of JAX's primitives, exported to ONNX and run at sizes that `export` did not try."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import pytreenet as ptn

SPECIAL = np.float32([0, -0.0, 1e-6, -1e-6, 0.09, 0.5, -0.5, 1, 2.5, -3.5, 6, 3e9, np.inf, -np.inf])
KERNEL = np.random.default_rng(1).standard_normal((4, 2, 3), np.float32)


def ints(x):
    """Whole numbers from about -8 to 8, with repeats."""
    return (3 * x).astype(jnp.int32)


def loop_until_large(x):
    return lax.while_loop(lambda c: abs(c[0]).sum() < 500, lambda c: (c[0] * 2, c[1] + 1), (x, 0))


def conv(x, **options):
    options = {"window_strides": (1,), "padding": "SAME", **options}
    numbers = "NHC", "OIH", "NHC"
    return lax.conv_general_dilated(
        x, KERNEL, dimension_numbers=numbers, feature_group_count=2, **options
    )


def window(x, start, combine, *options, **named):
    return lax.reduce_window(x, np.array(start, x.dtype), combine, *options, **named)


def scatters(x):
    rows = ints(x[:, 0, 0])  # Some are repeated, and some are out of range.
    at = x.at[rows]
    return at.add(x), at.multiply(x), at.min(-x), at.max(-x), at.subtract(x), at.add(1, mode="clip")


# Each function takes x of shape (b, t, 4).
CASES = {
    "rounding": lambda x: (
        *(f(2 * jnp.round(x, 1) + 0.1) for f in (jnp.floor, jnp.ceil, jnp.sign)),
        *(f(ints(x) / 2) for f in (jnp.round, lax.round, jnp.trunc)),
    ),
    "powers": lambda x: (x**0, x**3, x**-2, abs(x) ** x, 2.0**x, ints(x) ** 2, jnp.square(x)),
    "formulas": lambda x: (
        *(jnp.log2(abs(x)), jnp.sinc(x), jnp.polyval(jnp.arange(3.0), x), jnp.hanning(5) * x.sum()),
        jax.image.resize(x, (*x.shape[:2], 7), "lanczos3"),
    ),
    "integer division": lambda x: [
        f(7 * ints(x), y) for f in (jnp.mod, jnp.floor_divide, lax.rem) for y in (-3, ints(x[::-1]))
    ],
    "float remainders": lambda x: (x % 0.75, jnp.fmod(x, -0.75), jnp.arctan2(x, x[::-1] - 1)),
    "bits": lambda x: [
        (y & 6 | 1, ~y ^ 5, y << 3, y >> 1, y * y + y)
        for y in (ints(x), ints(x).astype(jnp.uint8), ints(x).astype(jnp.uint32))
    ],
    "logic": lambda x: (
        jnp.where(x > 0, x < 1, (x != x[:1]) ^ (x <= -1)),
        (x > 0).any(1) | ~(x >= -1).all(1),
        jnp.pad(x > 0, 1)[:, ::2],
        lax.select_n(ints(x) % 3, x, -x, x * x),
        jnp.clip(x, x[:1], 1.0),
        lax.clamp(-1, ints(x), 2),
    ),
    "sizes": lambda x: (
        x / x.shape[1] + (x.shape[1] - 9) // 2 + x.shape[0] ** 2 % 3,
        jnp.arange(x.shape[1] - 1, -1, -1),
        jnp.tril(jnp.ones((x.shape[1], x.shape[1]))),
        x.size,
    ),
    "reshapes": lambda x: (
        x.reshape(-1, 2).T,
        x.transpose(2, 0, 1).reshape(2, -1, x.shape[1]),
        jnp.broadcast_to(x[:, None], (x.shape[0], 3, *x.shape[1:])),
        jnp.tile(x, (2, 1, 3)),
        jnp.repeat(x, 2, 1),
        jnp.stack(jnp.unstack(x, axis=2), 1),
    ),
    "slices": lambda x: (
        *(x[:, 1:], x[:, ::2], x[:, -1], x[::-1, :, ::-2], x[:, :2], x[..., :0]),
        jnp.concatenate([*jnp.split(x, [1], 2)[::-1], x], 2),
        jnp.roll(x, 1, 1),
    ),
    "pads": lambda x: (
        lax.pad(x, 2.0, [(1, 0, 0), (0, 2, 1), (-1, -2, 2)]),
        jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0))),
        *(jnp.pad(x, ((0, 0), (0, 0), (2, 1)), mode) for mode in ("edge", "reflect", "wrap")),
    ),
    "reductions": lambda x: (
        *(x.sum(), x.mean((0, 2)), x.prod(2), x.max(1), ints(x).min(0), x.var(1), (x > 0).sum(1)),
        *(ints(x).argmax(1), jnp.round(x).argmin(2), jax.nn.logsumexp(x, 1)),
    ),
    "running": lambda x: (
        *(x.cumsum(1), lax.cumsum(ints(x), 0, reverse=True), x.cumprod(2), lax.cummax(x, 1)),
        *(lax.cummin(x, 1, reverse=True), lax.cumlogsumexp(x, 1)),
    ),
    "sorts": lambda x: (
        *(jnp.sort(x, 1), jnp.argsort(ints(x), 1), jnp.argsort(ints(x), 0, descending=True)),
        *(lax.top_k(ints(x) / 2, 2), lax.sort((ints(x) // 2, x > 0, x), 1, num_keys=2)),
        jnp.searchsorted(jnp.arange(-2.0, 3.0), x),
    ),
    "products": lambda x: (
        *(x @ x.mT, jnp.einsum("btc,bsd->cdts", x, x), jnp.einsum("btc,btc->tb", x, x)),
        *(x @ x[0, 0], jnp.vdot(x, x), ints(x) @ ints(x).mT, jnp.outer(x[0, 0], x[:, 0, 0])),
    ),
    "convolutions": lambda x: (
        conv(x, rhs_dilation=(2,)),
        conv(x, window_strides=(2,)),
        conv(x, padding=[(-1, 4)]),
        conv(x, lhs_dilation=(3,), padding=[(1, 4)]),
        conv(x, lhs_dilation=(2,), padding=[(3, 0)], window_strides=(3,)),
    ),
    "windows": lambda x: (
        window(x, -np.inf, lax.max, (1, 3, 2), (1, 2, 1), "SAME"),
        window(x, np.inf, lax.min, (2, 1, 2), (1, 1, 1), [(1, 0), (0, 0), (0, 1)]),
        window(x, 0, lax.add, (1, 2, 1), (1, 1, 1), [(0, 0), (3, 1), (0, 0)], None, (1, 2, 1)),
        window(ints(x), 0, lax.add, (1, 1, 3), (1, 1, 2), "SAME"),
    ),
    "gathers": lambda x: (
        *(x[ints(x[:, 0, 0])], x[:, ints(x[0]), ints(x[0, :, :1])], x[ints(x[0, 0]), :, 1:3]),
        *(jnp.take(x, ints(x[0]), 1), jnp.take_along_axis(x, ints(x), 1)),
        jax.vmap(lambda row, i: lax.dynamic_slice_in_dim(row, i, 2, 1))(x, ints(x[:, 0, 0])),
    ),
    "scatters": scatters,
    "updates": lambda x: (
        *(x.at[:, 0].set(1), x.at[..., 1:3].add(x[..., :2]), (x > 0).at[-1, :, 2].set(True)),
        jax.vmap(lambda row: row.at[row.argmax(0), jnp.arange(4)].set(9))(x),
        jax.vmap(lambda row: jnp.bincount(abs(ints(row)).ravel(), length=3))(x),
    ),
    "dynamic slices": lambda x: [
        (
            lax.dynamic_slice(x, (0, start, start), (x.shape[0], 1, 2)),
            lax.dynamic_update_slice(x, -x[:, :1, :2], (0, start, start)),
        )
        for start in (ints(x[0, 0, 0]), 99, -1)
    ],
    "scans": lambda x: [
        lax.scan(lambda c, row: (jnp.tanh(c + row + x[:, 0]), c), x[:, 0], rows, reverse=reverse)
        for rows in [x.swapaxes(0, 1)]
        for reverse in (False, True)
    ],
    "loops": lambda x: (
        *(loop_until_large(x), jax.vmap(loop_until_large)(x)),
        lax.fori_loop(0, x.shape[1], lambda i, total: total + i * x[:, i], x[:, 0]),
    ),
    "branches": lambda x: [
        (
            lax.cond(x[0, 0, i] > 0, lambda: x, lambda: jnp.ones_like(x)),
            lax.switch(ints(x[0, 0, i]) % 3, [jnp.sin, jnp.cos, lambda y: y / y.shape[1]], x),
            lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
        )
        for i in range(4)
    ],
    "gradients": jax.grad(lambda x: jax.checkpoint(lambda x: jax.nn.relu(x[:, ::2]) ** 2)(x).sum()),
}


def run_file(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})


@pytest.mark.parametrize("name", CASES)
def test_a_family_of_primitives_gives_jaxs_values_at_other_sizes(name, tmp_path, normal):
    function, path = CASES[name], tmp_path / "net.onnx"
    ptn.export(path, function, normal(2, 5, 4), shapes="b, t")
    x = normal(6, 11, 4)
    for found, expected in zip(
        run_file(path, x), jax.tree.leaves(jax.jit(function)(x)), strict=True
    ):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_functions_of_one_number_are_accurate_at_special_values(tmp_path):
    names = """exp exp2 expm1 log log1p sqrt rsqrt cbrt erf erfc tanh asin acos atan sinh cosh asinh
        acosh atanh is_finite sign"""
    functions = {name: getattr(lax, name) for name in names.split()}
    functions |= {"signbit": jnp.signbit, "isnan": jnp.isnan, "softplus": jax.nn.softplus}
    functions |= {"int": lambda x: x.astype(jnp.int32), "atan2": lambda x: lax.atan2(x, x[::-1])}
    functions |= {"argmax": jnp.argmax, "argmin": jnp.argmin, "argsort": jnp.argsort}
    functions |= {"max": jnp.max, "min": jnp.min, "maximum": lambda x: jnp.maximum(x, 0)}
    functions |= {"relu": ptn.nn.functional.relu, "relu6": ptn.nn.functional.relu6}

    def function(x):
        return {name: each(x) for name, each in functions.items()}

    ptn.export(tmp_path / "net.onnx", function, np.float32([0.3]))
    x = np.insert(SPECIAL, 3, np.nan)
    expected = jax.jit(function)(x)
    for name, found in zip(functions, run_file(tmp_path / "net.onnx", x), strict=True):
        np.testing.assert_allclose(found, expected[name], rtol=2e-5, err_msg=name)
