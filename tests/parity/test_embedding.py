import numpy as np
import pytest
import torch

from pytreenet import nn

from .several_inputs import same_call, twins

IDS = np.array([[0, 6, 2], [2, 5, 0]])


@pytest.mark.parametrize("ids", [IDS, IDS[0], np.array(5)], ids=["matrix", "vector", "scalar"])
@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_embedding_matches(ids, padding_idx):
    same_call(*twins(lambda library: library.Embedding(7, 4, padding_idx)), ids)


def test_a_pretrained_embedding_matches(normal):
    table = torch.tensor(normal(7, 4))
    layers = [library.Embedding.from_pretrained(table, False, 2) for library in (nn, torch.nn)]
    same_call(*layers, IDS)


def test_the_function_matches(normal):
    functions = nn.functional.embedding, torch.nn.functional.embedding
    same_call(*functions, IDS, normal(7, 4), padding_idx=-1)
