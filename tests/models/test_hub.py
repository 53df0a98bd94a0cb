"""Finding a model's files, with a stand-in for the Hub's client that serves a local folder."""

import json
import shutil
import sys
import types

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import pytreenet as ptn
from pytreenet.models import GPT2

SIZES = {"vocab_size": 5, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
CONFIG = SIZES | {"model_type": "gpt2"}


class EntryNotFoundError(Exception): ...


class LocalEntryNotFoundError(EntryNotFoundError): ...


class RepositoryNotFoundError(Exception): ...


class RevisionNotFoundError(Exception): ...


class GatedRepoError(RepositoryNotFoundError): ...


class DisabledRepoError(Exception): ...


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folder "model" as owner/model, and lists the requests."""
    requests, snapshot = [], tmp_path / "cache" / "c0ffee"
    snapshot.mkdir(parents=True)

    def hf_hub_download(name, file, *, revision):
        requests.append((file, revision))
        if name != "owner/model":
            raise LocalEntryNotFoundError if name == "owner/offline" else RepositoryNotFoundError
        if revision not in (None, "v1", "c0ffee"):
            raise RevisionNotFoundError
        if not (tmp_path / "model" / file).exists():
            raise EntryNotFoundError
        return shutil.copy(tmp_path / "model" / file, snapshot)

    errors = types.SimpleNamespace(**{k: v for k, v in globals().items() if k.endswith("Error")})
    client = types.SimpleNamespace(hf_hub_download=hf_hub_download, errors=errors)
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    return requests


@pytest.fixture(scope="module")
def model(scrambled):
    return scrambled(GPT2(**SIZES))


@pytest.fixture(scope="module")
def stored(model):
    state = model.state_dict().items()
    return {k: np.array(np.asarray(v).T if ".c_" in k else v, order="C") for k, v in state}


def test_only_the_config_and_the_safetensors_of_one_commit_are_fetched(hub, publish, model, stored):
    (publish(CONFIG, stored) / "pytorch_model.bin").touch()
    assert ptn.tree_equal(GPT2.from_pretrained("owner/model", revision="v1"), model)
    assert hub == [("config.json", "v1"), ("model.safetensors", "c0ffee")]


def publish_in_shards(publish, stored):
    folder = publish(CONFIG)
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(stored)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        save_file({k: v for k, v in stored.items() if files[k] == file}, folder / file)


def test_shards_are_fetched_through_their_index(hub, publish, model, stored):
    publish_in_shards(publish, stored)
    assert ptn.tree_equal(GPT2.from_pretrained("owner/model"), model)


def test_a_sharded_model_loads_offline_if_all_of_it_is_cached(
    hub, tmp_path, publish, model, stored
):
    def from_cache(name, file, *, revision):
        if not (snapshot / file).exists():
            raise LocalEntryNotFoundError
        return snapshot / file

    snapshot = tmp_path / "cache" / "c0ffee"
    publish_in_shards(publish, stored)
    GPT2.from_pretrained("owner/model")
    sys.modules["huggingface_hub"].hf_hub_download = from_cache
    assert ptn.tree_equal(GPT2.from_pretrained("owner/model"), model)
    (snapshot / "part-1.safetensors").unlink()
    with pytest.raises(ConnectionError, match=r"part-1\.safetensors of owner/model is not in the"):
        GPT2.from_pretrained("owner/model")


def test_a_withheld_model_gets_the_hubs_own_reason(hub):
    def withhold(name, file, *, revision):
        if name == "owner/gated":
            raise GatedRepoError("Your request is\nawaiting review.\x1b[2J")
        raise LocalEntryNotFoundError from DisabledRepoError("Access is disabled.")

    sys.modules["huggingface_hub"].hf_hub_download = withhold
    with pytest.raises(FileNotFoundError, match=r"is awaiting review\.\\x1b.*ask for access"):
        GPT2.from_pretrained("owner/gated")
    with pytest.raises(ConnectionError, match=r"Access is disabled\..*choose another"):
        GPT2.from_pretrained("owner/disabled")


@pytest.mark.parametrize("shard", ["../other.safetensors", "pytorch_model.bin"])
def test_an_index_cannot_have_other_files_fetched(hub, publish, shard):
    index = publish(CONFIG) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"wte.weight": shard}}))
    with pytest.raises(ValueError, match="not a safetensors file beside it"):
        GPT2.from_pretrained("owner/model")
    assert shard not in dict(hub)


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, publish, stored):
    publish({"model_type": "bert"}, stored)
    with pytest.raises(NotImplementedError, match='owner/model: its config has model_type: "bert"'):
        GPT2.from_pretrained("owner/model")
    assert hub == [("config.json", None)]


@pytest.mark.parametrize(
    ("name", "revision", "error", "message"),
    [
        ("owner/model", None, FileNotFoundError, "pickled weights are never read"),
        ("owner/model", "v2", FileNotFoundError, "no revision 'v2'"),
        ("owner/missing", None, FileNotFoundError, "neither a folder nor a model"),
        ("owner/offline", None, ConnectionError, "not in the cache"),
    ],
)
def test_the_hubs_failures_are_explained(hub, publish, name, revision, error, message):
    (publish(CONFIG) / "pytorch_model.bin").touch()
    with pytest.raises(error, match=message):
        GPT2.from_pretrained(name, revision=revision)


def test_a_folder_needs_no_client_and_a_name_says_how_to_get_one(
    monkeypatch, tmp_path, publish, model, stored
):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setenv("HOME", str(tmp_path))
    publish(CONFIG, stored, "mój model")
    assert ptn.tree_equal(GPT2.from_pretrained("~/mój model"), model)
    with pytest.raises(ImportError, match=r'pip install "\.\[hub\]"'):
        GPT2.from_pretrained("owner/model")


def test_loading_draws_nothing_and_widens_to_float32(monkeypatch, publish, stored):
    folder = publish(CONFIG, {name: array.astype("float16") for name, array in stored.items()})
    monkeypatch.delattr(jax.random, "key")
    assert {str(p.dtype) for p in GPT2.from_pretrained(folder).parameters()} == {"float32"}


def test_a_bad_folder_is_explained_without_asking_the_hub(hub, publish, tmp_path):
    folder = publish(CONFIG | {"n_embd": "wide"})
    with pytest.raises(ValueError, match=r"config has a bad value\. n_embd must be an int"):
        GPT2.from_pretrained(folder)
    with pytest.raises(ValueError, match="has no revisions"):
        GPT2.from_pretrained(folder, revision="v1")
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        GPT2.from_pretrained(folder / "config.json")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        GPT2.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        GPT2.from_pretrained(str(tmp_path / "missing"))
    for text, message in (('{"n_embd": 2', "not valid JSON"), ("[]", "not hold a JSON object")):
        (folder / "config.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            GPT2.from_pretrained(folder)
    assert hub == []


def test_a_config_cannot_take_all_memory(publish):
    folder = publish(CONFIG | {"n_layer": 10**9})
    with pytest.raises(ValueError, match="n_layer must be at most 1000"):
        GPT2.from_pretrained(folder)
    with (folder / "config.json").open("wb") as file:
        file.write(b"[" * 10**5)
        file.flush()
        with pytest.raises(ValueError, match="nested too deeply"):
            GPT2.from_pretrained(folder)
        file.truncate(2**30)  # The rest is a hole, which takes no disk.
    with pytest.raises(ValueError, match="over 64 MiB"):
        GPT2.from_pretrained(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_broken_link_in_a_folder_is_named(publish, stored, name):
    folder = publish(CONFIG, stored)
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/deleted")
    with pytest.raises(FileNotFoundError, match=f"{name} is a broken link to ../blobs/deleted"):
        GPT2.from_pretrained(folder)
