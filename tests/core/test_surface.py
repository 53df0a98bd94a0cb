import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn

X = jnp.arange(8.0).reshape(4, 2) / 7


class Net(ptn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        self.scale = ptn.Parameter(shape=(1,), init=jax.nn.initializers.ones)
        self.head = nn.Linear(3, 1)
        self.register_buffer("ids", jnp.arange(2))
        self.scratch = ptn.Buffer(shape=(2,), persistent=False)

    def forward(self, x):
        return self.head(self.body(x)) * self.scale[0]


@pytest.fixture(scope="module")
def net():
    return Net().init(0)


def names(pairs):
    return [name for name, _ in pairs]


def test_traversal_lists_own_arrays_first_and_parents_first(net):
    assert names(net.named_modules()) == ["", "body", "body.0", "body.1", "head"]
    assert names(net.body.named_modules(prefix="p")) == ["p", "p.0", "p.1"]
    assert names(net.named_children()) == ["body", "head"]
    assert list(net.children()) == [net.body, net.head] and next(net.modules()) is net
    assert names(net.named_parameters())[:3] == ["scale", "body.0.weight", "body.0.bias"]
    assert names(net.named_parameters("p", recurse=False)) == ["p.scale"]
    assert names(net.named_buffers())[:3] == ["ids", "scratch", "body.1.running_mean"]
    assert (len(list(net.parameters())), len(list(net.buffers(recurse=False)))) == (7, 2)


def test_getters_find_by_dotted_name_and_suggest_the_nearest(net):
    assert net.get_submodule("body.1") is net.body[1] and net.get_submodule("") is net
    assert net.get_parameter("head.bias") is net.head.bias
    assert net.get_buffer("body.1.running_var") is net.body[1].running_var
    for lookup, name, message in [
        (net.get_submodule, "haed", "Did you mean 'head'"),
        (net.get_parameter, "head.wieght", "Did you mean 'head.weight'"),
        (net.get_buffer, "body.1.running_man", "Did you mean 'body.1.running_mean'"),
        (net.get_parameter, "ids", "is a buffer"),
        (net.__getattr__, "scal", "Did you mean 'scale'"),
    ]:
        with pytest.raises(AttributeError, match=message):
            lookup(name)


def test_registering_returns_a_new_model_also_under_jit(net):
    @jax.jit
    def grow(model):
        model = model.add_module("rpn_conv/3x3", model.head).register_parameter("w", np.ones(2))
        model = model.register_buffer("b", model.scale, persistent=False)
        return model.set_submodule("body.1", nn.Identity())

    grown = grow(net)
    assert {"w", "rpn_conv/3x3.bias"} <= set(grown.trainable_parameters())
    assert "b" in dict(grown.named_buffers()) and "b" not in grown.state_dict()
    assert isinstance(grown.body[1], nn.Identity) and isinstance(net.body[1], nn.BatchNorm1d)


def test_registering_refuses_bad_names_and_kinds(net):
    with pytest.raises(ValueError, match="no dot"):
        net = net.add_module("a.b", nn.Identity())
    with pytest.raises(ValueError, match="already a parameter"):
        net = net.register_buffer("scale", jnp.ones(1))
    with pytest.raises(TypeError, match="array"):
        net = net.register_buffer("text", "abc")


def test_apply_visits_children_first_and_may_edit_or_replace(net):
    order = []

    def visit(module):
        order.append(type(module).__name__)
        if isinstance(module, nn.BatchNorm1d):
            module.eps = 0.5
            module.requires_grad_(False)
        if isinstance(module, nn.Linear):
            module.bias = jnp.full_like(module.bias, 9)
            return nn.Sequential(module, jnp.tanh)

    model = jax.jit(lambda m: m.apply(visit))(net)
    assert order == ["Linear", "BatchNorm1d", "Sequential", "Linear", "Net"]
    assert model.body[1].eps == 0.5 and model.head[0].bias == 9 and net.head.bias != 9
    assert "body.1.weight" not in model.trainable_parameters()
    assert isinstance(net.head.apply(lambda m: nn.Identity()), nn.Identity)


def test_state_dict_has_pytorchs_names_and_options(net):
    state = net.state_dict()
    assert list(state)[:3] == ["scale", "ids", "body.0.weight"] and "scratch" not in state
    assert state["body.1.num_batches_tracked"].dtype == jnp.int32
    destination = collections.OrderedDict(old=1)
    assert net.head.state_dict(destination, "h.") is destination
    assert list(destination) == ["old", "h.weight", "h.bias"]
    for keep_vars in (False, True):
        grads = jax.grad(lambda m, k=keep_vars: m.state_dict(keep_vars=k)["bias"][0])(net.head)
        assert grads.bias[0] == keep_vars


def test_a_state_dict_goes_back_in_unchanged(net):
    trained, _ = net.step(X)
    state = trained.state_dict()
    assert ptn.tree_equal(jax.jit(Net.with_arrays)(net, state), trained)
    assert ptn.tree_equal(Net().load_state_dict(jax.device_get(state)), trained)


def test_with_arrays_refuses_wrong_names_and_shapes(net):
    with pytest.raises(KeyError, match=r"Did you mean 'head\.bias'"):
        net = net.with_arrays({"head.bais": jnp.ones(1)})
    with pytest.raises(ValueError, match=r"body\.0\.bias of shape \(1,\).*\(3,\)"):
        net = net.with_arrays({"body.0.bias": jnp.ones(1)})


def test_one_error_lists_every_key_that_does_not_fit(net):
    state = net.state_dict() | {"extra": 1.0, "head.bias": np.ones(2), "scale": np.ones(3)}
    del state["ids"], state["body.1.num_batches_tracked"]
    with pytest.raises(ValueError) as caught:
        net = net.load_state_dict(state)
    for part in ("missing: ids\n", "unexpected: extra", "head.bias of shape (2,)", "scale of"):
        assert part in str(caught.value)
    with pytest.raises(ValueError, match="wrong size"):
        net = net.load_state_dict(state, strict=False)


def test_a_loose_load_warns_with_the_names_that_it_skipped(net):
    with pytest.warns(UserWarning, match="missing: weight; unexpected: other"):
        head = net.head.load_state_dict({"bias": [4.0], "other": 1}, strict=False)
    assert head.bias == 4 and head.weight is net.head.weight


def test_loaded_values_take_the_models_dtype_unless_assigned(net):
    state = net.head.half().state_dict()
    assert net.head.load_state_dict(state).weight.dtype == jnp.float32
    assert net.head.load_state_dict(state, assign=True).weight.dtype == jnp.float16


def test_a_lazy_layer_with_open_sizes_loads_without_init(net):
    dense = nn.Dense(1).load_state_dict(net.head.state_dict())
    assert dense(jnp.ones(3)) == net.head(jnp.ones(3))


def test_modes_reach_every_module_and_honour_an_override(net):
    class AlwaysEval(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    assert not any(module.training for module in net.eval().modules())
    assert ptn.tree_equal(net.eval().train(), net)
    model = nn.Sequential(AlwaysEval(net), net).train()
    assert not model[0][0].training and model[1].training


def test_frozen_parameters_cost_no_backward_work_and_no_state(net):
    def products(model):
        loss = jax.jit(jax.grad(lambda m: m(X).sum(), allow_int=True))
        return loss.lower(model.eval()).compile().cost_analysis()["flops"]

    frozen = net.requires_grad_(False).requires_grad_(True, at="head")
    assert list(frozen.trainable_parameters()) == ["head.weight", "head.bias"]
    assert list(ptn.Optimizer(frozen, optax.adam(1)).state[0].mu) == ["head.bias", "head.weight"]
    assert products(frozen) < products(net)
    assert list(net.requires_grad_(False, at=["*.bias", "body"]).trainable_parameters()) == [
        "scale",
        "head.weight",
    ]
    with pytest.raises(ValueError, match="matches nothing"):
        net = net.requires_grad_(False, at="haed")


def test_zero_grad_starts_an_accumulation(net):
    grads = jax.grad(lambda m: m(jnp.ones(3))[0])(net.head)
    assert ptn.tree_equal(jax.tree.map(jnp.add, net.head.zero_grad(), grads), grads)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (Net.half, jnp.float16),
        (jax.jit(Net.bfloat16), jnp.bfloat16),
        (lambda m: m.half().float(), jnp.float32),
        (lambda m: m.to("cpu", "bfloat16"), jnp.bfloat16),
        (lambda m: m.to(jnp.ones(1, jnp.float16)), jnp.float16),
        (lambda m: Net().to(dtype=jnp.float16).init(0), jnp.float16),
    ],
)
def test_casts_leave_integers_and_counters_alone(net, cast, dtype):
    model = cast(net)
    assert model.head.weight.dtype == model.body[1].running_var.dtype == dtype
    assert (model.ids.dtype, model.body[1].num_batches_tracked.dtype) == (jnp.int32, jnp.float32)


