"""The start of a benchmark in which pytreenet and transformers share one process."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterable

import jax
import numpy as np
import torch
import transformers

from benchmarks.__main__ import KEEP_HEAP


def make_parser(name: str, description: str, workloads: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--only", nargs="+", choices=list(workloads), default=list(workloads))
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds (default 5)")
    parser.add_argument(
        "--no-compile", action="store_true", help="skip torch.compile, which needs a C++ compiler"
    )
    return parser


def start(units: str, is_inference: bool) -> None:
    """Run this program again with glibc keeping its heap, if need be, and print the versions."""
    settings = dict(KEEP_HEAP)
    if is_inference:
        settings["TORCHINDUCTOR_FREEZING"] = "1"  # The weights are constants to torch.compile.
    if any(name not in os.environ for name in settings):
        command = [sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.call(command, env=settings | dict(os.environ)))

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"jax {jax.__version__}, torch {torch.__version__} on {torch.get_num_threads()} threads,")
    print(f"transformers {transformers.__version__}. {units}")


def generating(name: str, ids: np.ndarray, new: int, compiled: bool) -> Callable[[], np.ndarray]:
    """A call of transformers' greedy `generate`, which gives the new tokens, all of them."""
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    if compiled:
        peer.generation_config.cache_implementation = "static"
        peer.forward = torch.compile(peer.forward, dynamic=False)
    inputs = torch.tensor(ids)
    options = {"attention_mask": torch.ones_like(inputs), "do_sample": False}
    return lambda: peer.generate(inputs, max_new_tokens=new, **options)[:, -new:].numpy()
