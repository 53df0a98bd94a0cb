"""Opening a safetensors file or a sharded folder, and saying what is wrong with a bad one."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from pytreenet._base import nearest, printable
from pytreenet.checkpoint import folders
from pytreenet.checkpoint.format import (
    FLOAT8,
    CheckpointError,
    crc,
    damaged,
    decode,
    from_metadata,
    is_extra,
)
from pytreenet.checkpoint.paths import PathLike, as_path, require_no_broken_link

_CONVERT = (
    "Convert one that you trust: safetensors.torch.save_file({k: v.clone().contiguous() for k, v "
    "in torch.load(path, weights_only=True).items()}, 'model.safetensors')."
)
_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_LARGEST_JSON = 64 * 2**20  # bytes, which is several times the index of the largest models


class _Location(NamedTuple):
    """Where one array is stored."""

    path: Path
    file: Any  # the open safetensors file
    entry: dict[str, Any] | None  # its entry in the manifest, if the file has a manifest


class Checkpoint:
    """An open safetensors file, or all the shards that an index lists.

    Opening reads only the headers, which give `shapes`. `stack` closes the files.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path = _find_file(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.manifest: dict[str, Any] = {}  # This stays empty if another program wrote the file.
        self.metadata: dict[str, Any] = {}  # the user's notes, or another program's
        self._locations: dict[str, _Location] = {}
        if _is_shard_index(self.path):
            for shard, names in _existing_shards(self.path).items():
                self._open_file(shard, names, stack)
        else:
            self.manifest = self._open_file(self.path, None, stack)

    def _open_file(
        self, path: Path, names: list[str] | None, stack: contextlib.ExitStack
    ) -> dict[str, Any]:
        """Note where the arrays `names` are, or all of the file's. Return the file's manifest."""
        from safetensors import SafetensorError, safe_open

        with path.open("rb") as probe:  # This raises Python's usual errors, which name the path.
            start = probe.read(64)
        try:
            # We do not map the file, because its pages would count as a second copy of the weights.
            file = stack.enter_context(safe_open(path, "numpy", backend="pread"))
        except (SafetensorError, OSError) as error:
            raise _diagnose(path, start, error) from None
        header = file.metadata() or {}
        manifest = from_metadata(header, path)
        self.metadata |= header if manifest is None else manifest.get("metadata", {})
        present = set(file.keys())
        if manifest is not None and present != set(manifest["arrays"]):
            raise damaged(path, "its arrays are not the ones that its manifest lists")
        if not names:
            names = list(file.offset_keys() if manifest is None else manifest["arrays"])
        for name in names:
            if name not in present:
                raise CheckpointError(
                    f"{self.path} puts {name!r} in {path.name}, which lacks it. "
                    "Download the folder again."
                )
            entry = None if manifest is None else manifest["arrays"][name]
            self._locations[name] = _Location(path, file, entry)
            if is_extra(name, manifest):
                continue
            if entry is not None and "shape" in entry:  # `encode` has changed the array's shape.
                self.shapes[name] = tuple(entry["shape"])
            else:
                self.shapes[name] = tuple(file.get_slice(name).get_shape())
        return manifest or {}

    def prefetch(self, placements: Mapping[str, Any]) -> None:
        """Do nothing. Only an Orbax folder gains from knowing which arrays will be read."""

    def read(self, name: str) -> Any:
        """One array, which is checked against its checksum if the file has a manifest."""
        from safetensors import SafetensorError

        path, file, entry = self._locations[name]
        dtype = file.get_slice(name).get_dtype()
        try:
            array = _read_float8(path, name) if dtype in FLOAT8 else file.get_tensor(name)
        except (SafetensorError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"{path}: cannot read {name!r}, of dtype {dtype}: {error}"
            ) from None
        if entry is None:
            return array
        if crc(array) != entry["crc32"]:
            raise damaged(path, f"{name!r} does not match its checksum")
        return decode(array, entry)


Opened = Checkpoint | folders.Folder


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Opened]:
    """Yield the checkpoint at `path`, of whichever kind it is, and close it afterwards."""
    path = as_path(path)
    with contextlib.ExitStack() as stack:
        if folders.is_orbax_path(path):
            yield folders.Folder(path, stack)
        else:
            yield Checkpoint(path, stack)


