"""The machine code of each target, which any host can generate."""

import re
import struct
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.kernels.test_attention import attend
from tests.kernels.test_convolution import Case, convolution, operands
from tests.kernels.test_widening import with_weights
from tests.native import RUNNABLE, assert_runs_right, kernels_of, lowered
from tests.shipping.tools import output_of, require
from tests.support import program_of, random_array
from tilewright.codegen.machine import emit_object
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BF16, F16, F32, F64, I8, I32, U8
from tilewright.ir.sizes import Symbol
from tilewright.plans.products import Product
from tilewright.targets import find_target

LOOP = re.compile(r"^(\.LBB\w+):\n(?:\t.*\n)*?\t(?:j\w+|b\.\w+)\t\1\n", re.MULTILINE)
VECTOR_SPILL = re.compile(r"^(?=.*(%rsp|\[sp)).*(%[xyz]mm|\b[qdz]\d)", re.MULTILINE)
SVE = re.compile(r"\b[zp]\d+\b|^\t((cnt|inc|dec)[bhwd]|rdvl|addvl|addpl)\b")
NEON = re.compile(r"\bv\d+\.")


def compiled_matmul(target, a_type=F32, b_type=F32, result=F32):
    weights = random_array(np.random.default_rng(0), b_type, (64, 192))
    return lowered(with_weights(a_type, weights, result), target)


def attention_and_projection():
    b, n = Builder(), Symbol("n")
    q, k, v = (b.input(F32, [2, n, 19]) for _ in range(3))
    weights = b.constant(random_array(np.random.default_rng(1), F32, (19, 100)))
    return program_of(b, b.matmul(attend(b, q, k, v), weights))


@pytest.mark.parametrize(
    ("target", "types", "instruction", "count"),
    [
        ("x86-64-avx512", (), r"vfmadd\w+\s.*zmm", 96),
        ("x86-64-avx2", (), r"vfmadd\w+\s.*ymm", 48),
        ("aarch64-neon", (), r"fmla\s.*\.s\[\d\]", 80),
        ("x86-64-avx512+avx512vnni", (U8, I8, I32), r"vpdpbusd\s.*zmm", 96),
        ("x86-64-avx2", (U8, I8, I32), r"vpmaddwd\s.*ymm", 12),
        ("aarch64-neon+dotprod", (I8, I8, I32), r"sdot\s.*\.4b\[\d\]", 80),
        ("aarch64-sme", (), r"fmopa\s", 16),
    ],
)
def test_the_inner_loop_spills_no_vector(target, types, instruction, count):
    loops = [x[0] for x in LOOP.finditer(compiled_matmul(f"{target}-linux", *types).assembly)]
    inner = max(loops, key=lambda loop: len(re.findall(instruction, loop)))
    assert len(re.findall(instruction, inner)) >= count
    assert not VECTOR_SPILL.search(inner)


@pytest.mark.parametrize("outputs", [48, 64])
def test_a_tile_of_several_panels_spills_no_vector(outputs):
    case = Case((1, 18, 18, 128), (3, 3, 128, outputs))
    program = convolution(case, operands(case)[1], case.image)
    compiled = lowered(program, "x86-64-avx512-linux")
    assert kernels_of(compiled)[0].description.anchor.op.plan.abreast == outputs // 16
    loops = [x[0] for x in LOOP.finditer(compiled.assembly)]
    inner = [loop for loop in loops if loop.count("vfmadd") == 96]
    assert inner and not any(map(VECTOR_SPILL.search, inner))


@pytest.mark.skipif("x86-64-avx2" not in RUNNABLE, reason="needs AVX2")
def test_avx512_tiling_is_right_without_avx512():
    features = find_target("x86-64-avx2").features
    wide = replace(find_target("x86-64-avx512"), features=features, fence="")
    compiled = assert_runs_right(attention_and_projection(), [{"n": 1}, {"n": 43}], wide)
    assert "<16 x float>" in compiled.llvm


def modes(assembly):
    """Each reachable instruction, with whether it may run in streaming mode or outside it."""
    lines = assembly.splitlines()
    labels = {line[:-1]: i for i, line in enumerate(lines) if re.fullmatch(r"[\w.]+:", line)}
    functions = [i for name, i in labels.items() if not re.match(r"\.|L|l|_+arm", name)]
    pending, seen = [(i, False) for i in functions], set()
    while pending:
        i, streaming = state = pending.pop()
        if state in seen or i == len(lines):
            continue
        seen.add(state)
        words = lines[i].split() or [""]
        if words[0] in ("smstart", "smstop") and words[1:] != ["za"]:
            streaming = words[0] == "smstart"
        if re.fullmatch(r"b(\.\w+)?|[ct]bn?z", words[0]) and words[-1] in labels:
            pending.append((labels[words[-1]], streaming))
        if words[0] not in ("b", "ret"):
            pending.append((i + 1, streaming))
    return [(lines[i], streaming) for i, streaming in seen]


