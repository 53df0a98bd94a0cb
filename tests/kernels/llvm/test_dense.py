"""The dense kernels against NumPy, and the layer's transforms against a plain product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import kernels, nn
from pytreenet.kernels.llvm import dense, dots, small_dense, sparse
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.matrices import Matrix
from pytreenet.kernels.llvm.products import Ending
from pytreenet.nn import functional as F

pytestmark = pytest.mark.sampled


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "f") for shape in shapes]


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == e.shape
        e = np.asarray(e, "d")
        largest = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(np.asarray(a, "d"), e, rtol=0, atol=tolerance * largest)


def kernel_calls(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text().count("custom_call @pytreenet_")


# One element; tails on every axis; several bands and panels; a long sum in parts; several depths.
SHAPES = [(1, 1, 1), (7, 19, 5), (271, 70, 150), (2101, 41, 33), (3, 1093, 601)]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_each_kernel_matches_numpy(checked, rows, inputs, outputs):
    x, w, b, dy = normal((rows, inputs), (outputs, inputs), outputs, (rows, outputs))
    relu = rows < 10
    y = np.maximum(x @ w.T + b, 0) if relu else x @ w.T + b
    for kernel in (dense.by_panels, dots.by_dots):
        assert_close(launch(kernel, checked, x, w, b, relu=relu), [y])
    found = launch(dense.gradients, checked, dy, w, x, of_bias=True)
    assert_close(found, [dy @ w, dy.T @ x, dy.sum(0)])


@pytest.mark.parametrize("rows", [1, 6, 40])
def test_an_int8_weight_is_read_as_it_is_stored(checked, rows):
    x, dy = normal((rows, 149), (rows, 411))
    w = np.random.default_rng(0).integers(-127, 128, (411, 149), np.int8)

    def value_and_gradient(x, w, dy):
        y, pull_back = jax.vjp(lambda x: kernels.dense(x, w), x)
        return y, *pull_back(dy)

    assert_close(jax.jit(value_and_gradient)(x, w, dy), [x @ w.T, dy @ w])
    if rows > 1:  # XLA takes on a product that is too small to be worth a kernel.
        assert "411x149xf32" not in jax.jit(value_and_gradient).lower(x, w, dy).as_text()


@pytest.mark.parametrize("kernel", [dense.by_panels, dots.by_dots])
def test_nan_and_infinity_reach_only_their_own_results(checked, kernel):
    x, w = normal((5, 19), (7, 19))
    x[1, 18], x[3, 0], w[6, 18] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.maximum((x[:, None] * w).sum(-1), 0)
    assert_close(launch(kernel, checked, x, w, None, relu=True), [expected])


def small_layer(target, x, w, b, dy, relu=True):
    """The value and the gradients of one member."""
    (y,) = launch(small_dense.value, target, x, w, b, relu=relu)
    rectified = y if relu else None
    return y, *launch(small_dense.gradients, target, dy, rectified, w, x, of_bias=True)


def small_layer_in_numpy(x, w, b, dy, relu=True):
    with np.errstate(invalid="ignore"):
        y = (x[:, None] * w).sum(-1) + b
        if relu:
            y, dy = np.maximum(y, 0), np.where(y <= 0, 0, dy)
        return y, (dy[..., None] * w).sum(1), (dy[..., None] * x[:, None]).sum(0), dy.sum(0)


# Tails on every axis and two columns of tiles; one element; a square weight, for which dx takes the
# place of dy; one output; whole tiles; one row.
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "relu"),
    [
        (29, 71, 83, True),
        (1, 1, 1, True),
        (13, 35, 35, True),
        (37, 21, 1, False),
        (24, 8, 64, False),
        (1, 3, 900, True),
    ],
)
def test_each_member_of_a_small_layer_matches_numpy(checked, rows, inputs, outputs, relu):
    x, *own = normal((rows, inputs), (3, outputs, inputs), (3, outputs), (3, rows, outputs))
    found = jax.jit(jax.vmap(lambda *own: small_layer(checked, x, *own, relu)))(*own)
    expected = [small_layer_in_numpy(x, *each, relu) for each in zip(*own, strict=True)]
    assert_close(found, [np.stack(each) for each in zip(*expected, strict=True)])


def test_a_small_layer_passes_the_gradient_at_a_nan_and_none_where_its_relu_is_flat(checked):
    x, w, b, dy = normal((5, 19), (7, 19), 7, (5, 7))
    x[1, 18], b[2], dy[3, 2], dy[4, 6] = np.nan, -100, np.inf, np.nan
    assert_close(small_layer(checked, x, w, b, dy), small_layer_in_numpy(x, w, b, dy))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("argnums", [(0, 1, 2), (0,), (1,), (0, 2)])
def test_an_ensemble_of_small_layers_has_the_gradients_that_are_asked_for(checked, argnums, dtype):
    shapes = (24, 30, 37), (24, 19, 37), (24, 19)
    arrays = [np.round(2 * each) for each in normal(*shapes)]  # Their products are exact.

    def transform(f):
        gains = np.arange(19, dtype="f")[None] / 4
        return jax.vmap(jax.grad(lambda *each: (f(*each) * gains).sum(), argnums))

    narrow = [jnp.asarray(each, dtype) for each in arrays]
    expected = [each.astype(dtype) for each in jax.jit(transform(theirs))(*arrays)]
    assert_close(jax.jit(transform(ours))(*narrow), expected)
    assert kernel_calls(transform(ours), *narrow) == 2


def skipping_zeros(p, dy, w, x):
    """The gradients of a layer, at any size."""
    sparse.multiply(p, p.output(x.shape), Matrix(dy), Matrix(w), Ending())
    d_weight, d_bias = p.output(w.shape), p.output(w.shape[:1])
    sparse.multiply(p, d_weight, Matrix(dy, transposed=True), Matrix(x), Ending(), d_bias)


def layer_skipping_zeros(p, x, w, b):
    y = p.output((x.shape[0], w.shape[0]))
    sparse.multiply(p, y, Matrix(x), Matrix(w, transposed=True), Ending(b, relu=True))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (64, 128, 32), (271, 70, 150), (69, 601, 263)]
)
def test_skipping_zeros_matches_numpy(checked, rows, inputs, outputs):
    x, w, dy = normal((rows, inputs), (outputs, inputs), (rows, outputs))
    dy[dy < 0], dy[1::7], dy[:, 3::9], dy[2::11] = 0, 0, -0.0, -1.5  # some rows empty, some full
    assert_close(launch(skipping_zeros, checked, dy, w, x), [dy @ w, dy.T @ x, dy.sum(0)])
    y = launch(layer_skipping_zeros, checked, dy, w.T, x[0])
    assert_close(y, [np.maximum(dy @ w + x[0], 0)])


def test_a_zero_times_nan_or_infinity_is_not_skipped(checked):
    x, w, dy = normal((70, 150), (75, 150), (70, 75))
    dy[dy < 0], dy[5, 63], dy[69, 74] = 0, np.nan, np.inf
    x[69, 149], x[0, 3], w[74, 140], w[31, 0] = np.inf, np.nan, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (dy[..., None] * w).sum(1), (dy[..., None] * x[:, None]).sum(0), dy.sum(0)
    assert_close(launch(skipping_zeros, checked, dy, w, x), expected)
    assert_close(launch(layer_skipping_zeros, checked, dy, w.T, None), [np.maximum(expected[0], 0)])


def test_the_products_on_both_sides_of_a_relu_skip_its_zeros(compiled, monkeypatch):
    def twice(f):
        return jax.jit(gradient(lambda x, w, b: f(f(x, w, b), w / 16, b)))

    calls, multiply = [], sparse.multiply
    monkeypatch.setattr(sparse, "multiply", lambda *each: calls.append(multiply(*each)))
    arrays = normal((2, 67, 260), (260, 260), 260)
    assert_close(twice(ours)(*arrays), twice(theirs)(*arrays))
    assert len(calls) == 3  # the second layer, and the two gradients whose kernel both layers use


@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 2), ("bfloat16", 70), ("float16", 37)])
def test_narrow_weights_are_read_as_they_are_and_results_rounded_once(checked, dtype, rows):
    # Sums of these small integers are exact in float32, and are not in either narrow type.
    shapes = (rows, 523), (131, 523), 131, (rows, 131)
    x, w, b, dy = (np.round(8 * each) for each in normal(*shapes))
    narrow = [jnp.asarray(each, dtype) for each in (x, w, b, dy)]

    def both_passes(x, w, b, dy):
        y, pull_back = jax.vjp(kernels.dense, x, w, b)
        return y, *pull_back(dy)

    exact = x @ w.T + b, dy @ w, dy.T @ x, dy.sum(0)
    for actual, expected in zip(jax.jit(both_passes)(*narrow), exact, strict=True):
        np.testing.assert_array_equal(actual, jnp.asarray(expected, dtype), strict=True)
    assert kernel_calls(both_passes, *narrow) == 2
    assert "131x523xf32" not in kernels.dense.lower(*narrow[:3]).as_text()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("inputs", [1, 6, 11, 492])
def test_optimised_code_reads_every_element_of_a_narrow_weight(compiled, dtype, inputs):
    """Checked mode leaves out LLVM's optimiser, which has lost lanes of float16 before."""
    weight = jnp.asarray(normal((23, inputs))[0], dtype)
    x, expected = np.eye(inputs, dtype="f"), np.asarray(weight, "f").T
    for kernel in (dense.by_panels, dots.by_dots):
        (found,) = launch(kernel, compiled, x, weight, None, relu=False)
        np.testing.assert_array_equal(found, expected)


