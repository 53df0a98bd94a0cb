import jax
import numpy as np
import optax
import pytest
import torch

import pytreenet as ptn
from pytreenet import nn
from pytreenet.nn import functional as F

SIZE = {1: (11,), 2: (9, 7), 3: (6, 5, 7)}

# PyTorch remarks that it copies its input for an even kernel.
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


@pytest.mark.parametrize("rank", SIZE)
@pytest.mark.parametrize(
    "options",
    [
        dict(kernel_size=3),
        dict(kernel_size=1, bias=False, padding="valid"),
        dict(kernel_size=3, stride=2, padding=1, groups=2),
        dict(kernel_size=2, dilation=3, padding="same"),
    ],
    ids=str,
)
def test_conv_matches(same_layer, rank, options):
    same_layer(f"Conv{rank}d", (2, 4, *SIZE[rank]), 4, 6, **options)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (1, dict(kernel_size=4, padding="same")),
        (2, dict(kernel_size=(3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1))),
        (3, dict(kernel_size=(1, 2, 3), padding=(0, 1, 2))),
    ],
    ids=str,
)
def test_every_padding_mode_matches(same_layer, mode, rank, options):
    same_layer(f"Conv{rank}d", (2, 3, *SIZE[rank]), 3, 5, padding_mode=mode, **options)


def test_an_unbatched_depthwise_conv_matches(same_layer):
    same_layer("Conv2d", (3, 9, 7), 3, 6, (3, 5), padding=(1, 2), groups=3)


@pytest.mark.parametrize("rank", SIZE)
def test_a_lazy_conv_loads_pytorchs_weights_and_matches(same_layer, rank):
    same_layer(f"LazyConv{rank}d", (2, 4, *SIZE[rank]), 6, 2, groups=2)


@pytest.mark.parametrize("rank", SIZE)
@pytest.mark.parametrize(
    "options",
    [
        dict(kernel_size=3, stride=2, padding=1, output_padding=1, groups=2),
        dict(kernel_size=2, stride=3, output_padding=2, bias=False),
        dict(kernel_size=2, dilation=2, padding=2, output_padding=1),
    ],
    ids=str,
)
def test_conv_transpose_matches(same_layer, rank, options):
    same_layer(f"ConvTranspose{rank}d", (2, 4, *SIZE[rank]), 4, 6, **options)


def test_conv_transpose_with_unequal_axes_matches(same_layer):
    same_layer("ConvTranspose2d", (3, 4, 5), 3, 2, (4, 3), (2, 3), (1, 0), (0, 2))


def test_output_size_picks_the_same_padding(normal):
    theirs, x = torch.nn.ConvTranspose2d(3, 2, 3, (2, 3), 1), normal(2, 3, 4, 5)
    ours = nn.ConvTranspose2d(3, 2, 3, (2, 3), 1).load_state_dict(theirs.state_dict())
    wanted = theirs(torch.tensor(x), output_size=(2, 2, 7, 15)).detach()
    np.testing.assert_allclose(ours(x, output_size=wanted.shape), wanted, atol=1e-4)


@pytest.mark.parametrize("rank", SIZE)
def test_the_functions_take_their_arguments_in_pytorchs_order(same_function, normal, rank):
    x, weight = normal(2, 4, *SIZE[rank]), normal(4, 2, *[2] * rank)
    same_function(f"conv{rank}d", x, weight, normal(4), 3, 0, 1, 2)
    same_function(f"conv_transpose{rank}d", x, weight, normal(4), 3, 0, 2, 2, 1)


@pytest.mark.parametrize(("name", "args"), [("Linear", (5, 3)), ("LazyLinear", (3,))])
@pytest.mark.parametrize("shape", [(5,), (2, 4, 5)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_matches(same_layer, name, args, shape, bias):
    same_layer(name, shape, *args, bias=bias)


def test_ten_adamw_steps_of_a_conv_net_follow_pytorchs_losses(normal):
    def net(nn):
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 12, (3, 2), stride=2, padding=1),
            nn.GroupNorm(3, 12),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(12, 5),
        )

    def loss_fn(model, x, y):
        model, logits = model.step(x)
        return F.cross_entropy(logits, y), model

    @jax.jit
    def train(model, opt, x, y):
        (loss, model), grads = jax.value_and_grad(loss_fn, has_aux=True)(model, x, y)
        return *opt.step(model, grads), loss

    torch.manual_seed(0)
    theirs = net(torch.nn)
    ours = net(nn).load_state_dict(theirs.state_dict())
    their_opt = torch.optim.AdamW(theirs.parameters(), 1e-2, weight_decay=0.1)
    opt = ptn.Optimizer(ours, optax.adamw(1e-2, weight_decay=0.1))
    y = np.arange(10) % 5
    for _ in range(10):
        # Small, so that no pooling window has two values close enough for rounding to swap them.
        x = normal(10, 3, 6, 4) + y.astype(np.float32)[:, None, None, None]
        their_opt.zero_grad()
        wanted = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        wanted.backward()
        their_opt.step()
        opt, ours, loss = train(ours, opt, x, y)
        np.testing.assert_allclose(loss, wanted.item(), rtol=1e-4)
    for name, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name], value, atol=1e-4, err_msg=name)
