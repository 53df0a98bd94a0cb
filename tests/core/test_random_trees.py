"""Seeded random module trees, and the deepest ones allowed."""

import copy
import pickle
import random
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class Pair(typing.NamedTuple):
    left: object
    right: object


class Branch(ptn.Module):
    def __init__(self, rand, depth):
        self.w = np.float32([rand.random()])
        self.calls = ptn.Buffer(np.float32([0]))
        self.tag = rand.choice([None, "tag", 3, jnp.tanh, [1, 2]])
        children = [Branch(rand, depth - 1) for _ in range(rand.randint(1, 2) if depth else 0)]
        packers = [list, tuple, lambda c: dict(zip("ba", c, strict=False))]
        self.below = rand.choice([*packers, lambda c: Pair(tuple(c), "static")])(children)

    def forward(self):
        self.calls += 1
        below = self.below.left if isinstance(self.below, Pair) else self.below
        return self.w[0] + sum(c() for c in (below.values() if hasattr(below, "keys") else below))


def tangled(seed):
    """A model with random ties, and for each parameter's name a one-item list that ties share."""
    rand = random.Random(seed)
    model = Branch(rand, 3)
    cells = {name: [float(value[0])] for name, value in model.named_parameters()}
    leaves = [name for name, m in model.named_modules() if isinstance(m, Branch) and not m.below]
    rand.shuffle(leaves)
    for alias, source in [leaves[:2]] if len(leaves) > 1 else []:
        model = model.tie(alias, source)
        cells[f"{alias}.w"] = cells[f"{source}.w"]
    for _ in range(3):
        alias, source = rand.sample(list(dict(model.named_parameters())), 2)
        old, model = cells[alias], model.tie(alias, source)
        cells = {name: cells[source] if cell is old else cell for name, cell in cells.items()}
    return model, cells


@pytest.mark.parametrize("seed", range(25))
def test_a_random_tree_keeps_every_promise(seed, tmp_path):
    model, cells = tangled(seed)
    before = pickle.loads(pickle.dumps(model))
    assert len(model.trainable_parameters()) == len({id(cell) for cell in cells.values()})

    name = random.Random(seed).choice(list(cells))
    changed, cells[name][0] = model.with_arrays({name: np.float32([9])}), 9.0
    assert {n: float(changed.get_parameter(n)[0]) for n in cells} == {
        n: c[0] for n, c in cells.items()
    }

    stepped, total = changed.step()
    assert total == pytest.approx(sum(cell[0] for cell in cells.values()))
    assert sum(stepped.buffers()) == len(cells)
    assert ptn.tree_equal(jax.jit(Branch.step)(changed)[0], stepped)
    assert jax.tree.structure(stepped) == jax.tree.structure(model)

    grads = jax.grad(lambda m: m.step()[1])(model)
    for name, cell in cells.items():
        assert grads.get_parameter(name) == sum(other is cell for other in cells.values())

    ptn.save(tmp_path / "tree", stepped)
    for like in (model, Branch(random.Random(seed), 3)):
        assert ptn.tree_equal(ptn.load(tmp_path / "tree", like), stepped)
    assert ptn.tree_equal(model, before)


WIDTH, BATCH = 3, 4


class Residual(ptn.Module):
    def __init__(self, layers):
        self.layers = dict(zip("ba", layers, strict=True))

    def forward(self, x):
        for layer in self.layers.values():
            x = x + layer(x)
        return x


class Committee(ptn.Module):
    members: nn.Ensemble

    def forward(self, x):
        return self.members(x).mean(0)


def network(rand, wrappers):
    """An undrawn model that has these wrappers, one inside another, among random layers."""

    def layer():
        plain = [nn.Linear(WIDTH, WIDTH), nn.Dense(WIDTH, "tanh"), nn.BatchNorm1d(WIDTH)]
        return rand.choice([*plain, nn.Dropout(0.3), jnp.sin])

    model = nn.Sequential(nn.Dense(WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))
    for wrapper in wrappers:
        if wrapper is nn.Ensemble:
            model = Committee(nn.Ensemble(model, rand.randint(1, 3)))
        else:
            model = nn.Scan(model, rand.randint(1, 3)) if wrapper is nn.Scan else nn.Remat(model)
        pair = rand.sample([model, layer()], 2)
        model = rand.choice([model, nn.Sequential(*pair), Residual(pair)])
    return model


def bits(model):
    leaves, structure = jax.tree.flatten(model)
    return structure, [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in leaves]


@pytest.mark.parametrize("seed", [1, 2])
def test_scans_remats_and_ensembles_nest_in_any_order_and_keep_every_promise(seed, tmp_path):
    kinds = [nn.Remat, nn.Ensemble, nn.Scan]
    undrawn = network(random.Random(seed), kinds if seed % 2 else kinds[::-1])
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((BATCH, WIDTH), np.float32)
    shapes = jax.eval_shape(lambda: undrawn.init(seed, x))

    def draw(path, like):
        count = "num_batches_tracked" in jax.tree_util.keystr(path)
        values = generator.uniform(0.1, 1, like.shape).astype(like.dtype)
        return jax.device_put(np.ceil(9 * values) if count else values)

    model = jax.tree.map_with_path(draw, shapes)
    before = bits(model)

    leaves, structure = jax.tree.flatten(model)
    assert bits(jax.tree.unflatten(structure, leaves)) == before
    assert bits(pickle.loads(pickle.dumps(model))) == before

    def run(model):
        return model.step(x, rng=seed)

    stepped, _ = eager = run(model)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), jax.jit(run)(model), eager
    )
    assert jax.tree.structure(stepped) == structure
    assert all(map(np.array_equal, stepped.parameters(), model.parameters()))
    assert not any(map(np.array_equal, stepped.buffers(), model.buffers()))

    ptn.save(tmp_path / "tree", stepped)
    for like in (model, undrawn):
        assert bits(ptn.load(tmp_path / "tree", like)) == bits(stepped)
    assert bits(model.load_state_dict(stepped.state_dict())) == bits(stepped)
    assert bits(model) == before


class Wrapper(ptn.Module):
    inner: ptn.Module

    def forward(self, x):
        return self.inner(x)


def test_a_model_at_the_nesting_limit_works_everywhere_and_one_deeper_is_refused(tmp_path):
    undrawn, x = nn.Dense(2), np.float32([[1, 2, 3]])
    for _ in range(50):
        undrawn = Wrapper(nn.Sequential(undrawn))
    model = undrawn.init(0, x)
    weight, bias = model.parameters()
    np.testing.assert_allclose(model(x), x @ np.asarray(weight).T + np.asarray(bias), 1e-5)
    assert "in_features=3" in repr(model)
    assert len(ptn.inspect(model, x, loss=jnp.sum).layers) >= 100
    ptn.save(tmp_path / "deep", model)
    assert ptn.tree_equal(ptn.load(tmp_path / "deep", undrawn), model)
    assert ptn.tree_equal(pickle.loads(pickle.dumps(model)), model)
    assert ptn.tree_equal(copy.deepcopy(model), model)
    with pytest.raises(ValueError, match="100 deep"):
        Wrapper(model)
