"""What an import cannot do is said, with the layer, the source line and a fix."""

import functools
import random
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch

import pytreenet as ptn

X = torch.tensor([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0]])


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
    return scale * x**3


@torch.library.custom_op("tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


cube.register_fake(lambda x, scale=2.0: torch.empty_like(x))
unknown.register_fake(torch.empty_like)


class Runs(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Branches(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = -x
        while x.norm() < 1:
            x = x * 2
        return x


class Lacks(torch.nn.Module):
    def forward(self, x):
        x = unknown(x)
        return self.mean_of_positives(x)

    def mean_of_positives(self, x):
        return x[x > 0].mean()


def test_one_error_lists_every_place_with_its_layer_and_line():
    module = torch.nn.Sequential(Branches(), Branches(), torch.nn.Sequential(Lacks()))
    with pytest.raises(NotImplementedError) as raised:
        ptn.from_torch(module, X)
    entries = re.findall(r"- In (.*?): (.*)\n +.*test_refusals.py:\d+: (.*)", str(raised.value))
    assert [(layers, line) for layers, _, line in entries] == [
        ("0, 1", "if x.sum() > 0:"),
        ("0, 1", "while x.norm() < 1:"),
        ("2.0", "x = unknown(x)"),
        ("2.0", "return x[x > 0].mean()"),
    ]
    assert "torch.where" in entries[0][1]
    assert "register_operator('tests.unknown.default'" in entries[2][1]


def test_a_user_registers_an_operator():
    with pytest.raises(NotImplementedError, match=r"tests\.cube"):
        ptn.from_torch(Runs(cube), X)
    ptn.register_operator("tests::cube", lambda x, scale: scale * x**3)
    model = ptn.from_torch(Runs(cube), X)
    np.testing.assert_allclose(model(X), cube(X))
    np.testing.assert_allclose(jax.grad(lambda x: model(x).sum())(X.numpy()), 6 * X**2)


def hooks_a_gradient(x):
    x = x * torch.ones(3, requires_grad=True)
    x.register_hook(lambda gradient: -gradient)
    return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * float(x.sum()), "Python reads a tensor's values"),
        (lambda x: torch.from_numpy(x.numpy() + 1), "Python reads a tensor's values"),
        (lambda x: x[: x.argmax()], "depends on a tensor's values"),
        (lambda x: x if x.sum().item() > 0 else -x, "control flow depends"),
        (lambda x: x if torch.rand([]) < 0.5 else -x, "control flow depends"),
        (lambda x: x * random.random(), "same in every call"),
        (lambda x: x * np.random.rand(), "same in every call"),
        (lambda x: x * np.random.default_rng().random(), "same in every call"),
        (lambda x: x * scipy.stats.beta.rvs(1, 1), "same in every call"),
        (lambda x: x * torch.rand(3, generator=torch.Generator()), "names its own"),
        (lambda x: torch.manual_seed(0) or x, "seeds a generator"),
        (lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0], "with jax.grad"),
        (lambda x: x.long() * 805459861 % 13, "may not fit in JAX's 32 bits"),
        (lambda x: torch.nn.utils.rnn.pack_padded_sequence(x, [2, 1, 1]), "take lengths="),
        (lambda x: torch.vmap(torch.sin)(x), "uses torch.vmap"),
        (hooks_a_gradient, "a hook changes a tensor's gradient"),
    ],
)
def test_python_that_a_graph_cannot_hold_is_refused(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        ptn.from_torch(Runs(function), X)


def test_skipping_a_layer_at_the_rate_zero_is_no_control_flow():
    model = ptn.from_torch(Runs(lambda x: x if torch.rand([]) < 0.0 else -x), X)
    np.testing.assert_array_equal(model(X), -X)


def test_a_mode_that_cannot_be_imported_is_refused_when_it_is_used():
    class OnlyInference(torch.nn.Module):
        def forward(self, x):
            return unknown(x) if self.training else x * 2

    model = ptn.from_torch(OnlyInference().eval(), X)
    np.testing.assert_array_equal(model(X), X * 2)
    with pytest.raises(NotImplementedError, match=r"tests\.unknown"):
        model.train()(X)


def test_a_size_that_pytorch_refuses_gives_pytorchs_error():
    model = ptn.from_torch(Runs(lambda x: x.view(2, 3)), X)
    with pytest.raises(RuntimeError, match=r"shape '\[2, 3\]' is invalid"):
        model(jnp.ones((4, 3)))


def test_state_in_a_plain_attribute_warns_and_a_mere_record_does_not():
    class Remembers(torch.nn.Module):
        def __init__(self, uses_it):
            super().__init__()
            self.last, self.uses_it = None, uses_it

        def forward(self, x):
            if self.uses_it and self.last is not None:
                x = x + self.last
            self.last = x.detach()
            return x

    with pytest.warns(UserWarning, match="reads and then assigns last"):
        ptn.from_torch(Remembers(uses_it=True), X)
    model = ptn.from_torch(Remembers(uses_it=False), X)
    np.testing.assert_array_equal(model(X), X)
    with pytest.raises(AttributeError, match="last is assigned by PyTorch's forward"):
        _ = model.last


class Schedule:
    steps = 0

    def __call__(self):
        self.steps += 1
        return self.steps


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda: torch.zeros(()), lambda state: state.add_(1)),
        (lambda: torch.zeros(3), lambda state: state.mul_(0.5).add_(1)),
        (lambda: {"n": 0}, lambda state: state.update(n=state["n"] + 1) or state["n"]),
        (Schedule, Schedule.__call__),
    ],
)
def test_state_inside_a_plain_attribute_warns_and_stays_out_of_the_original(make, advance):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.state = make()

        def forward(self, x):
            return x * advance(self.state)

    module = Counts()
    with pytest.warns(UserWarning, match="reads and then assigns state"):
        model = ptn.from_torch(module, X)
    np.testing.assert_array_equal(model(X), X)
    np.testing.assert_array_equal(module(X), X)


