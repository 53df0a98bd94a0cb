import abc
import argparse
import dataclasses
import functools
import threading
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn


class Box(ptn.Module):
    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


class A(ptn.Module):
    a: int

    @jax.jit
    def f(self, x):
        return self.a * x


def names(pairs):
    return [name for name, _ in pairs]


def through_jit(model):
    return jax.jit(lambda m: m)(model)


def test_a_module_is_a_frozen_dataclass():
    assert dataclasses.is_dataclass(A(1)) and dataclasses.is_dataclass(Box())
    with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
        A(1).a = 2
    with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
        del A(1).a


def test_a_jitted_method_sees_no_stale_constant():
    assert A(1).f(2) == 2
    assert A(1).replace(a=2).f(2) == 4


def test_replace_keeps_derived_fields_and_dataclasses_replace_constructs_afresh():
    class Derived(ptn.Module):
        n: int

        def __post_init__(self):
            self.twice = 2 * self.n

    assert Derived(1).replace(n=5).twice == 2
    assert dataclasses.replace(Derived(1), n=5).twice == 10
    with pytest.raises(TypeError, match="Did you mean 'twice'"):
        Derived(1).replace(twise=1)


def test_key_paths_follow_attributes_indices_and_keys():
    model = Box(w=jnp.ones(1), xs=[jnp.ones(1)], d={"k": Box(v=jnp.ones(1))}, t=(jnp.ones(1),))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    assert paths == [".w", ".xs[0]", ".d['k'].v", ".t[0]"]


def test_unflatten_runs_no_user_code_and_takes_any_leaf():
    runs = []

    class Counted(ptn.Module):
        w: jax.Array

        def __post_init__(self):
            runs.append(1)

    treedef = jax.tree.structure(Counted(1.0))
    for leaf in (None, 0, "label", object()):
        model = treedef.unflatten([leaf])
        assert model.w is leaf and "Counted" in repr(model)
    assert runs == [1]


def test_the_two_styles_mix_through_inheritance():
    class Fields(ptn.Module):
        scale: jax.Array
        tag: str = "base"

    class ByHand(Fields):
        def __init__(self, n):
            super().__init__(2.0)
            self.layer = nn.Linear(n, 1)

    class More(ByHand):
        shift: jax.Array = 0.5

        def __post_init__(self):
            self.total = self.scale + self.shift

    model = More(3, shift=1).init(0)
    assert (model.tag, model.total, model.layer.in_features) == ("base", 3.0, 3)
    assert More(3).total == 2.5
    assert names(model.named_parameters())[:3] == ["shift", "scale", "total"]


def test_class_defaults_never_hide_an_instances_value():
    class Mixin:
        mixed = "class"

    class Defaults(ptn.Module, Mixin):
        plain = "class"
        annotated: str = "class"
        made: list = ptn.field(default_factory=lambda: [1])

        def __init__(self):
            self.plain = self.mixed = "instance"

    model = through_jit(Defaults())
    assert (model.plain, model.mixed, model.annotated) == ("instance", "instance", "class")
    assert model.made == [1] and Defaults.plain == "class"


def test_frozen_dataclass_habits_generics_and_abstract_methods_work():
    T = typing.TypeVar("T")

    class Habit(ptn.Module, typing.Generic[T], abc.ABC):
        def __post_init__(self):
            object.__setattr__(self, "w", np.ones(2))

    class Abstract(ptn.Module):
        @abc.abstractmethod
        def f(self): ...

    assert names(Habit[int]().named_parameters()) == ["w"]
    with pytest.raises(TypeError, match="abstract"):
        Abstract()


def test_a_property_keeps_its_own_error():
    class Broken(ptn.Module):
        @property
        def size(self):
            return self.missing

    with pytest.raises(AttributeError, match="missing"):
        _ = Broken().size


@pytest.mark.parametrize("name", ["step", "train", "parameters", "type", "forward"])
def test_a_field_cannot_shadow_a_method(name):
    with pytest.raises(TypeError, match=f"Module.{name}"):
        Box(**{name: 1})
    with pytest.raises(TypeError, match=f"Module.{name}"):
        type(ptn.Module)("Bad", (ptn.Module,), {"__annotations__": {name: int}})


def test_defining_call_points_to_forward():
    with pytest.raises(TypeError, match="forward"):

        class Bad(ptn.Module):
            def __call__(self, x): ...


def test_a_numpy_array_is_copied():
    source = np.arange(64, dtype=np.float32)
    model = Box(w=source)
    source[:] = -1
    assert isinstance(model.w, jax.Array) and model.w[3] == 3


def test_an_integer_that_would_wrap_is_an_error():
    with pytest.raises(ValueError, match=r"Box\.ids.*jax_enable_x64"):
        Box(ids=np.array([2**40]))


