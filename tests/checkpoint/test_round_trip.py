import json
import os
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

X = jnp.arange(12.0).reshape(4, 3) / 11


class Box(ptn.Module):
    value: object


class Grows(ptn.Module):
    def build(self, inputs, copies):
        self.width = inputs["x"].shape[-1]
        self.layers = [nn.Dense(self.width) for _ in range(copies)]
        self.ramp = ptn.Buffer(jnp.arange(self.width), persistent=False)

    def forward(self, inputs, copies):
        return sum(layer(inputs["x"]) for layer in self.layers) + self.ramp[None]


def net():
    return nn.Sequential(nn.Dense(5), nn.BatchNorm1d(5), nn.Dropout(0.1), nn.Linear(5, 2))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def model():
    return net().init(0, X).step(X, rng=0)[0]


def bits(array):
    return array.dtype, array.shape, np.asarray(array).tobytes()


@pytest.mark.parametrize(
    "dtype",
    [
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "complex64", "complex128"),
        *("int8", "uint8", "int16", "uint32", "int32", "int64"),
    ],
)
def test_every_bit_pattern_returns(path, dtype):
    raw = np.random.default_rng(0).integers(0, 256, (3, 16 * jnp.dtype(dtype).itemsize), np.uint8)
    array = raw.view(jnp.dtype(dtype))
    with jax.enable_x64():
        box = Box([array, np.array(array[0, 0]), array[:0], array > 0 if "int" in dtype else array])
        ptn.save(path, box)
        loaded = ptn.load(path, Box([np.zeros(a.shape, np.float32) for a in box.value]))
        assert [*map(bits, loaded.value)] == [*map(bits, box.value)]


def test_a_strided_numpy_leaf_is_saved_by_value(path):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    ptn.save(path, jax.tree.map(lambda _: values.T[::2], Box(jnp.zeros(1))))
    np.testing.assert_array_equal(load_file(path)["value"], values.T[::2])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_the_next_draw_from_a_saved_key_matches(path, impl):
    keys = jax.random.split(jax.random.key(7, impl=impl), 3)
    ptn.save(path, Box(keys))
    loaded = ptn.load(path, Box(jax.random.split(jax.random.key(0), 3)))
    assert jax.random.bits(loaded.value[2]) == jax.random.bits(keys[2])


def test_twelve_parameters_return_to_their_own_indices(path):
    ptn.save(path, Box([jnp.array(float(i)) for i in range(12)]))
    assert list(ptn.load(path, Box([jnp.zeros(())] * 12)).value) == list(range(12))


def test_an_uninitialised_model_loads_and_draws_nothing(path, model, monkeypatch):
    ptn.save(path, model.bfloat16())
    monkeypatch.delattr(jax.random, "uniform")
    assert ptn.tree_equal(ptn.load(path, net()), model.bfloat16())


def test_a_users_lazy_layers_are_built_again_from_the_file(path):
    model = Box(Grows().init(0, {"x": X}, copies=2))
    ptn.save(path, jax.jit(lambda m: m)(model))
    loaded = ptn.load(path, Box(Grows()))
    assert ptn.tree_equal(loaded, model) and "value.ramp" not in load_file(path)
    ptn.save(path, loaded)
    assert ptn.tree_equal(ptn.load(path, Grows(), rename={"value.": ""}), model.value)


@pytest.mark.parametrize("tie", [("1.weight", "0.weight"), ("1", "0")])
def test_ties_return_and_are_stored_under_both_names(path, tie):
    def untied():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    model = untied().tie(*tie).init(0)
    ptn.save(path, model)
    assert len(load_file(path)) == 4
    for like in (untied(), untied().tie(*tie)):
        assert ptn.tree_equal(ptn.load(path, like), model)


def test_a_buffer_that_starts_as_none_is_filled(path):
    ptn.save(path, Box(ptn.Buffer(jnp.arange(3))))
    assert ptn.tree_equal(ptn.load(path, Box(ptn.Buffer(None))), Box(ptn.Buffer(jnp.arange(3))))


