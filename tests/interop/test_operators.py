"""What the operators promise beyond PyTorch's numbers, which tests/parity compares."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet.interop.operators import find_operator, register_operator, table

OPEN_END = 2**63 - 1


def aten(name, *args, **kwargs):
    return find_operator(f"aten.{name}" if "." in name else f"aten.{name}.default")(*args, **kwargs)


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(table, "_from_users", {})


def test_an_overload_wins_over_its_packet_and_an_unknown_one_has_no_function():
    x = jnp.array([[1.0, 5.0], [4.0, 2.0]])
    assert aten("max", x) == 5
    assert aten("max.dim", x, 1, False)[1].tolist() == [1, 0]
    assert aten("max.other", x, x.T).tolist() == [[1, 5], [5, 2]]
    for name in ["aten.max.dim_max", "aten.add.out", "aten.where.default", "mylib.op.default"]:
        assert find_operator(name) is None


@pytest.mark.parametrize("name", ["mylib.op", "mylib::op", "torch.ops.mylib.op.default"])
def test_an_operator_is_registered_under_any_spelling(own_table, name):
    assert register_operator(name)(jnp.sin) is jnp.sin
    assert find_operator("mylib.op.default") is jnp.sin


def test_a_users_packet_wins_over_a_built_in_overload(own_table):
    register_operator("aten.max", jnp.sin)
    register_operator("aten.max.other", jnp.cos)
    assert find_operator("aten.max.dim") is jnp.sin
    assert find_operator("aten.max.other") is jnp.cos


def test_a_bad_registration_is_refused(own_table):
    with pytest.raises(ValueError, match="Give its namespace too"):
        register_operator("relu", jnp.sin)
    with pytest.raises(TypeError, match="must be a name"):
        register_operator(jnp.sin)
    with pytest.raises(TypeError, match="needs a function of arrays, not 3"):
        register_operator("mylib.op", 3)
    assert find_operator("mylib.op.default") is None


# Each takes a matrix of shape (2, 3) and two indices into its last axis.
INDEXING = {
    "index": lambda x, i: aten("index.Tensor", x, [None, i]),
    "take_along_dim": lambda x, i: aten("take_along_dim", x, i[None], 1),
    "index_put": lambda x, i: aten("index_put", x, [None, i], 7, False),
    "index_fill": lambda x, i: aten("index_fill.int_Scalar", x, 1, i, 7),
    "index_select": lambda x, i: aten("index_select", x, 1, i),
    "gather": lambda x, i: aten("gather", x, 1, i[None]),
    "scatter": lambda x, i: aten("scatter.value", x, 1, i[None], 7),
    "scatter_add": lambda x, i: aten("scatter_add", x, 1, i[None], x),
    "index_add": lambda x, i: aten("index_add", x, 1, i, x[:, :2]),
}
COUNT_FROM_END = ["index", "take_along_dim", "index_put", "index_fill"]


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_or_shows_in_the_result(name):
    function, x = INDEXING[name], jnp.ones((2, 3))
    compiled = jax.jit(lambda index: (function(x, index), function(x.astype(int), index)))
    lowest = -3 if name in COUNT_FROM_END else 0
    floats, integers = compiled(np.array([lowest, 2]))
    assert np.isfinite(floats).all() and np.min(integers) > 0
    for bad in (lowest - 1, 3):
        floats, integers = compiled(np.array([0, bad]))
        assert np.isnan(floats).any() and np.min(integers) == -(2**31)
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 3"):
            function(x, jnp.array([0, bad]))


def test_values_that_do_not_match_a_mask_give_nan():
    x, values = jnp.zeros(4), jnp.array([1.0, 2.0])
    put = jax.jit(lambda mask: aten("index_put", x, [mask], values, False))
    scatter = jax.jit(lambda mask: aten("masked_scatter", x, mask, values))
    two, three = np.array([False, True, False, True]), np.array([True, True, False, True])
    assert put(two).tolist() == scatter(two).tolist() == [0, 1, 0, 2]
    assert np.isnan(put(three)).all() and np.isnan(scatter(three)[3])


def test_an_integer_divided_by_zero_shows_in_the_result():
    x, divisor = jnp.array([7, 7]), jnp.array([2, 0])
    for mode in ("floor", "trunc"):
        assert aten("div.Tensor_mode", x, divisor, rounding_mode=mode).tolist() == [3, -(2**31)]
    for name in ("remainder.Tensor", "fmod.Tensor"):
        assert aten(name, x, divisor).tolist() == [1, -(2**31)]


def test_a_number_beyond_int32_is_refused_unless_it_means_no_limit():
    x = jnp.array([-5, 5])
    assert aten("clamp", x, -(2**63), OPEN_END).tolist() == [-5, 5]
    for too_large in [lambda: aten("mul.Tensor", x, 2**40), lambda: aten("arange", 2**32)]:
        with pytest.raises(NotImplementedError, match="jax_enable_x64"):
            too_large()


def test_a_finite_fill_stays_finite_in_a_narrow_array():
    least = float(np.finfo(np.float32).min)
    y = aten("masked_fill.Scalar", jnp.zeros(2, "bfloat16"), jnp.array([True, False]), least)
    assert y.tolist() == [float(jnp.finfo("bfloat16").min), 0]


def test_products_follow_autocast():
    class Products(ptn.Module):
        def forward(self, x):
            return [
                aten("matmul", x, x),
                aten("linear", x, x, x[0]),
                aten("addmm", x[0], x, x, beta=1, alpha=2),
                aten("einsum", "ij,jk", [x, x]),
            ]

    results = jax.eval_shape(Products().autocast(jnp.bfloat16), jnp.ones((3, 3)))
    assert [y.dtype for y in results] == [jnp.bfloat16] * 4


def with_free_sizes(x):
    """Idioms of real models, on an array whose first two sizes may be symbolic."""
    batch, time, width = x.shape
    steps = aten("arange", time)
    mask = aten("triu", aten("full", [time, time], -1.0), 1)
    last = aten("select.int", x, 1, -1)
    return [
        aten("view", x, [batch, -1, 2]),
        aten("unflatten.int", aten("flatten.using_ints", x, 0, 1), 0, [-1, time]),
        aten("expand", last[:, None], [-1, time, -1]),
        aten("slice.Tensor", x, 1, 1, OPEN_END, 1),
        aten("slice.Tensor", x, 1, 0, -1, 2),
        aten("slice.Tensor", x, 1, -3, OPEN_END, 1),
        aten("slice.Tensor", x, 1, 0, 4, 1),
        aten("narrow", x, 1, time - 1, 1),
        aten("slice_scatter", x, x[:, :1] * 2, 1, -1, OPEN_END, 1),
        aten("select_scatter", x, last, 1, 0),
        aten("cat", [x, x], 1),
        aten("chunk", x, 2, -1),
        aten("split_with_sizes", x, [1, time - 1], 1),
        aten("repeat", x, [2, batch, 1]),
        aten("repeat_interleave.self_int", x, 2, 1),
        aten("roll", x, [1], [1]),
        aten("constant_pad_nd", x, [0, 0, time, 1], 0.5),
        aten("diff", x, 1, 1, None, None),
        aten("arange.start_step", time, 0, -2),
        aten("linspace", 0, 1, time),
        aten("eye", time),
        aten("diagonal", mask, 1),
        aten("div.Tensor", aten("mul.Tensor", x, batch), time),
        aten("lt.Scalar", steps, time - 1),
        aten("index.Tensor", x, [None, -1 - steps]),
        aten("index_select", x, 1, steps // 2),
        aten("gather", x, 1, aten("argmax", x, 1, True)),
        aten("index_put", x, [x[..., 0] > 0], last[0], False),
        aten("index_add", x, 1, steps // 2, x),
        aten("masked_scatter", x, x > 0, x),
        aten("mean.dim", x, [0, 1], False),
        aten("std.correction", x, [1], correction=1, keepdim=True),
        aten("cumsum", x, 1),
        aten("sort", x, 1, True),
        aten("topk", x, 2, -1, True, True),
        aten("softmax.int", aten("add.Tensor", aten("einsum", "bik,bjk", [x, x]), mask), -1),
        aten("layer_norm", x, [width], None, None, 1e-5),
    ]


@pytest.mark.long
def test_sizes_may_be_symbolic():
    shape = jax.export.symbolic_shape("batch, time, 4", constraints=["time >= 2"])
    exported = jax.export.export(jax.jit(with_free_sizes))(jax.ShapeDtypeStruct(shape, "float32"))
    for batch, time in [(1, 2), (3, 7)]:
        x = np.random.default_rng(0).standard_normal((batch, time, 4), np.float32)
        pairs = map(jax.tree.leaves, (exported.call(x), jax.jit(with_free_sizes)(x)))
        for position, (free, fixed) in enumerate(zip(*pairs, strict=True)):
            assert free.shape == fixed.shape, position
            np.testing.assert_allclose(free, fixed, rtol=1e-5, atol=1e-6, err_msg=str(position))


DRAWS = 20_000
ONES = np.ones(DRAWS, np.float32)
NORMAL = np.random.default_rng(0).standard_normal(DRAWS, np.float32)

# An operator's arguments, and the mean and the variance of what it draws.
DISTRIBUTIONS = {
    "rand": (([DRAWS],), 1 / 2, 1 / 12),
    "randn_like": ((ONES,), 0, 1),
    "randint.low": ((2, 6, [DRAWS]), 3.5, 15 / 12),
    "randperm": ((11,), 5, 10),
    "uniform_": ((ONES, -1.0, 5.0), 2, 3),
    "normal_": ((ONES, 2.0, 3.0), 2, 9),
    "normal.Tensor_float": ((ONES, 2.0), 1, 4),
    "log_normal_": ((ONES, 0.0, 0.25), math.exp(1 / 32), math.expm1(1 / 16) * math.exp(1 / 16)),
    "exponential_": ((ONES, 4.0), 1 / 4, 1 / 16),
    "geometric_": ((ONES, 0.25), 4, 12),
    "bernoulli": ((ONES / 4,), 1 / 4, 3 / 16),
    "bernoulli_.float": ((ONES, 0.25), 1 / 4, 3 / 16),
    "poisson": ((ONES * 3,), 3, 3),
    "binomial": ((ONES * 8, ONES / 4), 2, 1.5),
    "_standard_gamma": ((ONES * 3,), 3, 3),
    "multinomial": ((np.float32([1, 0, 3]), DRAWS, True), 1.5, 0.75),
    "dropout": ((ONES, 0.2, True), 1, 1 / 4),
    "feature_dropout": ((ONES.reshape(2, -1, 1), 0.2, True), 1, 1 / 4),
    "alpha_dropout": ((NORMAL, 0.3, True), 0, 1),
    "feature_alpha_dropout": ((NORMAL.reshape(2, -1, 1), 0.3, True), 0, 1),
    "rrelu": ((-ONES, 0.2, 0.8, True), -0.5, 0.03),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_have_the_mean_and_variance_of_their_distribution(name):
    args, mean, variance = DISTRIBUTIONS[name]
    args = [jnp.asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    drawn = np.asarray(jax.jit(lambda key: aten(name, *args, rng=lambda: key))(jax.random.key(0)))
    assert abs(drawn.mean() - mean) < 4 * math.sqrt(variance / DRAWS)
    assert drawn.var() == pytest.approx(variance, rel=0.08)


def test_a_draw_without_replacement_repeats_nothing():
    weights = jnp.tile(jnp.array([1.0, 0.0, 2.0, 5.0]), (2000, 1))
    drawn = np.asarray(aten("multinomial", weights, 3, False, rng=lambda: jax.random.key(0)))
    assert (np.sort(drawn) == [0, 2, 3]).all()
    assert (drawn[:, 0] == 3).mean() == pytest.approx(5 / 8, abs=0.04)


@pytest.mark.parametrize("name", ["dropout", "feature_dropout", "alpha_dropout"])
def test_dropout_that_is_off_takes_no_key(name):
    x = jnp.ones((2, 3, 4))
    assert aten(name, x, 0.5, False, rng=None) is x
    assert aten(name, x, 0.0, True, rng=None) is x
