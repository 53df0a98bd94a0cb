import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)


@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_a_built_or_loaded_lazy_norm_has_the_plain_norms_arrays(name):
    lazy = getattr(nn, f"Lazy{name}")(dtype=jnp.bfloat16)
    plain = getattr(nn, name)(3, affine=True, track_running_stats=True, dtype=jnp.bfloat16).init(0)
    assert lazy.num_features is None
    for layer in (lazy.init(0, X), lazy.load_state_dict(plain.state_dict())):
        assert isinstance(layer, type(plain)) and layer.num_features == 3
        assert ptn.tree_equal(dict(layer.named_buffers()), dict(plain.named_buffers()))
        assert ptn.tree_equal(dict(layer.named_parameters()), dict(plain.named_parameters()))
        with pytest.raises(ValueError, match=r"got \(2, 2, 5\)"):
            layer.eval()(X[:, :2])


def test_a_lazy_norm_with_no_arrays_takes_any_number_of_channels():
    layer = nn.LazyBatchNorm1d(affine=False, track_running_stats=False).init(0, X)
    assert jax.eval_shape(layer, X[:, :2]).shape == (2, 2, 5)


def test_a_number_of_channels_is_not_taken_for_eps():
    with pytest.raises(TypeError, match="would use 64 as its eps"):
        nn.LazyBatchNorm2d(64)
