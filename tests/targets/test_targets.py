"""Naming and detecting targets, and what each answers."""

import pytest

from tilewright import Error, UnsupportedError
from tilewright.ir.dtypes import BF16, F16, F32, F64, I8, I16, I32, U8
from tilewright.options import Options
from tilewright.runtime import cpu
from tilewright.specialization import settings_of
from tilewright.targets import BASELINES, Position, find_target

AVX2, AVX512 = (BASELINES[f"x86-64-{name}"].features for name in ("avx2", "avx512"))


@pytest.fixture
def pretend(monkeypatch):
    def be(architecture, system, features):
        monkeypatch.setattr(cpu, "host_architecture", lambda: architecture)
        monkeypatch.setattr(cpu, "host_system", lambda: system)
        monkeypatch.setattr(cpu, "host_features", lambda: frozenset(features))

    return be


@pytest.mark.parametrize(
    ("architecture", "system", "features", "name"),
    [
        ("x86-64", "linux", AVX512 | {"avx512vnni", "amx-tile"}, "x86-64-avx512+avx512vnni-linux"),
        ("x86-64", "linux", AVX2 | {"avx512f", "avxvnni"}, "x86-64-avx2+avxvnni-linux"),
        ("x86-64", "macos", AVX2, "x86-64-avx2-macos"),
        ("aarch64", "linux", {"neon"}, "aarch64-neon-linux"),
        ("aarch64", "macos", {"neon", "dotprod"}, "aarch64-neon+dotprod-macos"),
        ("aarch64", "macos", {"neon", "dotprod", "i8mm", "sme"}, "aarch64-neon+dotprod-macos"),
        ("aarch64", "linux", {"neon", "dotprod", "i8mm", "sme"}, "aarch64-neon+dotprod+i8mm-linux"),
    ],
)
def test_host_is_the_best_that_the_cpu_runs(pretend, architecture, system, features, name):
    pretend(architecture, system, features)
    assert find_target("host") == find_target(name)


@pytest.mark.parametrize(
    ("features", "trial", "extensions"),
    [
        ({"amx"}, cpu.Trial.FASTER, "+amx+avx512vnni"),
        ({"amx"}, cpu.Trial.SLOWER, "+avx512vnni"),
        ({"sse4a"}, None, "+avx512vnni+paired"),
    ],
)
def test_hosts_choices_are_in_its_name_and_in_the_caches_key(
    pretend, monkeypatch, features, trial, extensions
):
    pretend("x86-64", "linux", AVX512 | {"avx512vnni", "paired"})
    plain = settings_of(Options.checked())
    pretend("x86-64", "linux", cpu.host_features() | features)
    monkeypatch.setattr(cpu, "amx_trial", lambda: trial)
    assert find_target("host").name == f"x86-64-avx512{extensions}-linux"
    assert (settings_of(Options.checked()) == plain) == (extensions == "+avx512vnni")


def test_linux_on_apples_cpus_does_without_i8mm(pretend, monkeypatch, tmp_path):
    pretend("aarch64", "linux", {"neon", "dotprod", "i8mm"})
    monkeypatch.setattr(cpu, "_MIDR", tmp_path / "midr_el1")
    for midr, extensions in ("0x00000000610f0000", ""), ("0x00000000410fd4f1", "+i8mm"):
        (tmp_path / "midr_el1").write_text(f"{midr}\n")
        assert find_target("host").name == f"aarch64-neon+dotprod{extensions}-linux"


def test_an_old_cpu_is_refused(pretend):
    pretend("x86-64", "linux", {"avx", "sse4.2"})
    with pytest.raises(UnsupportedError, match="neither AVX2"):
        find_target("host")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("riscv", "use host, .*aarch64-sme"),
        ("aarch64-sme+sve", r"aarch64-sme takes \+dotprod"),
        ("x86-64-avx512+amx-windows", r"\+amx is supported only on linux"),
        ("aarch64-neon-windows", "aarch64 is not supported on windows"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(Error, match=message):
        find_target(name)


@pytest.mark.parametrize(
    ("name", "refusals"),
    [
        ("x86-64-avx2", {Position.ELSEWHERE}),
        ("x86-64-avx512", {Position.ELSEWHERE}),
        ("aarch64-neon", {Position.ELSEWHERE, Position.OPERAND_A}),
        ("aarch64-sme", {Position.ELSEWHERE, Position.OPERAND_B}),
    ],
)
def test_each_arm_target_differs_from_x86_on_a_swap(name, refusals):
    absorbs = find_target(name).absorbs_transpose
    assert {place for place in Position if not absorbs((0, 2, 1), place)} == refusals
    assert all(absorbs((0, 2, 1, 3), place) for place in Position)
    assert not any(absorbs((2, 1, 0), place) for place in Position)


@pytest.mark.parametrize(
    ("name", "types", "ways", "scalable"),
    [
        ("x86-64-avx512+avx512vnni", (I32, U8, I8), 4, False),
        ("x86-64-avx512+avx512vnni", (I32, I8, I8), 2, False),
        ("x86-64-avx2", (I32, U8, I16), 2, False),
        ("x86-64-avx2", (I32, U8, I32), 1, False),
        ("aarch64-neon", (I32, I8, I8), 1, False),
        ("aarch64-neon+dotprod", (I32, I8, I8), 4, False),
        ("aarch64-sme", (I32, U8, I8), 4, True),
        ("aarch64-sme", (F32, BF16, BF16), 2, True),
        ("aarch64-sme", (F32, F32, F16), 1, True),
        ("aarch64-sme", (F32, F16, BF16), 1, True),
        ("aarch64-sme", (F64, F64, F64), 1, False),
        ("aarch64-sme", (I32, I32, I32), 1, False),
    ],
)
def test_a_product_never_narrows_its_operands(name, types, ways, scalable):
    product = find_target(name).product(*types)
    assert (product.ways, product.unit.streams) == (ways, scalable)
