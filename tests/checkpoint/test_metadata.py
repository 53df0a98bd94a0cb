"""A user's notes come back as they were saved, and never disturb the model's own."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import pytreenet as ptn
from pytreenet import nn

MODEL = nn.Linear(3, 2).replace(weight=np.ones((2, 3)), bias=np.arange(2.0))


@pytest.mark.parametrize("name", ["net.safetensors", "net.orbax"])
def test_notes_come_back_even_under_our_own_keys(tmp_path, name):
    ours = ["format", "pytreenet.version", "pytreenet.manifest", "arrays", "ties", "metadata"]
    notes = dict.fromkeys(ours, "9") | {"é\n": [1, 2.5, None, {"best": True}], "low": -math.inf}
    ptn.save(tmp_path / name, MODEL, metadata=notes)
    assert ptn.read_metadata(tmp_path / name) == notes
    assert ptn.tree_equal(ptn.load(tmp_path / name, nn.Linear(3, 2)), MODEL)
    ptn.save(tmp_path / name, MODEL)
    assert ptn.read_metadata(tmp_path / name) == {}


def test_arrays_become_numbers_and_the_format_stays_version_1(tmp_path):
    path = tmp_path / "model.safetensors"
    notes = {"loss": jnp.bfloat16(0.5), "step": np.int64(3), "mean": np.ones(2), "size": (4, 5)}
    ptn.save(path, MODEL, metadata=notes)
    assert ptn.read_metadata(tmp_path) == {"loss": 0.5, "step": 3, "mean": [1, 1], "size": [4, 5]}
    with safe_open(path, "numpy") as file:
        assert (file.metadata()["pytreenet.version"], file.metadata()["format"]) == ("1", "pt")


def test_older_files_and_other_programs_files_can_be_asked(tmp_path):
    assert ptn.read_metadata(Path(__file__).parent / "data" / "version1.safetensors") == {}
    save_file({"w": np.ones(2)}, tmp_path / "part.safetensors", {"author": "Ada"})
    index = {"weight_map": {"w": "part.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert ptn.read_metadata(tmp_path / "part.safetensors") == {"author": "Ada"}
    assert ptn.read_metadata(tmp_path) == {"author": "Ada"}


def test_a_changed_note_is_noticed(tmp_path):
    path = tmp_path / "net.safetensors"
    ptn.save(path, MODEL, metadata={"label": "cat"})
    path.write_bytes(path.read_bytes().replace(b"cat", b"dog"))
    with pytest.raises(ptn.CheckpointError, match="does not match its checksum"):
        ptn.read_metadata(path)


def test_what_could_not_come_back_is_refused_and_the_old_file_stays(tmp_path):
    path, loop = tmp_path / "net.safetensors", []
    loop.append(loop)
    ptn.save(path, MODEL, metadata={"a": 1})
    for notes, message in [
        ("text", "must be a dict"),
        ({"labels": {0: "cat"}}, r"metadata\['labels'\] has the key 0"),
        ({"files": [tmp_path]}, r"metadata\['files'\]\[0\] is \w+Path"),
        ({"rng": jax.random.key(0)}, "is key"),
        ({"loop": loop}, "holds itself"),
        ({"text": "x" * 2**24}, "over 16 MiB"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ptn.save(path, MODEL, metadata=notes)
    assert ptn.read_metadata(path) == {"a": 1}
