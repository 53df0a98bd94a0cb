"""The networks that every library trains, described without any of them.

To add a workload, add an entry to `WORKLOADS`. A new kind of layer also needs its weights here and
a case in each module of `libraries`.
"""

import math
from dataclasses import dataclass

import numpy as np

CLASSES = 10
LEARNING_RATE = 1e-3

Weights = dict[str, np.ndarray]  # one layer's parameters, with PyTorch's names and shapes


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
class BatchNorm:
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


# The strings are "relu", "pool" (2x2 maximum), "flatten", "gap" (the average over an image) and
# "mean" (the average over time).
Layer = Linear | Conv | BatchNorm | Encoder | LSTM | str


@dataclass(frozen=True)
class Workload:
    """One Adam step on the cross-entropy of `layers`, for a batch of this shape."""

    layers: tuple[Layer, ...]
    shape: tuple[int, ...]
    members: int | None = None  # that many models under vmap, on one batch
    scan: int | None = None  # that many steps inside `lax.scan`

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs, channels first, and labels; with a leading axis of steps if scanned."""
        rng = np.random.default_rng(0)
        steps = (self.scan,) if self.scan else ()
        x = rng.standard_normal((*steps, *self.shape), np.float32)
        return x, rng.integers(CLASSES, size=(*steps, self.shape[0]), dtype=np.int32)

    def weights(self) -> list[list[Weights]]:
        """The starting weights of each layer of each member."""
        rng = np.random.default_rng(1)
        return [[_draw(layer, rng) for layer in self.layers] for _ in range(self.members or 1)]

    def flops(self) -> int:
        """The multiplications and additions of one call's products, done directly."""
        batch, *shape = self.shape
        total = 0
        for index, layer in enumerate(self.layers):
            products, shape = _products(layer, shape)
            total += products * (3 if index else 2)  # the first layer needs no input gradient
        return 2 * total * batch * (self.members or 1) * (self.scan or 1)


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
        case "pool":
            return 0, [shape[0], *(n // 2 for n in shape[1:])]
    return 0, shape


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
        case BatchNorm(channels):
            return norm("", channels)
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


def cbr(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> tuple[Layer, ...]:
    conv = Conv(inputs, outputs, kernel, stride, kernel // 2, groups, bias=False)
    return conv, BatchNorm(outputs), "relu"


def separable(inputs: int, outputs: int, stride: int = 1) -> tuple[Layer, ...]:
    return *cbr(inputs, inputs, 3, stride, groups=inputs), *cbr(inputs, outputs, 1)


# fmt: off
WORKLOADS = {
    "tiny": Workload((*(Linear(16, 16), "relu") * 16, Linear(16, CLASSES)), (8, 16)),
    "mlp": Workload(
        (Linear(784, 512), "relu", Linear(512, 512), "relu", Linear(512, CLASSES)), (128, 784)
    ),
    "lenet": Workload(
        (Conv(1, 20, 5), "relu", Conv(20, 20, 5), "relu", "pool", "flatten", Linear(2000, CLASSES)),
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
        (Conv(1, 8, 3, padding=1), "relu", "pool", Conv(8, 16, 3, padding=1), "relu", "pool",
         "flatten", Linear(784, CLASSES)),
        (32, 1, 28, 28), members=8,
    ),
    "scanned": Workload(
        (*cbr(3, 32), *cbr(32, 32), "gap", Linear(32, CLASSES)), (8, 3, 32, 32), scan=2
    ),
    "unscanned": Workload((*cbr(3, 32), *cbr(32, 32), "gap", Linear(32, CLASSES)), (8, 3, 32, 32)),
    "fashion": Workload(
        (*cbr(1, 32), "pool", *cbr(32, 64), "pool", "flatten", Linear(3136, CLASSES)),
        (128, 1, 28, 28),
    ),
    "transformer": Workload(
        (Encoder(128, 4, 512), Encoder(128, 4, 512), "mean", Linear(128, CLASSES)), (16, 64, 128)
    ),
    "lstm": Workload((LSTM(64, 128), "mean", Linear(128, CLASSES)), (32, 64, 64)),
}
# fmt: on
