import gzip
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pytreenet as ptn
from pytreenet import nn


@pytest.fixture(scope="module")
def model():
    return nn.Linear(3, 2).init(0)


@pytest.fixture
def path(tmp_path, model):
    ptn.save(tmp_path / "model.safetensors", model)
    return tmp_path / "model.safetensors"


def refusal(path, like=None, error=ptn.CheckpointError):
    with pytest.raises(error) as caught:
        _ = ptn.load(path, like or nn.Linear(3, 2))
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_a_file_cut_anywhere_is_refused(path):
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        assert "cut short" in refusal(path)


def test_no_flipped_bit_gives_a_wrong_model(path, model):
    data, harmless = path.read_bytes(), set()
    for at in range(len(data)):
        for bit in (1, 4, 128):
            path.write_bytes(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :])
            try:
                loaded = ptn.load(path, model)
            except ptn.CheckpointError as error:
                assert str(path) in str(error)
            else:
                harmless.add(at)
                assert ptn.tree_equal(loaded, model)
    note = data.index(b'"format":"pt"')  # the one entry that is there for other programs
    assert harmless <= set(range(note, note + 13))


def test_an_lfs_pointer_and_other_files_are_named_for_what_they_are(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert "git lfs pull" in refusal(path)
    path.write_text("<!doctype html><title>Not found</title>")
    assert "not a safetensors file" in refusal(path)


def test_a_pickle_is_never_run_and_the_error_says_how_to_convert_it(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "old.pt").write_bytes(pickle.dumps(Touch()))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Touch()))
    for path in (tmp_path / "old.pt", tmp_path / "new.pt", tmp_path):
        assert "weights_only=True" in refusal(path)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(path):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"pytreenet.version": "2"}
    save_file(load_file(path), path, metadata)
    assert "newer pytreenet" in refusal(path)


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "a/../../model.safetensors", "..\\m", None]
)
def test_an_index_cannot_point_outside_its_folder(path, shard):
    index = path.parent / "inner" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(
        json.dumps({"weight_map": dict.fromkeys(["weight", "bias"], shard or str(path))})
    )
    assert "outside its own folder" in refusal(index)


def test_a_broken_index_or_a_missing_file_is_named(path):
    index = path.with_name("x.safetensors.index.json")
    for text, message in [("[", "weight_map"), ('{"weight_map": {"w": 3}}', "weight_map")]:
        index.write_text(text)
        assert message in refusal(index)
    index.write_text('{"weight_map": {"other": "model.safetensors"}}')
    assert "lacks it" in refusal(index)
    assert "Did you mean" in refusal(path.with_name("modle.safetensors"), error=FileNotFoundError)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors is missing"):
        _ = ptn.load(index, nn.Linear(3, 2))


def test_a_wrong_architecture_lists_what_differs(path):
    message = refusal(path, nn.Linear(4, 2, bias=False))
    assert "unexpected: bias" in message and "weight of shape (2, 3)" in message
    assert "rename={'': '0.'}" in refusal(path, nn.Sequential(nn.Linear(3, 2)))


def test_float64_is_not_rounded_without_a_word(path):
    save_file({"weight": np.ones((2, 3)), "bias": np.ones(2)}, path)
    assert "jax_enable_x64" in refusal(path)


def test_what_cannot_be_saved_leaves_the_file_alone(path, model):
    before = path.read_bytes()
    for save, message in [
        (lambda: ptn.save(path, nn.Linear(1, 1)), "init"),
        (lambda: jax.jit(lambda m: ptn.save(path, m))(model), "outside jit"),
        (lambda: ptn.save(path, {"model": model}), "ModuleDict"),
        (lambda: ptn.save(model, path), "path comes first"),
        (lambda: ptn.save(path.parent, model), "is a folder"),
        (lambda: ptn.save(path, model.replace(bias=jnp.zeros(2, jnp.int4))), "int4"),
    ]:
        with pytest.raises((TypeError, RuntimeError, OSError), match=message):
            save()
    assert path.read_bytes() == before


# The kernel stops the write at 100 kB. It kills the process there, or, if the signal is ignored,
# fails the write as a full disk does.
WRITER = """
import resource, signal, sys
import pytreenet as ptn
model = ptn.nn.Linear(300, 300).to_empty()
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
ptn.save(sys.argv[1], model)
"""


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
@pytest.mark.long
def test_a_write_that_dies_midway_leaves_the_previous_file_whole(path, model, handler):
    done = subprocess.run(
        [sys.executable, "-c", WRITER, path, handler], capture_output=True, text=True
    )
    if handler == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert f"Could not write {path}" in done.stderr and os.listdir(path.parent) == [path.name]
    assert ptn.tree_equal(ptn.load(path.parent, nn.Linear(3, 2)), model)


def test_quantised_weights_are_refused_and_cast_takes_the_models_dtypes(path):
    save_file({"weight": np.ones((2, 3), np.int8), "bias": np.ones(2)}, path)
    assert "weight is int8" in refusal(path)
    loaded = ptn.load(path, nn.Linear(3, 2).half(), cast=True)
    assert loaded.weight.dtype == loaded.bias.dtype == jnp.float16


def test_an_empty_selection_does_not_replace_a_good_file(path, model):
    with pytest.raises(ValueError, match="only= is empty"):
        ptn.save(path, model, only=[])
    assert ptn.tree_equal(ptn.load(path, model), model)


def damage(data, rand):
    """`data` cut, extended, or with a run of bytes overwritten, zeroed, removed or repeated."""
    start = rand.randrange(len(data))
    stop = min(start + rand.choice([1, 1, 4, 64]), len(data))
    before, run, after = data[:start], data[start:stop], data[stop:]
    middle = rand.choice([rand.randbytes(len(run)), bytes(len(run)), run[::-1], b"", run * 2])
    return rand.choice([before, data + run, *[before + middle + after] * 6])


def test_random_damage_to_a_trainer_gives_our_error_or_the_same_trainer(path):
    block = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model = nn.Ensemble(nn.Scan(block, 2), 3).to_empty()
    like = ptn.Trainer(model, optax.sgd(0.1, momentum=0.9), loss=nn.functional.mse_loss)
    rand = random.Random(0)
    drawn = {n: np.full(x.shape, rand.random()) for n, x in like.trainable_parameters().items()}
    trainer = like.with_arrays(drawn)
    ptn.save(path, trainer)
    data = path.read_bytes()
    for _ in range(200):
        path.write_bytes(damage(data, rand))
        try:
            loaded = ptn.load(path, like)
        except ptn.CheckpointError as error:
            assert str(path) in str(error)
        else:
            assert ptn.tree_equal(loaded, trainer)


def test_random_damage_to_an_index_gives_our_error_or_the_same_model(path, model):
    index, rand = path.with_name("model.safetensors.index.json"), random.Random(0)
    data = json.dumps({"weight_map": dict.fromkeys(["weight", "bias"], path.name)}).encode()
    for _ in range(300):
        index.write_bytes(damage(data, rand))
        try:
            loaded = ptn.load(index, nn.Linear(3, 2))
        except (ptn.CheckpointError, FileNotFoundError) as error:
            assert index.name in str(error)
        else:
            assert ptn.tree_equal(loaded, model)


def test_a_gzipped_checkpoint_is_told_to_be_unpacked(path):
    path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    assert "gunzip" in refusal(path)
