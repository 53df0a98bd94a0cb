"""`compare` names the first layer that departs, says why, and leaves the original as it was."""

import collections
import copy
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pytreenet as ptn
from pytreenet import nn

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def both(make, *, original=None):
    """Our model and PyTorch's from one recipe, with the same weights and in eval mode."""
    torch.manual_seed(0)
    theirs = (original or make)(torch.nn).eval()
    return make(nn).load_state_dict(theirs.state_dict()).eval(), theirs


def module(library, forward, **layers):
    class Net(library.Module):
        def __init__(self):
            super().__init__()
            for name, layer in layers.items():
                setattr(self, name, layer)

        def forward(self, *args, **kwargs):
            return forward(self, *args, **kwargs)

    return Net()


def two_layers(forward):
    return lambda L: module(L, forward, a=L.Linear(4, 4), b=L.Linear(4, 4))


def mlp(L, *middle):
    return L.Sequential(L.Linear(4, 4), *middle, L.Linear(4, 4))


def notes(comparison):
    return {row.name: row.note for row in comparison.rows}


def test_a_right_port_agrees_even_where_pytorch_works_in_place():
    def make(L):
        return mlp(L, L.ReLU(inplace=True), L.BatchNorm1d(4)).insert(0, L.ReLU(inplace=True))

    x = torch.tensor(X)
    comparison = ptn.compare(*both(make), x)
    assert comparison.first_mismatch is None and "No layer departs" in str(comparison)
    assert [row.name for row in comparison.rows] == ["0", "1", "2", "3", "4", ""]
    assert all(row.difference < 1e-5 for row in comparison.rows)
    assert np.array_equal(x, X)


def test_a_slightly_wrong_activation_is_found_and_so_is_a_later_fault():
    ours, theirs = both(
        lambda L: mlp(L, L.GELU("tanh"), L.Tanh(), L.LeakyReLU(0.1)),
        original=lambda L: mlp(L, L.GELU(), L.Tanh(), L.LeakyReLU(0.2)),
    )
    comparison = ptn.compare(ours, theirs, 3 * X)
    assert comparison.first_mismatch == "1"
    assert [row.name for row in comparison.rows if row.own > 1e-5] == ["1", "3"]
    assert comparison.rows[4].difference > 1e-2  # The last layer inherits the error.
    assert comparison.with_tolerance(1e-2).first_mismatch == "3"


def test_the_difference_follows_its_formula():
    ours = module(nn, lambda self, x: x + jnp.array([0.5, 0.5]))
    comparison = ptn.compare(ours, torch.nn.Identity(), np.array([1.0, 7.0]))
    assert comparison.rows[0].difference == pytest.approx(0.5 / (1 + 5))


def test_a_fault_in_a_parents_forward_is_placed_between_its_children():
    right = two_layers(lambda self, x: self.b(self.a(x) + x))
    between = ptn.compare(*both(two_layers(lambda s, x: s.b(s.a(x) - x)), original=right), X)
    assert between.first_mismatch == "b"
    assert "inputs differ already. Look at what the model itself does between a and b" in str(
        between
    )
    after = ptn.compare(*both(two_layers(lambda s, x: 2 * s.b(s.a(x) + x)), original=right), X)
    assert after.first_mismatch == "" and after.first_mismatch
    assert "Its layers agree" in str(after)


def test_each_call_of_a_layer_is_paired_with_the_same_call():
    twice = two_layers(lambda self, x: self.a(self.b(self.a(x))))
    assert list(notes(ptn.compare(*both(twice), X))) == ["a", "b", "a#1", ""]
    wrong = ptn.compare(*both(two_layers(lambda s, x: s.a(-s.b(s.a(x)))), original=twice), X)
    assert wrong.first_mismatch == "a" and "first to depart is a#1" in str(wrong)
    spare = two_layers(lambda self, x: (self.a(-x), self.a(self.b(self.a(x))))[1])
    comparison = ptn.compare(*both(spare, original=twice), X)
    assert comparison.first_mismatch is None
    assert notes(comparison)["a"] == "not compared: 3 calls here and 2 in PyTorch"


def test_a_shared_layer_pairs_with_copies_and_a_scan_with_a_list():
    shared = torch.nn.Linear(4, 4)
    theirs = torch.nn.Sequential(shared, shared)
    for ours in (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Scan(nn.Linear(4, 4), 2)):
        comparison = ptn.compare(ours.load_state_dict(theirs.state_dict()), theirs, X)
        assert notes(comparison) == {"0": "", "1": "", "": ""} and not comparison.first_mismatch


