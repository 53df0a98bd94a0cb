import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pytreenet import nn
from pytreenet.nn import functional as F

GENERATOR = np.random.default_rng(0)
X, MATRIX = GENERATOR.standard_normal((2, 5, 4), np.float32)
LABELS = np.array([0, 4, 2, 3, 1])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize("options", [None, nn.LinearCrossEntropyOptions(batch_chunk_size=2)])
def test_chunks_give_the_loss_and_the_gradient_of_the_whole_batch(options):
    layer = nn.LinearCrossEntropyLoss(4, 5, ignore_index=2, options=options)
    layer, kept = layer.with_arrays({"linear.weight": MATRIX}), LABELS != 2
    loss, gradient = jax.jit(jax.value_and_grad(lambda layer: layer(X, LABELS)))(layer)
    probs = softmax(X @ MATRIX.T)
    assert_allclose(loss, -np.log(probs[range(5), LABELS])[kept].mean(), rtol=1e-5)
    slopes = (probs - np.eye(5)[LABELS])[kept].T @ X[kept] / 4
    assert_allclose(gradient.linear.weight, slopes, atol=1e-5)


def test_with_chunks_the_gradient_never_holds_all_logits():
    def scratch_bytes(options):
        def loss(x, matrix):
            return F.linear_cross_entropy(x, matrix, np.zeros(512, int), options=options)

        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(np.ones((512, 8)), np.ones((1024, 8)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    all_logits = 512 * 1024 * 4
    assert scratch_bytes(nn.LinearCrossEntropyOptions()) < all_logits / 4
    assert scratch_bytes(None) >= all_logits


def test_the_adaptive_softmax_shares_a_clusters_probability_among_its_classes():
    layer = nn.AdaptiveLogSoftmaxWithLoss(4, 5, [1, 3], 2.0)
    arrays = {
        name: GENERATOR.standard_normal(x.shape, np.float32) for name, x in layer.named_parameters()
    }
    layer, head = layer.with_arrays(arrays), softmax(X @ arrays["head.weight"].T)
    parts = [head[:, :1]]
    for index in range(2):
        first, second = (arrays[f"tail.{index}.{place}.weight"] for place in range(2))
        parts.append(head[:, 1 + index, None] * softmax(X @ first.T @ second.T))
    expected = np.log(np.hstack(parts))

    run = jax.jit(lambda y: (layer(X, y), layer.log_prob(X), layer.predict(X)))
    result, log_probs, predicted = run(LABELS)
    assert_allclose(log_probs, expected, atol=1e-5)
    assert_allclose(result.output, expected[range(5), LABELS], atol=1e-5)
    assert_allclose(result.loss, -expected[range(5), LABELS].mean(), atol=1e-5)
    assert predicted.tolist() == expected.argmax(1).tolist()
    assert np.isnan(run(LABELS + 1)[0].loss)
    with pytest.raises(ValueError, match="label 5 is out of range"):
        jax.eval_shape(lambda: layer(X, LABELS + 1))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nn.AdaptiveLogSoftmaxWithLoss(4, 5, [3, 2]), "increasing"),
        (lambda: nn.AdaptiveLogSoftmaxWithLoss(4, 5, [5]), "below n_classes"),
        (lambda: nn.LinearCrossEntropyOptions(chunking_method="half"), "chunking_method"),
        (lambda: nn.LinearCrossEntropyLoss(4, 5, options=2), "LinearCrossEntropyOptions"),
        (lambda: nn.LinearCrossEntropyLoss(4, 5)(X, LABELS), "init"),
        (lambda: F.linear_cross_entropy(X[None], MATRIX, LABELS[None]), "For a sequence"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