def ours(x, w, b):
    return F.relu(F.linear(x, w, b))


def theirs(x, w, b):
    return jax.nn.relu(jnp.inner(x, w) + b.reshape(*[1] * (x.ndim - 1), -1))


def gradient(f, argnums=(0, 1, 2)):
    return jax.grad(lambda *arrays: jnp.sin(f(*arrays) / 8).sum(), argnums)


def over_inputs(f):
    return jax.vmap(f, (0, None, None))


def ensemble(f):
    members = jax.vmap(f, (None, 0, 0))
    return lambda x, w, b: members(x, jnp.stack([w, 1 - w]), jnp.stack([b, -b]))


# Each transform, and the number of kernels that its program calls.
TRANSFORMS = {
    "value": (lambda f: f, 1),
    "grad": (gradient, 2),
    "grad in the input": (lambda f: gradient(f, 0), 2),
    "grad in the weight": (lambda f: gradient(f, 1), 2),
    "grad in the bias": (lambda f: gradient(f, 2), 1),
    "grad of vmap over vectors": (lambda f: gradient(over_inputs(over_inputs(f))), 2),
    "grad for each batch": (lambda f: over_inputs(gradient(f)), 2),
    "grad for each vector": (lambda f: over_inputs(over_inputs(gradient(f))), None),
    "input's grad for each vector": (lambda f: over_inputs(over_inputs(gradient(f, 0))), 2),
    "grad of an ensemble": (lambda f: gradient(ensemble(over_inputs(f))), 2),
    "vmap of an ensemble": (lambda f: gradient(over_inputs(ensemble(f))), 2),
    "jvp": (lambda f: lambda *a: jax.jvp(over_inputs(f), a, tuple(map(jnp.cos, a))), 1),
    "jacobians": (
        lambda f: lambda x, *a: [j(f)(x[0, 0], *a) for j in (jax.jacfwd, jax.jacrev)],
        None,
    ),
    "grad of grad": (lambda f: gradient(gradient(f, 0)), None),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_on_a_plain_product(compiled, name):
    transform, calls = TRANSFORMS[name]
    arrays = normal((3, 50, 90), (70, 90), 70)
    assert_close(jax.jit(transform(ours))(*arrays), jax.jit(transform(theirs))(*arrays))
    if calls:
        assert kernel_calls(transform(ours), *arrays) == calls


def test_examples_under_vmap_share_one_weight_gradient(compiled):
    arrays = normal((300, 90), (70, 90), 70)
    assert "300x70x90" not in jax.jit(gradient(over_inputs(ours))).lower(*arrays).as_text()


def test_small_layers_use_the_kernels_only_in_a_large_ensemble(compiled):
    x, w, b = normal((16, 32), (64, 32, 32), (64, 32))
    assert kernel_calls(gradient(ours), x, w[0], b[0]) == 0
    assert kernel_calls(jax.vmap(gradient(ours), (None, 0, 0)), x, w, b) == 2


@pytest.mark.parametrize(("rows", "outputs"), [(2, 250), (1100, 2)])
def test_the_gradients_of_a_thin_product_are_left_to_xla(compiled, rows, outputs):
    arrays = normal((rows, 260), (outputs, 260), outputs)
    assert_close(jax.jit(gradient(ours))(*arrays), jax.jit(gradient(theirs))(*arrays))
    assert kernel_calls(gradient(ours), *arrays) == 1


def test_a_product_can_be_transposed_in_either_operand(compiled):
    x, w, dy = normal((150, 90), (70, 90), (150, 70))
    assert_close(jax.linear_transpose(lambda x: kernels.dense(x, w), x)(dy), [dy @ w])
    assert_close(jax.linear_transpose(lambda w: kernels.dense(x, w), w)(dy), [dy.T @ x])


def test_a_relu_after_a_layer_is_part_of_its_kernel(compiled):
    model, (x,) = nn.Sequential(nn.Linear(90, 70), nn.ReLU()).init(0), normal((150, 90))
    assert "maximum" not in jax.jit(model).lower(x).as_text()


SMOOTH = {
    "gelu": (F.gelu, lambda z: jax.nn.gelu(z, approximate=False)),
    "gelu_tanh": (lambda z: F.gelu(z, approximate="tanh"), jax.nn.gelu),
    "silu": (F.silu, jax.nn.silu),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_activation_after_a_layer_joins_its_bias(checked, name):
    activation, formula = SMOOTH[name]
    arrays = normal((3, 7, 10), (21, 10), 21)

    def layer(x, w, b):
        return activation(F.linear(x, w, b))

    def plain(x, w, b):
        return formula(jnp.inner(x, w) + b[None, None])

    assert kernel_calls(layer, *arrays) == kernel_calls(F.linear, *arrays) + 1
    for transform in (lambda f: f, gradient, lambda f: gradient(ensemble(f))):
        assert_close(jax.jit(transform(layer))(*arrays), jax.jit(transform(plain))(*arrays))


@pytest.mark.parametrize(("dtype", "has_bias"), [(jnp.float32, False), (jnp.bfloat16, True)])
def test_a_gelu_stays_apart_without_a_float32_bias(checked, dtype, has_bias):
    x, w, b = (jnp.asarray(array, dtype) for array in normal((7, 10), (21, 10), 21))
    arrays = (x, w, b if has_bias else None)
    found = jax.jit(lambda *arrays: F.gelu(F.linear(*arrays)))(*arrays)
    assert found.dtype == dtype
    assert_close(found, F.gelu(F.linear(*arrays)), 1e-5 if dtype == jnp.float32 else 1e-2)
