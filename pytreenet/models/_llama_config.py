"""The arguments of `Llama`, from the config.json that transformers 4 or 5 writes."""

from typing import Any

from pytreenet.models._pretrained import Config, reachable

# `pretraining_tp` only cuts a product into slices. The others are notes of the programs that
# trained or converted a model, which transformers does not read either.
_IRRELEVANT_OPTIONS = """
    pretraining_tp is_llama_config max_sequence_length transformers.js_config unsloth_*
"""


def arguments_from_config(config: Config) -> dict[str, Any]:
    config.require_transformers("llama", "LlamaForCausalLM")
    config.require("hidden_act", "silu", "swish")
    config.require("rope_interleaved", False, None)
    config.require("partial_rotary_factor", 1.0, None)
    config.ignore(_IRRELEVANT_OPTIONS)
    config.limit_layers("num_hidden_layers")
    arguments = config.take_present(
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "max_position_embeddings",
        "rms_norm_eps",
        "attention_bias",
        "mlp_bias",
        "tie_word_embeddings",
    )
    end = config.take("eos_token_id", 2)
    return {
        **arguments,
        **_rotary_arguments(config),
        "attention_dropout": config.take("attention_dropout", None) or 0.0,
        "eos_token_id": reachable(end, arguments.get("vocab_size", 32000)),
    }


def _rotary_arguments(config: Config) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling`. Version 5 has both in one section, `rope_parameters`.

    Where a config has both forms, the same one wins here as in transformers 5.
    """
    older, newer = config.take_section("rope_scaling"), config.take_section("rope_parameters")
    section = older if older.options else newer
    base = section.take("rope_theta", config.take("rope_theta", 10000.0))
    section.require("partial_rotary_factor", 1.0, None)

    name_of_kind = "rope_type" if "rope_type" in section.options else "type"
    kind = section.require(name_of_kind, "default", "linear", "llama3")
    section.ignore("type")  # This older name often stays beside the new one.
    scaling = None if kind == "default" else {"rope_type": kind, **section.take_present("factor")}
    if scaling is not None and kind == "llama3":
        scaling |= section.take_present("low_freq_factor", "high_freq_factor")
        original = "original_max_position_embeddings"
        scaling[original] = section.take(original, config.take("max_position_embeddings", 2048))
    section.refuse_unread()
    return {"rope_theta": base, "rope_scaling": scaling}
