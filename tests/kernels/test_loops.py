"""Loop nests: reductions, data movement, and the sequential kernels."""

import numpy as np
import pytest

import tilewright as tw
from tests.native import RUNNABLE, assert_runs_right, kinds_of, lowered
from tests.support import program_of
from tilewright.ir import dtypes, ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import LayerNorm, LogSoftmax, RmsNorm, Rotary, Softmax
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model
from tilewright.vector.printer import format_module

N, M = Symbol("n"), Symbol("m")
SIZES = [{"n": n, "m": m} for n, m in [(0, 3), (3, 0), (1, 1), (7, 16), (37, 101), (2, 4099)]]


def model_of(b, *outputs):
    return Model(lowered(program_of(b, *outputs)).executable)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    "dtype", [dtypes.BOOL, dtypes.I8, I64, dtypes.F16, F32, dtypes.F64], ids=str
)
def test_reductions_along_any_axes(dtype, target):
    b = Builder()
    x = b.input(dtype, [N, 3, M])
    combiners = [Combiner.MAXIMUM, Combiner.MINIMUM if dtype == dtypes.BOOL else Combiner.SUM]
    outputs = [b.reduce(c, x, axes) for c in combiners for axes in ([0], [2], [0, 2], [0, 1, 2])]
    assert_runs_right(
        program_of(b, *outputs), SIZES[:5], target, tolerance=1e-3 if dtype == dtypes.F16 else 1e-5
    )


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("axes", [(0,), (2,), (1, 2), (0, 2)])
def test_normalizers_are_one_kernel_each(axes, target):
    b = Builder()
    x = b.input(F32, [N, 3, M])
    kinds = [Softmax(axes), LogSoftmax(axes), LayerNorm(axes, 1e-3), RmsNorm(axes, 1e-3)]
    outputs = [b.add(b.emit(op, b.mul(x, i + 2)), x) for i, op in enumerate(kinds)]
    assert kinds_of(assert_runs_right(program_of(b, *outputs), SIZES, target)) == ["reduce"] * 4


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        (Softmax((0,)), np.float32([1.1, 2.3, 3.7]) * np.float32(-1.7197e14), [1, 0, 0]),
        (Softmax((0,)), [-200] * 1178, [1 / 1178] * 1178),
        (Softmax((0,)), [-60000, -60000], [0.5, 0.5]),
        (Softmax((0,)), [-np.inf, -np.inf], [np.nan, np.nan]),
        (
            LayerNorm((0,), 1e-5),
            [40000, 40001, 40002, 40003],
            [-1.34164, -0.44721, 0.44721, 1.34164],
        ),
        (RmsNorm((0,), 1e-5), [1, 2, 3, 4], [0.36515, 0.73030, 1.09544, 1.46059]),
    ],
)
def test_normalizers_on_hard_rows(op, x, expected):
    b = Builder()
    model = model_of(b, b.emit(op, b.input(F32, [N])))
    np.testing.assert_allclose(model(np.float32(x)), expected, 2e-5)


def test_a_maximum_keeps_nan_from_any_lane():
    b = Builder()
    model = model_of(b, b.reduce(Combiner.MAXIMUM, b.input(F32, [N, M]), [1]))
    assert np.isnan(model(np.where(np.eye(37), np.nan, 1).astype(F32))).all()


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [dtypes.U8, F32], ids=str)
def test_movement_with_symbolic_borders(dtype, target):
    b = Builder()
    x, y = b.input(dtype, [N, M]), b.input(dtype, [N, 5])
    joined = b.concat([x, y, b.flip(x, 1)], 1)
    padded = b.pad(joined, [1, N], [M, 2], 7)
    outputs = [
        joined,
        padded,
        b.slice(joined, 1, 1, M + 2, 2),
        b.reshape(b.transpose(x, [1, 0]), [N, M]),
    ]
    assert_runs_right(program_of(b, *outputs), SIZES[:5], target)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [dtypes.BOOL, dtypes.BF16, F32, I64], ids=str)
def test_transposes(dtype, target):
    b = Builder()
    x = b.input(dtype, [N, 3, M])
    outputs = [b.transpose(x, order) for order in ([2, 1, 0], [0, 2, 1], [1, 0, 2])]
    assert kinds_of(assert_runs_right(program_of(b, *outputs), SIZES, target)) == ["transpose"] * 3


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved):
    b = Builder()
    x, cos, sin = (b.input(F32, [N, 2 * size]) for size in [24] * 3)
    assert_runs_right(program_of(b, b.emit(Rotary(1, interleaved), x, cos, sin)), SIZES)


def test_a_size_that_turns_out_to_be_one_broadcasts():
    b = Builder()
    program = program_of(b, b.add(b.input(F32, [N]), b.input(F32, [M])))
    assert_runs_right(program, [{"n": n, "m": m} for n, m in [(1, 40), (40, 1), (40, 40), (0, 1)]])
    with pytest.raises(tw.InputError, match="sizes 2 and 3 do not broadcast"):
        Model(lowered(program).executable)(np.ones(2, F32), np.ones(3, F32))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63)])