def test_type_casts_integers_and_double_needs_x64(net):
    assert net.type(jnp.float16).ids.dtype == jnp.float16
    with pytest.raises(ValueError, match="jax_enable_x64"):
        net = net.double()
    with pytest.raises(TypeError, match="floating"):
        net = net.to(jnp.int32)
    with jax.enable_x64():
        assert net.double().scale.dtype == jnp.float64


def test_models_move_to_devices_names_and_shardings(net):
    second = jax.devices()[1]
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P())
    for model, devices in [
        (net.to(second), {second}),
        (net.to("cpu:1").cpu(), {jax.devices()[0]}),
        (Net().to(device="cpu:1").init(0), {second}),
        (net.to(second).load_state_dict(net.state_dict()), {second}),
        (Net().to_empty(device=second), {second}),
        (net.to(everywhere), set(jax.devices())),
    ]:
        assert all(leaf.devices() == devices for leaf in jax.tree.leaves(model))
        assert len(jax.tree.leaves(model)) == len(jax.tree.leaves(net))


@pytest.mark.parametrize("move", [Net.xpu, Net.ipu, lambda m: m.cuda(99), lambda m: m.to("cpu:9")])
def test_an_absent_device_lists_those_present(net, move):
    with pytest.raises(ValueError, match="cpu:0, cpu:1"):
        move(net)


