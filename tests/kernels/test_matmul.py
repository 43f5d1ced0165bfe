"""The matmul kernel, in every layout and at ragged sizes."""

import itertools

import numpy as np
import pytest

from tests.native import RUNNABLE, assert_runs_right, kinds_of, lowered
from tests.support import program_of, random_array, random_inputs
from tilewright.ir import dtypes
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model

M, K, N = Symbol("m"), Symbol("k"), Symbol("n")
SHAPES = [
    (0, 3, 2),
    (3, 0, 2),
    (2, 3, 0),
    (1, 1, 1),
    (7, 13, 17),
    (16, 64, 96),
    (151, 389, 53),
    (293, 5, 211),
]
SIZES = [dict(zip("mkn", shape, strict=True)) for shape in SHAPES]


def weights(b, shape, dtype=F32):
    return b.constant(random_array(np.random.default_rng(len(b.graph.fresh)), dtype, shape))


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("swaps", list(itertools.product([False, True], repeat=3)))
def test_operands_and_result_in_either_order(swaps, target):
    b = Builder()

    def operand(shape, swapped):
        return (
            b.move_axis(b.input(F32, [2, *shape[::-1]]), 1, 2)
            if swapped
            else b.input(F32, [2, *shape])
        )

    product = b.matmul(operand([M, K], swaps[0]), operand([K, N], swaps[1]))
    assert_runs_right(
        program_of(b, b.move_axis(product, 1, 2) if swaps[2] else product), SIZES, target
    )


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (3, 47), (384, 96), (771, 251)])
def test_packed_weights_with_an_epilogue(depth, columns, target):
    b = Builder()
    x, residual = b.input(F32, [N, M, depth]), b.input(F32, [N, M, columns])
    y = b.add(b.matmul(x, weights(b, [depth, columns])), weights(b, [columns]))
    sizes = [{"n": 1, "m": m} for m in range(10)] + [{"n": 3, "m": 101}]
    compiled = assert_runs_right(program_of(b, b.add(b.maximum(y, 0), residual)), sizes, target)
    assert kinds_of(compiled) == ["matmul"]


@pytest.mark.parametrize(
    "dtype", [dtypes.F64, dtypes.F16, dtypes.BF16, dtypes.I32, dtypes.I64, dtypes.U32], ids=str
)
def test_other_dtypes(dtype):
    b = Builder()
    x = b.input(dtype, [M, 37])
    outputs = [b.matmul(x, b.input(dtype, [37, N])), b.matmul(x, weights(b, [37, 50], dtype))]
    tolerance = {dtypes.F16: 2**-10, dtypes.BF16: 2**-7}.get(dtype, 1e-12)
    assert_runs_right(program_of(b, *outputs), SIZES[3:6], tolerance=tolerance)


def test_integers_are_exact():
    b = Builder()
    x = b.input(dtypes.I32, [1, 1])
    assert Model(lowered(program_of(b, b.matmul(x, x))).executable)(np.int32([[4097]])) == 16785409


def test_batches_broadcast_on_either_side():
    b = Builder()
    outputs = [
        b.matmul(b.input(F32, [3, 1, M, 9]), weights(b, [2, 9, 21])),
        b.matmul(weights(b, [5, 9]), b.input(F32, [2, 9, N])),
        b.matmul(b.input(F32, [K]), b.input(F32, [2, K, N])),
    ]
    assert_runs_right(program_of(b, *outputs), SIZES[:6])


def test_siblings_share_a_launch():
    b = Builder()
    x = b.input(F32, [M, 400])
    gate, up, other = (b.matmul(x, weights(b, [400, n])) for n in (100, 100, 33))
    program = program_of(b, b.mul(b.apply(fn.SIGMOID, gate), up), b.add(other, 1))
    assert kinds_of(assert_runs_right(program, SIZES)) == ["matmul"]


def test_operands_may_start_at_any_byte():
    b = Builder()
    x, w = b.input(F32, [M, 67]), b.input(F32, [45, 67])
    program = program_of(b, b.matmul(x, b.transpose(w, [1, 0])), b.take(w, b.constant([5, 1]), 1))
    model, feed = Model(lowered(program).executable), random_inputs(program, m=19)
    shifted = {
        name: np.frombuffer(b"\0" + x.tobytes(), F32, offset=1).reshape(x.shape)
        for name, x in feed.items()
    }
    np.testing.assert_equal(model.run(shifted), model.run(feed))


def test_the_bits_depend_on_neither_threads_nor_other_rows():
    b = Builder()
    program = program_of(b, b.matmul(b.input(F32, [M, 500]), weights(b, [500, 200])))
    executable, x = lowered(program).executable, random_inputs(program, m=301)["x0"]
    results = [Model(executable, threads)(x) for threads in (1, 2, 7)]
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_array_equal(Model(executable)(x[100:103]), results[0][100:103])


@pytest.mark.parametrize("stored", [F32, dtypes.F16], ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(2500, 530), (40, 1100)])
def test_one_row_takes_several_panels_and_keeps_its_bits(depth, columns, stored):
    b = Builder()
    w = b.cast(weights(b, [depth, columns], stored), F32)
    program = program_of(b, b.matmul(b.input(F32, [M, depth]), w))
    compiled, x = lowered(program), random_inputs(program, m=9)["x0"]
    assert "multiply_row" in compiled.llvm
    for threads in (1, 2):
        model = Model(compiled.executable, threads)
        np.testing.assert_array_equal(model(x[4:5]), model(x)[4:5])


@pytest.mark.parametrize("dtype", [dtypes.I8, dtypes.F16, dtypes.F64], ids=str)
def test_large_weights_behind_a_cast(dtype):
    b = Builder()
    product = b.matmul(b.input(F32, [M, 300]), b.cast(weights(b, [300, 90], dtype), F32))
    assert_runs_right(program_of(b, product), SIZES[3:5])


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("columns", [24, 48, 96, 100])
def test_panels_of_f64_that_are_no_multiple_of_a_vector_of_f32(columns, target):
    b = Builder()
    weights = b.constant(np.random.default_rng(0).standard_normal((8, columns)))
    program = program_of(b, b.matmul(b.input(weights.dtype, [5, 8]), weights))
    assert_runs_right(program, target=target, tolerance=1e-13)
