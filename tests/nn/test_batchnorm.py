import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from pytreenet import nn
from pytreenet.nn import functional as F

WEIGHT, BIAS = np.float32([2, -1, 0.5]), np.float32([1, 2, 3])
COLUMN = np.float32([[1], [2], [3], [4]])

step = jax.jit(nn.Module.step)


def batch(rank):
    return np.random.default_rng(rank).normal(1, 2, (4, 3, *(5, 2, 4)[:rank])).astype(np.float32)


def affine(layer):
    return layer.init(0).with_arrays({"weight": WEIGHT, "bias": BIAS})


def normalised(x, mean, var):
    """For statistics of shape `(C,)` or `(N, C)`."""
    y = (np.moveaxis(x, (0, 1), (-2, -1)) - mean) / np.sqrt(var + 1e-5) * WEIGHT + BIAS
    return np.moveaxis(y, (-2, -1), (0, 1))


def test_a_fresh_layer_has_the_worked_output_and_statistics():
    before = nn.BatchNorm1d(1).init(0)
    after, y = before.step(COLUMN)
    np.testing.assert_allclose(y.ravel(), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    np.testing.assert_allclose([after.running_mean, after.running_var], [[0.25], [1.0667]], 1e-4)
    assert [value.item() for value in before.state_dict().values()] == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_batch_norm_trains_on_the_batch_and_evaluates_on_the_running_statistics(rank):
    x, axes = batch(rank), (0, *range(2, rank + 2))
    layer, y = step(affine(getattr(nn, f"BatchNorm{rank}d")(3, momentum=0.25)), x)
    np.testing.assert_allclose(y, normalised(x, x.mean(axes), x.var(axes)), atol=1e-5)
    mean, var = 0.25 * x.mean(axes), 0.75 + 0.25 * x.var(axes, ddof=1)
    np.testing.assert_allclose([layer.running_mean, layer.running_var], [mean, var], 1e-5)
    np.testing.assert_allclose(layer.eval()(x), normalised(x, mean, var), atol=1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_instance_norm_uses_each_examples_statistics_and_tracks_their_mean(rank):
    x, axes, cls = batch(rank), tuple(range(2, rank + 2)), getattr(nn, f"InstanceNorm{rank}d")
    layer, y = step(affine(cls(3, momentum=1, affine=True, track_running_stats=True)), x)
    np.testing.assert_allclose(y, normalised(x, x.mean(axes), x.var(axes)), atol=1e-5)
    mean, var = x.mean(axes).mean(0), x.var(axes, ddof=1).mean(0)
    np.testing.assert_allclose(layer.eval()(x), normalised(x, mean, var), atol=1e-5)


def test_a_plain_instance_norm_needs_no_init_no_step_and_no_batch_axis():
    np.testing.assert_allclose(nn.InstanceNorm1d(2)([[1, 3], [9, 5]]), [[-1, 1], [1, -1]], 1e-4)


def test_momentum_none_averages_all_batches_and_the_count_exports_as_an_integer():
    layer = nn.BatchNorm1d(1, momentum=None).init(0)
    for shift in (0, 3, 9):
        layer, _ = step(layer, COLUMN + shift)
    np.testing.assert_allclose([layer.running_mean, layer.running_var], [[6.5], [5 / 3]], 1e-5)
    count = layer.state_dict()["num_batches_tracked"]
    assert count.dtype == jnp.int32 and count == 3


def test_without_running_statistics_both_modes_use_the_batch_and_write_nothing():
    x, layer = batch(0), affine(nn.BatchNorm1d(3, track_running_stats=False))
    assert list(layer.state_dict()) == ["weight", "bias"]
    for y in (layer(x), layer.eval()(x)):
        np.testing.assert_allclose(y, normalised(x, x.mean(0), x.var(0)), atol=1e-5)


def test_running_statistics_keep_their_dtype_and_the_count_stays_in_float32():
    layer, y = step(nn.BatchNorm1d(1).init(0).bfloat16(), COLUMN)
    assert [v.dtype.name for v in (y, *layer.buffers())] == [
        "float32",
        "bfloat16",
        "bfloat16",
        "float32",
    ]
    layer, y = step(nn.BatchNorm1d(1).init(0), COLUMN.astype(jnp.bfloat16))
    assert [v.dtype.name for v in (y, *layer.buffers())] == ["bfloat16", *["float32"] * 3]


def test_running_statistics_carry_no_gradient():
    layer = nn.BatchNorm1d(1).init(0)
    assert not jax.jit(jax.grad(lambda x: layer.step(x)[0].running_mean.sum()))(COLUMN).any()


@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_axis_name_makes_one_batch_of_the_whole_axis(transform):
    x, layer = batch(0)[:2], affine(nn.BatchNorm1d(3, momentum=1, axis_name="data"))
    if transform == "vmap":
        run = jax.vmap(lambda x: layer.step(x[None]), out_axes=(None, 0), axis_name="data")
    else:
        mesh, split = Mesh(np.array(jax.devices()[:2]), "data"), PartitionSpec("data")
        run = jax.shard_map(
            layer.step, mesh=mesh, in_specs=split, out_specs=(PartitionSpec(), split)
        )
    after, y = jax.jit(run)(x)
    np.testing.assert_allclose(
        np.reshape(np.asarray(y), (2, 3)), normalised(x, x.mean(0), x.var(0)), atol=1e-4
    )
    np.testing.assert_allclose(after.running_var, x.var(0, ddof=1), 1e-4)


def test_vmapping_over_data_twice_leaves_the_original_whole():
    layer, x = nn.BatchNorm1d(1).init(0), np.stack([COLUMN, 2 * COLUMN])
    with jax.checking_leaks():
        for _ in range(2):
            stacked, _ = jax.vmap(layer.step)(x)
    np.testing.assert_allclose(stacked.running_mean, [[0.25], [0.5]], 1e-6)
    assert layer.running_mean.tolist() == [0]


def test_init_takes_a_single_example_and_an_unbound_axis_name():
    model = nn.Sequential(nn.Dense(3), nn.BatchNorm1d(3, axis_name="data")).init(0, COLUMN[:1])
    assert model[1].running_var.tolist() == [1, 1, 1] and model[1].num_batches_tracked == 0


def test_the_functions_normalise_by_given_or_by_fresh_statistics():
    x, mean, var = batch(1), np.float32([1, 0, -1]), np.float32([4, 1, 9])
    for y, wanted in [
        (F.batch_norm(x, mean, var, WEIGHT, BIAS), (mean, var)),
        (F.instance_norm(x, mean, var, WEIGHT, BIAS, False), (mean, var)),
        (F.batch_norm(x, None, None, WEIGHT, BIAS, True), (x.mean((0, 2)), x.var((0, 2)))),
        (F.instance_norm(x, weight=WEIGHT, bias=BIAS), (x.mean(2), x.var(2))),
    ]:
        np.testing.assert_allclose(y, normalised(x, *wanted), atol=1e-5)


def test_an_update_is_never_dropped():
    with pytest.raises(RuntimeError, match=r"model\.step\(x\), or model\.eval\(\)"):
        nn.BatchNorm1d(1).init(0)(COLUMN)
    with pytest.raises(ValueError, match="Pass None for both"):
        F.batch_norm(batch(1), BIAS, BIAS, training=True)
    with pytest.raises(ValueError, match="Pass None for both"):
        F.instance_norm(batch(1), BIAS, BIAS)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.BatchNorm1d(3), (1, 3), "more than one value a channel"),
        (nn.BatchNorm1d(3), (2, 3, 4, 5), r"\(N, 3\) or \(N, 3, length\), got \(2, 3, 4, 5\)"),
        (nn.BatchNorm2d(3), (3, 4, 5), "Add a batch axis"),
        (nn.BatchNorm2d(3), (2, 4, 5, 3), r"channels-last. Use jnp.moveaxis\(x, -1, 1\)"),
        (nn.BatchNorm2d(3, affine=False), (2, 1, 4, 5), r"\(N, 3, height, width\), got"),
        (nn.InstanceNorm2d(3), (2, 4, 5, 3), "channels-last"),
        (nn.InstanceNorm1d(3), (2, 3, 1), "more than one value a channel"),
    ],
)
def test_a_wrong_input_gives_expected_against_received(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer.init(0).step(np.zeros(shape))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.BatchNorm2d(0), "num_features must be at least 1"),
        (lambda: nn.BatchNorm2d(3, eps=-1), "eps must be at least 0"),
        (lambda: nn.BatchNorm2d(3, momentum=1.5), "momentum must be from 0 to 1"),
        (lambda: nn.InstanceNorm2d(3, momentum=None, track_running_stats=True), "momentum"),
        (lambda: F.batch_norm(batch(1), None, None), "pass both"),
        (lambda: F.batch_norm(batch(1), BIAS[:1], BIAS), r"running_mean of shape \(3,\)"),
    ],
)
def test_an_impossible_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_an_empty_batch_passes_through_and_leaves_the_statistics(cls):
    layer = cls(3, track_running_stats=True).init(0)
    after, y = layer.step(np.zeros((0, 3, 2)))
    assert y.shape == (0, 3, 2) and after.running_var.tolist() == [1, 1, 1]