def test_gathers_and_scatters_check_their_indices(axis, bad):
    b = Builder(sources=("100% lookup",))
    data, indices = b.input(F32, [5, 5]), b.input(I64, [N])
    taken = model_of(b, b.take(data, indices, axis))
    table, good = np.arange(25, dtype=F32).reshape(5, 5), np.arange(19) % 10 - 5
    with pytest.raises(tw.InputError, match="out of range at node '100% lookup'"):
        taken(table, np.append(good, bad))
    np.testing.assert_array_equal(taken(table, good), np.take(table, good, axis))
    b = Builder()
    data, indices = b.input(F32, [5]), b.input(I64, [1])
    with pytest.raises(tw.InputError, match="out of range"):
        model_of(b, b.scatter(data, [indices], b.full([1], 1, F32)))(table[0], np.int64([bad]))


@pytest.mark.parametrize("combiner", [None, Combiner.SUM, Combiner.MAXIMUM])
def test_scatter_applies_updates_in_order(combiner):
    b = Builder()
    data, updates = b.input(F32, [4, M]), b.input(F32, [5, M])
    rows = b.broadcast(b.constant([3, 0, -1, 0, 2]), updates.shape, [0])
    scattered = b.scatter(data, b.indices_along(rows, 0), updates, combiner)
    assert_runs_right(program_of(b, scattered), SIZES[:5])


def test_rows_are_scattered_a_vector_at_a_time_and_checked():
    b = Builder()
    data, rows, updates = b.input(F32, [4, M]), b.input(I64, [2]), b.input(F32, [2, M])
    indices = b.indices_along(b.broadcast(rows, updates.shape, [0]), 0)
    compiled = lowered(program_of(b, b.scatter(data, indices, updates, Combiner.SUM)))
    assert "fadd float" not in compiled.llvm
    model, ones = Model(compiled.executable), np.ones((4, 21), F32)
    np.testing.assert_array_equal(model(ones, np.int64([1, -3]), ones[:2]).T, [[1, 3, 1, 1]] * 21)
    with pytest.raises(tw.InputError, match="out of range"):
        model(ones, np.int64([1, 4]), ones[:2])


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("columns", [32, 80, 192])
def test_walks_down_several_vectors_of_columns(columns, target):
    b = Builder()
    x = b.input(F32, [2, N, columns])
    kinds = [ops.Scan(Combiner.SUM, 1), ops.Reduce(Combiner.MAXIMUM, (1,)), Softmax((1,))]
    assert_runs_right(program_of(b, *(b.emit(op, x) for op in kinds)), SIZES[1:5], target)


@pytest.mark.parametrize("dtype", [dtypes.I8, F32], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_scans_and_sorts(axis, dtype):
    b = Builder()
    x = b.input(dtype, [N, M])
    kinds = [ops.Scan(Combiner.SUM, axis), ops.ArgSort(axis, False), ops.ArgSort(axis, True)]
    assert_runs_right(program_of(b, *(b.emit(op, x) for op in kinds)), SIZES)


def test_nan_sorts_as_the_highest():
    b = Builder()
    model = model_of(b, b.emit(ops.ArgSort(0, True), b.input(F32, [4])))
    assert model(np.float32([1, np.nan, np.inf, np.nan])).tolist() == [1, 3, 2, 0]


@pytest.mark.parametrize("dtype", [dtypes.I8, F32], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_the_first_few_of_a_sort(descending, dtype):
    b = Builder()
    x = b.concat([b.input(dtype, [3, size]) for size in (M, N)], 1)
    sizes = [{"n": n, "m": m} for n, m in [(0, 5), (1, 0), (2, 0), (5, 900), (40, 400), (90, 3)]]
    assert_runs_right(program_of(b, b.emit(ops.ArgSort(1, descending, N), x)), sizes)


def test_softmax_computes_each_power_once():
    b = Builder()
    compiled = lowered(program_of(b, b.emit(Softmax((1,)), b.input(F32, [N, 640]))))
    assert format_module(compiled.module).count("-104.0") == 1


@pytest.mark.parametrize("target", RUNNABLE)
def test_rows_that_reduce_the_same_matrix_share_a_loop(target):
    """The result may lie over the scan, so a row that was written twice would show."""
    b = Builder()
    x, y = b.input(F32, [2, N, 37]), b.input(F32, [2, M, 37])
    gaps = b.sub(b.unsqueeze(x, [2]), b.unsqueeze(y, [1]))
    running = b.emit(ops.Scan(Combiner.SUM, 1), b.input(F32, [2, N, M]))
    program = program_of(b, b.add(running, b.sum(b.mul(gaps, gaps), [3])))
    assert_runs_right(program, [*SIZES[:5], {"n": 8, "m": 2}], target)
