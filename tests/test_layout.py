"""Each package imports only what docs/architecture.md allows, and only through an `__init__.py`."""

import ast
import graphlib
import re
from pathlib import Path

import pytreenet

PACKAGE = Path(pytreenet.__file__).parent

# Every package may also import `_base`.
MAY_IMPORT = {
    "_base": set(),
    "kernels": set(),
    "_fingerprints": set(),
    "core": {"_fingerprints"},
    "extend": {"core"},
    "nn": {"extend", "kernels"},
    "checkpoint": {"core"},
    "display": {"core"},
    "inspection": {"core", "display", "kernels"},
    "metrics": {"core", "display"},
    "training": {"core", "checkpoint", "inspection", "display", "kernels", "metrics"},
    "callbacks": {"training", "checkpoint", "display"},
    "models": {"extend", "nn", "checkpoint"},
    "interop": {
        "core",
        "_fingerprints",
        "extend",
        "nn",
        "kernels",
        "inspection",
        "checkpoint",
        "display",
    },
}

# What a layer may take from `_base`: shorthand for JAX and for messages, which holds no state of a
# call. A user's layer needs none of it. All else comes through `extend`.
SHORTHAND = {
    *("describe", "nan_where", "nearest", "printable", "warn_if_discarded", "warn_user"),
    *("is_array", "is_inexact", "is_traced", "to_jax", "widened"),
    *("divisible", "gathered", "mapped_alike", "sharded_like"),
}


def files_of(package):
    folder = PACKAGE / package
    return sorted(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]


def imports(path):
    """The module and the name of each import from pytreenet, with no "pytreenet." before them."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("pytreenet") for alias in node.names), path
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names if node.module.startswith("pytreenet") else ():
                if node.module == "pytreenet":
                    yield alias.name, None
                else:
                    yield node.module.removeprefix("pytreenet."), alias.name


def imports_of_other_packages():
    for package in MAY_IMPORT:
        for path in files_of(package):
            for module, name in imports(path):
                if module.split(".")[0] != package:
                    yield package, path.relative_to(PACKAGE).as_posix(), module, name


def offered_by(package):
    """The names that a package's interface imports or defines."""
    path = PACKAGE / package / "__init__.py" if package != "extend" else PACKAGE / "extend.py"
    body = ast.parse(path.read_text()).body
    imported = {a.name for node in body if isinstance(node, ast.ImportFrom) for a in node.names}
    return imported | {node.name for node in body if isinstance(node, ast.FunctionDef)}


def test_every_package_has_a_rule():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} | {"extend"} == set(
        MAY_IMPORT
    )


def test_only_the_notebook_display_is_imported_against_the_layout():
    upward = {
        (path, module)
        for package, path, module, _ in imports_of_other_packages()
        if module.split(".")[0] not in {"_base", *MAY_IMPORT[package]}
    }
    assert upward == {("core/module.py", "display")}


def test_packages_import_only_each_others_interfaces():
    past_the_interface = [
        (path, module, name)
        for _, path, module, name in imports_of_other_packages()
        if "." in module or (name is not None and name not in offered_by(module))
    ]
    assert past_the_interface == []


def test_layers_use_only_what_a_users_layer_can():
    taken = {
        name
        for package, _, module, name in imports_of_other_packages()
        if package in ("nn", "models") and module == "_base"
    }
    assert taken <= SHORTHAND
    privates = re.compile(r"\._(draft|state|settle|keys|slice|admit)\b")
    layers = files_of("nn") + files_of("models")
    assert [path.name for path in layers if privates.search(path.read_text())] == []


def test_the_core_has_no_import_cycle():
    needs = {
        path.stem: {
            name if module == "core" else module.removeprefix("core.")
            for module, name in imports(path)
            if module.split(".")[0] == "core"
        }
        for path in files_of("core")
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) == set(needs)


def test_no_private_part_of_jax_is_used():
    assert [path for path in PACKAGE.rglob("*.py") if "jax._src" in path.read_text()] == []
