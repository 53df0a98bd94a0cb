"""A control character in a name or a path is shown as text, and never reaches a terminal."""

import json
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import treescope
from safetensors.numpy import save_file

import pytreenet as ptn
from pytreenet import _idx, nn
from pytreenet.models import GPT2

# An escape, a bell, a carriage return, a line break, a C1 escape and a right-to-left override.
NAME = "é\x1b[2J\x07\r\n\x9b\u202ez"
SHOWN = r"é\x1b[2J\x07\r\n\x9b\u202ez"
X = np.ones((2, 3), np.float32)


class Net(ptn.Module):
    def __init__(self, layer):
        self.layers = {NAME: layer}

    def forward(self, x):
        return self.layers[NAME](x)


class Odd(ptn.Module):
    """Has the name in every place that a repr shows."""

    def __init__(self):
        self.arrays, self.text = {NAME: X, "alias": X}, NAME
        setattr(self, NAME, type(NAME, (nn.ReLU,), {})())
        setattr(self, f"{NAME}2", type(NAME, (), {})())
        self.tie("arrays.alias", f"arrays.{NAME}")


def net(layer=None):
    return Net(nn.Linear(3, 3) if layer is None else layer).to_empty()


def check(text):
    assert SHOWN in text or SHOWN.replace("\\", "\\\\") in text  # `KeyError` shows a repr.
    assert text.replace("\n", "").isprintable() and "\n" + SHOWN[-11:] not in text


def inspected():
    return ptn.inspect(net(), X, loss=lambda y: {NAME: y.sum()})


@pytest.mark.parametrize(
    "make",
    [
        net,
        Odd,
        lambda: ptn.summary(net(), X),
        lambda: ptn.summary(net(), X).layers,
        inspected,
        lambda: inspected().params,
        lambda: inspected().layers,
        lambda: inspected().layers[0],
        lambda: inspected().blobs[-1],
        lambda: jax.tree.structure(net()),
    ],
)
def test_in_text_and_in_html(make):
    value = make()
    check(repr(value))
    if hasattr(type(value), "_repr_html_"):
        check(value._repr_html_())
    if isinstance(value, ptn.Module):
        check(value._repr_mimebundle_()["text/html"])
        check(treescope.render_to_text(value))


@pytest.mark.long
def test_in_a_figure():
    inspection = inspected()
    check(inspection.blobs[-1].plot().axes[0].get_title())
    check(inspection.plot_gradients().axes[1].get_yticklabels()[0].get_text())


def test_in_the_progress_bar(capsys):
    trainer = ptn.Trainer(net(), optax.sgd(0.1), loss=nn.MSELoss())
    _ = trainer.fit((X, X), metrics={NAME: lambda y, _: y.mean()}, progress=True)
    check(capsys.readouterr().err.replace("\r", ""))


def foreign_file(folder, dtype=np.float32):
    save_file({f"layers.{NAME}.weight": np.ones((3, 3), dtype)}, folder / "file")
    return folder / "file"


def named(folder, text=None):
    """A path in a new folder that has the name. With `text`, there is a file at that path."""
    (folder / NAME).mkdir()
    if text is not None:
        (folder / NAME / "config.json").write_text(text)
    return folder / NAME / "config.json"


def unknown_option(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", NAME: 1}))
    return GPT2.from_pretrained(folder)


FAULTS = {
    "undrawn": lambda _: Net(nn.Linear(3, 3))(X),
    "undrawn state": lambda _: Net(nn.Linear(3, 3)).state_dict(),
    "unbuilt": lambda _: Net(nn.Dense(3)).init(0),
    "bad initialiser": lambda _: Net(nn.Linear(3, 3, weight_init=lambda *_: X)).init(0),
    "wrong input": lambda _: net()(X.T),
    "no rng": lambda _: Net(nn.Dropout())(X),
    "no such layer": lambda _: net().get_submodule("other"),
    "unlike models": lambda _: ptn.stack([net(), net(nn.Linear(3, 2))]),
    "a stack": lambda _: ptn.stack([net()] * 2)(X),
    "missing key": lambda _: net().load_state_dict({}),
    "skipped key": lambda _: net().load_state_dict({}, strict=False),
    "wrong size": lambda _: net().with_arrays({f"layers.{NAME}.bias": X}),
    "not numbers": lambda _: net().with_arrays({f"layers.{NAME}.bias": ["a"] * 3}),
    "tied values": lambda _: Odd().with_arrays({"arrays.alias": X, f"arrays.{NAME}": 2 * X}),
    "frozen since": lambda _: ptn.Optimizer(net(), optax.sgd(1)).step(Odd(), {}),
    "no such blob": lambda _: inspected().blobs["other"],
    "no gradient": lambda _: ptn.inspect(net(), X).blobs[-1].plot(diff=True),
    "no filters": lambda _: ptn.inspect(Net(nn.ReLU()), X).layers[0].plot(),
    "nan": lambda _: ptn.Trainer(
        net(nn.Sequential(nn.Linear(3, 3), jnp.log)), optax.sgd(1), loss=nn.MSELoss()
    ).fit((X, X)),
    "unexpected array": lambda folder: ptn.load(foreign_file(folder), nn.Linear(3, 3)),
    "quantised": lambda f: ptn.load(foreign_file(f, np.int8), Net(nn.Linear(3, 3, bias=False))),
    "unstorable": lambda folder: ptn.save(folder / "a", Net(jnp.zeros(2, jnp.int4))),
    "missing file": lambda folder: ptn.load(named(folder), net()),
    "missing folder": lambda folder: ptn.load(named(folder).with_suffix(".orbax"), net()),
    "empty folder": lambda folder: ptn.load(named(folder).parent, net()),
    "bad file": lambda folder: ptn.load(named(folder, "text"), net()),
    "missing shard": lambda f: ptn.load(named(f, '{"weight_map": {"a": "b"}}'), net()),
    "folder for a file": lambda folder: ptn.save(named(folder).parent, net()),
    "unwritable": lambda folder: ptn.save(named(folder, "") / "file", net()),
    "bad config": lambda folder: GPT2.from_pretrained(named(folder, "{").parent),
    "no weights": lambda f: GPT2.from_pretrained(named(f, '{"model_type": "gpt2"}').parent),
    "unknown option": unknown_option,
    "bad data": lambda folder: _idx.read(named(folder, "text"), 3),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_in_an_error_or_a_warning(tmp_path, fault):
    with pytest.raises(Exception) as caught:
        _ = FAULTS[fault](tmp_path)
    check("".join(traceback.format_exception_only(caught.value)))
