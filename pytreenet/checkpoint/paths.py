"""What a user's path leads to, and why nothing is there."""

import os
from pathlib import Path

from pytreenet._base import printable

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """A user's path argument as a `Path`, with "~" expanded. A URL is refused."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as a str or Path, not {type(path).__name__}.")
    if "://" in os.fspath(path):
        raise ValueError(
            f"{printable(path)} is a URL, and only paths are supported. Mount the storage."
        )
    expanded = Path(os.path.expanduser(path))  # `Path.expanduser` would raise for "~model".
    if ".." in expanded.parts and not os.path.exists(expanded.parent):
        # A save to "new/../model" does not make the folder "new", so a load must not need it.
        return Path(os.path.realpath(expanded))
    return expanded


def target_of(path: Path) -> Path:
    """The absolute path that a save to `path` writes. A link stays, and its target is replaced."""
    target = Path(os.path.realpath(path))
    require_no_broken_link(target)  # Only a link that leads back to itself can be left.
    return target


def require_no_broken_link(path: Path) -> None:
    """Raise if `path`, or a folder on the way to it, is a link that leads nowhere."""
    for link in (path, *path.parents):
        if os.path.islink(link) and not os.path.exists(link):
            raise FileNotFoundError(
                f"{printable(link)} is a broken link to {printable(os.readlink(link))}. "
                "Restore its target, or remove the link."
            )


def folder_instead_of_file(path: Path) -> IsADirectoryError:
    example = path / "model.safetensors"
    return IsADirectoryError(printable(f"{path} is a folder. Name a file: {example}"))