def test_an_ensemble_loads_into_a_stack_its_shapes_or_one_undrawn_member(path):
    def make():
        return jax.vmap(lambda key: net().init(key, X))(jnp.arange(3))

    stack = make()
    ptn.save(path, stack)
    for like in (jax.tree.map(jnp.zeros_like, stack), jax.eval_shape(make), net()):
        assert ptn.tree_equal(ptn.load(path, like), stack)


def test_a_trainer_goes_on_as_it_would_have(path):
    def make(seed):
        model = net().register_buffer("scratch", jnp.array(seed), persistent=False).init(seed, X)
        return ptn.Trainer(model, optax.adam(0.1), loss=F.cross_entropy, rng=seed)

    y = jnp.array([0, 1, 1, 0])
    trainer, _ = make(0).step(X, y)
    ptn.save(path, trainer)
    for like in (make(1), jax.eval_shape(make, 1)):
        assert ptn.tree_equal(ptn.load(path, like).step(X, y), trainer.step(X, y))
    assert ptn.tree_equal(ptn.load(path, make(1).model), trainer.model)


def test_like_gives_the_mode_and_the_device(path, model):
    ptn.save(path, model)
    loaded = ptn.load(path, net().eval().to("cpu:1"))
    assert not loaded.training
    assert all(leaf.devices() == {jax.devices()[1]} for leaf in jax.tree.leaves(loaded))


def test_only_saves_and_loads_some_arrays(path, model):
    other = net().init(1, X)
    ptn.save(path, model, only=["3", "*.bias"])
    assert sorted(load_file(path)) == ["0.bias", "1.bias", "3.bias", "3.weight"]
    loaded = ptn.load(path, other, only="3")
    assert ptn.tree_equal(loaded[3], model[3]) and ptn.tree_equal(loaded[0], other[0])
    with pytest.warns(UserWarning, match=r"missing: 0\.weight") as caught:
        assert (ptn.load(path, other, strict=False)[0].bias == model[0].bias).all()
    assert caught[0].filename == __file__
    with pytest.raises(ptn.CheckpointError, match=r"missing: 0\.weight"):
        _ = ptn.load(path, other, only="0")


def test_a_sharded_folder_loads(tmp_path, model):
    state, table = jax.device_get(model.state_dict()), {}
    for shard, names in enumerate([list(state)[:3], list(state)[3:]]):
        save_file({name: state[name] for name in names}, tmp_path / f"part-{shard}.safetensors")
        table |= dict.fromkeys(names, f"part-{shard}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": table}), encoding="utf-8-sig")
    for where in (tmp_path, index):
        assert ptn.tree_equal(ptn.load(where, net()), model)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "a.b."])
def test_a_prefix_gets_a_hint_and_rename_mends_it(path, model, prefix):
    save_file(jax.device_get(model.state_dict(prefix=prefix)), path)
    with pytest.raises(ptn.CheckpointError, match=f"rename={{'{prefix}': ''}}"):
        _ = ptn.load(path, net())
    for rename in ({prefix: ""}, lambda name: name.removeprefix(prefix)):
        assert ptn.tree_equal(ptn.load(path, net(), rename=rename), model)
    with pytest.raises(ptn.CheckpointError, match="maps both"):
        _ = ptn.load(path, net(), rename=lambda name: "same")


