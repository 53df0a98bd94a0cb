"""Sampling, folding, shuffling, unpooling and the rarer pools, beside PyTorch."""

import functools
import itertools

import jax
import numpy as np
import pytest
import torch

from pytreenet import nn
from pytreenet.nn import functional as F

SHAPE = {1: (2, 3, 11), 2: (2, 3, 10, 7), 3: (2, 2, 6, 5, 7)}
PADDINGS = "zeros", "border", "reflection"


def same_call(ours, theirs, *inputs):
    """Compare all outputs, and the gradient of the first output for each floating input."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    wanted = jax.tree.leaves(theirs(*tensors))
    cotangent = np.random.default_rng(1).standard_normal(wanted[0].shape, np.float32)
    wanted[0].backward(torch.tensor(cotangent))

    def first_and_rest(*inputs):
        first, *rest = jax.tree.leaves(ours(*inputs))
        return first, rest

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def run(inputs, cotangent):
        first, pull_back, rest = jax.vjp(first_and_rest, *inputs, has_aux=True)
        pairs = zip(pull_back(cotangent), tensors, strict=True)
        return [first, *rest, *(gradient for gradient, x in pairs if x.requires_grad)]

    wanted += [x.grad for x in tensors if x.requires_grad]
    for got, expected in zip(run(inputs, cotangent), wanted, strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected.detach().numpy(), rtol=1e-4, atol=1e-4)


def same(name, inputs, *args, **options):
    """Compare a layer that is made from the arguments, or a function that is called with them."""
    if name[0].isupper():
        calls = [getattr(library, name)(*args, **options) for library in (nn, torch.nn)]
    else:
        functions = [getattr(library, name) for library in (F, torch.nn.functional)]
        calls = [lambda *x, f=f: f(*x, *args, **options) for f in functions]
    same_call(*calls, *inputs)


def with_ties_and_nans(x):
    x = np.select([x > 1.2, x < -0.5], [np.nan, -np.inf], x > 0.3).astype(np.float32)
    x[0, 0] = -np.inf
    return x


def grid_cases():
    modes = "bilinear", "nearest", "bicubic"
    cases = itertools.product((2, 3), modes, PADDINGS, (False, True))
    for rank, mode, padding, aligned in cases:
        is_rare = rank == 3 and aligned != (padding == "reflection")
        if (rank, mode) != (3, "bicubic"):
            marks = [pytest.mark.exhaustive] if is_rare else []
            yield pytest.param(rank, mode, padding, aligned, marks=marks)


@pytest.mark.parametrize(("rank", "mode", "padding", "aligned"), [*grid_cases()])
def test_grid_sample_matches_also_on_borders_and_ties(normal, rank, mode, padding, aligned):
    points = np.round(normal(2, *(6, 7, 2)[:rank], rank) * 12) / 8
    inputs = [normal(2, 3, *(4, 5, 3)[:rank]), points]
    same("grid_sample", inputs, mode, padding, aligned)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_grid_sample_treats_what_is_not_finite_as_pytorch_does(normal, mode, padding):
    x, points = normal(1, 2, 6, 1), normal(1, 5, 6, 2)
    x[0, 0, 0, 0] = np.nan
    points[0, 0, :4, 1] = np.nan, np.inf, -np.inf, 1e20
    tensors = torch.tensor(x), torch.tensor(points)
    wanted = torch.nn.functional.grid_sample(*tensors, mode, padding, False)
    np.testing.assert_allclose(F.grid_sample(x, points, mode, padding), wanted, atol=1e-4)


@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 3, 2, 4)])
@pytest.mark.parametrize("aligned", [False, True])
def test_affine_grid_matches(normal, size, aligned):
    same("affine_grid", [normal(2, len(size) - 2, len(size) - 1)], size, aligned)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("options", [dict(size=(4, 30)), dict(scale_factor=(1.6, 0.37))], ids=str)
def test_antialiasing_matches(normal, mode, options):
    same("interpolate", [normal(1, 2, 14, 22)], mode=mode, antialias=True, **options)


@pytest.mark.parametrize(("size", "aligned"), [((1, 9), True), ((14, 5), False)])
def test_antialiasing_spreads_a_nan_as_far_as_pytorch_does(normal, size, aligned):
    x, options = normal(1, 2, 14, 22), dict(mode="bicubic", align_corners=aligned, antialias=True)
    x[0, 0, 1, 20] = np.nan
    same("interpolate", [x], size, **options)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_the_older_names_of_interpolate_match(normal):
    x = [normal(*SHAPE[2])]
    same("upsample", x, (4, 9), None, "bicubic", True)
    same("upsample_nearest", x, None, 2)
    same("upsample_bilinear", x, (4, 9))
    same("UpsamplingNearest2d", x, (4, 9))
    same("UpsamplingBilinear2d", x, None, 1.5)


@pytest.mark.parametrize("kind", ["Constant", "Zero", "Reflection", "Replication", "Circular"])
@pytest.mark.parametrize(("rank", "amounts"), [(1, 2), (2, (3, -1, 0, 2)), (3, (1, 0, 2, 1, 0, 3))])
def test_pad_layers_match(normal, kind, rank, amounts):
    value = [1.5] if kind == "Constant" else []
    same(f"{kind}Pad{rank}d", [normal(*SHAPE[rank])], amounts, *value)


@pytest.mark.parametrize("options", [(3,), ((2, 3), (2, 1), (1, 2), (3, 2))], ids=str)
def test_fold_and_unfold_match(normal, options):
    x = normal(*SHAPE[2])
    same("Unfold", [x], *options)
    columns = torch.nn.functional.unfold(torch.tensor(x), *options)
    same("Fold", [normal(*columns.shape)], x.shape[2:], *options)


def test_shuffles_match(normal):
    same("PixelShuffle", [normal(2, 3, 8, 3, 5)], 2)
    same("PixelUnshuffle", [normal(2, 6, 9)], 3)
    same("ChannelShuffle", [normal(2, 6, 3, 2)], 2)
    same("channel_shuffle", [normal(2, 6, 3)], 3)


@pytest.mark.parametrize("rank", SHAPE)
@pytest.mark.parametrize("options", [(2,), (3, 2, 1, 2, True)], ids=str)
def test_max_pools_index_the_same_one_of_ties_and_nans(normal, rank, options):
    x = with_ties_and_nans(normal(*SHAPE[rank]))
    same(f"max_pool{rank}d_with_indices", [x], *options)


@pytest.mark.parametrize(("rank", "size"), [(1, 15), (2, 1), (2, (5, None)), (3, (4, 1, 3))])
def test_adaptive_max_pools_index_the_same_one_of_ties_and_nans(normal, rank, size):
    x = with_ties_and_nans(normal(*SHAPE[rank]))
    same(f"AdaptiveMaxPool{rank}d", [x], size, True)


def test_a_negative_divisor_and_an_empty_stride_match(normal):
    same("avg_pool2d", [normal(*SHAPE[2])], 3, (), divisor_override=-2)


@pytest.mark.parametrize("rank", SHAPE)
@pytest.mark.parametrize("options", [(2,), (3, 2, 1)], ids=str)
def test_unpooling_matches_also_where_windows_share_a_maximum(normal, rank, options):
    x = torch.tensor(normal(*SHAPE[rank]))
    y, indices = getattr(torch.nn, f"MaxPool{rank}d")(*options, return_indices=True)(x)
    inputs = [y.numpy(), indices.numpy()]
    same(f"max_unpool{rank}d", inputs, *options, output_size=x.shape)


@pytest.mark.parametrize(
    ("rank", "p"), [(1, 1), (1, 3), (2, 2), (2, 1.5), (2, -2), (2, np.inf), (3, 2), (1, -np.inf)]
)
def test_lp_pools_match_also_on_windows_of_zeros(normal, rank, p):
    x = np.abs(normal(*SHAPE[rank])) + 0.1 if p in (3, 1.5, -2) else normal(*SHAPE[rank])
    x[0, 0] *= p == -2
    same(f"LPPool{rank}d", [x], p, 3, 2, True)


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (2, dict(kernel_size=(3, 2), output_size=(6, 1))),
        (2, dict(kernel_size=2, output_ratio=0.7)),
        (3, dict(kernel_size=(2, 1, 3), output_size=(3, 4, 3))),
    ],
    ids=str,
)
def test_fractional_pools_match_for_the_same_samples(normal, rank, options):
    samples = np.random.default_rng(0).random((*SHAPE[rank][:2], rank), np.float32)
    name, options = f"FractionalMaxPool{rank}d", dict(options, return_indices=True)
    ours = getattr(nn, name)(_random_samples=samples, **options)
    theirs = getattr(torch.nn, name)(_random_samples=torch.tensor(samples), **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    same_call(ours, theirs, with_ties_and_nans(normal(*SHAPE[rank])))


@pytest.mark.parametrize("rank", SHAPE)
def test_a_lazy_transposed_convolution_takes_its_size_from_pytorchs_weights(normal, rank):
    name, x = f"LazyConvTranspose{rank}d", normal(2, 4, *(3, 2, 2)[:rank])
    args = 6, 2, 2, 1, 1, 2, True, 2
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*args)
    theirs(torch.tensor(x))
    same_call(getattr(nn, name)(*args).load_state_dict(theirs.state_dict()), theirs, x)
