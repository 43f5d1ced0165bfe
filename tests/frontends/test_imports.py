"""Imports point one way: front ends stand apart, and the runtime stands without the compiler."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tilewright

ROOT = Path(tilewright.__file__).parent
FOLDERS = sorted(path.parent.name for path in ROOT.glob("frontends/*/__init__.py"))
LIBRARIES = {"onnx": "onnx", "torch": "torch"}


def imports(folder):
    """The full name of all that the files under `folder` import, even within a function."""
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(path.relative_to(ROOT.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{module}.{alias.name}" for alias in node.names}
    assert names
    return names


def within(names, *packages):
    return {name for name in names if any(f"{name}.".startswith(f"{x}.") for x in packages)}


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_front_end_imports_another_or_its_library(folder):
    others = [f"tilewright.frontends.{name}" for name in FOLDERS if name not in (folder, "common")]
    libraries = [library for name, library in LIBRARIES.items() if name != folder]
    assert not within(imports(f"frontends/{folder}"), *others, *libraries)


def test_the_runtime_imports_no_compiler_package():
    """But for the C export of a loaded model, which is imported when one is asked for."""
    names = imports("runtime") - {"tilewright.shipping.export.export_code"}
    own = "tilewright.runtime", "tilewright.errors", "tilewright.records", "tilewright.progress"
    assert within(names, "tilewright") == within(names, *own)
    assert not within(names, *LIBRARIES.values())
