import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import pytreenet as ptn
from pytreenet import models, nn
from pytreenet.nn import functional as F


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


class Function(ptn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def test_resnet_18_has_its_published_figures():
    summary = ptn.summary(models.ResNet(18), shape(1, 3, 224, 224))
    assert (summary.parameters, summary.trainable) == (11_689_512, 11_689_512)
    assert summary.flops == 2 * 1_814_073_344
    assert summary.bytes == 4 * (11_689_512 + 2 * 4800 + 20)  # statistics, and 20 counters
    assert summary.layers["conv1"].flops == 2 * 64 * 112 * 112 * 3 * 7 * 7
    assert summary.layers["layer4.1.conv2"].output.shape == (1, 512, 7, 7)
    assert sum(c.flops for name, c in summary.layers.items() if "." not in name) == summary.flops


def test_gpt2_counts_its_tied_head_once_and_prints_one_block():
    summary = ptn.summary(models.GPT2(), shape(1, 64, dtype=jnp.int32))
    assert summary.parameters == 124_439_808
    assert summary.layers["lm_head"].parameters == summary.layers["wte"].parameters == 50257 * 768
    block = 12 * 768 * 768 + 2 * 64 * 768
    assert summary.flops == 2 * 64 * (12 * block + 768 * 50257)
    text = repr(summary)
    assert "(11 more like h.0)" in text and "h.1.attn" not in text and "tied" in text
    assert "h.11.attn" in repr(summary.layers)


def test_a_lazy_model_too_large_for_any_memory_has_a_summary():
    wide = 3_000_000
    model = nn.Sequential(nn.Dense(wide), nn.Dropout(), nn.BatchNorm1d(wide), nn.Dense(wide))
    summary = ptn.summary(model, shape(2, wide))
    assert summary.parameters == 2 * wide * wide + 4 * wide
    assert summary.flops == 2 * 2 * 2 * wide * wide
    assert "72 TB" in repr(summary) and "uninitialised" in repr(model)


@pytest.mark.parametrize("stack", [nn.Scan, nn.Ensemble])
def test_so_has_a_lazy_stack(stack):
    wide = 3_000_000
    summary = ptn.summary(stack(nn.Sequential(nn.Dense(wide)), 5), shape(2, wide))
    assert summary.parameters == 5 * (wide * wide + wide)


def test_the_table_reads_as_expected():
    inner = nn.Sequential(nn.Linear(30, 50), nn.ReLU())
    model = nn.Sequential({"body": inner, "head": nn.Linear(50, 2)}).init(0)
    summary = ptn.summary(model.requires_grad_(False, at="head"), np.ones((4, 30)))
    assert repr(summary).splitlines() == [
        "name      class       output          parameters    bytes   FLOPs",
        "body      Sequential  float32[4, 50]       1,550   6.2 kB    12 k",
        "  body.0  Linear      float32[4, 50]       1,550   6.2 kB    12 k",
        "  body.1  ReLU        float32[4, 50]",
        "head      Linear      float32[4, 2]          102    408 B     800",
        "total     Sequential  float32[4, 2]        1,652  6.61 kB  12.8 k",
        "1,652 parameters: 1,550 trainable, 102 frozen. A multiply-add is 2 FLOPs.",
    ]
    assert summary.layers[-1].trainable == 0 and summary.output.shape == (4, 2)
    assert ptn.summary(model.bfloat16(), shape(4, 30, dtype=jnp.bfloat16)).bytes == 2 * 1652


@pytest.mark.parametrize(
    "layer, size, multiply_adds",
    [
        (nn.Conv1d(4, 6, 3, stride=2, groups=2), (5, 4, 11), 5 * 5 * 6 * 2 * 3),
        (nn.Conv2d(3, 4, (3, 2), padding=1), (3, 5, 7), 5 * 8 * 4 * 3 * 6),
        (nn.Conv3d(2, 3, 2, dilation=2), (2, 2, 3, 4, 5), 2 * 6 * 3 * 2 * 8),
        (nn.ConvTranspose2d(3, 4, 3, stride=2), (2, 3, 5, 7), 2 * 35 * 3 * 4 * 9),
        (nn.LSTM(3, 5), (7, 2, 3), 7 * 2 * 4 * 5 * (3 + 5)),
        (nn.GRU(3, 5, bidirectional=True), (7, 2, 3), 2 * 7 * 2 * 3 * 5 * (3 + 5)),
        (nn.TransformerEncoderLayer(8, 2, 12), (5, 3, 8), 15 * (4 * 64 + 2 * 96 + 2 * 5 * 8)),
        (nn.Sequential(nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.AvgPool2d(2)), (2, 3, 8, 8), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_layers_flops_follow_its_formula(layer, size, multiply_adds):
    assert ptn.summary(layer, shape(*size)).flops == 2 * multiply_adds
    assert ptn.summary(nn.Ensemble(layer, 3), shape(*size)).flops == 3 * 2 * multiply_adds


def square(x):
    return x @ jnp.ones((6, 6))


def image(x):
    return x.reshape(1, 2, 3, 4)


def convolved(x, w):
    return F.conv2d(image(x), w).sum()


def by_devices(x):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    spec = PartitionSpec("data")
    return jax.shard_map(square, mesh=mesh, in_specs=spec, out_specs=spec)(x)


ONCE = 4 * 6 * 6


@pytest.mark.parametrize(
    "function, multiply_adds",
    [
        (lambda x: jnp.einsum("bi,bij->bj", x, jnp.ones((4, 6, 5))), 4 * 6 * 5),
        (lambda x: jax.jit(square)(jax.jit(square)(x)), 2 * ONCE),
        (jax.checkpoint(square), ONCE),
        (jax.vmap(square), ONCE),
        (by_devices, ONCE),
        (lambda x: lax.scan(lambda c, _: (square(c), None), x, length=7)[0], 7 * ONCE),
        (lambda x: lax.fori_loop(0, 3, lambda _, c: square(c), x), 3 * ONCE),
        (lambda x: lax.cond(x[0, 0] > 0, square, lambda x: square(square(x)), x), 2 * ONCE),
        (lambda x: lax.ragged_dot(x, jnp.ones((2, 6, 5)), jnp.array([1, 3])), 4 * 6 * 5),
        (lambda x: lax.conv(image(x), jnp.ones((5, 2, 2, 2)), (1, 1), "VALID"), 6 * 5 * 8),
        (lambda x: lax.conv_transpose(image(x), jnp.ones((3, 3, 4, 5)), (2, 2), "VALID"), 6 * 180),
        (lambda x: jax.grad(convolved, (0, 1))(x, jnp.ones((5, 2, 2, 2))), 3 * 6 * 5 * 8),
    ],
)
def test_a_user_written_layer_is_counted_from_what_it_computes(function, multiply_adds):
    summary = ptn.summary(nn.Sequential(nn.Linear(2, 6), Function(function)), shape(4, 2))
    assert summary.layers["1"].flops == 2 * multiply_adds
    assert summary.flops == 2 * (multiply_adds + 4 * 2 * 6)
    assert "counted once" not in repr(summary)


def test_a_loop_of_unknown_length_is_owned_up_to():
    loop = Function(lambda x: lax.while_loop(lambda x: x.sum() < 9, square, x))
    summary = ptn.summary(loop, shape(4, 6))
    assert summary.flops == 2 * ONCE and "while loop is counted once" in repr(summary)


def test_a_scan_is_traced_as_often_however_long_it_is(capsys):
    def traces(n):
        noisy = Function(lambda x: print("traced") or x)
        block = nn.Remat(nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.BatchNorm1d(6), noisy))
        summary = ptn.summary(nn.Sequential({"body": nn.Scan(block, n)}), shape(4, 6))
        assert summary.flops == summary.layers["body.*.0"].flops == 2 * n * ONCE
        assert summary.layers["body.*.0"].parameters == n * 42
        assert summary.layers["body.*.2"].output.shape == (4, 6)
        return capsys.readouterr().out.count("traced")

    assert 0 < traces(2) == traces(300)


def test_scans_and_ensembles_nest():
    model = nn.Ensemble(nn.Scan(nn.Scan(nn.Sequential(nn.Dense(6)), 2), 5), 3)
    summary = ptn.summary(model, shape(4, 6))
    assert list(summary.layers) == ["*", "*.*", "*.*.0"]
    for cost in [summary, *summary.layers.values()]:
        assert (cost.parameters, cost.flops) == (30 * 42, 30 * 2 * ONCE)
        assert cost.output.shape == (3, 4, 6)


class Agent(ptn.Module):
    def __init__(self):
        self.actor, self.target, self.again = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.heads = [nn.Linear(6, 1), nn.Linear(6, 2)]
        self.tie("again", "actor")

    def forward(self, batch, *, twice=False):
        x = self.actor(batch["x"])
        return {"value": self.heads[0](self.again(x) if twice else x)}


def test_repeated_and_uncalled_layers_have_rows():
    summary = ptn.summary(Agent(), {"x": shape(4, 6)}, twice=True, rng=3)
    assert {name: (c.parameters, c.flops) for name, c in summary.layers.items()} == {
        "actor": (42, 2 * ONCE),
        "actor#1": (42, 2 * ONCE),
        "heads.0": (7, 48),
        "target": (42, None),
        "heads.1": (14, None),
    }
    assert summary.parameters == 105 and summary.output["value"].shape == (4, 1)
    assert repr(summary).count("no call seen") == 2


def test_a_long_table_is_cut_and_its_html_is_escaped():
    layers = {f"<b>{index}": nn.ReLU() for index in range(200)}
    summary = ptn.summary(nn.Sequential(layers), shape(2))
    assert len(summary.layers) == 200 and len(repr(summary).splitlines()) < 50
    assert "&lt;b&gt;199" in summary._repr_html_() and "<b>" not in summary._repr_html_()


def test_a_sharded_model_counts_as_the_whole():
    mesh = jax.make_mesh((4,), ("model",))
    model = ptn.shard(nn.Linear(6, 8).init(0), mesh, {"weight": PartitionSpec("model")})
    summary = ptn.summary(model, jnp.ones((4, 6)))
    assert (summary.parameters, summary.flops) == (56, 2 * 4 * 48)


def test_bad_input_is_explained():
    model = nn.Linear(3, 2)
    with pytest.raises(TypeError, match="takes a model and then"):
        ptn.summary(jnp.ones(3), model)
    with pytest.raises(TypeError, match=r"trainer\.model"):
        ptn.summary(ptn.Trainer(model.init(0), optax.sgd(1), loss=F.mse_loss), shape(3))
    with pytest.raises((TypeError, ValueError), match=r"ShapeDtypeStruct\(\(4, 3\)"):
        ptn.summary(model, (4, 3))
    with pytest.raises(TypeError, match=r"ptn\.summary\(model, x\)"):
        ptn.summary(model)
    with pytest.raises(ValueError, match="In layer 0"):
        ptn.summary(nn.Sequential(model), shape(4, 5))
    with pytest.raises(TypeError, match="shapes and no values"):
        ptn.summary(Function(lambda x: x if x.sum() > 0 else -x), shape(3))


def test_an_output_keeps_its_weak_type_and_its_sharding():
    assert ptn.summary(Function(lambda x: jnp.asarray(1.0)), shape(2)).output.weak_type
    mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones((2, 3)), PartitionSpec("data"))
        assert ptn.summary(nn.ReLU(), x).output.sharding.spec == PartitionSpec("data", None)


def two_stacks(holder):
    return nn.Sequential(*(holder(nn.Sequential(nn.Linear(4, 4)), 2) for _ in range(2)))


def test_a_tied_layer_has_one_row_however_often_its_scan_is_traced():
    model = two_stacks(nn.Scan).tie("0.block.0", "1.block.0").autocast(jnp.bfloat16)
    layers = ptn.summary(model, shape(3, 4)).layers
    assert [cost.flops for cost in layers.values() if cost.kind == "Linear"] == [2 * 96, 2 * 96]


def test_a_tied_layer_in_an_ensemble_has_the_members_axis():
    model = two_stacks(nn.Ensemble).tie("1.members.0", "0.members.0")
    summary = ptn.summary(model, shape(3, 4))
    assert summary.layers[-1].output.shape == summary.output.shape == (2, 2, 3, 4)


def test_nested_scans_have_one_set_of_rows_however_often_they_are_traced():
    inner = nn.Scan(nn.Linear(4, 4), 2)
    summary = ptn.summary(nn.Scan(inner, 3).autocast(jnp.bfloat16), shape(3, 4))
    assert {name: cost.flops for name, cost in summary.layers.items()} == {
        "*": 6 * 96,
        "*.*": 6 * 96,
    }
