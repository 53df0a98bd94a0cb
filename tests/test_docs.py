"""Every example in the manual and in the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import pytreenet as ptn

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
NEED_PYTORCH = "pytreenet.interop.importing."
MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(ptn.__path__, "pytreenet.")
    if not module.name.startswith(NEED_PYTORCH)
]
NAMES = {"ptn": ptn, "nn": ptn.nn, "F": ptn.nn.functional, "jax": jax, "jnp": jnp, "optax": optax}
NAMES |= {"extend": ptn.extend, "callbacks": ptn.callbacks, "metrics": ptn.metrics}
DOCTESTS = [t for m in MODULES for t in doctest.DocTestFinder().find(m, globs=NAMES) if t.examples]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page):
    text, scope = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks give the line
        exec(compile(padding + block[1], str(page), "exec"), scope)


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_a_docstrings_example_gives_what_it_shows(test):
    assert doctest.DocTestRunner().run(test).failed == 0
