"""`net.forward` within an ensemble gives what each member's own inspection gives."""

import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
NEW = np.random.default_rng(1).normal(size=(2, 3, 4)).astype(np.float32)


class Member(ptn.Module):
    def __init__(self):
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h = self.a(x)
        return self.c(self.b(h) + h)


class Averaged(nn.Ensemble, init=False):
    def forward(self, x):
        return super().forward(x).mean(0)


MEMBERS = [Member().init(seed) for seed in range(2)]


def close(ours, expected):
    np.testing.assert_allclose(ours, np.stack(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("patch", [None, {"a": lambda blob: 2 * blob}])
@pytest.mark.parametrize("end", ["b", "c", None])
def test_shared_inputs_and_inputs_for_each_member(end, patch):
    net = ptn.inspect(nn.Ensemble(MEMBERS), X, patch=patch)
    own = [ptn.inspect(member, X, patch=patch) for member in MEMBERS]
    where = {"start": "b", "end": end}
    close(net.forward(**where), [each.forward(**where) for each in own])
    close(net.forward(NEW[0], **where), [each.forward(NEW[0], **where) for each in own])
    close(net.forward(NEW, **where), [own[i].forward(NEW[i], **where) for i in range(2)])


def test_the_layers_after_the_end_do_not_run():
    """The skip connection could not add a batch of another size."""
    model = nn.Sequential({"heads": nn.Ensemble([nn.Ensemble(MEMBERS)] * 2), "last": nn.Tanh()})
    output = ptn.inspect(model, X).forward(X[:2], start="heads.b", end="heads.b")
    close(output, [[member.b(X[:2]) for member in MEMBERS]] * 2)


def test_a_range_enters_and_leaves_an_ensemble():
    model = nn.Sequential({"first": nn.Tanh(), "heads": Averaged(MEMBERS), "last": nn.Tanh()})
    net = ptn.inspect(model, X, loss=jnp.sum)
    close(net.forward(NEW[0], end="heads.a"), [each.a(np.tanh(NEW[0])) for each in MEMBERS])
    mean = np.mean([member.c(x) for member, x in zip(MEMBERS, NEW, strict=True)], 0)
    close(net.forward(NEW, start="heads.c", end="last"), np.tanh(mean))
    np.testing.assert_allclose(net.forward(NEW, start="heads.c")["loss"], np.tanh(mean).sum(), 1e-5)


@pytest.mark.long
def test_masks_and_statistics_are_as_recorded_inside_a_scan():
    block = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
    net = ptn.inspect(nn.Ensemble(nn.Scan(block, 2), 2).init(0), X, rng=0)
    close(net.forward(start="0.1", end="1.1"), net.blobs["1.1"].data)


def test_inputs_for_another_number_of_members_are_refused():
    with pytest.raises(ValueError, match=r"input of b is float32\[1, 3, 4\].*a row for each"):
        ptn.inspect(nn.Ensemble(MEMBERS), X).forward(NEW[:1], start="b")
