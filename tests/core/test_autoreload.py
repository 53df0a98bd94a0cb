import subprocess
import sys

import pytest

SOURCE = """
import jax, pytreenet as ptn

class Net(ptn.Module):
    w: jax.Array
    tag: str = "default"

    def forward(self):
        return self.w * FACTOR

    @ptn.stateful(jit=True)
    def grow(self):
        self.w += FACTOR
"""

SESSION = """
import os, pathlib, jax
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
def cell(code):
    shell.run_cell(code).raise_error()
cell("%load_ext autoreload")
cell("%autoreload 2")
cell("import jax, edited; old = edited.Net(1.0, 'mine'); print(old(), old.grow().w)")
path = pathlib.Path("edited.py")
path.write_text(path.read_text().replace("* 2", "* 10").replace("+= 2", "+= 10"))
os.utime(path, (path.stat().st_mtime + 5,) * 2)
cell("for m in (old, edited.Net(1.0, 'mine')): print(jax.jit(lambda m: m())(m), m.grow().w, m.tag)")
"""


@pytest.mark.long
def test_autoreload_updates_old_and_new_instances(tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text(SOURCE.replace("FACTOR", "2"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-c", SESSION], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["2.0 3.0", *["10.0 11.0 mine"] * 2], done.stderr
    assert "failed" not in done.stderr
