"""Which back end computes: the compiled kernels of `llvm/`, or JAX's own operations.

The back end is decided twice. While a function is traced, `current_target` heeds the user's choice.
When the function is lowered, `may_compile` checks that its program can call a compiled kernel.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import jax

from pytreenet.kernels.llvm.target import Target, host, obstacle

Backend = Literal["llvm", "jax"]

# The user's choice is None, "jax" or a `Target`, and `export` sets "portable". The choice is part
# of the key of every jit cache.
_chosen = jax.make_user_context(None)


def backend() -> Backend:
    """`"llvm"` where compiled kernels are on, and otherwise `"jax"`.

    They are on by default for the CPU on x86-64 Linux. Even then, float64, exported programs and
    programs that XLA splits over several devices use the JAX back end.

    >>> with ptn.kernels.use_backend("jax"):
    ...     ptn.kernels.backend()
    'jax'
    """
    return "jax" if current_target() is None else "llvm"


@contextlib.contextmanager
def use_backend(name: Backend | None) -> Iterator[None]:
    """Compute with one back end: `"llvm"` for compiled kernels, or `"jax"` for JAX's operations.

    `None` restores the default. The setting belongs to the thread, and a jitted function is traced
    again for each value. Asking for `"llvm"` where it cannot run is an error that says why.
    """
    if name not in ("llvm", "jax", None):
        raise ValueError(f"Expected 'llvm', 'jax' or None, got {name!r}.")
    if name == "llvm" and obstacle():
        raise RuntimeError(f"Compiled kernels cannot run here: {obstacle()}.")
    with _chosen(host() if name == "llvm" else name):
        yield


@contextlib.contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Compile for another vector width, or in checked mode. This is for tests and benchmarks."""
    with _chosen(target):
        yield


@contextlib.contextmanager
def use_portable() -> Iterator[None]:
    """Trace for a file that runs elsewhere: with none of our primitives, and no tuning for XLA."""
    with _chosen("portable"):
        yield


def is_portable() -> bool:
    """Whether `use_portable` holds."""
    return bool(_chosen.value == "portable")


def current_target() -> Target | None:
    """What to compile the kernels that are being traced for, or None for the JAX back end."""
    chosen = _chosen.value
    if chosen is None:
        return host() if jax.default_backend() == "cpu" else None
    return chosen if isinstance(chosen, Target) else None


def matmul_precision() -> str | None:
    """The value of `jax.default_matmul_precision` here.

    JAX runs a derivative's rule or a lowering rule later, perhaps after the user's `with` block has
    ended. So a rule that multiplies matrices must be handed the value from the time of the call.
    """
    precision: str | None = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return precision


def jax_is_asked_for() -> bool:
    """Whether `use_backend("jax")` or `use_portable` holds. Each rules out cuDNN's attention."""
    return _chosen.value in ("jax", "portable")


def may_compile(context: Any) -> bool:
    """Whether the CPU program that a lowering rule's `context` belongs to may call a kernel.

    An exported program must run without this library. And XLA cannot split a kernel over devices:
    it would gather a sharded batch. Inside `shard_map`, each device has its own part already.
    """
    module = context.module_context
    if module.lowering_parameters.for_export:
        return False
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) == 1
