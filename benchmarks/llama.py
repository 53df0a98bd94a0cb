"""SmolLM2's tokens a second, beside transformers, llama.cpp and the memory. Prints Markdown."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from benchmarks import beside_torch, llama_cpp
from benchmarks.bandwidth import bandwidth_meters
from benchmarks.timing import print_header, print_row, seconds
from pytreenet import nn
from pytreenet.models import Llama

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each has a title, and the sizes of the batch, of each prompt and of each reply.
WORKLOADS = {
    "decode": ("64 new tokens, batch 1", 1, 1, 64),
    "batch": ("64 new tokens, batch 8", 8, 1, 64),
    "prompt": ("a prompt of 512 tokens", 1, 512, 1),
}


def our_models() -> dict[str, Llama]:
    """With no end token, so that every library makes every token."""
    wide, narrow = (
        Llama.from_pretrained(NAME, dtype=dtype).replace(eos_token_id=None)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    return {"float32": wide, "bfloat16": narrow, "int8": nn.utils.quantize(wide)}


def write_for_llama_cpp(programs: Path, folder: Path, model: Llama) -> None:
    """Write a file for each type of weights, and check that llama.cpp reads our model from it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    for weights in llama_cpp.TYPES:
        llama_cpp.write_gguf(folder / weights, model, tokenizer, weights)
    prompt = "The three largest cities of France are"
    ours = prompt + tokenizer.decode(model.generate(tokenizer.encode(prompt), 12).tolist())
    theirs = llama_cpp.greedy_text(programs, folder / "float32", prompt, 12)
    if theirs != ours.strip():
        raise SystemExit(f"llama.cpp wrote {theirs!r}, and pytreenet {ours!r}.")


def measure(
    models: dict[str, Llama], sizes: list[int], options: argparse.Namespace, folder: Path
) -> dict[str, float]:
    """Each library's median tokens a second, in turns, and as "memory" the bytes a second."""
    batch, prompt, new = sizes
    ids = np.random.default_rng(0).integers(100, 40_000, (batch, prompt))
    calls = {
        weights: lambda model=model: np.asarray(model.generate(ids, new))
        for weights, model in models.items()
    }
    calls["eager"] = beside_torch.generating(NAME, ids, new, compiled=False)
    if not options.no_compile:
        calls["compiled"] = beside_torch.generating(NAME, ids, new, compiled=True)
    results = {key: call() for key, call in calls.items()}
    for key in calls.keys() - models.keys():
        if not np.array_equal(results[key], results["float32"]):
            raise SystemExit(f"{key} transformers and pytreenet give different tokens.")

    tokens = batch * max(prompt, new)
    meters = {key: lambda call=call: tokens / seconds(call) for key, call in calls.items()}
    readers = bandwidth_meters()
    meters = readers | meters
    for weights in models if options.llama_cpp else ():
        arguments = options.llama_cpp, folder / weights, *sizes
        meters[f"llama.cpp {weights}"] = functools.partial(llama_cpp.tokens_a_second, *arguments)
    for call in calls.values():  # The heap is still growing in this second untimed call.
        call()
    rounds = [{key: meter() for key, meter in meters.items()} for _ in range(options.rounds)]
    rates = {key: statistics.median(each[key] for each in rounds) for key in meters}
    return rates | {"memory": max(rates[key] for key in readers)}


def print_table(
    title: str, models: dict[str, Llama], rates: dict[str, float], passes: float
) -> None:
    """`passes` is how often a token takes a pass over the weights, or 0 for a prompt."""
    print(f"\n{title}. The memory gave {rates['memory'] / 1e9:.1f} GB/s.")
    peers = "transformers", "`torch.compile`", "llama.cpp"
    print_header(
        "weights",
        "pytreenet",
        *peers,
        "over the better transformers",
        "over our float32",
        "share of bandwidth",
    )
    best_peer = max(rates["eager"], rates.get("compiled", 0))
    for weights, model in models.items():
        rate, size = rates[weights], sum(array.nbytes for array in jax.tree.leaves(model))
        keys = ["eager", "compiled"] if weights == "float32" else [None, None]
        others = [f"{rates[k]:.1f}" if k in rates else "" for k in (*keys, f"llama.cpp {weights}")]
        share = f"{rate * passes * size / rates['memory']:.0%}" if passes else ""
        ratios = f"{rate / best_peer:.2f}x", f"{rate / rates['float32']:.2f}x"
        print_row(weights, f"{rate:.1f}", *others, *ratios, share)


def main() -> None:
    parser = beside_torch.make_parser("llama", __doc__, WORKLOADS)
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama.cpp's programs")
    options = parser.parse_args()
    beside_torch.start("Tokens a second.", is_inference=True)
    models = our_models()
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        if options.llama_cpp:
            write_for_llama_cpp(options.llama_cpp, Path(name), models["float32"])
        for title, batch, prompt, new in (WORKLOADS[each] for each in options.only):
            torch.compiler.reset()
            rates = measure(models, [batch, prompt, new], options, Path(name))
            print_table(title, models, rates, 1 / batch if new > prompt else 0)


if __name__ == "__main__":
    main()
