"""A model that is built after a value has changed never runs the code that was compiled before."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import pickle
import random
import string
import sys
import threading
import types
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class Holds(ptn.Module):
    function: object

    def forward(self):
        return self.function()


def alike(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second)


def counting_jit(function=lambda model: model()):
    traces = []
    return jax.jit(lambda model: (traces.append(1), function(model))[1]), traces


# A link holds a value in a place that can change. It gives a function that reads the place, and one
# that writes it.


def attribute_of(make):
    def link(value):
        holder = make()
        holder.value = value
        return lambda: holder.value, functools.partial(setattr, holder, "value")

    return link


def passed_whole(make):
    """The reader shows no attribute's name, so all of the holder must be compared."""

    def link(value):
        holder = make()
        holder.value = value
        read = functools.partial(operator.attrgetter("value"), holder)
        return read, functools.partial(setattr, holder, "value")

    return link


def item_of(make):
    def link(value):
        holder = make(value)
        return lambda: holder[0], functools.partial(operator.setitem, holder, 0)

    return link


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = None


class Plain:
    def get(self):
        return self.value


def in_a_base_class(value):
    base = type("Base", (), {"value": value})
    instance = type("Derived", (base, Plain), {})()
    return instance.get, functools.partial(setattr, base, "value")


def behind_a_property(value):
    scope = {"VALUE": value}
    instance = type("Lazy", (), {"value": property(eval("lambda self: VALUE", scope))})()
    return lambda: instance.value, functools.partial(operator.setitem, scope, "VALUE")


def in_a_helpers_global(value):
    scope = {"__name__": "helpers", "VALUE": value}
    exec("def helper(): return VALUE\ndef read(): return [helper() for _ in 'a'][0]", scope)
    return scope["read"], functools.partial(operator.setitem, scope, "VALUE")


def behind_globals(value):
    scope = {"VALUE": value}
    read = eval("lambda: globals()['VALUE']", scope)
    return read, functools.partial(operator.setitem, scope, "VALUE")


def set_by_a_class_method(value):
    class Settings:
        table = {0: value}  # noqa: RUF012

        @classmethod
        def set(cls, new):
            cls.table[0] = new

    return functools.partial(lambda settings: settings.table[0], Settings), Settings.set


