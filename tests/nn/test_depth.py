import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = jax.random.normal(jax.random.key(0), (6, 4))


class Block(ptn.Module):
    def __init__(self, lazy=False):
        self.fc = nn.Dense(4) if lazy else nn.Linear(4, 4)
        self.bn = nn.BatchNorm1d(4)
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        return x + self.drop(jnp.tanh(self.drop(self.bn(self.fc(x)))))


def blocks(n=3):
    return [Block().init(seed) for seed in range(n)]


class Twice(ptn.Module):
    body: ptn.Module

    def forward(self, x):
        return self.body(self.body(x))


def close(first, second, atol=2e-5):
    assert list(first) == list(second) if isinstance(first, dict) else True
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), first, second)


@jax.jit
def train(model, x=X):
    def loss(model, x):
        model, y = model.step(x, rng=7)
        return jnp.sin(y).mean(), (y.astype(jnp.float32), model.state_dict())

    (grads, dx), results = jax.grad(loss, (0, 1), has_aux=True)(model, x)
    return results, grads.state_dict(), dx


WRAPPED = {
    "scan": lambda b: nn.Scan(b),
    "remat": lambda b: nn.Sequential(*map(nn.Remat, b)),
    "scan of remat": lambda b: nn.Scan([*map(nn.Remat, b)]),
    "remat of scan": lambda b: nn.Remat(nn.Scan(b)),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)


@each_wrapper
def test_outputs_masks_statistics_and_gradients_equal_the_plain_loop(wrap):
    close(train(Twice(wrap(blocks()))), train(Twice(nn.Sequential(*blocks()))))


@each_wrapper
def test_plain_calls_carry_keys_and_refuse_writes(wrap):
    def without_statistics(block):
        return block.set_submodule("bn", block.bn.eval())

    quiet = [*map(without_statistics, blocks())]
    close(wrap(quiet)(X, rng=3), nn.Sequential(*quiet)(X, rng=3))
    with pytest.raises(RuntimeError, match=r"bn writes .* outside a stateful call"):
        wrap(blocks())(X, rng=0)
    with pytest.raises(RuntimeError, match="no rng="):
        wrap(quiet)(X)


@each_wrapper
def test_a_hand_made_transform_outside_is_still_caught(wrap):
    class Outer(ptn.Module):
        body: ptn.Module

        def forward(self, x):
            return jax.jit(lambda x: self.body(x))(x)

    with pytest.raises(RuntimeError, match="inner JAX transform"):
        Outer(wrap([nn.Dropout(0.5)] * 2))(X, rng=0)
    with pytest.raises(RuntimeError, match="inner JAX transform"):
        _ = Outer(wrap([nn.BatchNorm1d(4).init(0)] * 2)).step(X)


@each_wrapper
def test_hooks_run_in_every_block_and_may_fill_a_buffer(wrap):
    def keep(module, args, output):
        module.seen = output
        return 2 * output

    def hooked(block):
        block = block.register_buffer("seen", None).register_forward_hook(keep)
        return block.register_full_backward_hook(lambda m, given, _: (given[0] / 2,), at="fc")

    results = train(wrap([*map(hooked, blocks(2))]))
    close(results, train(nn.Sequential(*map(hooked, blocks(2)))), 1e-4)
    assert results[0][1]["1.seen"].shape == X.shape


def test_a_block_is_traced_once_however_many_there_are():
    calls = []
    block = Block().register_forward_hook(lambda *_: calls.append(None))

    def size(n):
        model = jax.eval_shape(nn.Scan(block, n).init, 0)
        return len(str(jax.make_jaxpr(lambda m: m.step(X, rng=0))(model)).splitlines())

    assert size(4) == size(64) and len(calls) == 2


def test_remat_keeps_only_its_input_for_the_backward_pass():
    def kept(block):
        x = jnp.ones((7, 4))
        pullback = jax.eval_shape(lambda b: jax.vjp(lambda b, x: b(x), b, x)[1], block)
        return sum(leaf.shape[:1] == (7,) for leaf in jax.tree.leaves(pullback))

    block = nn.Sequential(*[nn.Dense(4, "tanh") for _ in range(4)]).init(0, X)
    everything = jax.checkpoint_policies.everything_saveable
    assert kept(nn.Remat(block)) == 1 < 4 < kept(block) <= kept(nn.Remat(block, policy=everything))


def test_remat_passes_any_arguments_and_results_and_keeps_a_tie_to_the_outside():
    class Inner(ptn.Module):
        count: jax.Array = ptn.field(buffer=True)

        def forward(self, x, *, name, flag):
            self.count += 1
            return {name: x if flag else -x, "a": ("text", None, 3)}

    class Outer(ptn.Module):
        inner: Inner
        count: jax.Array = ptn.field(buffer=True)

        def forward(self, x):
            return self.inner(x, name="z", flag=False), self.count

    model = Outer(nn.Remat(Inner(0.0)), 5.0).tie("inner.count", "count")
    after, (output, count) = model.step(jnp.array(2.0))
    assert list(output.items()) == [("z", -2), ("a", ("text", None, 3))]
    assert count == after.inner.count == 6 and len(jax.tree.leaves(after)) == 1


