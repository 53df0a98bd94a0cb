"""Models as safetensors files and Orbax folders. docs/checkpoints.md gives the format.

| file | job |
|---|---|
| `saving`, `loading` | `save` and `load` |
| `naming` | from a file's names to a model's, for `rename=` |
| `format` | the manifest and the checksums that we add to a safetensors file |
| `reading` | opening a safetensors file, or a folder of shards |
| `folders` | writing and opening an Orbax folder |
"""

from pytreenet.checkpoint.folders import holds_checkpoint, is_orbax_path
from pytreenet.checkpoint.format import EXTRA, CheckpointError, PathLike, as_path, encode
from pytreenet.checkpoint.loading import load, load_published, restore
from pytreenet.checkpoint.reading import opened, read_shard_index
from pytreenet.checkpoint.saving import save, write_checkpoint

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
    "opened",
    "read_shard_index",
    "restore",
    "save",
    "write_checkpoint",
]