def in_a_closure(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def in_a_default(value):
    def read(*, value=value):
        return value

    return read, functools.partial(operator.setitem, read.__kwdefaults__, "value")


def in_an_enum(value):
    member = enum.Enum("Mode", {"A": [value]}).A
    return lambda: member.value[0], functools.partial(operator.setitem, member.value, 0)


def in_a_cycle(value):
    first, second = Plain(), Plain()
    first.next, second.next, second.value = second, first, value
    return lambda: vars(first)["next"].get(), functools.partial(setattr, second, "value")


def behind_a_view(value):
    table = {0: value}
    view = types.MappingProxyType(table)
    return lambda: view[0], functools.partial(operator.setitem, table, 0)


def behind_a_built_in_method(value):
    table = {0: value}
    return functools.partial(table.get, 0), functools.partial(operator.setitem, table, 0)


def behind_a_weak_reference(value):
    holder = Plain()
    holder.value, reference = value, weakref.ref(holder)
    return lambda: reference().value, functools.partial(setattr, holder, "value")


def in_a_context_variable(value):
    variable = contextvars.ContextVar("value", default=value)
    return variable.get, variable.set


HOLDERS = [
    lambda: type("CFG", (), {}),
    lambda: types.ModuleType("config"),
    lambda: lambda: None,
    Slotted,
    Plain,
    argparse.Namespace,
    types.SimpleNamespace,
]
LINKS = [
    *map(attribute_of, HOLDERS),
    *map(passed_whole, HOLDERS),
    item_of(lambda value: [value]),
    item_of(lambda value: {0: value}),
    item_of(lambda value: collections.deque([value])),
    item_of(lambda value: collections.UserDict({0: value})),
    *(in_a_base_class, behind_a_property, in_a_helpers_global, in_a_closure, in_a_default),
    *(in_an_enum, in_a_cycle, behind_a_view, behind_a_built_in_method, behind_a_weak_reference),
    *(in_a_context_variable, behind_globals, set_by_a_class_method),
]


def chain_of(links, number):
    """A function that gives `number` through all the links, and one that changes the number."""
    read, write = links[0](number)
    writers = [write]  # These keep the targets of weak references alive.
    for link in links[1:]:
        read_link, write = link((read,))  # In a class, a bare function would be a method.
        writers.append(write)
        read = functools.partial(lambda outer: outer()[0](), read_link)
    return read, lambda number: writers[0](number)


@pytest.mark.parametrize("link", LINKS)
def test_a_change_in_any_kind_of_place_changes_the_structure(link):
    read, write = link(2)
    first = Holds(read)
    assert alike(first, Holds(read))
    write(3)
    assert read() == 3 and not alike(first, Holds(read))


def test_random_chains_of_places_give_the_new_value_and_share_code_otherwise():
    rng = random.Random(0)
    for _ in range(25):
        read, write = chain_of(rng.choices(LINKS, k=rng.randint(1, 6)), 2)
        run, traces = counting_jit()
        assert run(Holds(read)) == run(copy.deepcopy(Holds(read))) == 2 and len(traces) == 1
        write(3)
        assert run(Holds(read)) == 3
        write(2)
        assert run(Holds(read)) == 2 and len(traces) == 2


def test_a_class_as_a_field():
    class CFG:
        scale = 2

    run = jax.jit(lambda model: model.function.scale)
    assert run(Holds(CFG)) == 2
    CFG.scale = 3
    assert run(Holds(CFG)) == 3


@pytest.mark.parametrize("table", [np.zeros(3), np.zeros((3, 4))[:, 1], bytearray(3), {0: 0}])
def test_numbers_inside_a_class_are_compared(table):
    settings = type("CFG", (), {"table": table})
    first = Holds(settings)
    assert alike(first, Holds(settings))
    table[0] = 1
    assert not alike(first, Holds(settings))


def test_a_setting_of_an_installed_module_or_one_imported_late_is_seen(monkeypatch):
    late = types.ModuleType("late_settings")
    monkeypatch.setitem(sys.modules, "late_settings", late)

    def imports():
        from late_settings import scale

        return scale

    run = jax.jit(lambda model: model())
    for scale in (2, 3):
        late.scale = scale
        monkeypatch.setattr(string, "scale", scale, raising=False)
        assert run(Holds(imports)) == run(Holds(lambda: string.scale)) == scale


def test_a_model_that_a_function_reads_as_a_global_is_looked_into():
    read, write = in_a_closure(2)
    function = eval("lambda: teacher()", {"teacher": Holds(read)})
    first = Holds(function)
    assert alike(first, Holds(function))
    write(3)
    assert not alike(first, Holds(function))


def test_what_cannot_be_compared_compiles_again():
    unreadable, long = memoryview(bytearray(1)).__iter__(), list(range(200_000))
    nested = functools.reduce(lambda inner, _: [inner], range(5000), [])
    for value in (unreadable, long, nested):
        function = in_a_closure(value)[0]
        model = Holds(function)
        assert alike(model, model.eval().train()) and not alike(model, Holds(function))


def test_an_old_model_that_runs_after_a_change_leaves_no_code_for_a_new_one():
    read, write = in_a_closure(2)
    run, old = jax.jit(lambda model: model()), Holds(read)
    write(3)
    assert run(old) == 3
    write(2)
    assert run(Holds(read)) == 2


def test_a_change_that_a_function_does_not_read_keeps_models_alike():
    class CFG:
        scale, seed = 2, 0

    calls, counts, lock, total = [], {"n": 0}, threading.Lock(), 0

    def function():
        nonlocal total
        total += 1
        counts["n"] += 1
        CFG.seed += 1
        with lock:
            calls.append(np.random.rand())
        return CFG.scale

    first = Holds(function)
    assert first() == 2 and alike(first, Holds(function))


def test_hooks_that_collect_in_different_lists_differ():
    def collecting(seen):
        def hook(module, args):
            seen.append(args)

        return nn.ReLU().register_forward_pre_hook(hook)

    assert not alike(collecting([]), collecting([]))


# What methods read


def test_forward_sees_a_global_or_class_attribute_that_changed_before_the_model_was_built():
    scope = {"ptn": ptn, "SCALE": 2, "CFG": type("CFG", (), {"shift": 0, "width": 1})}
    exec(
        "class Net(ptn.Module):\n"
        "    power = 1\n"
        "    def __init__(self): self.width = min(CFG.width, 1)\n"
        "    def encode(self): return SCALE ** self.power + CFG.shift\n"
        "    def forward(self): return self.encode()\n",
        scope,
    )
    net, (run, traces) = scope["Net"], counting_jit()
    first = net()
    assert run(first) == 2
    scope["CFG"].width = 5
    assert run(net()) == 2 and len(traces) == 1
    scope["SCALE"] = 3
    assert run(net()) == 3
    net.power = 2
    assert run(net()) == 9
    scope["CFG"].shift = 1
    assert run(net()) == 10 and alike(first, net())

    scope["SCALE"] = 4
    encode = jax.jit(net.encode)
    assert encode(first) == 17
    scope["SCALE"] = 3
    assert encode(net()) == 10


def test_a_class_that_counts_its_instances_and_calls_shares_one_program():
    calls = []

    class Counted(ptn.Module):
        made = runs = 0

        def __init__(self):
            Counted.made += 1

        def forward(self):
            type(self).runs += 1
            calls.append(self.training)
            return 1

    run = jax.jit(lambda model: model())
    assert run(Counted()) == run(Counted()) == 1 and len(calls) == 1


# Equal models


@pytest.mark.parametrize("name", ["softplus", "relu", "gelu", "tanh"])
def test_models_whose_function_came_through_asdict_stack(name):
    function = getattr(jax.nn, name)
    copies = [dataclasses.asdict(Slotted(function))["value"] for _ in range(2)]
    models = [nn.Sequential(nn.Linear(2, 2), each).init(0) for each in (function, *copies)]
    models.append(pickle.loads(pickle.dumps(models[-1])))
    assert ptn.stack(models)[0].weight.shape == (4, 2, 2)


def test_jax_wrappers_differ_by_their_function_rule_and_options():
    def with_rule(slope):
        function = jax.custom_jvp(jax.nn.relu.fun)
        function.defjvps(lambda tangent, out, x: slope * tangent)
        return function

    values = [jax.nn.relu, jax.nn.relu6, with_rule(1), with_rule(2), jnp.add, jnp.multiply]
    values += [jax.jit(max), jax.jit(min), jax.jit(max, static_argnums=0)]
    for first in values:
        assert [alike(Holds(first), Holds(other)) for other in values].count(True) == 1


@pytest.mark.parametrize("value", [nn.Linear, jnp.float32, jax.nn.gelu, np.tanh, Holds, Plain])
def test_classes_and_functions_stay_equal_through_pickle(value):
    model = Holds(value)
    for dumps in (pickle.dumps, cloudpickle.dumps):
        assert alike(model, pickle.loads(dumps(model)))
