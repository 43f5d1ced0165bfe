"""Kernels for NEON, and for SME at five vector lengths, under QEMU."""

import numpy as np
import pytest

from benchmarks.fetch_models import fetch
from tests.kernels.test_attention import MASKS, K, Q, attend
from tests.kernels.test_widening import SIGNS, exact, full_range, with_weights
from tests.native import lowered
from tests.support import assert_close, program_of, random_array, random_inputs
from tests.targets.emulators import cpus_for, sme_cpu
from tilewright.frontends import read
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv, LayerNorm, Softmax
from tilewright.ir.dtypes import BF16, F16, F32, F64, I8, I32, I64, U8
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.reports.accuracy import l2_error
from tilewright.shipping.emulation import EmulatedModel

pytestmark = pytest.mark.slow

NEON, SME = "aarch64-neon-linux", "aarch64-sme-linux"
DOTPROD, I8MM = "aarch64-neon+dotprod-linux", "aarch64-neon+dotprod+i8mm-linux"
M, N = Symbol("m"), Symbol("n")
RAGGED = [{"m": m, "k": k, "n": n} for m, k, n in [(1, 1, 1), (3, 0, 5), (37, 11, 45), (5, 790, 3)]]


def assert_emulates_right(program, target, sizes, tolerance=1e-5):
    cpus, model = cpus_for(target), EmulatedModel(lowered(program, target).executable)
    for seed, values in enumerate(sizes):
        inputs = random_inputs(program, seed, **values)
        expected = interpret(program, inputs)
        for cpu in cpus:
            for name, actual in model.run(inputs, cpu, threads=2).items():
                assert_close(actual, expected[name], tolerance)


def every_layout(b, left, right, result):
    """Products with each operand in either order, and with constant weights."""
    a, w = b.input(left, [M, K]), b.input(right, [K, N])
    swapped_a = b.transpose(b.input(left, [K, M]), (1, 0))
    swapped_w = b.transpose(b.input(right, [N, K]), (1, 0))
    weights = b.constant(random_array(np.random.default_rng(0), right, (23, 41)))
    pairs = [(a, w), (swapped_a, swapped_w), (b.input(left, [M, 23]), weights)]
    return [b.matmul(*pair, result) for pair in pairs]


@pytest.mark.parametrize(
    ("target", "left", "right", "result"),
    [
        (NEON, F32, F32, F32),
        ("aarch64-sme+f64f64-linux", F64, F64, F64),
        (NEON, F16, BF16, F32),
        (NEON, U8, I8, I32),
        (DOTPROD, U8, I8, I32),
        (SME, F32, F32, F32),
        (SME, F32, F16, F32),
        (SME, F16, F16, F32),
        (SME, BF16, BF16, F32),
        (SME, U8, I8, I32),
        (SME, F64, F64, F64),
        (SME, I32, I32, I32),
    ],
    ids=str,
)
def test_matmul(target, left, right, result):
    b = Builder()
    assert_emulates_right(program_of(b, *every_layout(b, left, right, result)), target, RAGGED)


@pytest.mark.parametrize("target", [DOTPROD, I8MM, SME])
def test_bytes_of_any_signs_are_exact_at_their_extremes(target):
    b, rng, inputs, expected, outputs = Builder(), np.random.default_rng(1), {}, [], []
    for i, (left, right) in enumerate(SIGNS):
        a, weights = full_range(rng, left, (35, 1540)), full_range(rng, right, (1540, 19))
        outputs.append(b.matmul(b.input(left, a.shape), b.constant(weights), I32))
        inputs[f"x{i}"] = a
        expected.append(exact(a, weights))
    cpus, program = cpus_for(target), program_of(b, *outputs)
    model = EmulatedModel(lowered(program, target).executable)
    for cpu in cpus:
        np.testing.assert_array_equal(list(model.run(inputs, cpu).values()), expected)


