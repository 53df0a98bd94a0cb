"""A file notices a model whose static values give its weights another meaning."""

import dataclasses
import enum
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pytreenet as ptn
from pytreenet import nn
from pytreenet.models import GPT2
from pytreenet.nn import functional as F

X = np.ones((2, 4), np.float32)


class Mode(enum.Enum):
    ADD, JOIN = 1, 2


@dataclasses.dataclass(frozen=True)
class Options:
    heads: int = 2
    theta: float = 1e4
    epochs: int = 1
    password: str = "hunter2"


class Pair(NamedTuple):
    heads: int


def rotated(x, options):
    return x * options.theta


class Mine(ptn.Module):
    def __init__(self, **fields):
        self.fc = nn.Linear(4, 4)
        for name, value in fields.items():
            setattr(self, name, value)

    def forward(self, x):
        return rotated(self.fc(x), self.options) * self.options.heads * self.table["gain"]

    def settings(self):
        named = self.mode, self._scale, self.words, self.noise_schedule, self.noise, self.act
        return named, self.a, self.b, self.c, self.d, self.name, self.lr, self.out_dir, self.old


class Classifier(ptn.Module):
    def __init__(self, classes, heads=2, depth=2):
        self.classes, self.depth, self.token = classes, depth, np.zeros(4)
        self.body = [nn.MultiheadAttention(4, heads) for _ in range(depth)]
        self.head = nn.Linear(4, classes)

    def sizes(self):
        return self.classes, self.depth


def gpt2(**options):
    return GPT2(5, n_positions=4, n_embd=8, n_layer=2, **{"n_head": 2, **options})


def after_linear(*layers):
    return nn.Sequential(nn.Linear(4, 4), *layers)


def zeros(model):
    """The model with all of its arrays. Nothing is compiled for that."""
    shapes = jax.eval_shape(lambda: model.init(0, X))
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), shapes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def warning_of(*args, **options):
    with pytest.warns(UserWarning, match="other settings") as caught:
        _ = ptn.load(*args, **options)
    assert [each.filename for each in caught] == [__file__]
    return str(caught[0].message)


@pytest.mark.parametrize("suffix", [".safetensors", ".orbax"])
def test_a_gpt2_of_two_heads_in_one_of_four_names_the_field(path, suffix):
    path = path.with_suffix(suffix)
    ptn.save(path, zeros(gpt2()))
    message = warning_of(path, gpt2(n_head=4))
    assert str(path) in message
    assert "h.0.attn.num_heads is 2 in the file and 4 here; and 1 more" in message


@pytest.mark.parametrize(
    ("make", "saved", "other", "field"),
    [
        (lambda eps: nn.LayerNorm(4, eps), 1e-5, 1e-12, "eps"),
        (lambda stride: nn.Conv2d(1, 1, 3, stride), 1, (1, 2), "stride"),
        (lambda padding: nn.Conv2d(1, 1, 3, padding=padding), "same", 0, "padding"),
        (lambda name: nn.Dense(4, name), "relu", "tanh", "activation"),
        (lambda name: nn.Dense(4, name), "relu", None, "activation"),
        (after_linear, nn.ReLU(), nn.Tanh(), "1.__class__"),
        (after_linear, F.relu, jnp.tanh, "1"),
        (lambda slope: after_linear(nn.LeakyReLU(slope)), 0.1, 0.2, "1.negative_slope"),
        (lambda eps: nn.Scan(nn.LayerNorm(4, eps), 1), 0.1, 0.2, "0.eps"),
        (lambda eps: nn.Ensemble(nn.LayerNorm(4, eps), 1), 0.1, 0.2, "members.eps"),
        (lambda mode: Mine(mode=mode), Mode.ADD, Mode.JOIN, "mode"),
        (lambda scale: Mine(_scale=scale), np.float32(2), float("nan"), "_scale"),
        (lambda words: Mine(words=words), ["a"] * 99, ["a"] * 98 + ["b"], "words"),
        (lambda heads: Mine(options=Options(heads)), 2, 4, "options.heads"),
        (lambda theta: Mine(options=Options(theta=theta)), 1e4, 1e5, "options.theta"),
        (lambda heads: Mine(options=Pair(heads)), 2, 4, "options.heads"),
        (lambda heads: Mine(options=type("CFG", (), {"heads": heads})), 2, 4, "options.heads"),
        (lambda name: Mine(noise_schedule=name), "linear", "cosine", "noise_schedule"),
        (lambda gain: Mine(table={"gain": gain}), 1, 2, "table.gain"),
    ],
)
def test_a_value_that_changes_the_output_is_named(path, make, saved, other, field):
    ptn.save(path, zeros(make(saved)))
    _ = ptn.load(path, make(saved))
    assert f": {field} is " in warning_of(path, make(other))


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (gpt2(), gpt2().eval().requires_grad_(False).autocast(jnp.bfloat16)),
        (gpt2(), gpt2(attn_pdrop=0, resid_pdrop=0.5, embd_pdrop=0, eos_token_id=1)),
        (after_linear(nn.BatchNorm1d(4)), after_linear(nn.BatchNorm1d(4, momentum=None))),
        (after_linear(nn.Dropout(), nn.Softmax(1)), after_linear(nn.Identity(), nn.Identity())),
        (after_linear(nn.MaxPool2d(2)), after_linear(nn.MaxPool2d((2, 2), 2))),
        (nn.Conv2d(1, 1, 3, padding="same"), nn.Conv2d(1, 1, 3, padding=1)),
        (nn.Conv2d(1, 1, 3, padding="valid"), nn.Conv2d(1, 1, 3)),
        (nn.GRU(4, 4, 2, dropout=0.5), nn.GRU(4, 4, 2, batch_first=True)),
        (nn.Dense(4), nn.Linear(4, 4)),
        (Mine(a=1, b=[1, 2], c=0.1, d=np.nan), Mine(a=1.0, b=(1, 2), c=np.float32(0.1), d=np.nan)),
        (Mine(name="a", lr=1, out_dir="a", old=1), Mine(name="b", lr=2, out_dir="b", new=2)),
        (Mine(act=lambda x: x, options=Options()), Mine(act=rotated, options=Options(epochs=9))),
        (Mine(run_id="a", epochs=1, noise=0.1), Mine(run_id="b", epochs=2, noise=0)),
        (nn.Conv2d(2, 2, 1, padding="same"), nn.Conv2d(2, 2, 1)),
    ],
    ids=range(14),
)
def test_what_a_correct_program_may_change_is_quiet(path, saved, like):
    ptn.save(path, zeros(saved))
    assert ptn.load(path, like).state_dict().keys() == zeros(saved).state_dict().keys()


