"""What the machine code is made for, and whether this computer can run any."""

import functools
import importlib.metadata
import importlib.util
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import jax

# `frame.py` describes the call frame of these versions of XLA's foreign function interface.
_KNOWN_VERSIONS = {(0, 3), (0, 4), (0, 5), (0, 6)}

# `pyproject.toml` has the same bound, but installing Numba later can bring in an older llvmlite.
_OLDEST_LLVMLITE = 0, 45


@dataclass(frozen=True)
class Target:
    """A kind of processor, as far as a kernel needs to know it.

    `width` is the number of float32 lanes in a vector, and `registers` the number of vector
    registers. With `checked`, every load and store is tested against its buffer, and memory that
    the kernel has not yet written holds NaN.
    """

    width: int
    registers: int
    checked: bool = False


AVX2 = Target(width=8, registers=16)
AVX512 = Target(width=16, registers=32)


@functools.cache
def obstacle() -> str | None:
    """Why compiled kernels cannot run here, or None if they can."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "they need Linux on an x86-64 processor"
    if not {"avx2", "fma", "f16c"} <= _processor_flags():
        return "they need a processor with AVX2"
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed. Run: pip install llvmlite"
    if _llvmlite_is_too_old():
        return "llvmlite is too old. Run: pip install --upgrade llvmlite"
    if _ffi_version() not in _KNOWN_VERSIONS:
        return f"JAX {jax.__version__} calls them in an unknown way. Upgrade pytreenet"
    return None


def host() -> Target | None:
    """This computer's target, or None if compiled kernels cannot run here."""
    if obstacle():
        return None
    return AVX512 if {"avx512f", "avx512bw", "avx512vl"} <= _processor_flags() else AVX2


def _llvmlite_is_too_old() -> bool:
    try:
        version = importlib.metadata.version("llvmlite")
    except importlib.metadata.PackageNotFoundError:  # An application may bundle llvmlite.
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_LLVMLITE


def _ffi_version() -> tuple[int, ...]:
    """The version of the foreign function interface, from the header that jaxlib ships."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


@functools.cache
def _processor_flags() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    flags = re.search(r"^flags\s*:(.*)", info.read_text(), re.M) if info.exists() else None
    return frozenset(flags[1].split() if flags else ())
