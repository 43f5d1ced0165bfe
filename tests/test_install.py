"""The package works when installed outside the checkout, with no C compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    programs = tmp_path / "env" / "bin"
    environment = {**os.environ, "PATH": str(programs)}
    for command in (
        ["pip", "install", "--no-compile", *tmp_path.glob("*.whl")],
        ["tilewright", "demo"],
    ):
        output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "of the NumPy interpreter" in output
    check = "from tilewright.codegen.shelf import *; assert read_library(*LIBRARIES.iterdir())"
    subprocess.run(["python", "-I", "-c", check], cwd=tmp_path, env=environment, check=True)
