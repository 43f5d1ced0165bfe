"""One task may be as long as the data likes, and must still stop at a timeout."""

from functools import reduce

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tests.native import assert_runs_right, beside_guard_page, kinds_of, lowered
from tests.support import program_of
from tilewright.codegen.launcher import START
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Softmax
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.sizes import Symbol
from tilewright.kernels.task import TRIPS_PER_POLL
from tilewright.runtime.model import Model
from tilewright.vector.printer import format_module

N, A, B, C = map(Symbol, "nabc")


def assert_stops(executable, *inputs, threads=1):
    """The inputs hold a fault at their end, which only a task that runs on can meet."""
    with pytest.raises(tw.Error, match="timeout"):
        Model(executable, threads).run({f"x{i}": x for i, x in enumerate(inputs)}, timeout=0.001)


@pytest.fixture(scope="module")
def sum_with_a_bad_last_term():
    """An empty input gives the sizes, so that the terms take no memory."""
    b = Builder()
    x, _ = b.input(F32, [N, 1]), b.input(F32, [0, A, B, C])
    row, *positions = (b.iota((N, A, B, C), axis) for axis in range(4))
    is_last = b.apply(fn.LT, b.sizes(A + B + C - 4), reduce(b.add, positions))
    terms = b.gather(x, [row, b.cast(is_last, I64)])
    with pytest.MonkeyPatch.context() as patch:
        # As for sizes that are expected to be small, and so leave a row in one piece.
        patch.setattr("tilewright.passes.split.VERY_LONG_ROW", float("inf"))
        compiled = lowered(program_of(b, b.sum(terms, [1, 2, 3])))
    assert len(kinds_of(compiled)) == 1
    return compiled.executable


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "lengths", [(1, 1, 1 << 30), (1, 1 << 30, 1), (1 << 10, 1, 1 << 20), (1 << 10,) * 3], ids=str
)
def test_a_long_row_of_a_reduction_stops(sum_with_a_bad_last_term, lengths, threads):
    x, sizes = np.ones((2, 1), F32), np.empty((0, *lengths), F32)
    assert_stops(sum_with_a_bad_last_term, x, sizes, threads=threads)


def test_a_short_row_meets_its_bad_term(sum_with_a_bad_last_term):
    with pytest.raises(tw.InputError, match="out of range"):
        Model(sum_with_a_bad_last_term)(np.ones((2, 1), F32), np.empty((0, 2, 3, 4), F32))


def test_a_long_scatter_stops():
    b = Builder()
    data, indices = b.input(F32, [1]), b.input(I64, [N])
    scattered = b.scatter(data, [indices], b.full([N], 1, F32), Combiner.SUM)
    positions = np.zeros(1 << 24, I64)
    positions[-1] = 1
    assert_stops(lowered(program_of(b, scattered)).executable, np.zeros(1, F32), positions)


def test_a_long_scan_stops():
    b = Builder()
    sums = b.emit(ops.Scan(Combiner.SUM, 0), b.input(F32, [N]))
    x = beside_guard_page(np.zeros(1 << 23, F32))
    assert_stops(lowered(program_of(b, sums)).executable, as_strided(x, (len(x) + 1,)))


def test_both_forms_of_the_loops_cover_each_element_once(monkeypatch):
    monkeypatch.setattr("tilewright.kernels.polling.MOST_UNPOLLED_STEPS", 100)
    b = Builder()
    x = b.input(I64, [N, A])
    total = b.reduce(Combiner.SUM, x, [1])
    outputs = b.sub(x, b.broadcast(total, x.shape, [0])), b.reduce(Combiner.SUM, x, [0])
    softmax = b.emit(Softmax((1,)), b.input(F32, [N, B]))
    sizes = [
        {"n": 5, "a": 7, "b": 9},
        {"n": 1, "a": 16 * TRIPS_PER_POLL + 19, "b": 333},
        {"n": 2 * TRIPS_PER_POLL + 1, "a": 3, "b": 1},
    ]
    assert_runs_right(program_of(b, *outputs, softmax), sizes)


def test_rows_that_are_known_to_be_short_do_not_poll():
    def calls(length):
        b = Builder()
        module = lowered(program_of(b, b.emit(Softmax((1,)), b.input(F32, [N, length])))).module
        kernels = {name: x for name, x in module.items() if not x.cold and name != START.name}
        return format_module(kernels).count("call(")

    assert calls(4096) == 0 < calls(A)
