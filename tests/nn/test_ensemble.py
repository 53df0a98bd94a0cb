import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = jax.random.normal(jax.random.key(0), (6, 3))


def member():
    return nn.Sequential(nn.Dense(5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Dense(2))


def close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first, second)


class Each(ptn.Module):
    """The plain loop: it holds its models by number, as a list does."""

    def __init__(self, models):
        for index, model in enumerate(models):
            self.add_module(str(index), model)

    def forward(self, x):
        return jnp.stack([model(x) for model in self.children()])


def test_members_are_drawn_independently_by_their_own_fan_in():
    weight = nn.Ensemble(nn.Linear(100, 50), 4).init(0).members.weight
    assert weight.shape == (4, 50, 100) and 0.099 < abs(weight).max() <= 0.1
    assert abs(np.corrcoef(weight.reshape(4, -1)) - np.eye(4)).max() < 0.06


def test_each_member_has_the_outputs_statistics_and_masks_of_a_plain_loop():
    ensemble = nn.Ensemble(member(), 3).init(0, X)
    after, y = jax.jit(lambda e: e.step(X, rng=1))(ensemble)
    loop, wanted = Each(ensemble).step(X, rng=1)
    close((y, list(after)), (wanted, list(loop.children())))
    assert not np.allclose(after[0][1].running_mean, after[1][1].running_mean)


def test_equal_members_get_different_masks_in_each_call():
    class Twice(ptn.Module):
        inner: ptn.Module

        def forward(self, x):
            return jnp.concatenate([self.inner(x), self.inner(x)])

    masks = Twice(nn.Ensemble(nn.Dropout(0.5), 3))(jnp.ones(64), rng=0)
    assert len({mask.tobytes() for mask in np.asarray(masks)}) == 6


def test_a_plain_call_reports_what_a_member_needs():
    ensemble = nn.Ensemble(member(), 2).init(0, X)
    with pytest.raises(RuntimeError, match=r"members\.1 writes .* outside a stateful call"):
        ensemble(X, rng=0)
    with pytest.raises(RuntimeError, match=r"members\.2 draws .* no rng="):
        _ = ensemble.step(X)
    with pytest.raises(RuntimeError, match=r"members\.weight has not been drawn"):
        nn.Ensemble(nn.Linear(3, 2), 2)(X)
    assert ensemble.eval()(X).shape == (2, 6, 2)


class Affine(ptn.Module):
    scale: jax.Array

    def forward(self, x, shift, *, label="y"):
        return {label: self.scale * x + shift, "all": (label, None)}


@pytest.mark.parametrize(
    ("in_axes", "x", "shift", "wanted"),
    [
        (None, [1, 2], [10, 20], [[12, 24], [13, 26]]),
        (0, [1, 2], [10, 20], [12, 26]),
        ((None, 0), [1, 2], [10, 20], [[12, 14], [23, 26]]),
        ([1, None], [[1, 2]], [10], [[12], [16]]),
    ],
)
def test_inputs_are_shared_or_one_for_each_member(in_axes, x, shift, wanted):
    ensemble = nn.Ensemble([Affine(2.0), Affine(3.0)], in_axes=in_axes)
    output = ensemble(np.array(x), np.array(shift), label="z")
    assert list(output) == ["z", "all"] and output["all"] == ("z", None)
    assert output["z"].tolist() == wanted


def test_in_axes_that_miss_an_input_are_refused():
    ensemble, row = nn.Ensemble([Affine(2.0), Affine(3.0)], in_axes=(0,)), jnp.ones(2)
    with pytest.raises(ValueError, match="one entry"):
        ensemble(row, row)
    with pytest.raises(ValueError, match="positional"):
        ensemble(x=row, shift=row)


def test_lazy_members_build_from_one_members_input():
    ensemble = nn.Ensemble(nn.Dense(2), 4, in_axes=-1).init(0, jnp.ones((6, 3, 4)))
    assert ensemble.members.weight.shape == (4, 2, 3)
    with pytest.raises(ValueError, match=r"float32\[6, 3\].*axis -1.*4 members"):
        ensemble(X)


def test_an_ensemble_is_a_sequence_of_plain_models():
    models = [member().init(seed, X) for seed in range(4)]
    for ensemble in (nn.Ensemble(models), nn.Ensemble(ptn.stack(models))):
        assert len(ensemble) == 4 and ptn.tree_equal(list(ensemble), models)
        assert ptn.tree_equal(ensemble[-1], models[3])
        assert ptn.tree_equal(ensemble[1:3], nn.Ensemble(models[1:3]))
    assert ptn.tree_equal(ensemble[np.array([2, 0])], nn.Ensemble([models[2], models[0]]))
    with pytest.raises(IndexError, match="4 models"):
        ensemble[4]


def test_a_drawn_backbone_is_shared_and_a_new_head_is_not():
    backbone = nn.Linear(3, 5).init(0)
    ensemble = nn.Ensemble(nn.Sequential(backbone, nn.Linear(5, 2)), 2).init(1)
    assert ptn.tree_equal(ensemble[1][0], backbone)
    assert not np.allclose(ensemble[0][1].weight, ensemble[1][1].weight)
    with pytest.warns(UserWarning, match="2 equal copies") as caught:
        nn.Ensemble(backbone, 2)
    assert caught[0].filename == __file__


def test_an_ensemble_is_a_layer_that_nests_and_can_be_copied_before_init():
    inner = nn.Ensemble(nn.Ensemble(nn.Dense(4), 2), 3)
    model = nn.Sequential(inner, nn.Dense(1)).init(0, X)
    assert model(X).shape == (3, 2, 6, 1)
    close(model[0](X)[2, 1], model[0][2][1](X))

    class Pair(ptn.Module):
        online: ptn.Module
        target: ptn.Module

        def forward(self, x):
            return self.online(x)

    pair = Pair(inner, inner).init(0, X)
    assert ptn.tree_equal(pair.online, pair.target)


def test_a_member_that_is_replaced_by_one_layer_is_refused():
    ensemble = nn.Ensemble(member(), 3).init(0, X).eval()
    with pytest.raises(ValueError, match=r"members\.3\.weight is float32\[2, 5\], in a stack of 3"):
        ensemble.set_submodule("members.3", nn.Linear(5, 2).init(0))(X)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((nn.Linear(1, 1),), ValueError, "needs a number"),
        ((nn.Linear(1, 1), 0), ValueError, "at least 1"),
        (([Affine(1.0)], 2), ValueError, "n=2"),
        ((ptn.stack([Affine(1.0)] * 2), 2), ValueError, "stack already"),
        ((nn.Linear, 2), TypeError, "takes a module"),
    ],
)
def test_bad_arguments_fail_at_construction(args, error, message):
    with pytest.raises(error, match=message):
        nn.Ensemble(*args)


def test_an_ensemble_loads_into_an_unbuilt_one(tmp_path):
    ensemble = nn.Ensemble(member(), 3).init(0, X)
    ptn.save(tmp_path / "e", ensemble)
    assert ptn.tree_equal(ptn.load(tmp_path / "e", nn.Ensemble(member(), 3)), ensemble)
