"""Writing a safetensors file so that a crash or a full disk spoils nothing."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from pytreenet._base import printable
from pytreenet.checkpoint.paths import folder_instead_of_file, target_of

# With these errors a file system says that it lacks a kind of flush, and not that data was lost.
_NOT_SUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)


def write_atomically(
    path: Path,
    arrays: dict[str, np.ndarray],
    metadata: dict[str, str],
    texts: Mapping[Path, str] | None = None,
) -> None:
    """Write a safetensors file by way of `replacing`, together with any text files in `texts`."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    texts = texts or {}
    with _replacing_together([path, *texts], SafetensorError) as (partial, *others):
        save_file(arrays, partial, metadata)
        for other, text in zip(others, texts.values(), strict=True):
            other.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path, failure: type[Exception] = OSError) -> Iterator[Path]:
    """Yield a file to write beside `path`, flush it to the disk, and only then rename it to `path`.

    The file is alone in a temporary folder. `failure` is what the writer raises for a full disk.
    """
    with _replacing_together([path], failure) as (partial,):
        yield partial


@contextlib.contextmanager
def _replacing_together(paths: list[Path], failure: type[Exception]) -> Iterator[list[Path]]:
    """`replacing`, for files that belong together. None is renamed until all are on the disk."""
    paths = [_file_to_replace(path) for path in paths]
    has_renamed = False
    try:
        with contextlib.ExitStack() as stack:
            partials = [stack.enter_context(_partial_for(path)) for path in paths]
            yield partials
            for partial, path in zip(partials, paths, strict=True):
                with partial.open("r+b") as file:
                    _flush(file.fileno())
                _set_permissions(partial, path)
            for partial, path in zip(partials, paths, strict=True):
                partial.replace(path)
                has_renamed = True
    except (OSError, failure) as error:
        kept = " The file that was there is unchanged." if os.path.exists(paths[0]) else ""
        if has_renamed:
            kept = " It is new, but a file that belongs with it may be old. Save again."
        raise OSError(printable(f"Could not write {paths[0]}: {error}.{kept}")) from error
    for folder in {path.parent for path in paths}:
        flush_folder(folder)


def _file_to_replace(path: Path) -> Path:
    path = target_of(path)
    if os.path.isdir(path):
        raise folder_instead_of_file(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileExistsError(
            f"{printable(path)} is a pipe or a device, which a save would replace. Name a file."
        )
    return path


@contextlib.contextmanager
def _partial_for(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".pytreenet-", path.parent) as folder:
        yield Path(folder, "arrays")


def _set_permissions(partial: Path, path: Path) -> None:
    """Give the new file the permissions of the old one, or else those of a new, ordinary file.

    safetensors makes its files private, whatever the umask.
    """
    ordinary = partial.with_name("mode")
    ordinary.touch()
    with contextlib.suppress(OSError):  # FAT disks and mounted buckets refuse `chmod`.
        shutil.copymode(path if path.exists() else ordinary, partial)


def flush_folder(path: Path) -> None:
    """Make a rename in this folder outlast a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _flush(descriptor: int) -> None:
    """Wait until the file is on the disk, as far as its file system can tell."""
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There `fsync` leaves the data in the drive's own cache.
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
