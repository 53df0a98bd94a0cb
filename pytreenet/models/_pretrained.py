"""`from_pretrained` and `save_pretrained`.

Loading builds a model from a config, and then loads weights that fit exactly. Saving reads a config
off the model's layers, and checks that loading would build the same model from it.
"""

import inspect
import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from pytreenet import nn
from pytreenet._base import printable, warn_user
from pytreenet.checkpoint import as_path, load_published, misfits, save_published
from pytreenet.extend import check_floating_dtype, check_int, require_initialised, stack_axes
from pytreenet.models._hub import GENERATION_FILE, ModelFiles, Source, read_generation_config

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

# These options of generation_config.json change even greedy text, unless they have these values.
_NEUTRAL_GENERATION_OPTIONS = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}

_MOST_LAYERS = 1000
_MOST_MISFITS = 4
_HARMLESS_OVERRIDES = ("build", "extra_repr", "train", "generate", "save_pretrained")

_HOW_TO_SAVE = (
    "Use ptn.save, which takes any model. Or undo the change, as nn.utils.merge_lora does for "
    "adapters and nn.utils.remove_parametrizations for a parametrised layer."
)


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
    *,
    dtype: Any = None,
    has_generation_config: bool = False,
) -> M:
    """Construct `cls` from a published config, load its weights, and return it in eval mode.

    `read_arguments` turns the config into the constructor's keyword arguments. `rename` and
    `is_transposed` go to `load_published`. The weights take `dtype` as they are read. With
    `has_generation_config`, the end tokens of generation_config.json replace the config's.
    """
    dtype = None if dtype is None else check_floating_dtype(dtype, "dtype")
    files = ModelFiles(source, revision)
    options = files.config()
    generation = files.generation_config() if has_generation_config else {}
    if generation.get("eos_token_id") is not None:
        options["eos_token_id"] = generation["eos_token_id"]
    _warn_of_other_greedy_text(generation, files.name)
    config = Config(options)
    failure = f"{cls.__name__} cannot load {files.name}"
    try:
        keywords = read_arguments(config)
        config.refuse_unread()
        model = cls(**keywords)
    except NotImplementedError as error:
        raise NotImplementedError(f"{failure}: {printable(error)}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{failure}: its config has a bad value. {printable(error)}") from error

    if dtype is not None:
        model = model.to(dtype)
    return load_published(files.weights(), model, failure, rename, is_transposed).eval()


def _warn_of_other_greedy_text(generation: dict[str, Any], model_name: str) -> None:
    names = [
        name
        for name, neutral in _NEUTRAL_GENERATION_OPTIONS.items()
        if generation.get(name) not in (None, neutral)
    ]
    if names:
        warn_user(
            f"The {GENERATION_FILE} of {model_name} sets {', '.join(names)}. generate takes no "
            "defaults from that file, so its text will differ from that of transformers. A "
            "repetition_penalty can be passed to it."
        )


def save(
    model: nn.Module,
    cls: type[nn.Module],
    folder: Source,
    config_of: Callable[[Any], dict[str, Any]],
    read_arguments: Callable[[Config], dict[str, Any]],
    rename: Callable[[str], str | None] = str,
    is_transposed: Callable[[str], Any] | None = None,
    *,
    has_generation_config: bool = False,
) -> None:
    """Write `model`, which is an instance of `cls`, as another library's config and weights.

    `config_of` reads the config off the model, and `read_arguments` is that of `load`. `rename`
    and `is_transposed` go to `save_published`. With `has_generation_config`, the end tokens also go
    into generation_config.json, where they would otherwise lose to those of an older file.
    """
    require_initialised(model)
    failure = f"This {type(model).__name__} no longer fits the config that save_pretrained writes"
    if stack_axes(model):
        raise ValueError(f"{failure}: it is a stack of models. Save one of ptn.unstack(model).")
    try:
        config = config_of(model)
        expected = cls(**read_arguments(Config(config)))
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{failure}: {printable(error)} {_HOW_TO_SAVE}") from error
    if causes := misfits(model, expected, _is_same_layer):
        more = f"; and {len(causes) - _MOST_MISFITS} more" if causes[_MOST_MISFITS:] else ""
        shown = printable("; ".join(causes[:_MOST_MISFITS]))
        raise ValueError(f"{failure}: {shown}{more}. {_HOW_TO_SAVE}")
    configs = {"config.json": config}
    if has_generation_config:
        older = read_generation_config(as_path(folder), "Mend it or delete it, and save again.")
        configs[GENERATION_FILE] = older | {"eos_token_id": config["eos_token_id"]}
    save_published(folder, model, configs, rename, is_transposed)


def _is_same_layer(layer: Any, expected: Any) -> bool:
    """Whether the class of `layer` computes what that of `expected` does, in eval mode."""
    if type(expected) is nn.Dropout:
        return type(layer) in (nn.Dropout, nn.Identity)
    if type(layer) is nn.Dense:
        return type(expected) is nn.Linear and layer.activation is None
    # A subclass may add methods, and construct or print itself in its own way.
    plain = type(expected)
    return isinstance(layer, plain) and all(
        getattr(type(layer), name) is method
        for name, method in inspect.getmembers(plain, inspect.isfunction)
        if not name.startswith("__") and name not in _HARMLESS_OVERRIDES
    )


def layer_at(model: nn.Module, path: str, cls: type[M]) -> M:
    """The layer from which a config reads a size, which must still be of the class `cls`."""
    layer = model.get_submodule(path)
    if not isinstance(layer, cls):
        raise TypeError(f"{path} is a {type(layer).__name__}, and must be a {cls.__name__}.")
    return layer


def reachable(end: Any, vocab_size: Any) -> Any:
    """The end token, or those of a list, that the model can emit.

    A config with a smaller vocabulary often keeps the end token of the original model.
    """
    if isinstance(end, list):
        return [token for token in end if reachable(token, vocab_size) is not None]
    return None if isinstance(end, int) and end >= check_int(vocab_size, "vocab_size") else end


def dropout_rate(layer: nn.Module) -> float:
    return float(getattr(layer, "p", 0.0))


def dtype_name(model: nn.Module) -> str:
    """The dtype in which transformers should load the model. A mixture needs float32."""
    names = {array.dtype.name for array in model.parameters()}
    return names.pop() if len(names) == 1 else "float32"
