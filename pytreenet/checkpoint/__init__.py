"""Models as safetensors files and Orbax folders. docs/checkpoints.md gives the format."""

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
