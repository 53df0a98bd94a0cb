import numpy as np
import pytest
import torch

from pytreenet.nn import functional as F

SHAPE = {1: (2, 3, 11), 2: (2, 3, 6, 7), 3: (1, 2, 4, 5, 3)}
BLENDING = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area"])
@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (1, dict(scale_factor=1.7)),
        (2, dict(scale_factor=(2, 3))),
        (2, dict(size=(4, 10))),
        (3, dict(scale_factor=0.7, recompute_scale_factor=True)),
    ],
    ids=str,
)
def test_picking_and_averaging_modes_match(same_layer, mode, rank, options):
    same_layer("Upsample", SHAPE[rank], mode=mode, **options)


@pytest.mark.parametrize(("mode", "rank"), BLENDING)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("options", [dict(scale_factor=1.7), dict(size=3)], ids=str)
def test_blending_modes_match(same_layer, mode, rank, align_corners, options):
    same_layer("Upsample", SHAPE[rank], mode=mode, align_corners=align_corners, **options)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [
        dict(size=(82, 94)),
        dict(size=(23, 1)),
        dict(size=(49, 110)),
        dict(scale_factor=(0.3, 1.1)),
    ],
    ids=str,
)
def test_outputs_on_the_border_between_two_pixels_match(normal, mode, options):
    x = normal(1, 1, 14, 22)
    wanted = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **options)
    np.testing.assert_allclose(F.interpolate(x, mode=mode, **options), wanted, atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_a_scale_that_rounds_to_a_whole_multiple_matches(normal, mode):
    # Wide, because PyTorch's "nearest" rounds the scale itself on small images only.
    x, options = normal(1, 1, 14, 70), dict(scale_factor=(1.03, 2.01), mode=mode)
    wanted = torch.nn.functional.interpolate(torch.tensor(x), **options)
    np.testing.assert_allclose(F.interpolate(x, **options), wanted, atol=1e-4)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("rank", "amounts"),
    [(1, (3, 0)), (2, (1, 2, 4, 0)), (2, (-2, 2, 1, -1)), (3, (1, 0, 2, 1, 0, 3))],
)
def test_pad_matches(same_function, normal, mode, rank, amounts):
    same_function("pad", normal(*SHAPE[rank]), amounts, mode, 1.5 if mode == "constant" else None)


@pytest.mark.parametrize(
    ("name", "args"),
    [("Flatten", ()), ("Flatten", (0, -2)), ("Unflatten", (-2, (2, -1))), ("Identity", (4,))],
)
def test_reshaping_layers_match(same_layer, name, args):
    same_layer(name, SHAPE[2], *args)
