import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from pytreenet import nn
from pytreenet._base import collect_notes
from pytreenet.nn import functional as F

PROBS = np.array([[0.5, 0.25, 0.125, 0.125], [0.1, 0.2, 0.3, 0.4], [0.7, 0.1, 0.1, 0.1]], "f4")
LOGITS = np.log(PROBS) + np.array([[3], [-2], [0]], "f4")
LABELS = np.array([1, 3, 0])
NLL = -np.log([0.25, 0.4, 0.7])
WEIGHT = np.array([1, 2, 3, 4])
PAIRWISE = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss]
PAIRWISE += [F.binary_cross_entropy_with_logits]


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("reduction, reduce", [("none", np.array), ("mean", np.mean), ("sum", sum)])
def test_cross_entropy_is_the_negative_log_probability_of_the_label(reduction, reduce):
    close(nn.CrossEntropyLoss(reduction=reduction)(LOGITS, LABELS), reduce(NLL))
    close(nn.NLLLoss(reduction=reduction)(np.log(PROBS), LABELS), reduce(NLL))


def test_cross_entropy_gradient_is_softmax_minus_one_hot():
    close(jax.grad(F.cross_entropy)(LOGITS, LABELS), (PROBS - np.eye(4)[LABELS]) / 3)


def test_classes_are_on_axis_one_or_alone():
    close(F.cross_entropy(LOGITS.T[None], LABELS[None], reduction="none"), NLL[None])
    close(F.cross_entropy(LOGITS[0], 1), NLL[0])
    close(jax.vmap(F.cross_entropy)(LOGITS, LABELS), NLL)


def test_weighted_mean_divides_by_the_weights_of_the_labels():
    close(nn.CrossEntropyLoss(WEIGHT)(LOGITS, LABELS), NLL @ [2, 4, 1] / 7)


@pytest.mark.parametrize("ignored", [-100, 2, 255])
def test_an_ignored_label_adds_no_loss_no_count_and_no_gradient(ignored):
    loss = nn.CrossEntropyLoss(ignore_index=ignored)
    value, grad = jax.value_and_grad(loss)(LOGITS, np.array([1, ignored, 0]))
    close(value, NLL[[0, 2]].mean())
    assert_array_equal(grad[1], 0)


def test_a_batch_that_is_all_ignored_has_a_nan_mean_and_a_zero_gradient():
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    value, grad = jax.value_and_grad(loss)(LOGITS, np.full(3, -100))
    assert np.isnan(value)
    assert_array_equal(grad, 0)


def test_smoothing_mixes_the_label_with_the_uniform_distribution():
    mixed = 0.8 * np.eye(4)[LABELS] + 0.05
    expected = -(mixed * np.log(PROBS)).sum() / 3
    close(F.cross_entropy(LOGITS, LABELS, label_smoothing=0.2), expected)
    close(F.cross_entropy(LOGITS, np.eye(4)[LABELS], label_smoothing=0.2), expected)
    close(F.cross_entropy(LOGITS, mixed), expected)


@pytest.mark.parametrize("target", [np.array([2]), np.array([[0.0, 0.0, 1.0]])])
def test_a_class_masked_with_minus_infinity_drops_out(target):
    value, grad = jax.value_and_grad(F.cross_entropy)(jnp.array([[5, -jnp.inf, 5]]), target)
    close(value, math.log(2))
    close(grad, [[0.5, 0, -0.5]])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "u4", "i8"])
def test_labels_may_have_any_integer_dtype(dtype):
    # With 300 classes, an 8-bit count would wrap, and -100 would turn into the label 156.
    labels = np.array([3, 100 if dtype == "i1" else 156], dtype)
    close(jax.jit(F.nll_loss)(-np.tile(np.arange(300.0), (2, 1)), labels), labels.mean())


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_raises_when_visible_and_gives_nan_when_traced(label):
    labels = np.array([1, label, 0])
    with pytest.raises(ValueError, match=f"label {label} is out of range"):
        F.cross_entropy(LOGITS, labels)
    with pytest.raises(ValueError, match="out of range"):
        jax.jit(lambda x: F.nll_loss(x, labels))(LOGITS)
    value, grad = jax.jit(jax.value_and_grad(F.cross_entropy))(LOGITS, labels)
    assert np.isnan(value) and np.isnan(grad[1]).all()


def test_a_traced_check_is_deferred_with_the_array_that_the_caller_passed():
    def run(labels):
        with collect_notes() as notes:
            F.cross_entropy(LOGITS, labels, ignore_index=7)
        [(values, limit)] = notes.checks
        assert values is labels and limit == ("label", 4, 7)

    jax.eval_shape(run, LABELS.astype("u1"))


@pytest.mark.parametrize(
    "target, error, fix",
    [
        (LABELS[:, None], ValueError, r"\(3,\).*got \(3, 1\).*squeeze"),
        (LABELS[:, None] * 1.0, ValueError, "squeeze"),
        (LABELS * 1.0, TypeError, r"astype\(int\)"),
        (LABELS > 0, TypeError, r"astype\(int\)"),
        (np.eye(4, dtype=int)[LABELS], ValueError, "argmax"),
        (LABELS[:1], ValueError, "one label for each"),
    ],
)
def test_misshapen_labels_are_refused_with_the_fix(target, error, fix):
    with pytest.raises(error, match=fix):
        F.cross_entropy(LOGITS, target)


