"""Products at each `precision`, against f64 products of the same floats."""

import re
from functools import cache

import numpy as np
import pytest

from tests.kernels.modelled import vnni_target
from tests.kernels.scaled import scaled_results
from tests.kernels.test_attention import MASKS, K, Q, attend
from tests.native import RUNNABLE, beside_guard_page, kernels_of, kinds_of, lowered
from tests.support import program_of, random_array, random_inputs
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import F16, F32, F64, U8
from tilewright.ir.interpreter import interpret
from tilewright.ir.scaled import BlockMatMul, ScaledAttention
from tilewright.ir.sizes import Symbol
from tilewright.plans.products import ScaledProduct
from tilewright.runtime import cpu
from tilewright.runtime.model import Model

M = Symbol("m")
IS_X86 = cpu.host_architecture() == "x86-64"
TARGETS = ["host", *RUNNABLE[1:], *["modelled-vnni"] * IS_X86]
ERRORS = {32: 1e-6, 16: 3e-4, 8: 1.5e-2, 6: 2.5e-2, 5: 4.5e-2, 4: 9e-2}
"""Of one product of normal values, in the L2 norm."""


@pytest.fixture(params=TARGETS)
def target(request):
    return vnni_target() if request.param == "modelled-vnni" else request.param


def l2_error(actual, expected):
    return np.linalg.norm(actual.astype(F64) - expected) / np.linalg.norm(expected)


def with_weights(weights, dtype=F32):
    b = Builder()
    a = b.input(dtype, (M, weights.shape[0]))
    return program_of(b, b.matmul(a, b.constant(weights)))


def formats_of(compiled):
    kernels = (x.op.body for x in compiled.program.graph.nodes() if hasattr(x.op, "body"))
    scaled = ScaledProduct | ScaledAttention
    return [str(x.op.format) for body in kernels for x in body.nodes() if isinstance(x.op, scaled)]


