import concurrent.futures
import copy
import dataclasses
import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class World(ptn.Module):
    p: jax.Array
    v: jax.Array

    @ptn.stateful(jit=True)
    def step(self, dt):
        self.v += -9.8 * dt
        self.p += self.v * dt


class PlainWorld(World):
    @ptn.stateful
    def step(self, dt):
        super().step(dt)


class JittedWorld(World):
    @jax.jit
    @ptn.stateful
    def step(self, dt):
        self.v += -9.8 * dt
        self.p += self.v * dt


class ReplacingWorld(World):
    @jax.jit
    def step(self, dt):
        v = self.v - 9.8 * dt
        return self.replace(p=self.p + v * dt, v=v)


WORLDS = [World, PlainWorld, JittedWorld, ReplacingWorld]


class Count(ptn.Module):
    n: jax.Array = ptn.field(buffer=True, default=0.0)

    def forward(self, x):
        self.n += 1
        return x


class Noise(ptn.Module):
    def forward(self, x=0.0):
        return x + jax.random.uniform(self.next_key())


def model_of(forward, **fields):
    class Model(ptn.Module):
        def __init__(self):
            for name, value in fields.items():
                setattr(self, name, value)

    Model.forward = forward
    return Model()


@pytest.mark.parametrize("cls", WORLDS)
def test_a_world_of_integers_falls_as_arithmetic_says(cls):
    world = first = cls(jnp.array([0, 0]), jnp.array([1, 1]))
    for _ in range(1000):
        world = world.step(0.01)
    np.testing.assert_allclose([world.p, world.v], [[-480.49] * 2, [-97.0] * 2], rtol=1e-4)
    assert first.p.tolist() == [0, 0] and first.v.tolist() == [1, 1]


@pytest.mark.parametrize("cls", WORLDS)
def test_worlds_scan_and_vmap(cls):
    def fall(speed):
        world = cls(jnp.zeros(2), jnp.full(2, speed))
        return jax.lax.scan(lambda w, _: (w.step(0.01), None), world, length=1000)[0]

    np.testing.assert_allclose(fall(1.0).p, -480.49, rtol=1e-4)
    speeds = np.linspace(1, 5, 100)
    worlds = jax.vmap(fall)(speeds)
    np.testing.assert_allclose(worlds.p[:, 0], -490.49 + 10 * speeds, rtol=1e-4)
    np.testing.assert_allclose(worlds.v[:, 1], speeds - 98, rtol=1e-4)


def test_gradients_flow_through_steps():
    assert jax.grad(lambda w: w.step(0.5).step(0.5).p)(World(0, 1)).v == 1


def test_step_always_gives_a_pair_and_any_method_can_be_made_stateful():
    model, output = Count().step(None)
    assert model.n == 1 and output is None
    model, output = ptn.stateful(Count.forward)(model, 0)
    assert model.n == 2 and output == 0
    assert ptn.stateful(World.step)(World(0, 0), 1.0).v == pytest.approx(-9.8)
    with pytest.raises(TypeError, match="unbound"):
        ptn.stateful(model.forward)


def test_returning_replace_from_a_stateful_method_is_an_error():
    for body in (lambda w: w.replace(p=1), lambda w: (w.replace(p=1).replace(v=1), 0)):
        with pytest.raises(TypeError, match="replace"):
            _ = ptn.stateful(body)(World(0, 0))


def test_a_stateful_method_works_in_place_on_a_draft():
    def forward(self):
        self.world.step(1.0)
        self.world = self.world.step(1.0)
        same, x = self.count.step(7)
        return same is self.count, x

    model, result = model_of(forward, world=World(0, 0), count=Count()).step()
    assert result == (True, 7) and model.world.v == pytest.approx(-19.6) and model.count.n == 1


def test_children_swap_as_in_ordinary_python():
    def forward(self):
        self.a, self.b = self.b, self.a
        self.a(0)

    model, _ = model_of(forward, a=Count(10), b=Count(20)).step()
    assert (model.a.n, model.b.n) == (21, 10)


