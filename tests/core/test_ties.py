import jax
import jax.numpy as jnp
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn


class Scale(ptn.Module):
    w: jax.Array

    def forward(self, x):
        return self.w * x


class Two(ptn.Module):
    a: ptn.Module
    b: ptn.Module

    def forward(self, x):
        return self.b(self.a(x))


class Count(ptn.Module):
    n: jax.Array = ptn.field(buffer=True, default=0.0)

    def forward(self, x):
        self.n += 1
        return x + self.n


@pytest.fixture(params=[("b.w", "a.w"), ("b", "a")])
def tied(request):
    return Two(Scale(3.0), Scale(7.0)).tie(*request.param)


def is_tied(model):
    return len(jax.tree.leaves(model)) == 1 and model.a.w == model.b.w


def test_a_tied_scale_is_one_parameter_with_both_gradients(tied):
    @jax.jit
    def step(model, opt):
        grads = jax.grad(lambda m: m(1.0))(model)
        return grads, opt.step(model, grads)[1]

    grads, model = step(tied, ptn.Optimizer(tied, optax.sgd(0.1)))
    assert jax.tree.leaves(grads) == [6] and is_tied(model)
    assert model.b.w == pytest.approx(2.4)


def test_tied_names_come_once_except_in_the_state_dict(tied):
    assert list(dict(tied.named_parameters())) == list(tied.trainable_parameters()) == ["a.w"]
    assert list(tied.state_dict()) == ["a.w", "b.w"]
    assert list(dict(tied.named_parameters(remove_duplicate=False))) == ["a.w", "b.w"]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.eval(),
        lambda m: m.bfloat16(),
        lambda m: m.requires_grad_(False, at="b"),
        lambda m: m.apply(lambda _: None),
        lambda m: m.step(1.0)[0],
        lambda m: m.load_state_dict(m.state_dict()),
        lambda m: m.load_state_dict({"b.w": 3.0}),
        lambda m: Two(m, nn.Identity()).a,
        lambda m: jax.tree.map(lambda x: x + 0, m),
    ],
)
def test_a_tie_survives(tied, change):
    assert is_tied(change(tied)) and change(tied).b.w == 3


@pytest.mark.parametrize("name", ["a.w", "b.w"])
def test_a_write_at_either_path_shows_at_both(tied, name):
    model = tied.with_arrays({name: jnp.array(5.0)})
    assert is_tied(model) and model(1.0) == 25


def test_conflicting_values_for_a_tie_are_refused(tied):
    with pytest.raises(ValueError, match="tied"):
        tied = tied.load_state_dict({"a.w": 1.0, "b.w": 2.0})


def test_replacing_the_alias_unties_and_replacing_the_source_does_not(tied):
    untied = tied.replace(b=Scale(5.0))
    assert (untied.a.w, untied.b.w, len(jax.tree.leaves(untied))) == (3, 5, 2)
    followed = tied.set_submodule("a", Scale(4.0))
    assert is_tied(followed) and followed.b.w == 4


def test_a_submodule_that_holds_an_alias_stands_alone(tied):
    assert jax.jit(lambda m: m(2.0))(tied.b) == 6


def test_tied_state_is_written_through_both_paths():
    for pair in (("b.n", "a.n"), ("b", "a")):
        model, y = jax.jit(Two.step)(Two(Count(), Count()).tie(*pair), 0.0)
        assert (y, model.a.n, model.b.n) == (3, 2, 2)


@pytest.mark.parametrize("pair", [("b.n", "a.n"), ("a.n", "b.n"), ("b", "a")])
def test_a_tie_survives_crossing_a_transform_by_hand(pair):
    class Crossing(Two):
        def forward(self, x):
            self.a, x = jax.checkpoint(Count.step)(self.a, x)
            self.b, x = jax.checkpoint(Count.step)(self.b, x)
            return x

    before = Crossing(Count(), Count()).tie(*pair)
    model, y = before.step(0.0)
    assert (y, model.a.n) == (3, 2) and jax.tree.structure(model) == jax.tree.structure(before)


@pytest.mark.parametrize("outer", [("b.a.w", "a.a.w"), ("b.a.w", "a.b.w"), ("b", "a")])
def test_ties_nest(tied, outer):
    model = Two(tied, tied.with_arrays({"a.w": 9.0})).tie(*outer)
    assert jax.tree.leaves(model) == [3]
    assert jax.tree.leaves(jax.grad(lambda m: m(1.0))(model)) == [4 * 27]
    assert is_tied(model.b) and model.b.b.w == 3


