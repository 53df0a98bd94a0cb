import numpy as np
import pytest
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .several_inputs import same_call, same_training, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

KINDS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
STACKS = [*KINDS, ("LSTM", {"proj_size": 2})]


def state(normal, name, kind, *leading):
    h = normal(*leading, kind.get("proj_size", 5))
    return (h, normal(*leading, 5)) if name.startswith("LSTM") else h


@pytest.mark.parametrize("name, kind", STACKS, ids=str)
@pytest.mark.parametrize(
    "options, shape, leading",
    [
        ({}, (6, 4, 3), None),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (4, 6, 3), (4, 4)),
        ({"bias": False, "batch_first": True}, (6, 3), (1,)),
    ],
    ids=["plain", "deep", "unbatched"],
)
def test_recurrent_layers_match(normal, name, kind, options, shape, leading):
    layers = twins(lambda library: getattr(library, name)(3, 5, **kind, **options))
    same_call(*layers, normal(*shape), leading and state(normal, name, kind, *leading))


@pytest.mark.parametrize("name, kind", STACKS, ids=str)
def test_lengths_match_packed_sequences(normal, name, kind):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    ours, theirs = twins(lambda library: getattr(library, name)(3, 5, **kind, **options))

    def packed(x, hx, lengths):
        output, hx = theirs(pack_padded_sequence(x, lengths, True, enforce_sorted=False), hx)
        return pad_packed_sequence(output, True, total_length=6)[0], hx

    inputs = normal(4, 6, 3), state(normal, name, kind, 4, 4), np.array([3, 6, 1, 4])
    same_call(ours, theirs, *inputs, their_call=packed)


@pytest.mark.parametrize("rate, training", [(0.5, False), (1.0, True)])
def test_dropout_matches_where_it_is_not_random(normal, rate, training):
    ours, theirs = twins(lambda library: library.GRU(3, 5, 2, dropout=rate).train(training))
    same_call(ours, theirs, normal(6, 4, 3), their_call=lambda x, rng: theirs(x), rng=0)


@pytest.mark.parametrize("name, kind", KINDS, ids=str)
@pytest.mark.parametrize(
    "bias, batch, given", [(True, (4,), True), (False, (4,), False), (True, (), True)]
)
def test_cells_match(normal, name, kind, bias, batch, given):
    cells = twins(lambda library: getattr(library, f"{name}Cell")(3, 5, bias, **kind))
    same_call(*cells, normal(*batch, 3), state(normal, name, kind, *batch) if given else None)


def test_ten_adamw_steps_of_an_lstm_follow_pytorch():
    def construct(library):
        lstm = library.LSTM(6, 8, 2, batch_first=True)
        return library.ModuleList([library.Embedding(11, 6), lstm, library.Linear(8, 11)])

    def logits(model, ids):
        return model[2](model[1](model[0](ids))[0])

    ids = np.random.default_rng(0).integers(0, 11, (4, 8))
    same_training(construct, logits, ids[:, :-1], ids[:, 1:])
