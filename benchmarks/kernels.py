"""Single kernels beside the plain JAX that they replace, each map alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.timing import interleaved, milliseconds, print_header, print_row
from pytreenet import kernels

ROLES = ("forward", "input_grad", "weight_grad")


@dataclass(frozen=True)
class Pair:
    """One function of `(x, w)` by our kernel and by plain JAX, on the same channels-last x.

    That is plain JAX's best layout. Our kernel gets it transposed, as it does from the layer before
    it in a network. Each side has its weight in its own layout.
    """

    ours: Callable
    stock: Callable
    x: tuple[int, ...]
    our_w: tuple[int, ...]
    stock_w: tuple[int, ...]
    dtype: str = "float32"

    def vmapped(self, members: int, x_axis: int | None = 0) -> "Pair":
        ours, stock = (jax.vmap(f, (x_axis, 0)) for f in (self.ours, self.stock))
        x = self.x if x_axis is None else (members, *self.x)
        return Pair(ours, stock, x, (members, *self.our_w), (members, *self.stock_w))

    def call(self, side: str, role: str) -> Callable[[], object]:
        """A compiled call of one map, or of `"all"` three, that waits for its results."""
        f, w_shape = (self.ours, self.our_w) if side == "ours" else (self.stock, self.stock_w)
        x, w = _normal(self.x, self.dtype), _normal(w_shape, self.dtype)
        y = _normal(jax.eval_shape(f, x, w).shape, self.dtype)

        def maps(x, w, y):
            out, pullback = jax.vjp(f, x, w)
            results = (out, *pullback(y))
            return results if role == "all" else results[ROLES.index(role)]

        compiled = jax.jit(maps).lower(x, w, y).compile()
        return lambda: jax.block_until_ready(compiled(x, w, y))


@functools.lru_cache(8)
def _normal(shape: tuple[int, ...], dtype: str) -> jax.Array:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def _channels_first(f: Callable) -> Callable:
    return lambda x, w: jnp.moveaxis(f(jnp.moveaxis(x, -1, 1), w), 1, -1)


@dataclass(frozen=True)
class Conv:
    """A convolution padded by half its window."""

    batch: int
    inputs: int
    outputs: int
    size: tuple[int, ...]
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __str__(self) -> str:
        extras = {"s": self.stride, "d": self.dilation, "g": self.groups}
        shape = "x".join(map(str, (self.batch, self.inputs, *self.size)))
        return f"{shape} to {self.outputs}, k{self.kernel}" + "".join(
            f" {name}{n}" for name, n in extras.items() if n > 1
        )

    @property
    def options(self) -> dict:
        rank, edge = len(self.size), self.dilation * (self.kernel - 1) // 2
        return {
            "stride": (self.stride,) * rank,
            "padding": ((edge, edge),) * rank,
            "dilation": (self.dilation,) * rank,
            "groups": self.groups,
        }

    @property
    def weight(self) -> tuple[int, ...]:
        return (self.outputs, self.inputs // self.groups, *[self.kernel] * len(self.size))

    def algorithms(self) -> tuple[str, ...]:
        return kernels.conv_algorithms(
            (self.batch, self.inputs, *self.size), self.weight, **self.options
        )

    def pair(self) -> Pair:
        o, axes = self.options, "DHW"[-len(self.size) :]
        layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")

        def stock(x, w):
            return lax.conv_general_dilated(
                x, w, o["stride"], o["padding"], None, o["dilation"], layout, self.groups
            )

        ours = _channels_first(functools.partial(kernels.conv, **o))
        return Pair(
            ours, stock, (self.batch, *self.size, self.inputs), self.weight, self.weight[::-1]
        )


def _transposed() -> Pair:
    options = {"stride": (2, 2), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": 1}
    ours = functools.partial(kernels.conv_transpose, output_padding=(0, 0), **options)
    stock = functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME")
    return Pair(_channels_first(ours), stock, (16, 16, 16, 64), (64, 32, 4, 4), (4, 4, 64, 32))


def _dense(batch: int, dtype: str = "float32") -> Pair:
    return Pair(kernels.dense, jnp.matmul, (batch, 1024), (768, 1024), (1024, 768), dtype)


def _pool(kind: str, window: int, stride: int, edge: int) -> Pair:
    options = {"window": (window,) * 2, "stride": (stride,) * 2, "padding": ((edge, edge),) * 2}
    start, combine = (-np.inf, lax.max) if kind == "max" else (0.0, lax.add)

    def ours(x, _):
        if kind == "max":
            return kernels.max_pool(x, dilation=(1, 1), **options)
        return kernels.sum_pool(x, **options)

    def stock(x, _):
        edges = ((0, 0), *options["padding"], (0, 0))
        return lax.reduce_window(
            x, start, combine, (1, window, window, 1), (1, stride, stride, 1), edges
        )

    return Pair(_channels_first(ours), stock, (16, 32, 32, 64), (), ())


def _batch_norm() -> Pair:
    def ours(x, w):
        return kernels.batch_norm(x, w, None, eps=1e-5)[0]

    def stock(x, w):
        return (x - x.mean((0, 1, 2))) * (lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * w)

    return Pair(_channels_first(ours), stock, (16, 32, 32, 64), (64,), (64,))


def cases() -> dict[str, Pair]:
    convs = {
        "pointwise": Conv(16, 64, 128, (32, 32), 1),
        "depthwise": Conv(16, 96, 96, (32, 32), 3, groups=96),
        "depthwise, multiplier 2": Conv(16, 32, 64, (32, 32), 3, stride=2, groups=32),
        "grouped": Conv(16, 128, 128, (16, 16), 3, groups=8),
        "strided": Conv(16, 64, 128, (32, 32), 3, stride=2),
        "dilated": Conv(16, 64, 64, (16, 16), 3, dilation=2),
        "one channel": Conv(64, 1, 32, (28, 28), 3),
        "three channels": Conv(16, 3, 64, (32, 32), 3),
        "wide 3x3": Conv(16, 128, 128, (16, 16), 3),
        "5x5": Conv(64, 20, 20, (24, 24), 5),
    }
    return {f"{name}: {conv}": conv.pair() for name, conv in convs.items()} | {
        "transposed: 16x64x16x16 to 32, k4 s2": _transposed(),
        "8 members: 32x8x14x14 to 16, k3": Conv(32, 8, 16, (14, 14), 3).pair().vmapped(8),
        "64 members: 1x32x16x16 to 32, k3": Conv(1, 32, 32, (16, 16), 3).pair().vmapped(64),
        "dense: 128x1024 to 768": _dense(128),
        "dense: 8x1024 to 768": _dense(8),
        "dense: 1x1024 to 768": _dense(1),
        "dense, bfloat16: 128x1024 to 768": _dense(128, "bfloat16"),
        "dense, bfloat16: 1x1024 to 768": _dense(1, "bfloat16"),
        "max pool: 16x64x32x32, k2 s2": _pool("max", 2, 2, 0),
        "max pool: 16x64x32x32, k3 s2": _pool("max", 3, 2, 1),
        "sum pool: 16x64x32x32, k2 s2": _pool("sum", 2, 2, 0),
        "sum pool: 16x64x32x32, k3 s1": _pool("sum", 3, 1, 1),
        "batch norm: 16x64x32x32": _batch_norm(),
    }


def main(rounds: int) -> None:
    print("Milliseconds: pytreenet / plain JAX.")
    print_header("kernel", "forward", "input gradient", "weight gradient")
    for name, pair in cases().items():
        cells = ["-"] * len(ROLES)
        for i, role in enumerate(ROLES if pair.our_w else ROLES[:2]):
            times = interleaved(
                {side: pair.call(side, role) for side in ("ours", "stock")}, rounds, 0.01
            )
            cells[i] = " / ".join(map(milliseconds, times.values()))
        print_row(name, *cells)
