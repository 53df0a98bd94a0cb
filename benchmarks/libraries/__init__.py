"""Each workload in each library, written the fastest way that the library documents.

Importing this package imports neither JAX nor PyTorch. To profile a step in your own process:

    from benchmarks.libraries import make_runner

    runner = make_runner("pytreenet", "lenet")
    runner.step()
"""

import importlib
import importlib.util
from dataclasses import dataclass

from benchmarks.libraries.runner import Runner
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Library:
    """One way of running the workloads."""

    package: str  # what must be installed
    module: str  # a module of this package
    function: str = "runner"  # that module's function from a workload to a `Runner`
    dense_only: bool = False  # it shows the cost of a call, which only dense networks reveal
    by_default: bool = True


LIBRARIES = {
    "pytreenet": Library("pytreenet", "with_pytreenet"),
    "pytreenet-jax": Library("pytreenet", "with_pytreenet", "jax_backend_runner", by_default=False),
    "flax": Library("flax", "with_flax"),
    "equinox": Library("equinox", "with_equinox"),
    "torch": Library("torch", "with_torch"),
    "torch.compile": Library("torch", "with_torch", "compiled_runner"),
    "dicts": Library("jax", "with_dicts", dense_only=True),
    "nnx.jit": Library("flax", "with_flax", "nnx_jit_runner", dense_only=True),
}


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(LIBRARIES[library].package) is not None


def can_run(library: str, workload: str) -> bool:
    return WORKLOADS[workload].is_dense or not LIBRARIES[library].dense_only


def make_runner(library: str, workload: str) -> Runner:
    """Build a workload in this process. The names are keys of `LIBRARIES` and `WORKLOADS`."""
    entry = LIBRARIES[library]
    module = importlib.import_module(f"benchmarks.libraries.{entry.module}")
    return getattr(module, entry.function)(WORKLOADS[workload])
