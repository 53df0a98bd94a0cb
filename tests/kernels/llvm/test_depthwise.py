"""The compiled depthwise kernels against `lax`, with every access checked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pytreenet.kernels.convolution.problem import Problem
from pytreenet.kernels.geometry import Geometry
from pytreenet.kernels.llvm.conv import depthwise
from pytreenet.kernels.llvm.target import AVX2, AVX512

pytestmark = pytest.mark.sampled


def windows(size, kernel, groups, stride=1, padding=0, dilation=1):
    def each(value):
        return value if isinstance(value, tuple) else (value,) * len(size)

    edges = tuple(edge if isinstance(edge, tuple) else (edge, edge) for edge in each(padding))
    return Geometry(size, kernel, each(stride), edges, each(dilation), groups)


def operands(g, batch, inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = [
        (batch, *g.size, g.groups * inputs),
        (*g.kernel, inputs, g.groups * outputs),
        (batch, *g.out, g.groups * outputs),
    ]
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def ours(g, target):
    return lambda x, w, y: (
        depthwise.forward(x, w, g, target),
        depthwise.input_grad(y, w, g, target),
        depthwise.weight_grad(x, y, g, target),
    )


def by_lax(g):
    axes = "DHW"[-g.rank :]

    def conv(x, w):
        layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        return lax.conv_general_dilated(
            x, w, g.stride, g.padding, None, g.dilation, layout, g.groups
        )

    def maps(x, w, y):
        result, pull_back = jax.vjp(conv, x, w)
        return result, *pull_back(y)

    return maps


def by_numpy(g, x, w, y):
    """The three maps from their definition, one product at a time, in float64."""
    inputs, outputs = w.shape[-2], w.shape[-1] // g.groups
    margin = [max(0, *edge) for edge in g.padding]
    padded = np.pad(x.astype(float), [(0, 0), *((m, m) for m in margin), (0, 0)])
    padded = padded.reshape(*padded.shape[:-1], g.groups, inputs, 1)
    changes = y.astype(float).reshape(*y.shape[:-1], g.groups, 1, outputs)
    result, of_x, of_w = np.zeros(changes.shape), np.zeros(padded.shape), np.zeros(w.shape)
    for tap in np.ndindex(g.kernel):
        axes = zip(tap, g.dilation, margin, g.padding, strict=True)
        starts = [t * d + m - low for t, d, m, (low, _) in axes]
        axes = zip(starts, g.out, g.stride, strict=True)
        seen = slice(None), *(slice(a, a + (n - 1) * s + 1, s) for a, n, s in axes)
        weight = w[tap].reshape(inputs, g.groups, outputs).swapaxes(0, 1)
        result += (padded[seen] * weight).sum(-2, keepdims=True)
        of_x[seen] += (changes * weight).sum(-1, keepdims=True)
        summed = (padded[seen] * changes).sum(tuple(range(g.rank + 1)))
        of_w[tap] = summed.swapaxes(0, 1).reshape(inputs, -1)
    inside = slice(None), *(slice(m, m + n) for m, n in zip(margin, g.size, strict=True))
    return result.reshape(y.shape), of_x[inside].reshape(x.shape), of_w


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * scale)


# Each case is a geometry, a batch size, and the inputs and outputs of one group.
CASES = {
    "several blocks of channels": (windows((9, 7), (3, 3), 149, padding=1), 2, 1, 1),
    "stride 2": (windows((10, 37), (3, 3), 20, stride=2, padding=1), 3, 1, 1),
    "one image in many pieces": (windows((45, 71), (7, 7), 16, padding=3), 1, 1, 1),
    "long and causal": (windows((1500,), (31,), 9, padding=((30, 0),)), 1, 1, 1),
    "dilation beyond the output": (windows((50,), (2,), 5, dilation=37), 19, 1, 1),
    "kernel larger than the image": (windows((2, 3), (5, 9), 3, padding=(2, 4)), 2, 1, 2),
    "only padding is read": (windows((1, 1), (1, 1), 1, stride=3, padding=2), 1, 1, 1),
    "groups of four": (windows((6, 19), (3, 3), 7, padding=1), 2, 4, 4),
    "multiplier 8": (windows((11,), (4,), 17, stride=6), 2, 1, 8),
    "three axes": (windows((4, 5, 6), (2, 3, 3), 6, (1, 2, 1), 1, (2, 1, 1)), 2, 3, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_three_maps_equal_laxs(checked, case):
    g, *sizes = CASES[case]
    arrays = operands(g, *sizes)
    assert_close(jax.jit(ours(g, checked))(*arrays), jax.jit(by_lax(g))(*arrays))


def random_windows(rng):
    rank = rng.integers(1, 4)

    def draw(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    while True:
        size, kernel = draw(1, (90, 24, 8)[rank - 1]), draw(1, (17, 6, 3)[rank - 1])
        padding = tuple(zip(draw(-2, 5), draw(-2, 5), strict=True))
        g = Geometry(size, kernel, draw(1, 4), padding, draw(1, 4), int(rng.integers(1, 40)))
        if all(g.out):
            return g


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_follow_the_definition_also_for_nan_and_infinity(checked, seed):
    rng = np.random.default_rng([seed, checked.width])
    g = random_windows(rng)
    x, w, y = operands(g, *rng.choice([1, 1, 2, 3, 5], 3).tolist())
    maps = jax.jit(ours(g, checked))
    assert_close(maps(x, w, y), by_numpy(g, x, w, y))
    for array, value in ((x, np.inf), (x, np.nan), (y, -np.inf)):
        array.flat[rng.integers(array.size)] = value
    with np.errstate(invalid="ignore"):
        assert_close(maps(x, w, y), by_numpy(g, x, w, y))


def test_an_infinite_input_in_the_last_column_gives_no_nan_weight_gradient(checked):
    g = windows((37,), (3,), 2)
    x = np.ones((1, 37, 2), "float32")
    x[0, -1] = np.inf
    found = depthwise.weight_grad(x, jnp.ones((1, 35, 2)), g, checked)
    assert found[:, 0, 0].tolist() == [35, 35, np.inf]


def test_members_are_one_call_for_each_map(checked):
    g = windows((5, 6), (3, 2), 10, stride=(2, 1), padding=1)
    x, w, y = operands(g, 2, 1, 2)
    ws, ys = np.stack([w, -2 * w, w + 1]), np.stack([y, y + 1, 3 * y])
    mapped = jax.jit(jax.vmap(ours(g, checked), (None, 0, 0)))
    assert mapped.lower(x, ws, ys).as_text().count("custom_call @pytreenet_") == 3
    for member, found in enumerate(zip(*mapped(x, ws, ys), strict=True)):
        assert_close(found, by_numpy(g, x, ws[member], ys[member]))


def test_scratch_does_not_grow_with_the_images(compiled):
    g = windows((2000, 2000), (3, 3), 32, padding=12, dilation=12)
    image = jax.ShapeDtypeStruct((4, 2000, 2000, 32), "float32")
    weight_grad = jax.jit(lambda x, y: depthwise.weight_grad(x, y, g, compiled))
    assert weight_grad.lower(image, image).compile().memory_analysis().temp_size_in_bytes < 2**24


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "target", "applies", "wins"),
    [
        (32, 1, 1, AVX2, True, True),
        (32, 8, 8, AVX512, True, True),
        (32, 8, 8, AVX2, True, False),
        (1, 1, 4, AVX512, True, False),
        (32, 1, 17, AVX512, False, False),
    ],
)
def test_it_wins_where_a_vector_holds_several_groups(
    groups, inputs, outputs, target, applies, wins
):
    g = windows((8, 8), (3, 3), groups)
    problem = Problem(g, 2, inputs, outputs, np.dtype("float32"), "cpu", target)
    assert depthwise.applies("forward", problem) == applies
    assert depthwise.wins("forward", problem) == wins
