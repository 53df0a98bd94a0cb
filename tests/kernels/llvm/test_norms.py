"""The compiled layer, RMS and group norms against their formulas, with every access checked."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.kernels import normalize
from pytreenet.nn import functional as F

pytestmark = pytest.mark.sampled

EPS = 1e-5
ACTIVATIONS = {"none": lambda y: y, "relu": F.relu, "silu": F.silu}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def calls(function, *arrays):
    """The number of kernels that remain in the compiled program."""
    text = jax.jit(function).lower(*arrays).compile().as_text()
    return text.count('custom_call_target="pytreenet_')


def with_gradients(function):
    """A function that gives the outputs, and the gradients for some fixed cotangents."""

    def both(*arrays):
        outputs, pull_back = jax.vjp(function, *arrays)
        changes = jax.tree.map(lambda y: normal(*y.shape, seed=1).astype(y.dtype) + 1, outputs)
        return outputs, pull_back(changes)

    return both


def in_float64(function, *arrays):
    with jax.enable_x64():
        wide = jax.tree.map(lambda array: np.asarray(array, float), arrays)
        return jax.tree.map(np.asarray, jax.jit(function)(*wide))


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(np.asarray(a, float), b, rtol=0, atol=tolerance * scale)


def assert_kernels_match(ours, formula, *arrays, tolerance=1e-5):
    program = jax.jit(with_gradients(ours)).lower(*arrays).compile()
    assert program.as_text().count('custom_call_target="pytreenet_') == 2
    assert_close(program(*arrays), in_float64(with_gradients(formula), *arrays), tolerance)


def by_rows(rank, centred=True):
    """Our layer or RMS norm, and its formula."""

    def ours(x, weight, bias):
        if centred:
            return normalize.layer_norm(x, weight, bias, rank=rank, eps=EPS)
        return normalize.rms_norm(x, weight, rank=rank, eps=EPS)

    def formula(x, weight, bias):
        axes = range(-rank, 0)
        x = x - x.mean(axes, keepdims=True) if centred else x
        y = x / jnp.sqrt((x * x).mean(axes, keepdims=True) + EPS)
        y = y if weight is None else y * jnp.broadcast_to(weight, y.shape)
        return y if bias is None else y + jnp.broadcast_to(bias, y.shape)

    return ours, formula


def by_groups(groups, activation="none"):
    """Our group norm and its formula. Without an activation, they also give the statistics."""

    def ours(x, weight, bias):
        y, mean, var = normalize.group_norm(x, weight, bias, groups=groups, eps=EPS)
        return (y, mean, var) if activation == "none" else ACTIVATIONS[activation](y)

    def formula(x, weight, bias):
        rows = x.reshape(len(x), groups, -1)
        y = by_rows(1)[1](rows, None, None).reshape(*x.shape[:2], -1)
        y = y if weight is None else y * weight[None, :, None]
        y = (y if bias is None else y + bias[None, :, None]).reshape(x.shape)
        if activation == "none":
            return y, rows.mean(2), rows.var(2)
        return y * (y > 0) if activation == "relu" else y / (1 + jnp.exp(-y))

    return ours, formula


def affine(shape, given):
    return [normal(*shape, seed=i) if name in given else None for i, name in enumerate("wb", 2)]


@pytest.mark.parametrize(
    ("shape", "rank", "centred", "given"),
    [
        ((3, 700, 9), 1, True, "wb"),  # several tasks, each with several long sums
        ((37, 5, 203), 2, True, "b"),
        ((1, 1, 1031), 3, True, ""),
        ((70, 64), 1, False, "w"),
        ((33, 1, 75), 2, False, ""),
    ],
)
def test_layer_and_rms_norms_follow_their_formulas(checked, shape, rank, centred, given):
    arrays = normal(*shape) + 2, *affine(shape[-rank:], given)
    assert_kernels_match(*by_rows(rank, centred), *arrays)


@pytest.mark.parametrize(
    ("shape", "groups", "activation", "given"),
    [
        ((9, 24, 31, 29), 8, "silu", "wb"),  # a task for each example, which has several parts
        ((2, 70, 23, 27), 2, "none", "wb"),  # a task for each part
        ((1, 3, 120, 110), 3, "relu", "wb"),  # an instance norm whose pixels are folded
        ((3, 6, 4, 5, 8), 2, "none", "w"),
        ((20, 57), 19, "relu", "b"),
        ((1, 1, 1031), 1, "none", ""),
    ],
)
def test_group_norms_follow_their_formula(checked, shape, groups, activation, given):
    arrays = normal(*shape) + 2, *affine(shape[1:2], given)
    assert_kernels_match(*by_groups(groups, activation), *arrays, tolerance=3e-5)


NORMS = {"layer": by_rows(1), "rms": by_rows(1, centred=False), "group": by_groups(4, "silu")}


def example(name):
    return normal(5, 20, 20), *affine((20,), "w" if name == "rms" else "wb")


@pytest.mark.parametrize("name", ["layer", "group"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_spoils_only_its_own_row_or_group(checked, name, value):
    (ours, formula), (x, *others) = NORMS[name], example(name)
    x[1, 7, 0] = x[3, 19, 19] = value
    assert_kernels_match(ours, formula, x, *others)


def test_statistics_are_accurate_far_from_zero_and_beside_an_outlier(compiled):
    x = normal(2, 4, 30_000) + np.float32(1e4)
    x[1, :, :3000] += 500
    _, mean, var = normalize.group_norm(x, None, None, groups=2, eps=EPS)
    rows = x.astype(float).reshape(2, 2, -1)
    np.testing.assert_allclose(mean, rows.mean(2), rtol=2e-7)
    np.testing.assert_allclose(var, rows.var(2), rtol=2e-5)
    ours, formula = by_rows(1)
    assert_close(ours(x[0], None, None), in_float64(formula, x[0], None, None), 2e-4)


def test_a_constant_input_gives_the_bias(compiled):
    x, (weight, bias) = np.full((3, 20, 20), 1234.567, "float32"), affine((20,), "wb")
    assert (normalize.layer_norm(x, weight, bias, rank=1, eps=EPS) == bias[None, None]).all()
    y, _, var = normalize.group_norm(x, weight, bias, groups=4, eps=EPS)
    assert (y == bias[None, :, None]).all()
    assert (var == 0).all()


@pytest.mark.parametrize("name", NORMS)
def test_one_weight_for_all_is_broadcast_and_not_read_past_its_end(checked, name):
    (ours, formula), (x, weight, bias) = NORMS[name], example(name)
    assert_close(ours(x, weight[:1], bias), in_float64(formula, x, weight[:1], bias))


def test_the_input_of_a_group_norm_may_be_its_own_cotangent(compiled):
    """The kernel's first pass overwrites the cotangent, and its second reads the input."""

    def pulled_back(norm):
        def run(x, *others):
            x = jnp.moveaxis(jnp.sin(x), -1, 1)
            return jax.vjp(norm, x, *others)[1](x)

        return run

    ours, formula = map(pulled_back, NORMS["group"])
    assert_close(jax.jit(ours)(*example("group")), in_float64(formula, *example("group")))


