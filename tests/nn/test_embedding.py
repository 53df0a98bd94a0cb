import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

TABLE = np.arange(1, 25, dtype="f4").reshape(6, 4)
IDS = np.array([[1, 5, 1], [0, 2, 1]])
USES = np.array([1, 3, 1, 0, 0, 1])[:, None] * np.ones(4)


def total(layer, ids):
    return layer(ids).sum()


@pytest.mark.parametrize("ids", [IDS, IDS[0], 3, [4, 0], np.zeros((0, 2), int)])
def test_ids_of_any_shape_give_their_rows(ids):
    assert_array_equal(F.embedding(ids, TABLE), TABLE[ids], strict=True)


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "u4", "i8"])
def test_ids_may_be_narrower_than_the_table_is_long(dtype):
    table = np.arange(300.0)[:, None]
    assert_array_equal(jax.jit(F.embedding)(np.array([44, 127], dtype), table, None), [[44], [127]])


def test_a_row_gathers_the_gradient_of_each_use():
    layer = nn.Embedding.from_pretrained(TABLE, freeze=False)
    assert_array_equal(jax.grad(total)(layer, IDS).weight, USES)


def test_the_padding_row_is_read_but_gets_no_gradient():
    layer = nn.Embedding.from_pretrained(TABLE, freeze=False, padding_idx=-5)
    assert_array_equal(layer(IDS), TABLE[IDS])
    assert_array_equal(jax.grad(total)(layer, IDS).weight, np.where(USES == 3, 0, USES))
    assert repr(layer) == "Embedding(6, 4, padding_idx=1)"


def test_a_pretrained_table_is_frozen_by_default():
    layer = nn.Embedding.from_pretrained(TABLE)
    assert layer.trainable_parameters() == {} and list(layer.state_dict()) == ["weight"]


def test_the_table_starts_standard_normal_with_a_zero_padding_row():
    weight = pickle.loads(pickle.dumps(nn.Embedding(200, 50, padding_idx=3))).init(0).weight
    assert_array_equal(weight[3], 0)
    assert abs(weight.mean()) < 0.04 and abs(weight.std() - 1) < 0.04 and weight.max() > 3


def test_weight_init_fills_all_but_the_padding_row():
    layer = nn.Embedding(3, 2, 0, weight_init=jax.nn.initializers.ones, dtype=jnp.bfloat16).init(0)
    assert layer.weight.dtype == jnp.bfloat16
    assert layer.weight.tolist() == [[0, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("bad", [6, -1])
def test_an_id_out_of_range_raises_when_known_and_gives_nan_under_jit(bad):
    layer, ids = nn.Embedding.from_pretrained(TABLE), np.array([2, bad])
    with pytest.raises(ValueError, match=f"id {bad} is out of range"):
        layer(ids)
    assert_array_equal(jax.jit(layer)(ids), [TABLE[2], [np.nan] * 4])


@pytest.mark.parametrize("of_ids", [P("x"), P()])
@pytest.mark.parametrize("of_table", [P(), P("x"), P(None, "x")])
def test_lookup_works_under_explicit_mesh_axes(of_ids, of_table):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        layer = nn.Embedding.from_pretrained(jax.device_put(TABLE, of_table), False, 3)
        ids = jax.device_put(IDS, of_ids)
        rows, grads = jax.jit(lambda *args: (args[0](args[1]), jax.grad(total)(*args)))(layer, ids)
    assert_array_equal(rows, TABLE[IDS])
    assert_array_equal(grads.weight, USES)


@pytest.mark.parametrize("ids", [IDS * 1.0, IDS > 0])
def test_ids_that_are_not_integers_are_refused(ids):
    with pytest.raises(TypeError, match=r"astype\(int\)"):
        F.embedding(ids, TABLE)


def test_a_stack_of_tables_needs_vmap():
    stack = jax.vmap(nn.Embedding(6, 4).init)(jnp.arange(2))
    with pytest.raises(ValueError, match="vmap"):
        stack(IDS)


@pytest.mark.parametrize(
    "options, error",
    [
        ({"max_norm": -1.0}, ValueError),
        ({"sparse": "yes"}, TypeError),
        ({"norm_type": "l2"}, TypeError),
        ({"_weight": TABLE[:5]}, ValueError),
        ({"weight_init": jax.nn.initializers.ones, "_weight": TABLE}, ValueError),
        ({"padding_idx": 6}, ValueError),
        ({"padding_idx": -7}, ValueError),
    ],
)
def test_an_impossible_argument_fails_at_construction(options, error):
    with pytest.raises(error, match=next(iter(options))):
        nn.Embedding(6, 4, **options)


def test_scale_grad_by_freq_divides_by_the_number_of_uses():
    layer = nn.Embedding(6, 4, scale_grad_by_freq=True, sparse=True, _weight=TABLE)
    assert_array_equal(jax.jit(jax.grad(total))(layer, IDS).weight, USES > 0)


SHORTENED = np.float32([[0.5, 0.25], [3, 1], [2, 6]])


def test_max_norm_shortens_the_used_rows_and_stores_them_in_training():
    layer = nn.Embedding.from_pretrained(SHORTENED, False, max_norm=1, norm_type=1)
    ids, rows = np.array([0, 1]), [[0.5, 0.25], [0.75, 0.25]]
    after, y = jax.jit(nn.Embedding.step)(layer, ids)
    assert_allclose(y, rows, rtol=1e-6)
    assert_allclose(after.weight, [*rows, [2, 6]], rtol=1e-6)
    assert_allclose(jax.jit(layer.eval())(ids), rows, rtol=1e-6)
    with pytest.raises(RuntimeError, match=r"max_norm.*model\.step"):
        layer(ids)


def test_a_trainer_updates_the_shortened_rows():
    layer = nn.Embedding.from_pretrained(SHORTENED, False, max_norm=1, norm_type=1)
    trainer = ptn.Trainer(layer, optax.sgd(0.25), loss=lambda y, _: y.sum())
    trainer, _ = trainer.step(np.array([1]), np.array([0]))
    assert_allclose(trainer.model.weight, [[0.5, 0.25], [0.5, 0], [2, 6]], atol=1e-6)


def test_a_given_table_takes_the_dtype_and_may_be_frozen():
    layer = nn.Embedding(6, 4, _weight=TABLE, _freeze=True, dtype=jnp.bfloat16)
    assert layer.weight.dtype == jnp.bfloat16 and layer.trainable_parameters() == {}
    assert nn.Embedding(6, 4, _freeze=True).init(0).trainable_parameters() == {}
