"""Models as safetensors files and Orbax folders. docs/checkpoints.md gives the format.

| file | job |
|---|---|
| `saving`, `loading` | `save` and `load` |
| `metadata` | the notes that a user stores with a model |
| `publishing` | a folder for another library, and whether a model still fits its config |
| `naming` | from a file's names to a model's, for `rename=` |
| `structure` | the stack, buffers and ties that `load` gives a model |
| `statics`, `used_names` | the static values that a file records, such as a number of heads |
| `format` | the manifest and the checksums that we add to a safetensors file |
| `reading`, `writing` | opening a safetensors file or a folder of shards; writing a file |
| `folders` | writing and opening an Orbax folder |
| `paths` | users' paths, and links |
"""

from pytreenet.checkpoint.folders import holds_checkpoint, is_orbax_path, require_usable_path
from pytreenet.checkpoint.format import EXTRA, CheckpointError, encode
from pytreenet.checkpoint.loading import load, load_published, restore
from pytreenet.checkpoint.metadata import read_metadata
from pytreenet.checkpoint.paths import PathLike, as_path, require_no_broken_link
from pytreenet.checkpoint.publishing import misfits, save_published
from pytreenet.checkpoint.reading import opened, read_json, read_shard_index
from pytreenet.checkpoint.saving import save, write_checkpoint
from pytreenet.checkpoint.writing import replacing

__all__ = [
    "EXTRA",
    "CheckpointError",
    "PathLike",
    "as_path",
    "encode",
    "holds_checkpoint",
    "is_orbax_path",
    "load",
    "load_published",
    "misfits",
    "opened",
    "read_json",
    "read_metadata",
    "read_shard_index",
    "replacing",
    "require_no_broken_link",
    "require_usable_path",
    "restore",
    "save",
    "save_published",
    "write_checkpoint",
]