def test_paths_may_have_a_tilde_spaces_and_other_scripts(tmp_path, model, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ptn.save("~/my runs/模型 é.safetensors", model)
    assert ptn.tree_equal(ptn.load(tmp_path / "my runs" / "模型 é.safetensors", net()), model)


def test_a_file_gets_the_usual_permissions_and_a_link_stays_a_link(path, model):
    umask = os.umask(0o027)
    try:
        ptn.save(path, model)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    link = path.with_name("latest")
    link.symlink_to(path)
    ptn.save(link, model[3])
    assert link.is_symlink() and sorted(load_file(path)) == ["bias", "weight"]
    assert sorted(os.listdir(path.parent)) == ["latest", path.name]


class Version1(ptn.Module):
    """The model in data/version1*.safetensors. Neither it nor those files may ever change."""

    def __init__(self):
        self.first = nn.Dense(2)
        self.norm = nn.BatchNorm1d(2)
        self.second = nn.Linear(2, 2, bias=False)
        self.third = nn.Linear(2, 2, bias=False)
        self.low = ptn.Parameter(shape=(2,), init=jax.nn.initializers.zeros)
        self.flag = ptn.Buffer(jnp.array(False))
        self.key = ptn.Buffer(jax.random.key(0))


def test_a_version_1_model_opens_whole():
    path = Path(__file__).parent / "data" / "version1.safetensors"
    model = ptn.load(path, Version1())
    with safe_open(path, "numpy") as file:
        assert file.metadata()["pytreenet.version"] == "1"
    assert model.first.weight.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert model.first.bias.tolist() == [-1, -2] and model.norm.running_var.tolist() == [3, 4]
    assert bits(model.norm.num_batches_tracked) == bits(np.float32(7))
    assert model.third.weight is model.second.weight and model.third.weight[1, 0] == 0.75
    assert bits(model.low) == bits(np.array([1.5, -0.25], jnp.bfloat16)) and model.flag
    assert jax.random.key_data(model.key).tolist() == [0, 42]


def pair():
    return nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "lora": nn.Linear(2, 1)})


def test_a_tie_returns_only_with_its_arrays_and_never_changes_what_is_frozen(path):
    tied, base = pair().tie("b.weight", "a.weight").init(0), pair().init(1)
    ptn.save(path, tied, only="lora")
    with pytest.warns(UserWarning, match="missing"):
        assert ptn.tree_equal(ptn.load(path, base, strict=False)["b"], base["b"])
    ptn.save(path, tied)
    assert "b.weight" in ptn.load(path, base.requires_grad_(False, at="a")).trainable_parameters()
    table = {name: f"x.{name}" for name in tied.state_dict()}
    loaded = ptn.load(path, nn.ModuleDict({"x": pair()}), rename=table.__getitem__)
    assert ptn.tree_equal(loaded["x"], tied)


def test_a_prefix_is_a_whole_part_of_a_path(path):
    ptn.save(path, nn.ModuleDict({"fc": jnp.ones(1), "fc2": jnp.zeros(1)}))
    like = nn.ModuleDict({"head": jnp.zeros(1), "fc2": jnp.ones(1)})
    assert jax.tree.leaves(ptn.load(path, like, rename={"fc": "head"})) == [1, 0]
    with pytest.raises(ptn.CheckpointError, match="'f' matches no name"):
        _ = ptn.load(path, like, rename={"f": "head"})


def test_only_a_whole_file_of_the_same_class_is_taken_for_an_ensemble(path):
    ptn.save(path, nn.Conv2d(3, 3, 3, bias=False).init(0))
    for like, only in [(nn.Conv1d(3, 3, 3, bias=False), None), (nn.Conv1d(3, 3, 3), "weight")]:
        with pytest.raises(ptn.CheckpointError, match="wrong size"):
            _ = ptn.load(path, like, only=only)
    member = nn.Linear(2, 1).register_buffer("ramp", jnp.arange(3.0))
    stack = jax.vmap(member.init)(jnp.arange(2))
    ptn.save(path, stack)
    assert ptn.tree_equal(ptn.load(path, member), stack)


def test_only_builds_no_lazy_layer_that_it_leaves_out(path, model):
    ptn.save(path, model)
    assert ptn.load(path, net(), only="3").init(0, jnp.ones((2, 9)))[0].in_features == 9


def test_a_trainer_inside_a_container_is_saved_whole(path):
    def make(value):
        model = nn.Linear(1, 1).register_buffer("scratch", jnp.array(value), persistent=False)
        return nn.ModuleDict({"g": ptn.Trainer(model.init(0), optax.sgd(1), loss=F.mse_loss)})

    ptn.save(path.with_suffix(".json"), make(1))
    assert ptn.tree_equal(ptn.load(path.with_suffix(".json"), make(2)), make(1))