def test_the_statistics_alone_have_a_gradient(compiled):
    ours, formula = by_groups(4)
    assert_kernels_match(lambda *a: ours(*a)[1:], lambda *a: formula(*a)[1:], *example("group"))


@pytest.mark.parametrize("name", NORMS)
def test_members_with_their_own_weights_are_one_call(checked, name):
    x, weight, bias = example(name)
    ours, formula = (jax.vmap(f, (None, 0, None)) for f in NORMS[name])
    assert_kernels_match(ours, formula, x, np.stack([weight, 1 - weight, 2 * weight]), bias)


@pytest.mark.parametrize("name", NORMS)
def test_forward_mode_and_second_derivatives(compiled, name):
    x, *others = example(name)

    def derivatives(norm):
        def loss(x, *others):
            return jnp.sin(norm(x, *others)).sum()

        def both(x, *others):
            tangent = jax.jvp(lambda x: norm(x, *others), (x,), (jnp.cos(x),))[1]
            return tangent, jax.grad(lambda x: (jax.grad(loss)(x, *others) ** 2).sum())(x)

        return both

    ours, formula = map(derivatives, NORMS[name])
    assert_close(jax.jit(ours)(x, *others), in_float64(formula, x, *others), 1e-4)


@pytest.mark.parametrize("name", NORMS)
def test_bfloat16_is_computed_in_float32_by_the_kernel(compiled, name):
    (ours, formula), arrays = NORMS[name], example(name)
    narrow = jax.tree.map(lambda array: jnp.asarray(array, "bfloat16"), arrays)
    assert calls(ours, *narrow) == 1
    assert ours(*narrow).dtype == jnp.bfloat16
    assert_close(ours(*narrow), in_float64(formula, *narrow), 1e-2)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("batch", [0, 1])
def test_empty_and_tiny_inputs_are_left_to_xla(compiled, name, batch):
    x, *others = example(name)
    assert calls(NORMS[name][0], x[:batch], *others) == 0


def test_an_activation_after_the_layer_joins_its_kernel(compiled):
    model = nn.Sequential(nn.GroupNorm(4, 20), nn.SiLU()).init(0)
    text = jax.jit(model).lower(normal(5, 20, 20)).compile().as_text()
    assert text.count('custom_call_target="pytreenet_') == 1
    assert "exponential" not in text


def test_norms_of_a_channels_last_image_copy_nothing(compiled):
    def both_norms(x, weight, bias):
        image = F.group_norm(x.transpose(0, 3, 1, 2), 4, weight, bias)
        return F.layer_norm(image.transpose(0, 2, 3, 1), 20, weight, bias)

    arrays = normal(3, 6, 7, 20), *affine((20,), "wb")
    text = jax.jit(with_gradients(both_norms)).lower(*arrays).compile().as_text()
    assert text.count('custom_call_target="pytreenet_') == 4
    assert not re.search(r" transpose\(|f32\[3,20,6,7\]", text)
