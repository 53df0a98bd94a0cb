"""Reading the IDX files in which MNIST and Fashion-MNIST come.

An IDX file starts with the bytes 0, 0, a code for its dtype, and its number of axes. Then comes the
size of each axis as a big-endian 32-bit integer, and then the data.
"""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray]  # images and their labels

_UINT8_CODE = 8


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
    images_path = _find(folder, f"{split}-images", axes=3)
    labels_path = _find(folder, f"{split}-labels", axes=1)
    images, labels = read(images_path, axes=3), read(labels_path, axes=1)
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} has {len(images)} images but {labels_path.name} has {len(labels)} "
            "labels. Use the four files of one data set."
        )
    return images, labels


def _find(folder: Path, stem: str, axes: int) -> Path:
    """The path of a file such as "train-images-idx3-ubyte", under any of its usual spellings."""
    dashed, dotted = f"{stem}-idx{axes}-ubyte", f"{stem}.idx{axes}-ubyte"
    names = [dashed, f"{dashed}.gz", dotted, f"{dotted}.gz"]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder / names[0]} is missing. Put it there, gzipped or not.")


def read(path: Path, axes: int) -> np.ndarray:
    """The array of bytes in an IDX file with this many axes. Any file may be gzipped."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DataError(f"{path} is cut short or damaged. Download it again.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    header_size = 4 + 4 * axes
    magic = bytes([0, 0, _UINT8_CODE, axes])
    if not magic.startswith(data[:4]):  # A file of under four bytes may just be cut short.
        kind = "images" if axes > 1 else "labels"
        raise DataError(f"{path} is not an IDX file of {kind}. Download it again.")
    if len(data) < header_size:
        raise DataError(f"{path} is cut short within its header. Download it again.")
    shape = struct.unpack(f">{axes}I", data[4:header_size])
    size, wanted = len(data) - header_size, math.prod(shape)
    if size != wanted:
        raise DataError(
            f"{path} is {'cut short' if size < wanted else 'too long'}: its header promises "
            f"{wanted} bytes and it has {size}. Download it again."
        )
    if not size:
        raise DataError(f"{path} holds no example. Download it again.")
    return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape)
