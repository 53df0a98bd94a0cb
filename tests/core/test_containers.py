import copy
import dataclasses
import pickle
import subprocess
import sys
import typing

import cloudpickle
import jax
import jax.numpy as jnp
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn


class Holder(ptn.Module):
    value: object


class Pair(typing.NamedTuple):
    left: object
    right: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Mutable:
    x: jax.Array


def test_a_list_is_ordinary_python_inside_init():
    class Stack(ptn.Module):
        def __init__(self):
            self.layers = alias = []
            self.register_buffer("seen", jnp.zeros(()))
            self.layers.append(nn.Linear(1, 2))
            alias += [jnp.tanh, nn.Linear(2, 3)]
            self.groups = {"a": []}
            self.groups["a"].append(nn.Linear(1, 1, bias=False))

    model = Stack().init(0)
    assert model.layers[1] is jnp.tanh and len(model.layers) == 3
    assert [name for name in model.state_dict() if "weight" in name] == [
        "layers.0.weight",
        "layers.2.weight",
        "groups.a.0.weight",
    ]


def test_containers_are_stored_immutably():
    layers = [nn.Linear(1, 1)]
    model = Holder({"layers": layers})
    layers.clear()
    assert len(model.value["layers"]) == 1
    for change in (
        lambda: model.value["layers"].append(1),
        lambda: model.value["layers"].__setitem__(0, 1),
        lambda: model.value.update(x=1),
        lambda: model.value.pop("layers"),
    ):
        with pytest.raises(dataclasses.FrozenInstanceError):
            change()


def test_a_dict_keeps_its_order_under_jit():
    def run(model, x):
        for layer in model.value.values():
            x = layer(x)
        return x

    for double in (lambda x: 2 * x, nn.Linear(1, 1, False).load_state_dict({"weight": [[2]]})):
        model = Holder({"b": lambda x: x + 1, "a": double})
        assert run(model, jnp.ones(1)) == jax.jit(run)(model, jnp.ones(1)) == 4


def test_dict_keys_may_be_numbers_dotted_or_named_like_methods():
    model = Holder({1: jnp.ones(1), "a.b": jnp.ones(2), "train": nn.Linear(1, 1).init(0)})
    model = model.with_arrays({"value.1": jnp.zeros(1), "value.a.b": jnp.zeros(2)}).eval()
    assert model.value[1] == 0 and model.get_parameter("value.a.b").sum() == 0
    assert not model.value["train"].training


def test_colliding_names_are_an_error_and_not_a_lost_array():
    with pytest.raises(ValueError, match=r"value\.a\.b"):
        Holder({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}}).state_dict()


def test_tuples_and_foreign_pytrees_read_back_as_themselves():
    model = Holder((Pair(nn.Linear(1, 2), "tag"), jnp.ones(1))).init(0)
    for each in (model, jax.jit(lambda m: m)(model)):
        assert type(each.value) is tuple and type(each.value[0]) is Pair
        assert each.value[0].right == "tag" and each.value[0].left.weight.shape == (2, 1)
    assert [name for name, _ in model.named_modules()] == ["", "value.0.left"]
    assert len(jax.tree.leaves(model)) == 3


def test_an_optax_state_survives_as_a_field():
    params, tx = {"w": jnp.ones(2)}, optax.adam(0.1)
    state = Holder(tx.init(params)).value
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))


def test_changing_a_foreign_pytree_never_changes_the_model_or_passes_silently():
    class Owner(Holder):
        @ptn.stateful
        def bump(self):
            self.value.x += 1

    model = Owner(Mutable(jnp.zeros(())))
    model.value.x = 5
    assert model.value.x == 0
    with pytest.raises(RuntimeError, match="value was changed in place"):
        model = model.bump()


def test_containers_change_inside_a_stateful_body():
    class Memory(ptn.Module):
        def __init__(self):
            self.recent = ptn.Buffer([jnp.array(1.0), jnp.array(2.0)])
            self.named = {"total": jnp.array(0.0)}
            self.cache = [None, None]
            self.pair = (jnp.array(1.0), jnp.array(2.0))

        @ptn.stateful(jit=True)
        def push(self, x):
            self.named["total"] += self.recent.pop(0)
            self.recent.append(x)
            self.cache[1] = x
            self.pair = self.pair[::-1]

    first = Memory()
    model = first.push(3.0).push(4.0).push(5.0)
    assert list(model.recent) == [4, 5] and model.named["total"] == 6
    assert list(model.cache) == [None, 5] and model.pair == (2, 1)
    assert list(dict(model.named_buffers())) == ["recent.0", "recent.1"]
    assert list(first.recent) == [1, 2]


def test_a_slice_within_a_call_holds_the_same_layers():
    class Sliced(Holder):
        def forward(self, x):
            return self.value[1:](x)

    model = Sliced(nn.Sequential(nn.Identity(), nn.BatchNorm1d(1))).init(0)
    model, _ = model.step(jnp.array([[1.0], [3.0]]))
    assert model.value[1].running_mean == pytest.approx(0.2)


def test_twelve_items_return_to_their_own_indices():
    state = Holder([jnp.array(float(i)) for i in range(12)]).state_dict()
    model = Holder([jnp.zeros(())] * 12).load_state_dict(dict(sorted(state.items())))
    assert list(model.value) == list(range(12))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_have_the_same_structure_and_values(clone):
    layers = nn.Sequential(nn.Dense(2, "relu"), jnp.tanh, nn.Linear(2, 2), nn.Linear(2, 2))
    model = Holder(Pair(layers.tie("3", "2"), {"sizes": [1, 2]}))
    assert jax.tree.structure(clone(model)) == jax.tree.structure(model)
    built = model.value.left.init(0, jnp.ones(3))
    assert ptn.tree_equal(clone(model).value.left.init(0, jnp.ones(3)), built)
    assert ptn.tree_equal(clone(built), built)


@pytest.mark.long
def test_cloudpickle_carries_a_local_class_to_another_process():
    class Local(ptn.Module):
        scale: jax.Array
        power: int = 1

        def __post_init__(self):
            self.f = lambda x: x + 1

        def forward(self, x):
            return self.f(self.scale * x**self.power)

    model = Local(2.0, 3)
    assert ptn.tree_equal(pickle.loads(cloudpickle.dumps(model)), model)
    script = (
        "import jax, pickle, sys; m = pickle.load(sys.stdin.buffer); run = jax.jit(lambda m: m(2));"
        "print(run(m), run(type(m)(1.0)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=cloudpickle.dumps(model), capture_output=True
    )
    assert done.stdout.split() == [b"17.0", b"3.0"], done.stderr.decode()


def test_old_instances_outlive_a_class_defined_again():
    def define(factor):
        class Cell(ptn.Module):
            w: jax.Array

            def forward(self):
                return factor * self.w

        return Cell

    old, new = define(2)(1.0), define(3)(1.0)
    assert [jax.jit(lambda m: m())(model) for model in (old, new)] == [2, 3]
