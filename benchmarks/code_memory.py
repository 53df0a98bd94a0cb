"""The memory that compiled kernels keep for the life of a process, beside XLA's own programs.

Lowering a function compiles its kernels and leaves XLA's compiler idle. So what lowering has added
to the process, once JAX's caches are cleared, belongs to the kernels. This needs Linux.
"""

import ctypes
import gc
import itertools
import os
import re
import sys
from pathlib import Path

import jax

from benchmarks.kernels import ROLES, Conv
from benchmarks.sweep import shapes
from benchmarks.timing import print_header, print_row
from pytreenet.kernels.llvm.target import obstacle

# These shapes come before the first reading, which then includes LLVM itself and its runtime.
WARM_UP = 30

# The number of programs that XLA compiles, for comparison.
PROGRAMS = 30


def usage() -> tuple[float, int]:
    """The resident KiB, without what the allocator has kept for reuse, and the memory mappings."""
    jax.clear_caches()
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return pages * os.sysconf("SC_PAGESIZE") / 1024, mappings


def lowered(conv: Conv, role: str) -> jax.stages.Lowered:
    """A program with one of a convolution's three maps."""
    pair = conv.pair()
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in (pair.x, pair.our_w))

    def one_map(x, w, y):
        out, pull_back = jax.vjp(pair.ours, x, w)
        return (out, *pull_back(y))[ROLES.index(role)]

    return jax.jit(one_map).lower(x, w, jax.eval_shape(pair.ours, x, w))


def print_growth(what: str, count: int, before: tuple[float, int]) -> None:
    kib, mappings = (now - then for now, then in zip(usage(), before, strict=True))
    each = f"{kib / count:.0f}", f"{mappings / count:.1f}"
    print_row(f"{count:,} {what}", f"{kib / 1024:.1f}", *each)


def main(count: int, seed: int) -> None:
    if obstacle():
        sys.exit(f"Compiled kernels cannot run here: {obstacle()}.")
    cases = zip(shapes(seed), itertools.cycle(ROLES))
    print("Convolutions of random shapes: a forward pass or one gradient of each.")
    print_header("growth for", "resident MiB", "KiB each", "mappings each")

    start = usage()
    for case in itertools.islice(cases, WARM_UP):
        lowered(*case)
    before = usage()
    print_row(f"LLVM and {WARM_UP} first kernels", f"{(before[0] - start[0]) / 1024:.1f}", "-", "-")

    measured, names = list(itertools.islice(cases, count)), set()
    for done, case in enumerate(measured, 1):
        names.update(re.findall(r"@pytreenet_\w+", lowered(*case).as_text()))
        if done in (count // 10, count // 2, count):
            print_growth("more kernels", len(names), before)

    lowered(*measured[0]).compile()  # start XLA's compiler
    before = usage()
    programs = [lowered(*case).compile() for case in measured[:PROGRAMS]]
    print_growth("of XLA's programs that call them", len(programs), before)
