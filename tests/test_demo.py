import gzip
import pickle
import re
import struct
import tracemalloc

import numpy as np
import pytest

from pytreenet import _idx, demo

IMAGES = "train-images-idx3-ubyte"


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    """Class k is a bright row k. The training files are plain and the test files gzipped."""
    random = np.random.default_rng(0)
    for split, size, end, pack in [("train", 128, "", bytes), ("t10k", 20, ".gz", gzip.compress)]:
        labels = random.integers(0, 3, size, np.uint8)
        images = random.integers(0, 60, (size, 5, 7), np.uint8)
        images[np.arange(size), labels] = 255
        (tmp_path / f"{split}-images-idx3-ubyte{end}").write_bytes(pack(idx(images)))
        (tmp_path / f"{split}-labels-idx1-ubyte{end}").write_bytes(pack(idx(labels)))
    return tmp_path


def accuracy(capsys):
    return float(re.search(r"^test accuracy: (\d\.\d{3})$", capsys.readouterr().out, re.M)[1])


@pytest.mark.long
def test_the_digits_reach_98_percent(capsys):
    assert demo.main([]) == 0 and accuracy(capsys) >= 0.98


@pytest.mark.long
def test_idx_files_train_gzipped_or_not(folder, capsys):
    assert demo.main(["--data", str(folder), "--epochs", "15"]) == 0 and accuracy(capsys) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:10], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: gzip.compress(data)[:-20], "cut short"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "damaged"),
        (lambda data: b"<html>" + data, "not an IDX file"),
        (lambda data: idx(np.zeros((0, 5, 7), np.uint8)), "no example"),
        (lambda data: idx(np.zeros((3, 5, 7), np.uint8)), "3 images but"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(folder, capsys, damage, message):
    path = folder / IMAGES
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert demo.main(["--data", str(folder)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line and message in line


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_damaged_idx_bytes_give_our_error_or_the_right_images(tmp_path, pack):
    random, path = np.random.default_rng(0), tmp_path / IMAGES
    images = random.integers(0, 256, (2, 3, 5), np.uint8)
    data = pack(idx(images))
    # Plain IDX has no checksum, so no reader can tell a flipped pixel from a true one.
    guarded = len(data) - images.size if pack is bytes else len(data)
    flips = [(at, 1 << bit) for at in range(guarded) for bit in range(8)]
    for damaged in [
        *(data[:size] for size in range(len(data))),
        *(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at, bit in flips),
        *(data + tail for tail in (b"\0", b"\n", b"\x1f\x8b", data, random.bytes(40))),
    ]:
        path.write_bytes(damaged)
        try:
            found = _idx.read(path, 3)
        except _idx.DataError as error:
            assert str(path) in str(error)
        else:
            assert pack is not bytes and np.array_equal(found, images)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 4, 4), "too long: its header promises 48 bytes"),
        ((2**32 - 1,) * 3, "cut short"),
        ((2**20 + 1, 8, 8), "cut short"),  # a promise that so much gzip could keep
    ],
)
def test_a_header_that_belies_its_gzipped_data_costs_little_memory(tmp_path, shape, message):
    """The file is a run of gzip members, which unpack to 64 MiB."""
    path, header = tmp_path / IMAGES, struct.pack(">4I", 0x803, *shape)
    path.write_bytes(gzip.compress(header) + gzip.compress(bytes(2**20)) * 64)
    tracemalloc.start()
    try:
        with pytest.raises(_idx.DataError, match=message) as caught:
            _idx.read(path, 3)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_data_that_packs_as_well_as_any_can_is_read(tmp_path):
    blank = np.zeros((2**12, 32, 32), np.uint8)
    (tmp_path / IMAGES).write_bytes(gzip.compress(idx(blank)))
    assert np.array_equal(_idx.read(tmp_path / IMAGES, 3), blank)
