"""A config object in a field becomes a read-only copy that reads as the original does."""

import argparse
import collections
import copy
import dataclasses
import pickle
import types
import typing

import jax
import jax.numpy as jnp
import pytest

import pytreenet as ptn


class Net(ptn.Module):
    def __init__(self, config):
        self.config = config
        self.w = jnp.ones(2)


@dataclasses.dataclass
class Data:
    scale: int
    inner: object


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int
    inner: object


class AttributeDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Plain:
    def __init__(self, scale):
        self.scale = scale


KINDS = [Data, Slotted, argparse.Namespace, types.SimpleNamespace, AttributeDict, OwnDict, Mirrored]
each_kind = pytest.mark.parametrize("kind", KINDS)


def nested(kind, scale=2):
    return kind(scale=scale, inner=kind(scale=5, inner=[1, {"act": jax.nn.softplus}]))


def alike(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second)


@each_kind
def test_a_config_reads_the_same_and_later_edits_do_not_reach_it(kind):
    config = nested(kind)
    model = Net(config)
    assert isinstance(model.config, kind) and model.config == config == model.config
    config.scale, config.inner.scale = 3, 6
    config.inner.inner[1]["act"] = None
    kept = model.config
    assert (kept.scale, kept.inner.scale) == (2, 5)
    assert kept.inner.inner == [1, {"act": jax.nn.softplus}]
    assert not alike(model, Net(config)) and "scale" in repr(model)


@each_kind
def test_the_copy_refuses_edits_and_a_deep_copy_of_it_takes_them(kind):
    config = Net(nested(kind)).config
    edits = [lambda: setattr(config, "scale", 3), lambda: delattr(config.inner, "scale")]
    edits.append(lambda: config.inner.inner.append(1))
    if isinstance(config, dict):
        edits += [lambda: config.update(scale=3), lambda: config.__setitem__("scale", 3)]
    for edit in edits:
        with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
            edit()
    editable = copy.deepcopy(config)
    editable.inner.scale = 6
    editable.inner.inner.append(1)
    assert type(editable) is type(copy.copy(config)) is kind and config.inner.scale == 5


@each_kind
def test_models_of_equal_configs_stack(kind):
    first = Net(nested(kind))
    unpickled = pickle.loads(pickle.dumps(first))
    models = [first, Net(nested(kind)), Net(first.config), copy.deepcopy(first), unpickled]
    assert ptn.stack(models).w.shape == (5, 2) and unpickled.config.inner.scale == 5
    with pytest.raises(ValueError, match="config is"):
        ptn.stack([first, Net(nested(kind, scale=2.0))])


def test_a_sweep_over_one_config_runs_each_value():
    config, run = Data(0, None), jax.jit(lambda model: model.config.scale)
    models = []
    for config.scale in (2, 3):
        models.append(Net(config))
    assert [run(model) for model in models] == [2, 3]


def test_the_functions_of_dataclasses_take_the_copy():
    config = Net(Data(2, Slotted(3, [4]))).config
    assert dataclasses.asdict(config) == {"scale": 2, "inner": {"scale": 3, "inner": [4]}}
    assert dataclasses.replace(config, scale=7) == Data(7, Slotted(3, [4]))
    assert repr(config) == "Data(scale=2, inner=Slotted(scale=3, inner=[4]))"


def test_a_constructor_may_still_edit_its_config():
    class Completes(ptn.Module):
        config: Data

        def __post_init__(self):
            self.config.inner = 2 * self.config.scale

    assert Completes(Data(2, None)).config.inner == 4


def test_cycles_plain_objects_and_defaults_inside_a_config():
    config = types.SimpleNamespace(plain=Plain(2), sizes=collections.defaultdict(int, a=1))
    config.plain.parent = config
    model = Net(config)
    config.plain.scale = 3
    for kept in (model.config, pickle.loads(pickle.dumps(model)).config):
        assert kept.plain.scale == 2 and kept.plain.parent is kept
        assert (kept.sizes["a"], kept.sizes["b"], len(kept.sizes)) == (1, 0, 1)


def test_the_configs_class_is_not_told_of_a_subclass():
    @dataclasses.dataclass
    class Registered:
        known: typing.ClassVar = []

        def __init_subclass__(cls):
            cls.known.append(cls)

    assert isinstance(Net(Registered()).config, Registered) and Registered.known == []


def test_what_cannot_be_copied_or_would_hide_an_array_is_refused():
    with pytest.raises(TypeError, match=r"Net\.config is static.*bytearray"):
        Net(Data(1, bytearray(1)))
    with pytest.raises(TypeError, match=r"Net\.config is a static Data that holds float32\[2\]"):
        Net(Data(1, jnp.ones(2)))
