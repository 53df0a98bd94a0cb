import jax
import numpy as np
import pytest

from pytreenet import nn
from pytreenet.nn import functional as F

ROW = np.float32([[[0, 6, 12]]])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (dict(scale_factor=2), [0, 0, 6, 6, 12, 12]),
        (dict(size=2), [0, 6]),
        (dict(size=2, mode="nearest-exact"), [0, 12]),
        (dict(size=2, mode="area"), [3, 9]),
        (dict(size=4, mode="linear", align_corners=True), [0, 4, 8, 12]),
        (dict(size=1, mode="linear", align_corners=True), [0]),
        (dict(scale_factor=1.5, mode="linear"), [0, 3, 7, 11]),
        (dict(scale_factor=1.5, mode="linear", recompute_scale_factor=True), [0, 3.75, 8.25, 12]),
    ],
    ids=str,
)
def test_each_mode_has_its_worked_value(options, wanted):
    np.testing.assert_allclose(nn.Upsample(**options)(ROW), [[wanted]], atol=1e-5)


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (7, 3)), ("trilinear", (2, 9, 5))])
def test_linear_modes_agree_with_jax_image(mode, size):
    x = np.random.default_rng(0).standard_normal((2, 3, *(4, 5, 3)[: len(size)]), np.float32)
    wanted = jax.image.resize(x, (2, 3, *size), mode, antialias=False)
    np.testing.assert_allclose(F.interpolate(x, size, mode=mode), wanted, atol=1e-5)


def test_bicubic_has_the_weights_of_keyss_kernel_halfway_between_pixels():
    y = F.interpolate([[[[0, 0, 32, 0, 0]]]], (1, 9), mode="bicubic", align_corners=True)
    np.testing.assert_allclose(y[0, 0, 0], [0, -3, 0, 19, 32, 19, 0, -3, 0], atol=1e-5)


def test_nearest_keeps_integer_labels_exact():
    y = F.interpolate(np.int32([[[2**30 + 1, 7]]]), 3)
    assert y.tolist() == [[[2**30 + 1, 2**30 + 1, 7]]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Upsample(), "either size or scale_factor"),
        (lambda: nn.Upsample(4, 2), "either size or scale_factor"),
        (lambda: nn.Upsample(4, mode="cubic"), "mode must be one of"),
        (lambda: nn.Upsample(4, align_corners=True), "align_corners has no meaning"),
        (lambda: nn.Upsample(4, recompute_scale_factor=True), "has no meaning with size"),
        (lambda: nn.Upsample(scale_factor=0), "must be positive"),
        (lambda: nn.Upsample((2, 3, 4), mode="bilinear"), "tuple of 2"),
        (lambda: nn.Upsample(4, mode="bilinear")(ROW), r"height, width\), got \(1, 1, 3\)"),
        (lambda: nn.Upsample((4, 2))(ROW), r"height, width\), got \(1, 1, 3\)"),
        (lambda: nn.Upsample(scale_factor=0.1)(ROW), "leaves nothing"),
        (lambda: F.interpolate(ROW, 2, mode="linear", antialias=True), "antialias=True needs one"),
        (lambda: nn.Upsample(4, mode="lanczos"), "always antialiases"),
        (lambda: F.interpolate(ROW, 2, None, "lanczos", True, antialias=True), "cannot align"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("mode", "method"), [("bilinear", "linear"), ("bicubic", "cubic"), ("lanczos", "lanczos3")]
)
def test_antialiasing_agrees_with_jax_image(mode, method):
    x = np.random.default_rng(0).standard_normal((2, 3, 17, 5), np.float32)
    wanted = jax.image.resize(x, (2, 3, 4, 9), method, antialias=True)
    y = F.interpolate(x, (4, 9), mode=mode, antialias=True)
    np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_antialiasing_spreads_an_infinity_only_as_far_as_the_filter_reaches():
    x = np.float32([[[[1, 1, 1, np.inf, 1, 1, 1, 1]]]])
    y = F.interpolate(x, (1, 4), mode="bilinear", antialias=True)
    np.testing.assert_allclose(y[0, 0, 0], [1, np.inf, np.inf, 1], 1e-6)
