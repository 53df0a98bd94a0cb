"""Choosing the back end, falling back to JAX's, and compiled kernels under JAX's own options."""

import contextlib
import functools
import importlib.metadata
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from pytreenet import kernels, nn
from pytreenet.kernels.llvm import frame, target

pytestmark = pytest.mark.sampled

X = np.random.default_rng(0).standard_normal((8, 3, 12, 10), "f")


@functools.cache
def network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 6 * 5, 100),
    ).init(0)


@pytest.fixture(autouse=True)
def network_made_outside_any_trace():
    network()


def loss(model, x):
    return jnp.sin(model.step(x)[1]).mean()


def value_and_gradients(x):
    value, gradients = jax.value_and_grad(loss, (0, 1), allow_int=True)(network(), x)
    return value, [leaf for leaf in jax.tree.leaves(gradients) if leaf.dtype == jnp.float32]


def in_jax(function, *arguments):
    with kernels.use_backend("jax"):
        return jax.jit(function)(*arguments)


def assert_close(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == e.dtype
        np.testing.assert_allclose(a, e, rtol=0, atol=1e-4 * np.abs(e).max())


def has_kernels(function, *arguments):
    return "@pytreenet_" in jax.jit(function).lower(*arguments).as_text()


def test_compiled_kernels_are_the_default_where_they_can_run(compiled):
    with kernels.use_backend(None):
        assert kernels.backend() == "llvm"
        assert has_kernels(value_and_gradients, X)


def test_a_choice_is_undone_at_the_end_of_its_block_even_by_an_error(compiled):
    with contextlib.suppress(KeyError), kernels.use_backend("jax"):
        with kernels.use_backend("llvm"):
            inner = kernels.backend()
        outer = kernels.backend()
        raise KeyError
    assert (inner, outer, kernels.backend()) == ("llvm", "jax", "llvm")


def test_a_choice_stays_in_its_thread(compiled):
    def look():
        return kernels.backend(), has_kernels(loss, network(), X)

    with kernels.use_backend("jax"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(look).result() == ("llvm", True)
        assert look() == ("jax", False)


def test_a_jitted_function_is_traced_once_for_each_back_end(compiled):
    traces = []

    @jax.jit
    def function(x):
        traces.append(kernels.backend())
        return network()[0](x)

    for name in ("llvm", "jax", "llvm", "jax"):
        with kernels.use_backend(name):
            function(X)
            assert ("@pytreenet_" in function.lower(X).as_text()) == (name == "llvm")
    assert traces == ["llvm", "jax"]


def test_gradients_keep_a_choice_made_inside_the_function(compiled):
    def function(x):
        with kernels.use_backend("jax"):
            return loss(network(), x)

    assert not has_kernels(jax.grad(function), X)


@pytest.mark.parametrize("name", ["LLVM", "xla", True, ["jax"]])
def test_an_unknown_back_end_is_an_error_that_lists_the_known(name):
    message = re.escape(f"'llvm', 'jax' or None, got {name!r}")
    with pytest.raises(ValueError, match=message), kernels.use_backend(name):
        pass


@pytest.fixture
def elsewhere(compiled, monkeypatch):
    """A `monkeypatch` whose changes decide whether kernels can run."""
    target.obstacle.cache_clear()
    yield monkeypatch
    target.obstacle.cache_clear()


def assert_falls_back(reason, length):
    """JAX remembers what it has traced, so each call needs an input `length` of its own."""
    layer = nn.Conv1d(1, 1, 1).init(0)
    x = np.arange(length, dtype="f").reshape(1, 1, -1)
    with kernels.use_backend(None):
        assert kernels.backend() == "jax"
        assert not has_kernels(layer.__call__, x)
        assert_close(layer(x), x * layer.weight.item() + layer.bias.item())
    with pytest.raises(RuntimeError, match=reason), kernels.use_backend("llvm"):
        pass


@pytest.mark.parametrize(("version", "length"), [((0, 99), 1009), ((1, 3), 1013), (None, 1019)])
def test_an_unknown_ffi_version_gets_the_jax_back_end(elsewhere, tmp_path, version, length):
    if version:
        header = tmp_path / "xla/ffi/api/c_api.h"
        header.parent.mkdir(parents=True)
        text = "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n"
        header.write_text(text.format(*version))
    elsewhere.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    assert_falls_back("unknown way. Upgrade pytreenet", length)


def test_an_old_llvmlite_gets_the_jax_back_end(elsewhere):
    version = importlib.metadata.version
    elsewhere.setattr(
        importlib.metadata,
        "version",
        lambda name: "0.43.0" if name == "llvmlite" else version(name),
    )
    assert_falls_back("pip install --upgrade llvmlite", 1021)


def test_another_processor_gets_the_jax_back_end(elsewhere):
    elsewhere.setattr(platform, "machine", lambda: "aarch64")
    assert_falls_back("x86-64", 1031)


WITHOUT_LLVMLITE = """
import sys
import pytreenet
from pytreenet import *
from pytreenet import kernels, nn
assert "llvmlite" not in sys.modules

sys.modules["llvmlite"] = None  # to Python, it is now not installed
import numpy as np
layer, x = nn.Conv1d(1, 1, 2, bias=False).init(0), np.arange(9, dtype="f")
expected = np.correlate(x, layer.weight[0, 0])
np.testing.assert_allclose(layer(x[None, None])[0, 0], expected, atol=1e-5)
print(kernels.backend())
with kernels.use_backend("llvm"):
    pass
"""


def test_llvmlite_is_not_imported_with_the_package_and_may_be_missing(compiled):
    done = subprocess.run([sys.executable, "-c", WITHOUT_LLVMLITE], capture_output=True, text=True)
    assert done.stdout == "jax\n", done.stderr
    assert "RuntimeError" in done.stderr and "Run: pip install llvmlite" in done.stderr


def test_the_frame_names_the_functions_that_xlas_header_has_in_those_places(compiled):
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    table = re.findall(r"^ +_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header, re.M)
    fields = frame.Api.create_error, frame.Api.destroy_error, frame.Api.schedule
    found = [table[(field.offset - fields[0].offset) // field.size] for field in fields]
    assert found == ["Error_Create", "Error_Destroy", "ThreadPool_Schedule"]


OPTIONS = {
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
    "enable_x64": lambda: jax.enable_x64(True),
    "checking_leaks": jax.checking_leaks,
    "default_device": lambda: jax.default_device(jax.devices()[-1]),
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_of_jax_changes_no_result(compiled, option):
    expected = in_jax(value_and_gradients, X)
    with OPTIONS[option]():
        actual = jax.jit(value_and_gradients)(X)
    assert_close(actual, expected)


def test_debug_nans_finds_a_nan_that_a_kernel_makes(compiled):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        network()[0](np.full_like(X, np.inf))


def test_checkify_passes_good_data_and_reports_a_failed_check(compiled):
    def function(x):
        results = value_and_gradients(x)
        checkify.check(jnp.isfinite(results[0]), "The loss is not finite.")
        return results

    checked = jax.jit(checkify.checkify(function, checkify.all_checks))
    error, actual = checked(X)
    assert error.get() is None
    assert_close(actual, in_jax(value_and_gradients, X))
    assert checked(X * np.nan)[0].get() is not None


def test_linearize_and_its_transpose_match_the_jax_back_end(compiled):
    def derivatives(x):
        y, linear = jax.linearize(lambda x: loss(network(), x), x)
        return y, linear(jnp.cos(x)), jax.linear_transpose(linear, x)(y)

    assert_close(jax.jit(derivatives)(X), in_jax(derivatives, X))


def test_a_hessian_matches_the_jax_back_end(compiled):
    def of_gains(gains):
        return loss(network(), X * gains.reshape(1, 3, 1, 1))

    hessian, gains = jax.hessian(of_gains), jnp.arange(1.0, 4)
    assert_close(jax.jit(hessian)(gains), in_jax(hessian, gains))
