"""Data is read a piece at a time, and a step never reads a buffer that the user has refilled.

`tracemalloc` counts the bytes of NumPy's arrays exactly, and leaves out the pages of a memmap.
"""

import tracemalloc

import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet._base import pieces_of
from pytreenet.nn import functional as F

MIB = 2**20
EXAMPLES, PIXELS = 256, 2**16


class Segmenter(nn.Linear):
    """Two logits for each pixel."""

    def forward(self, x):
        return super().forward(x[:, :1])[..., None] + x[:, None, :]


SEGMENTER = ptn.Trainer(Segmenter(1, 2).init(0), optax.sgd(0.1), loss=F.cross_entropy)
SUMMER = ptn.Trainer(nn.Linear(PIXELS, 1).init(0), optax.sgd(0), loss=F.mse_loss)


def memmap(path, dtype, shape=(EXAMPLES, PIXELS)):
    return np.memmap(path, dtype, "w+", shape=shape)


FORMS = {
    "float64 memmap": lambda path: memmap(path, np.float64),
    "big-endian memmap": lambda path: memmap(path, ">f4"),
    "every other column": lambda path: memmap(path, np.float64, (EXAMPLES, 2 * PIXELS))[:, ::2],
    "transposed": lambda path: memmap(path, np.float32, (PIXELS, EXAMPLES)).T,
    "sliding windows": lambda _: np.lib.stride_tricks.sliding_window_view(
        np.zeros(EXAMPLES + PIXELS - 1), PIXELS
    ),
}


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_no_copy_of_the_whole_data_is_made(form, tmp_path):
    """A float32 copy of the inputs would take 64 MiB, and a flag for each label 16 MiB."""
    xs, masks = FORMS[form](tmp_path / "xs"), memmap(tmp_path / "masks", np.uint8)

    def start_to_fit():
        data, path = (xs, masks), tmp_path / "run.safetensors"
        return SEGMENTER.fit(data, batch_size=1, epochs=0, validation=data, checkpoint=path)

    assert peak_of(start_to_fit) < 12 * MIB
    assert peak_of(lambda: SEGMENTER.evaluate((xs, masks), batch_size=1)) < 12 * MIB
    assert peak_of(lambda: SUMMER.predict(xs, batch_size=1)) < 12 * MIB


@pytest.mark.parametrize(
    ("dtype", "bad", "message"),
    [(np.uint8, 7, "label 7 is out of range"), (np.int64, 2**40, "does not fit in int32")],
)
def test_the_last_piece_of_a_large_array_is_checked_before_the_first_step(dtype, bad, message):
    masks = np.zeros((10, PIXELS), dtype)
    masks[-1, -1] = bad
    with pytest.raises(ValueError, match=message):
        _ = SEGMENTER.fit((np.zeros((10, PIXELS)), masks), batch_size=1, epochs=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_pieces_of_any_view_hold_each_element_once(seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["u1", ">i4", "f8", "bfloat16"])
    view = rng.integers(0, 100, (700, 900, 3)).astype(dtype)
    view = view[:: rng.choice([1, -1, 2]), :: rng.choice([1, -2])].transpose(rng.permutation(3))
    pieces = [piece.astype(int) for piece in pieces_of(view)]
    assert max(map(len, pieces)) <= 2**18
    assert (np.bincount(np.concatenate(pieces)) == np.bincount(view.astype(int).ravel())).all()


def test_step_keeps_its_own_copy_of_a_buffer_that_is_refilled():
    """JAX reads a NumPy array in place if it starts at a multiple of 64 bytes."""
    memory = np.zeros(8 * PIXELS + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    buffer, target = memory[start:][: 8 * PIXELS].reshape(8, PIXELS), np.zeros((8, 1), np.float32)
    trainer, losses = SUMMER, []
    for value in range(30):
        buffer[:] = value
        trainer, loss = trainer.step(buffer, target)
        losses.append(loss)
    weight, bias = (np.float64(array).sum() for array in SUMMER.model.parameters())
    np.testing.assert_allclose(losses, (np.arange(30) * weight + bias) ** 2, rtol=1e-2, atol=1e-4)
