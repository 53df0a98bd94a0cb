import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn

X = jnp.ones((4, 3))


class Agent(ptn.Module):
    actor: ptn.Module
    target: ptn.Module

    def forward(self, x):
        return self.actor(x)


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


class Grows(ptn.Module):
    def build(self, x):
        self.width = x.shape[-1]
        self.offset = ptn.Buffer(jnp.arange(self.width))
        self.layers = []
        for _ in range(2):
            self.layers.append(nn.Dense(self.width))

    def call(self, x, scale=1):
        return scale * self.layers[1](self.layers[0](x))


def test_constructors_allocate_nothing():
    model = nn.Sequential(nn.Linear(10**6, 10**6), nn.BatchNorm1d(10**6))
    assert not jax.tree.leaves(model)
    assert sum(p.size for p in model.parameters()) == 10**12 + 3 * 10**6
    assert jax.eval_shape(model.init, 0)[0].weight.shape == (10**6, 10**6)


def test_each_parameter_comes_from_the_key_and_its_own_path():
    model = mlp().init(0)
    assert ptn.tree_equal(model, mlp().init(jax.random.key(0)))
    assert ptn.tree_equal(model, mlp().init(jax.random.PRNGKey(0)))
    assert not ptn.tree_equal(model, mlp().init(1))
    assert not ptn.tree_equal(model[0], model[1])
    assert ptn.tree_equal(model[1], nn.Sequential(nn.Identity(), nn.Linear(3, 3)).init(0)[1])


def test_a_drawn_backbone_survives_under_a_new_head():
    old = mlp().init(0)
    new = old.set_submodule("1", nn.Dense(7)).init(1, X)
    assert ptn.tree_equal(old[0], new[0]) and new(X).shape == (4, 7)


def test_init_with_nothing_to_draw_warns_only_if_there_are_parameters():
    model = mlp().init(0)
    with pytest.warns(UserWarning, match="nothing to draw") as caught:
        assert ptn.tree_equal(model.init(1), model)
    assert caught[0].filename == __file__
    assert nn.Identity().init(0)(1) == 1


@pytest.mark.parametrize("make", [mlp, lambda: nn.Dense(2), Grows])
@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, lambda m: m.eval().train()])
def test_copies_of_an_undrawn_module_start_equal(make, clone):
    actor = make()
    agent = Agent(actor, clone(actor)).init(0, X)
    assert ptn.tree_equal(agent.actor, agent.target)
    assert len({id(leaf) for leaf in jax.tree.leaves(agent)}) == len(jax.tree.leaves(agent))


def test_a_lazy_copy_keeps_its_own_freezing_and_dtype():
    actor = nn.Dense(2)
    agent = Agent(actor, actor.requires_grad_(False).half()).init(0, X)
    assert list(agent.trainable_parameters()) == ["actor.weight", "actor.bias"]
    np.testing.assert_array_equal(agent.target.weight, agent.actor.weight.astype(jnp.float16))


def test_lazy_copies_may_meet_different_sizes():
    model = nn.Sequential(*[nn.Dense(5)] * 2).init(0, X)
    assert [layer.weight.shape for layer in model] == [(5, 3), (5, 5)]


@pytest.mark.parametrize("example", [X, np.ones((1, 3)), jax.ShapeDtypeStruct((9, 3), jnp.float32)])
def test_build_may_make_constants_statics_and_more_lazy_layers(example):
    model = Grows().init(0, example, scale=2)
    assert model.width == 3 and model.offset.tolist() == [0, 1, 2]
    assert not ptn.tree_equal(model.layers[0], model.layers[1])
    assert ptn.tree_equal(model, Grows().init(0, X)) and model(X).shape == (4, 3)


def test_build_runs_once_on_shapes_and_leaves_statistics_alone():
    seen = []

    class Lazy(ptn.Module):
        def build(self, x):
            seen.append(isinstance(x, jax.core.Tracer))

        def forward(self, x):
            return x

    class Net(ptn.Module):
        def __init__(self):
            self.stem = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
            self.lazy = Lazy()

        def forward(self, x):
            return self.lazy(self.lazy(self.stem(x)))

    model = Net().init(0, X[:1])
    model.eval()(X)
    assert seen == [True] and model.training
    assert model.stem[0].num_batches_tracked == 0 and not model.stem[0].running_mean.any()


def test_build_may_call_a_child_to_learn_a_shape():
    class Probing(ptn.Module):
        def __init__(self):
            self.body = nn.Sequential(nn.Dense(6), nn.BatchNorm1d(6))

        def build(self, x):
            self.head = nn.Linear(self.body(x).shape[-1], 1)

        def forward(self, x):
            return self.head(self.body(x))

    assert Probing().init(0, X).eval()(X).shape == (4, 1)


