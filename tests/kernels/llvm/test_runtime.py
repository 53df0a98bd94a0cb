"""Compiled kernels among cores, threads, devices, signals and processes, and on huge arrays.

This file is also the script of the processes that its tests start.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import itertools
import json
import mmap
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

from pytreenet import kernels, nn
from pytreenet.kernels.llvm import machine
from pytreenet.kernels.llvm.launch import launch
from pytreenet.kernels.llvm.target import host, obstacle
from pytreenet.nn import functional as F

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(bool(obstacle()), reason=f"No compiled kernels: {obstacle()}."),
]

# The images are large enough that the kernels ask for several threads.
X = np.random.default_rng(0).standard_normal((16, 3, 32, 28), "f")
PATIENCE = 200  # seconds, after which a thread or a process has hung


@functools.cache
def network():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Flatten(),
        nn.Linear(32 * 16 * 14, 20),
    ).init(0)


def descend(model, x):
    """The model after one step of gradient descent, and the loss before it."""

    def loss(model):
        _, logits = model.step(x)
        return F.cross_entropy(logits, jnp.arange(len(x)) % 20)

    def moved(leaf, change):
        return leaf if change.dtype == jax.dtypes.float0 else leaf - 0.01 * change

    value, gradient = jax.value_and_grad(loss, allow_int=True)(model)
    return jax.tree.map(moved, model, gradient), value


step = jax.jit(descend)


def train(steps, step=step):
    model = jax.tree.map(jnp.copy, network())
    for _ in range(steps):
        model, _ = step(model, X)
    return model


def bits(tree):
    arrays = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return hashlib.sha256(b"".join(arrays)).hexdigest()


def kernels_in(lowered):
    return set(re.findall(r"@(pytreenet_\w+)", lowered.as_text()))


def assert_as_in_jax(actual, x):
    with kernels.use_backend("jax"):
        expected = step(network(), x)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5)


def test_a_step_runs_on_kernels_and_has_the_same_bits_at_every_run():
    assert len(kernels_in(step.lower(network(), X))) >= 8
    assert_as_in_jax(step(network(), X), X)
    assert len({bits(step(network(), X)) for _ in range(30)}) == 1


def test_kernels_made_for_many_cores_give_the_same_bits(monkeypatch):
    usual = step.lower(network(), X)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(67))
    many = jax.jit(lambda *args: descend(*args)).lower(network(), X)
    assert kernels_in(many) != kernels_in(usual)
    assert bits(many.compile()(network(), X)) == bits(step(network(), X))


def counting_runs(p, x):
    """Each task of three phases adds 1 to its own element of x."""
    y = p.output(x.shape, reuse=x)
    for tasks in (3, x.size, 10):
        with p.tasks(tasks, cycles=10**7) as (task,):
            y.store(task, y.load(task, 1) + 1.0, 1)


@pytest.mark.parametrize("cores", [7, 2])
def test_each_task_runs_once_however_the_threads_share_them(checked, monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    run = jax.jit(lambda x: launch(counting_runs, checked, x)[0])
    for _ in range(50):
        assert run(np.zeros(1003, "f")).tolist() == [3] * 3 + [2] * 7 + [1] * 993


def test_donated_buffers_give_the_same_bits():
    donating = jax.jit(descend, donate_argnums=0)
    model = train(0)
    donating(model, X)
    assert model[0].weight.is_deleted()
    assert bits(train(3, donating)) == bits(train(3))


def doubled_in_place(p, x):
    y = p.output(x.shape, reuse=x)
    with p.tasks(1, cycles=0):
        for at, count in p.blocks(x.size, p.width):
            y.store(at, 2 * x.load(at, count), count)


def test_a_kernel_overwrites_only_an_argument_that_was_donated():
    def double(x):
        return launch(doubled_in_place, host(), x)[0]

    x, expected = jnp.arange(50.0), np.arange(50)
    np.testing.assert_array_equal(jax.jit(double)(x), 2 * expected)
    np.testing.assert_array_equal(x, expected)
    both = jax.jit(lambda x: double(x) + x, donate_argnums=0)
    np.testing.assert_array_equal(both(x), 3 * expected)


def at_once(function, arguments):
    """`function` of each argument, in threads that start together and switch often."""
    barrier, interval = threading.Barrier(len(arguments)), sys.getswitchinterval()

    def run(argument):
        barrier.wait()
        return jax.block_until_ready(function(argument))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(arguments)) as pool:
            return list(pool.map(run, arguments, timeout=PATIENCE))
    finally:
        sys.setswitchinterval(interval)


def test_threads_compile_and_run_at_once():
    model = network()

    def work(batch):
        own_step = jax.jit(lambda *args: descend(*args))
        return [own_step(model, X[:batch]) for _ in range(10)]

    first, second, other = at_once(work, [15, 15, 16])
    assert len({bits(result) for result in first + second}) == 1
    assert {bits(result) for result in other} == {bits(step(model, X))}
    assert_as_in_jax(first[0], X[:15])


def test_threads_compile_one_kernel_for_different_numbers_of_members():
    double = jax.vmap(lambda x: launch(doubled_in_place, host(), x)[0])
    arrays = [X[:members, 0, 0] for members in range(1, 17)]
    for x, y in zip(arrays, at_once(double, arrays), strict=True):
        np.testing.assert_array_equal(y, 2 * x)


def test_a_kernel_is_compiled_once_whatever_was_compiled_before():
    def names(members):
        double = jax.vmap(lambda x: launch(doubled_in_place, host(), x))
        return kernels_in(jax.jit(double).lower(X[:members, 0]))

    first, other, again = names(2), names(3), names(2)
    assert first == again != other


def test_devices_run_their_own_steps_at_once():
    devices = jax.devices()[:3]
    arguments = [jax.device_put((network(), X), device) for device in devices]
    results = [step(*each) for _ in range(10) for each in arguments]
    assert [loss.device for _, loss in results] == devices * 10
    assert {bits(result) for result in results} == {bits(step(network(), X))}


@pytest.mark.parametrize("way", ["shard_map", "pmap"])
def test_every_device_of_one_program_runs_kernels(way):
    count, model = jax.device_count(), network()
    batches = np.stack([np.roll(X, shift, 0) for shift in range(count)])
    if way == "pmap":
        mapped = jax.pmap(descend, in_axes=(None, 0))
    else:
        mesh = jax.sharding.Mesh(jax.devices(), "data")

        def one(model, x):
            own = jax.lax.pcast(model, "data", to="varying")
            return jax.tree.map(lambda leaf: leaf[None], descend(own, x[0]))

        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
        mapped = jax.jit(jax.shard_map(one, mesh=mesh, **specs))
    lowered = mapped.lower(model, batches)
    assert len(kernels_in(lowered)) >= 8
    compiled = lowered.compile()
    results = jax.device_get([compiled(model, batches) for _ in range(5)])
    assert len({bits(result) for result in results}) == 1
    for device, x in enumerate(batches):
        assert_as_in_jax(jax.tree.map(lambda leaf, at=device: leaf[at], results[0]), x)


# What follows runs in processes of its own.


def in_a_process(function, *arguments, cores=None):
    """Run a function of this file in a new process, on the first few cores, and give its result."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    program = (
        f"import os, runpy; os.sched_setaffinity(0, {allowed}); "
        f"runpy.run_path({__file__!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", program, function.__name__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def train_with_a_cache(folder, history):
    """`history` says whether the process has lowered the same kernels for another program."""
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model, events = network(), []
    if history == "some":
        jax.jit(jax.vmap(model[0])).lower(np.stack([X, X]))
        jax.jit(model[0]).lower(X)
    lowered = step.lower(model, X)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    compiled = lowered.compile()
    was_hit = "/jax/compilation_cache/cache_hits" in events
    return {"hit": was_hit, "bits": bits(train(3, compiled))}


