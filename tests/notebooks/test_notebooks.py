"""Each notebook runs from top to bottom, and its committed outputs are clean and small.

The notebooks assert their own claims. Nothing is written back to them here: to renew their outputs,
run `jupyter execute --inplace notebooks/*.ipynb`.
"""

import os
import re
import tempfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def run(notebook):
    """Execute every cell in memory, in a new kernel of this interpreter."""
    # Not pytest's tmp_path, which can be too long for the name of a socket.
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(
            # With nowhere to look for installed kernels, Jupyter uses sys.executable.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=f"{folder}/kernel.json",
            transport="ipc",
            ip=f"{folder}/kernel",
        )
        client = NotebookClient(
            notebook, km=manager, timeout=600, resources={"metadata": {"path": FOLDER}}
        )
        environment = {
            **os.environ,
            "IPYTHONDIR": folder,
            # A first download prints a bar, and advice to log in.
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_VERBOSITY": "error",
        }
        environment.pop("MPLBACKEND", None)  # or the kernel would show no figure
        return client.execute(env=environment, cleanup_kc=True)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def complaints(notebook):
    """Errors and whatever went to stderr, as warnings do."""
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def pictures(notebook):
    return sum(kind.startswith("image/") for o in outputs(notebook) for kind in o.get("data", {}))


def test_there_are_eight_lessons():
    assert [path.name[:3] for path in NOTEBOOKS] == [f"0{number}_" for number in range(1, 9)]


def test_a_warning_counts_as_a_complaint():
    cell = nbformat.v4.new_code_cell("import warnings; warnings.warn('look out')")
    (complaint,) = complaints(run(nbformat.v4.new_notebook(cells=[cell])))
    assert "look out" in complaint.text


@each_notebook
def test_runs_with_no_error_or_warning(path):
    committed, fresh = nbformat.read(path, 4), run(nbformat.read(path, 4))
    assert complaints(fresh) == []
    assert pictures(fresh) == pictures(committed) > 0


@each_notebook
def test_is_committed_as_one_clean_small_run(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert complaints(notebook) == []
    assert path.stat().st_size < 250_000
    for output in outputs(notebook):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert not re.search(r"(?<!\w)/\w+/\w", text), "a machine's path"
        assert "\r" not in text, "a progress bar"


@each_notebook
def test_links_lead_to_files(path):
    prose = "\n".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    links = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert links and [link for link in links if not (FOLDER / link).exists()] == []
