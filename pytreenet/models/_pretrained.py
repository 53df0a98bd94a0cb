"""`from_pretrained`: builds a model from a config, and then loads weights that fit exactly."""

import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from pytreenet import nn
from pytreenet._base import printable
from pytreenet.checkpoint import load_published
from pytreenet.models._hub import ModelFiles, Source

M = TypeVar("M", bound=nn.Module)

# The transformers library may write these options into any config, and none affects the logits.
# They are records, labels, choices of output, and defaults for that library's text generation.
_IRRELEVANT_OPTIONS = """
    _* transformers_version dtype torch_dtype torchscript use_bfloat16 tf_legacy_loss use_cache
    attn_implementation gradient_checkpointing chunk_size_feed_forward initializer_range
    id2label label2id num_labels problem_type loss_type finetuning_task task_specific_params
    tokenizer_class prefix output_* return_dict* *_token_id *_token_ids is_decoder
    tie_encoder_decoder do_sample temperature top_k top_p typical_p max_length min_length
    early_stopping num_beams num_beam_groups num_return_sequences *_penalty *no_repeat_ngram_size
    bad_words_ids remove_invalid_values *suppress_tokens
"""

_MOST_LAYERS = 1000


class Config:
    """A config.json. Each option must be taken, required or ignored, or loading refuses it."""

    def __init__(self, options: dict[str, Any], prefix: str = "") -> None:
        self.options = options
        self.prefix = prefix  # what messages put before an option's name
        self.unread = dict(options)

    def take(self, name: str, default: Any) -> Any:
        """Return an option or its default, and mark the option as read."""
        self.unread.pop(name, None)
        return self.options.get(name, default)

    def take_present(self, *names: str) -> dict[str, Any]:
        """Take each of these options that the config has, to pass on as keyword arguments."""
        return {name: self.take(name, None) for name in names if name in self.options}

    def take_section(self, name: str) -> "Config":
        """Take an option that holds options of its own. It is empty by default."""
        section = self.take(name, None) or {}
        if not isinstance(section, dict):
            raise TypeError(f"{name} must be a JSON object, not {json.dumps(section)}.")
        return Config(section, f"{name}.")

    def limit_layers(self, name: str) -> None:
        """Refuse an absurd number of layers. Building them would take all memory, and hours."""
        count = self.options.get(name)
        if isinstance(count, int) and count > _MOST_LAYERS:
            raise ValueError(f"{name} must be at most {_MOST_LAYERS}, not {count}.")

    def require(self, name: str, *implemented: Any) -> Any:
        """Take an option that must have an `implemented` value. The first value is the default."""
        value = self.take(name, implemented[0])
        if value not in implemented:
            choices = " or ".join(map(json.dumps, implemented))
            raise NotImplementedError(
                f"its config has {self.prefix}{name}: {json.dumps(value)}, and only {choices} is "
                "implemented. Choose a model that has that."
            )
        return value

    def ignore(self, globs: str) -> None:
        """Mark as read every option that matches one of the space-separated `globs`."""
        for name in list(self.unread):
            if any(fnmatchcase(name, glob) for glob in globs.split()):
                del self.unread[name]

    def require_transformers(self, model_type: str, architecture: str) -> None:
        """Insist on a config that transformers wrote for this class, with its layers unchanged."""
        if "model_type" not in self.options:
            raise NotImplementedError(
                f"its config has no model_type. Choose a model saved from {architecture}."
            )
        self.require("model_type", model_type)
        self.require("architectures", [architecture], None)
        self.require("pruned_heads", {}, None)
        self.require("add_cross_attention", False)
        self.require("is_encoder_decoder", False)
        self.ignore(_IRRELEVANT_OPTIONS)

    def refuse_unread(self) -> None:
        unknown = [self.prefix + name for name, value in self.unread.items() if value is not None]
        if unknown:
            raise NotImplementedError(
                f"its config has options that are not implemented: {', '.join(unknown)}. "
                "If they leave the output as it is, remove them in a copy of the folder."
            )


def load(
    cls: type[M],
    source: Source,
    revision: str | None,
    read_arguments: Callable[[Config], dict[str, Any]],
    rename: Callable[[str], str | None] | None = None,
    is_transposed: Callable[[str], Any] | None = None,
) -> M:
    """Construct `cls` from a published config, load its weights, and return it in eval mode.

    `read_arguments` turns the config into the constructor's keyword arguments. `rename` and
    `is_transposed` go to `load_published`.
    """
    files = ModelFiles(source, revision)
    config = Config(files.config())
    failure = f"{cls.__name__} cannot load {files.name}"
    try:
        keywords = read_arguments(config)
        config.refuse_unread()
        model = cls(**keywords)
    except NotImplementedError as error:
        raise NotImplementedError(f"{failure}: {printable(error)}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{failure}: its config has a bad value. {printable(error)}") from error

    return load_published(files.weights(), model, failure, rename, is_transposed).eval()