@cache
def hard_weights():
    """Normal columns, and ones with every element at the extreme, in several patterns of signs."""
    weights = np.random.default_rng(0).standard_normal((851, 53)).astype(F32)
    for column, period in enumerate([1000, 1, 2, 4]):
        weights[:, column] = np.where(np.arange(851) // period % 2, -3, 3)
    weights[:, 4], weights[:, 5] = 0, -3
    weights[:, 6] = np.where(np.arange(851) % 32 < 2, 3, 0)
    return weights


def hard_rows(rng):
    """Rows that overflow or saturate an integer sum unless its scale is right."""
    normal, extremes = rng.standard_normal((8, 851)), hard_weights().T[:7].astype(F64)
    outliers = normal * np.where(rng.random(normal.shape) < 0.01, 1e4, 1)
    sizes = np.array([1e-30, 1e-21, 2.0**-50, 2.0**50, 1e19, 1e30])[:, None, None]
    rows = [normal, outliers, extremes, -extremes, *(sizes * np.stack([normal[0], extremes[0]]))]
    return np.concatenate(rows).astype(F32)


@pytest.mark.parametrize("precision", [16, 8, 4])
def test_a_product_keeps_its_promises(target, precision):
    rng, weights = np.random.default_rng(precision), hard_weights()
    compiled = lowered(with_weights(weights), target, precision=precision)
    model, a = Model(compiled.executable, 2), hard_rows(rng)
    actual, expected = model(beside_guard_page(a)), a.astype(F64) @ weights.astype(F64)
    assert ERRORS[precision] / 30 < l2_error(actual[:8, 7:], expected[:8, 7:]) < ERRORS[precision]

    # An overflow would be an error about as large as the product of the norms.
    norms = np.outer(np.linalg.norm(a.astype(F64), axis=1), np.linalg.norm(weights, axis=0))
    assert (np.abs(actual - expected) <= ERRORS[precision] * norms).all()
    meaning = interpret(compiled.program, {"x0": a})["y0"]
    assert (np.abs(meaning - expected) <= ERRORS[precision] * norms).all()
    ((computed, meant),) = scaled_results(compiled, {"x0": a})
    assert (np.abs(computed - meant) <= 1e-6 * norms).all()
    # With 16 bits, a few values lie so near a tie that they are narrowed the other way.
    assert l2_error(actual[:8], meaning[:8]) < (2e-5 if precision == 16 else 2e-7)

    # No row depends on its place, its neighbours or the threads.
    order = rng.permutation(len(a))
    np.testing.assert_array_equal(Model(compiled.executable, 5)(a[order]), actual[order])
    for count in range(10):
        np.testing.assert_array_equal(model(a[3 : 3 + count]), actual[3 : 3 + count])

    spoiled = a.copy()
    for row, value in enumerate([np.nan, np.inf, -np.inf] * 3):
        spoiled[2 * row, rng.integers(851)] = value
    spoiled[19] = rng.standard_normal(851) * 1e-42
    spoiled[21] = np.finfo(F32).max * np.sign(a[0])
    result = model(spoiled)
    assert not np.isfinite(result[:18:2]).any()
    np.testing.assert_array_equal(result[1:18:2], actual[1:18:2])
    assert np.abs(result[19]).max() < 1e-36
    assert not actual[20].any()


@pytest.mark.parametrize(
    ("precision", "share"), [(16, 0.52), (8, 0.29), (6, 0.22), (5, 0.175), (4, 0.142)]
)
@pytest.mark.parametrize(
    "name",
    ["x86-64-avx2", "x86-64-avx512+avx512vnni", "aarch64-neon", "aarch64-sme"],
)
def test_only_the_narrow_weights_are_kept(name, precision, share):
    weights = random_array(np.random.default_rng(1), F32, (256, 96))
    compiled = lowered(with_weights(weights), f"{name}-linux", precision=precision)
    assert compiled.weights.nbytes <= share * weights.nbytes


@pytest.mark.parametrize(
    ("name", "precision", "format", "instruction"),
    [
        ("x86-64-avx2", 16, "i16*i16/128", r"vpmaddwd.*ymm"),
        ("x86-64-avx512", 8, "i8*i8/32", r"vpmaddubsw.*zmm"),
        ("x86-64-avx512+avx512vnni", 16, "i16*i16/128", r"vpdpwssd.*zmm"),
        ("x86-64-avx512+avx512vnni", 4, "i8*i4/32", r"vpdpbusd.*zmm"),
        ("x86-64-avx2+avxvnni", 8, "i8*i8/128 rotated", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("aarch64-neon+dotprod", 8, "i8*i8/128 rotated", r"sdot.*4b\["),
        ("aarch64-neon+i8mm", 8, "i8*i8/128 rotated", r"(us|su)dot.*4b\["),
        ("aarch64-neon", 8, "f32*i8/64", r"fmla"),
        ("aarch64-sme", 16, "f16*f16/128", r"fmopa.*\.h"),
        ("aarch64-sme", 8, "i8*i8/128 rotated", r"smopa.*\.b"),
    ],
)
def test_each_target_has_its_format(name, precision, format, instruction):
    weights = random_array(np.random.default_rng(2), F32, (128, 16))
    compiled = lowered(with_weights(weights), f"{name}-linux", precision=precision)
    assert formats_of(compiled) == [format]
    assert re.search(instruction, compiled.assembly)


@pytest.mark.parametrize("name", ["x86-64-avx512+avx512vnni", "x86-64-avx2+avxvnni"])
def test_no_16_bit_dot_product_is_split_in_two(name):
    weights = random_array(np.random.default_rng(2), F32, (384, 32))
    assert "vpmaddwd" not in lowered(with_weights(weights), f"{name}-linux", precision=16).assembly


def assert_near(program, target, precision, sizes=({},), error=None):
    compiled = lowered(program, target, precision=precision)
    model = Model(compiled.executable, 2)
    for seed, values in enumerate(sizes):
        inputs = random_inputs(program, seed, **values)
        actual = model.run({name: beside_guard_page(x) for name, x in inputs.items()})
        for name, expected in interpret(program, inputs, wide=True).items():
            assert l2_error(actual[name], expected) < (error or ERRORS[precision])
    for computed, meant in scaled_results(compiled, inputs):
        assert l2_error(computed, meant) < max(1e-6, np.finfo(computed.dtype).eps)
    return compiled


@pytest.mark.parametrize(("precision", "depth"), [(6, 100), (5, 48), (5, 128)])
def test_5_and_6_bits_lie_between_4_and_8(precision, depth):
    program = with_weights(np.random.default_rng(7).standard_normal((depth, 40), F32))
    assert_near(program, "host", precision, [{"m": 30}])


@pytest.mark.skipif(not IS_X86, reason="VNNI is modelled on x86")
@pytest.mark.parametrize("depth", [96, 576, 768])
def test_a_long_block_survives_an_outlier_in_each_row(depth):
    rng = np.random.default_rng(8)
    weights, a = rng.standard_normal((depth, 32), F32), rng.standard_normal((20, depth), F32)
    a[:, 5], weights[5] = 100, 0
    compiled = lowered(with_weights(weights), vnni_target(), precision=8)
    assert formats_of(compiled)[0].endswith("rotated")
    # Unrotated, each value beside the outlier would be off by about 0.23.
    assert l2_error(Model(compiled.executable)(a), a.astype(F64) @ weights) < 0.08


def test_products_of_one_operand_narrow_it_once():
    b, rng = Builder(), np.random.default_rng(3)
    a = b.transpose(b.input(F32, (2, 40, M)), (0, 2, 1))
    weights = [random_array(rng, F32, shape) for shape in [(40, 24), (40, 70), (2, 40, 17)]]
    program = program_of(b, *(b.matmul(a, b.constant(w)) for w in weights))
    compiled = assert_near(program, "host", 16, [{"m": 1}, {"m": 150}])
    assert kinds_of(compiled).count("narrow") == IS_X86
    assert len(formats_of(compiled)) == 3


def test_f16_models_keep_their_types():
    program = with_weights(random_array(np.random.default_rng(4), F16, (64, 32)), F16)
    compiled = assert_near(program, "host", 8, [{"m": 9}])
    assert compiled.executable.outputs[0].dtype == F16
    assert formats_of(compiled)


def convolution(channels, groups=1, stride=2):
    b, rng = Builder(), np.random.default_rng(5)
    x, w = (
        b.input(F32, (M, 9, Symbol("w"), channels)),
        random_array(rng, F32, (3, 3, channels // groups, 40)),
    )
    op = Conv((stride, stride), (1, 1), (1, 1), (1, 1), groups, F32)
    return program_of(b, b.emit(op, x, b.constant(w)))


@pytest.mark.parametrize(("channels", "groups", "precision"), [(40, 1, 8), (48, 2, 16), (64, 1, 4)])
def test_a_convolution_narrows_each_pixel(channels, groups, precision):
    sizes = [{"m": 2, "w": 11}, {"m": 1, "w": 1}]
    assert formats_of(assert_near(convolution(channels, groups), "host", precision, sizes))


def block_product(bits, block, depth, own_zeros):
    b, rng, blocks = Builder(), np.random.default_rng(6), -(-depth // block)
    codes = rng.integers(0, 256, (21, blocks, block * bits // 8)).astype(U8)
    codes[0], codes[1] = 0, 255
    zeros = (
        rng.integers(0, 1 << bits, (21, blocks))
        if own_zeros
        else np.full((21, blocks), 1 << bits - 1)
    )
    constants = codes, rng.standard_normal((21, blocks)).astype(F32), zeros.astype(U8)
    op = BlockMatMul(bits)
    return program_of(b, b.emit(op, b.input(F32, (M, depth)), *map(b.constant, constants)))


BLOCK_PRODUCTS = [
    (4, 32, 96, False, 8),
    (4, 128, 500, True, 8),
    (4, 32, 500, True, 32),
    (8, 64, 128, False, 8),
    (8, 512, 512, True, 8),
    (2, 16, 40, True, 16),
]


@pytest.mark.parametrize(("bits", "block", "depth", "own_zeros", "precision"), BLOCK_PRODUCTS)
def test_quantised_weights_are_multiplied_as_they_are(
    target, bits, block, depth, own_zeros, precision
):
    program = block_product(bits, block, depth, own_zeros)
    compiled = assert_near(program, target, precision, [{"m": 1}, {"m": 19}, {"m": 70}])
    assert formats_of(compiled)[0].startswith("f32") == (precision == 32) or not IS_X86
    # Ones are narrowed without error, and make the largest sums.
    ones = np.ones((2, depth), F32)
    expected = interpret(program, {"x0": ones}, wide=True)["y0"]
    assert l2_error(Model(compiled.executable)(ones), expected) < 1e-6


def attention(mask, dtype=F32):
    b = Builder()
    q, k, v = (b.input(dtype, [2, *sizes]) for sizes in [(Q, 24), (K, 24), (K, 35)])
    return program_of(b, attend(b, q, k, v, MASKS[mask](b)))


@pytest.fixture(params=["x86-64-avx2", "modelled-vnni"] * IS_X86)
def fast_target(request):
    """One on which attention is narrowed."""
    return vnni_target() if request.param == "modelled-vnni" else request.param


@pytest.mark.parametrize("mask", ["none", "additive"])
@pytest.mark.parametrize("precision", [16, 8])
def test_attention_scores_in_16_bits(fast_target, mask, precision):
    sizes = [{"q": q, "k": k} for q, k in [(1, 5), (4, 1), (37, 129), (150, 263)]]
    compiled = assert_near(attention(mask), fast_target, precision, sizes)
    assert formats_of(compiled) == ["i16*i16/32"]
    empty = random_inputs(compiled.program, q=9, k=0)
    assert not Model(compiled.executable).run(empty)["y0"].any()


@pytest.mark.skipif(not IS_X86, reason="VNNI is modelled on x86")
def test_attention_weighs_in_bytes_whatever_the_offset_of_its_keys():
    program = attention("none")
    compiled = lowered(program, vnni_target(), precision=8)
    assert "weighing=i8*i8/128" in str(kernels_of(compiled)[0].description.anchor.op)
    inputs = random_inputs(program, q=40, k=300)
    expected = interpret(program, inputs, wide=True)["y0"]
    for offset in 0, 30:
        actual = Model(compiled.executable)(inputs["x0"], inputs["x1"] + offset, inputs["x2"])
        assert ERRORS[16] < l2_error(actual, expected) < ERRORS[8]


@pytest.mark.parametrize("precision", [16, 8])
def test_attention_keeps_its_promises(fast_target, precision):
    program = attention("causal")
    executable = lowered(program, fast_target, precision=precision).executable
    model, (q, k, v) = Model(executable, 2), random_inputs(program, q=300, k=300).values()
    actual = model(q, k, v)
    np.testing.assert_array_equal(Model(executable, 1)(q, k, v), actual)
    np.testing.assert_array_equal(Model(executable, 7)(q, k, v), actual)

    other = [x.copy() for x in (q, k, v)]
    for x in other:
        x[0, 141:] *= 1e6
        x[1] = np.nan
    result = model(*other)
    np.testing.assert_array_equal(result[0, :141], actual[0, :141])
    assert np.isnan(result[1]).all()

    # Equal weights on equal values make the largest sums.
    for size in (1e-25, 1, 1e30):
        flat = model(q * 0, k, np.full_like(v, size))
        np.testing.assert_allclose(flat, size, rtol=ERRORS[16])
    v[:, 200, 3] = np.inf
    assert not np.isfinite(model(q, k, v)[:, 200:]).all(-1).any()
