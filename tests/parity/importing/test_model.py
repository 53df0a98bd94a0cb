"""An imported model is an ordinary one: every tool of the library works on it."""

import collections
import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import pytreenet as ptn
from pytreenet import nn
from pytreenet.interop.importing import captures
from pytreenet.nn import functional as F
from tests.parity.importing.agreement import assert_close, assert_same_outputs, assert_same_step


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.BatchNorm2d(4)
        self.scale = 0.5

    def forward(self, x):
        return x + self.scale * self.norm(self.conv(x)).relu()


class Net(torch.nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.stem = torch.nn.Conv2d(1, 4, 3)
        self.blocks = torch.nn.ModuleList([Block(), Block()])
        self.head, self.rate = torch.nn.Linear(4, 3), rate
        self.register_buffer("order", torch.tensor([3, 1, 0, 2]))

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x.mean((2, 3))[:, self.order]

    def forward(self, x):
        logits = self.head(torch.dropout(self.features(x), self.rate, self.training))
        return logits / logits.shape[1]


X = torch.randn(6, 1, 8, 7, generator=torch.Generator().manual_seed(0))
LABELS = np.array([0, 1, 2, 0, 1, 2])


def pair(seed=0, **options):
    torch.manual_seed(seed)
    module = Net(**options)
    return ptn.from_torch(module, X), module


def as_tensors(model):
    return {name: torch.tensor(np.array(array)) for name, array in model.state_dict().items()}


def test_it_has_the_tree_of_the_original_with_our_own_layers_in_it():
    model, module = pair()
    names = [(path, type(part).__name__) for path, part in model.named_modules()]
    assert names == [(path, type(part).__name__) for path, part in module.named_modules()]
    assert type(model.blocks[1].conv) is nn.Conv2d and model.blocks[0].scale == 0.5
    assert model.state_dict()["order"].dtype == jnp.int32


def test_stock_layers_in_a_row_need_none_of_pytorchs_code():
    module = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3, bias=False),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Linear(12, 3),
    )
    model = ptn.from_torch(module, X)
    assert type(model) is nn.Sequential and b"torch" not in pickle.dumps(model)
    assert_same_step(model, module, X)


def test_the_original_is_left_as_it_was():
    module = Net(rate=0.5)
    module.blocks[0].eval()
    before, random_state = pickle.dumps(module), torch.get_rng_state()
    state = copy.deepcopy(module.state_dict())
    model = ptn.from_torch(module, X)
    model.eval()(X[:2])
    assert len(pickle.dumps(module)) == len(before)
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(state[name], value) for name, value in module.state_dict().items())
    assert [part.training for part in model.modules()] == [p.training for p in module.modules()]


def test_a_later_change_of_the_original_does_not_reach_the_import():
    model, module = pair()
    expected = module.eval()(X[:3])
    module.blocks[0].scale = 9.0
    module.head.weight.data.zero_()
    assert_close(model.eval()(X[:3]), expected)


def test_ties_and_frozen_parameters_are_kept():
    module = Net()
    module.blocks[1].conv.weight = module.blocks[0].conv.weight
    module.blocks[1].norm = module.blocks[0].norm
    module.stem.bias.requires_grad = False
    model = ptn.from_torch(module, X)
    assert dict(model.named_parameters()).keys() == dict(module.named_parameters()).keys()
    assert_same_step(model, module, X)


def test_dropout_draws_from_the_key_and_only_in_training():
    model, module = pair(rate=0.5)
    first, again, other = (model.step(X, rng=key)[1] for key in (0, 0, 1))
    assert jnp.array_equal(first, again) and not jnp.allclose(first, other)
    assert_same_outputs(model.eval(), module.eval(), X)


def test_each_submodule_follows_its_own_mode():
    model, module = pair()
    module.blocks[0].eval()
    assert_same_step(model.set_submodule("blocks.0", model.blocks[0].eval()), module, X)


def test_a_class_with_its_own_train_keeps_its_norms_in_eval_mode():
    class FrozenNorms(Net):
        def train(self, mode=True):
            super().train(mode)
            for block in self.blocks:
                block.norm.eval().requires_grad_(False)
            return self

    module = FrozenNorms()
    model = ptn.from_torch(module, X)
    assert_same_step(model.eval().train(), module.eval().train(), X)


def test_trained_weights_go_back_to_pytorch():
    model, module = pair(rate=0.1)
    trainer = ptn.Trainer(model, optax.adam(0.02), loss=F.cross_entropy)
    trainer, history = trainer.fit((X, LABELS), epochs=60, batch_size=6, progress=False)
    assert history["loss"][-1] < history["loss"][0] * 0.7
    module.load_state_dict(as_tensors(trainer.model))
    assert_close(trainer.predict(X), module.eval()(X))