def test_copy_of_a_draft_is_a_snapshot_and_an_escaped_draft_is_frozen():
    escaped = []

    def forward(self):
        before = copy.copy(self)
        self.count(0)
        escaped.append(self.count)
        return before

    model, before = model_of(forward, count=Count()).step()
    assert (before.count.n, model.count.n, escaped[0].n) == (0, 1, 1)
    for frozen in (before.count, escaped[0]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            frozen.n = 3


def test_an_exception_leaves_the_receiver_whole_and_gains_one_note():
    def forward(self, x):
        return self.inner(self.count(x))

    inner = nn.Sequential(nn.Identity(), model_of(lambda self, x: {}["absent"]))
    model = model_of(forward, count=Count(), inner=inner)
    with pytest.raises(KeyError) as caught:
        _ = model.step(jnp.ones((2, 3)))
    assert caught.value.__notes__ == ["In layer inner.1 (Model), called with float32[2, 3]."]
    assert model.count.n == 0


def test_threads_may_share_a_model():
    model = model_of(lambda self, k: [self.count(0) for _ in range(k)], count=Count())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda k: model.step(k)[0].count.n, range(40)))
    assert counts == list(range(40)) and model.count.n == 0


def test_an_old_state_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model, _ = nn.Sequential(Count()).step(0)
        old = weakref.ref(model[0].n)
        model, _ = model.step(0)
        assert old() is None
    finally:
        gc.enable()


def test_a_write_outside_a_stateful_call_names_the_layer_and_the_fix():
    with pytest.raises(RuntimeError, match=r"encoder\.0 writes 'n'.*model\.step\(x\)"):
        model_of(lambda self, x: self.encoder(x), encoder=nn.Sequential(Count()))(0)


@pytest.mark.parametrize(
    "write",
    [
        lambda self: setattr(self, "count", self.count + 1),
        lambda self: setattr(self, "count", jnp.ones(())),
        lambda self: setattr(self, "fresh", "text"),
        lambda self: setattr(self, "drop", self.drop.replace(p=0.1)),
        lambda self: setattr(self, "drop", nn.Identity()),
        lambda self: delattr(self, "count"),
    ],
)
def test_a_draft_cannot_change_a_static_value(write):
    with pytest.raises(TypeError, match=r"(count|fresh|drop).* static"):
        _ = model_of(write, count=0, drop=nn.Dropout(0.5)).step()


def test_a_draft_may_fill_none_and_repeat_a_static_value():
    def forward(self):
        self.cache, self.size, self.total = jnp.ones(2), 3, 0

    model, _ = model_of(forward, cache=ptn.Buffer(None), size=3, total=jnp.ones(())).step()
    assert list(dict(model.named_buffers())) == ["cache"] and model.total.dtype == jnp.float32


def test_buffers_are_detached_on_entry_but_values_written_keep_their_gradients():
    def forward(self):
        stale = self.b * self.frozen
        self.b = 3 * self.w
        return stale + self.b

    frozen = ptn.Parameter(2.0, requires_grad=False)
    model = model_of(forward, w=jnp.array(1.0), b=ptn.Buffer(5.0), frozen=frozen)
    grads = jax.grad(lambda m: m.step()[1])(model)
    assert (grads.w, grads.b, grads.frozen) == (3, 0, 0)


def test_each_path_and_each_call_draws_differently_and_reproducibly():
    model = model_of(lambda self: jnp.array([self.a(), self.a(), self.b()]), a=Noise(), b=Noise())
    draws = model(rng=jax.random.key(1))
    assert len({*draws.tolist(), *model(rng=2).tolist()}) == 6
    for same in (jax.jit(lambda k: model(rng=k))(jax.random.PRNGKey(1)), model.step(rng=1)[1]):
        np.testing.assert_array_equal(draws, same)


def test_a_childs_own_rng_serves_it_as_if_it_stood_alone():
    model = model_of(lambda self: jax.vmap(lambda k: self.a(rng=k))(jnp.arange(2)), a=Noise())
    assert model().tolist() == [Noise()(rng=0), Noise()(rng=1)]