def _read_float8(path: Path, name: str) -> np.ndarray:
    """An array of 8-bit floats. safetensors has checked the header, but cannot read this type."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        record = json.loads(file.read(header_size))[name]
        start, end = record["data_offsets"]  # These count from the end of the header.
        raw = np.fromfile(file, np.uint8, end - start, offset=start)
    return raw.view(FLOAT8[record["dtype"]]).reshape(record["shape"])


def _find_file(path: Path) -> Path:
    """`path` if it is a file. If it is a folder, its one safetensors file or shard index."""
    if path.is_dir():
        path = _file_in_folder(path)
    if not path.exists():
        require_no_broken_link(path)
        siblings = [each.name for each in _files_named(path.parent, "*.safetensors")]
        raise FileNotFoundError(f"{printable(path)} does not exist.{nearest(path.name, siblings)}")
    if not path.is_file():  # Reading a pipe could wait for ever.
        raise CheckpointError(f"{path} is not an ordinary file. Name a safetensors file.")
    return path


def _file_in_folder(folder: Path) -> Path:
    usual = [folder / "model.safetensors", folder / "model.safetensors.index.json"]
    for file in usual:
        if file.exists():
            return file
    for file in usual:
        require_no_broken_link(file)
    for pattern in ("*.safetensors.index.json", "*.safetensors"):
        found = _files_named(folder, pattern)
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} has several checkpoints. Name one, such as {found[0]}."
            )
    if any(file.suffix in _PICKLE_SUFFIXES for file in _files_named(folder, "*")):
        raise CheckpointError(f"{folder} has only pickles, which could run code. {_CONVERT}")
    raise FileNotFoundError(f"{printable(folder)} has no model.safetensors. Name the file itself.")


def _files_named(folder: Path, pattern: str) -> list[Path]:
    """The files that match, without the "._" files in which macOS keeps notes about the others."""
    found = sorted(folder.glob(pattern))
    return [file for file in found if not file.name.startswith("._") and not file.is_dir()]


def _is_shard_index(path: Path) -> bool:
    """Whether the file is JSON text, and not a safetensors file with a name that ends in ".json".

    A safetensors file starts with a 64-bit length, so it has zeros among its first eight bytes.
    """
    with path.open("rb") as file:
        return path.suffix == ".json" and b"\0" not in file.read(8)


def read_json(path: Path) -> Any:
    """The contents of a JSON file. A huge file or any other kind raises `ValueError`."""
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"it has over {_LARGEST_JSON // 2**20} MiB")
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_shard_index(index: Path) -> dict[PurePosixPath, list[str]]:
    """The names of the arrays in each shard, by the shard's path from the index's folder."""
    try:
        table = read_json(index)["weight_map"]
        pairs = [(name, PurePosixPath(file.replace("\\", "/"))) for name, file in table.items()]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(
            f"{index} is not a safetensors index: it needs a weight_map of names to files. "
            "Download it again."
        ) from None
    shards: dict[PurePosixPath, list[str]] = {}
    for name, file in pairs:
        # We judge the name and do not follow links, because the Hub's cache links to other folders.
        if file.is_absolute() or ".." in file.parts or ":" in str(file):
            raise CheckpointError(
                f"{index} puts {name!r} in {file}, outside its own folder, which is "
                "not a safetensors file beside it. Keep the shards beside the index."
            )
        shards.setdefault(file, []).append(name)
    return shards


def _existing_shards(index: Path) -> dict[Path, list[str]]:
    """The names of the arrays in each shard, by full path. This raises if a shard is missing."""
    shards = {index.parent / file: names for file, names in read_shard_index(index).items()}
    for shard in shards:
        if not os.path.isfile(shard):
            require_no_broken_link(shard)
            raise FileNotFoundError(
                printable(f"{shard} is missing, and {index.name} needs it. Download it.")
            )
    return shards


def _diagnose(path: Path, start: bytes, error: Exception) -> CheckpointError:
    """The error for a file that safetensors has refused, judging by its first bytes, `start`."""
    if start.startswith(b"version https://git-lfs"):
        return CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    if start.startswith(b"\x1f\x8b\x08"):
        return CheckpointError(f"{path} is gzipped. Unpack it with gunzip.")
    if start.startswith(b"\x00\x05\x16\x07"):
        return CheckpointError(
            f"{path} holds macOS's notes about another file. Name the file without its '._'."
        )
    if len(start) > 8 and start[8:9] != b"{":  # A JSON header should follow the 8-byte length.
        if start.startswith((b"PK\x03\x04", b"\x80")):
            return CheckpointError(
                f"{path} is a pickle or zip file, as torch.save writes, and opening a pickle "
                f"could run code. {_CONVERT}"
            )
        return CheckpointError(f"{path} is not a safetensors file. Pass one that ptn.save wrote.")
    size = path.stat().st_size
    header_end = 8 + int.from_bytes(start[:8], "little")
    if size < header_end or "not fully covered" in str(error):
        return damaged(path, f"it is cut short, or its {size} bytes are not what its header says")
    return damaged(path, f"its header cannot be read ({error})")