@pytest.mark.parametrize("annotation", [jax.Array, "jax.Array", jax.Array | None, "Array | None"])
def test_a_number_for_an_array_field_is_a_strong_float(annotation):
    cls = type(ptn.Module)("Annotated", (ptn.Module,), {"__annotations__": {"x": annotation}})
    assert cls(1).x.dtype == jnp.float32 and not cls(1).x.weak_type
    assert cls([1, 2]).x.tolist() == [1.0, 2.0]


def test_numbers_strings_and_numpy_scalars_are_static():
    assert not jax.tree.leaves(Box(a=1, b=np.float32(2), c="s", d=None, e=jnp.tanh, f=[1, 2]))


def test_only_floating_and_complex_parameters_train():
    model = Box(
        real=jnp.ones(1),
        wave=jnp.ones(1, jnp.complex64),
        ids=jnp.arange(2),
        stat=ptn.Buffer(jnp.ones(1)),
        fixed=ptn.Parameter(jnp.ones(1), requires_grad=False),
    )
    assert list(model.trainable_parameters()) == ["real", "wave"]
    assert names(model.named_parameters()) == ["real", "wave", "ids", "fixed"]


def test_a_field_keeps_its_kind_through_replace():
    class Kinds(ptn.Module):
        b: jax.Array = ptn.field(buffer=True)
        later: jax.Array | None = ptn.field(buffer=True, default=None)
        n: int = 1

    model = Kinds(1.0).replace(b=3, later=jnp.ones(2), n=jnp.ones(1))
    assert names(model.named_buffers()) == ["b", "later"]
    assert names(model.named_parameters()) == ["n"]
    assert model.b.dtype == jnp.float32
    with pytest.raises(TypeError, match="is an array"):
        model.replace(b="text")


def test_a_container_of_buffers_stays_one():
    model = Box(stats=ptn.Buffer([jnp.ones(1), jnp.ones(2)]))
    model = model.replace(stats=[jnp.zeros(1), jnp.zeros(2), jnp.zeros(3)])
    assert names(model.named_buffers()) == ["stats.0", "stats.1", "stats.2"]


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


def closing_over(value):
    return lambda x: x * value


@pytest.mark.parametrize(
    "hide",
    [
        closing_over,
        lambda a: functools.partial(jnp.add, a),
        lambda a: lambda x, a=a: x,
        lambda a: Config(a),
        lambda a: Config({"deep": [closing_over(a)]}),
        lambda a: a.sum,
        lambda a: Box(w=a).forward,
        lambda a: closing_over(nn.Linear(1, 1)),
    ],
)
@pytest.mark.parametrize("array", [np.ones(2), jnp.ones(2)])
def test_an_array_or_module_inside_a_static_value_is_refused(hide, array):
    with pytest.raises(TypeError, match=r"Box\.hidden is a static"):
        Box(hidden=hide(array))


def test_an_array_captured_after_the_assignment_is_refused():
    class Late(ptn.Module):
        def __init__(self):
            self.f = lambda x: x * scale
            scale = jnp.ones(2)

    with pytest.raises(TypeError, match=r"Late\.f"):
        Late()


def test_an_unhashable_static_is_refused():
    with pytest.raises(TypeError, match=r"Box\.raw.*hashable"):
        Box(raw=bytearray(1))


