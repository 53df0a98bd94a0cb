"""Every algorithm against `lax.conv_general_dilated`, on seeded random shapes."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pytreenet import kernels
from pytreenet.kernels.convolution.algorithms import split

pytestmark = pytest.mark.sampled

ALGORITHMS = ("xla", "patches", "taps", "winograd", "folded")


def normal(seed, *shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(0.3, 1, shape).astype(dtype))


def reference(x, w, b=None, *, stride, padding, dilation, groups):
    y = lax.conv_general_dilated(x, w, stride, padding, None, dilation, None, groups)
    return y if b is None else y + b.reshape(1, -1, *[1] * len(stride))


def assert_close(actual, expected, tolerance=1e-4):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == e.shape
        a, e = np.asarray(a).astype(complex), np.asarray(e).astype(complex)
        assert abs(a - e).max() <= tolerance * abs(e).max()


def value_and_pullback(f, *args):
    def run(*args):
        y, pullback = jax.vjp(f, *args)
        return y, pullback(normal(9, *y.shape).astype(y.dtype))

    return jax.jit(run)(*args)


def plain(rank=2, **changes):
    ones = (1,) * rank
    return {"stride": ones, "padding": ((1, 1),) * rank, "dilation": ones, "groups": 1} | changes


def random_case(algorithm, seed):
    """Shapes and arguments for which `algorithm` computes all three maps."""
    rng = random.Random(f"{algorithm}{seed}")
    rank, groups = (2, 1, 2, 3)[seed % 4], (1, 1, 3)[seed % 3]
    while True:
        most = 1 if algorithm == "winograd" else 3
        options = {
            "stride": tuple(rng.randint(1, most) for _ in range(rank)),
            "padding": tuple((rng.randint(-1, 3), rng.randint(-1, 3)) for _ in range(rank)),
            "dilation": tuple(rng.choice((1, 1, most)) for _ in range(rank)),
            "groups": groups,
        }
        kernel = [rng.randint(1, 7 if rank < 3 else 3) for _ in range(rank)]
        inputs, outputs = rng.randint(1, 3), rng.randint(1, 4)
        x = (rng.randint(1, 5), groups * inputs, *(rng.randint(3, 13) for _ in range(rank)))
        w = (groups * outputs, inputs, *kernel)
        y = jax.eval_shape(partial(reference, **options), np.zeros(x, "f"), np.zeros(w, "f"))
        with kernels.use_conv_algorithm(algorithm):
            chosen = set(kernels.conv_algorithms(x, w, **options))
        if y.size and chosen == {algorithm} and np.prod(w[1:]) <= 40:
            return normal(0, *x), normal(1, *w), normal(2, w[0]), options


@pytest.fixture(params=ALGORITHMS)
def algorithm(request, backend):
    """Each algorithm name on each back end."""
    with kernels.use_conv_algorithm(request.param):
        yield request.param


def small_case(algorithm):
    x, w = normal(0, 2, 2, 5, 4), normal(1, 3, 2, 2, 3)
    options = plain(padding=((1, 0), (1, 1)), stride=(1, 2 if algorithm == "folded" else 1))
    assert set(kernels.conv_algorithms(x.shape, w.shape, **options)) == {algorithm}
    return x, w, partial(kernels.conv, **options), partial(reference, **options)


@pytest.mark.parametrize("seed", range(10))
def test_value_and_gradients_match_lax_on_random_shapes(algorithm, seed):
    *arrays, options = random_case(algorithm, seed)
    assert_close(
        value_and_pullback(partial(kernels.conv, **options), *arrays),
        value_and_pullback(partial(reference, **options), *arrays),
    )


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((3, 5, 7, 6), (4, 5, 1, 1), plain(padding=((0, 0), (0, 0)))),
        ((3, 5, 8, 7), (4, 5, 1, 1), plain(stride=(2, 3), padding=((1, 0), (0, 2)))),
        ((3, 1, 9, 8), (5, 1, 3, 3), plain()),
        ((3, 3, 9, 8), (5, 3, 3, 3), plain(stride=(2, 2))),
        ((3, 5, 9, 8), (10, 1, 3, 3), plain(stride=(2, 1), groups=5)),
        ((2, 3, 17, 16), (5, 3, 8, 8), plain(stride=(8, 8), padding=((0, 0), (0, 0)))),
        ((7, 48, 21, 18), (40, 48, 3, 3), plain()),
        ((7, 24, 21, 18), (20, 24, 5, 5), plain()),
        ((9, 32, 35, 38), (48, 32, 7, 7), plain(stride=(2, 2))),
        ((2, 190, 4, 3), (180, 190, 3, 2), plain(stride=(2, 1))),
        ((2, 2, 300), (3, 2, 251), plain(1)),
    ],
    ids=[
        "1x1",
        "1x1 strided",
        "grey",
        "colour",
        "depthwise",
        "patchify",
        "3x3",
        "5x5",
        "7x7 strided",
        "few windows",
        "long",
    ],
)
def test_the_automatic_choice_matches_lax(backend, x, w, options):
    arrays = normal(0, *x), normal(1, *w), normal(2, w[0])
    assert_close(
        value_and_pullback(partial(kernels.conv, **options), *arrays),
        value_and_pullback(partial(reference, **options), *arrays),
    )


@pytest.mark.parametrize("kernel", [(5, 5), (7, 7), (3, 3, 3)])
def test_winograd_keeps_its_error_bound_on_data_far_from_zero(backend, kernel):
    x, w = normal(0, 4, 32, *[13] * len(kernel)) + 3, normal(1, 8, 32, *kernel) - 0.3
    options = plain(len(kernel))
    with kernels.use_conv_algorithm("winograd"):
        assert set(kernels.conv_algorithms(x.shape, w.shape, **options)) == {"winograd"}
        actual = value_and_pullback(partial(kernels.conv, **options), x, w)
    assert_close(actual, value_and_pullback(partial(reference, **options), x, w))


def test_an_export_holds_no_compiled_kernel_and_matches_lax(backend, algorithm):
    x, w, ours, theirs = small_case(algorithm)
    f, is_compiled = jax.jit(ours), backend == "llvm" and algorithm != "xla"
    assert ("@pytreenet_" in f.lower(x, w).as_text()) == is_compiled
    exported = jax.export.export(f)(x, w)
    assert "@pytreenet_" not in exported.mlir_module() + exported.vjp().mlir_module()
    assert_close(*(value_and_pullback(g, x, w) for g in (exported.call, theirs)))
    assert ("@pytreenet_" in f.lower(x, w).as_text()) == is_compiled


def test_jvp_and_grad_of_grad_match_lax(algorithm):
    x, w, ours, theirs = small_case(algorithm)

    def derivatives(f, x, w):
        grad = jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))
        penalty = jax.grad(lambda x, w: sum((g**2).sum() for g in grad(x, w)), (0, 1))
        return jax.jvp(f, (x, w), (jnp.cos(x), jnp.sin(w))), penalty(x, w)

    assert_close(*(jax.jit(partial(derivatives, f))(x, w) for f in (ours, theirs)))


@pytest.mark.parametrize("axes", [(2, None), (None, 1), (0, 3)])
def test_vmap_in_any_argument_matches_lax_inside_and_outside_grad(algorithm, axes):
    x, w, ours, theirs = small_case(algorithm)
    args = [
        v if axis is None else jnp.stack([v, 1 - v, v * v], axis)
        for v, axis in zip((x, w), axes, strict=True)
    ]

    def both(f):
        each = jax.vmap(jax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1)), axes)
        return value_and_pullback(jax.vmap(f, axes), *args), jax.jit(each)(*args)

    assert_close(both(ours), both(theirs))


@pytest.mark.parametrize("name", ["xla", "patches"])
@pytest.mark.parametrize("axes", [((0, None), (None, 0)), ((None, 0), (0, None)), ((0, 0), (0, 0))])
def test_nested_vmaps_match_lax(backend, name, axes):
    with kernels.use_conv_algorithm(name):
        *args, ours, theirs = small_case(name)
        for count, level in enumerate(axes, 2):
            args = [
                v if axis is None else jnp.stack([v + i for i in range(count)])
                for v, axis in zip(args, level, strict=True)
            ]
        nested = [jax.vmap(jax.vmap(f, axes[0]), axes[1]) for f in (ours, theirs)]
        assert_close(*(value_and_pullback(f, *args) for f in nested))


def test_scan_and_checkpoint_match_lax(algorithm):
    x, w, ours, theirs = small_case(algorithm)

    def scanned(f, x, w):
        step = jax.checkpoint(lambda x, w: (jnp.tanh(0.2 * jnp.resize(f(x, w), x.shape)), None))
        return lax.scan(step, x, jnp.stack([w, 1 - w]))[0]

    assert_close(*(value_and_pullback(partial(scanned, f), x, w) for f in (ours, theirs)))


@pytest.mark.parametrize("name", ["patches", "winograd"])
@pytest.mark.parametrize("batch", [6, 7])
@pytest.mark.usefixtures("jax_backend")
def test_batches_and_members_too_large_for_the_cache_are_split(name, batch, monkeypatch):
    monkeypatch.setattr(split, "SCRATCH", 1300)
    x, w = normal(0, 2, batch, 2, 5, 4), normal(1, 2, 3, 2, 3, 3)
    ours, theirs = (jax.vmap(partial(f, **plain())) for f in (kernels.conv, reference))
    with kernels.use_conv_algorithm(name):
        assert jax.jit(ours).lower(x, w).as_text().count("stablehlo.while") == 2
        assert_close(value_and_pullback(ours, x, w), value_and_pullback(theirs, x, w))


def test_the_program_does_not_grow_with_the_number_of_members(algorithm):
    x, w, ours, _ = small_case(algorithm)
    each = jax.jit(jax.vmap(jax.grad(lambda x, w: (ours(x, w) ** 2).sum(), 1)))
    texts = [each.lower(jnp.stack([x] * n), jnp.stack([w] * n)).as_text() for n in (3, 48)]
    assert texts[0].count("\n") == texts[1].count("\n")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_types_are_rounded_once(algorithm, dtype):
    x, w = normal(0, 2, 40, 30).astype(dtype), normal(1, 3, 40, 3).astype(dtype)
    y = kernels.conv(x, w, **plain(1))
    assert y.dtype == dtype
    expected = reference(x.astype("f"), w.astype("f"), **plain(1))
    assert_close(y, expected, 0.51 * float(jnp.finfo(dtype).eps))


def test_float64_keeps_its_precision(algorithm):
    with jax.enable_x64():
        x, w = normal(0, 2, 2, 7, 6, dtype="d"), normal(1, 3, 2, 3, 3, dtype="d")
        maps = (partial(f, **plain()) for f in (kernels.conv, reference))
        assert_close(*(value_and_pullback(f, x, w) for f in maps), 1e-14)


def test_complex_values_match_lax(backend):
    x, w = normal(0, 2, 2, 7) * (1 + 2j), normal(1, 3, 2, 3) + 1j
    assert_close(
        *(value_and_pullback(partial(f, **plain(1)), x, w) for f in (kernels.conv, reference))
    )


def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(backend):
    x, w, b = jnp.zeros((0, 2, 5, 4)), normal(1, 3, 2, 3, 3), normal(2, 3)
    y, (_, dw, db) = value_and_pullback(partial(kernels.conv, **plain()), x, w, b)
    assert y.shape == (0, 3, 5, 4)
    assert not dw.any() and not db.any()


def test_it_runs_with_jit_disabled(backend):
    x, w = normal(0, 2, 1, 5), normal(1, 3, 1, 2)
    with jax.disable_jit():
        actual = value_and_pullback(partial(kernels.conv, **plain(1)), x, w)
    assert_close(actual, value_and_pullback(partial(reference, **plain(1)), x, w))


def test_a_weight_that_does_not_fit_is_an_error():
    with pytest.raises(ValueError, match=r"\(3, 2, 3, 3\).*does not fit.*\(1, 4, 5, 5\)"):
        kernels.conv(jnp.ones((1, 4, 5, 5)), jnp.ones((3, 2, 3, 3)), **plain())
    with pytest.raises(TypeError, match="float16 and float32"):
        kernels.conv(jnp.ones((1, 2, 5, 5), "float16"), jnp.ones((3, 2, 3, 3)), **plain())


def scattered(x, w, b, *, stride, padding, output_padding, dilation, groups):
    """A transposed convolution by its definition: each input adds a copy of the kernel."""
    (n, inputs, *size), (_, each, *kernel) = x.shape, w.shape
    axes = zip(size, kernel, stride, dilation, output_padding, strict=True)
    full = [(m - 1) * s + d * (k - 1) + 1 + extra for m, k, s, d, extra in axes]
    y = jnp.zeros((n, groups * each, *full))
    x, w = x.reshape(n, groups, -1, *size), w.reshape(groups, inputs // groups, each, *kernel)
    for tap in np.ndindex(*kernel):
        axes = zip(tap, size, stride, dilation, strict=True)
        where = [slice(t * d, t * d + (m - 1) * s + 1, s) for t, m, s, d in axes]
        part = jnp.einsum("ngi...,gio->ngo...", x, w[..., *tap])
        y = y.at[:, :, *where].add(part.reshape(n, -1, *size))
    crop = [slice(low, m - high) for m, (low, high) in zip(full, padding, strict=True)]
    return y[:, :, *crop] + b.reshape(1, -1, *[1] * len(size))


@pytest.mark.parametrize(
    "options",
    [
        plain(output_padding=(0, 1), dilation=(1, 1), padding=((1, 0), (0, 0))),
        plain(output_padding=(1, 0), stride=(2, 3), padding=((1, 0), (0, 1))),
        plain(output_padding=(1, 2), stride=(2, 1), dilation=(1, 3), groups=2),
    ],
    ids=["plain", "strided", "dilated"],
)
def test_conv_transpose_matches_its_definition(algorithm, options):
    arrays = normal(0, 2, 4, 5, 3), normal(1, 4, 3, 3, 2), normal(2, 3 * options["groups"])
    assert_close(
        value_and_pullback(partial(kernels.conv_transpose, **options), *arrays),
        value_and_pullback(partial(scattered, **options), *arrays),
    )
