"""The rarer losses: their values, their refusals, and how they combine over batches."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

LOG2 = math.log(2)
SCORES = np.float32([[2, 1.5, 0, 3], [0, 1, 2, 4]])
ORIGIN, FAR, NEAR = np.float32([[[0, 0]], [[3, 4]], [[3, 3]]])

# Each has a loss, its inputs, its options, and the separate losses as worked out from its formula.
FORMULAS = [
    (F.binary_cross_entropy, ([0.5, 0.0], [1.0, 1.0], [2.0, 1.0]), {}, [2 * LOG2, 100]),
    (F.soft_margin_loss, ([0.0, 200.0], [1.0, -1.0]), {}, [LOG2, 200]),
    (F.multilabel_soft_margin_loss, ([[0.0, 90.0]], [[1.0, 0.0]]), {}, [45 + LOG2 / 2]),
    (F.kl_div, ([-2 * LOG2, -np.inf], [0.5, 0.0]), {}, [LOG2 / 2, 0]),
    (F.kl_div, ([-2 * LOG2, -1.0], [-LOG2, -np.inf]), {"log_target": True}, [LOG2 / 2, 0]),
    (F.poisson_nll_loss, ([LOG2], [3.0]), {}, [2 - 3 * LOG2]),
    (F.poisson_nll_loss, ([1.0, 1.0], [0, 2]), {"log_input": False, "full": True}, [1, 1.651806]),
    (F.gaussian_nll_loss, ([[1.0, 3.0]], [[1.0, 1.0]], [4.0]), {}, [[LOG2, LOG2 + 0.5]]),
    (F.multi_margin_loss, (SCORES, [0, 3]), {"p": 2, "weight": [2, 1, 1, 1]}, [4.25 / 2, 0]),
    (F.multilabel_margin_loss, (SCORES, [[0, 0, -1, 3], [1, 3, -1, 0]]), {}, [5 / 4, 2 / 4]),
    (F.margin_ranking_loss, ([2.0, 2.0], [1.0, 0.0], [1, -1]), {"margin": 1.5}, [0.5, 3.5]),
    (F.hinge_embedding_loss, ([0.5, 0.5, 3.0], [1, -1, -1]), {"margin": 2}, [0.5, 1.5, 0]),
    (F.cosine_embedding_loss, ([[1.0, 0.0]] * 2, FAR, [1, -1]), {"margin": 0.5}, [0.4, 0.1]),
    (F.triplet_margin_loss, (ORIGIN, FAR, -NEAR), {"p": 1, "eps": 0}, [2]),
    (F.triplet_margin_with_distance_loss, (ORIGIN, FAR, NEAR), {"swap": True}, [5]),
    (F.mse_loss, ([1.0, 3.0], [0.0, 0.0]), {"weight": [2, 3]}, [2, 27]),
    (F.huber_loss, ([1.0, 3.0], [0.0, 0.0]), {"weight": [2, 3]}, [1, 7.5]),
]


@pytest.mark.parametrize("loss, inputs, options, expected", FORMULAS)
def test_a_loss_follows_its_formula_and_has_a_finite_gradient(loss, inputs, options, expected):
    def separate(x, *others):
        return loss(x, *others, reduction="none", **options)

    gradient = jax.grad(lambda *arrays: separate(*arrays).sum())
    arrays = [np.array(each) for each in inputs]
    values, slopes = jax.jit(lambda *arrays: (separate(*arrays), gradient(*arrays)))(*arrays)
    assert_allclose(values, expected, rtol=1e-5, atol=1e-6)
    assert np.isfinite(slopes).all() and np.any(slopes)


def test_the_means_that_do_not_divide_by_the_number_of_losses():
    x, zeros, weight = np.float32([[1, 3]]), np.zeros((1, 2)), np.float32([[3, 1]])
    assert F.mse_loss(x, zeros, weight=weight) == 3
    assert F.l1_loss(x, zeros, weight=weight) == 1.5
    assert nn.KLDivLoss(reduction="batchmean")(-x, zeros + 1) == 4


def test_a_variance_below_eps_is_raised_and_keeps_its_gradient():
    loss = jax.value_and_grad(lambda var: F.gaussian_nll_loss(1.0, 0.0, var, eps=0.5))
    assert_allclose(jax.jit(loss)(0.0), [1 - LOG2 / 2, -1], rtol=1e-6)


@pytest.mark.parametrize(
    "flags, reduction",
    [((False, None), "sum"), ((True, True), "mean"), ((None, False), "none"), ((0, 0), "none")],
)
def test_the_older_flags_stand_for_a_reduction(flags, reduction):
    assert nn.L1Loss(*flags).reduction == reduction
    assert nn.CrossEntropyLoss(None, flags[0], 3, flags[1]).reduction == reduction
    assert_allclose(F.l1_loss(FAR, ORIGIN, *flags), F.l1_loss(FAR, ORIGIN, reduction=reduction))


BAD_VALUES = [
    (F.binary_cross_entropy, ([1.5], [1.0]), "holds 1.5.*with_logits"),
    (F.binary_cross_entropy, ([0.5], [-1.0]), "target holds -1"),
    (F.kl_div, ([-1.0], [-1.0]), "log_target=True"),
    (F.gaussian_nll_loss, ([0.0], [0.0], [-2.0]), "var holds -2"),
    (F.multi_margin_loss, (SCORES, [0, 4]), "label 4 is out of range"),
    (F.multilabel_margin_loss, (SCORES[0], [0, -2, 0, 0]), "label -2 is out of range"),
    (F.hinge_embedding_loss, ([1.0, 1.0], [1, 0]), r"2 \* target - 1"),
    (F.cosine_embedding_loss, (FAR, NEAR, [0]), r"2 \* target - 1"),
]


@pytest.mark.parametrize("loss, inputs, message", BAD_VALUES)
def test_a_bad_value_raises_when_known_and_gives_nan_when_traced(loss, inputs, message):
    arrays = [np.array(each) for each in inputs]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: loss(*arrays))
    assert np.isnan(jax.jit(loss)(*arrays))


COLUMN, ROW = np.ones((3, 1)), np.ones(3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: F.kl_div(COLUMN, ROW), r"input \(3, 1\), target \(3,\)"),
        (lambda: F.poisson_nll_loss(COLUMN, ROW), "one shape"),
        (lambda: F.margin_ranking_loss(COLUMN, COLUMN, ROW), "one shape"),
        (lambda: F.gaussian_nll_loss(ROW, ROW, COLUMN), "var of shape"),
        (lambda: F.cosine_embedding_loss(SCORES, SCORES, COLUMN[:2]), r"shape \(batch,\)"),
        (lambda: F.triplet_margin_loss(SCORES, SCORES, SCORES[0]), "equally many axes"),
        (lambda: F.multilabel_margin_loss(SCORES, SCORES), "multilabel_soft_margin_loss"),
        (lambda: F.mse_loss(ROW, ROW, weight=COLUMN), "weight of the input's shape"),
        (lambda: F.mse_loss(ROW, ROW, "sum"), "reduction='sum'"),
        (lambda: nn.BCELoss(reduce=False, reduction="sum"), "Pass only reduction"),
        (lambda: nn.MSELoss(reduction="batchmean"), "reduction must be one of"),
        (lambda: nn.MultiMarginLoss(3), "p must be 1 or 2"),
        (lambda: nn.TripletMarginLoss(0), "margin must be above 0"),
    ],
)
def test_a_bad_argument_or_shape_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)


GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.standard_normal((2, 7, 4), np.float32)
LABELS = np.array([0, 3, 1, -100, 2, -100, -100])
CHUNKS = nn.LinearCrossEntropyOptions(batch_chunk_size=2)


def ctc_of_two_steps(output, y, **options):
    log_probs = jax.nn.log_softmax(jnp.stack([output, -output]))
    return F.ctc_loss(log_probs, y[:, None], jnp.full_like(y, 2), (y > 0) * 1, **options)


OVER_BATCHES = [
    (lambda x, y: F.mse_loss(x, y, weight=y**2), Y),
    (ctc_of_two_steps, LABELS),
    (nn.KLDivLoss(reduction="batchmean"), abs(Y)),
    (lambda x, y: F.linear_cross_entropy(x, X[:4], y, weight=Y[0] ** 2, options=CHUNKS), LABELS),
    (nn.MultiMarginLoss(weight=Y[0] ** 2), LABELS % 4),
    (nn.PoissonNLLLoss(size_average=False), abs(Y)),
    (lambda x, y: ctc_of_two_steps(x, y, reduction="sum"), LABELS),
    (lambda x, y: F.l1_loss(x, y, weight=y**2), Y),
    (lambda x, y: F.gaussian_nll_loss(x, y, x**2, reduction="sum"), Y),
    (lambda x, y: F.binary_cross_entropy(jax.nn.sigmoid(x), y), Y > 0),
    (nn.MultiLabelMarginLoss(reduction="sum"), GENERATOR.integers(-1, 4, (7, 4))),
    (nn.MultiLabelSoftMarginLoss(), Y > 0),
    (nn.HingeEmbeddingLoss(), np.sign(Y)),
    (lambda x, y: F.triplet_margin_loss(x, y, -y, reduction="sum"), Y),
]


@pytest.mark.sampled
@pytest.mark.parametrize("loss, target", OVER_BATCHES)
def test_uneven_batches_give_the_loss_of_the_whole_data(loss, target):
    model = nn.Linear(4, 4).with_arrays({"weight": Y[:4], "bias": Y[4]})
    trainer = ptn.Trainer(model, optax.sgd(0.1), loss=loss)
    whole = jax.jit(lambda: loss(model(X), target))()
    assert_allclose(trainer.evaluate((X, target), batch_size=3)["loss"], whole, rtol=1e-5)