def test_a_file_holds_no_option_that_the_model_does_not_use(path):
    ptn.save(path, zeros(Mine(options=Options())))
    assert b"options.heads" in path.read_bytes() and b"hunter2" not in path.read_bytes()


def test_transfer_learning_is_quiet_unless_the_loaded_part_differs(path):
    ptn.save(path, zeros(Classifier(10)))
    without_head = {"only": ["token", "body"]}
    for like, options in [
        (lambda heads: Classifier(3, heads), without_head),
        (lambda heads: Classifier(3, heads), {"rename": {"head": None}, **without_head}),
        (lambda heads: Classifier(10, heads, depth=1), {"rename": {"body.1": None}}),
        (lambda heads: Mine(a=Classifier(10, heads)), {"rename": {"": "a"}, "only": "a"}),
    ]:
        _ = ptn.load(path, like(2), **options)
        assert "body.0.num_heads is 2 in the file and 4" in warning_of(path, like(4), **options)


def test_a_partial_file_says_nothing_of_the_modules_that_it_lacks_a_part_of(path):
    ptn.save(path, zeros(Classifier(10)), only=["token", "body"])
    headless = Classifier(0, 4).replace(head=nn.Identity())
    assert "classes" not in warning_of(path, headless)


def test_a_scan_is_compared_with_its_plain_blocks(path):
    ptn.save(path, zeros(nn.Scan(after_linear(nn.ELU(1.0)), 2)))
    plain = nn.Sequential(after_linear(nn.ELU(1.0)), after_linear(nn.ELU(2.0)))
    assert ": 1.1.alpha is 1.0 in the file and 2.0 here. " in warning_of(path, plain)


def test_fit_warns_when_it_resumes_another_model_but_not_another_way_of_training(path):
    def fit(slope, epochs, **options):
        model = zeros(after_linear(nn.LeakyReLU(slope)))
        trainer = ptn.Trainer(model, optax.sgd(0.1), **{"loss": nn.HuberLoss(), **options})
        return trainer.fit((X, X), epochs=epochs, checkpoint=path)

    fit(0.1, epochs=1)
    fit(0.1, epochs=2, loss=nn.HuberLoss(delta=2.0))
    assert ": 1.negative_slope is 0.1" in warning_of(path, after_linear(nn.LeakyReLU(0.2)))
    with pytest.warns(UserWarning, match=r"model\.1\.negative_slope is 0\.1 in the file and 0\.2"):
        fit(0.2, epochs=3)


def test_any_one_changed_number_in_a_random_tree_is_named(path):
    def tree(rand, at, changed, names):
        names.append(f"{at}gain")
        count = rand.randrange(3 - at.count("."))
        children = {f"c{i}": tree(rand, f"{at}c{i}.", changed, names) for i in range(count)}
        return Mine(gain=rand.random() + (f"{at}gain" == changed), **children)

    for seed in range(8):
        names = []
        ptn.save(path, tree(random.Random(seed), "", None, names).to_empty())
        changed = random.Random(seed).choice(names)
        message = warning_of(path, tree(random.Random(seed), "", changed, []))
        assert f": {changed} is " in message and "more" not in message
