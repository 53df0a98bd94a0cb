"""Tensors and DataLoaders, in the forms that PyTorch users have, against PyTorch's own step."""

import copy

import numpy as np
import optax
import pytest
import torch
from torch.utils.data import DataLoader

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

torch.manual_seed(0)
THEIRS = torch.nn.Linear(3, 2)
LINEAR = nn.Linear(3, 2).load_state_dict(THEIRS.state_dict())
CLASSIFIER = ptn.Trainer(LINEAR, optax.sgd(0.1), loss=F.cross_entropy)
XS, YS = torch.randint(0, 9, (5, 3)).float(), torch.tensor([0, 1, 1, 0, 1])
LOGITS = THEIRS(XS).detach()
LOSS = torch.nn.functional.cross_entropy(LOGITS, YS)


def weight_after_an_epoch(batch_size):
    model = copy.deepcopy(THEIRS)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for xs, ys in zip(XS.split(batch_size), YS.split(batch_size), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(xs), ys).backward()
        optimizer.step()
    return model.weight.detach()


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-5, atol=1e-5)


TENSORS = {
    "float64": (XS.double(), YS),
    "bfloat16": (XS.bfloat16(), YS),
    "uint8": (XS.byte(), YS.byte()),
    "in a graph": (XS.clone().requires_grad_() * 1, YS),
    "transposed": (XS.T.contiguous().T, YS),
}


@pytest.mark.parametrize("form", TENSORS)
def test_tensors_train_and_predict_as_in_pytorch(form):
    xs, ys = TENSORS[form]
    close(CLASSIFIER.fit((xs, ys))[0].model.weight, weight_after_an_epoch(5))
    close(CLASSIFIER.step(xs, ys)[0].model.weight, weight_after_an_epoch(5))
    close(CLASSIFIER.evaluate((xs, ys))["loss"], LOSS)
    close(CLASSIFIER.predict(xs), LOGITS)


def test_a_dataloader_of_numpy_rows_and_python_labels_trains_as_in_pytorch():
    loader = DataLoader(list(zip(XS.double().numpy(), YS.tolist(), strict=True)), 3)
    close(CLASSIFIER.fit(loader)[0].model.weight, weight_after_an_epoch(3))
    close(CLASSIFIER.evaluate(loader)["loss"], LOSS)
    close(CLASSIFIER.predict(loader), LOGITS)
    close(CLASSIFIER.predict(DataLoader(XS, 3)), LOGITS)


def test_a_dataloader_of_dicts_reaches_an_objective():
    trainer = ptn.Trainer(
        LINEAR, optax.sgd(0.1), objective=lambda m, b: F.cross_entropy(m(b["x"]), b["y"])
    )
    rows = [{"x": x, "y": y} for x, y in zip(XS, YS, strict=True)]
    close(trainer.fit(DataLoader(rows, 3))[0].model.weight, weight_after_an_epoch(3))
    with pytest.raises(TypeError, match=r"batch 0\['file'\] holds text"):
        _ = trainer.fit(DataLoader([row | {"file": "a.png"} for row in rows], 3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((XS, YS[:, None]), "squeeze"),
        ((XS, YS.float()), "must be integers"),
        ((XS.to_sparse(), YS), "to_dense"),
        (DataLoader(list(zip(XS, YS + 1, strict=True)), 5), "label 2 is out of range"),
        (DataLoader(list(zip(XS, YS, strict=True)), None), "must give whole batches"),
        (DataLoader(list(zip(XS, YS, strict=True)), 8, drop_last=True), "gave no batch"),
    ],
)
def test_tensors_that_cannot_be_used_get_their_cause_named(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        _ = CLASSIFIER.fit(data)


def test_step_keeps_its_own_copy_of_a_tensor_that_is_refilled():
    buffer, trainer = torch.empty(4096, 3), ptn.Trainer(LINEAR, optax.sgd(0), loss=F.cross_entropy)
    labels, losses, wanted = torch.zeros(4096, dtype=torch.long), [], []
    for value in range(30):
        trainer, loss = trainer.step(buffer.fill_(value / 10), labels)
        losses.append(loss)
    for value in range(30):
        logits = THEIRS(buffer.fill_(value / 10)).detach()
        wanted.append(torch.nn.functional.cross_entropy(logits, labels))
    np.testing.assert_allclose(losses, wanted, rtol=1e-4)