def test_autocast_computes_low_and_keeps_float32_state(net):
    low = net.autocast(jnp.bfloat16)
    model, y = low.step(X)
    assert low.head(jnp.ones(3)).dtype == jnp.bfloat16
    assert low.autocast(None).head(jnp.ones(3)).dtype == jnp.float32
    assert model.body[1].running_mean.dtype == jnp.float32
    assert jax.grad(lambda m: m(jnp.ones(3))[0].astype(float))(low.head).weight.dtype == jnp.float32
    np.testing.assert_allclose(y, net.step(X)[1], atol=0.05)


def test_repr_reads_like_pytorchs():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), jnp.tanh).init(0)
    assert repr(model.eval()) == (
        "Sequential(\n"
        "  (0-1): 2 x Linear(in_features=2, out_features=2, bias=True)\n"
        "  (2): tanh\n"
        ") [eval mode]"
    )
    assert "[uninitialised]" in repr(Net()) and "ids=buffer int32[2](0, 1)" in repr(Net())
    assert {"head", "scale", "eval"} <= set(dir(Net()))


def test_repr_marks_a_part_in_another_mode_than_its_parent():
    model = nn.Sequential(nn.Dropout(), nn.ReLU()).eval().set_submodule("0", nn.Dropout(0.1))
    assert repr(model).splitlines()[1:] == [
        "  (0): Dropout(p=0.1) [training mode]",
        "  (1): ReLU()",
        ") [eval mode]",
    ]
    model = nn.Sequential(nn.Dropout(0.1).eval(), nn.ReLU())
    assert repr(model).splitlines()[1:] == [
        "  (0): Dropout(p=0.1) [eval mode]",
        "  (1): ReLU()",
        ")",
    ]