def test_build_cannot_keep_the_inputs_values():
    class Greedy(ptn.Module):
        def build(self, x):
            self.mean = x.mean()

    with pytest.raises(RuntimeError, match=r"Greedy\.mean depends on the values"):
        _ = Greedy().init(0, X)


@pytest.mark.parametrize("make", [mlp, Grows])
def test_vmap_of_init_is_an_ensemble(make):
    keys = jax.random.split(jax.random.key(0), 3)
    stack = jax.jit(jax.vmap(lambda key: make().init(key, X)))(keys)
    member = jax.tree.map(lambda leaf: leaf[2], stack)
    np.testing.assert_allclose(member(X), make().init(keys[2], X)(X), atol=1e-5)
    assert jax.vmap(mlp().init)(keys)[0].weight.shape == (3, 3, 3)


def test_init_names_a_lazy_layer_that_it_could_not_build():
    with pytest.raises(RuntimeError, match="target stayed unbuilt"):
        _ = Agent(nn.Dense(2), nn.Dense(2)).init(0, X)
    with pytest.raises(ValueError, match=r"actor is lazy.*example_input"):
        _ = Agent(nn.Dense(2), nn.Identity()).init(0)


def test_a_lazy_layer_first_called_inside_a_transform_is_built():
    class Looping(Agent):
        def forward(self, x):
            x, _ = jax.lax.scan(lambda c, _: (self.actor(c), None), x, length=2)
            return jax.checkpoint(nn.Dense.step)(self.target, x)[1]

    with jax.checking_leaks():
        model = Looping(nn.Dense(3), nn.Dense(5)).init(0, X)
    assert model(X).shape == (4, 5)


def test_nothing_traced_during_init_serves_a_real_call():
    helper = jax.jit(lambda layer, x: layer(x))

    class Helped(Agent):
        def forward(self, x):
            return self.target(helper(self.actor, x))

    blank = Helped(nn.Linear(3, 3), nn.Dense(1))
    assert blank.init(0, X)(X).shape == (4, 1)
    with pytest.raises(RuntimeError, match="init"):
        helper(blank.actor, X)


@pytest.mark.parametrize("make", [mlp, Grows, lambda: nn.Dense(2)])
@pytest.mark.parametrize(
    "use",
    [
        lambda m: m(X),
        lambda m: m.step(X),
        lambda m: jax.jit(lambda m: m(X))(m),
        lambda m: jax.grad(lambda m: m(X).sum())(m),
        lambda m: ptn.Optimizer(m, optax.sgd(1)),
        lambda m: m.state_dict(),
    ],
)
def test_using_an_uninitialised_model_names_init(make, use):
    with pytest.raises(RuntimeError, match=r"model\.init\("):
        use(make())


def test_computing_with_an_undrawn_parameter_names_init():
    for use in (lambda w: 2 * w, lambda w: w.T, lambda w: w[0], np.asarray):
        with pytest.raises(RuntimeError, match="init"):
            use(nn.Linear(1, 1).weight)


def test_a_bad_key_or_initialiser_is_a_clear_error():
    with pytest.raises(TypeError, match="key or an int"):
        _ = mlp().init(X)
    with pytest.raises(ValueError, match="vmap"):
        _ = mlp().init(jax.random.split(jax.random.key(0)))
    with pytest.raises(ValueError, match=r"initialiser of bias returned float32\[1\]"):
        _ = nn.Linear(2, 3, bias_init=lambda *_: jnp.ones(1)).init(0)


def test_a_fields_default_is_drawn_afresh_for_each_instance():
    class Block(ptn.Module):
        w: jax.Array = ptn.Parameter(shape=(2,), init=jax.nn.initializers.normal())
        fc: nn.Dense = nn.Dense(3)

        def forward(self, x):
            return self.fc(x)

    first, second = nn.Sequential(Block(), Block()).init(0, X)
    assert (first.w != second.w).all() and (first.fc.weight != second.fc.weight).all()


def test_a_jitted_init_tells_copies_from_strangers():
    init, layer = jax.jit(lambda model: model.init(0)), nn.Linear(3, 3)
    assert ptn.tree_equal(*init(nn.Sequential(layer, layer))) and not ptn.tree_equal(*init(mlp()))


def test_children_made_in_build_take_the_layers_modes():
    model = Grows().eval().autocast(jnp.bfloat16).init(0, X)
    assert ptn.tree_equal(model, Grows().init(0, X).eval().autocast(jnp.bfloat16))


def test_a_build_written_for_keras_is_told_what_it_gets():
    class Keras(ptn.Module):
        def build(self, input_shape):
            self.width = len(input_shape)

        def call(self, x):
            return x

    with pytest.raises(TypeError, match=r"Keras.build takes input_shape.*x\.shape"):
        _ = Keras().init(0, jnp.ones((3, 2)))