def test_logits_with_the_classes_last_are_refused_with_the_fix():
    with pytest.raises(ValueError, match="moveaxis"):
        F.cross_entropy(np.zeros((2, 5, 7)), np.zeros((2, 5), int))


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="each of 4 classes, got 1"):
        F.cross_entropy(LOGITS, LABELS, np.ones(1))
    for shape in [(3,), (2, 3, 4)]:
        with pytest.raises(ValueError, match="pos_weight that broadcasts"):
            F.binary_cross_entropy_with_logits(LOGITS, PROBS, pos_weight=np.ones(shape))


def test_ignore_index_is_refused_with_probabilities():
    with pytest.raises(ValueError, match="needs integer labels"):
        F.cross_entropy(LOGITS, PROBS, ignore_index=1)


def test_class_weights_are_floating_buffers():
    loss = nn.CrossEntropyLoss(WEIGHT)
    assert [(name, b.dtype) for name, b in loss.named_buffers()] == [("weight", jnp.float32)]
    assert_array_equal(jax.grad(lambda loss: loss(LOGITS, LABELS))(loss).weight, 0)
    assert list(dict(nn.BCEWithLogitsLoss(pos_weight=WEIGHT).named_buffers())) == ["pos_weight"]


def test_binary_cross_entropy_weighs_positives_and_elements():
    p, y = PROBS[:2], np.array([[1, 0, 1, 0], [0, 0.25, 1, 1]])
    loss = nn.BCEWithLogitsLoss(np.array([[2], [3]]), reduction="none", pos_weight=WEIGHT)
    expected = -np.array([[2], [3]]) * (WEIGHT * y * np.log(p) + (1 - y) * np.log(1 - p))
    close(loss(np.log(p / (1 - p)), y), expected)


def test_binary_cross_entropy_is_exact_at_zero_and_at_huge_logits():
    loss = jax.value_and_grad(nn.BCEWithLogitsLoss(reduction="sum"))
    value, grad = loss(jnp.array([200.0, -200.0, 0.0]), np.array([False, False, True]))
    close(value, 200 + math.log(2))
    close(grad, [1, 0, -0.5])


@pytest.mark.parametrize(
    "cls, options, values, slopes",
    [
        (nn.MSELoss, {}, [9, 0, 1, 4], [-6, 0, 2, 4]),
        (nn.L1Loss, {}, [3, 0, 1, 2], [-1, 0, 1, 1]),
        (nn.SmoothL1Loss, {"beta": 2}, [2, 0, 0.25, 1], [-1, 0, 0.5, 1]),
        (nn.SmoothL1Loss, {"beta": 0}, [3, 0, 1, 2], [-1, 0, 1, 1]),
        (nn.HuberLoss, {"delta": 2}, [4, 0, 0.5, 2], [-2, 0, 1, 2]),
    ],
)
def test_regression_losses_follow_their_formulas(cls, options, values, slopes):
    x, y = jnp.array([-2.0, 1, 2, 3]), np.ones(4)
    close(cls(reduction="none", **options)(x, y), values)
    close(jax.grad(cls(**options))(x, y), np.divide(slopes, 4))


def test_unsigned_and_complex_errors_keep_their_size():
    close(F.l1_loss(np.array([1], "u1"), np.array([3], "u1")), 2)
    close(F.mse_loss(np.array([3 + 4j]), np.zeros(1)), 25)


@pytest.mark.parametrize("loss", PAIRWISE)
def test_a_target_that_would_broadcast_is_refused(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\), got \(3,\).*reshape"):
        loss(np.zeros((3, 1)), np.zeros(3))


@pytest.mark.parametrize("loss", [*PAIRWISE, F.cross_entropy])
def test_half_precision_inputs_are_summed_in_float32(loss):
    x, y = np.full((100, 2), 3000, "f2") * np.array([1, -1], "f2"), np.full((100, 2), 0.5, "f2")
    total = loss(x, y, reduction="sum")
    assert total.dtype == jnp.float32 and np.finfo("f2").max < total < np.inf


def test_cross_entropy_takes_a_batch_sharded_over_explicit_axes():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        x, y = jax.device_put((LOGITS[:2], LABELS[:2]), P("data"))
        value, grad = jax.jit(jax.value_and_grad(F.cross_entropy))(x, y, WEIGHT)
    close(value, NLL[:2] @ [2, 4] / 6)
    close(grad, (PROBS - np.eye(4)[LABELS])[:2] * [[2 / 6], [4 / 6]])


@pytest.mark.parametrize(
    "cls, options, error",
    [
        (nn.MSELoss, {"reduction": "average"}, ValueError),
        (nn.MSELoss, {"size_average": "sum"}, TypeError),
        (nn.CrossEntropyLoss, {"label_smoothing": 1.5}, ValueError),
        (nn.CrossEntropyLoss, {"ignore_index": 0.5}, TypeError),
        (nn.NLLLoss, {"weight": np.ones((2, 2))}, ValueError),
        (nn.SmoothL1Loss, {"beta": -1}, ValueError),
        (nn.HuberLoss, {"delta": 0}, ValueError),
    ],
)
def test_an_impossible_argument_fails_at_construction(cls, options, error):
    with pytest.raises(error, match=next(iter(options))):
        cls(**options)
