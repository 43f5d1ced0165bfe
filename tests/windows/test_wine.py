"""Windows, as far as Wine can show it. `scripts/install_wine_python.sh` sets that up."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from benchmarks.fetch_models import fetch
from tests.decoders import STATE, decoder
from tests.shipping.test_stream_export import PROGRAM, assert_streams_right
from tests.shipping.tools import output_of, require
from tests.support import assert_close
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.shipping.export import export

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
HOME = ROOT / "build" / "wine"
PYTHON = HOME / "python" / "python.exe"
TARGET = "x86-64-avx2-windows"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def wine(*command, folder=ROOT):
    require("wine")
    if not PYTHON.exists():
        pytest.skip("needs scripts/install_wine_python.sh")
    environment = {
        **{name: value for name, value in os.environ.items() if name != "TILEWRIGHT_CACHE_DIR"},
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n",
        "PYTHONPATH": windows_path(ROOT / "src"),
        "PYTEST_ADDOPTS": "",
        "LC_ALL": "C.UTF-8",
        "CI": "",  # What needs Linux is skipped there.
    }
    done = subprocess.run(
        ["wine", *command], cwd=folder, env=environment, input=b"", capture_output=True
    )
    output = done.stdout.decode(errors="replace").replace("\r", "")
    assert done.returncode == 0, output + done.stderr.decode(errors="replace")
    return output


def tilewright(*arguments, folder=ROOT):
    return wine(PYTHON, "-m", "tilewright.cli", *arguments, folder=folder)


def test_the_demo_and_the_version():
    assert "of the NumPy interpreter" in tilewright("demo")
    assert "-windows" in tilewright("--version")


@pytest.mark.parametrize(
    "tests",
    [
        "tests/runtime tests/cache --ignore tests/runtime/test_run_streams.py",  # It needs gguf.
        "tests/kernels --ignore-glob *winograd.py --ignore-glob *precision.py",
    ],
    ids=["runtime", "kernels"],
)
def test_the_offline_tests(tests):
    options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", "--tb=short"]
    assert " passed" in wine(PYTHON, "-m", "pytest", *options, *tests.split())


@pytest.mark.parametrize("source", ["modèle.onnx", "modèle.tw"])
def test_minilm_compiled_there_or_saved_here(tmp_path, source):
    folder = tmp_path / "mes modèles 模型"
    folder.mkdir()
    if source.endswith(".tw"):
        tw.compile(fetch("minilm"), target=TARGET).save(folder / source)
    else:
        (folder / source).write_bytes(fetch("minilm").read_bytes())
    ids = np.random.default_rng(0).integers(0, 30522, (3, 33))
    feed = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids % 2}
    np.savez(folder / "in.npz", **feed)
    tilewright("run", windows_path(folder / source), "-i", "in.npz", "-o", "out.npz", folder=folder)
    (expected,) = onnxruntime.InferenceSession(fetch("minilm")).run(None, feed)
    assert_close(np.load(folder / "out.npz")["last_hidden_state"], expected, 1e-4)


def test_a_c_export_links_with_mingw(tmp_path):
    compiler = "x86_64-w64-mingw32-gcc"
    require(compiler)
    options = Options(target=TARGET, state=STATE)
    export(lower(read(decoder("grouped"), options), Context.of(options)), tmp_path, "m")
    output_of(compiler, PROGRAM, "m.o", "-Wall", "-Wextra", "-Werror", "-I.", folder=tmp_path)
    assert_streams_right(lambda: wine("a.exe", folder=tmp_path), decoder("grouped"), tmp_path)
