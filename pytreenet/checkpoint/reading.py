"""Opening a safetensors file or a sharded folder, and saying what is wrong with a bad one."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from pytreenet._base import nearest
from pytreenet.checkpoint import folders
from pytreenet.checkpoint.format import (
    EXTRA,
    FLOAT8,
    CheckpointError,
    PathLike,
    as_path,
    crc,
    damaged,
    decode,
    from_metadata,
)

_CONVERT = (
    "Convert one that you trust: safetensors.torch.save_file({k: v.clone().contiguous() for k, v "
    "in torch.load(path, weights_only=True).items()}, 'model.safetensors')."
)
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


class Checkpoint:
    """An open checkpoint. Shapes come from the headers; `read` fetches and checks one array."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path = _resolve(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.manifest: dict[str, Any] = {}  # empty if another program wrote the file
        self._sources: dict[str, tuple[Path, Any, dict[str, Any] | None]] = {}
        if not _is_index(self.path):
            self.manifest = self._add(self.path, None, stack)
        else:
            for shard, names in _shards(self.path).items():
                self._add(shard, names, stack)

    def _add(
        self, path: Path, names: list[str] | None, stack: contextlib.ExitStack
    ) -> dict[str, Any]:
        from safetensors import SafetensorError, safe_open

        with path.open("rb") as probe:  # also gives the usual errors, with the path in them
            start = probe.read(64)
        try:
            # Not mapped: the mapped pages would count as a second copy of the weights.
            file = stack.enter_context(safe_open(path, "numpy", backend="pread"))
        except (SafetensorError, OSError) as error:
            raise _diagnose(path, start, error) from None
        manifest, present = from_metadata(file.metadata() or {}, path), set(file.keys())
        if manifest is not None and present != set(manifest["arrays"]):
            raise damaged(path, "its arrays are not the ones that its manifest lists")
        for name in names or (file.offset_keys() if manifest is None else manifest["arrays"]):
            if name not in present:
                raise CheckpointError(
                    f"{self.path} puts {name!r} in {path.name}, which lacks it. "
                    "Download the folder again."
                )
            entry = None if manifest is None else manifest["arrays"][name]
            self._sources[name] = path, file, entry
            if not name.startswith(EXTRA):
                self.shapes[name] = tuple(
                    (entry or {}).get("shape", file.get_slice(name).get_shape())
                )
        return manifest or {}

    def prefetch(self, placements: Mapping[str, Any]) -> None:
        """Told which arrays will be read, and where to. A file has no use for that."""

    def read(self, name: str) -> Any:
        from safetensors import SafetensorError

        path, file, entry = self._sources[name]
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
    path = as_path(path)
    with contextlib.ExitStack() as stack:
        yield (folders.Folder if folders.is_orbax_path(path) else Checkpoint)(path, stack)


def _read_float8(path: Path, name: str) -> np.ndarray:
    """safetensors has vetted the header, but cannot hand these types to NumPy."""
    with path.open("rb") as file:
        record = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, end = record["data_offsets"]
        raw = np.fromfile(file, np.uint8, end - start, offset=start)
    return raw.view(FLOAT8[record["dtype"]]).reshape(record["shape"])


def _resolve(path: Path) -> Path:
    if not path.exists():
        siblings = [each.name for each in path.parent.glob("*.safetensors")]
        raise FileNotFoundError(f"{path} does not exist.{nearest(path.name, siblings)}")
    if not path.is_dir():
        return path
    usual = [path / "model.safetensors", path / "model.safetensors.index.json"]
    for found in (
        [file for file in usual if file.exists()][:1],
        sorted(path.glob("*.safetensors.index.json")),
        sorted(path.glob("*.safetensors")),
    ):
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(f"{path} has several checkpoints. Name one, such as {found[0]}.")
    if any(file.suffix in _PICKLES for file in path.iterdir()):
        raise CheckpointError(f"{path} has only pickles, which could run code. {_CONVERT}")
    raise FileNotFoundError(f"{path} has no model.safetensors. Name the file itself.")


def _is_index(path: Path) -> bool:
    """A safetensors file starts with a 64-bit length, so with zero bytes, whatever its name."""
    with path.open("rb") as file:
        return path.suffix == ".json" and b"\0" not in file.read(8)


def read_shard_index(index: Path) -> dict[PurePosixPath, list[str]]:
    """The names of the arrays in each shard, by the shard's path from the index's folder."""
    try:
        table = json.loads(index.read_bytes())["weight_map"]
        pairs = [(name, PurePosixPath(file.replace("\\", "/"))) for name, file in table.items()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(
            f"{index} is not a safetensors index: it needs a weight_map of names to files. "
            "Download it again."
        ) from None
    shards: dict[PurePosixPath, list[str]] = {}
    for name, file in pairs:
        # By name alone: the Hub's cache fills its folders with links to files elsewhere.
        if file.is_absolute() or ".." in file.parts or ":" in str(file):
            raise CheckpointError(
                f"{index} puts {name!r} in {file}, outside its own folder, which is "
                "not a safetensors file beside it. Keep the shards beside the index."
            )
        shards.setdefault(file, []).append(name)
    return shards


def _shards(index: Path) -> dict[Path, list[str]]:
    shards = {index.parent / file: names for file, names in read_shard_index(index).items()}
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"{shard} is missing, and {index.name} needs it. Download it.")
    return shards


def _diagnose(path: Path, start: bytes, error: Exception) -> CheckpointError:
    if start.startswith(b"version https://git-lfs"):
        return CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    if start.startswith(b"\x1f\x8b\x08"):
        return CheckpointError(f"{path} is gzipped. Unpack it with gunzip.")
    if len(start) > 8 and start[8:9] != b"{":
        if start.startswith((b"PK\x03\x04", b"\x80")):
            return CheckpointError(
                f"{path} is a pickle or zip file, as torch.save writes, and opening a pickle "
                f"could run code. {_CONVERT}"
            )
        return CheckpointError(f"{path} is not a safetensors file. Pass one that ptn.save wrote.")
    size = path.stat().st_size
    if size < 8 + int.from_bytes(start[:8], "little") or "not fully covered" in str(error):
        return damaged(path, f"it is cut short, or its {size} bytes are not what its header says")
    return damaged(path, f"its header cannot be read ({error})")
