"""The C export of a model that has no source."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, weights
from tests.shipping.tools import output_of, require
from tests.support import assert_close
from tilewright.runtime import saved
from tilewright.shipping import interface
from tilewright.shipping.emulation import EmulatedModel

LAYER = "(float[n, n] x) => (float[n, n] y) { p = MatMul(x, x) t = Tan(p) y = Softmax(t) }"
SAVED = Path(__file__).parents[1] / "runtime" / "saved"


def without_source(target):
    return pickle.loads(pickle.dumps(tw.compile(parse(LAYER), target=target)))


def linked(model, folder, compiler):
    """The emulator's driver around the export, beside another export that has the same units."""
    emulated = EmulatedModel(model._executable)
    model.export(emulated.program.parent, "model")
    model.export(folder, "twin")
    (folder / "driver.c").write_text(interface.read_part("driver.c"))
    home = emulated.program.parent
    sources = "driver.c", home / "model.o", "twin.o", f"-I{home}", "-lm", "-lpthread"
    flags = "-static", "-o", emulated.program
    output_of(compiler, *sources, *flags, folder=folder)
    return emulated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "architecture", "cpu"),
    [(["x86-64-avx512", "x86-64-avx2"], "x86_64", "Haswell"), (["aarch64-neon"], "aarch64", "max")],
)
def test_an_unpickled_model_runs_from_c(tmp_path, targets, architecture, cpu):
    compiler, emulator = f"{architecture}-linux-gnu-gcc", f"qemu-{architecture}"
    require(compiler, emulator, "nm")
    program = linked(without_source([f"{x}-linux" for x in targets]), tmp_path, compiler)
    x = weights(32, 32) / 8  # QEMU 7 faults on the lanes that a mask turns off, at a guard page.
    powers = np.exp(np.tan(x.astype(float) @ x))
    y = program.run({"x": x}, f"{emulator} -cpu {cpu}", threads=2)["y"]
    assert_close(y, (powers / powers.sum(1, keepdims=True)).astype(x.dtype))
    symbols = output_of("nm", "--extern-only", "--defined-only", "-j", "twin.o", folder=tmp_path)
    assert "twin_run" in symbols and all(name.startswith("twin_") for name in symbols.split())
    output_of(compiler, "-shared", "-Wl,-z,text,--fatal-warnings", "twin.o", folder=tmp_path)


@pytest.mark.slow
def test_an_old_file_runs_from_c(tmp_path):
    require("x86_64-linux-gnu-gcc", "qemu-x86_64")
    code = saved.read(SAVED / "version-1-x86-64-avx2.tw")
    program = linked(tw.Model(code), tmp_path, "x86_64-linux-gnu-gcc")
    results = program.run({"ids": np.array([2, 0])}, "qemu-x86_64 -cpu max")
    assert results["y"].tolist() == [[11, 12], [3, 4]]


def test_another_system_needs_the_source(tmp_path):
    with pytest.raises(tw.UnsupportedError, match=r"apple-macosx.* needs the model's source"):
        without_source("aarch64-neon-macos").export(tmp_path / "c")
    assert not (tmp_path / "c").exists()
