"""The networks that every library runs, described without any of them.

To add a workload, add an entry to `WORKLOADS`. A new kind of layer also needs its weights here and
a case in each module of `libraries`.
"""

import math
from dataclasses import dataclass

import numpy as np

CLASSES = 10
LEARNING_RATE = 1e-3

Weights = dict[str, np.ndarray]  # parameters and buffers, with PyTorch's names and shapes


@dataclass(frozen=True)
class Linear:
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Conv:
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    bias: bool = True


@dataclass(frozen=True)
class ConvTranspose:
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    padding: int = 0


@dataclass(frozen=True)
class MaxPool:
    kernel: int
    stride: int
    padding: int = 0


@dataclass(frozen=True)
class BatchNorm:
    channels: int


@dataclass(frozen=True)
class GroupNorm:
    groups: int
    channels: int


@dataclass(frozen=True)
class ChannelNorm:
    """A layer norm over the channels of each pixel, as in ConvNeXt."""

    channels: int


@dataclass(frozen=True)
class Encoder:
    """A post-norm transformer layer with ReLU and no dropout, over `(batch, time, width)`."""

    width: int
    heads: int
    hidden: int


@dataclass(frozen=True)
class LSTM:
    """Gives its output at every step of `(batch, time, inputs)`."""

    inputs: int
    hidden: int


@dataclass(frozen=True)
class Residual:
    """The sum of two chains of layers on the same input. An empty shortcut is the input itself."""

    branch: tuple["Layer", ...]
    shortcut: tuple["Layer", ...] = ()


# The strings are "relu", "gelu" (the exact one), "silu", "flatten", "gap" (the average over an
# image) and "mean" (the average over time).
Layer = (
    Linear
    | Conv
    | ConvTranspose
    | MaxPool
    | BatchNorm
    | GroupNorm
    | ChannelNorm
    | Encoder
    | LSTM
    | Residual
    | str
)


@dataclass(frozen=True)
class Workload:
    """One Adam step on the cross-entropy of `layers`, for a batch of this shape."""

    layers: tuple[Layer, ...]
    shape: tuple[int, ...]
    members: int | None = None  # that many models under vmap, on one batch
    scan: int | None = None  # that many steps inside `lax.scan`
    inference: bool = False  # only the logits, in eval mode, in place of the step

    @property
    def is_dense(self) -> bool:
        return all(isinstance(layer, Linear) or layer == "relu" for layer in self.layers)

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs, channels first, and labels; with a leading axis of steps if scanned."""
        rng = np.random.default_rng(0)
        steps = (self.scan,) if self.scan else ()
        x = rng.standard_normal((*steps, *self.shape), np.float32)
        return x, rng.integers(CLASSES, size=(*steps, self.shape[0]), dtype=np.int32)

    def weights(self) -> list[Weights]:
        """The starting weights of each member, named as in a PyTorch `Sequential` of the layers."""
        rng = np.random.default_rng(1)
        return [_draw_chain(self.layers, rng) for _ in range(self.members or 1)]

    def flops(self) -> int:
        """The multiplications and additions of one call's products, done directly."""
        batch, *shape = self.shape
        products, _ = _chain_products(self.layers, shape)
        if not self.inference:
            # Each product has two gradients, but the first layer needs none for its input.
            products = 3 * products - _products(self.layers[0], shape)[0]
        return 2 * products * batch * (self.members or 1) * (self.scan or 1)


def within(weights: Weights, child: str | int) -> Weights:
    """The weights of one child, without its name in front of theirs."""
    prefix = f"{child}."
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _chain_products(layers: tuple[Layer, ...], shape: list[int]) -> tuple[int, list[int]]:
    total = 0
    for layer in layers:
        products, shape = _products(layer, shape)
        total += products
    return total, shape


