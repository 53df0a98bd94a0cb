"""Every public layer documents its arguments and has an example. tests/test_docs.py runs those."""

import doctest
import inspect
import re

import pytest

from pytreenet import nn

PUBLIC = [getattr(nn, name) for name in nn.__all__ if name not in ("functional", "init", "utils")]
LAYERS = [layer for layer in PUBLIC if layer.__module__.startswith("pytreenet.nn.")]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)


def own_docstring(layer):
    """Unlike `inspect.getdoc`, this never falls back on the docstring of a base class."""
    return inspect.cleandoc(layer.__doc__ or "")


def documented_arguments(layer):
    """The names before the colon of each entry in the list under "Arguments:"."""
    _, _, section = own_docstring(layer).partition("\nArguments:\n\n")
    entries = re.findall(r"^- ([^:]*):", section, flags=re.MULTILINE)
    return re.findall(r"`\**(\w+)`", " ".join(entries))


def test_only_the_core_classes_are_left_out():
    left_out = {layer.__name__ for layer in PUBLIC if layer not in LAYERS}
    assert left_out == {"Buffer", "Module", "ModuleDict", "ModuleList", "Parameter"}


@each_layer
def test_a_layer_has_an_example_that_constructs_it_and_shows_a_result(layer):
    examples = doctest.DocTestParser().get_examples(own_docstring(layer))
    assert any(f"nn.{layer.__name__}(" in example.source for example in examples)
    assert any(example.want for example in examples)


@each_layer
def test_a_layer_lists_exactly_the_arguments_of_its_constructor(layer):
    assert sorted(documented_arguments(layer)) == sorted(inspect.signature(layer).parameters)
