"""Reading the IDX files in which MNIST and Fashion-MNIST come."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


class DataError(Exception):
    """The data cannot be used. The message is one line."""


def read_folder(folder: Path) -> tuple[Split, Split]:
    """The training and the test images and labels."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Give --data the folder with the IDX files.")
    train, test = _read_split(folder, "train"), _read_split(folder, "t10k")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise DataError(
            f"{folder} has training images of {train[0].shape[1:]} pixels and test images of "
            f"{test[0].shape[1:]}. Use the four files of one data set."
        )
    return train, test


def _read_split(folder: Path, split: str) -> Split:
    paths = _find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1)
    images, labels = read(paths[0], 3), read(paths[1], 1)
    if len(images) != len(labels):
        raise DataError(
            f"{paths[0]} has {len(images)} images but {paths[1].name} has {len(labels)} labels. "
            "Use the four files of one data set."
        )
    return images, labels


def _find(folder: Path, stem: str, axes: int) -> Path:
    names = [f"{stem}{mark}idx{axes}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder / names[0]} is missing. Put it there, gzipped or not.")


def read(path: Path, axes: int) -> np.ndarray:
    """An IDX file of bytes with this many axes, gzipped or not, whatever its name says."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DataError(f"{path} is cut short or damaged. Download it again.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    start = 4 + 4 * axes
    if not bytes([0, 0, 8, axes]).startswith(data[:4]):
        kind = "images" if axes > 1 else "labels"
        raise DataError(f"{path} is not an IDX file of {kind}. Download it again.")
    if len(data) < start:
        raise DataError(f"{path} is cut short within its header. Download it again.")
    shape = struct.unpack(f">{axes}I", data[4:start])
    size, wanted = len(data) - start, math.prod(shape)
    if size != wanted:
        raise DataError(
            f"{path} is {'cut short' if size < wanted else 'too long'}: its header promises "
            f"{wanted} bytes and it has {size}. Download it again."
        )
    if not size:
        raise DataError(f"{path} holds no example. Download it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