def test_the_vector_length_changes_no_bit():
    program = with_weights(F32, random_array(np.random.default_rng(2), F32, (401, 33)), F32)
    cpus, inputs = cpus_for(SME), random_inputs(program, m=150)
    model = EmulatedModel(lowered(program, SME).executable)
    first, *others = (model.run(inputs, cpu)["y0"] for cpu in cpus)
    assert_close(first, interpret(program, inputs)["y0"])
    assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("target", [NEON, SME])
def test_attention(target):
    b = Builder()
    q, k, v = b.input(F32, [2, Q, 19]), b.input(F32, [2, K, 19]), b.input(F32, [2, K, 35])
    outputs = [attend(b, q, k, v, MASKS[mask](b)) for mask in ("additive", "causal")]
    sizes = [{"q": q, "k": k} for q, k in [(3, 0), (1, 1), (37, 131)]]
    assert_emulates_right(program_of(b, *outputs), target, sizes)


@pytest.mark.parametrize("target", [DOTPROD, SME])
def test_convolution(target):
    b, rng, outputs = Builder(), np.random.default_rng(3), []
    for left, right, result, channels in [
        (F32, F32, F32, 5),
        (F32, F32, F32, 64),
        (U8, I8, I32, 5),
    ]:
        filters = b.constant(random_array(rng, right, (3, 3, channels, 64)))
        op = Conv((1, 1), (1, 1), (1, 1), (1, 1), 1, result)
        outputs.append(b.emit(op, b.input(left, [1, 13, 14, channels]), filters))
    assert_emulates_right(program_of(b, *outputs), target, [{}])


@pytest.mark.parametrize("target", [NEON, SME])
def test_loop_kernels(target):
    b = Builder()
    x, halves, indices = b.input(F32, [M, N]), b.input(F16, [M, N]), b.input(I64, [M])
    outputs = [
        b.emit(Softmax((1,)), x),
        b.emit(LayerNorm((1,), 1e-3), x),
        b.sum(x, [0]),
        b.transpose(halves, (1, 0)),
        b.cast(b.mul(x, 50), I8),
        b.cast(x, BF16),
        b.take(b.input(F32, [3, 101]), indices, 1),
    ]
    assert_emulates_right(program_of(b, *outputs), target, [{"m": 1, "n": 3}, {"m": 13, "n": 37}])


@pytest.mark.parametrize("target", [NEON, SME])
def test_minilm_matches_onnx_runtime(target):
    onnxruntime = pytest.importorskip("onnxruntime")
    cpu, source = sme_cpu(64) if target == SME else cpus_for(target)[0], fetch("minilm")
    tokens = np.random.default_rng(4).integers(1000, 20000, (1, 16))
    mask = (np.arange(16) < 13).astype(I64)[None]
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
    (expected,) = onnxruntime.InferenceSession(source).run(None, feed)
    compiled = lowered(read(source), target)
    (actual,) = EmulatedModel(compiled.executable).run(feed, cpu).values()
    assert_close(actual, expected, 1e-4)
    assert any(function.streaming for function in compiled.module.values()) == (target == SME)


@pytest.mark.parametrize("target", [NEON, DOTPROD, I8MM, SME])
@pytest.mark.parametrize(("precision", "error"), [(16, 1e-3), (8, 2e-2), (5, 0.08), (4, 0.15)])
def test_each_precision(target, precision, error):
    b, rng = Builder(), np.random.default_rng(0)
    weights = b.constant(random_array(rng, F32, (200, 45)))
    program = program_of(b, b.matmul(b.input(F32, [M, 200]), weights))
    model = EmulatedModel(lowered(program, target, precision=precision).executable)
    for rows in (1, 7, 43):
        inputs = random_inputs(program, m=rows)
        expected = interpret(program, inputs, wide=True)["y0"]
        for cpu in cpus_for(target)[::2]:
            assert 1e-6 < l2_error(model.run(inputs, cpu, threads=2)["y0"], expected) < error
