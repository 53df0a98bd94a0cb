"""Clipping, vectors, padding and fusing. tests/parity/test_utils.py has PyTorch's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import utils

LINEAR = nn.Linear(2, 1).replace(weight=np.float32([[3, 0]]), bias=np.float32([-4]))


def test_clipping_scales_only_floating_arrays_and_only_when_they_are_too_large():
    grads = {"model": LINEAR.bfloat16(), "count": np.zeros(2, jax.dtypes.float0)}
    clip = jax.jit(lambda model, limit: utils.clip_grad_norm(grads | {"model": model}, limit))
    clipped, norm = clip(grads["model"], 2.5)
    assert norm == 5 and clipped["model"].bias.dtype == jnp.bfloat16
    assert (clipped["model"].weight.tolist(), clipped["model"].bias[0]) == ([[1.5, 0]], -2)
    assert clip(grads["model"], 6.0)[0]["model"].bias[0] == -4
    assert utils.clip_grad_value(grads, 3.5)["model"].bias[0] == -3.5


@pytest.mark.sampled
@pytest.mark.parametrize("order", [float("inf"), 1, 2])
def test_a_nan_shows_in_the_norm(order):
    grads = np.ones(5000, "float32")
    grads[77] = np.nan
    assert np.isnan(jax.jit(lambda grads: utils.get_total_norm([grads, grads[:3]], order))(grads))


def test_a_tied_parameter_is_once_in_the_vector():
    model = nn.Sequential(LINEAR, LINEAR).tie("1.weight", "0.weight")
    assert utils.parameters_to_vector(model).tolist() == [3, 0, -4, -4]
    changed = jax.jit(utils.vector_to_parameters)(np.arange(4.0), model)
    assert (changed[1].weight.tolist(), changed[1].bias[0]) == ([[0, 1]], 3)


def test_padding_keeps_ids_as_integers_and_passes_gradients():
    padded = utils.rnn.pad_sequence([[1, 2], [], [3]], True, -1, "left")
    assert padded.dtype == jnp.int32 and padded.tolist() == [[1, 2], [-1, -1], [-1, 3]]
    total = jax.grad(lambda x: (utils.rnn.pad_sequence([x, x[:1]]) ** 2).sum())
    assert jax.jit(total)(np.ones(2)).tolist() == [4, 2]


def test_fusing_follows_the_formula_and_keeps_a_frozen_layer_frozen():
    bn = nn.BatchNorm1d(1, eps=1.0).init(0).eval()
    bn = bn.replace(running_mean=[2.0], running_var=[3.0], weight=[4.0], bias=[1.0])
    layer = utils.weight_norm(LINEAR.replace(bias=None).requires_grad_(False))
    fused = utils.fuse_linear_bn_eval(layer, bn)
    np.testing.assert_allclose([*fused.weight[0], *fused.bias], [6, 0, -3], atol=1e-5)
    assert not fused.trainable_parameters()


def test_a_subclass_with_its_own_forward_is_not_fused():
    class Squashed(nn.Linear):
        def forward(self, x):
            return jnp.tanh(super().forward(x))

    class NormAndReLU(nn.BatchNorm1d):
        def forward(self, x):
            return jnp.maximum(super().forward(x), 0)

    with pytest.raises(TypeError, match="Squashed has a forward of its own"):
        _ = utils.fuse_linear_bn_eval(Squashed(2, 1).init(0), nn.BatchNorm1d(1).init(0).eval())
    with pytest.raises(TypeError, match="NormAndReLU has a forward of its own"):
        _ = utils.fuse_linear_bn_eval(LINEAR, NormAndReLU(1).init(0).eval())


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", -100), ("int32", 0.5), ("int32", -np.inf), ("bool", -100), ("float32", None)],
)
def test_padding_that_the_dtype_cannot_hold_is_refused(dtype, value):
    with pytest.raises((TypeError, ValueError), match="padding_value"):
        utils.rnn.pad_sequence([np.ones(2, dtype), np.ones(1, dtype)], padding_value=value)


def test_weight_norm_keeps_a_row_of_zeros():
    weight = np.float32([[0, 0], [3, 4]])
    layer = utils.weight_norm(nn.Embedding(2, 2, padding_idx=0).replace(weight=weight))
    np.testing.assert_allclose(layer.weight, weight, rtol=1e-6)


def test_a_dict_of_parameters_gives_a_vector():
    assert utils.parameters_to_vector(LINEAR.state_dict()).tolist() == [3, 0, -4]


def test_mistakes_are_explained():
    bn = nn.BatchNorm1d(1).init(0)
    for mistake, message in [
        (lambda: utils.clip_grad_norm_, "Use grads, norm = nn.utils.clip_grad_norm"),
        (lambda: utils.clip_grad_norm(LINEAR.parameters(), 1), "as jax.grad returned"),
        (lambda: utils.clip_grad_value(LINEAR, -1), "clip_value must be at least 0"),
        (lambda: utils.vector_to_parameters(np.ones(4), LINEAR), "model's 3 parameters"),
        (lambda: utils.rnn.pad_sequence([np.ones((2, 3)), np.ones((2, 4))]), "Sequence 1 is"),
        (lambda: utils.rnn.pack_padded_sequence, "with lengths="),
        (lambda: utils.fuse_linear_bn_eval(LINEAR, bn), r"Pass bn.eval\(\)"),
        (lambda: utils.fuse_linear_bn_eval(bn, LINEAR), "a Linear first"),
        (lambda: utils.fuse_linear_bn_eval(LINEAR, nn.LayerNorm(1)), "running statistics"),
        (lambda: utils.fuse_linear_bn_eval(nn.Dense(1, "relu"), bn.eval()), "its activation"),
        (lambda: utils.fuse_conv_bn_eval(nn.Conv1d(1, 2, 1).init(0), bn.eval()), "has 2 outputs"),
    ]:
        with pytest.raises((TypeError, ValueError, AttributeError), match=message):
            mistake()


def test_a_layer_with_a_hook_is_not_folded():
    norm = nn.BatchNorm1d(3).init(0).eval().register_forward_hook(lambda _, args, y: 2 * y)
    with pytest.raises(ValueError, match="A hook on either layer"):
        _ = nn.utils.fuse_linear_bn_eval(nn.Linear(2, 3).init(0), norm)
