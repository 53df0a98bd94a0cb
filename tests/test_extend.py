"""What a layer author gets from `pytreenet.extend`. docs/extending.md has more, which also runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import extend, nn
from pytreenet.nn import functional as F

X = jnp.sin(jnp.arange(24.0)).reshape(6, 4)


def assert_close(ours, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, expected)


def block():
    return nn.Sequential(nn.Dense(4), nn.BatchNorm1d(4), nn.Dropout(0.5))


class Chain(extend.Stacked, child="links", numbered=True):
    def forward(self, x):
        lift = extend.StackLift(self)
        if not lift.needs_unrolling:
            body = lambda x, each: lift.run(each[1], lambda link: link(x), each[0])  # noqa: E731
            x, changes = jax.lax.scan(body, x, (jnp.arange(self.n), lift.arrays))
            lift.finish(changes)
            return x
        all_changes = []
        for index in range(self.n):
            rows = [array[index] for array in lift.arrays]
            x, changes = lift.run(rows, lambda link, x=x: link(x), index)
            all_changes.append(changes)
        lift.finish(*all_changes)
        return x


class Runs(ptn.Module):
    """Calls `program(self.layer, x)` as its forward."""

    layer: ptn.Module
    program: object

    def forward(self, x):
        return self.program(self.layer, x)


@pytest.fixture(scope="module")
def chain():
    return Chain(block(), 3).init(0, X)


# A stack of one's own


def test_a_users_scan_equals_the_plain_loop(chain):
    plain = nn.Sequential(*chain)
    assert not np.array_equal(chain[0][0].weight, chain[1][0].weight)
    (after, output), (plain_after, expected) = chain.step(X, rng=1), plain.step(X, rng=1)
    assert_close(output, expected)
    assert_close(after.state_dict(), plain_after.state_dict())
    assert_close(after.eval()(X), plain_after.eval()(X))
    with pytest.raises(RuntimeError, match="outside a stateful call"):
        chain(X, rng=1)


def test_inspect_and_summary_see_into_a_users_scan(chain):
    plain = nn.Sequential(*chain)
    ours, theirs = (ptn.inspect(m, X, rng=1, loss=lambda y: (y**2).sum()) for m in (chain, plain))
    assert list(ours.blobs)[1:] == list(theirs.blobs)[1:]
    for name in list(ours.blobs)[1:]:
        np.testing.assert_allclose(ours.blobs[name].data, theirs.blobs[name].data, atol=1e-5)
        np.testing.assert_allclose(ours.blobs[name].diff, theirs.blobs[name].diff, atol=1e-4)
    summary = ptn.summary(Chain(block(), 3), X)
    assert list(summary.layers) == ["*", "*.0", "*.1", "*.2"]
    assert summary.flops == summary.layers["*.0"].flops == 3 * 2 * 6 * 4 * 4
    assert summary.layers["*.0"].output.shape == (6, 4)


def test_a_users_scan_loads_the_file_of_the_plain_loop(chain, tmp_path):
    ptn.save(tmp_path / "plain", nn.Sequential(*chain))
    like = Chain(block(), 3).init(1, X)
    assert ptn.tree_equal(ptn.load(tmp_path / "plain", like), chain)


def test_blocks_that_never_ran_keep_their_state(chain):
    class Middle(extend.Stacked, child="links", numbered=True):
        def forward(self, x):
            lift = extend.StackLift(self)
            x, changes = lift.run([array[1] for array in lift.arrays], lambda link: link(x), 1)
            lift.finish(changes)
            return x

    after, _ = Middle(chain.links).step(X, rng=0)
    assert after.links[1].num_batches_tracked.tolist() == [0, 1, 0]


class Backwards(extend.Stacked, child="links", numbered=True):
    def forward(self, x, finish=lambda lift, changes: lift.finish(changes)):
        lift = extend.StackLift(self)
        rows = jax.tree.map(lambda array: array[::-1], (jnp.arange(self.n), lift.arrays))
        x, changes = jax.lax.scan(
            lambda x, each: lift.run(each[1], lambda f: f(x), each[0]), x, rows
        )
        finish(lift, changes)
        return x


def test_each_block_gets_its_own_writes_in_whatever_order_the_blocks_ran():
    model = Backwards(nn.BatchNorm1d(4, momentum=1.0), 3).init(0)
    after, _ = jax.jit(lambda model: model.step(X + 5))(model)
    assert_close(after.links.running_mean, jnp.stack([jnp.zeros(4), jnp.zeros(4), X.mean(0) + 5]))
    with pytest.raises(ValueError, match="not given those changes"):
        model.step(X, finish=lambda lift, changes: lift.finish())
    with pytest.raises(RuntimeError, match="finished already"):
        model.step(X, finish=lambda lift, changes: [lift.finish(changes) for _ in range(2)])


@pytest.mark.parametrize("kind", [nn.Scan, Chain, Backwards, nn.Ensemble])
def test_a_stack_runs_with_jit_disabled(kind):
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0 if kind is Backwards else 0.5)]
    model = kind(nn.Sequential(*layers), 2).init(0)
    expected = model.step(X, rng=0)
    with jax.disable_jit():
        assert_close(model.step(X, rng=0), expected)


def test_trainer_trains_each_model_of_a_marked_stack_alone():
    class Committee(extend.Stacked, child="voters"):
        @extend.independent_members(in_axes=lambda self: None)
        def forward(self, x):
            lift = extend.StackLift(self)
            one = lambda rows, index: lift.run(rows, lambda voter: voter(x), index)  # noqa: E731
            output, changes = jax.vmap(one)(lift.arrays, jnp.arange(self.n))
            lift.finish(changes)
            return output

    models = [nn.Linear(4, 4).init(seed) for seed in range(2)]
    trainer, losses = ptn.Trainer(Committee(models), optax.adam(0.1), loss=F.mse_loss).step(X, X)
    for index, model in enumerate(models):
        alone, loss = ptn.Trainer(model, optax.adam(0.1), loss=F.mse_loss).step(X, X)
        assert_close((losses[index], trainer.model[index]), (loss, alone.model))
        assert_close(trainer.model(X)[index], alone.model(X))
        assert_close(trainer.predict(X)[index], alone.model(X))


def test_a_stacked_class_must_name_its_field():
    with pytest.raises(TypeError, match='child="block"'):

        class Nameless(extend.Stacked):
            pass


# Lifting one layer


def once(transform):
    def program(layer, x):
        lift = extend.Lift(layer)
        y, changes = transform(lambda arrays: lift.run(arrays, lambda inner: inner(x)))(lift.arrays)
        lift.finish(changes)
        return y

    return program


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_a_lifted_layer_keeps_its_state_its_keys_and_its_blobs(transform):
    layer = block().init(0, X)
    lifted, plain = Runs(layer, once(transform)), Runs(layer, lambda layer, x: layer(x))
    (after, output), (plain_after, expected) = lifted.step(X, rng=1), plain.step(X, rng=1)
    assert_close((output, after.layer), (expected, plain_after.layer))
    ours, theirs = (ptn.inspect(m, X, rng=1, loss=lambda y: (y**2).sum()) for m in (lifted, plain))
    assert list(ours.blobs) == list(theirs.blobs)
    assert_close(ours.blobs["layer.1"].diff, theirs.blobs["layer.1"].diff)


def over_rows(repeats):
    def program(layer, x):
        lift = extend.Lift(layer, repeats=repeats)

        def one(row, index):
            return lift.run(lift.arrays, lambda inner: inner(row), index if repeats else None)

        y, changes = jax.vmap(one)(x, jnp.arange(len(x)))
        lift.finish(changes)
        return y

    return program


def test_each_repeat_draws_its_own_keys_and_has_its_own_gradient():
    model, ones = Runs(nn.Dropout(0.5), over_rows(4)), jnp.ones((4, 64))
    assert len({tuple(row) for row in model(ones, rng=0).tolist()}) == 4
    weights = jnp.arange(4.0)[:, None]
    blob = ptn.inspect(model, ones, rng=0, loss=lambda y: (weights * y).sum()).blobs["layer"]
    np.testing.assert_array_equal(blob.data, model(ones, rng=0))
    np.testing.assert_array_equal(blob.diff, weights * ones)


def test_a_loop_carries_the_layers_state():
    def program(layer, x):
        lift = extend.Lift(layer, repeats=3)

        def body(index, carry):
            y, changes = lift.run(carry[1], lambda inner: inner(carry[0]) + 1, index)
            return y, lift.updated(carry[1], changes)

        x, arrays = jax.lax.fori_loop(0, 3, body, (x, lift.arrays))
        lift.finish(arrays=arrays)
        return x

    norm = nn.BatchNorm1d(4).init(0)
    model = Runs(norm, program)
    after, output = model.step(X)
    expected = X
    for _ in range(3):
        norm, expected = norm.step(expected)
        expected += 1
    assert_close((output, after.layer), (expected, norm))
    assert model.eval()(X).shape == X.shape  # Nothing is written, so a plain call will do.
    assert list(ptn.inspect(model, X, loss=jnp.sum).blobs) == ["x"]


def test_a_lift_that_would_repeat_a_mask_is_refused():
    with pytest.raises(ValueError, match=r"leading axes \(6,\).*repeats=n"):
        Runs(nn.Dropout(0.5), over_rows(None))(X, rng=0)

    def in_a_loop(layer, x):
        lift = extend.Lift(layer)
        x = jax.lax.fori_loop(0, 3, lambda _, x: lift.run(lift.arrays, lambda f: f(x))[0], x)
        lift.finish()
        return x

    with pytest.raises(ValueError, match=r"drew keys.*repeats=n"):
        Runs(nn.Dropout(0.5), in_a_loop)(X, rng=0)


def twice(jit, finish):
    def program(layer, x):
        lift = extend.Lift(layer)
        run = jit(lambda arrays: lift.run(arrays, lambda inner: inner(x)))
        (first, early), (second, late) = run(lift.arrays), run(lift.arrays)
        finish(lift, early, late)
        return first, second

    return program


@pytest.mark.parametrize("outer", [lambda function: function, jax.jit])
@pytest.mark.parametrize("finish", [extend.Lift.finish, lambda lift, _, late: lift.finish(late)])
def test_a_jitted_run_that_is_called_twice_is_refused(outer, finish):
    with pytest.raises(ValueError, match=r"layer drew keys .* traced once and called again"):
        outer(lambda model: model(X, rng=0))(Runs(nn.Dropout(), twice(jax.jit, finish)))
    with pytest.raises(ValueError, match=r"lift\.updated"):
        outer(lambda model: model.step(X))(Runs(nn.BatchNorm1d(4), twice(jax.jit, finish)).init(0))


def test_a_new_function_for_each_call_draws_as_the_plain_layer_does():
    def anew(function):
        return lambda arrays: jax.jit(lambda arrays: function(arrays))(arrays)

    lifted = Runs(nn.Dropout(), twice(anew, extend.Lift.finish))
    plain = Runs(nn.Dropout(), lambda layer, x: (layer(x), layer(x)))
    assert_close(lifted(X, rng=0), plain(X, rng=0))


def test_changes_may_pass_through_several_transforms():
    def nested(function):
        inner = jax.jit(jax.checkpoint(function))
        return lambda arrays: jax.tree.map(jnp.copy, jax.vjp(inner, arrays, has_aux=True)[::2])

    lifted, plain = Runs(nn.Dropout(), once(nested)), Runs(nn.Dropout(), lambda layer, x: layer(x))
    assert_close(*(jax.grad(lambda x, m=m: m(x, rng=0).sum())(X) for m in (lifted, plain)))


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.vmap, jax.checkpoint, lambda function: lambda x: jax.lax.map(function, x)],
)
def test_a_layer_that_a_transform_closes_over_can_neither_draw_nor_write(transform):
    def program(layer, x):
        return transform(lambda x: layer(x))(x)

    for layer in (nn.Dropout(), nn.BatchNorm1d(4), nn.Remat(nn.Dropout())):
        with pytest.raises(RuntimeError, match="inside an inner JAX transform"):
            Runs(layer, program).init(0).step(jnp.ones((2, 4, 4)), rng=0)


def test_a_lift_that_would_lose_a_write_is_refused():
    def never_finishes(layer, x):
        lift = extend.Lift(layer)
        return lift.run(lift.arrays, lambda inner: inner(x))[0]

    norm = nn.BatchNorm1d(4).init(0)
    with pytest.raises(RuntimeError, match=r"layer wrote .* never finished"):
        Runs(norm, never_finishes).step(X)
    with pytest.raises(ValueError, match=r"lift\.updated"):
        Runs(norm, over_rows(2)).step(X.reshape(2, 3, 4))


def test_a_lift_refuses_to_undo_a_write_or_to_drop_one():
    def writes_outside_too(layer, x):
        lift = extend.Lift(layer)
        y, changes = lift.run(lift.arrays, lambda inner: inner(layer(x)))
        lift.finish(changes)
        return y

    def never_carries(layer, x):
        lift = extend.Lift(layer, repeats=1)
        y, _ = lift.run(lift.arrays, lambda inner: inner(x), 0)
        lift.finish(arrays=lift.arrays)
        return y

    norm = nn.BatchNorm1d(4).init(0)
    with pytest.raises(RuntimeError, match="both inside a lift and outside it"):
        Runs(norm, writes_outside_too).step(X)
    with pytest.raises(ValueError, match=r"lift\.updated"):
        Runs(norm, never_carries).step(X)


def test_runs_past_repeats_and_shards_never_share_a_mask():
    def past_repeats(layer, x):
        lift = extend.Lift(layer, repeats=1)
        one = lambda row, index: lift.run(lift.arrays, lambda f: f(row), index)[0]  # noqa: E731
        y = jax.vmap(one)(x, jnp.arange(len(x)))
        lift.finish()
        return y

    def in_shards(layer, x):
        lift, mesh = extend.Lift(layer), jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
        one = lambda rows: lift.run(lift.arrays, lambda f: f(rows))[0]  # noqa: E731
        return jax.shard_map(one, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)

    ones = jnp.ones((4, 64))
    assert len({tuple(row) for row in Runs(nn.Dropout(), past_repeats)(ones, rng=0).tolist()}) == 4
    with pytest.raises(ValueError, match="every shard would get the same keys"):
        Runs(nn.Dropout(), in_shards)(ones, rng=0)


def test_init_builds_lazy_layers_inside_a_lift_and_after_one():
    def carried(layer, x):
        lift = extend.Lift(layer, repeats=1)
        y, changes = lift.run(lift.arrays, lambda inner: inner(x), 0)
        lift.finish(arrays=lift.updated(lift.arrays, changes))
        return y

    inside, before = Runs(nn.Dense(3), once(jax.jit)), Runs(nn.BatchNorm1d(3), carried)
    model = nn.Sequential(inside, before, nn.Dense(2)).init(0, X)
    assert (model[0].layer.weight.shape, model[2].weight.shape) == ((3, 4), (2, 3))


def test_a_lift_outside_a_call_is_refused():
    with pytest.raises(RuntimeError, match="inside forward"):
        extend.Lift(nn.ReLU())


def test_a_slice_of_a_users_layer_list_keeps_its_other_fields():
    class Scaled(extend.LayerList):
        scale: float = 1.0

        def forward(self, x):
            return self.scale * sum(layer(x) for layer in self)

    model = Scaled({"first": nn.ReLU(), "second": jnp.square}, scale=10.0)
    assert (model(3.0), model[:](3.0), model[1:](3.0)) == (120, 120, 90)


# Rules for loading


class Gain(extend.LoadingRules, ptn.Module):
    def __init__(self):
        self.weight = ptn.Parameter(shape=(2,), init=jax.nn.initializers.ones)
        self.uses = ptn.Buffer(shape=())

    def rename_on_load(self, name):
        return {"gamma": "weight", "obsolete": None}.get(name, name)

    def optional_on_load(self):
        return ["uses"]


class OldGain(ptn.Module):
    gamma: jax.Array
    obsolete: jax.Array


@pytest.mark.parametrize("hold", [lambda: [Gain(), Gain()], lambda: nn.Scan(Gain(), 2)])
def test_a_layers_rules_hold_for_dicts_and_for_files(hold, tmp_path):
    old = nn.ModuleDict({"body": [OldGain([1.0, 2.0], 0.0), OldGain([3.0, 4.0], 0.0)]})
    ptn.save(tmp_path / "old", old)
    like = nn.ModuleDict({"body": hold()})
    for loaded in (like.load_state_dict(old.state_dict()), ptn.load(tmp_path / "old", like)):
        assert [layer.weight.tolist() for layer in loaded["body"]] == [[1, 2], [3, 4]]
        assert loaded["body"][1].uses == 0


def test_optional_arrays_that_loading_draws_differ_from_layer_to_layer():
    class Noisy(Gain):
        def __init__(self):
            self.uses = ptn.Parameter(shape=(2,), init=jax.random.normal)

    first, second = nn.ModuleList([Noisy(), Noisy()]).load_state_dict({})
    assert not np.array_equal(first.uses, second.uses)


def test_the_rules_of_a_layer_that_loading_builds_hold_too(tmp_path):
    def lazy(make):
        return type("Lazy", (ptn.Module,), {
            "build": lambda self, x: setattr(self, "gain", make()),
            "forward": lambda self, x: x,
        })()  # fmt: skip

    ptn.save(tmp_path / "old", lazy(lambda: OldGain([1.0, 2.0], 0.0)).init(0, X))
    assert ptn.load(tmp_path / "old", lazy(Gain)).gain.weight.tolist() == [1, 2]


# Recursion without end


def test_a_constructor_that_constructs_itself_without_end_is_named():
    class Tree(ptn.Module):
        def __init__(self):
            self.branches = nn.Sequential(nn.ReLU(), Tree())

    with pytest.raises(ValueError, match="constructor of Tree constructs another Tree without end"):
        Tree()
    assert len(nn.Sequential(nn.ReLU())) == 1


def test_remat_nested_past_pythons_stack_is_named():
    model = nn.Tanh()
    for _ in range(95):
        model = nn.Remat(nn.Sequential(model))
    with pytest.raises(RecursionError, match=r"Remat layers nested .* side by side"):
        jax.grad(lambda x: model(x))(1.0)
