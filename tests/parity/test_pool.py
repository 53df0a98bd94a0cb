import itertools

import jax
import numpy as np
import pytest
import torch

from pytreenet.nn import functional as F

SHAPE = {1: (2, 3, 11), 2: (2, 3, 10, 7), 3: (3, 6, 5, 7)}


@pytest.mark.parametrize("rank", SHAPE)
@pytest.mark.parametrize(
    "options",
    [
        dict(kernel_size=2),
        dict(kernel_size=3, stride=2, padding=1, ceil_mode=True),
        dict(kernel_size=2, stride=3, padding=1, dilation=2, ceil_mode=True),
    ],
    ids=str,
)
def test_max_pool_matches(same_layer, rank, options):
    same_layer(f"MaxPool{rank}d", SHAPE[rank], **options)


@pytest.mark.parametrize("rank", SHAPE)
@pytest.mark.parametrize(
    "options",
    [
        dict(kernel_size=2),
        dict(kernel_size=3, stride=2, padding=1, ceil_mode=True),
        dict(kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
    ],
    ids=str,
)
def test_avg_pool_matches(same_layer, rank, options):
    same_layer(f"AvgPool{rank}d", SHAPE[rank], **options)


def test_pools_with_unequal_axes_match(same_layer):
    same_layer("MaxPool2d", SHAPE[2], (3, 2), (1, 2), (0, 1), (2, 1))
    same_layer("AvgPool2d", SHAPE[2], (3, 2), (2, 1), (0, 1), True, divisor_override=5)


@pytest.mark.parametrize("kind", ["Avg", "Max"])
@pytest.mark.parametrize(
    ("rank", "size"), [(1, 4), (1, 15), (2, 1), (2, (5, None)), (2, (4, 3)), (3, (4, 1, 3))]
)
def test_adaptive_pools_match(same_layer, kind, rank, size):
    same_layer(f"Adaptive{kind}Pool{rank}d", SHAPE[rank], size)


@pytest.mark.parametrize(
    ("name", "args"),
    [("MaxPool2d", (3, 2, 1)), ("AdaptiveMaxPool2d", (1,)), ("AdaptiveMaxPool2d", ((4, 3),))],
)
def test_the_same_one_of_equal_maxima_takes_the_gradient(same_layer, normal, name, args):
    same_layer(name, (normal(*SHAPE[2]) > 0.3).astype(np.float32), *args)


def test_every_small_pool_has_pytorchs_length_or_is_refused_by_both():
    grid = itertools.product(range(1, 7), range(1, 5), range(1, 4), range(3), (1, 2), (False, True))
    for length, *options in grid:
        shape = jax.ShapeDtypeStruct((1, 1, length, 1), np.float32)
        args = [*zip(options[:4], (1, 1, 0, 1), strict=True), options[4]]

        def ours(shape=shape, args=args):
            return jax.eval_shape(lambda x: F.max_pool2d(x, *args), shape).shape

        try:
            wanted = torch.nn.functional.max_pool2d(torch.ones(shape.shape), *args).shape
        except RuntimeError:
            with pytest.raises(ValueError, match=r"at most half|at least"):
                ours()
        else:
            assert ours() == wanted, (length, options)


@pytest.mark.parametrize("rank", SHAPE)
def test_the_functions_take_their_arguments_in_pytorchs_order(same_function, normal, rank):
    x = normal(*SHAPE[rank])
    same_function(f"max_pool{rank}d", x, 2, 3, 0, 1, True)
    same_function(f"avg_pool{rank}d", x, 3, 2, 1, True, False)
    same_function(f"adaptive_avg_pool{rank}d", x, 2)
    same_function(f"adaptive_max_pool{rank}d", x, 2)
