import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

pytestmark = pytest.mark.long

X = np.random.default_rng(0).standard_normal((22, 2, 6, 5), np.float32)
Y = np.arange(22) % 3

KINDS = {"auto": (AxisType.Auto,) * 2, "explicit": (AxisType.Explicit,) * 2}
KINDS["mixed"] = AxisType.Explicit, AxisType.Auto
each_kind = pytest.mark.parametrize("kind", KINDS)


def grid(kind, shape=(2, 2)):
    return jax.make_mesh(shape, ("data", "model"), axis_types=KINDS[kind])


def net():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Dropout(0.2),
        nn.Flatten(),
        nn.Dense(8, "tanh"),
        nn.Dense(3),
    )


def close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), first, second)


def piece(array):
    return array.addressable_shards[0].data.shape


def make(model, **options):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))
    return ptn.Trainer(model, tx, loss=F.cross_entropy, **options)


def run(several=False, **options):
    model = (nn.Ensemble(net(), 4) if several else net()).init(0, X)
    # The last batch has 6 examples, which four devices cannot share.
    trainer, history = make(model, **options).fit((X, Y), batch_size=8, validation=(X[:8], Y[:8]))
    return trainer, (history.step_losses, history["val_loss"], trainer.model, trainer.predict(X))


@functools.cache
def on_one_device(several=False, accumulate=1):
    return run(several, accumulate=accumulate)[1]


@pytest.mark.parametrize(
    ("kind", "shape", "rules", "wanted"),
    [
        ("auto", (4, 1), None, (8, 48)),
        ("explicit", (4, 1), {"*": "data"}, (8, 12)),
        ("auto", (2, 2), {"5.weight": P("model", "data"), "6.weight": P(None, "model")}, (4, 24)),
        ("explicit", (2, 2), {"5": P("model"), "0.weight": P("model")}, (4, 48)),
        ("mixed", (2, 2), {"5.weight": P("model", "data"), "*": "model"}, (4, 24)),
    ],
)
def test_training_on_a_mesh_equals_one_device_and_the_arrays_stay_in_shards(
    kind, shape, rules, wanted
):
    trainer, results = run(mesh=grid(kind, shape), sharding=rules)
    close(results, on_one_device())
    assert piece(trainer.model[5].weight) == wanted
    assert piece(optax.tree.get(trainer.optimizer.state, "nu")["5.weight"]) == wanted


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_members_spread_over_devices_with_the_mesh_set(kind):
    with jax.set_mesh(mesh := grid(kind)):
        trainer, results = run(True, mesh=mesh, sharding={"*": P("model")})
        outputs = trainer.model.eval()(X)
    close((results, outputs), (on_one_device(True), on_one_device(True)[3]))
    assert piece(trainer.model.members[5].weight) == (2, 8, 48)
    assert piece(optax.tree.get(trainer.optimizer.state, "mu")["5.weight"]) == (2, 8, 48)


def test_microbatches_work_on_a_mesh():
    close(run(mesh=grid("explicit"), accumulate=2)[1], on_one_device(accumulate=2))


@each_kind
def test_steps_split_the_batch_trace_once_and_can_be_inspected(kind, caplog):
    traces = []
    model = net().init(0, X).register_forward_hook(lambda *_: traces.append(None))
    start = trainer = make(model, mesh=grid(kind), sharding={"*": "model"})
    with jax.log_compiles():
        for _ in range(3):
            before, (trainer, loss) = trainer, trainer.step(X[:8], Y[:8])
    assert len(traces) == caplog.text.count("Finished XLA compilation of jit(update)") == 1
    assert piece(start._plan.shard_batch((X[:8],))[0]) == (4, 2, 6, 5)
    close(before.inspect(X[:8], Y[:8], only="5").loss, loss)


@each_kind
def test_parameters_are_drawn_in_their_shards_with_the_values_of_one_device(kind):
    seen = []

    def ones(key, shape, dtype):
        seen.append(isinstance(key, jax.core.Tracer))
        return jnp.ones(shape, dtype)

    mesh, plain = grid(kind), net().set_submodule("6", nn.Dense(4, weight_init=ones))
    for context in (contextlib.nullcontext, jax.set_mesh):
        with context(mesh):
            model = ptn.shard(plain, mesh, {"*.weight": "model"}, inputs=(X,)).init(0)
        assert piece(model[5].weight) == (8, 24) and piece(model[5].bias) == (8,)
    assert seen and all(seen)  # within a compiled draw, and never as a whole array
    close(model, plain.init(0, X))


