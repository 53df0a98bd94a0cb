import ast
from pathlib import Path

import pytreenet

PACKAGE = Path(pytreenet.__file__).parent
MAY_IMPORT = {
    "core": {"core"},
    "kernels": {"kernels"},
    "nn": {"nn", "kernels", "core"},
    "checkpoint": {"checkpoint", "core"},
    "inspection": {"inspection", "nn", "kernels", "core"},
    "training": {"training", "inspection", "checkpoint", "nn", "kernels", "core"},
    "models": {"models", "checkpoint", "nn", "kernels", "core"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layout():
    assert {p.parent.name for p in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)
    for package, allowed in MAY_IMPORT.items():
        for path in (PACKAGE / package).rglob("*.py"):
            ours = [
                f"{name}.".split(".")[1] for name in imports(path) if name.startswith("pytreenet")
            ]
            assert set(ours) <= allowed, path


def test_no_private_part_of_jax_is_used():
    assert [path for path in PACKAGE.rglob("*.py") if "jax._src" in path.read_text()] == []
