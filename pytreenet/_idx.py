"""Reading the IDX files in which MNIST and Fashion-MNIST come.

An IDX file starts with the bytes 0, 0, a code for its dtype, and its number of axes. Then comes the
size of each axis as a big-endian 32-bit integer, and then the data.
"""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from pytreenet._base import printable

Split = tuple[np.ndarray, np.ndarray]  # images and their labels
Stream = IO[bytes] | gzip.GzipFile

_UINT8_CODE = 8
_BEST_GZIP_RATIO = 1032  # No gzipped file unpacks to more than this many times its size.
_PIECE = 2**20  # the bytes that we hold at a time while counting


class DataError(Exception):
    """The data cannot be used. The message is one line."""

    def __str__(self) -> str:
        return printable(super().__str__())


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
        with path.open("rb") as file:
            stored_size = path.stat().st_size
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return _read_array(path, file, axes, stored_size)
            with gzip.open(file) as unpacked:
                return _read_array(path, unpacked, axes, _BEST_GZIP_RATIO * stored_size)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DataError(f"{path} is cut short or damaged. Download it again.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except MemoryError:
        raise DataError(f"{path} does not fit in memory. Use a smaller data set.") from None


def _read_array(path: Path, file: Stream, axes: int, most_bytes: int) -> np.ndarray:
    """The array in an open file, which can have `most_bytes` at most.

    A header may be wrong, and a small gzipped file may unpack to gigabytes. So we count the data
    first, and keep it only if there is exactly as much as the header promises.
    """
    header_size = 4 + 4 * axes
    header = file.read(header_size)
    magic = bytes([0, 0, _UINT8_CODE, axes])
    if not magic.startswith(header[:4]):  # A file of under four bytes may just be cut short.
        kind = "images" if axes > 1 else "labels"
        raise DataError(f"{path} is not an IDX file of {kind}. Download it again.")
    if len(header) < header_size:
        raise DataError(f"{path} is cut short within its header. Download it again.")
    shape = struct.unpack(f">{axes}I", header[4:])
    wanted = math.prod(shape)
    size = _count_bytes(file, wanted + 1) if wanted <= most_bytes else 0
    if size != wanted:
        fault, amount = ("cut short", "fewer") if size < wanted else ("too long", "more")
        raise DataError(
            f"{path} is {fault}: its header promises {wanted} bytes and it has {amount}. "
            "Download it again."
        )
    if not size:
        raise DataError(f"{path} holds no example. Download it again.")
    file.seek(header_size)
    return np.frombuffer(file.read(wanted), np.uint8).reshape(shape)


def _count_bytes(file: Stream, most: int) -> int:
    """How many bytes are left in the file. The count stops at `most`."""
    count = 0
    while piece := file.read(min(_PIECE, most - count)):
        count += len(piece)
    return count