def test_remat_draws_as_the_plain_block_does_for_a_layer_tied_to_one_outside():
    def model(wrap):
        inner = wrap(nn.Sequential(nn.Dropout(0.5)))
        return nn.Sequential(nn.Dropout(0.5), inner).tie("1.0", "0")

    close(model(nn.Remat)(X, rng=0), model(lambda block: block)(X, rng=0))


def test_a_first_block_may_change_the_dtype_as_under_autocast():
    layers = [nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Dropout(0.5))] * 3
    layers = [layer.init(seed).autocast(jnp.bfloat16) for seed, layer in enumerate(layers)]
    (scan, y), (plain, wanted) = (
        m.step(X, rng=0) for m in (nn.Scan(layers), nn.Sequential(*layers))
    )
    assert y.dtype == jnp.bfloat16 and np.array_equal(y == 0, wanted == 0)
    close(scan.state_dict(), plain.state_dict(), 0.02)


def test_further_inputs_go_to_every_block_and_the_carry_may_be_a_tree():
    class Step(ptn.Module):
        gain: jax.Array

        def forward(self, state, shift, *, scale):
            return {"z": state["z"] * self.gain + shift, "a": state["a"] + scale}

    scan, one = nn.Scan([Step(2.0), Step(3.0)]), jnp.array(1.0)
    assert list(scan({"z": one, "a": one}, 10, scale=5).items()) == [("z", 46), ("a", 11)]


def test_a_block_that_changes_the_shape_is_refused():
    with pytest.raises(ValueError, match=r"must give what it takes.*nn\.Sequential"):
        nn.Scan(nn.MaxPool1d(2), 3)(jnp.ones((1, 16)))


def test_lazy_blocks_are_built_and_drawn_one_by_one():
    model = nn.Sequential(nn.Scan(nn.Remat(Block(lazy=True)), 3), nn.Dense(2)).init(0, X)
    weights = model[0].block.fc.weight
    assert weights.shape == (3, 4, 4) and not np.allclose(weights[0], weights[1])
    assert model[0].block.bn.num_batches_tracked.tolist() == [0, 0, 0]


def test_state_dicts_pass_between_scanned_and_unrolled_models():
    plain = nn.Sequential(nn.Sequential(*blocks()), nn.Linear(4, 2).init(9))
    scanned = nn.Sequential(nn.Scan(Block(), 3), nn.Linear(4, 2)).load_state_dict(
        plain.state_dict()
    )
    assert list(scanned.state_dict()) == list(plain.state_dict())
    assert ptn.tree_equal(scanned.state_dict(), plain.state_dict())
    assert ptn.tree_equal(list(scanned[0]), blocks())
    doubled = {name: 2 * x for name, x in scanned.trainable_parameters().items()}
    close(scanned.with_arrays(doubled)[0][2].fc.bias, 2 * plain[0][2].fc.bias)
    one = scanned.with_arrays({"0.1.fc.bias": jnp.zeros(4)})[0]
    assert not one[1].fc.bias.any() and ptn.tree_equal(one[2], plain[0][2])


def test_a_state_that_does_not_fit_is_reported_by_unrolled_names():
    state = nn.Sequential(*blocks(2)).state_dict()
    with pytest.raises(ValueError, match=r"missing: 2\.fc\.weight"):
        _ = nn.Scan(Block(), 3).load_state_dict(state)
    with pytest.warns(UserWarning, match="missing"), pytest.raises(ValueError, match="Call init"):
        _ = nn.Scan(Block(), 3).load_state_dict(state, strict=False)


@pytest.mark.parametrize("suffix", ["safetensors", "orbax"])
def test_scans_within_scans_and_stacks_are_saved_and_loaded(tmp_path, suffix):
    path, nested = tmp_path / f"model.{suffix}", nn.Scan(nn.Scan(Block(), 2), 2)
    for like in (nested, nn.Ensemble(nested, 2)):
        ptn.save(path, model := like.init(0))
        assert ptn.tree_equal(ptn.load(path, like), model)
    wanted = model.members.block.block.fc.bias[:, 1, 0]
    close(model.state_dict()["members.1.0.fc.bias"], wanted, 0)
    ptn.save(path, model.members)
    assert ptn.tree_equal(ptn.load(path, nested), model.members)


def test_files_pass_between_scanned_and_unrolled_models(tmp_path):
    scan, plain, path = nn.Scan(blocks()), nn.Sequential(*blocks()), tmp_path / "model"
    ptn.save(path, scan)
    assert ptn.tree_equal(ptn.load(path, nn.Sequential(*[Block()] * 3)), plain)
    ptn.save(path, plain)
    assert ptn.tree_equal(ptn.load(path, nn.Scan(Block(), 3)), scan)
    other = nn.Scan(Block(), 3).init(5)
    for only in ("1.fc", "block.fc"):
        ptn.save(tmp_path / "part", scan, only=only)
        for file in (path, tmp_path / "part"):
            mixed = ptn.load(file, other, only=only)
            assert ptn.tree_equal(mixed[1].fc, scan[1].fc)
            assert ptn.tree_equal(mixed[0].fc, (scan if only == "block.fc" else other)[0].fc)