def test_outputs_pair_by_name_or_else_by_position_and_shape():
    pair = collections.namedtuple("Pair", ["second", "first"])

    def mismatch(ours):
        def forward(self, x, ids, *, scale, options):
            return types.MappingProxyType({"loss": x.sum(), "first": x * scale, "second": ids + 1})

        model = module(nn, lambda self, x, ids, scale, options: ours(x, ids))
        keywords = {"ids": jnp.arange(50_000, 50_003), "scale": 2, "options": object()}
        return ptn.compare(model, module(torch.nn, forward), X, **keywords).first_mismatch

    assert mismatch(lambda x, ids: {"second": ids + 1, "first": 2 * x}) is None
    assert mismatch(lambda x, ids: pair(ids + 1, 2 * x)) is None
    assert mismatch(lambda x, ids: (2 * x, None, ids + 1)) is None
    assert mismatch(lambda x, ids: 2 * x) is None
    assert mismatch(lambda x, ids: types.MappingProxyType({"first": x})) == ""
    assert mismatch(lambda x, ids: (2 * x, ids)) == ""
    assert mismatch(lambda x, ids: None) == ""


def test_a_layer_may_keep_its_weight_transposed_and_its_output_broadcast():
    def net(library, embed, weight, multiply):
        layer = module(library, lambda self, x: multiply(x, self.w), w=weight)
        layers = {"embed": module(library, lambda self, x: embed(x)), "fc": layer}
        return module(library, lambda self, x: self.fc(x + self.embed(x)), **layers)

    theirs = net(torch.nn, lambda x: x[:1], torch.nn.Parameter(torch.tensor(X[:4])), torch.matmul)
    ours = net(nn, lambda x: x[:1].repeat(6, 0), X[:4].T, lambda x, w: x @ w.T)
    comparison = ptn.compare(ours, theirs, X)
    assert comparison.first_mismatch is None and "weights differ" not in str(comparison)
    wrong = ptn.compare(net(nn, lambda x: x[:1], X[:4].T, jnp.matmul), theirs, X)
    assert wrong.first_mismatch == "fc" and "other values in fc.w" in str(wrong)
    assert ptn.compare(ours.embed, theirs.embed, X).first_mismatch == ""


def test_layers_on_one_side_are_listed_and_names_stay_text():
    name = "<b>\x1b"
    ours = nn.Sequential({name: nn.Tanh()})
    comparison = ptn.compare(ours, torch.nn.Sequential(torch.nn.Tanh()), X, rng=3)
    assert notes(comparison) == {name: "only here", "": "", "0": "only in PyTorch"}
    assert comparison.first_mismatch is None and "Only 1 of these 3 rows" in str(comparison)
    assert "\x1b" not in str(comparison) and "&lt;b&gt;\\x1b" in comparison._repr_html_()


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda x: x.T, "shape (4, 6) here and (6, 4) in PyTorch"),
        (lambda x: x.at[1, 1].set(jnp.nan), "NaN only here"),
        (lambda x: x.at[1, 1].set(jnp.inf), "infinite on one side"),
    ],
)
def test_what_no_number_tells_is_said_in_words(function, note):
    ours = nn.Sequential(module(nn, lambda self, x: function(x)))
    comparison = ptn.compare(ours, torch.nn.Sequential(torch.nn.Identity()), X)
    assert comparison.first_mismatch == "0" and f"is 0: {note}." in str(comparison)


def test_nan_on_both_sides_and_a_masks_huge_numbers_hide_nothing_silently():
    x = np.float32([np.nan, -np.inf, -3e38, 1, 2])
    same = ptn.compare(nn.Identity(), torch.nn.Identity(), x)
    assert same.first_mismatch is None and "Both give NaN" in str(same)
    assert ptn.compare(module(nn, lambda s, x: x + 0.01), torch.nn.Identity(), x).first_mismatch


def test_other_weights_other_modes_and_dropout_are_named():
    ours, theirs = both(lambda L: mlp(L, L.BatchNorm1d(4), L.Dropout(0.5)))
    changed = ptn.compare(ours.with_arrays({"3.bias": np.ones(4, "float32")}), theirs, X)
    assert changed.first_mismatch == "3" and "other values in 3.bias" in str(changed)
    modes = ptn.compare(ours.train(), theirs, X)
    assert modes.first_mismatch == "1" and "training mode here and in eval mode" in str(modes)
    random = ptn.compare(ours.train(), theirs.train(), X)
    assert random.first_mismatch == "2" and "draws random numbers" in str(random)


def test_errors_that_only_add_up_are_found_where_they_get_large():
    ours = nn.Sequential(*[module(nn, lambda self, x: x * (1 + 6e-5))] * 40)
    theirs = torch.nn.Sequential(*[torch.nn.Identity() for _ in range(40)])
    comparison = ptn.compare(ours, theirs, np.ones(3))
    # Each layer adds 6e-5 / 2, and the 34th brings that over ten times the tolerance.
    assert comparison.first_mismatch == "33" and "grown with depth" in str(comparison)


def test_rounding_that_the_model_magnifies_is_told_and_is_no_mismatch():
    def chain(library, factor):
        first = module(library, lambda self, x: x * factor)
        return library.Sequential(first, module(library, lambda self, x: (x - 1) * 1e4 + 1))

    comparison = ptn.compare(chain(nn, 1 + 1e-6), chain(torch.nn, 1), np.ones(3))
    assert comparison.first_mismatch is None and "the model magnifies that" in str(comparison)


