"""Where a published model's files are: in a folder, or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any

from pytreenet._base import printable
from pytreenet.checkpoint import read_json, read_shard_index, require_no_broken_link

Source = str | os.PathLike[str]

_CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SHARD_NAME = re.compile(r"\w[\w.-]*\.safetensors")
_FETCH_AGAIN = "Fetch it again."

# What to do when the Hub withholds a model, by the client's class of error or else by HTTP status.
_FIXES_BY_ERROR = {
    "GatedRepoError": "It is gated: ask for access on its page, and run `hf auth login`.",
    "DisabledRepoError": "It is disabled: choose another model, or give a folder.",
}
_FIXES_BY_STATUS: dict[int | None, str] = {
    403: "Check what your token may read, or give a folder.",
    429: "Try again later, or give a folder.",
    451: "Choose another model, or give a folder.",
}


class ModelFiles:
    """A model's folder. From the Hub, the weights are fetched only when they are asked for."""

    def __init__(self, source: Source, revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"from_pretrained takes a Hub name or a folder, not {type(source).__name__}."
            )
        self.name = printable(os.fspath(source))  # A name on the Hub is printable as it is.
        self.folder = Path(os.path.expanduser(source))
        require_no_broken_link(self.folder)
        self.remote = not self.folder.exists()
        if self.remote and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(
                f"There is no folder '{self.name}'. Give a folder, or a Hub name as 'owner/model'."
            )
        if self.remote:
            config = self._download(_CONFIG_FILE, revision)
            if config is None:
                raise FileNotFoundError(
                    f"{self.name} has no {_CONFIG_FILE}. Choose a model that does."
                )
            self.folder = config.parent
        elif not self.folder.is_dir():
            raise NotADirectoryError(
                f"{self.name} is a file. "
                f"Give the folder that holds {_CONFIG_FILE} and {_WEIGHTS_FILE}."
            )
        elif revision is not None:
            raise ValueError(f"{self.name} is a folder, which has no revisions. Drop revision=.")

    def config(self) -> dict[str, Any]:
        if not (self.folder / _CONFIG_FILE).is_file():
            require_no_broken_link(self.folder / _CONFIG_FILE)
            raise FileNotFoundError(
                f"{self.name} has no {_CONFIG_FILE}. For weights alone, use ptn.load(path, model)."
            )
        return _read_json_object(self.folder / _CONFIG_FILE)

    def generation_config(self) -> dict[str, Any]:
        """The options with which transformers generates text. Many models have none."""
        if self.remote and not self._is_known_to_lack(GENERATION_FILE):
            self._download(GENERATION_FILE, self.folder.name)
        return read_generation_config(self.folder)

    def _is_known_to_lack(self, file: str) -> bool:
        """Whether the Hub once said that the model has no such file. Offline, it cannot say so."""
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.folder.name)
        return not isinstance(cached, str | None)

    def weights(self) -> Path:
        """Return the folder with the safetensors files, after downloading them if need be."""
        if self.remote:
            self._download_weights()
        choices = [self.folder / _WEIGHTS_FILE, self.folder / _INDEX_FILE]
        if not any(file.is_file() for file in choices):
            for file in choices:
                require_no_broken_link(file)
            raise FileNotFoundError(
                f"{self.name} has no {_WEIGHTS_FILE}, and pickled weights are never read. "
                "Convert them in PyTorch with safetensors.torch.save_model."
            )
        return self.folder

    def _download_weights(self) -> None:
        # The Hub's cache names each folder after its commit. Downloading from that commit keeps the
        # weights consistent with the config.
        commit = self.folder.name
        # Only the Hub could say that a sharded model has no single file, and we may be offline.
        is_sharded = (self.folder / _INDEX_FILE).is_file()
        if is_sharded and not (self.folder / _WEIGHTS_FILE).is_file():
            single_file = None
        else:
            single_file = self._download(_WEIGHTS_FILE, commit)
        if single_file is None and (index := self._download(_INDEX_FILE, commit)):
            for shard in _shard_names(index):
                self._download(shard, commit)

    def _download(self, file: str, revision: str | None) -> Path | None:
        """The cached copy of a file, or None if the model has no such file."""
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError as error:
            raise ImportError(
                f"There is no folder {self.name!r}, and downloading from the Hub needs "
                'huggingface_hub. In a clone of pytreenet, run: pip install ".[hub]"'
            ) from error
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            # The client wraps whatever kept it from the file, even a plain answer from the Hub.
            raise ConnectionError(
                self._refusal(error.__cause__)
                or f"{file} of {self.name} is not in the cache, and the Hub did not serve it. "
                "Check the name and the connection, or give a folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no revision {revision!r}. Give a branch, a tag or a commit."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                self._refusal(error)
                or f"{self.name!r} is neither a folder nor a model on the Hub that you may read. "
                "Check the name. A private model needs `hf auth login`."
            ) from error

    def _refusal(self, error: BaseException | None) -> str | None:
        """A message with the Hub's own reason, if the Hub knows the model and withholds it."""
        status = getattr(getattr(error, "response", None), "status_code", None)
        fix = _FIXES_BY_ERROR.get(type(error).__name__) or _FIXES_BY_STATUS.get(status)
        if fix is None:
            return None
        reason = getattr(error, "server_message", None) or str(error)
        one_line = printable(" ".join(reason.split()))
        return f'The Hub refuses {self.name}: "{one_line}" {fix}'


def read_generation_config(folder: Path, fix: str = _FETCH_AGAIN) -> dict[str, Any]:
    path = folder / GENERATION_FILE
    require_no_broken_link(path)
    return _read_json_object(path, fix) if path.is_file() else {}


def _read_json_object(path: Path, fix: str = _FETCH_AGAIN) -> dict[str, Any]:
    try:
        value = read_json(path)
    except ValueError as error:
        raise ValueError(printable(f"{path} is not valid JSON: {error}. {fix}")) from None
    if not isinstance(value, dict):
        raise ValueError(f"{printable(path)} does not hold a JSON object. {fix}")
    return value


def _shard_names(index: Path) -> list[str]:
    """The files to download. An index from the Hub may name only safetensors files beside it."""
    names = sorted(map(str, read_shard_index(index)))
    for name in names:
        if not _SHARD_NAME.fullmatch(name):
            raise ValueError(
                f"{printable(index)} lists {name!r}, which is not a safetensors file beside it. "
                "Choose another model."
            )
    return names
