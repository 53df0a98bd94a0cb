"""Fixtures that pick the back end for a test."""

from dataclasses import replace

import pytest

from pytreenet import kernels
from pytreenet.kernels.backends import use_target
from pytreenet.kernels.llvm.target import AVX2, AVX512, host, obstacle


@pytest.fixture
def compiled():
    """The compiled kernels as users get them. Gives their target."""
    if obstacle():
        pytest.skip(f"Compiled kernels cannot run here: {obstacle()}.")
    with kernels.use_backend("llvm"):
        yield host()


@pytest.fixture(params=[AVX2, AVX512], ids=["8 lanes", "16 lanes"])
def checked(request, compiled):
    """The compiled kernels at each vector width, with every access checked. Gives their target."""
    target = replace(request.param, checked=True)
    with use_target(target):
        yield target


@pytest.fixture
def jax_backend():
    """JAX's own operations, as other platforms get them."""
    with kernels.use_backend("jax"):
        yield


@pytest.fixture(params=["llvm", "jax"])
def backend(request):
    """Each back end in turn. Gives its name."""
    request.getfixturevalue("compiled" if request.param == "llvm" else "jax_backend")
    return request.param