@pytest.mark.parametrize("suffix", ["orbax", "safetensors"])
def test_a_trainer_is_restored_onto_another_mesh_or_none(tmp_path, suffix):
    model, path = net().init(0, X), tmp_path / f"run.{suffix}"
    trainer, _ = make(model, mesh=grid("auto"), sharding={"*": "model"}).step(X[:8], Y[:8])
    ptn.save(path, trainer)
    other = ptn.load(path, make(model, mesh=grid("explicit", (4, 1)), sharding={"*": "data"}))
    assert piece(other.model[5].weight) == (8, 12)
    for loaded in (other, ptn.load(path, make(model))):
        assert ptn.tree_equal(
            *(jax.device_get(jax.tree.leaves(t.model)) for t in (loaded, trainer))
        )
        close(loaded.step(X[:8], Y[:8])[1], trainer.step(X[:8], Y[:8])[1])
    like = ptn.shard(net(), grid("explicit"), {"5": P("data")}, inputs=(X,))
    assert piece(ptn.load(path, like)[5].weight) == (4, 48)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sharding": {"5.wieght": P()}}, ValueError, "Did you mean '5.weight'"),
        ({"sharding": {"6": P("model")}}, ValueError, r"6\.bias has shape \(3,\)"),
        ({"sharding": {"5": P(None, "model")}}, ValueError, r"5\.bias has shape \(8,\)"),
        ({"sharding": {"*": P(), "5": P("model")}}, ValueError, "Put it first"),
        ({"sharding": {"*": "tensor"}}, ValueError, "axis 'tensor'"),
        ({"sharding": P("model")}, TypeError, "dict by name"),
        ({"batch_sharding": P("rows")}, ValueError, "axis 'rows'"),
        ({"mesh": None, "sharding": {"*": P()}}, TypeError, "Pass mesh="),
        ({"mesh": 4}, TypeError, "make_mesh"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        make(jax.eval_shape(lambda: net().init(0, X)), **{"mesh": grid("auto")} | options)


def test_a_batch_size_that_never_divides_and_unbuilt_layers_are_refused():
    with pytest.raises(ValueError, match=r"batch_size=7 does not divide among 2 devices\. Use 8"):
        _ = make(net().init(0, X), mesh=grid("auto")).fit((X, Y), batch_size=7)
    with pytest.raises(ValueError, match=r"inputs=\(x,\)"):
        _ = ptn.shard(net(), grid("auto"))


def test_a_sharded_model_stays_as_it_lies_and_its_blocks_and_members_can_be_taken_out(tmp_path):
    mesh = grid("explicit", (4, 1))
    for stack in (nn.Scan, nn.Ensemble):
        plain = stack(nn.Linear(4, 4), 8)
        model = make(ptn.shard(plain, mesh, {"*": P("data")}).init(0), mesh=mesh).model
        assert piece(jax.tree.leaves(model)[0]) == (2, 4, 4)
        close((model[5], model[:2]), (plain.init(0)[5], plain.init(0)[:2]))
        ptn.save(tmp_path / "model", model)
        close(ptn.load(tmp_path / "model", plain), plain.init(0))
    scan = ptn.shard(nn.Scan(nn.Linear(4, 4), 8), mesh, {"*": "data"}).init(0)
    assert piece(scan.block.weight) == (8, 1, 4)


@pytest.mark.parametrize("rules", [None, {"*": "data"}])
@pytest.mark.parametrize("rows", [P(), P("data")])
def test_attention_with_fewer_heads_than_devices_types_its_work(rules, rows):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    gpt = ptn.models.GPT2(12, n_positions=32, n_embd=8, n_layer=1, n_head=2)
    with jax.set_mesh(mesh := grid("explicit", (4, 1))):
        for model, x in [
            (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), np.ones((4, 3, 8), "f")),
            (
                ptn.models.ViT(4, 2, num_classes=4, intermediate_size=8, **sizes),
                np.ones((4, 3, 4, 4), "f"),
            ),
            (gpt, np.ones((4, 3), int)),
        ]:
            shapes, x = (
                ptn.shard(jax.eval_shape(model.init, 0), mesh, rules),
                jax.device_put(x, rows),
            )
            jax.eval_shape(jax.grad(lambda m, x: m(x, rng=0).sum()), shapes, x)
            assert len(jax.eval_shape(lambda m, x: m.eval()(x), shapes, x)) == 4
        assert jax.eval_shape(lambda m: m.generate([[1, 2]], 3), shapes).shape == (1, 3)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_llama_generates_what_it_does_on_one_device(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
    model = ptn.models.Llama(24, num_hidden_layers=1, num_key_value_heads=2, **sizes).init(0)
    model = jax.tree.map(lambda array: 20 * array, model)

    def generate(model):
        options = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 2, "temperature": 30}
        return model.generate([[3, 1, 4], [5]], 4, rng=0, **options).tolist()

    assert generate(ptn.shard(model, grid(kind), {"*": "model"})) == generate(model)