@pytest.mark.exhaustive
def test_an_imported_model_agrees_until_it_is_changed():
    _, theirs = both(two_layers(lambda self, x: {"y": self.b(self.a(x) + x)}))
    ours = ptn.from_torch(theirs, torch.tensor(X))
    comparison = ptn.compare(ours, theirs, X)
    assert comparison.first_mismatch is None and notes(comparison) == {"a": "", "b": "", "": ""}
    changed = ours.with_arrays({"b.bias": np.ones(4, "float32")})
    assert ptn.compare(changed, theirs, X).first_mismatch == "b"


def test_sixteen_bits_get_a_wider_tolerance():
    ours, theirs = both(mlp)
    comparison = ptn.compare(ours.bfloat16(), theirs.bfloat16(), X.astype(jnp.bfloat16))
    assert comparison.first_mismatch is None and comparison.tolerance == 4 * 2**-7


def test_the_original_is_left_as_it_was_even_if_it_raises():
    def forward(self, x, fails):
        self.calls += 1
        self.seen.append(x)
        self.net[0].weight.data += 1
        self.register_buffer("cache", self.net(x))
        if fails:
            raise KeyError("from forward")
        return self.cache

    net = mlp(torch.nn, torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    theirs, ours = (
        module(torch.nn, forward, net=net, calls=0, seen=[]),
        module(nn, lambda s, x, f: x),
    )
    state, rng = copy.deepcopy(theirs.state_dict()), torch.get_rng_state()
    parameters = list(theirs.parameters())
    assert ptn.compare(ours, theirs, X, False).first_mismatch == ""
    with pytest.raises(KeyError, match="from forward"):
        ptn.compare(ours, theirs, X, True)
    torch.testing.assert_close(theirs.state_dict(), state, rtol=0, atol=0)
    assert (theirs.calls, theirs.seen) == (0, []) and torch.equal(torch.get_rng_state(), rng)
    assert all(new is old for new, old in zip(theirs.parameters(), parameters, strict=True))
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in theirs.modules())
    assert torch.backends.mha.get_fastpath_enabled() and torch.is_grad_enabled()


@pytest.mark.exhaustive
def test_a_transformer_with_padding_agrees():
    def make(L):
        return L.TransformerEncoder(L.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)

    padding = np.array([[False, False, True], [False] * 3])
    comparison = ptn.compare(*both(make), X.reshape(2, 3, 4), src_key_padding_mask=padding)
    assert comparison.first_mismatch is None
    assert {row.name: row.own for row in comparison.rows}["layers.1.self_attn"] < 1e-5


def test_mistakes_are_explained():
    ours, theirs = both(mlp)

    def nothing(self, x):
        return None

    for arguments, message in [
        ((theirs, ours), "our model first"),
        ((ours, ours), "torch.nn.Module second"),
        ((mlp(nn), theirs), "has not been drawn"),
        ((ours, torch.nn.LazyLinear(2)), "Call it once"),
        ((module(nn, nothing), module(torch.nn, nothing)), "nothing to compare"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            ptn.compare(*arguments, X)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda ours: ptn.compare(ours, theirs, X))(ours)


@pytest.mark.parametrize("wrap", [lambda y: types.SimpleNamespace(y=y), lambda y: float(y.sum())])
def test_a_fault_in_a_namespace_or_a_python_float_is_found(wrap):
    theirs = two_layers(lambda self, x: wrap(self.a(x)))
    right = ptn.compare(*both(theirs), X)
    wrong = ptn.compare(*both(two_layers(lambda s, x: wrap(2 * s.a(x))), original=theirs), X)
    assert right.first_mismatch is None and wrong.first_mismatch == ""


def test_an_output_that_has_no_partner_is_pointed_out():
    ours = two_layers(lambda self, x: {"h": self.a(x), "out": x})
    theirs = two_layers(lambda self, x: {"h": self.a(x), "logits": 2 * x})
    assert "own output was not compared" in str(ptn.compare(*both(ours, original=theirs), X))
    assert "own output" not in str(ptn.compare(*both(ours), X))


def test_a_plain_tensor_that_forward_writes_to_is_unchanged():
    def forward(self, x):
        self.count += 1
        self.cache[0].add_(1)
        return self.a(x)

    ours, theirs = both(two_layers(lambda self, x: self.a(x)), original=two_layers(forward))
    theirs.count, theirs.cache = torch.zeros(()), [torch.zeros(())]
    assert ptn.compare(ours, torch.nn.DataParallel(theirs), X).first_mismatch is None
    assert theirs.count == 0 and theirs.cache[0] == 0


def test_a_batch_keeps_its_attributes():
    class Tokens(collections.UserDict):
        x = property(lambda self: self["x"])

    record = dataclasses.make_dataclass("Record", ["x"], frozen=True)
    models = both(two_layers(lambda self, batch: self.a(batch.x)))
    for batch in Tokens(x=X), record(X), types.SimpleNamespace(x=X):
        assert ptn.compare(*models, batch).first_mismatch is None
        assert batch.x is X
