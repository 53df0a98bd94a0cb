"""What PyTorch's own samples do not reach, and the list of what we leave out."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from pytreenet import nn
from pytreenet.nn import functional as F

from .samples import Call, compare, translated
from .test_layer_samples import Sample, check

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"


def test_every_public_name_is_ours_or_in_the_table_of_what_is_left_out():
    def is_from_torch_nn(value):  # `torch.nn.functional` also shows what it imports for itself.
        home = getattr(value, "__module__", None) or ""
        return inspect.isroutine(value) and home in ("torch.nn.functional", "torch._C._nn", "torch")

    classes = {name for name, value in vars(torch.nn).items() if inspect.isclass(value)}
    functions = {name for name, x in vars(torch.nn.functional).items() if is_from_torch_nn(x)}
    assert "Linear" in classes and {"relu", "linear", "conv2d"} <= functions
    missing = (classes - {*nn.__all__}) | {f"F.{name}" for name in functions - {*F.__all__}}
    table = PAGE.read_text().partition("\n## What is left out\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)\|", table, re.MULTILINE))
    listed = set(re.findall(r"`([\w.]+)`", first_cells))
    assert {name for name in missing if not name.removeprefix("F.").startswith("_")} == listed


def floats(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_()


IDS = torch.tensor([[1, 4, 1], [0, 2, 1]])
LAYERS = [
    ("AdaptiveLogSoftmaxWithLoss", (8, 5, [1, 3], 2.0, True), [floats(3, 8), IDS[0]]),
    ("Embedding", (5, 3, 2, 1.0, 1.5, True), [IDS]),
    ("EmbeddingBag", (5, 3, 1.0, 2.0, False, "max"), [IDS.ravel(), torch.tensor([0, 0, 4])]),
    ("LazyBatchNorm2d", (), [floats(2, 3, 4, 2)]),
    ("LazyInstanceNorm1d", (), [floats(2, 3, 4)]),
    ("SyncBatchNorm", (3,), [floats(2, 3, 4)]),
    ("PairwiseDistance", (3, 0.1, True), [floats(2, 4), floats(4)]),
    ("CosineSimilarity", (0,), [floats(2, 4), floats(2, 1)]),
    ("TripletMarginLoss", (2, 1, 0.1, True, False), [floats(3, 4), floats(1, 4), floats(3, 1)]),
    ("KLDivLoss", (None, None, "batchmean"), [floats(2, 4), floats(2, 4).exp()]),
]


@pytest.mark.parametrize("name, arguments, inputs", LAYERS, ids=[each[0] for each in LAYERS])
def test_a_layer_with_no_samples_agrees_in_training(name, arguments, inputs):
    torch.manual_seed(0)
    assert check(name, Sample(Call(arguments, {}), Call(inputs, {}), True)) == "passed"


def attention(**options):
    x, memory = floats(3, 2, 4), floats(5, 2, 4)
    weights = floats(12, 4), floats(12), None, None, True, 0.0, floats(4, 4), floats(4)
    return "multi_head_attention_forward", [x, memory, memory, 4, 2, *weights], options


WEIGHTED = [floats(2, 3), floats(3, 2).T + 1], {"weight": floats(2, 3).exp()}
TIES = torch.tensor([1.0, 1.0]).requires_grad_(), torch.ones(2), torch.tensor([1.0, -1.0])
FUNCTIONS = [
    attention(static_k=floats(4, 6, 2), static_v=floats(4, 6, 2) + 1),
    attention(static_v=floats(4, 5, 2), average_attn_weights=False),
    *((name, *WEIGHTED) for name in ("mse_loss", "l1_loss", "huber_loss")),
    ("margin_ranking_loss", TIES, {}),
    ("binary_cross_entropy", [torch.tensor([0.0, 1.0, 1.0]).requires_grad_(), IDS[1] % 2.0], {}),
    ("conv_tbc", [floats(5, 2, 3), floats(2, 3, 4), floats(4), 1], {}),
]


@pytest.mark.parametrize("name, args, kwargs", FUNCTIONS, ids=[each[0] for each in FUNCTIONS])
def test_a_call_with_no_samples_agrees(name, args, kwargs):
    def ours(_, *args, **kwargs):
        return None, getattr(F, name)(*args, **kwargs)

    assert compare(getattr(torch.nn.functional, name), ours, Call(args, kwargs)) == "passed"


@pytest.mark.parametrize("name", ["alpha_dropout", "feature_alpha_dropout"])
def test_alpha_dropout_gives_the_same_two_values(name):
    x = torch.full((8, 8, 2), 0.7)
    torch.manual_seed(0)
    wanted = getattr(torch.nn.functional, name)(x, 0.3, True).unique()
    ours = getattr(F, name)(translated(x), 0.3, True, rng=0)
    assert sorted(set(ours.ravel().tolist())) == pytest.approx(wanted.tolist(), abs=1e-5)
