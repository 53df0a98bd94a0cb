import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

ONES = np.ones((256, 512), np.float32)
SIGMA = ONES.size**-0.5  # of a correlation between independent masks


def signs(seed):
    return np.asarray(nn.Dropout(0.5)(ONES, rng=seed)) - 1


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_a_share_p_is_dropped_and_the_rest_scaled_up(p):
    y = np.asarray(nn.Dropout(p)(ONES, rng=0))
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - p)], rtol=1e-6)
    assert abs((y == 0).mean() - p) < 4 * SIGMA * (p * (1 - p)) ** 0.5


def test_a_mask_is_uncorrelated_with_every_shift_of_itself_and_of_other_masks():
    spectra = [np.fft.rfft2(signs(seed)) for seed in range(6)]
    for seed, spectrum in enumerate(spectra):
        correlation = np.fft.irfft2(spectra[0] * spectrum.conj()).ravel() / ONES.size
        assert abs(correlation[seed == 0 :]).max() < 6 * SIGMA


def test_all_patterns_of_eight_neighbours_are_equally_common():
    for axis in (0, 1):
        counts = np.bincount(np.packbits(signs(0) > 0, axis).ravel(), minlength=256)
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_squared - 255) < 4 * 510**0.5


def test_a_key_gives_one_mask_eagerly_under_jit_and_under_vmap():
    keys, x = jax.random.split(jax.random.key(0)), ONES[0]
    masks = jax.jit(jax.vmap(lambda key: nn.Dropout()(x, rng=key)))(keys)
    np.testing.assert_array_equal(masks[1], nn.Dropout()(x, rng=keys[1]))
    assert (masks[0] != masks[1]).any()


def test_the_gradient_is_the_mask():
    gradient = jax.grad(lambda x: F.dropout(x, 0.5, rng=3).sum())(ONES[0])
    np.testing.assert_array_equal(gradient, F.dropout(ONES[0], 0.5, rng=3))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channel_dropout_drops_whole_channels_of_each_example(rank):
    x = np.ones((20, 30, *(2, 3, 2)[:rank]), np.float32)
    for y in (getattr(nn, f"Dropout{rank}d")()(x, rng=0), getattr(F, f"dropout{rank}d")(x, rng=0)):
        y = np.asarray(y).reshape(20, 30, -1)
        assert not np.ptp(y, 2).any() and np.ptp(y, 0).all() and np.ptp(y, 1).all()


def test_no_key_is_needed_where_nothing_is_dropped():
    for y in (nn.Dropout().eval()(ONES), nn.Dropout(0)(ONES), F.dropout(ONES, 0.5, False)):
        np.testing.assert_array_equal(y, ONES)


def test_a_rate_of_one_gives_zeros_and_a_zero_gradient():
    total, gradient = jax.value_and_grad(lambda x: nn.Dropout(1)(x, rng=0).sum())(ONES[0])
    assert total == 0 and not gradient.any()


def test_bfloat16_keeps_its_mean():
    x = np.random.default_rng(0).uniform(1, 2, 4096).astype(jnp.bfloat16)
    y = np.asarray(F.dropout(x, 0.1, rng=0))
    assert y.dtype == jnp.bfloat16
    ratio = y[y != 0].astype(float) / x[y != 0].astype(float)
    assert ratio.mean() == pytest.approx(1 / 0.9, rel=5e-4)


def test_two_layers_and_two_calls_of_one_layer_draw_different_masks():
    class Net(ptn.Module):
        def __init__(self):
            self.a, self.b = nn.Dropout(), nn.Dropout()

        def forward(self, x):
            return self.a(x), self.a(x), self.b(x)

    assert len({np.asarray(y).tobytes() for y in Net()(ONES[0], rng=0)}) == 3


def test_a_jitted_helper_inside_forward_cannot_repeat_a_mask():
    class Net(ptn.Module):
        def __init__(self):
            self.drop = nn.Dropout()

        def forward(self, x):
            return jax.jit(lambda x: self.drop(x))(x)

    with pytest.raises(RuntimeError, match="drop draws random numbers inside an inner"):
        Net()(ONES[0], rng=0)


def test_scanned_blocks_each_get_their_own_mask():
    block = nn.Sequential(nn.Linear(4, 64, weight_init=jax.nn.initializers.ones), nn.Dropout())
    keys = jax.random.split(jax.random.key(0), 3)

    def run(_, layer_and_key):
        return None, layer_and_key[0](jnp.ones(4), rng=layer_and_key[1]) == 0

    _, masks = jax.jit(lambda: jax.lax.scan(run, None, (jax.vmap(block.init)(keys), keys)))()
    assert len(np.unique(masks, axis=0)) == 3


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_rate_outside_zero_to_one_names_p(p):
    for make in (nn.Dropout, nn.Dropout2d, lambda p: F.dropout(ONES, p, False)):
        with pytest.raises(ValueError, match="p must be from 0 to 1"):
            make(p)


def test_a_missing_key_names_rng():
    with pytest.raises(RuntimeError, match="rng="):
        nn.Dropout()(ONES)
    with pytest.raises(ValueError, match="rng="):
        F.dropout(ONES)


def test_a_key_in_the_place_of_training_is_refused():
    with pytest.raises(TypeError, match="training must be True or False"):
        F.dropout(ONES, 0.5, jax.random.key(0))


def test_channel_dropout_refuses_an_input_without_channels():
    with pytest.raises(ValueError, match=r"channels, height, width\), got \(256, 512\)"):
        nn.Dropout2d().eval()(ONES)


@pytest.mark.parametrize("layer", [nn.AlphaDropout(0.2), nn.FeatureAlphaDropout(0.2)])
def test_alpha_dropout_keeps_the_mean_and_the_variance(layer):
    x = np.random.default_rng(0).standard_normal((100, 200, 2), np.float32)
    y = np.asarray(jax.jit(layer)(x, rng=0))
    assert abs(y.mean()) < 0.02 and abs(y.var() - 1) < 0.03
    dropped = np.isclose(y, -1.7580993 * 0.8 / np.sqrt(0.8 * (1 + 0.2 * 1.7580993**2)))
    assert abs(dropped.mean() - 0.2) < 0.01
    is_by_channel = (dropped[..., 0] == dropped[..., 1]).mean() > 0.999
    assert is_by_channel == isinstance(layer, nn.FeatureAlphaDropout)


def test_alpha_dropout_rates_may_differ_within_an_ensemble():
    layers, x = [nn.AlphaDropout(p) for p in (0.0, 0.5, 1.0)], np.zeros(50, np.float32)
    untouched, halved, gone = np.asarray(jax.jit(nn.Ensemble(layers))(x + 2, rng=0))
    assert (untouched == 2).all() and (gone == 0).all()
    np.testing.assert_allclose(np.unique(halved), [-0.77919, 2.55200], atol=1e-4)