def test_tie_acts_in_place_inside_init_and_the_leaf_is_drawn_once():
    class Net(ptn.Module):
        def __init__(self):
            self.layers = [nn.Linear(2, 2), nn.Linear(2, 2)]
            self.tie("layers.1.weight", "layers.0.weight")

    model = Net().init(0)
    assert len(jax.tree.leaves(model)) == 3 and model.layers[1].weight is model.layers[0].weight


def test_a_tied_model_takes_a_tree_of_axes(tied):
    stack = jax.tree.map(lambda w: jnp.stack([w, 2 * w]), tied)
    axes = jax.tree.map(lambda _: 0, tied)
    assert jax.vmap(lambda m: m(1.0), (axes,))(stack).tolist() == [9, 36]


def test_a_module_at_two_paths_is_two_copies():
    shared = Count()
    model, _ = Two(shared, Two(shared, shared)).step(0.0)
    assert jax.tree.leaves(model) == [1, 1, 1] and shared.n == 0


def test_impossible_ties_are_refused():
    model = Two(Two(Scale(1.0), Scale([1.0, 2.0])), Count())
    for pair, message in [
        (("a.a.w", "a.b.w"), "shape"),
        (("a.a.w", "b.n"), "buffer"),
        (("a", "b"), "one class"),
        (("a", "a"), "itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            model = model.tie(*pair)
    with pytest.raises(AttributeError, match=r"Did you mean 'a\.a\.w'"):
        model = model.tie("a.a.ww", "a.b.w")
    with pytest.raises(ValueError, match="contains"):
        model = Two(model, Count()).tie("a.a", "a")


def test_apply_writes_through_a_tie_and_warns_if_a_wrapper_undoes_it():
    def reset(module):
        if isinstance(module, Scale):
            module.w = 5

    tied = Two(Scale(3.0), Scale(7.0)).tie("b.w", "a.w")
    assert is_tied(tied.apply(reset)) and tied.apply(reset).b.w == 5
    with pytest.warns(UserWarning, match=r"untied b\.w"):
        _ = tied.apply(lambda m: nn.Sequential(m) if isinstance(m, Scale) else None)


class Shares(ptn.Module):
    def __init__(self, share, drawn):
        self.embed, self.head = nn.Embedding(3, 2), nn.Linear(2, 3)
        if drawn:
            self.init(0)
        share(self)


def as_in_pytorch(model):
    model.head.weight = model.embed.weight


def through_a_constructor(model):
    model.head = Scale(model.embed.weight)


@pytest.mark.parametrize("drawn", [False, True])
@pytest.mark.parametrize("share", [as_in_pytorch, through_a_constructor])
def test_sharing_a_weight_by_assignment_warns_and_names_tie(share, drawn):
    with pytest.warns(UserWarning, match=r"self\.tie\('head\.w\w*', 'embed\.weight'\)") as caught:
        Two(Shares(share, drawn), Count())
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("drawn", [False, True])
def test_a_weight_that_is_then_tied_or_frozen_or_is_meant_as_a_copy_gives_no_warning(drawn):
    def tied(model):
        as_in_pytorch(model)
        model.tie("head.weight", "embed.weight")

    def frozen(model):
        as_in_pytorch(model)
        model.requires_grad_(False, at="head.weight")

    def copied(model):
        model.head.weight = ptn.Parameter(model.embed.weight)
        model.first = model.second = jnp.zeros(model.embed.weight.shape)
        model.target = model.embed

    models = [Shares(share, drawn) for share in (tied, frozen, copied)]
    models = models if drawn else [model.init(0) for model in models]
    assert [len(model.trainable_parameters()) for model in models] == [2, 2, 6]


@pytest.mark.parametrize("declare", [ptn.Parameter, lambda array: array])
def test_one_array_assigned_to_two_layers_warns(declare):
    class Both(ptn.Module):
        def __init__(self):
            self.embed, self.head = nn.Embedding(3, 2), nn.Linear(2, 3)
            self.embed.weight = self.head.weight = declare(jnp.ones((3, 2)))

    with pytest.warns(UserWarning, match=r"self\.tie\('head\.weight', 'embed\.weight'\)"):
        Both()


def test_a_module_that_starts_from_another_weight_is_quiet():
    class Expert(ptn.Module):
        def __init__(self, dense):
            self.w = dense.w
            self.w0 = self.w

    class Mixture(ptn.Module):
        def __init__(self, dense):
            self.dense, self.experts = dense, [Expert(dense) for _ in range(2)]

    assert len(jax.tree.leaves(Mixture(Scale(3.0)))) == 5