def test_plain_grad_takes_a_model_with_an_integer_buffer():
    model, module = pair()
    gradients = jax.grad(lambda model: model(X).sum())(model.eval())
    module.eval()(X).sum().backward()
    assert_close(gradients.stem.weight, module.stem.weight.grad)


def test_two_imports_of_one_architecture_make_an_ensemble():
    (first, one), (second, two) = pair(0), pair(1)
    outputs = nn.Ensemble([first, second]).eval()(X.numpy())
    assert_close(outputs, torch.stack([one.eval()(X), two.eval()(X)]))


def test_imported_blocks_scan_and_rematerialize():
    model, module = pair()
    features = model.stem(X)
    expected = module.blocks[1](module.blocks[0](module.stem(X)))
    assert_close(nn.Scan(list(model.blocks)).step(features)[1], expected)
    model, module = pair()
    assert_same_step(model.set_submodule("blocks.0", nn.Remat(model.blocks[0])), module, X)


def test_inspect_has_each_layers_output_and_gradient():
    model, module = pair()
    kept = []
    module.blocks[0].register_forward_hook(lambda _, args, y: kept.append(y) or y.retain_grad())
    module(X).square().sum().backward()
    blob = ptn.inspect(model, X.numpy(), loss=lambda y: jnp.square(y).sum()).blobs["blocks.0"]
    assert_close(blob.data, kept[0])
    assert_close(blob.diff, kept[0].grad)
    assert ptn.summary(model, X.numpy()).layers["head"].flops == 2 * 6 * 4 * 3


def test_hooks_change_what_a_submodule_takes_and_gives():
    model, module = pair()
    before, after = (lambda _, args: args[0] * 2), (lambda _, args, y: y - args[0])
    module.blocks[0].register_forward_pre_hook(before)
    module.blocks[1].register_forward_hook(after)
    model = model.register_forward_pre_hook(before, at="blocks.0")
    assert_same_step(model.register_forward_hook(after, at="blocks.1"), module, X)


def test_a_hook_that_changes_a_shape_is_refused():
    model = pair()[0].eval().register_forward_hook(lambda _, args, y: y[:, :2], at="head")
    with pytest.raises(ValueError, match=r"head gave float32\[6, 2\].*replace the layer"):
        model(X)


def test_a_new_head_has_no_size_of_the_old_one():
    model, module = pair()
    model = model.replace(head=nn.Dense(5)).init(0, X.numpy())
    module.head = torch.nn.Linear(4, 5)
    module.load_state_dict(as_tensors(model))
    assert_same_step(model, module, X)
    model = model.load_state_dict(module.state_dict()).eval()
    for size in (2, 3, 5):
        assert_same_outputs(model, module.eval(), X[:size])


def test_a_parent_sees_a_new_layer_as_one_of_pytorchs():
    class Asks(Net):
        def forward(self, x):
            is_linear = isinstance(self.head, torch.nn.Linear)
            return self.head(self.features(x)) * is_linear + self.head.out_features

        def get_head(self):
            return self.head

    model = ptn.from_torch(Asks().eval(), X).replace(head=nn.Linear(4, 5)).init(0)
    np.testing.assert_allclose(model(X), model.head(model.features(X)) + 5, rtol=1e-6)
    assert ptn.tree_equal(model.get_head(), model.head)


def test_a_guess_about_a_new_layers_shapes_is_tested_at_each_size():
    model, module = pair()
    model = model.eval().replace(head=lambda x: x[:9].T)
    for size in (2, 3, 12):
        x = X.repeat(2, 1, 1, 1)[:size]
        expected = module.eval().features(x)[:9].T
        assert_close(model(x), expected / expected.shape[1])


def test_a_layer_of_ours_may_wrap_an_imported_one():
    class Doubled(ptn.Module):
        inner: ptn.Module

        def forward(self, x):
            return self.inner(self.inner(x))

    model, module = pair()
    model = model.set_submodule("blocks.1", Doubled(model.blocks[1])).eval()
    module.blocks.append(module.blocks[1])
    assert_same_outputs(model, module.eval(), X)


def test_settings_and_the_list_of_layers_can_change():
    model, module = pair()
    model = model.replace(blocks=[model.blocks[1].replace(scale=2.0)]).eval()
    del module.blocks[0]
    module.blocks[0].scale = 2.0
    assert_same_outputs(model, module.eval(), X)


