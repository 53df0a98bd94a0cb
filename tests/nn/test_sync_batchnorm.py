import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from pytreenet import nn

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)


def on_two_devices(model):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    step = jax.shard_map(
        type(model).step, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P(), P("data"))
    )
    return jax.jit(step)(model.init(0), X)


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.SyncBatchNorm(3, axis_name="data")),
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3)), axis_name="data"),
    ],
)
def test_the_statistics_cover_all_devices(model):
    after, y = on_two_devices(model)
    np.testing.assert_allclose(y, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), atol=1e-5)
    np.testing.assert_allclose(after[0].running_mean, X.mean(0) / 10, atol=1e-6)


def test_statistics_of_only_one_device_are_refused():
    with pytest.raises(ValueError, match="Pass axis_name="):
        on_two_devices(nn.SyncBatchNorm(3))
    with pytest.raises(TypeError, match="no process groups"):
        nn.SyncBatchNorm(3, process_group=[0, 1])
