"""What strangers rely on: the names, the types, and an import that costs and touches nothing."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import pytreenet as ptn
from docs import reference

HERE = Path(__file__).parent


def test_the_public_names_and_signatures_are_the_listed_ones():
    """Add to the list by hand. A line may gain optional arguments, and never lose anything."""
    listed = (HERE / "public_names.txt").read_text().splitlines()
    assert sorted(item.call for item in reference.items()) == sorted(listed)


def test_every_public_name_has_a_docstring_and_the_reference_is_current():
    items = [item for item in reference.items() if not item.member and " = " not in item.call]
    assert [item.name for item in items if not item.text] == []
    assert reference.PAGE.read_text() == reference.page(), "Run: make reference"


def test_the_script_that_the_type_checkers_read_also_runs():
    assert runpy.run_path(str(HERE / "typing" / "script.py"))["trainer"].steps == 0


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Trainor"):
        _ = ptn.Trainor


IMPORT = """
import sys, jax, pytreenet as ptn

class Listed(ptn.Module):  # with nothing but the core imported
    items: list

assert len(jax.tree.leaves(Listed([ptn.Parameter(shape=(2,), init=print)]))) == 0
from pytreenet import *
nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), models.ResNet(18)
extras = "huggingface_hub matplotlib orbax safetensors sklearn torch tqdm treescope".split()
assert not sys.modules.keys() & extras, sys.modules.keys() & extras
jax.config.update("jax_num_cpu_devices", 3)  # which JAX refuses once a device has been touched
assert jax.device_count() == 3
"""


def test_importing_and_constructing_touch_no_device_and_load_no_extra():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
