"""A real IPython shell, in a process of its own: what it displays and what it completes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

SESSION = '''
import json, sys
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

class Shell(InteractiveShell):
    def enable_gui(self, gui=None):
        pass

shell, report = Shell.instance(), {}
shell.run_cell("""
import jax.numpy as jnp, pytreenet as ptn
from pytreenet import nn

class Net(ptn.Module):
    def __init__(self):
        self.body = nn.Sequential({"first": nn.Linear(2, 2), "fir-tree": nn.ReLU()})
        self.heads = {"value": nn.Linear(2, 1), "va.riance": nn.Linear(2, 1)}
    def forward(self, x):
        return self.heads["value"](self.body(x))

model = Net().init(0)
body, heads = model.body, model.heads
net = ptn.inspect(model, jnp.ones(2), loss=jnp.sum)
summary = ptn.summary(model, jnp.ones(2))
layer = net.layers["body.first"]
""").raise_error()

def shown(cell):
    outputs = []
    keep = lambda data, *args, **kwargs: outputs.append(sorted(data))
    shell.displayhook.write_format_data = shell.display_pub.publish = keep
    shell.run_cell(cell).raise_error()
    return outputs

every, shell.display_formatter.active_types = shell.display_formatter.active_types, ["text/plain"]
report["terminal"] = shown("model")
report["imported"] = [name for name in ("treescope", "matplotlib") if name in sys.modules]
shell.display_formatter.active_types = every
for cell in ["model", "summary", "net.plot_gradients()", "layer.plot()", "figure = layer.plot()"]:
    report[cell] = shown(cell)

for setting in ("jedi", "no jedi", "no jedi, trusted", "jedi, trusted"):
    shell.Completer.use_jedi = setting.startswith("jedi")
    if "trusted" in setting:
        shell.run_cell(sys.argv[2]).raise_error()
    for text in json.loads(sys.argv[1]):
        with provisionalcompleter():
            found = shell.Completer.completions(text, len(text))
            report[f"{setting} {text}"] = [text[: each.start] + each.text for each in found]
print()
print(json.dumps(report))
'''

COMPLETIONS = {
    "model.he": "model.heads",
    "body['fi": "body['fir-tree",
    "heads['va": "heads['va.riance",
    "net.blobs['body.f": "net.blobs['body.first",
    "net.layers['he": "net.layers['heads.value",
    "net.params['bo": "net.params['body.first",
    "summary.layers['bo": "summary.layers['body.first",
    "layer.in_f": "layer.in_features",
}
# IPython's own evaluator, unlike jedi, goes through no `__getattr__` until it is told that it may.
CHAINS = {"model.body.fi": "model.body.first", "model.body.first.we": "model.body.first.weight"}
KEYS = {"model.body['fi": "model.body['fir-tree", "model.heads['va": "model.heads['value"}
EVERY = COMPLETIONS | CHAINS | KEYS
MANUAL = (Path(__file__).parents[2] / "docs/notebooks.md").read_text()
TRUST = next(line for line in MANUAL.splitlines() if line.startswith("%config"))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("ipython"))
    settings = {"IPYTHONDIR": folder, "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    command = [sys.executable, "-c", SESSION, json.dumps([*EVERY]), TRUST]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_terminal_gets_text_and_imports_no_drawing_library(report):
    assert report["terminal"] == [["text/plain"]] and report["imported"] == []


def test_a_notebook_gets_html_with_no_set_up(report):
    assert report["model"] == report["summary"] == [["text/html", "text/plain"]]


def test_a_figure_shows_exactly_once(report):
    assert report["net.plot_gradients()"] == report["layer.plot()"] == [["image/png", "text/plain"]]
    assert report["figure = layer.plot()"] == []


@pytest.mark.parametrize(
    "setting, wanted",
    [
        ("jedi", COMPLETIONS | CHAINS),
        ("no jedi", COMPLETIONS),
        ("jedi, trusted", EVERY),
        ("no jedi, trusted", EVERY),
    ],
)
def test_tab_offers_children_and_names(report, setting, wanted):
    for text, whole in wanted.items():
        assert whole in [found.rstrip("']") for found in report[f"{setting} {text}"]], text
