"""GGUF's block types, against what the `gguf` package decodes from the same bytes."""

import re

import gguf
import numpy as np
import pytest

from tests.kernels.modelled import vnni_target
from tests.kernels.scaled import scaled_results
from tests.kernels.test_precision import IS_X86, formats_of, l2_error
from tests.native import RUNNABLE, beside_guard_page, lowered
from tests.support import program_of
from tests.targets.emulators import cpus_for
from tilewright.frontends.checkpoints.weights import Matrix
from tilewright.frontends.common import blocks
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32, F64, I64, U8
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model
from tilewright.shipping.emulation import EmulatedModel

FORMATS = {x.name: x for x in blocks.FORMATS.values()}
HALVES_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": []}
HALVES_AT |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def random_matrix(name, rows, depth, tame=True):
    """Random bytes, and what they mean. The first rows have every code at an extreme."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[name]
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    raw = rng.integers(0, 256, (rows, depth // values, nbytes), U8)
    raw[0], raw[1] = 0, 255
    for start in HALVES_AT.get(name, [0]) if tame else ():
        # Some are subnormal, as a real file's are.
        raw[..., start : start + 2] = rng.normal(0, 2e-4, (*raw.shape[:2], 1)).astype(F16).view(U8)
    if name == "MXFP4" and tame:
        raw[..., 0] = rng.integers(120, 124, raw.shape[:2])
    raw = raw.reshape(rows, -1)
    with np.errstate(all="ignore"):
        return raw, gguf.dequantize(raw, kind)


def depth_of(name):
    """Several blocks of K, and an odd count of the file's."""
    return 1280 if FORMATS[name].values == 256 else 1312


def tied(name, raw):
    b, format = Builder(), FORMATS[name]
    x, ids = b.input(F32, (Symbol("m"), format.depth(raw))), b.input(I64, (2, Symbol("n")))
    matrix = Matrix.of_blocks(raw, format)
    return program_of(b, matrix.product(b, x), matrix.rows(b, ids))


@pytest.mark.parametrize("number", blocks.FORMATS)
def test_any_bytes_mean_what_they_do_to_gguf(number):
    format, kind = blocks.FORMATS[number], gguf.GGMLQuantizationType(number)
    assert (format.name, format.values, format.nbytes) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])
    raw, expected = random_matrix(format.name, 500, depth_of(format.name), tame=False)
    feed = {"x0": expected[:0], "x1": np.arange(500).reshape(2, -1)}
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(Matrix.of_blocks(raw, format).floats(), expected)
        rows = interpret(tied(format.name, raw), feed)["y1"]
    np.testing.assert_array_equal(rows.reshape(expected.shape), expected)
    assert format.words(raw).nbytes <= 1.09 * raw.nbytes


def assert_exact(name, target, precision):
    depth, rng = depth_of(name), np.random.default_rng(1)
    raw, weights = random_matrix(name, 32, depth)
    compiled = lowered(tied(name, raw), target, precision=precision)
    assert compiled.weights.nbytes <= 1.09 * raw.nbytes + 512
    model, ids = Model(compiled.executable, 1), rng.integers(0, 32, (2, 3))
    is_narrow = not formats_of(compiled)[0].startswith("f32")
    # Signs are narrowed without error, and equal ones make the largest sums.
    signs = np.vstack([np.ones(depth), -np.ones(depth), rng.choice([-1, 1], (65, depth))])
    for a in (signs[:1], signs[1:4], signs[:15], signs):
        product, rows = model(beside_guard_page(a.astype(F32)), ids)
        # In f32 each term is rounded into the sum, and equal ones all the same way.
        bound = (1e-6 if is_narrow else 1e-5) * np.abs(weights).sum(1, F64)
        assert (np.abs(product - a @ weights.T) <= bound).all()
        np.testing.assert_array_equal(rows, weights[ids])
    a = rng.standard_normal((5, depth)).astype(F32)
    error = l2_error(model(a, ids)[0], a.astype(F64) @ weights.T)
    assert error < (1e-6 if precision == 32 else 1.5e-2)
    return compiled, {"x0": a, "x1": ids}


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_multiplied_and_looked_up_as_they_are(name):
    assert_exact(name, "host", 8)