def test_constant_lists_and_dicts_are_frozen_copies():
    sizes = [1, [2]]
    model = Box(sizes=sizes, options={"b": 1, "a": 2})
    sizes[1].append(3)
    assert model.sizes == [1, [2]] and list(model.options) == ["b", "a"]
    for change in (lambda: model.sizes[1].append(1), lambda: model.options.update(c=1)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            change()


def structure(value):
    return jax.tree.structure(Box(value=value))


@pytest.mark.parametrize(
    "make",
    [
        lambda v: v,
        lambda v: (v,),
        lambda v: [v],
        lambda v: {"k": v},
        Config,
        closing_over,
        lambda v: lambda x, k=v: x,
        lambda v: lambda x, *, k=v: x,
        lambda v: functools.partial(closing_over(2), x=v),
    ],
)
def test_structures_are_equal_just_when_static_values_are(make):
    values = [1, 1.0, True, 2, 0.0, -0.0, float("nan")]
    for i, first in enumerate(values):
        for j, second in enumerate(values):
            assert (structure(make(first)) == structure(make(second))) == (i == j)


def test_a_lambda_is_compared_by_its_globals_as_of_assignment():
    scope = {"SCALE": 2}
    first, again = (Box(f=eval("lambda x: x * SCALE", scope)) for _ in range(2))
    run = jax.jit(lambda model: model.f(1))
    assert jax.tree.structure(first) == jax.tree.structure(again) and run(first) == 2
    scope["SCALE"] = 3
    assert run(Box(f=eval("lambda x: x * SCALE", scope))) == 3


def test_a_captured_mutable_is_compared_by_identity():
    shared = [1]
    assert structure(closing_over(shared)) == structure(closing_over(shared))
    assert structure(closing_over([1])) != structure(closing_over([1]))


def test_the_initialiser_is_not_part_of_a_drawn_structure():
    traces = []
    run = jax.jit(lambda model: (traces.append(1), model(jnp.ones(2)))[1])
    inits = jax.nn.initializers.zeros, jax.nn.initializers.ones
    for make in (functools.partial(nn.Linear, 2, 3), functools.partial(nn.Dense, 3)):
        traces.clear()
        models = [make(weight_init=i, bias_init=i).init(0, jnp.ones(2)) for i in inits]
        assert [run(model)[0] for model in models] == [0, 3] and len(traces) == 1
        assert jax.tree.map(lambda *xs: jnp.stack(xs), *models).weight.shape == (2, 3, 2)


def test_modules_compare_by_identity_and_tree_equal_by_value():
    first, second = Box(w=jnp.array([1.0, jnp.nan])), Box(w=jnp.array([1.0, jnp.nan]))
    assert first != second and len({first, second, first}) == 2
    assert ptn.tree_equal(first, second)
    for other in (second.eval(), second.half(), second.replace(w=jnp.ones(2)), Box()):
        assert not ptn.tree_equal(first, other)


def test_models_built_in_threads_share_nothing():
    barrier, built = threading.Barrier(2), {}

    class Slow(ptn.Module):
        def __init__(self, name):
            for index in range(3):
                barrier.wait(timeout=30)
                setattr(self, f"{name}{index}", nn.Linear(1, 1))

    threads = [threading.Thread(target=lambda n=n: built.update({n: Slow(n)})) for n in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in "ab":
        assert names(built[name].named_children()) == [f"{name}{i}" for i in range(3)]


def test_a_constructor_may_edit_its_own_copy_of_a_child():
    backbone = Box(fc=nn.Linear(2, 3))

    class Tuned(ptn.Module):
        def __init__(self):
            self.backbone = backbone
            self.backbone.fc = nn.Linear(2, 7)
            self.target = self.backbone.eval()

    model = Tuned()
    assert (model.backbone.fc.out_features, backbone.fc.out_features) == (7, 3)
    assert model.backbone.training and not model.target.training


def test_a_cycle_or_endless_nesting_is_a_clear_error():
    class Parent(ptn.Module):
        def __init__(self):
            self.child = Box(parent=self)

    with pytest.raises(ValueError, match="cycle"):
        Parent()
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        Box(loop=loop)


def test_the_deepest_model_allowed_runs_under_jit():
    model = nn.Linear(1, 1).init(0)
    for _ in range(100):
        model = nn.Sequential(model)
    assert jax.jit(jax.grad(lambda m: m(jnp.ones(1)).sum()))(model).state_dict().popitem()[1] == 1
    with pytest.raises(ValueError, match="100 deep"):
        nn.Sequential(model)


def test_a_sweep_over_one_mutable_object_never_reuses_old_code():
    class Plain:
        scale = 0

    run = jax.jit(lambda model: model.f() * getattr(model.holder, "scale", 1))
    space, plain, table = argparse.Namespace(), Plain(), {}
    for scale in (1, 2):
        space.scale = plain.scale = table["scale"] = scale
        assert run(Box(f=lambda: space.scale, holder=None)) == scale
        assert run(Box(f=lambda: table["scale"], holder=None)) == scale
        assert run(Box(f=lambda: 1, holder=plain)) == scale


def test_an_added_field_reaches_the_parents_argument_of_that_name():
    class Base(ptn.Module):
        def __init__(self, width=1):
            self.width, self.fc = width, nn.Linear(2, width)

    class Wide(Base):
        width: int = 3

    sizes = [(m.width, m.fc.out_features) for m in (Wide(), Wide(width=4), Wide(5))]
    assert sizes == [(3, 3), (4, 4), (5, 5)]


def test_post_init_runs_once_through_a_mixed_chain():
    class First(ptn.Module):
        k: float

        def __post_init__(self):
            self.k *= 2

    class Second(First):
        def __init__(self):
            super().__init__(k=4.0)

    class Third(Second):
        extra: int = 0

    assert Third().k == 8


def test_class_forms_that_would_lose_a_role_are_refused():
    @dataclasses.dataclass
    class Twice(ptn.Module):
        n: jax.Array = ptn.field(buffer=True, default=0.0)  # noqa: RUF009

    with pytest.raises(TypeError, match="Remove @dataclass"):
        Twice()
    with pytest.raises(TypeError, match="Annotate"):

        class Unannotated(ptn.Module):
            fc = nn.Linear(1, 1)
