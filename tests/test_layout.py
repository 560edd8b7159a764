"""Packages import each other in one direction only, and all of them are distributed."""

import ast
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

from support import ROOT

IMPORT_ORDER = ["runtime", "data", "models", "attacks", "evaluation", "training", "defense", "demo", "workflow"]


def find_imported_packages(source, relative_path):
    """Return the top-level vlarmor packages that `source`, the module at `relative_path`, imports.

    Relative imports that stay inside the module's top-level package are excluded, at any nesting depth.
    """
    parent_parts = ["vlarmor", *relative_path.parent.parts]
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not 0 < node.level < len(parent_parts):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(parent_parts))
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("vlarmor.")}


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("data/pairs.py", "from ..runtime.files import read_json", {"runtime"}),
        ("data/pairs.py", "from .. import models, attacks", {"models", "attacks"}),
        ("data/pairs.py", "import os, vlarmor.models.base", {"models"}),
        ("data/pairs.py", "def load():\n    from vlarmor import demo", {"demo"}),
        ("data/shards/reader.py", "from ...models import load_model", {"models"}),
        ("data/shards/__init__.py", "from ... import models", {"models"}),
        ("attacks/text/search.py", "from ..models import Model\nfrom . import models", set()),
    ],
)
def test_find_imported_packages_resolves_import_levels(path, source, expected):
    assert find_imported_packages(source, Path(path)) == expected


@pytest.mark.parametrize("package", IMPORT_ORDER)
def test_package_imports_only_earlier_packages(package):
    allowed = set(IMPORT_ORDER[: IMPORT_ORDER.index(package)])
    all_imported = set()
    for path in [*(ROOT / package).rglob("*.py"), *(ROOT / package).rglob("*.pyi")]:
        imported = find_imported_packages(path.read_text(), path.relative_to(ROOT))
        assert imported <= allowed, path
        all_imported |= imported
    assert "runtime" in all_imported or package == "runtime"


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    directories = {path.parent.relative_to(ROOT) for package in IMPORT_ORDER for path in (ROOT / package).rglob("*.py")}
    expected = {".".join(["vlarmor", *directory.parts]) for directory in directories}
    assert set(listed) == {"vlarmor", "vlarmor.recipes", *expected}
