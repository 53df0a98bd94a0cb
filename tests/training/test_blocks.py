"""The blocks of a `Scan` and the members of an `Ensemble` get the update of plain layers."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F
from tests.training.shipped_rules import matrices, muon_axes


class Block(ptn.Module):
    def __init__(self, rng):
        self.weight = rng.standard_normal((4, 3), np.float32) * rng.uniform(0.1, 3)
        self.gain = rng.standard_normal(3, np.float32)


def stacked(cls, models):
    return cls(jax.tree.map(lambda *rows: np.stack(rows), *models))


def pair(nesting, seed):
    """A model with these stacks around its blocks, and one with the same blocks in lists."""
    rng = np.random.default_rng(seed)

    def build(nesting):
        if not nesting:
            return (Block(rng),) * 2
        ours, plain = zip(*(build(nesting[1:]) for _ in range(2)), strict=True)
        return stacked(nesting[0], ours), nn.ModuleList(plain)

    head = Block(rng)
    return [nn.ModuleDict({"body": body, "head": head}) for body in build(nesting)]


def arrays(model):
    """The arrays of a model, in one order for stacks and for lists."""
    if isinstance(model, Block):
        return [model.weight, model.gain]
    parts = model.values() if isinstance(model, nn.ModuleDict) else model
    return [array for part in parts for array in arrays(part)]


def after_two_steps(model, rule, grads):
    @jax.jit
    def run(model, grads):
        start = ptn.Optimizer(model, rule), model
        return jax.lax.fori_loop(0, 2, lambda _, pair: pair[0].step(pair[1], grads), start)[1]

    return arrays(jax.device_get(run(model, grads)))


def close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, expected)


def by_path(parameters):
    def decays(path, array):
        return jax.tree_util.keystr(path, simple=True, separator="/").endswith("weight")

    return jax.tree.map_with_path(decays, parameters)


def normalised(grads, parameters):
    return {name: -grad / jnp.linalg.norm(grad) for name, grad in grads.items()}


RULES = {
    "lamb": optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.1, mask=by_path)),
    "ndim mask": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5, mask=matrices)
    ),
    "ndim labels": optax.partition(
        {1: optax.sgd(0.1, 0.5), 2: optax.adam(0.1)}, lambda p: {n: a.ndim for n, a in p.items()}
    ),
    "lars": optax.lars(10.0),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": contrib.muon(0.1, muon_weight_dimension_numbers=muon_axes),
    "block rms": optax.MultiSteps(optax.clip_by_block_rms(0.5), 2),
    "novograd": optax.lookahead(optax.novograd(0.1), 2, 0.5),
    "own": optax.stateless(normalised),
    "mean": optax.stateless(
        lambda g, _: optax.tree.scale(sum(map(jnp.mean, jax.tree.leaves(g))), g)
    ),
}
NESTINGS = [[nn.Scan], [nn.Ensemble], [nn.Scan, nn.Ensemble], [nn.Ensemble, nn.Scan]]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "nesting"), [(name, NESTINGS[i % 4]) for i, name in enumerate(RULES)]
)
def test_stacks_inside_a_model_get_the_update_of_plain_layers(name, nesting):
    (model, plain), (grads, plain_grads) = pair(nesting, 0), pair(nesting, 1)
    rule = RULES[name]
    close(after_two_steps(model, rule, grads), after_two_steps(plain, rule, plain_grads))


@pytest.mark.long
def test_an_ensemble_of_scans_gives_each_member_the_update_of_plain_layers():
    (a, plain), (b, plain_grads) = pair([nn.Scan], 0), pair([nn.Scan], 1)
    model, grads = stacked(nn.Ensemble, [b, a]), stacked(nn.Ensemble, [a, b])
    expected = after_two_steps(plain, RULES["lamb"], plain_grads)
    close(after_two_steps(model, RULES["lamb"], grads)[len(expected) :], expected)


@functools.cache
def norm_and_linear():
    return nn.Scan(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), 3).init(0)


def decayed(mask, **options):
    model = norm_and_linear()
    opt = ptn.Optimizer(model, optax.adamw(1.0, weight_decay=0.5, mask=mask), **options)
    _, after = jax.jit(ptn.Optimizer.step)(opt, model, jax.tree.map(np.zeros_like, model))
    close(after.block[1].weight, model.block[1].weight / 2)
    return np.unique(after.block[0].weight).item()


def test_a_mask_by_ndim_does_not_decay_the_gains_of_a_scan():
    assert decayed(matrices) == 1.0
    assert decayed(matrices, whole_stacks=True) == 0.5


def test_a_mask_that_allows_for_the_stacks_axis_still_means_what_it_did():
    assert decayed(lambda p: {n: a.ndim > 1 + ("block" in n) for n, a in p.items()}) == 1.0


@pytest.mark.long
def test_a_fixed_mask_names_the_stack_also_for_a_rule_that_takes_norms():
    def rule(model):
        mask = {name: name.endswith("weight") for name in model.trainable_parameters()}
        return optax.lamb(0.1, weight_decay=0.5, mask=mask)

    (model, plain), (grads, plain_grads) = pair([nn.Scan], 0), pair([nn.Scan], 1)
    expected = after_two_steps(plain, rule(plain), plain_grads)
    close(after_two_steps(model, rule(model), grads), expected)
    state = ptn.Optimizer(model, rule(model)).state
    assert state[0].mu["body.block.weight"].shape == (2, 4, 3)


def by_table(grads, parameters):
    return grads | {"body.block.gain": grads["body.block.gain"] * jnp.array([[0.0], [1.0]])}


def by_index(grads, parameters):
    return {name: grad.at[0].set(0) if "block" in name else grad for name, grad in grads.items()}


@pytest.mark.parametrize("by_depth", [by_table, by_index])
def test_a_rule_with_a_rate_for_each_block_keeps_the_whole_stack(by_depth):
    model, _ = pair([nn.Scan], 0)
    found = after_two_steps(model, optax.stateless(by_depth), model)
    close([found[1], found[3]], [model["body"][0].gain, 3 * model["body"][1].gain])


@pytest.mark.long
def test_dimension_numbers_that_count_the_stacks_axis_still_mean_what_they_did():
    def muon(*axes):
        numbers = {"block.weight": contrib.MuonDimensionNumbers(*axes), "block.gain": None}
        return contrib.muon(0.1, muon_weight_dimension_numbers=numbers)

    model, grads = pair([nn.Scan], 0)[0]["body"], pair([nn.Scan], 1)[0]["body"]
    close(after_two_steps(model, muon(2, 1), grads), after_two_steps(model, muon(-1, -2), grads))


def test_a_rule_with_a_keyword_of_its_own_sees_each_block():
    def update(grads, state, parameters, *, length):
        return optax.tree.scale(length, normalised(grads, parameters)), state

    model, _ = pair([nn.Scan], 0)
    opt = ptn.Optimizer(model, optax.GradientTransformationExtraArgs(no_state, update))
    _, after = jax.jit(ptn.Optimizer.step)(opt, model, model, length=2.0)
    change = np.asarray(after["body"].block.gain) - model["body"].block.gain
    close(np.linalg.norm(change, axis=1), np.full(2, 2.0))


def test_a_rule_that_cannot_take_blocks_apart_warns():
    model, _ = pair([nn.Scan], 0)
    fixed = dict.fromkeys(model.trainable_parameters(), True)
    rule = optax.chain(optax.masked(optax.scale(1.0), fixed), optax.stateless(normalised))
    with pytest.warns(UserWarning, match="body.block.gain.*whole_stacks=True"):
        ptn.Optimizer(model, rule)


@pytest.mark.parametrize(
    "rule",
    [
        optax.adamw(optax.cosine_decay_schedule(0.1, 10)),
        RULES["ndim mask"],
        optax.chain(optax.zero_nans(), optax.apply_if_finite(optax.sgd(0.1, 0.9), 2)),
    ],
)
def test_the_update_of_an_elementwise_rule_does_not_grow_with_depth(rule):
    def lines(depth):
        model = stacked(nn.Scan, [Block(np.random.default_rng(0))] * depth)
        traced = jax.make_jaxpr(lambda m: ptn.Optimizer(m, rule).step(m, m))(model)
        return str(traced).count(" = ")

    assert lines(2) == lines(9)


X = np.random.default_rng(0).standard_normal((8, 4), np.float32)


@pytest.mark.long
def test_a_run_whose_rule_saw_whole_stacks_resumes_as_it_was(tmp_path):
    def trainer(**options):
        return ptn.Trainer(norm_and_linear(), optax.novograd(0.1), loss=F.mse_loss, **options)

    whole = trainer(whole_stacks=True)
    _ = whole.fit((X, X), checkpoint=tmp_path / "run")
    with pytest.warns(UserWarning, match="saw each stack as one array"):
        resumed, _ = trainer().fit((X, X), epochs=2, checkpoint=tmp_path / "run")
    assert ptn.tree_equal(resumed, whole.fit((X, X), epochs=2)[0])


@pytest.mark.long
@pytest.mark.parametrize("name", ["lamb", "ndim mask"])
def test_blocks_train_on_a_mesh_and_their_state_is_sharded(name):
    model, mesh = norm_and_linear(), jax.make_mesh((2,), ("data",))
    options = {"loss": F.mse_loss, "mesh": mesh, "sharding": {"*": "data"}}
    trainer, _ = ptn.Trainer(model, RULES[name], **options).step(X, X)
    plain = nn.Sequential(*model)
    expected, _ = ptn.Trainer(plain, RULES[name], loss=F.mse_loss).step(X, X)
    close(trainer.model.state_dict(), expected.model.state_dict())
    moment = optax.tree.get(trainer.optimizer.state, "mu")["block.1.weight"]
    assert moment.addressable_shards[0].data.shape == (3, 2, 4)
    opt, by_hand = jax.jit(ptn.Optimizer.step)(trainer.optimizer, trainer.model, trainer.model)
    assert by_hand.block[1].weight.sharding.spec[1] == "data"
    assert jax.tree.structure(opt) == jax.tree.structure(trainer.optimizer)


def no_state(parameters):
    return ()


def normalised_update(grads, state, parameters):
    return normalised(grads, parameters), state


@pytest.mark.long
def test_an_optimizer_that_takes_blocks_apart_survives_pickling():
    model, _ = pair([nn.Scan], 0)
    opt = ptn.Optimizer(model, optax.GradientTransformation(no_state, normalised_update))
    _, after = jax.jit(ptn.Optimizer.step)(pickle.loads(pickle.dumps(opt)), model, model)
    change = np.asarray(after["body"].block.gain) - np.asarray(model["body"].block.gain)
    close(np.linalg.norm(change, axis=1), np.ones(2))
