"""Tiles of 6 × 64 on AVX-512, and wide panels of queries."""

import numpy as np
import pytest

from tests.native import assert_runs_right, kernels_of, kinds_of
from tests.support import program_of
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Softmax
from tilewright.ir.dtypes import F32, I8, I32, U8
from tilewright.ir.sizes import Symbol
from tilewright.passes.narrow.formats import format_for_floats
from tilewright.plans.products import Plan
from tilewright.targets import find_target


@pytest.mark.parametrize(
    ("target", "types", "columns", "tile", "width"),
    [
        ("x86-64-avx512", (F32, F32, F32), 256, (6, 64), 64),
        ("x86-64-avx512", (F32, F32, F32), 384, (8, 48), 48),
        ("x86-64-avx512", (F32, F32, F32), 32, (8, 48), 32),
        ("x86-64-avx512", (F32, F32, F32), Symbol("n"), (8, 48), 32),
        ("x86-64-avx512+avx512vnni", (I32, U8, I8), 256, (6, 64), 64),
        ("x86-64-avx512", (I32, U8, I8), 256, (7, 48), 32),
        ("x86-64-avx2", (F32, F32, F32), 256, (6, 16), 16),
        ("aarch64-neon", (F32, F32, F32), 256, (5, 16), 16),
    ],
)
def test_the_tile_suits_the_columns(target, types, columns, tile, width):
    plan = Plan.of(find_target(target).product(*types), columns)
    assert (plan.instruction.tile, plan.width) == (tile, width)


def test_every_remainder_of_rows_beside_a_sibling_with_another_tile():
    b, rng = Builder(), np.random.default_rng(0)
    x = b.input(F32, [Symbol("m"), 21])
    products = [b.matmul(x, b.constant(rng.standard_normal((21, n)), F32)) for n in (250, 96)]
    compiled = assert_runs_right(program_of(b, *products), [{"m": m} for m in (*range(8), 151)])
    assert len(kernels_of(compiled)) == 1


def test_attention_of_many_queries():
    b = Builder()
    q, k, v = (b.input(F32, [2, n, 8]) for n in (197, 130, 130))
    weights = b.emit(Softmax((2,)), b.matmul(q, b.move_axis(k, 1, 2)))
    assert kinds_of(assert_runs_right(program_of(b, b.matmul(weights, v)))) == ["attention"]


@pytest.mark.parametrize(
    ("precision", "tile"), [(8, (6, 64)), (6, (8, 32)), (5, (8, 32)), (4, (8, 48))]
)
def test_weights_that_are_decoded_leave_registers_for_that(precision, tile):
    target = find_target("x86-64-avx512+avx512vnni")
    format = format_for_floats(target, precision, 512)
    plan = Plan.scaled(target, format, 256, 512).shared_by((target,), 256)
    assert plan.instruction.tile == tile and plan.width <= tile[1]