def test_other_weights_for_a_layer_that_runs_in_jax_alone_are_refused():
    class Swaps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.GRU(3, 2)

        def forward(self, x):
            return torch.func.functional_call(self.rnn, {"bias_ih_l0": x.flatten()}, (x,))

    with pytest.raises(NotImplementedError, match="rnn runs in JAX alone"):
        ptn.from_torch(Swaps(), X)


def test_a_cache_in_another_file_keeps_no_fake_tensor():
    helpers = {"torch": torch, "functools": functools}
    source = "ramp = functools.cache(lambda size: torch.arange(size))"
    exec(compile(source, "helpers.py", "exec"), helpers)
    module = Runs(lambda x: x + helpers["ramp"](3))
    model = ptn.from_torch(module, X)
    np.testing.assert_array_equal(module(X), model(X))


def test_writing_into_a_dict_that_was_given_is_refused():
    with pytest.raises(NotImplementedError, match="changes a list or a dict that it was given"):
        ptn.from_torch(Runs(lambda cache: cache.update(k=cache["k"] * 2)), {"k": X})


def test_a_weight_that_is_shared_as_a_view_is_refused():
    class Tied(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.transposed.T

    module = Tied(3, 2)
    module.transposed = module.weight.T
    with pytest.raises(NotImplementedError, match="a stored view of a weight"):
        ptn.from_torch(module, X)
    module.transposed = torch.nn.Parameter(module.weight.T)
    with pytest.raises(NotImplementedError, match="weight and transposed are two parameters"):
        ptn.from_torch(module, X)


def test_a_train_method_that_changes_more_than_modes_is_refused():
    class Switches(Runs):
        def train(self, mode=True):
            self.noise = 0.1 * mode
            return super().train(mode)

    model = ptn.from_torch(Switches(torch.relu).eval(), X)
    with pytest.raises(NotImplementedError, match=r"changes noise.*before from_torch"):
        model = model.train()


def with_backward_hook():
    layer = torch.nn.Linear(3, 2)
    layer.register_full_backward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear, "takes a torch.nn.Module.*Construct it first"),
        (lambda: torch.nn.LazyLinear(2), "weight is still lazy"),
        (lambda: torch.nn.Linear(3, 2, device="meta"), "weight is on the meta device"),
        (with_backward_hook, "has a backward hook"),
        (lambda: Runs([torch.nn.Linear(3, 2)][0].forward), "weight that is no field"),
    ],
)
def test_a_module_that_cannot_be_imported_gets_its_fix(make, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        ptn.from_torch(make(), X)


def exported(function, shape):
    model = ptn.from_torch(Runs(function), X)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    return jax.export.export(jax.jit(lambda x: model(x)))(spec)


def test_a_free_size_reaches_the_operators():
    def function(x):
        return x.view(len(x) * 3) / x.shape[0] ** 0.5 + torch.arange(x.numel())

    x = torch.randn(5, 3)
    np.testing.assert_allclose(exported(function, "b, 3").call(x.numpy()), function(x), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * int(x.shape[0]),
        lambda x: -x if x.numel() == 900 else x,
        lambda x: x if x.shape[0] < 100 else -x,
        lambda x: torch.stack([row * 2 for row in x]),
    ],
)
def test_a_size_on_which_python_depends_cannot_be_free(function):
    with pytest.raises(NotImplementedError, match=r"does something else when b is \d+"):
        exported(function, "b, 3")


def test_pytorch_is_loaded_only_by_a_call():
    script = "import sys, pytreenet as p; p.from_torch, p.compare, p.export; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pytreenet.interop" in loaded and not {"torch", "onnx"} & set(loaded)
