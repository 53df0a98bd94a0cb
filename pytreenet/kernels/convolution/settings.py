"""What the user has asked of the convolutions that are being traced."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import jax

from pytreenet.kernels.backends import current_target, matmul_precision
from pytreenet.kernels.convolution.registry import Name
from pytreenet.kernels.llvm.target import Target

# This value is part of the key of every jit cache, so a function is traced again when it changes.
_override = jax.make_user_context(None)


@dataclass(frozen=True)
class Settings:
    """The context in which a convolution was traced. Its derivatives inherit it."""

    override: Name | None
    precision: str | None
    target: Target | None

    @classmethod
    def current(cls) -> "Settings":
        return cls(_override.value, matmul_precision(), current_target())


@contextlib.contextmanager
def use_conv_algorithm(name: Name | None) -> Iterator[None]:
    """Compute convolutions and their gradients with one algorithm, wherever it applies.

    Where it does not (`"winograd"` with a dilation, say), the automatic choice stands;
    `conv_algorithms` tells which. `None` restores the automatic choice. The setting belongs to the
    thread, and a jitted function is traced again for each value.
    """
    if name is not None and name not in get_args(Name):
        raise ValueError(f"Expected one of {get_args(Name)} or None, got {name!r}.")
    with _override(name):
        yield
