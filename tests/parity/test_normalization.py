import numpy as np
import pytest

SHAPE = {1: (3, 4, 7), 2: (3, 4, 5, 2), 3: (2, 4, 3, 2, 5)}
TRAIN_TWICE_THEN_EVALUATE = (True, True, False)


@pytest.mark.parametrize(("rank", "shape"), [(1, (5, 4)), *SHAPE.items()])
def test_batch_norm_and_its_running_statistics_match(same_layer, rank, shape):
    same_layer(f"BatchNorm{rank}d", shape, 4, modes=TRAIN_TWICE_THEN_EVALUATE)


@pytest.mark.parametrize(
    "options",
    [
        dict(momentum=None),
        dict(momentum=0.7, eps=0.1, affine=False),
        dict(bias=False),
        dict(track_running_stats=False),
    ],
    ids=str,
)
def test_batch_norm_options_match(same_layer, options):
    same_layer("BatchNorm2d", SHAPE[2], 4, modes=TRAIN_TWICE_THEN_EVALUATE, **options)


@pytest.mark.parametrize(("rank", "shape"), [(2, (4, 5, 2)), *SHAPE.items()])
@pytest.mark.parametrize(
    "options", [{}, dict(affine=True, track_running_stats=True, momentum=0.3, eps=0.1)], ids=str
)
def test_instance_norm_and_its_running_statistics_match(same_layer, rank, shape, options):
    same_layer(f"InstanceNorm{rank}d", shape, 4, modes=TRAIN_TWICE_THEN_EVALUATE, **options)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("LayerNorm", (7,), {}),
        ("LayerNorm", ((4, 7), 0.1), dict(bias=False)),
        ("LayerNorm", ([3, 4, 7],), dict(elementwise_affine=False)),
        ("RMSNorm", (7,), {}),
        ("RMSNorm", ((4, 7), 0.1), {}),
        ("RMSNorm", (7,), dict(elementwise_affine=False)),
        ("GroupNorm", (2, 4), {}),
        ("GroupNorm", (1, 4, 0.1), dict(affine=False)),
        ("GroupNorm", (4, 4), dict(bias=False)),
        ("LocalResponseNorm", (3,), {}),
        ("LocalResponseNorm", (2, 0.5, 0.6, 2.0), {}),
        ("LocalResponseNorm", (5, 0.5), {}),
    ],
    ids=str,
)
def test_norms_without_statistics_match(same_layer, name, args, options):
    same_layer(name, SHAPE[1], *args, **options)


def test_rms_norm_has_pytorchs_default_eps(same_layer, normal):
    same_layer("RMSNorm", normal(3, 7) * 1e-3, 7)


def test_the_functions_take_their_arguments_in_pytorchs_order(same_function, normal):
    x, mean, var, weight, bias = normal(*SHAPE[2]), normal(4), normal(4) ** 2, normal(4), normal(4)
    same_function("batch_norm", x, mean, var, weight, bias, False, 0.3, 0.1)
    same_function("batch_norm", x, None, None, weight, bias, True, 0.3, 0.1)
    same_function("instance_norm", x, mean, var, weight, bias, False, 0.3, 0.1)
    same_function("instance_norm", x, None, None, weight, bias, True, 0.3, 0.1)
    same_function("group_norm", x, 2, weight, bias, 0.1)
    same_function("layer_norm", x, (5, 2), normal(5, 2), normal(5, 2), 0.1)
    same_function("rms_norm", x, (5, 2), normal(5, 2), 0.1)
    same_function("local_response_norm", x, 4, 0.5, 0.6, 2.0)


@pytest.mark.parametrize(("p", "dim"), [(2, 1), (1, -1), (3, (1, 2)), (np.inf, 1)])
def test_normalize_matches_also_on_zeros(same_function, normal, p, dim):
    x = normal(*SHAPE[1])
    x[0], x[1, 0, 0] = 0, 0
    same_function("normalize", x, p, dim, 1e-3)