def test_a_draw_without_rng_names_the_layer_and_the_argument():
    with pytest.raises(RuntimeError, match=r"^0 draws.*rng=key"):
        nn.Sequential(Noise())(0.0)
    with pytest.raises(RuntimeError, match="stateful"):
        Noise().forward()
    with pytest.raises(TypeError, match="next_key"):
        ptn.stateful(lambda self, rng: None)


INNER = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "grad": jax.grad,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x > 0, f, f, x),
}


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
@pytest.mark.parametrize("child", [Count(), Noise()], ids=["write", "draw"])
def test_a_write_or_draw_inside_an_inner_transform_is_an_error(outer, inner, child):
    model = model_of(lambda self, x: inner(lambda x: self.child(x))(x), child=child)
    with pytest.raises(RuntimeError, match=r"^child .*inner JAX transform"):
        outer(lambda m: m.step(jnp.array(1.0), rng=0))(model)


def test_a_transform_is_crossed_by_hand():
    def forward(self, x):
        outputs = []
        for _ in range(2):
            crossing = jax.checkpoint(nn.Sequential.step)
            self.block, y = crossing(self.block, x, rng=self.next_key())
            outputs.append(y)
        return outputs

    with jax.checking_leaks():
        step = jax.jit(lambda m: m.step(0.0, rng=0))
        model, (first, second) = step(model_of(forward, block=nn.Sequential(Count(), Noise())))
    assert model.block[0].n == 2 and first != second


def test_with_arrays_on_a_draft_differentiates_without_changing_it():
    def forward(self):
        return jax.grad(lambda p: self.lin.with_arrays(p)(jnp.array([2.0]))[0])(
            self.lin.state_dict()
        )

    before = model_of(forward, lin=nn.Linear(1, 1).init(0))
    model, grads = before.step()
    assert grads["weight"] == 2 and ptn.tree_equal(model, before)


def test_call_is_another_name_for_forward():
    class Keras(nn.Linear):
        def call(self, x):
            return 2 * super().call(x)

    assert Keras(1, 1).load_state_dict({"weight": [[2]], "bias": [1]})(jnp.ones(1)) == 6
    with pytest.raises(NotImplementedError, match="forward"):
        ptn.Module()(1)


STATEMENTS = [
    "model.eval()",
    "model.train()",
    "model.half()",
    "model.to('cpu')",
    "model.replace(bias=None)",
    "model.load_state_dict(model.state_dict())",
    "model.with_arrays({})",
    "model.register_buffer('b', None)",
    "model.register_forward_hook(print)",
    "model.requires_grad_(False)",
    "model.zero_grad()",
    "model.step(*[jnp.ones(1)])",
    "nn.Linear(1, 1).init(0)",
    "nn.Sequential().append(model)",
    "World(0, 0).step(dt=0.1)",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_discarded_result_warns_once_at_the_callers_line(statement):
    scope = {**globals(), "model": nn.Linear(1, 1).init(0)}
    code = f"for _ in range(20):\n    kept = {statement}\n    {statement}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(code, "user.py", "exec"), scope)
    found = [(w.category, w.filename, w.lineno) for w in caught]
    assert found == [(ptn.DiscardedResultWarning, "user.py", 3)] * 20


def test_a_write_through_an_alias_is_kept_or_refused():
    def reassigns(self):
        for layer in self.layers:
            self.layers = list(self.layers)
            layer(0)

    def fills_later(self):
        self.cache = cache = {}
        cache["k"] = jnp.ones(1)

    assert jax.tree.leaves(model_of(reassigns, layers=[Count(), Count()]).step()[0]) == [1, 1]
    with pytest.raises(RuntimeError, match="cache was changed in place"):
        _ = model_of(fills_later, cache={}).step()


def test_a_stateful_method_works_in_place_inside_init():
    class Dropped(PlainWorld):
        def __post_init__(self):
            self.step(1.0)

    assert Dropped(0, 0).v == pytest.approx(-9.8)
