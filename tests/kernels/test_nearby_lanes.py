"""Lanes that read near each other take one load and a shuffle."""

import pytest

from tests.native import assert_runs_right, lowered
from tests.support import program_of
from tilewright.frontends.common.shapes import repeat
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32, I64, U8
from tilewright.ir.sizes import Symbol

N = Symbol("n")
VIEWS = {
    "repeated": lambda b, x: repeat(b, x, 1, 2),
    "reversed": lambda b, x: b.flip(x, 1),
    "every third": lambda b, x: b.slice(x, 1, 0, (x.shape[1] + 2) // 3, 3),
}


def viewed(name, dtype, length):
    b = Builder()
    return program_of(b, VIEWS[name](b, b.input(dtype, [3, length])))


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("length", [96, 131])
def test_no_gather_is_left(name, length):
    code = lowered(viewed(name, F32, length), "x86-64-avx2-linux").llvm
    assert "gather" not in code
    assert "masked.store" not in code


@pytest.mark.parametrize("dtype", [F32, U8], ids=str)
@pytest.mark.parametrize("colours", [2, 3, 4])
def test_colours_are_taken_apart_by_shuffles(colours, dtype):
    b = Builder()
    program = program_of(b, b.transpose(b.input(dtype, [N, colours]), [1, 0]))
    compiled = assert_runs_right(program, sizes=[{"n": n} for n in (1, 16, 67)])
    assert f"transpose_{dtype.name}" not in compiled.module


@pytest.mark.parametrize("dtype", [F32, U8, I64], ids=str)
@pytest.mark.parametrize("colours", [2, 3, 4])
def test_colours_are_woven_together(colours, dtype):
    b = Builder()
    program = program_of(b, b.transpose(b.input(dtype, [2, colours, N]), [0, 2, 1]))
    assert_runs_right(program, sizes=[{"n": n} for n in (0, 1, 16, 67, 2051)])


@pytest.mark.parametrize("dtype", [F32, F16, U8, I64], ids=str)
@pytest.mark.parametrize("name", VIEWS)
def test_nothing_beyond_the_input_is_read(name, dtype):
    assert_runs_right(viewed(name, dtype, N), sizes=[{"n": n} for n in (1, 16, 22, 48, 67)])
    assert_runs_right(viewed(name, dtype, 131))


def test_the_end_of_a_row_of_any_length_is_not_gathered():
    assert "gather" not in lowered(viewed("every third", F32, N), "x86-64-avx2-linux").llvm
