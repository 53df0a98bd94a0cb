"""A config of transformers can be a field."""

import copy
import pickle

import jax
import transformers

import pytreenet as ptn


class Net(ptn.Module):
    config: object


def test_a_transformers_config_becomes_a_copy_that_reads_the_same():
    config = transformers.CLIPConfig(text_config={"hidden_size": 64})
    model, expected = Net(config), config.to_dict()
    assert model.config.to_json_string() == config.to_json_string()
    for other in (Net(copy.deepcopy(config)), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(other) == jax.tree.structure(model)
    config.text_config.hidden_size = 32
    assert model.config.to_dict() == expected and "CLIPConfig" in repr(model)
    assert jax.jit(lambda model: model.config.text_config.hidden_size)(model) == 64
    assert Net(transformers.GPT2Config(n_embd=24)).config.hidden_size == 24
