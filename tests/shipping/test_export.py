import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.probe import TEXT, executable
from tests.shipping.tools import output_of, require
from tilewright import Error
from tilewright.runtime.cpu import ARM_FEATURES
from tilewright.runtime.executable import TensorSpec
from tilewright.runtimegen.platforms.x86 import X86_FEATURES
from tilewright.shipping import interface
from tilewright.shipping.export import export
from tilewright.targets import BASELINES, find_target

HOSTILE = TensorSpec('x\n#error "*/ ??/\\', np.dtype(np.int64), ("\n#error\\",))


def export_probe(folder, name, target="host", **changes):
    machine = find_target(target)
    built = replace(executable(), triple=machine.triple, features=machine.features, **changes)
    return export(SimpleNamespace(executable=built, llvm=TEXT, target=machine), folder, name)


@pytest.mark.parametrize(
    ("target", "offset", "signature"),
    [
        ("x86-64-avx512-linux", 18, struct.pack("<H", 62)),
        ("aarch64-neon-linux", 18, struct.pack("<H", 183)),
        ("x86-64-avx2-macos", 0, struct.pack("<II", 0xFEEDFACF, 0x01000007)),
        ("aarch64-neon-macos", 0, struct.pack("<II", 0xFEEDFACF, 0x0100000C)),
    ],
)
def test_any_target_exports_from_this_host(tmp_path, target, offset, signature):
    paths = export_probe(tmp_path / "new", "m", target)
    assert sorted(paths) == sorted((tmp_path / "new").iterdir())
    assert (tmp_path / "new/m.o").read_bytes().startswith(signature, offset)


def test_every_feature_of_every_target_can_be_checked():
    for target in BASELINES.values():
        known = {"x86-64": X86_FEATURES, "aarch64": ARM_FEATURES}[target.architecture]
        assert target.features | target.extensions <= known.keys()


@pytest.mark.parametrize("name", ["", "2b", "a-b", "../a", "é", "a\n", "pthread"])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(Error, match="the name"):
        export_probe(tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match="cannot be made"):
        export_probe(tmp_path / "file", "m")


def test_names_stay_in_their_comments():
    lines = interface.header(replace(executable(), inputs=(HOSTILE,)), "m").splitlines()
    (line,) = [line for line in lines if "#error" in line]
    assert line.startswith("//") and line.endswith("]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "compiler", "emulator"),
    [
        ("host", ["gcc", "-std=gnu99"], []),
        ("host", ["g++"], []),
        (
            "aarch64-neon-linux",
            ["aarch64-linux-gnu-gcc", "-static", "-DEMULATED"],
            ["qemu-aarch64"],
        ),
    ],
    ids=["C", "C++", "Arm"],
)
def test_two_models_in_one_program(tmp_path, target, compiler, emulator):
    require(compiler[0], *emulator)
    weights = np.random.default_rng(0).integers(0, 256, (3 << 20) + 5, np.uint8)
    for name, weight in (("first", 1), ("second", 2)):
        weights[:8].view(np.int64)[0] = weight
        export_probe(
            tmp_path, name, target, constants=(weights, weights[:3].copy()), inputs=(HOSTILE,)
        )
    source = Path(__file__).with_name("two_models.c")
    flags = ["-Wall", "-Wextra", "-Werror", "-I.", "-lm", "-lpthread"]
    output_of(*compiler, source, "first.o", "second.o", *flags, folder=tmp_path)
    assert output_of(*emulator, "./a.out", folder=tmp_path).splitlines() == [
        "the weights have 3145919 bytes, not 3145920",
        "the weights are damaged, or are another model's",
        "threads must be from 0 to 1024, not -1",
        "an argument is null",
        "input 0 has a negative size, or elements at null",
        "there is not enough memory",
        "1 2",
    ]


@pytest.mark.slow
def test_every_symbol_has_the_prefix_and_the_object_suits_a_shared_library(tmp_path):
    require("nm", "gcc")
    export_probe(tmp_path, "m")
    symbols = output_of("nm", "--extern-only", "--defined-only", "-j", "m.o", folder=tmp_path)
    assert all(symbol.startswith("m_") for symbol in symbols.split())
    output_of("gcc", "-shared", "-Wl,-z,text,--fatal-warnings", "m.o", folder=tmp_path)


@pytest.mark.slow
def test_a_library_that_holds_an_export_may_be_closed(tmp_path):
    require("gcc")
    export_probe(tmp_path, "m")
    output_of("gcc", "-shared", "m.o", "-o", "m.so", "-lm", "-lpthread", folder=tmp_path)
    output_of("gcc", Path(__file__).with_name("plugin.c"), "-I.", "-ldl", folder=tmp_path)
    assert output_of("./a.out", "1", folder=tmp_path) == "1 gone\n"
    assert output_of("./a.out", "3", folder=tmp_path) == "3 kept\n"
