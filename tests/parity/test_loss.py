import numpy as np
import pytest
import torch

from pytreenet import nn

from .several_inputs import same_call, tensors

WEIGHT = np.array([0.5, 2, 1, 3, 0.1], "f4")
pytestmark = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def same_loss(name, *inputs, **options):
    theirs = getattr(torch.nn, name)(**tensors(options))
    ours = getattr(nn, name)(**options).load_state_dict(theirs.state_dict())
    same_call(ours, theirs, *inputs)


@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 5, 2, 4)], ids=str)
@pytest.mark.parametrize(
    "name, options",
    [
        ("CrossEntropyLoss", {}),
        ("CrossEntropyLoss", {"weight": WEIGHT, "ignore_index": 2}),
        ("CrossEntropyLoss", {"label_smoothing": 0.2}),
        ("CrossEntropyLoss", {"weight": WEIGHT, "ignore_index": -1, "label_smoothing": 0.2}),
        ("NLLLoss", {"weight": WEIGHT, "ignore_index": 0}),
    ],
)
def test_losses_on_labels_match(normal, name, options, shape, reduction):
    labels = np.array(3)
    if len(shape) > 1:
        labels = np.random.default_rng(0).integers(0, 5, shape[:1] + shape[2:])
        labels.flat[1::3] = options.get("ignore_index", -100)
    same_loss(name, 3 * normal(*shape), labels, reduction=reduction, **options)


@pytest.mark.parametrize("shape", [(5,), (3, 5, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.3}])
def test_cross_entropy_on_probabilities_matches(normal, shape, options, reduction):
    target = abs(normal(*shape)).clip(0.3) - np.float32(0.3)
    same_loss("CrossEntropyLoss", normal(*shape), target, reduction=reduction, **options)


def test_cross_entropy_with_masked_classes_matches(normal, reduction):
    logits = normal(3, 5)
    logits[:, 1] = -np.inf
    same_loss("CrossEntropyLoss", logits, np.array([0, -100, 4]), reduction=reduction)


@pytest.mark.parametrize(
    "options", [{}, {"pos_weight": WEIGHT}, {"weight": WEIGHT[:3, None], "pos_weight": WEIGHT[:1]}]
)
def test_binary_cross_entropy_matches(normal, options, reduction):
    target = normal(3, 5).clip(0, 1)
    same_loss("BCEWithLogitsLoss", 10 * normal(3, 5), target, reduction=reduction, **options)


@pytest.mark.parametrize(
    "name, options",
    [
        ("MSELoss", {}),
        ("L1Loss", {}),
        ("SmoothL1Loss", {}),
        ("SmoothL1Loss", {"beta": 0.4}),
        ("SmoothL1Loss", {"beta": 0.0}),
        ("HuberLoss", {}),
        ("HuberLoss", {"delta": 1.7}),
    ],
)
def test_regression_losses_match(normal, name, options, reduction):
    x, y = normal(4, 5), normal(4, 5)
    x[0, :2], y[0, :2] = [0, 1], 0
    same_loss(name, x, y, reduction=reduction, **options)
