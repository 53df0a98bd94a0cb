import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet import nn
from pytreenet.nn import functional as F

# These are not normalised, so the gradient must be right without a softmax to pass through.
SCORES = np.random.default_rng(0).standard_normal((4, 4, 3), np.float32)
SCORES[1, 0, 0] = -np.inf
TARGETS = np.array([[0, 0], [1, -100], [7, 7], [1, 0]])
FRAMES, LENGTHS, BLANK = np.array([4, 3, 2, 4]), np.array([2, 1, 0, 2]), 2


def over_all_paths(scores, labels):
    """The loss of one example and its gradient, by listing every path."""
    total, through = 0.0, np.zeros(scores.shape)
    for path in itertools.product(range(3), repeat=len(scores)):
        if [c for c, _ in itertools.groupby(path) if c != BLANK] == list(labels):
            steps = range(len(scores)), path
            total += np.exp(scores[steps].sum())
            through[steps] += np.exp(scores[steps].sum())
    return -np.log(total), -through / total


@jax.jit(static_argnames="zero_infinity")
def losses_and_gradient(scores, targets, frames, lengths, zero_infinity=False):
    loss = nn.CTCLoss(BLANK, "none", zero_infinity)
    losses, pull_back = jax.vjp(lambda x: loss(x, targets, frames, lengths), scores)
    return losses, pull_back(jnp.ones_like(losses))[0]


@pytest.mark.parametrize("targets", [TARGETS, np.array([0, 0, 1, 1, 0])], ids=["padded", "joined"])
def test_the_loss_and_its_gradient_are_those_of_all_paths(targets):
    scores = SCORES.copy()
    scores[3, 1] = np.nan  # This step is past the example's length.
    losses, gradient = losses_and_gradient(scores, targets, FRAMES, LENGTHS)
    for example, (frames, length) in enumerate(zip(FRAMES, LENGTHS, strict=True)):
        loss, slopes = over_all_paths(SCORES[:frames, example], TARGETS[example, :length])
        assert_allclose(losses[example], loss, rtol=1e-5)
        assert_allclose(gradient[:frames, example], slopes, atol=1e-5)
        assert_array_equal(gradient[frames:, example], 0)


@pytest.mark.parametrize("zero_infinity, expected", [(False, np.inf), (True, 0)])
def test_a_target_that_no_path_spells_leaves_the_other_examples_alone(zero_infinity, expected):
    frames = np.array([2, 3, 2, 4])  # A repeated label needs three steps.
    options = {"zero_infinity": True} if zero_infinity else {}
    losses, gradient = losses_and_gradient(SCORES, TARGETS, frames, LENGTHS, **options)
    usual = losses_and_gradient(SCORES, TARGETS, FRAMES, LENGTHS)
    assert losses[0] == expected and not np.any(gradient[:, 0])
    assert_allclose(losses[1:], usual[0][1:], rtol=1e-6)
    assert_allclose(gradient[:, 1:], usual[1][:, 1:], atol=1e-6)


def test_the_mean_divides_each_loss_by_its_targets_length():
    mean = jax.jit(lambda x: F.ctc_loss(x, TARGETS, FRAMES, LENGTHS, BLANK))(SCORES)
    losses = losses_and_gradient(SCORES, TARGETS, FRAMES, LENGTHS)[0]
    assert_allclose(mean, np.mean(np.asarray(losses) / [2, 1, 1, 2]), rtol=1e-5)


@pytest.mark.parametrize(
    "place, value, message",
    [
        (0, 3, "targets holds 3"),
        (0, BLANK, "not the blank"),
        (1, 5, "input_lengths holds 5.*from 0 to 4"),
        (2, 3, "target_lengths holds 3.*from 0 to 2"),
        (2, -1, "target_lengths holds -1"),
    ],
)
def test_a_bad_label_or_length_raises_when_known_and_gives_nan_when_traced(place, value, message):
    given = [TARGETS.copy(), FRAMES.copy(), LENGTHS.copy()]
    given[place][0] = value
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: F.ctc_loss(x, *given, BLANK), SCORES)
    losses, _ = losses_and_gradient(SCORES, *given, zero_infinity=True)
    assert np.isnan(losses).tolist() == [True, False, False, False]


def test_inputs_of_the_wrong_layout_are_refused():
    with pytest.raises(ValueError, match="time first"):
        F.ctc_loss(np.zeros((4, 9, 3)), TARGETS, FRAMES, LENGTHS)
    with pytest.raises(ValueError, match="add up to 5, but targets has 8"):
        F.ctc_loss(SCORES, TARGETS.ravel(), FRAMES, LENGTHS)


def test_the_batch_and_the_time_may_be_symbols():
    shapes = "time, batch, 3", "batch, labels", "batch", "batch"
    arrays = tuple(map(jax.numpy.asarray, (SCORES, TARGETS, FRAMES, LENGTHS)))
    specs = jax.export.symbolic_args_specs(arrays, shapes)
    assert jax.export.export(jax.jit(F.ctc_loss))(*specs).out_avals[0].shape == ()
