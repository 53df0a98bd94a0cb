"""What pytreenet adds to a safetensors file: a version, a manifest and checksums."""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

VERSION = 1

# Arrays with this prefix belong to the file, not to the model.
EXTRA = "pytreenet/"

_VERSION, _MANIFEST, _CHECKSUM = "pytreenet.version", "pytreenet.manifest", "pytreenet.checksum"

FLOAT8 = {"F8_E4M3": jnp.dtype("float8_e4m3fn"), "F8_E5M2": jnp.dtype("float8_e5m2")}

PathLike = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A file is damaged, is not a checkpoint, or does not fit the model."""


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as a str or Path, not {type(path).__name__}.")
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL, and only paths are supported. Mount the storage.")
    return Path(path).expanduser()


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}. Restore it from a copy.")


def encode(value: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """A leaf as safetensors can hold it, and its entry in the manifest."""
    entry: dict[str, Any] = {}
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        entry = {"key": str(jax.random.key_impl(value)), "shape": list(value.shape)}
        value = jax.random.key_data(value)
    # safetensors reads the memory as it lies, so a transposed or strided view would be scrambled.
    array = np.asarray(value, order="C")
    if array.dtype == np.complex128:
        entry = {"complex": True, "shape": list(array.shape)}
        array = np.stack([array.real, array.imag], axis=-1)
    return array, entry | {"crc32": crc(array)}


def decode(array: np.ndarray, entry: Mapping[str, Any]) -> Any:
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
    return array.view(np.complex128)[..., 0] if "complex" in entry else array


def crc(array: np.ndarray) -> int:
    header = f"{array.dtype.name}{list(array.shape)}".encode()
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(header))


def to_metadata(manifest: Mapping[str, Any]) -> dict[str, str]:
    text, version = json.dumps(manifest, separators=(",", ":"), default=_plain), str(VERSION)
    # transformers refuses a file whose "format" is not one that it knows.
    return {"format": "pt", _VERSION: version, _MANIFEST: text, _CHECKSUM: _digest(version, text)}


def from_metadata(metadata: Mapping[str, str], path: Path) -> dict[str, Any] | None:
    """The manifest, or None if another program wrote the file."""
    version, text, checksum = (metadata.get(key) for key in (_VERSION, _MANIFEST, _CHECKSUM))
    if version is None and text is None and checksum is None:
        return None
    if version and version.isdecimal() and int(version) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this pytreenet reads up to {VERSION}. "
            "Use a newer pytreenet."
        )
    if version is None or text is None or checksum != _digest(version, text):
        raise damaged(path, "its metadata does not match its checksum")
    return dict(json.loads(text))


def _plain(value: Any) -> Any:
    """An array that a callback has put in the history."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _digest(version: str, text: str) -> str:
    return hashlib.sha256(f"{version}\n{text}".encode()).hexdigest()
