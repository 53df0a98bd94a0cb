"""Every test runs on four CPU devices, where an implicit rank promotion is an error.

Most tests compile a program that runs for microseconds, so the rest is about compiling quickly.
"""

import collections
import gc
import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

AS_FOR_USERS = {"parity", "pretrained", "notebooks"}
OPTIMISED = {*AS_FOR_USERS, "kernels", "examples", "test_demo.py"}  # the subject, or long to run


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run every Nth test only")


def pytest_configure(config):
    """JAX 0.10 still has XLA's older loop emitters, which compile in half the time."""
    as_for_users = any(part in arg for part in AS_FOR_USERS for arg in config.args)
    if jax.__version__.startswith("0.10.") and not as_for_users:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a test that is marked `sampled`, `make test` runs every seventh case, from the first.

    The other cases are marked `long`, and five in six of those are marked `exhaustive` as well.
    Seven is prime, so each sample varies every parameter.
    """
    cases_so_far = collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            test = item.nodeid.partition("[")[0]
            place = cases_so_far[test] % 7
            if place != 0:
                item.add_marker("long")
            if place not in (0, 3):
                item.add_marker("exhaustive")
            cases_so_far[test] += 1
    items[:] = items[:: config.getoption("--one-in")]


def pytest_collection_finish():
    """What a test file compiles on import is optimised, and would round unlike a subprocess."""
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(request):
    quick = request.path.relative_to(request.config.rootpath / "tests").parts[0] not in OPTIMISED
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)  # so a subprocess rounds alike
    yield
    gc.collect()
    gc.freeze()  # or every later collection would walk all of JAX's caches


def pytest_runtest_teardown(item, nextitem):
    """Compiled programs would add up to gigabytes, and to Linux's limit on memory mappings."""
    if nextitem and nextitem.path.parent != item.path.parent:
        jax.clear_caches()
        gc.unfreeze()
