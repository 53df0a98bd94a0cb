"""The notes that a user stores with a model.

They are one entry of the manifest. So no key of theirs can clash with ours, and the manifest's
checksum covers them.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytreenet._base import describe, is_array, is_traced, printable
from pytreenet.checkpoint.paths import PathLike
from pytreenet.checkpoint.reading import opened

# safetensors reads no header of over 100 MB, and the header's own escapes can double our text.
_MOST_CHARACTERS = 16 * 2**20
_DEEPEST = 50


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that `save` was given, or {} if it had none. No array is read.

    `path` is anything that `load` takes. Another program's file gives the strings in its header.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ptn.save(f"{folder}/net.safetensors", nn.Linear(3, 2).init(0), metadata={"epoch": 7})
    ...     ptn.read_metadata(f"{folder}/net.safetensors")
    {'epoch': 7}
    """
    with opened(path) as checkpoint:
        return checkpoint.metadata


def checked_metadata(metadata: Any) -> Any:
    """`metadata` as JSON holds it. This raises for whatever `read_metadata` could not give back."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f'metadata must be a dict, not {describe(metadata)}. Use {{"note": ...}}.')
    plain = _as_json(metadata, "metadata", depth=0)
    if len(json.dumps(plain)) > _MOST_CHARACTERS:
        raise ValueError(
            f"metadata takes over {_MOST_CHARACTERS // 2**20} MiB as text. "
            "Keep large data in a buffer of the model, or in a file of its own."
        )
    return plain


def _as_json(value: Any, name: str, depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"metadata is nested over {_DEEPEST} deep, or holds itself. Flatten it.")
    if isinstance(value, np.generic) or _has_numbers(value):
        value = value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(item, f"{name}[{i}]", depth + 1) for i, item in enumerate(value)]
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{printable(name)} is {describe(value)}, which a file cannot hold. "
            "Convert it to a string, a number, a list or a dict."
        )
    for key in value:
        if not isinstance(key, str):  # JSON would turn it into a string without a word.
            raise TypeError(printable(f"{name} has the key {key!r}. Use strings as keys."))
    return {key: _as_json(item, f"{name}[{key!r}]", depth + 1) for key, item in value.items()}


def _has_numbers(value: Any) -> bool:
    """Whether `value` is an array whose values can be listed, unlike a tracer's or a key's."""
    if isinstance(value, jax.Array):
        return not is_traced(value) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return is_array(value) and hasattr(value, "tolist")
