"""`export`, through ".jax" files. The ONNX files are tested in tests/parity/."""

import collections
import dataclasses
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytreenet as ptn
from pytreenet import nn

X = np.random.default_rng(0).standard_normal((7, 9, 4), np.float32)
EXAMPLE = X[:2, :3]
Pair = collections.namedtuple("Pair", "low high")

WITHOUT_US = """
import sys
sys.modules["pytreenet"] = None
import jax, numpy as np
net = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
np.save(sys.argv[2], net.call(np.load(sys.argv[2]))["scores"])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.jax"


def opened(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def shapes_in(path):
    return [str(kind.shape) for kind in opened(path).in_avals]


class Net(ptn.Module):
    def __init__(self):
        self.gru = nn.GRU(4, 4, batch_first=True)
        self.stem = nn.Sequential(nn.Conv1d(4, 3, 3, padding=1), nn.ReLU(), nn.MaxPool1d(3, 2, 1))
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        features = self.stem(self.gru(x)[0].swapaxes(1, 2)).mean(2)
        return collections.UserDict(scores=self.head(features))


def test_a_file_runs_at_other_sizes_in_a_process_without_this_library(path):
    model = jax.jit(Net().init)(0).eval()
    ptn.export(path, model, EXAMPLE, shapes="b, t")
    assert set(re.findall(r"custom_call @(\w+)", opened(path).mlir_module())) <= {"shape_assertion"}
    np.save(numbers := path.with_suffix(".npy"), X)
    subprocess.run([sys.executable, "-c", WITHOUT_US, path, numbers], check=True)
    expected = jax.jit(lambda model: model(X)["scores"])(model)
    np.testing.assert_allclose(np.load(numbers), expected, atol=1e-5)


@dataclasses.dataclass
class Report:
    total: jax.Array
    note: None = None


def test_inputs_and_outputs_keep_their_names_and_settings_are_fixed(path):
    def function(x, negate, *, z, a, scale):
        y = (-x if negate else x) * scale
        return {"z": y + z["w"] - z["b"], "a": Pair(a.low, [2 * a.high]), "r": Report(y.sum())}

    def inputs(n):
        return {"z": {"w": X[:n, 0, 0], "b": X[:n, 0, 1]}, "a": Pair(X[:n, 1], X[:n, 2])}

    ptn.export(path, function, X[:1, 0, 2], True, **inputs(1), scale=3)
    given = inputs(7)
    y = opened(path).call(X[:, 0, 2], z=given["z"], a=given["a"]._asdict())
    np.testing.assert_allclose(y["z"], -3 * X[:, 0, 2] + X[:, 0, 0] - X[:, 0, 1], atol=1e-5)
    np.testing.assert_array_equal(y["a"]["low"], X[:, 1])
    np.testing.assert_array_equal(y["a"]["high"][0], 2 * X[:, 2])
    assert y["r"] == {"total": pytest.approx(-3 * X[:, 0, 2].sum(), abs=1e-5), "note": None}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (None, ["(batch, 3, 4)", "(batch,)", "(batch_2,)"]),
        ("_", ["(2, 3, 4)", "(2,)", "(5,)"]),
        (["n, _, 2*w, ...", None, "_"], ["(n, 3, 2*w)", "(n,)", "(5,)"]),
        ({"z": "t + 4"}, ["(batch, 3, 4)", "(batch,)", "(t + 4,)"]),
    ],
)
def test_shapes_frees_the_axes_that_it_names(path, shapes, expected):
    ptn.export(path, lambda x, y, z: x, EXAMPLE, X[:2, 0, 0], X[:5, 0, 0], shapes=shapes)
    assert shapes_in(path) == expected


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("b, t, c, d", "has 4 axes, and any input has at most 3"),
        ("b, b", "where the example has 3, but b is 2 on an earlier axis"),
        ("b, 2*t", "Give an example in which t is a whole number"),
        ("b, 5", 'where the example has 3. Write "_"'),
        ("b, t*t", "Expected a name such as"),
        ("b, t?", "Expected a name such as"),
        ("b, lambda", "Expected a name such as"),
        (["b", "b"], "has 2 entries, but the inputs are x"),
        ({"xs": "b"}, "'xs', which is no input. Did you mean 'x'"),
        (2, "must be a string"),
        ([2], "must be a string"),
    ],
)
def test_bad_shapes_are_explained(path, shapes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ptn.export(path, lambda x: x, EXAMPLE, shapes=shapes)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.shape[0] == 1 else 2 * x, "At b=1, t=3, the file's 'output' differs"),
        (lambda x: x if x.shape[1] == 3 else 2 * x, "At b=2, t=3, the file's 'output' differs"),
        (lambda x: x if x.shape[1] % 2 else 2 * x, "At b=5, t=4, the file's 'output' differs"),
        (lambda x: x[0] if x.shape[0] == 1 else x, "has shape"),
        (lambda x: (x,) if x.shape[1] == 1 else (x, x), "the model gives 1 arrays and the file 2"),
        (lambda x: x if x.shape[0] > 1 else 2 * x, "takes another way than for 2 <= b"),
    ],
)
def test_a_branch_on_a_free_size_is_refused_and_the_old_file_stays(path, function, message):
    path.write_text("old")
    with pytest.raises(ValueError, match=re.escape(message)):
        ptn.export(path, function, np.zeros((2, 3)), shapes="b, t")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + jnp.arange(5.0)[None, : x.shape[1]], "t <= 5|out of bounds"),
        (lambda x: x if x.shape[1] < 6 else -x, "t <= 5"),
    ],
)
def test_a_limit_on_a_size_goes_into_the_file(path, function, message):
    ptn.export(path, function, X[:1, :3, 0], shapes="_, t")
    np.testing.assert_array_equal(opened(path).call(X[:1, :5, 0]), function(X[:1, :5, 0]))
    with pytest.raises(ValueError) as caught:
        opened(path).call(X[:1, :6, 0])
    assert re.search(message, f"{caught.value} {caught.value.__cause__}")


@pytest.mark.parametrize(
    "is_special", [lambda s, t: t % 8 == 0, lambda s, t: s == t], ids=["multiple", "equal"]
)
def test_a_branch_on_round_or_equal_sizes_is_refused(path, is_special):
    def model(x, y):
        return -x if is_special(x.shape[1], y.shape[1]) else x

    with pytest.raises(ValueError, match="s=32, t=32, the file's 'output' differs"):
        ptn.export(path, model, np.ones((1, 3)), np.ones((1, 5)), shapes=["_, s", "_, t"])


def test_one_integer_in_a_thousand_may_differ_and_no_more(path):
    def labels(x, flipped):
        y = jnp.zeros((x.shape[0], 1000), int)
        return y.at[:, :flipped].set(1) if x.shape[0] == 1 else y

    ptn.export(path, labels, X[:1], 1)
    with pytest.raises(ValueError, match="differs from the model's in 2 of 1000 values"):
        ptn.export(path, labels, X[:1], 2)


def test_a_size_that_the_model_rejects_is_not_tried(path):
    def differences(x):
        if x.shape[0] < 2:
            raise ValueError("Too short.")
        return x[1:] - x[:-1]

    ptn.export(path, differences, X[:2, 0, 0])
    np.testing.assert_allclose(opened(path).call(X[:, 0, 0]), np.diff(X[:, 0, 0]))


def test_code_that_needs_a_python_size_is_named_with_the_fix(path):
    class Count(ptn.Module):
        def forward(self, x):
            return x / len(x)

    model = nn.Sequential(nn.Identity(), Count()).eval()
    with pytest.raises(TypeError, match=r'(?s)In layer .*1 \(Count\).*write "_"'):
        ptn.export(path, model, EXAMPLE)
    ptn.export(path, model, EXAMPLE, shapes="_, t")


def test_training_mode_is_refused_with_the_fix(path):
    model = nn.Sequential(nn.Identity(), nn.Dropout())
    with pytest.raises(ValueError, match=r"The model is in training mode.*model\.eval\(\)"):
        ptn.export(path, model.forward, EXAMPLE)
    with pytest.raises(ValueError, match=r"The layer 1 \(Dropout\) is in training mode"):
        ptn.export(path, model.eval().set_submodule("1", nn.Dropout()), EXAMPLE)


def test_a_method_of_a_sharded_model_exports_for_one_device(path):
    class Coder(ptn.Module):
        fc: nn.Linear

        def encode(self, x):
            return self.fc(x)

    model = Coder(nn.Linear(4, 8)).init(0).eval()
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("model",))):
        ptn.export(path, ptn.shard(model, mesh, {"*": "model"}).encode, EXAMPLE[:1])
    assert opened(path).nr_devices == 1
    np.testing.assert_allclose(opened(path).call(X[:, :3]), model.encode(X[:, :3]), atol=1e-5)


def test_a_call_of_python_is_refused_with_its_layer(path):
    class Talk(ptn.Module):
        def forward(self, x):
            jax.debug.print("{}", x)
            return x

    with pytest.raises(NotImplementedError, match=r"layer 0 \(Talk\) .*'debug_\w+', which calls"):
        ptn.export(path, nn.Sequential(Talk()).eval(), EXAMPLE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("net.pt", jnp.sin, X), "must end in .onnx or .jax"),
        ((nn.ReLU(), "net.jax", X), "The path comes first"),
        (("net.jax", X), "takes the path and then a model"),
        (("net.jax", nn.ReLU().eval()), "needs an example"),
        (("net.jax", lambda x: {"label": "cat"}, X), "The model's label is 'cat'"),
        (("net.jax", lambda x: None, X), "returns no array"),
        (("net.jax", nn.Linear(4, 2).eval(), X), "init"),
        (("net.jax", nn.ReLU().eval(), X[:0]), "a whole number above 0"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=re.escape(message)):
        ptn.export(*arguments)
    assert not list(tmp_path.iterdir())


def test_weights_past_two_gigabytes_are_refused_before_they_are_read(path):
    huge = np.broadcast_to(np.float32(1), (2**15, 2**14 + 1))  # This takes no memory.
    with pytest.raises(ValueError, match=r"The weights take 2\.15 GB"):
        ptn.export(path, lambda x: jax.lax.dot(x, huge), np.ones((1, 2**15), np.float32))


def test_a_missing_onnx_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[onnx]"')):
        ptn.export(tmp_path / "net.onnx", jnp.sin, X)