def test_submodules_and_other_methods_run_on_their_own():
    model, module = pair()
    model, module, x = model.eval(), module.eval(), torch.randn(2, 4, 3, 3)
    assert_same_outputs(model.blocks[1], module.blocks[1], x)
    assert_close(model.features(X), module.features(X))


def test_a_method_that_would_change_the_model_is_refused():
    class Annealed(Net):
        def set_rate(self, rate):
            self.rate = rate

    with pytest.raises(TypeError, match="a method cannot change an imported model"):
        ptn.from_torch(Annealed(), X).set_rate(0.5)


def test_the_models_code_sees_its_ties_and_what_is_frozen_now():
    class Penalised(Net):
        def forward(self, x):
            return sum(p.square().sum() for p in self.parameters() if p.requires_grad)

    module = Penalised()
    module.blocks[1].conv.weight = module.blocks[0].conv.weight
    model = ptn.from_torch(module, X).requires_grad_(False, at="head")
    module.head.requires_grad_(False)
    assert_same_step(model, module, X)


def test_a_layer_that_masks_its_weight_in_place_trains_and_predicts():
    class Masked(torch.nn.Linear):
        def forward(self, x):
            self.weight.data *= torch.ones(3, 3).tril()
            return super().forward(x)

    module, x = Masked(3, 3), torch.randn(4, 3)
    model = ptn.from_torch(module, x)
    assert_same_outputs(model.eval(), copy.deepcopy(module), x)
    trainer, _ = ptn.Trainer(model, optax.sgd(0.1), loss=F.mse_loss).step(x.numpy(), x.numpy())
    torch.nn.functional.mse_loss(module(x), x).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(trainer.model.weight, module.weight)


def test_it_is_saved_loaded_and_pickled(tmp_path):
    model, module = pair(0)
    ptn.save(tmp_path / "net.safetensors", model)
    assert ptn.tree_equal(ptn.load(tmp_path / "net.safetensors", pair(1)[0]), model)
    (tmp_path / "net.pkl").write_bytes(pickle.dumps((model.eval(), X.numpy())))
    script = "import pickle, sys; m, x = pickle.load(open(sys.argv[1], 'rb')); print(m(x).sum())"
    command = [sys.executable, "-c", script, tmp_path / "net.pkl"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(module.eval()(X).sum().item(), rel=1e-4)


def test_it_runs_in_bfloat16():
    model, module = pair()
    expected = module.eval()(X)
    narrow = model.eval().bfloat16()(jnp.asarray(X.numpy(), jnp.bfloat16))
    mixed = model.eval().autocast(jnp.bfloat16)(X)
    for output in (narrow, mixed):
        assert output.dtype == jnp.bfloat16
        assert_close(output.astype(jnp.float32), expected, tolerance=0.02)


def test_many_sizes_share_one_capture(monkeypatch):
    model, module = pair()
    model, module, recorded = model.eval().replace(rate=0.25), module.eval(), []
    record = captures.record
    monkeypatch.setattr(captures, "record", lambda *args: recorded.append(1) or record(*args))
    for size in (6, 2, 3, 4, 5):
        assert jax.eval_shape(model, X[:size].numpy()).shape == (size, 3)
    assert len(recorded) == 3  # The second size is captured with numbers and with symbols.


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: dict
    absent: torch.Tensor | None = None


Pair = collections.namedtuple("Pair", "low high")


def test_keyword_inputs_and_named_outputs_keep_their_names():
    class Named(torch.nn.Module):
        def forward(self, x, *, shift=None, power=1):
            x = (x if shift is None else x + shift["by"]) ** power
            return Result(x.sum(), {"range": Pair(x.min(), x.max()), "best": x.max(0)})

    x = np.array([1.0, 3.0, 2.0], np.float32)
    model = ptn.from_torch(Named(), x, shift={"by": x})
    result = jax.jit(lambda x: model(x, shift={"by": x}, power=2))(x)
    assert result.total == result["total"] == result[0] == 56 and result.absent is None
    assert result.parts["range"].high == 36 and result.parts["best"].indices == 1
    assert model(x=x).total == 6


SHIFT = 1.0


def test_a_second_import_sees_that_a_global_has_changed(monkeypatch):
    class Shifted(torch.nn.Module):
        def forward(self, x):
            return x + SHIFT

    run = jax.jit(lambda model: model(jnp.zeros(())))
    first = ptn.from_torch(Shifted(), torch.zeros(()))
    assert run(first) == 1
    monkeypatch.setattr(sys.modules[__name__], "SHIFT", 2.0)
    assert run(ptn.from_torch(Shifted(), torch.zeros(()))) == 2
