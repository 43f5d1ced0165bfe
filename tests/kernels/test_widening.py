"""Products of narrow operands, on the instruction sets that this machine runs."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.modelled import vnni_target
from tests.native import RUNNABLE, assert_runs_right, beside_guard_page, kinds_of, lowered
from tests.support import program_of, random_array
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import (
    BF16,
    F16,
    F32,
    I8,
    I16,
    I32,
    MINIFLOATS,
    SIGNED_SUB_BYTE,
    U8,
    extremes,
)
from tilewright.ir.layouts import Pack, Unpack
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model
from tilewright.targets import find_target

TARGETS = ["host", *RUNNABLE]
SIGNS = list(itertools.product([U8, I8], repeat=2))
M, K, N = map(Symbol, "mkn")


def full_range(rng, dtype, shape):
    """A third of the values are extremes, where saturation would show."""
    low, high = extremes(dtype)
    values = rng.integers(low, high + 1, shape)
    return np.where(rng.random(shape) < 0.33, rng.choice([low, high], shape), values).astype(dtype)


def with_weights(a_type, weights, result=I32):
    b = Builder()
    a = b.input(a_type, (M, weights.shape[0]))
    return program_of(b, b.matmul(a, b.constant(weights), result))


def run(compiled, *arrays):
    return Model(compiled.executable, 2)(*map(beside_guard_page, arrays))


def exact(a, b):
    return (a.astype(np.int64) @ b.astype(np.int64)).astype(I32)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("a_type", "b_type"), SIGNS, ids=str)
def test_constant_weights_are_exact(target, a_type, b_type):
    rng = np.random.default_rng(0)
    depth = 1604 if a_type == U8 else 1603
    a, weights = full_range(rng, a_type, (19, depth)), full_range(rng, b_type, (depth, 21))
    actual = run(lowered(with_weights(a_type, weights), target), a)
    np.testing.assert_array_equal(actual, exact(a, weights))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("a_type", "b_type"), [*SIGNS, (I16, I16)], ids=str)
def test_run_time_operands_are_exact_at_any_size(target, a_type, b_type):
    b, rng = Builder(), np.random.default_rng(1)
    product = b.matmul(b.input(a_type, (M, K)), b.input(b_type, (K, N)), I32)
    model = Model(lowered(program_of(b, product), target).executable, 2)
    for m, k, n in [(1, 1, 1), (3, 0, 2), (7, 2, 33), (9, 7, 5), (17, 64, 70), (2, 1541, 3)]:
        arrays = full_range(rng, a_type, (m, k)), full_range(rng, b_type, (k, n))
        np.testing.assert_array_equal(model(*map(beside_guard_page, arrays)), exact(*arrays))


@pytest.mark.parametrize("depth", [13, 24])
def test_transposed_operands_are_exact(depth):
    b = Builder()
    a, right = b.input(U8, (depth, 11)), b.input(I8, (19, depth))
    product = b.matmul(b.transpose(a, (1, 0)), b.transpose(right, (1, 0)), I32)
    assert_runs_right(program_of(b, product))


def test_siblings_may_differ_in_their_weights_types():
    b, rng = Builder(), np.random.default_rng(2)
    a = b.input(U8, (2, 5, 22))
    first, second = (b.constant(full_range(rng, dtype, (22, 9))) for dtype in (I8, I32))
    assert_runs_right(program_of(b, b.add(b.matmul(a, first, I32), b.matmul(a, second, I32))))


@pytest.mark.parametrize("target", TARGETS)
def test_pairs_of_products_do_not_saturate(target):
    program = with_weights(U8, np.array([[-81], [-80], [127]], I8))
    assert run(lowered(program, target), np.array([[210, 198, 234]], U8)).tolist() == [[-3132]]


@pytest.mark.parametrize(("second", "fits"), [(1, True), (2, False)])
def test_weights_whose_pairs_fit_take_the_saturating_instruction(second, fits):
    weights = np.array([[127, -128], [second, 127]], I8)
    assert (
        "vpmaddubsw" in lowered(with_weights(U8, weights), "x86-64-avx2-linux").assembly
    ) == fits
    for target in TARGETS:
        result = run(lowered(with_weights(U8, weights), target), np.array([[255, 255]], U8))
        assert result.tolist() == [[255 * (127 + second), -255]]


@pytest.mark.skipif("x86-64-avx2" not in RUNNABLE, reason="needs AVX2")
def test_256_bit_dot_products_are_exact():
    """AVX-512 VNNI has the instructions of AVX-VNNI too. Other CPUs run a model of them."""
    features, target = find_target("host").features, find_target("x86-64-avx2")
    products = tuple(replace(x, feature="avx2") for x in target.products)
    is_real = "avx512vnni" in features
    target = replace(target, features=features, products=products) if is_real else vnni_target()
    rng = np.random.default_rng(3)
    a, weights = full_range(rng, U8, (13, 45)), full_range(rng, I8, (45, 37))
    compiled = lowered(with_weights(U8, weights), target)
    assert bool(re.search(r"vpdpbusd.*ymm", compiled.assembly)) == is_real
    np.testing.assert_array_equal(run(compiled, a), exact(a, weights))


@pytest.mark.parametrize(
    ("target", "instruction", "kinds"),
    [
        ("x86-64-avx512+avx512vnni", r"vpdpbusd.*zmm", ["matmul"]),
        ("x86-64-avx2+avxvnni", r"\{vex\}\s+vpdpbusd.*ymm", ["matmul"]),
        ("x86-64-avx512", r"vpmaddwd.*zmm", ["matmul"]),
        ("x86-64-avx2", r"vpmaddwd.*ymm", ["matmul"]),
        ("aarch64-neon+dotprod", r"udot.*4b\[3\]", ["reduce", "matmul"]),
        ("aarch64-neon+i8mm", r"sudot.*4b\[3\]", ["matmul"]),
    ],
)
def test_each_target_uses_its_instruction(target, instruction, kinds):
    weights = random_array(np.random.default_rng(4), I8, (64, 16))
    compiled = lowered(with_weights(U8, weights), f"{target}-linux")
    assert re.search(instruction, compiled.assembly)
    assert kinds_of(compiled) == kinds
    assert compiled.weights.nbytes <= weights.nbytes + 128


@pytest.mark.parametrize("target", ["x86-64-avx512+avx512vnni", "aarch64-neon+dotprod"])
def test_whole_words_of_a_are_read_in_place(target):
    def scratch(depth):
        b, weights = Builder(), random_array(np.random.default_rng(5), I8, (depth, 16))
        product = b.matmul(b.input(U8, (32, depth)), b.constant(weights), I32)
        return lowered(program_of(b, product), target).launched[-1][1].scratch

    assert scratch(64) == scratch(256) == scratch(63) - 32 * 64


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_narrow_float_weights_stay_narrow(dtype):
    weights = random_array(np.random.default_rng(6), dtype, (37, 32))
    compiled = assert_runs_right(with_weights(dtype, weights, F32), [{"m": 9}])
    assert compiled.weights.nbytes == weights.nbytes


@pytest.mark.parametrize(
    ("a_type", "b_type", "result"),
    [(I16, I16, I32), (U8, next(iter(SIGNED_SUB_BYTE)), I32), (F32, next(iter(MINIFLOATS)), F32)],
    ids=str,
)
def test_weights_of_other_narrow_types(a_type, b_type, result):
    weights = random_array(np.random.default_rng(8), b_type, (37, 101))
    assert_runs_right(with_weights(a_type, weights, result), [{"m": 9}])


@pytest.mark.parametrize("ways", [1, 2, 4])
def test_unpacking_undoes_packing(ways):
    x = random_array(np.random.default_rng(7), I8, (2, 7, 11))
    packed, unpack = Pack(4, ways).evaluate(x), Unpack(11, ways, -7 % ways)
    assert np.count_nonzero(packed) == np.count_nonzero(x)
    np.testing.assert_array_equal(unpack.evaluate(packed), x)
    assert all(packed[unpack.source_index(i, packed.shape)] == x[i] for i in np.ndindex(x.shape))
