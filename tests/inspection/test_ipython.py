"""A real IPython shell, in a process of its own: what it displays and what it completes."""

import json
import os
import subprocess
import sys

import pytest

SESSION = '''
import json, sys
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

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
    with capture_output() as captured:
        shell.run_cell(cell).raise_error()
    return [sorted(output.data) for output in captured.outputs]

every, shell.display_formatter.active_types = shell.display_formatter.active_types, ["text/plain"]
report["terminal"] = shown("model")
report["imported"] = [name for name in ("treescope", "matplotlib") if name in sys.modules]
shell.display_formatter.active_types = every
for cell in ["model", "summary", "net.plot_gradients()", "layer.plot()", "figure = layer.plot()"]:
    report[cell] = shown(cell)

for jedi in (True, False):
    shell.Completer.use_jedi = jedi
    for text in json.loads(sys.argv[1]):
        with provisionalcompleter():
            found = shell.Completer.completions(text, len(text))
            report[f"{jedi} {text}"] = [text[: each.start] + each.text for each in found]
print(json.dumps(report))
'''

COMPLETIONS = {
    "model.he": "model.heads",
    "model.body.fi": "model.body.first",
    "model.body.first.we": "model.body.first.weight",
    "body['fi": "body['fir-tree",
    "heads['va": "heads['va.riance",
    "model.body['fi": "model.body['fir-tree",
    "model.heads['va": "model.heads['value",
    "net.blobs['body.f": "net.blobs['body.first",
    "net.layers['he": "net.layers['heads.value",
    "net.params['bo": "net.params['body.first",
    "summary.layers['bo": "summary.layers['body.first",
    "layer.in_f": "layer.in_features",
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("ipython"))
    settings = {"IPYTHONDIR": folder, "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    command = [sys.executable, "-c", SESSION, json.dumps([*COMPLETIONS])]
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


@pytest.mark.parametrize("jedi", [True, False])
@pytest.mark.parametrize("text", COMPLETIONS)
def test_tab_offers_children_and_names(report, jedi, text):
    assert COMPLETIONS[text] in [found.rstrip("']") for found in report[f"{jedi} {text}"]]
