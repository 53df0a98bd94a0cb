"""A change compiles anew if traced code has read it, and otherwise disturbs nothing."""

import collections
import dataclasses
import functools
import pickle
import random
import textwrap
from typing import NamedTuple

import cloudpickle
import jax
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

PRELUDE = """
S, n, log, counts = 2, 0, [], collections.Counter()
class Meter:
    n = 0
    def update(self): self.n += 1
meter = Meter()
class Holds(ptn.Module):
    value: object
    def forward(self, x): return self.value(x)
def run(model): return model(1.0)
"""


def script(source):
    """The globals of a user's script."""
    scope = {"__name__": "script", "collections": collections, "dataclasses": dataclasses}
    scope |= {"jax": jax, "np": np, "ptn": ptn, "nn": nn}
    exec(PRELUDE + textwrap.dedent(source), scope)
    return scope


class Holds(ptn.Module):
    value: object


def alike(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second)


@pytest.fixture
def clearings(monkeypatch):
    """Counts the calls of `jax.clear_caches`, which would make later tests compile again."""
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    return calls


READERS = [
    """
    def body(carry, _): return carry * S, None
    def build(): return Holds(lambda x: jax.lax.scan(body, x, length=1)[0])
    """,
    """
    def scale(x): return x * S
    def build(): return Holds(jax.checkpoint(scale))
    """,
    """
    scale = jax.jit(lambda x: x * S)
    def build(): return nn.Sequential(scale)
    """,
    """
    class Child(ptn.Module):
        _temp_ = 1
        @classmethod
        def anneal(cls): cls._temp_ *= 1.5
    def build():
        Child._temp_ = S
        return Holds(Child())
    def run(model): return model.value._temp_
    """,
    """
    class Lazy(ptn.Module):
        def build(self, x): self.w = np.float32(S) * np.ones((), "f")
        def forward(self, x): return x
    build = Lazy
    def run(model): return model.init(0, np.ones(1)).w
    """,
    """
    class Child(collections.namedtuple("Child", "w")):
        def __call__(self, x): return x * S
    def build(): return Holds(Child(np.ones(1)))
    """,
    """
    @dataclasses.dataclass(frozen=True)
    class Config:
        def scale(self): return S
    class Net(Holds):
        def forward(self, x): return self.value.scale()
    def build(): return Net(Config())
    """,
    """
    class Net(ptn.Module):
        def generate(self): return S
    class Runner:
        def step(self, model): return self.inner(model)
        def inner(self, model): return model.generate()
    build, run = Net, Runner().step
    """,
    """
    class Net(ptn.Module):
        @ptn.stateful(jit=True)
        def advance_by(self): return S
    def build(): return Net().advance_by()[1]
    def run(value): return value
    """,
    """
    def fill(key, shape, dtype): return np.full(shape, S, dtype)
    def build(): return nn.Linear(1, 1, bias=False, weight_init=fill)
    def run(model): return model.init(0).weight[0, 0]
    """,
]


def test_a_new_model_computes_with_the_new_value():
    scopes = [script(source) for source in READERS]
    runs = [jax.jit(scope["run"]) for scope in scopes]
    for source, scope, run in zip(READERS, scopes, runs, strict=True):
        for scope["S"] in (2, 3):
            assert run(scope["build"]()) == scope["S"], source


@pytest.mark.parametrize(
    "statement",
    [
        "global n; n = n + 1",
        "counts[np.shape(x)] += 1",
        "log.append(1 if self.training else 0)",
        "meter.update()",
        "jax.debug.callback(log.append, x)",
        "jax.debug.callback(lambda _: meter.update(), x)",
        "rng.normal()",
    ],
)
def test_what_no_trace_depends_on_clears_no_cache(statement, clearings):
    scope = script(f"""
        rng = np.random.default_rng(0)
        class Net(ptn.Module):
            def forward(self, x):
                {statement}
                return x
            def report(self): print(S)
    """)
    run = jax.jit(scope["run"])
    for scope["S"] in range(3):
        scope["rng"].normal()
        assert run(scope["Net"]()) == 1
        jax.effects_barrier()
    assert not clearings


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_models_that_share_a_source_of_random_numbers_are_alike(make):
    rng = make(0)
    for value in (rng, lambda: rng.random()):
        first = Holds(value)
        rng.random()
        assert alike(first, Holds(value))
    assert not alike(Holds(rng), Holds(make(0)))


def test_stack_says_that_a_shared_object_has_changed():
    meter = script("")["meter"]
    first = Holds(meter)
    meter.update()
    with pytest.raises(ValueError, match=r"value is .* the same object, but .* has changed"):
        ptn.stack([first, Holds(meter)])


def test_what_an_unused_method_reads_is_no_part_of_the_structure():
    scope = script("""
        @dataclasses.dataclass(frozen=True)
        class Config:
            def run_name(self): return S
        class Block(ptn.Module):
            def describe(self): return S
    """)
    first = Holds((scope["Config"](), scope["Block"]))
    scope["S"] = 3
    assert alike(first, Holds((scope["Config"](), scope["Block"])))


def test_local_classes_stay_equal_through_cloudpickle():
    class Pair(NamedTuple):
        size: int = 2

    @dataclasses.dataclass(frozen=True)
    class Config:
        sizes: tuple = dataclasses.field(default_factory=lambda: (1, 2))

    class Block(ptn.Module):
        size: int = 2

    for value in (Pair(), Config(), Block, functools.partial(Block, 3)):
        model = Holds(value)
        assert alike(model, pickle.loads(cloudpickle.dumps(model)))


def test_a_dict_subclass_shares_its_hashable_items():
    meter = script("")["meter"]
    meter.update()
    Holds(type("Options", (dict,), {})(meter=meter)).value["meter"].update()
    assert meter.n == 2


def test_a_dict_whose_class_or_default_pickle_refuses_comes_back_as_its_items():
    class Local(dict):
        pass

    with_default = collections.defaultdict(lambda: 1, k=2)
    for value in (with_default, Local(k=2)):
        assert pickle.loads(pickle.dumps(Holds(value))).value == {"k": 2}
    assert pickle.loads(cloudpickle.dumps(Holds(with_default))).value["other"] == 1
