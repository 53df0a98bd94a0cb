import jax
import jax.numpy as jnp
import pytest

import pytreenet as ptn
from pytreenet import nn


class Scale(ptn.Module):
    w: jax.Array

    def forward(self, x, shift=0.0):
        return self.w * x + shift


def chain():
    return nn.Sequential(Scale(2.0), Scale(3.0))


def vmapped(f):
    return lambda model, x: jax.tree.map(
        lambda y: y[1], jax.vmap(f, (None, 0))(model, jnp.full(2, x))
    )


transforms = pytest.mark.parametrize("transform", [lambda f: f, jax.jit, vmapped])


@transforms
def test_hooks_run_in_order_and_may_replace_values(transform):
    model = (
        Scale(2.0)
        .register_forward_pre_hook(lambda m, args: args[0] + 1)
        .register_forward_pre_hook(lambda m, args: (10 * args[0],), prepend=True)
        .register_forward_hook(lambda m, args, y: None)
        .register_forward_hook(lambda m, args, y: y + args[0])
        .register_forward_hook(lambda m, args, y: y * m.w)
    )
    assert transform(lambda m, x: m(x))(model, 1.0) == (2 * 11 + 11) * 2


def test_hooks_may_take_keywords():
    model = Scale(2.0).register_forward_pre_hook(
        lambda m, args, kwargs: (args, {"shift": 2 * kwargs["shift"]}), with_kwargs=True
    )
    model = model.register_forward_hook(lambda m, a, k, y: y * k["shift"], with_kwargs=True)
    assert model(1.0, shift=2.0) == 24


def test_at_picks_layers_and_remove_hook_restores_the_structure():
    def add_one(module, args, output):
        return output + 1

    assert chain().register_forward_hook(add_one, at="0")(1.0) == 9
    everywhere = chain().register_forward_hook(add_one, at="[0-9]")
    assert everywhere(1.0) == 10
    assert ptn.tree_equal(everywhere.remove_hook(add_one), chain())
    with pytest.raises(ValueError, match="matches nothing"):
        _ = chain().register_forward_hook(add_one, at="2")
    with pytest.raises(ValueError, match="not a hook"):
        _ = chain().remove_hook(add_one)


def gradients(model, x):
    grads, dx = jax.grad(lambda m, x: m(x), (0, 1))(model, x)
    return grads[0].w, grads[1].w, dx


@transforms
def test_a_backward_hook_replaces_grad_input_and_leaves_own_parameters(transform):
    model = chain().register_full_backward_hook(lambda m, gi, go: (gi[0] * 10 + go[0],), at="1")
    assert transform(gradients)(model, 5.0) == (31 * 5, 10, 31 * 2)


@transforms
def test_a_backward_pre_hook_changes_own_parameters_too(transform):
    model = chain().register_full_backward_pre_hook(lambda m, go: (go[0] * m.w,), at="1")
    model = model.register_full_backward_hook(lambda m, gi, go: (gi[0] + go[0],), at="1")
    assert transform(gradients)(model, 5.0) == (12 * 5, 30, 12 * 2)


def test_backward_hooks_work_with_vmap_and_jit_inside_grad():
    model = chain().register_full_backward_hook(lambda m, gi, go: (go[0] * m.w**2,), at="1")
    batched = jax.jit(lambda m: jax.vmap(m)(jnp.array([1.0, 2.0])).sum())
    assert jax.grad(batched)(model)[0].w == 27
    member = Scale(1.0).register_full_backward_hook(lambda m, gi, go: (gi[0] + go[0],))
    stack = member.replace(w=jnp.array([2.0, 3.0]))
    assert jax.grad(lambda x: jax.vmap(lambda m: m(x))(stack).sum())(1.0) == 3 + 4


def test_a_first_layers_backward_hook_runs_though_its_input_is_constant():
    seen = []
    model = chain().register_full_backward_hook(lambda m, gi, go: seen.append(go[0]), at="*")
    jax.grad(lambda m: m(5.0))(model)
    assert seen == [1, 3, 1]


def test_a_backward_hook_leaves_state_and_draws_as_they_were():
    plain = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).init(0)
    hooked = plain.register_full_backward_hook(lambda m, gi, go: None, at="*")
    x = jnp.arange(8.0).reshape(4, 2)
    results = [model.step(x, rng=0) for model in (plain, hooked)]
    assert ptn.tree_equal(*[(model.state_dict(), y) for model, y in results])


def test_a_backward_hook_of_the_wrong_shape_is_an_error():
    model = chain().register_full_backward_hook(lambda m, gi, go: (jnp.ones(3),), at="1")
    with pytest.raises(ValueError, match=r"returned \(float32\[3\]\)"):
        gradients(model, 1.0)


def test_a_hook_cannot_hold_the_model():
    class Hooked(Scale):
        def __post_init__(self):
            self.register_forward_hook(lambda m, args, y: y * self.w)

    for make in (lambda: Hooked(1.0), lambda: chain().register_forward_hook(Scale(1.0).forward)):
        with pytest.raises(TypeError, match="holds a module"):
            make()


def test_remove_hook_leaves_an_equal_hook_from_the_same_factory():
    first, second = (lambda m, args, y: y + 1 for _ in range(2))
    model = Scale(1.0).register_forward_hook(first).register_forward_hook(second)
    assert model.remove_hook(first)(0.0) == 1
