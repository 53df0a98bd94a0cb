"""Rotary embeddings, beside a product of complex numbers in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import nn

X = np.random.default_rng(0).standard_normal((2, 3, 5, 8), np.float32)
POSITIONS = np.array([[0, 1, 2, 3, 4], [40, 7, 7, 100, -3]])
FREQUENCIES = np.array([1, 0.1, 0.01, 0.001])  # for a size of 8 and a base of 10,000
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 128,
}

run = jax.jit(nn.RotaryEmbedding.__call__)


def rotated(x, positions, frequencies=FREQUENCIES):
    angles = np.asarray(positions)[..., None, :, None] * frequencies
    z = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    return np.concatenate([z.real, z.imag], -1)


@pytest.mark.parametrize("positions", [None, POSITIONS, POSITIONS[1], POSITIONS[:1].astype("u1")])
def test_each_pair_turns_by_its_position_times_its_frequency(positions):
    expected = rotated(X, range(5) if positions is None else positions)
    np.testing.assert_allclose(run(nn.RotaryEmbedding(8), X, positions), expected, atol=1e-5)


def test_the_base_sets_the_frequencies():
    expected = rotated(X, POSITIONS, np.array([1, 1 / 2, 1 / 4, 1 / 8]))
    np.testing.assert_allclose(run(nn.RotaryEmbedding(8, 16), X, POSITIONS), expected, atol=1e-5)


def test_interleaved_pairs_are_neighbours():
    halves = [0, 2, 4, 6, 1, 3, 5, 7]
    y = np.asarray(run(nn.RotaryEmbedding(8, interleaved=True), X, POSITIONS))
    np.testing.assert_allclose(y[..., halves], rotated(X[..., halves], POSITIONS), atol=1e-5)


def test_linear_scaling_shrinks_the_positions():
    rope = nn.RotaryEmbedding(8, scaling={"rope_type": "linear", "factor": 2.5})
    np.testing.assert_allclose(run(rope, X, POSITIONS), rotated(X, POSITIONS / 2.5), atol=1e-5)


def test_llama3_scaling_keeps_fast_pairs_slows_slow_ones_and_mixes_between():
    # In 128 positions, the four pairs turn about 20, 2, 0.2 and 0.02 times.
    kept = (12.8 / (2 * math.pi) - 1) / (4 - 1)
    frequencies = FREQUENCIES * [1, kept + (1 - kept) / 8, 1 / 8, 1 / 8]
    y = run(nn.RotaryEmbedding(8, scaling=LLAMA3), X, POSITIONS)
    np.testing.assert_allclose(y, rotated(X, POSITIONS, frequencies), atol=1e-5)


def test_the_gradient_is_the_opposite_rotation():
    gradient = jax.jit(jax.grad(lambda x: (nn.RotaryEmbedding(8)(x, POSITIONS) * X).sum()))(X)
    np.testing.assert_allclose(gradient, rotated(X, -POSITIONS), atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_input_has_wide_angles(dtype):
    x, positions = X.astype(dtype), POSITIONS + 3001  # Neither type has every integer up there.
    y = run(nn.RotaryEmbedding(8), x, positions)
    assert y.dtype == dtype
    expected = rotated(x.astype("float32"), positions)
    np.testing.assert_allclose(np.asarray(y, "float32"), expected, atol=1e-3, rtol=2**-8)


def test_more_layers_compute_no_more_cosines():
    def cosines(layers):
        def rotate(x, weight, positions):
            for _ in range(layers):
                x = nn.RotaryEmbedding(8)(x, positions) @ weight
            return x

        program = jax.jit(rotate).lower(X, np.eye(8, dtype="float32"), POSITIONS).compile()
        return [line for line in program.as_text().splitlines() if " cosine(" in line]

    few, many = cosines(1), cosines(4)
    assert len(many) == len(few) > 0
    assert not any("[2,3," in line for line in many)  # None has the axis of heads.


def test_it_has_no_arrays_and_equal_scalings_give_equal_layers():
    scaling = dict(LLAMA3)
    rope = nn.RotaryEmbedding(8, scaling=scaling)
    scaling["factor"] = 2
    twin = nn.RotaryEmbedding(8, 10000, scaling=dict(reversed(LLAMA3.items())) | {"factor": 8.0})
    assert not jax.tree.leaves(rope.init(0))
    assert jax.tree.structure(rope) == jax.tree.structure(twin)


def test_the_batch_and_the_time_may_be_symbols():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, t, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: nn.RotaryEmbedding(8)(x)))(spec)
    np.testing.assert_allclose(exported.call(X), rotated(X, range(5)), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"head_dim": 7}, ValueError, "head_dim must be even"),
        ({"base": 0}, ValueError, "base must be positive"),
        ({"scaling": "linear"}, TypeError, "scaling must be a dict"),
        ({"scaling": {"rope_type": "yarn"}}, ValueError, "rope_type must be one of"),
        ({"scaling": {"rope_type": "linear"}}, ValueError, r"takes exactly \['factor'\]"),
        ({"scaling": LLAMA3 | {"beta": 1}}, ValueError, "but got .*'beta'"),
        ({"scaling": LLAMA3 | {"factor": math.inf}}, ValueError, "factor must be positive"),
        ({"scaling": LLAMA3 | {"low_freq_factor": 4}}, ValueError, "must be above low_freq"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        nn.RotaryEmbedding(**{"head_dim": 8} | options)


@pytest.mark.parametrize(
    ("x", "positions", "error", "message"),
    [
        (X[..., :6], None, ValueError, r"\(\.\.\., heads, time, 8\)"),
        (X[0, 0], None, ValueError, r"\(\.\.\., heads, time, 8\)"),
        (X.astype(int), None, TypeError, "floating"),
        (X, POSITIONS / 2, TypeError, "must hold integers"),
        (X, 3, ValueError, r"positions of shape \(5,\) or \(2, 5\)"),
        (X, POSITIONS[:, :1], ValueError, "Expected positions"),
        (X, POSITIONS[:, None], ValueError, "Expected positions"),
        (X[0], POSITIONS, ValueError, r"positions of shape \(5,\) for"),
    ],
)
def test_a_bad_input_is_refused(x, positions, error, message):
    with pytest.raises(error, match=message):
        nn.RotaryEmbedding(8)(x, positions)