@pytest.mark.parametrize("name", ["Q3_K", "Q5_K", "IQ4_XS"])
def test_activations_stay_in_f32_by_default(name):
    compiled, feed = assert_exact(name, "host", 32)
    model, weights = Model(compiled.executable), random_matrix(name, 32, 1280)[1]
    for picked in (slice(None), slice(None, None, 333)):
        product, _ = model(np.eye(1280, dtype=F32)[picked], feed["x1"])
        np.testing.assert_array_equal(product, weights.T[picked])


@pytest.mark.parametrize("precision", [32, 8])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_a_row_gets_the_same_bits_alone_and_among_many(name, precision):
    b, matrix = Builder(), Matrix.of_blocks(random_matrix(name, 32, 512)[0], FORMATS[name])
    program = program_of(b, matrix.product(b, b.input(F32, (Symbol("m"), 512))))
    model = Model(lowered(program, precision=precision).executable, 1)
    x = np.random.default_rng(0).random((67, 512), F32)
    np.testing.assert_array_equal(model(x), [model(row[None])[0] for row in x])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "precision"),
    [*((x, 8) for x in [*RUNNABLE[1:], *["modelled-vnni"] * IS_X86]), ("host", 16)],
)
@pytest.mark.parametrize("name", ["Q2_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_NL"])
def test_each_instruction_takes_each_kind_of_coding(name, target, precision):
    target = vnni_target() if target == "modelled-vnni" else target
    ((computed, meant),) = scaled_results(*assert_exact(name, target, precision))
    assert l2_error(computed, meant) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("target", ["neon+dotprod", "neon+dotprod+i8mm", "sme"])
def test_arm_takes_each_kind_of_coding(target):
    b, target, rng = Builder(), f"aarch64-{target}-linux", np.random.default_rng(3)
    x = b.input(F32, (Symbol("m"), 512))
    matrices = {name: random_matrix(name, 19, 512) for name in ("Q3_K", "Q5_K", "Q8_0", "IQ4_NL")}
    products = [
        Matrix.of_blocks(raw, FORMATS[name]).product(b, x) for name, (raw, _) in matrices.items()
    ]
    model = EmulatedModel(lowered(program_of(b, *products), target, precision=8).executable)
    for rows in (9, 43):
        signs = rng.choice([-1, 1], (rows, 512)).astype(F32)
        results = model.run({"x0": signs}, cpus_for(target)[0]).values()
        for actual, (_, weights) in zip(results, matrices.values(), strict=True):
            assert l2_error(actual, signs.astype(F64) @ weights.T) < 1e-6


@pytest.mark.parametrize(
    ("target", "name", "format", "instruction"),
    [
        ("x86-64-avx2", "Q5_K", "i8*i5+offset/32", "vpmaddubsw"),
        ("x86-64-avx2", "Q6_K", "i8*i6/16", "vpmaddubsw"),
        ("x86-64-avx512+avx512vnni", "IQ4_XS", "i8*t4/32", "vpshufb"),
        ("aarch64-neon+dotprod", "IQ4_NL", "i8*t4/32", "tbl"),
    ],
)
def test_narrow_codes_go_to_the_instruction_for_bytes(target, name, format, instruction):
    compiled = lowered(tied(name, random_matrix(name, 4, 256)[0]), f"{target}-linux", precision=8)
    assert formats_of(compiled) == [format]
    assert re.search(instruction, compiled.assembly)


def test_the_minimal_pipeline_decodes_with_primitives():
    raw, weights = random_matrix("Q4_0", 5, 96)
    model = Model(lowered(tied("Q4_0", raw), optimize=False).executable)
    product, rows = model(np.eye(96, dtype=F32), np.array([[4], [2]]))
    np.testing.assert_array_equal(product, weights.T)
    np.testing.assert_array_equal(rows[:, 0], weights[[4, 2]])


def test_precision_narrows_only_what_is_wider_than_it_asks():
    weights = np.random.default_rng(2).standard_normal((32, 224)).astype(F32)
    raw = gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0)
    compiled, ids = lowered(tied("Q8_0", raw), "host", precision=4), np.array([[3], [31]])
    assert compiled.weights.nbytes <= 0.65 * raw.nbytes
    product, rows = Model(compiled.executable)(weights, ids)
    assert 0.01 < l2_error(product, weights @ weights.T) < 0.09
    assert 0.01 < l2_error(rows, weights[ids]) < 0.09
    assert_exact("Q4_K", "host", 4)