@pytest.fixture(scope="module")
def three_runs(tmp_path_factory):
    """Processes that share a persistent cache: two on two cores, and then one on a single core."""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("This needs two cores.")
    folder = tmp_path_factory.mktemp("cache")
    runs = ("none", 2), ("some", 2), ("none", 1)
    return [in_a_process(train_with_a_cache, folder, past, cores=cores) for past, cores in runs]


def test_the_persistent_cache_serves_another_process(three_runs):
    first, second, _ = three_runs
    assert not first["hit"] and second["hit"]
    assert second["bits"] == first["bits"]


def test_one_core_gets_a_program_of_its_own_with_the_same_bits(three_runs):
    first, _, single = three_runs
    assert not single["hit"]
    assert single["bits"] == first["bits"]


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupted(function, call):
    """Whether Ctrl-C stopped `function`, when pressed at its call to LLVM with this number."""
    from llvmlite.binding import ffi

    calls = itertools.count()
    callbacks = lambda: None, lambda: next(calls) == call and press_ctrl_c()
    ffi.register_lock_callback(*callbacks)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        ffi.unregister_lock_callback(*callbacks)
    return False


def survive_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    model = network()
    stopped = [interrupted(lambda: step(model, X), call) for call in (5, 40)]

    # Now at each call that compiling a kernel makes, until the compilation ends before the press.
    for call in itertools.count():
        x = np.arange(call + 1, dtype="f")
        double = functools.partial(launch, doubled_in_place, host(), x)
        was_stopped = interrupted(double, call)
        np.testing.assert_array_equal(at_once(lambda f: f(), [double])[0][0], 2 * x)
        if not was_stopped:
            break

    state = jax.block_until_ready(train(2)), 2
    for delay in (0.011, 0.023, 0.037):
        timer = threading.Timer(delay, press_ctrl_c)
        with contextlib.suppress(KeyboardInterrupt):
            timer.start()
            # Python drops an interrupt that lands in a finaliser, so this loop must have an end.
            for _ in range(300):
                state = step(state[0], X)[0], state[1] + 1
            timer.join()
    trained, steps = state
    return {"stopped": stopped, "calls": call, "steps": steps, "bits": bits(trained)}


def test_a_process_goes_on_after_ctrl_c_in_a_compilation_and_in_a_loop_of_steps():
    found = in_a_process(survive_ctrl_c)
    assert found["stopped"] == [True, True] and found["calls"] > 10
    assert found["steps"] < 900
    assert found["bits"] == bits(train(found["steps"]))


def fork_and_leave_in_mid_step():
    """A child, like a data loader's worker, must leave JAX alone. The parent goes on using it."""
    before = bits(train(1))
    pending = train(3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        total = pool.apply(sum, ([1, 2, 3],))
    jax.block_until_ready(launch(doubled_in_place, host(), X))  # a new kernel
    found = {"total": total, "before": before, "during": bits(pending), "after": bits(train(1))}
    train(30)  # nothing waits for the last of these steps
    return found


def test_a_process_can_fork_and_can_exit_while_kernels_run():
    found = in_a_process(fork_and_leave_in_mid_step)
    one, three = bits(train(1)), bits(train(3))
    assert found == {"total": 6, "before": one, "during": three, "after": one}


def run_after_a_reload():
    """IPython reloads a module whose file has changed, as in an upgrade."""
    double = jax.jit(lambda x: launch(doubled_in_place, host(), x)[0])
    x = np.arange(3, dtype="f")
    jax.block_until_ready(double(x))
    importlib.reload(machine)
    gc.collect()
    return double(x).tolist()


def test_machine_code_outlives_a_reload_of_the_compiler():
    assert in_a_process(run_after_a_reload) == [0, 2, 4]


def load_executables(path):
    layer, saved, found = network()[0], pickle.loads(Path(path).read_bytes()), {}

    def run(name):
        return bits(serialize_executable.deserialize_and_load(*saved[name])(layer, X))

    found["jax"] = run("jax")
    try:
        run("llvm")
    except jax.errors.JaxRuntimeError as error:
        found["error"] = str(error)
    jax.jit(lambda layer, x: layer(x)).lower(layer, X)
    return found | {"llvm": run("llvm")}


def test_a_serialised_executable_needs_its_function_lowered_or_the_jax_back_end(tmp_path):
    layer, saved, expected = network()[0], {}, {}
    for name in ("llvm", "jax"):
        with kernels.use_backend(name):
            compiled = jax.jit(lambda layer, x: layer(x)).lower(layer, X).compile()
        saved[name] = serialize_executable.serialize(compiled)
        expected[name] = bits(compiled(layer, X))
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))
    found = in_a_process(load_executables, tmp_path / "saved")
    assert "pytreenet_" in found.pop("error")
    assert found == expected


# Offsets past 2**31 elements and 2**32 bytes. The arrays take next to no real memory.

MAP_NORESERVE = 0x4000  # Python 3.13 is the first to name it


def huge(shape, last):
    """Zeros that end with `last`. Linux gives them memory only where they are written."""
    assert np.prod(shape) - last.size >= 2**31
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    pages = mmap.mmap(-1, int(np.prod(shape)) * 4, flags)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # which are far quicker to read
    array = np.frombuffer(pages, "f").reshape(shape)
    array[-len(last) :] = last
    return jax.dlpack.from_dlpack(array, copy=False)


def without_a_copy(function, *arguments):
    lowered = jax.jit(function).lower(*arguments)
    compiled = lowered.compile()
    assert kernels_in(lowered) and compiled.memory_analysis().temp_size_in_bytes < 2**28
    return jax.device_get(compiled(*arguments))


def far_copy(p, x, *, size):
    """Copy the ends of x's last row to the end of a huge result, by both kinds of offset."""
    y = p.output((size,), "float16")
    with p.tasks(2, cycles=0) as (task,):
        y.store(task * (size - 1), x.load(task * (x.size - 1), 1), 1)
        with p.when(task > 0):
            y.store(size - 4, x.load(x.size - 4, 3), 3)


def test_a_kernel_reads_and_writes_past_32_bits(checked):
    size, last = 2**31 + 32, np.arange(1, 5, dtype="f")
    # Checked mode would fill the whole result with NaN, so it gets a short one.
    for target, length in ((host(), size), (checked, 8)):

        def ends(x, target=target, length=length):
            return launch(far_copy, target, x, size=length)[0][-4:]

        np.testing.assert_array_equal(jax.jit(ends)(huge((size,), last)), last)


def test_members_start_past_32_bits(checked):
    last = np.arange(2**20, dtype="f").reshape(1, -1) % 100
    ends = jax.vmap(lambda x: launch(far_copy, checked, x, size=5)[0])
    y = without_a_copy(ends, huge((2**11 + 1, 2**20), last))
    np.testing.assert_array_equal(y[-1], last[0, [0, -4, -3, -2, -1]])
    assert not y[:-1].any()


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(32, 5, 2, stride=16, bias=False),
        nn.Conv2d(32, 32, 2, stride=32, groups=32, bias=False),
        nn.MaxPool2d(2, stride=32),
    ],
    ids=["convolution", "depthwise", "pool"],
)
def test_a_layer_finds_the_last_image_of_a_huge_batch(layer):
    layer, last = layer.init(0), np.random.default_rng(0).standard_normal((1, 128, 128, 32), "f")

    def output_and_gradient(layer, x):
        y, pull_back = jax.vjp(lambda layer: layer(jnp.moveaxis(x, -1, 1)), layer)
        return y, jax.tree.leaves(pull_back(y))

    y, gradient = without_a_copy(output_and_gradient, layer, huge((4097, *last.shape[1:]), last))
    with kernels.use_backend("jax"):
        expected_y, expected_gradient = output_and_gradient(layer, last)
    assert not y[:-1].any()
    np.testing.assert_allclose(y[-1:], expected_y, atol=1e-4)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3)


def test_a_dense_layer_finds_the_last_row_of_a_huge_batch():
    layer = nn.Linear(2**12, 1, bias=False).init(0)
    last = np.random.default_rng(0).standard_normal((1, 2**12), "f")
    y = without_a_copy(layer.__call__, huge((2**19 + 1, 2**12), last))
    np.testing.assert_allclose(y[-1:], last @ np.asarray(layer.weight).T, atol=1e-4)
    assert not y[:-1].any()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