def assert_keeps_to_its_modes(assembly):
    found = modes(assembly)
    assert any(streaming and "mopa" in line for line, streaming in found)
    assert [line for line, streaming in found if (NEON if streaming else SVE).search(line)] == []
    assert [line for line, streaming in found if streaming and re.match(r"\t(bl|ret)", line)] == []


@pytest.mark.parametrize("system", ["linux", pytest.param("macos", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("types", "instruction", "size"),
    [
        ((F32, F32, F32), "fmopa", "s"),
        ((F32, F16, F32), "fmopa", "s"),
        ((F32, BF16, F32), "fmopa", "s"),
        ((F16, F16, F16), "fmopa", "h"),
        ((BF16, BF16, BF16), "bfmopa", "h"),
        ((I8, I8, I32), "smopa", "b"),
        ((U8, U8, I32), "umopa", "b"),
        ((I8, U8, I32), "sumopa", "b"),
        ((U8, I8, I32), "usmopa", "b"),
    ],
)
def test_sme_uses_four_tiles_and_no_sve_outside_streaming_mode(types, instruction, size, system):
    assembly = compiled_matmul(f"aarch64-sme-{system}", *types).assembly
    tiles = re.findall(rf"\t{instruction}\tza(\d)\.s, .*z\d+\.{size}\n", assembly)
    assert set(tiles) == set("0123")
    assert_keeps_to_its_modes(assembly)


def test_only_the_products_of_an_attention_stream():
    compiled = lowered(attention_and_projection(), "aarch64-sme-linux")
    streaming = {name for name, function in compiled.module.items() if function.streaming}
    assert streaming == {name for name in compiled.module if name.startswith("microkernel_")}
    assert_keeps_to_its_modes(compiled.assembly)


def test_f64_uses_neon_under_sme():
    assembly = compiled_matmul("aarch64-sme-linux", F64, F64, F64).assembly
    assert re.search(r"fmla\sv\d+\.2d", assembly)
    assert "smstart" not in assembly


@pytest.mark.parametrize(
    ("rows", "precision", "mnemonic"),
    [(8, 32, "fma"), (9, 32, "mopa"), (1, 8, "sdot"), (64, 8, "smopa"), (Symbol("m"), 4, "sdot")],
)
def test_sme_leaves_few_rows_and_4_bits_to_neon(rows, precision, mnemonic):
    b, weights = Builder(), random_array(np.random.default_rng(0), F32, (128, 32))
    program = program_of(b, b.matmul(b.input(F32, [rows, 128]), b.constant(weights)))
    kernels = kernels_of(lowered(program, "aarch64-sme-macos", precision=precision))
    (plan,) = (x.op.plan for k in kernels for x in k.body.nodes() if isinstance(x.op, Product))
    assert plan.instruction.mnemonic == mnemonic


def test_a_mach_o_object_for_apple_silicon():
    compiled = compiled_matmul("aarch64-sme-macos")
    code = compiled.executable.code
    magic, cpu_type, _, file_type = struct.unpack_from("<4I", code)
    assert (magic, cpu_type, file_type) == (0xFEEDFACF, 0x0100000C, 1)
    assert any(x.is_text() for x in llvm.ObjectFileRef.from_data(code).sections())
    assert set(re.findall(r"\b_+arm_\w+", compiled.assembly)) == {"___arm_tpidr2_save"}
    assert "\n___arm_tpidr2_save:" in compiled.assembly


@pytest.mark.slow
def test_the_object_disassembles_to_sme_and_brings_its_abi_routine(tmp_path):
    require("aarch64-linux-gnu-objdump")
    compiled = compiled_matmul("aarch64-sme-linux")
    (tmp_path / "m.o").write_bytes(emit_object([compiled.llvm], compiled.target))
    listing = output_of("aarch64-linux-gnu-objdump", "-dt", tmp_path / "m.o")
    assert set(re.findall(r"fmopa\sza(\d)\.s", listing)) == set("0123")
    assert re.search(r" l +F \.text\t\w+ __arm_tpidr2_save", listing)
    assert not re.search(r"\*UND\*.*__arm", listing)


def test_one_row_is_multiplied_in_vectors_when_a_panel_is_three_registers():
    b = Builder()
    program = program_of(b, b.matmul(b.input(F32, [1, 8]), b.constant(np.eye(8, 192, dtype=F32))))
    assert "vinsertps" not in lowered(program, "x86-64-avx512").assembly
