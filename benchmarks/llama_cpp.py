"""Running llama.cpp's own benchmarks on the weights of one of our Llamas."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np

from pytreenet.models import Llama

# Q8_0 has a scale for every 32 weights, and also rounds each layer's input to 8 bits.
TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "int8": gguf.GGMLQuantizationType.Q8_0,
}


def write_gguf(path: Path, model: Llama, tokenizer, weights: str) -> None:
    """Write a float32 model, which has SmolLM2's tokenizer, with its matrices of this type."""
    attention, writer = model.layers[0].self_attn, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(model.max_position_embeddings)
    writer.add_embedding_length(model.embed_tokens.embedding_dim)
    writer.add_feed_forward_length(model.layers[0].mlp.up_proj.out_features)
    writer.add_block_count(len(model.layers))
    writer.add_head_count(attention.num_heads)
    writer.add_head_count_kv(attention.num_key_value_heads)
    writer.add_layer_norm_rms_eps(model.norm.eps)
    writer.add_rope_freq_base(attention.rotary_emb.base)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(model.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    for name, parameter in model.named_parameters():  # This lists a tied head only once.
        array = np.asarray(parameter)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, where we pair the two halves of a head.
            halves = array.reshape(-1, 2, attention.rotary_emb.head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        kind = TYPES[weights if array.ndim == 2 else "float32"]
        stored_name = names.get_name(f"model.{name}", try_suffixes=[".weight"])
        writer.add_tensor(stored_name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def greedy_text(programs: Path, file: Path, prompt: str, new: int) -> str:
    """The prompt and what follows it."""
    return _run(programs / "llama-simple", "-m", file, "-n", new, prompt).strip()


def tokens_a_second(programs: Path, file: Path, batch: int, prompt: int, new: int) -> float:
    """The rate of the prompt if it is the longer, or else of the new tokens. llama.cpp times it.

    Of its two kinds of attention, the faster counts.
    """
    common = ["-m", file, "-t", len(os.sched_getaffinity(0))]
    if batch == 1:
        sizes = ["-p", prompt, "-n", 0] if prompt > new else ["-p", 0, "-n", new]
        report = _run(
            programs / "llama-bench", *common, *sizes, "-r", 1, "-fa", "0,1", "-o", "json"
        )
        return max(row["avg_ts"] for row in json.loads(report))
    sizes = ["-c", 2048, "-npp", prompt, "-ntg", new, "-npl", batch, "--output-format", "jsonl"]
    rates = []
    for attention in ("off", "on"):
        report = _run(programs / "llama-batched-bench", *common, *sizes, "-fa", attention)
        rates.append(json.loads(report[report.index("{") : report.rindex("}") + 1])["speed_tg"])
    return max(rates)


def _run(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout
