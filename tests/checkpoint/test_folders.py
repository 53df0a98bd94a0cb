import asyncio
import gc
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class Odd(ptn.Module):
    def __init__(self, n):
        self.fc = nn.Linear(2, 2).load_state_dict({"weight": [[n, 2], [3, 4]], "bias": [5, n]})
        self.key, self.flag = ptn.Buffer(jax.random.key(n)), jnp.array(n > 1)
        self.named = {"a/b.c": jnp.full(3, n, jnp.bfloat16), "empty": jnp.zeros((0, 2))}


@pytest.fixture(autouse=True)
def collected():
    yield
    gc.collect()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.orbax"


def test_every_kind_of_array_returns_and_a_second_save_replaces_the_first(path):
    for n in (1, 7):
        ptn.save(path, Odd(n))
        assert ptn.tree_equal(ptn.load(path, Odd(0)), Odd(n))
    assert len([*path.iterdir()]) == 1


def test_a_version_1_folder_opens_for_ever(path):
    shutil.copytree(Path(__file__).parent / "data" / "version1.orbax", path)
    assert ptn.tree_equal(ptn.load(path, Odd(0)), Odd(7))


def test_a_save_that_fails_leaves_the_one_before(path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError("No space left on device")

    ptn.save(path, Odd(1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.finalize", full)
        ptn.save(path, Odd(2))
    assert ptn.tree_equal(ptn.load(path, Odd(0)), Odd(1))
    ptn.save(path, Odd(3))
    assert ptn.tree_equal(ptn.load(path, Odd(0)), Odd(3))


def test_a_cut_or_missing_folder_and_a_wrong_model_are_named(path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        _ = ptn.load(path, Odd(0))
    ptn.save(path, nn.Linear(40, 30).init(0))
    with pytest.raises(ptn.CheckpointError, match=r"(?s)my model.*wrong size"):
        _ = ptn.load(path, nn.Linear(3, 30))
    largest = max(
        (each for each in path.rglob("*") if each.is_file()), key=lambda f: f.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(ptn.CheckpointError, match="damaged"):
        _ = ptn.load(path, nn.Linear(40, 30))


@pytest.mark.parametrize("where", [0.1, 0.5, 0.9])
def test_a_flipped_byte_is_noticed(path, where):
    ptn.save(path, nn.Linear(40, 30).init(0))
    largest = max(
        (each for each in path.rglob("*") if each.is_file()), key=lambda f: f.stat().st_size
    )
    data = np.frombuffer(largest.read_bytes(), np.uint8).copy()
    data[int(len(data) * where)] ^= 1
    largest.write_bytes(data.tobytes())
    with pytest.raises(ptn.CheckpointError, match="damaged"):
        _ = ptn.load(path, nn.Linear(40, 30))


@pytest.fixture
def abandoned(monkeypatch):
    """The tasks that were still pending when their event loop closed."""
    tasks, close = [], asyncio.BaseEventLoop.close

    def note_and_close(loop):
        tasks.extend(asyncio.all_tasks(loop))
        close(loop)

    monkeypatch.setattr(asyncio.BaseEventLoop, "close", note_and_close)
    return tasks


@pytest.mark.parametrize("sharded", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_a_failed_load_leaves_no_read_pending(path, monkeypatch, abandoned, sharded):
    """One read fails at once while the others are slow, so that no race decides the result."""
    import tensorstore

    open_array, started = tensorstore.open, []

    async def fail_first(*args, **kwargs):
        started.append(args)
        if len(started) == 1:
            raise ValueError("The first array is unreadable.")
        await asyncio.sleep(0.05)
        return await open_array(*args, **kwargs)

    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).init(0)
    ptn.save(path, model)
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    arrays = {name: a for name, a in model.state_dict().items() if name.endswith(sharded)}
    model = model.with_arrays(jax.device_put(arrays, sharding))

    monkeypatch.setattr(tensorstore, "open", fail_first)
    with pytest.raises(ptn.CheckpointError, match=r"damaged.*first array is unreadable"):
        _ = ptn.load(path, model)
    assert len(started) > 1
    assert abandoned == []


def test_without_orbax_the_error_has_the_install_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="pip install orbax-checkpoint"):
        ptn.save(path, Odd(1))


def test_another_programs_checkpoints_and_a_url_are_left_alone(path, monkeypatch):
    (path / "100" / "state").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="would delete"):
        ptn.save(path, Odd(1))
    monkeypatch.chdir(path)
    with pytest.raises(ValueError, match="URL"):
        ptn.save("scheme://bucket/run.orbax", Odd(1))
    assert [each.name for each in path.iterdir()] == ["100"]
