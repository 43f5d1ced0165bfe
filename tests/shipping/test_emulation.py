from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.runtime.probe import RUNS, THREAD, executable, plan, probe
from tests.shipping.tools import require
from tilewright import Error, InputError, UnsupportedError
from tilewright.shipping.emulation import EmulatedModel
from tilewright.targets import find_target

ARM = "aarch64-neon+dotprod-linux"


@cache
def emulated(name):
    target = find_target(name)
    architecture = target.triple.partition("-")[0]
    require(f"{architecture}-linux-gnu-gcc", f"qemu-{architecture}")
    return EmulatedModel(replace(executable(target.triple), features=target.features))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "emulator"),
    [(ARM, "qemu-aarch64 -cpu max"), ("x86-64-avx2-linux", "qemu-x86_64 -cpu max")],
)
def test_one_link_serves_several_runs(target, emulator):
    for tasks, threads in ((0, 1), (5, 1), (1009, 3)):
        rows = emulated(target).run({"plan": plan(tasks, 50)}, emulator, threads)["rows"]
        rows[:, THREAD] = 0
        np.testing.assert_array_equal(rows, probe(1)(plan(tasks, 50)), strict=True)
    with pytest.raises(InputError, match=r"^input 'plan' has rank 2, not 1$"):
        emulated(target).run({"plan": [[1]]}, emulator)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "has_lse"), [("max", True), ("cortex-a53", False)])
def test_the_pool_uses_lse_atomics_only_where_the_cpu_has_them(tmp_path, cpu, has_lse):
    log = tmp_path / "translated"
    emulator = f"qemu-aarch64 -cpu {cpu} -d in_asm -D {log}"
    rows = emulated("aarch64-neon-linux").run({"plan": plan(101, 50)}, emulator, 23)["rows"]
    assert (rows[:, RUNS] == 50).all()
    assert ("IN: lse.xchg" in log.read_text()) == has_lse


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "emulator", "message"),
    [
        (ARM, "qemu-aarch64 -cpu cortex-a53", "needs dotprod, which this CPU lacks"),
        ("x86-64-avx2-linux", "qemu-x86_64 -cpu Nehalem", "needs avx2, which this CPU lacks"),
        ("x86-64-avx512-linux", "qemu-x86_64 -cpu Haswell", "needs avx512"),
        (ARM, "qemu-absent", "needs qemu-absent, which is not on PATH"),
        (ARM, "qemu-aarch64 -cpu absent", "failed under .*absent"),
        (ARM, "qemu-aarch64 'max", "cannot be read"),
        (ARM, "true", "did not run the model"),
    ],
)
def test_the_wrong_cpu_or_emulator_is_an_error(target, emulator, message):
    with pytest.raises(Error, match=message):
        emulated(target).run({"plan": plan()}, emulator)


def test_a_missing_cross_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "/absent")
    with pytest.raises(Error, match="needs aarch64-linux-gnu-gcc"):
        EmulatedModel(executable(find_target(ARM).triple))


def test_macos_code_cannot_be_emulated():
    with pytest.raises(UnsupportedError, match="only Linux"):
        EmulatedModel(executable(find_target("aarch64-neon-macos").triple))
