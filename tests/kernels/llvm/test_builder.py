"""The builder, on small kernels whose results NumPy can tell."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pytreenet.kernels.llvm import activations, functions
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import AVX2, AVX512
from pytreenet.kernels.llvm.tiles import Tile, tile_shape, transpose


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "f")


def lanewise(p, x, *, function):
    y = p.output(x.shape)
    with p.tasks(1, cycles=0):
        for at, count in p.blocks(x.size, p.width):
            y.store(at, function(x.load(at, count)), count)


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (functions.exp, np.exp),
        (functions.tanh, np.tanh),
        (functions.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (functions.relu, lambda x: np.maximum(x, 0)),
    ],
)
def test_a_function_is_precise_and_carries_nan_and_infinity(checked, ours, exact):
    small = np.geomspace(1e-20, 1, 200)
    x = np.r_[np.linspace(-80, 80, 4001), small, -small, np.nan, np.inf, -np.inf].astype("f")
    (y,) = launch(lanewise, checked, x, function=ours)
    np.testing.assert_allclose(y, exact(x.astype("d")), rtol=1e-6)


GATES = {  # each activation is `z * gate(z)`
    "silu": lambda z: 1 / (1 + np.exp(-z)),
    "gelu": np.vectorize(lambda z: math.erfc(-z / math.sqrt(2)) / 2),
    "gelu_tanh": lambda z: (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
}


@pytest.mark.parametrize("name", GATES)
def test_an_activation_and_its_slope_are_precise(checked, name):
    x = np.r_[np.linspace(-15, 15, 3001), -500, 500, np.nan].astype("f")
    (y,) = launch(lanewise, checked, x, function=lambda z: activations.activate(name, z))
    (slope,) = launch(lanewise, checked, x, function=lambda z: activations.pull_back(name, z, 1.0))

    def exact(z):
        return z * GATES[name](z)

    z, step = x.astype("d"), 1e-5
    np.testing.assert_allclose(y, exact(z), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(slope, (exact(z + step) - exact(z - step)) / (2 * step), atol=2e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "uint8", "int32", "bool"])
def test_every_dtype_loads_as_float32(checked, dtype):
    x = jnp.arange(-20, 23).astype(dtype)
    (y,) = launch(lanewise, checked, x, function=lambda v: v)
    np.testing.assert_array_equal(y, x.astype("float32"))


def corners_transposed(p, x):
    results = [p.output((columns, rows)) for rows in (1, 5, 19) for columns in (1, 2, 3, 6)]
    with p.tasks(1, cycles=0):
        for y in results:
            transpose(p, y, y.shape[1], x, x.shape[1], y.shape[::-1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["8 lanes", "16 lanes"])
def test_optimised_code_transposes_short_rows_of_every_dtype(compiled, target, dtype):
    x = np.arange(1, 134).reshape(19, 7)
    for y in launch(corners_transposed, target, jnp.asarray(x, dtype)):
        np.testing.assert_array_equal(y, x.T[: y.shape[0], : y.shape[1]])


def product(p, a, b):
    """`a @ b.T`: one phase transposes b, and the next multiplies."""
    (rows, depth), columns = a.shape, b.shape[0]
    tile_rows, tile_columns = tile_shape(p, columns)
    y, packed = p.output((rows, columns)), p.shared(depth, columns)
    with p.tasks(1, cycles=1e6):
        transpose(p, packed, columns, b, depth, b.shape)
    with p.tasks(-(-rows // tile_rows), cycles=1e6) as (task,):
        for row, height in p.block(task, rows, tile_rows):
            for column, width in p.blocks(columns, tile_columns):
                tile = Tile(p, height, width)
                with p.loop(depth) as k:
                    left, right = a.at(row * depth + k), packed.at(k * columns + column)
                    tile.add_product(lambda r, left=left: left.broadcast(r * depth), right, False)
                corner = y.at(row * columns + column)
                tile.store(lambda r, corner=corner: corner.at(r * columns))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (29, 7, 83), (12, 18, 32)])
def test_tiles_multiply_and_transpose(checked, rows, depth, columns):
    a, b = normal(rows, depth), normal(columns, depth)
    np.testing.assert_allclose(launch(product, checked, a, b)[0], a @ b.T, atol=1e-5)


def test_nested_vmaps_are_one_call(checked):
    a, b = normal(3, 14, 5), normal(2, 3, 9, 5)
    inner = jax.vmap(lambda a, b: launch(product, checked, a, b)[0])
    both = jax.jit(jax.vmap(inner, (None, 0)))
    assert both.lower(a, b).as_text().count("custom_call") == 1
    np.testing.assert_allclose(both(a, b), np.einsum("jrk,ijck->ijrc", a, b), atol=1e-5)


def shifted_copy(p, x, *, read, write):
    y = p.output(x.shape)
    with p.tasks(x.size, cycles=1e6) as (i,):
        y.store(i + write, x.load(i + read, 1), 1)


@pytest.mark.parametrize(("read", "write"), [(1, 0), (-1, 0), (0, 1), (0, -1), (2**33, 0)])
def test_checked_mode_stops_an_access_outside_its_buffer(checked, read, write):
    with pytest.raises(jax.errors.JaxRuntimeError, match="shifted_copy went outside"):
        launch(shifted_copy, checked, normal(5), read=read, write=write)[0].block_until_ready()


def test_checked_mode_shows_memory_that_was_never_written(checked):
    def forgetful(p, x):
        y, own, common = p.output((4,)), p.private(1), p.shared(1)
        with p.tasks(1, cycles=0):
            for i, source in enumerate((x, own, common)):
                y.store(i, source.load(0, 1), 1)

    (y,) = launch(forgetful, checked, jnp.ones(1))
    np.testing.assert_array_equal(y, [1, np.nan, np.nan, np.nan])


def test_a_kernel_cannot_write_to_its_input(checked):
    def careless(p, x):
        with p.tasks(1, cycles=0):
            x.store(0, p.vector(0))

    with pytest.raises(TypeError, match="cannot write to its input"):
        launch(careless, checked, normal(16))
