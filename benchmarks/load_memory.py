"""Measure the peak memory of `Llama.from_pretrained`, beside the weights' size. Prints Markdown.

Each case runs in a process of its own, after JAX has started. The figure is the rise of Linux's own
high-water mark of resident memory, so no short peak is missed. It counts the pages of a file that
the process has mapped. It leaves out the system's cache of files that were only read.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.__main__ import describe_machine
from benchmarks.timing import print_header, print_row
from pytreenet.models import Llama

DTYPES = "float32", "bfloat16"
MIB = 2**20


def status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def measure(source: str, dtype: str) -> tuple[int, int]:
    """The bytes of the loaded weights, and the most by which loading raised the memory in use."""
    jnp.ones(1).block_until_ready()
    Path("/proc/self/clear_refs").write_text("5")  # This lowers the mark to what is in use now.
    before = status_bytes("VmRSS")
    model = jax.block_until_ready(Llama.from_pretrained(source, dtype=dtype))
    return sum(array.nbytes for array in model.parameters()), status_bytes("VmHWM") - before


def write_harder_files(source: str, root: str) -> dict[str, str]:
    """Write the model in float32 with its head stored apart, as a tied and as an untied model."""
    model = Llama.from_pretrained(source)
    model = model.replace(lm_head=jax.tree.map(jnp.copy, model.lm_head))
    folders = {}
    for name, is_tied in (("float32, untied", False), ("float32, tied head stored twice", True)):
        folder = Path(root, str(is_tied))
        model.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": is_tied}))
        folders[name] = str(folder)
    return folders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    print(describe_machine())
    print_header("file", "loaded as", "weights, MiB", "peak rise, MiB", "ratio")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as root,
        concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        files = {"as published": source} | pool.submit(write_harder_files, source, root).result()
        for name, folder in files.items():
            for dtype in DTYPES:
                size, rise = pool.submit(measure, folder, dtype).result()
                figures = f"{size / MIB:.0f}", f"{rise / MIB:.0f}", f"{rise / size:.2f}"
                print_row(name, dtype, *figures)


if __name__ == "__main__":
    main()
