import jax
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

from pytreenet.nn import functional as F

ROW = np.float32([[[2, 4, 8]]])


def on_the_row(*positions):
    """A grid of points in ROW, from positions in pixels."""
    return np.float32([[[(2 * position + 1) / 3 - 1, 0] for position in positions]])


@pytest.mark.parametrize(
    ("mode", "padding", "wanted"),
    [
        ("bilinear", "zeros", [0, 2.5, 2]),
        ("bilinear", "border", [2, 2.5, 8]),
        ("bilinear", "reflection", [3.5, 2.5, 8]),
        ("nearest", "reflection", [4, 2, 8]),
    ],
)
def test_each_padding_has_its_worked_value(mode, padding, wanted):
    y = F.grid_sample(ROW, on_the_row(-1.75, 0.25, 2.75), mode, padding)
    np.testing.assert_allclose(y, [[wanted]], atol=1e-5)


def test_bicubic_has_the_weights_of_keyss_kernel_in_a_volume_too():
    impulse = np.float32([0, 0, 32, 0, 0]).reshape(1, 5, 1, 1)
    points = np.float32([[0, 0, z] for z in (-0.75, -0.25, 0)]).reshape(1, 1, 3, 3)
    y = F.grid_sample(impulse, points, "bicubic", align_corners=True)
    np.testing.assert_allclose(y, [[[[-3, 19, 32]]]], atol=1e-5)


def test_a_volume_with_two_batch_axes_agrees_with_map_coordinates():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((2, 3, 2, 4, 5, 3), np.float32)
    points = generator.uniform(-1.3, 1.3, (2, 3, 2, 1, 4, 3)).astype(np.float32)
    positions = (points[1, 2, ..., ::-1] + 1) / 2 * np.float32([3, 4, 2])
    wanted = map_coordinates(x[1, 2, 1], list(np.moveaxis(positions, -1, 0)), order=1)
    np.testing.assert_allclose(
        F.grid_sample(x, points, align_corners=True)[1, 2, 1], wanted, atol=1e-5
    )


def test_a_nan_in_the_corner_does_not_leak_into_the_zeros_outside():
    assert F.grid_sample(np.float32([[[np.nan, 4, 8]]]), on_the_row(-5, 9)).tolist() == [[[0, 0]]]


@pytest.mark.parametrize("aligned", [False, True])
def test_an_affine_map_that_swaps_the_coordinates_transposes(aligned):
    x, swap = np.arange(6.0).reshape(1, 1, 2, 3), np.float32([[[0, 1, 0], [1, 0, 0]]])

    @jax.jit
    def run(x):
        return F.grid_sample(x, F.affine_grid(swap, (1, 1, 3, 2), aligned), align_corners=aligned)

    np.testing.assert_allclose(run(x), x.swapaxes(2, 3), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: F.grid_sample(ROW, on_the_row(0), "linear"), "mode must be one of"),
        (lambda: F.grid_sample(ROW, on_the_row(0), padding_mode="reflect"), "padding_mode must"),
        (lambda: F.grid_sample(ROW[None], np.zeros((1, 2, 4, 4))), "coordinates come first"),
        (lambda: F.grid_sample(ROW[None], np.zeros((2, 1, 1, 2))), r"batch axes \(1,\)"),
        (lambda: F.grid_sample(ROW[..., :0], on_the_row(0)), "at least"),
        (lambda: F.affine_grid(np.zeros((1, 2, 3)), (4, 4)), "size must be"),
        (lambda: F.affine_grid(np.zeros((1, 2, 3)), (2, 1, 4, 4)), r"theta of shape \(2, 2, 3\)"),
    ],
)
def test_a_bad_argument_or_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
