"""What legalized tiles compute: in registers on this machine, and in ZA under QEMU."""

import numpy as np
import pytest

from tests.vector.functions import run_here, scalable, start
from tilewright.ir.dtypes import F32, I8, I16, I32, I64, U8
from tilewright.targets import find_target
from tilewright.vector.ir import Type

SIDE = 272
"""Of each matrix in memory, which is more than that of any tile."""


def matrices(dtype, count):
    data = np.random.default_rng(0).bytes(count * SIDE * SIDE * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(count, SIDE, SIDE).copy()


def matrix(b, memory, number, dtype):
    return b.offset(memory, number * SIDE * SIDE, dtype)


def copy_transposed(b, memory, tile, bounds):
    """Matrix 0 goes to 1 by a masked transposed read, and to 2 by a masked transposed write."""
    first, second = (matrix(b, memory, number, tile.dtype) for number in (1, 2))
    b.write_tile(b.read_tile(tile, memory, SIDE, bounds, transposed=True), first, SIDE)
    b.write_tile(b.read_tile(tile, memory, SIDE), second, SIDE, bounds, transposed=True)


def copied_transposed(before, shape, bounds):
    after, (rows, columns) = before.copy(), np.minimum(shape, bounds)
    after[1, : shape[0], : shape[1]] = np.zeros((), before.dtype)
    after[1, :rows, :columns] = before[0, :columns, :rows].T
    after[2, :columns, :rows] = before[0, :rows, :columns].T
    return after


def add_product(b, memory, tile, narrow, bounds):
    """Matrix 1 becomes a splat of 7 and of a loaded value, plus a masked outer product."""
    ways = tile.dtype.itemsize // narrow[0].itemsize
    column, row = (
        b.load(Type(dtype, (n * ways,), tile.scalable), b.offset(memory, i * SIDE, tile.dtype))
        for i, (n, dtype) in enumerate(zip(tile.shape, narrow, strict=True))
    )
    total = b.outer_product(column, row, b.constant(7, tile), bounds)
    b.write_tile(total, matrix(b, memory, 1, tile.dtype), SIDE)
    loaded = b.splat(b.load(Type(tile.dtype), memory), tile)
    b.write_tile(loaded, matrix(b, memory, 2, tile.dtype), SIDE)


def added_product(before, shape, narrow, bounds):
    after, (rows, columns) = before.copy(), np.minimum(shape, bounds)
    column, row = (before[0, i].view(narrow[i]).reshape(SIDE, -1).astype(I64) for i in (0, 1))
    after[1, : shape[0], : shape[1]] = 7
    after[1, :rows, :columns] += (column[:rows] @ row[:columns].T).astype(before.dtype)
    after[2, : shape[0], : shape[1]] = before[0, 0, 0]
    return after


def test_masked_transposed_transfers_in_registers():
    (b, memory), before = start(streaming=False), matrices(I32, 3)
    copy_transposed(b, memory, Type(I32, (16, 32)), (11, 19))
    expected = copied_transposed(before, (16, 32), (11, 19))
    np.testing.assert_array_equal(run_here(b, before), expected)


@pytest.mark.parametrize("narrow", [I32, I8], ids=str)
def test_masked_products_and_splats_in_registers(narrow):
    product = find_target("host").product(I32, narrow, narrow)
    (b, memory), before, types = start(False), matrices(I32, 3), (product.left, product.right)
    if product.unit.streams:
        types = (I32, I32)
    add_product(b, memory, Type(I32, (4, 32)), types, (3, 19))
    expected = added_product(before, (4, 32), types, (3, 19))
    np.testing.assert_array_equal(run_here(b, before), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile",
    [
        scalable(I8, 16, 16),
        scalable(I16, 8, 16),
        scalable(I32, 8, 8),
        scalable(I32, 16, 4),
        scalable(I64, 4, 8),
        scalable(np.dtype("V16"), 4, 4),
    ],
    ids=str,
)
def test_masked_transposed_transfers_in_za(tile, emulate):
    (b, memory), before = start(), matrices(tile.dtype, 3)
    copy_transposed(b, memory, tile, (11, 21))
    for scale, after in emulate(b, before):
        expected = copied_transposed(before, np.multiply(tile.shape, scale), (11, 21))
        assert after.tobytes() == expected.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "narrow"), [((8, 8), (I8, U8)), ((4, 16), (U8, I8)), ((16, 4), (I8, I8))], ids=str
)
def test_masked_widening_products_and_splats_in_za(shape, narrow, emulate):
    (b, memory), before = start(), matrices(I32, 3)
    add_product(b, memory, scalable(I32, *shape), narrow, (7, 37))
    for scale, after in emulate(b, before):
        expected = added_product(before, np.multiply(shape, scale), narrow, (7, 37))
        np.testing.assert_array_equal(after, expected)


@pytest.mark.slow
def test_a_splat_of_negative_zero_keeps_its_sign(emulate):
    b, memory = start()
    b.write_tile(b.constant(-0.0, scalable(F32, 4, 4)), memory, 0, (1, 3))
    for _, after in emulate(b, np.ones(4, F32)):
        assert after.tobytes() == np.array([-0.0, -0.0, -0.0, 1], F32).tobytes()