def _products(layer: Layer, shape: list[int]) -> tuple[int, list[int]]:
    """One example's multiplications in the forward pass, and its shape afterwards."""
    match layer:
        case Linear(inputs, outputs):
            return inputs * outputs, [outputs]
        case Conv(inputs, outputs, k, stride, padding, groups):
            shape = [outputs, *((n + 2 * padding - k) // stride + 1 for n in shape[1:])]
            return math.prod(shape) * k * k * inputs // groups, shape
        case Encoder(width, _, hidden):
            return shape[0] * width * (4 * width + 2 * hidden + 2 * shape[0]), shape
        case LSTM(inputs, hidden):
            return shape[0] * 4 * hidden * (inputs + hidden), [shape[0], hidden]
        case ConvTranspose(_, outputs, k, stride, padding):
            sizes = [(n - 1) * stride - 2 * padding + k for n in shape[1:]]
            return math.prod(shape) * k * k * outputs, [outputs, *sizes]
        case MaxPool(k, stride, padding):
            return 0, [shape[0], *((n + 2 * padding - k) // stride + 1 for n in shape[1:])]
        case Residual(branch, shortcut):
            products, after = _chain_products(branch, shape)
            return products + _chain_products(shortcut, shape)[0], after
    return 0, shape


def _draw_chain(layers: tuple[Layer, ...], rng: np.random.Generator, prefix: str = "") -> Weights:
    return {
        f"{prefix}{index}.{name}": value
        for index, layer in enumerate(layers)
        for name, value in _draw(layer, rng).items()
    }


def _draw(layer: Layer, rng: np.random.Generator) -> Weights:
    def affine(prefix: str, *shape: int, bias: bool = True) -> Weights:
        bound = np.prod(shape[1:]) ** -0.5
        shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
        return {prefix + k: rng.uniform(-bound, bound, s).astype("f") for k, s in shapes.items()}

    def norm(prefix: str, n: int) -> Weights:
        return {prefix + "weight": np.ones(n, "f"), prefix + "bias": np.zeros(n, "f")}

    match layer:
        case Linear(inputs, outputs):
            return affine("", outputs, inputs)
        case Conv(inputs, outputs, k, _, _, groups, bias):
            return affine("", outputs, inputs // groups, k, k, bias=bias)
        case ConvTranspose(inputs, outputs, k):
            weights = affine("", outputs, inputs, k, k)
            return weights | {"weight": weights["weight"].swapaxes(0, 1).copy()}
        case BatchNorm(channels):
            # These statistics keep the activations near 1 in eval mode, as trained ones would.
            return norm("", channels) | {
                "running_mean": rng.uniform(-0.1, 0.1, channels).astype("f"),
                "running_var": rng.uniform(0.2, 0.4, channels).astype("f"),
            }
        case GroupNorm(_, channels) | ChannelNorm(channels):
            return norm("", channels)
        case Residual(branch, shortcut):
            return _draw_chain(branch, rng, "branch.") | _draw_chain(shortcut, rng, "shortcut.")
        case Encoder(width, _, hidden):
            return (
                affine("self_attn.in_proj_", 3 * width, width)
                | affine("self_attn.out_proj.", width, width)
                | affine("linear1.", hidden, width)
                | affine("linear2.", width, hidden)
                | norm("norm1.", width)
                | norm("norm2.", width)
            )
        case LSTM(inputs, hidden):
            sources = {"ih": affine("", 4 * hidden, inputs), "hh": affine("", 4 * hidden, hidden)}
            return {f"{k}_{s}_l0": v for s, found in sources.items() for k, v in found.items()}
    return {}


def conv_bn(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> tuple[Layer, ...]:
    conv = Conv(inputs, outputs, kernel, stride, kernel // 2, groups, bias=False)
    return conv, BatchNorm(outputs)


def cbr(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> tuple[Layer, ...]:
    """A convolution, BatchNorm and ReLU."""
    return *conv_bn(inputs, outputs, kernel, stride, groups), "relu"


def separable(inputs: int, outputs: int, stride: int = 1) -> tuple[Layer, ...]:
    return *cbr(inputs, inputs, 3, stride, groups=inputs), *cbr(inputs, outputs, 1)


def _shortcut(inputs: int, outputs: int, stride: int) -> tuple[Layer, ...]:
    return () if inputs == outputs and stride == 1 else conv_bn(inputs, outputs, 1, stride)


def resnet_block(inputs: int, outputs: int, stride: int = 1) -> tuple[Layer, ...]:
    branch = (*cbr(inputs, outputs, 3, stride), *conv_bn(outputs, outputs))
    return Residual(branch, _shortcut(inputs, outputs, stride)), "relu"


def resnet18(classes: int) -> tuple[Layer, ...]:
    """The layers of torchvision's ResNet-18, which are those of `pytreenet.models.ResNet(18)`."""
    layers = [*cbr(3, 64, 7, stride=2), MaxPool(3, 2, 1)]
    for inputs, outputs, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)):
        layers += [*resnet_block(inputs, outputs, stride), *resnet_block(outputs, outputs)]
    return *layers, "gap", Linear(512, classes)


def resnext_block(inputs: int, outputs: int, stride: int = 1) -> tuple[Layer, ...]:
    """A 3x3 convolution in 32 groups, at half the width, between two 1x1."""
    width = outputs // 2
    grouped = cbr(width, width, 3, stride, groups=32)
    branch = (*cbr(inputs, width, 1), *grouped, *conv_bn(width, outputs, 1))
    return Residual(branch, _shortcut(inputs, outputs, stride)), "relu"


def convnext_block(width: int) -> Layer:
    depthwise = Conv(width, width, 7, padding=3, groups=width)
    mlp = (Conv(width, 4 * width, 1), "gelu", Conv(4 * width, width, 1))
    return Residual((depthwise, ChannelNorm(width), *mlp))


def mbconv_block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> tuple[Layer, ...]:
    """A depthwise convolution at four times the width, between two 1x1, as in EfficientNet."""
    width = 4 * inputs
    depthwise = conv_bn(width, width, kernel, stride, groups=width)
    branch = (*conv_bn(inputs, width, 1), "silu", *depthwise, "silu", *conv_bn(width, outputs, 1))
    return (Residual(branch),) if inputs == outputs and stride == 1 else branch


def groupnorm_block(width: int) -> Layer:
    """The residual block of a diffusion model's U-Net."""
    half = (GroupNorm(8, width), "silu", Conv(width, width, 3, padding=1))
    return Residual((*half, *half))


POOL = MaxPool(2, 2)

# fmt: off
WORKLOADS = {
    "tiny": Workload((*(Linear(16, 16), "relu") * 16, Linear(16, CLASSES)), (8, 16)),
    "mlp": Workload(
        (Linear(784, 512), "relu", Linear(512, 512), "relu", Linear(512, CLASSES)), (128, 784)
    ),
    "lenet": Workload(
        (Conv(1, 20, 5), "relu", Conv(20, 20, 5), "relu", POOL, "flatten", Linear(2000, CLASSES)),
        (64, 1, 28, 28),
    ),
    "convbn": Workload(
        (*cbr(3, 64), *cbr(64, 64), *cbr(64, 128, stride=2), *cbr(128, 128),
         *cbr(128, 256, stride=2), *cbr(256, 256), "gap", Linear(256, CLASSES)),
        (16, 3, 32, 32),
    ),
    "mobile": Workload(
        (*cbr(3, 32), *separable(32, 64), *separable(64, 128, 2), *separable(128, 128),
         "gap", Linear(128, CLASSES)),
        (16, 3, 32, 32),
    ),
    "ensemble": Workload(
        (Conv(1, 8, 3, padding=1), "relu", POOL, Conv(8, 16, 3, padding=1), "relu", POOL,
         "flatten", Linear(784, CLASSES)),
        (32, 1, 28, 28), members=8,
    ),
    "scanned": Workload(
        (*cbr(3, 32), *cbr(32, 32), "gap", Linear(32, CLASSES)), (8, 3, 32, 32), scan=2
    ),
    "unscanned": Workload((*cbr(3, 32), *cbr(32, 32), "gap", Linear(32, CLASSES)), (8, 3, 32, 32)),
    "fashion": Workload(
        (*cbr(1, 32), POOL, *cbr(32, 64), POOL, "flatten", Linear(3136, CLASSES)),
        (128, 1, 28, 28),
    ),
    "transformer": Workload(
        (Encoder(128, 4, 512), Encoder(128, 4, 512), "mean", Linear(128, CLASSES)), (16, 64, 128)
    ),
    "lstm": Workload((LSTM(64, 128), "mean", Linear(128, CLASSES)), (32, 64, 64)),
    "long": Workload((Encoder(128, 4, 512), "mean", Linear(128, CLASSES)), (2, 1024, 128)),
    "resnet18": Workload(resnet18(CLASSES), (8, 3, 128, 128)),
    "resnet18_infer": Workload(resnet18(1000), (1, 3, 224, 224), inference=True),
    "depthwise7": Workload(
        (Conv(3, 64, 4, stride=4), ChannelNorm(64), convnext_block(64), convnext_block(64),
         ChannelNorm(64), Conv(64, 128, 2, stride=2), convnext_block(128),
         "gap", Linear(128, CLASSES)),
        (8, 3, 96, 96),
    ),
    # The rest show how the kernels do on networks that they were not tuned on. Keep it so.
    "odd": Workload(
        (*cbr(3, 27, 5), *cbr(27, 45), POOL, *cbr(45, 75), *cbr(75, 75, stride=2), *cbr(75, 101),
         "gap", Linear(101, CLASSES)),
        (13, 3, 45, 37),
    ),
    "grouped": Workload(
        (*cbr(3, 64), POOL, *resnext_block(64, 256), *resnext_block(256, 512, stride=2),
         "gap", Linear(512, CLASSES)),
        (8, 3, 32, 32),
    ),
    "mbconv": Workload(
        (*conv_bn(3, 24, stride=2), "silu", *mbconv_block(24, 40, 5, stride=2),
         *mbconv_block(40, 40, 7), *mbconv_block(40, 80, 7, stride=2),
         "gap", Linear(80, CLASSES)),
        (8, 3, 80, 80),
    ),
    "groupnorm": Workload(
        (Conv(3, 32, 3, padding=1), groupnorm_block(32), Conv(32, 64, 3, 2, 1), groupnorm_block(64),
         GroupNorm(8, 64), "silu", "gap", Linear(64, CLASSES)),
        (16, 3, 32, 32),
    ),
    "transposed": Workload(
        (Conv(3, 32, 4, 2, 1), "relu", Conv(32, 64, 4, 2, 1), "relu", Conv(64, 128, 4, 2, 1),
         "relu", ConvTranspose(128, 64, 4, 2, 1), "relu", ConvTranspose(64, 32, 4, 2, 1), "relu",
         ConvTranspose(32, 16, 2, 2), "relu", "gap", Linear(16, CLASSES)),
        (16, 3, 64, 64),
    ),
}
# fmt: on
