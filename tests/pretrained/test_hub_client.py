"""The Hub's own client, with a cache that the test fills and answers that never leave Python."""

import json
import pickle

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx
from safetensors.numpy import save_file

import pytreenet as ptn
from pytreenet.models import GPT2

SIZES = {"vocab_size": 5, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}


@pytest.fixture
def answer(monkeypatch, tmp_path):
    """The arguments of the response that every request gets."""
    response = {}
    transport = httpx.MockTransport(lambda request: httpx.Response(**response))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(
            transport=transport, event_hooks={"request": [_http.hf_request_event_hook]}
        )
    )
    yield response
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_a_cached_sharded_model_loads_offline(answer, monkeypatch, tmp_path):
    commit, repository = "c0ffee" + "0" * 34, tmp_path / "models--owner--model"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text(json.dumps(SIZES | {"model_type": "gpt2"}))
    model, files = GPT2(**SIZES).init(0).eval(), {}
    for number, (name, array) in enumerate(model.state_dict().items()):
        files[name] = f"part-{number}.safetensors"
        stored = np.array(array.T if ".c_" in name else array, order="C")
        save_file({name: stored}, snapshot / files[name])
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ptn.tree_equal(GPT2.from_pretrained("owner/model"), model)


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (401, "GatedRepo", "Access to model owner/model is restricted."),
        (403, "GatedRepo", "Your request is awaiting a review from the authors."),
        (401, "", "Access to this resource is disabled."),
        (403, "", "Access to this resource is disabled."),
        (403, "", "Please enable access to public gated repositories in your token settings."),
        (401, "", "Invalid credentials in Authorization header"),
    ],
)
def test_a_withheld_model_gets_the_hubs_own_reason(answer, status, code, reason):
    answer.update(status_code=status, headers={"X-Error-Code": code, "X-Error-Message": reason})
    with pytest.raises(OSError, match=reason) as caught:
        GPT2.from_pretrained("owner/model")
    assert "Check the name" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
