"""What pytreenet adds to a safetensors file: a version, a manifest and checksums."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import printable

VERSION = 1

# In a trainer's file, an array whose name has this prefix belongs to the file. A run's losses do.
EXTRA = "pytreenet/"

# These are our keys in the metadata of a safetensors file.
_VERSION, _MANIFEST, _CHECKSUM = "pytreenet.version", "pytreenet.manifest", "pytreenet.checksum"

# These are the 8-bit floats that safetensors can store, by the names that it gives them.
FLOAT8 = {"F8_E4M3": jnp.dtype("float8_e4m3fn"), "F8_E5M2": jnp.dtype("float8_e5m2")}


class CheckpointError(ValueError):
    """A file is damaged, is not a checkpoint, or does not fit the model."""

    def __str__(self) -> str:
        # Our own line breaks come with an indent. Any other control character is a name's.
        return "\n  ".join(map(printable, super().__str__().split("\n  ")))


def is_extra(name: str, manifest: Mapping[str, Any] | None) -> bool:
    """Whether an array belongs to the file. In a plain model's file, every array is the model's."""
    return name.startswith(EXTRA) and (manifest is None or bool(manifest.get("trainer")))


def damaged(path: Path, cause: str) -> CheckpointError:
    """The error to raise for a damaged file."""
    return CheckpointError(f"{path} is damaged: {cause}. Restore it from a copy.")


def encode(value: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """An array in a form that safetensors can store, and the array's entry in the manifest.

    A random key is stored as its integers, and a complex128 as a last axis of two floats. The entry
    says so, and has the checksum.
    """
    entry: dict[str, Any] = {}
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        entry = {"key": str(jax.random.key_impl(value)), "shape": list(value.shape)}
        value = jax.random.key_data(value)
    # safetensors ignores strides, so it would scramble a transposed or sliced view.
    array = np.asarray(value, order="C")
    if array.dtype == np.complex128:
        entry = {"complex": True, "shape": list(array.shape)}
        array = np.stack([array.real, array.imag], axis=-1)
    return array, entry | {"crc32": crc(array)}


def decode(array: np.ndarray, entry: Mapping[str, Any]) -> Any:
    """The reverse of `encode`."""
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
    if "complex" in entry:
        return array.view(np.complex128)[..., 0]
    return array


def crc(array: np.ndarray) -> int:
    """The CRC-32 of an array's dtype, shape and bytes."""
    header = f"{array.dtype.name}{list(array.shape)}".encode()
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, zlib.crc32(header))


def to_metadata(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The strings to store for a manifest: its JSON, the version, and a checksum of both."""
    version = str(VERSION)
    text = json.dumps(manifest, separators=(",", ":"), default=_as_json)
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


def _as_json(value: Any) -> Any:
    """A stand-in for what JSON cannot hold, such as an array that a callback put in the history."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _digest(version: str, text: str) -> str:
    return hashlib.sha256(f"{version}\n{text}".encode()).hexdigest()
