"""The spatial functions keep a batch axis that is sharded, or whose size is only a symbol."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from pytreenet.nn import functional as F

CALLS = {
    "grid_sample": lambda x: F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], x.shape)),
    "antialias": lambda x: F.interpolate(x, 3, mode="lanczos", antialias=True),
    "fold": lambda x: F.fold(F.unfold(x, 2), x.shape[2:], 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(F.pixel_unshuffle(x, 2), 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d_with_indices(x, 2), 2),
    "adaptive": lambda x: F.adaptive_max_pool2d_with_indices(x, 3)[0],
    "fractional": lambda x: F.fractional_max_pool2d(x, 2, 3, rng=0),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
def test_the_batch_stays_split_under_explicit_axes(call):
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        x = jax.device_put(jnp.ones((2, 4, 4, 6)), PartitionSpec("data"))
        both = jax.eval_shape(lambda x: (call(x), jax.grad(lambda x: call(x).sum())(x)), x)
    assert [y.sharding.spec[0] for y in both] == ["data", "data"]


@each_call
def test_the_batch_size_may_be_a_symbol(call):
    shape = jax.export.symbolic_shape("batch, 4, 4, 6")
    exported = jax.export.export(jax.jit(call))(jax.ShapeDtypeStruct(shape, jnp.float32))
    assert exported.out_avals[0].shape[0] == shape[0]
