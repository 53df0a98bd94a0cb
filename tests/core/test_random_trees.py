"""Seeded random module trees, checked against a plain dict that models their ties."""

import pickle
import random
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn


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
