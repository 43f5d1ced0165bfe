"""The form that legalization, tile allocation and the verifier leave or refuse."""

import numpy as np
import pytest

from tests.vector.functions import SME, finish, instructions, named, scalable, start, tile_numbers
from tilewright import UnsupportedError
from tilewright.ir.dtypes import BF16, F16, F32, F64, I8, I16, I32, I64
from tilewright.targets import find_target
from tilewright.targets.sme.unit import MatrixUnit
from tilewright.vector import ir
from tilewright.vector.ir import Type
from tilewright.vector.printer import format_function
from tilewright.vector.tiles import piece_offsets
from tilewright.vector.verifier import MalformedFunctionError

I128 = np.dtype("V16")
AVX2 = find_target("x86-64-avx2")


def accumulate(b, memory, tile, narrow=None):
    """Sums outer products in a loop, and stores the result."""
    narrow = narrow or tile.dtype
    ways = tile.dtype.itemsize // narrow.itemsize

    def advance(k, carried):
        factors = [b.load(Type(narrow, (n * ways,), tile.scalable), memory) for n in tile.shape]
        return [b.outer_product(*factors, carried[0])]

    b.write_tile(b.fold(0, 9, 1, [b.constant(0, tile)], advance)[0], memory, 64)


def test_a_tile_becomes_rows_of_registers():
    b, memory = start(streaming=False)
    tile = Type(F32, (2, 4))
    left = b.read_tile(Type(F32, (2, 1)), memory, 5, frozen=True)
    right = b.read_tile(Type(F32, (1, 4)), memory, 4, frozen=True)
    total = b.outer_product(b.line(left, 1, 0), b.line(right, 0, 0), b.constant(1, tile))
    b.write_tile(total, memory, 4)
    assert format_function(finish(b, AVX2)).splitlines()[1:] == [
        "  %1: 4xf32 = load(%0)",
        "  %2: f32 = load(%0)",
        "  %3: 4xf32 = splat(%2)",
        "  %4: 4xf32 = fma(%3, %1, 1.0:4xf32)",
        "  %5: ptr = offset(%0, 20:i64)",
        "  %6: f32 = load(%5)",
        "  %7: 4xf32 = splat(%6)",
        "  %8: 4xf32 = fma(%7, %1, 1.0:4xf32)",
        "  %9: ptr = offset(%0, 16:i64)",
        "  store(%4, %0)",
        "  store(%8, %9)",
    ]


@pytest.mark.parametrize(
    ("target", "lanes"), [("x86-64-avx512", 16), ("x86-64-avx2", 8), ("aarch64-neon", 4)]
)
def test_a_loop_carries_one_register_for_each_piece(target, lanes):
    b, memory = start(streaming=False)
    accumulate(b, memory, Type(F32, (4, 32)))
    body = finish(b, find_target(target)).body
    (loop,) = (x for x in instructions(body) if isinstance(x.op, ir.For))
    assert [x.type for x in loop.results] == [Type(F32, (lanes,))] * (4 * 32 // lanes)
    assert len(named(body, "fma")) == len(loop.results)


@pytest.mark.parametrize(("dtype", "side"), [(I8, 16), (F16, 8), (F32, 4), (F64, 2), (I128, 1)])
def test_the_tile_of_each_element_size(dtype, side):
    assert MatrixUnit(SME).piece(scalable(dtype, 16, 16)) == scalable(dtype, side, side)


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ((8, 8), [(0, 0), (0, 4), (4, 0), (4, 4)]),
        ((4, 16), [(0, 0), (0, 4), (0, 8), (0, 12)]),
        ((16, 4), [(0, 0), (4, 0), (8, 0), (12, 0)]),
    ],
)
def test_four_tiles_are_accumulated_and_stored_by_one_loop(shape, offsets):
    assert piece_offsets(scalable(F32, *shape), scalable(F32, 4, 4)) == offsets
    b, memory = start()
    accumulate(b, memory, scalable(F32, *shape))
    body = finish(b).body
    products, stores = (x.blocks[0] for x in instructions(body) if isinstance(x.op, ir.For))
    assert tile_numbers(body, "zero", 0) == [0x11, 0x22, 0x44, 0x88]
    assert tile_numbers(products, "mopa", 0) == [0, 1, 2, 3]
    assert tile_numbers(stores, "st1w.horiz", 2) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("wide", "narrow", "name"),
    [(F32, BF16, "mopa.wide.nxv8bf16"), (F32, F16, "mopa.wide.nxv8f16"), (I32, I8, "smopa.wide")],
)
def test_a_widening_product_is_one_instruction_a_tile(wide, narrow, name):
    b, memory = start()
    accumulate(b, memory, scalable(wide, 8, 8), narrow)
    assert tile_numbers(finish(b).body, name, 0) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("tile", "reason"),
    [
        (scalable(F32, 6, 4), r"\[6\]x\[4\]xf32 is no multiple of the target's \[4\]x\[4\]xf32"),
        (scalable(F32, 2, 2), "no multiple"),
        (scalable(F64, 2, 2), r"no outer product of \[2\]xf64"),
    ],
)
def test_what_sme_cannot_hold_is_refused(tile, reason):
    b, memory = start()
    accumulate(b, memory, tile)
    with pytest.raises(UnsupportedError, match=reason):
        finish(b)


def test_registers_refuse_a_ragged_tile():
    b, memory = start(streaming=False)
    accumulate(b, memory, Type(F32, (2, 12)))
    with pytest.raises(UnsupportedError, match="2x12xf32 is no multiple of the target's 1x8xf32"):
        finish(b, AVX2)


def one_tile(b, memory, dtype):
    return b.read_tile(MatrixUnit(SME).piece(Type(dtype)), memory, 64)


@pytest.mark.parametrize(
    ("dtypes", "numbers"),
    [
        ([I16, I32, I32], [0, 1, 3]),
        ([I32, I16, I64, I64], [0, 1, 2, 6]),
        ([I64, I128, I32, I128], [0, 1, 2, 3]),
        ([I128] * 16, list(range(16))),
    ],
)
def test_live_tiles_of_any_sizes_never_overlap(dtypes, numbers):
    b, memory = start()
    for tile in [one_tile(b, memory, dtype) for dtype in dtypes]:
        b.write_tile(tile, memory, 64)
    assert tile_numbers(finish(b).body, "st1", 2) == numbers


def test_a_place_is_reused_once_free_but_not_within_a_loop_that_reads_it():
    b, memory = start()
    b.write_tile(one_tile(b, memory, I8), memory, 64)
    outer = one_tile(b, memory, I32)
    with b.loop(0, 3):
        b.write_tile(outer, memory, 64)
        b.write_tile(one_tile(b, memory, I32), memory, 64)
    assert tile_numbers(finish(b).body, "st1", 2) == [0, 0, 1]


def _use_after_update(b, memory, tile, update):
    update(tile)
    b.write_tile(tile, memory, 64)


def _update_on_every_trip(b, memory, tile, update):
    with b.loop(0, 3):
        vector = b.load(scalable(F32, 4), memory)
        b.write_tile(b.outer_product(vector, vector, tile), memory, 64)


def _swap(b, memory, tile, update):
    b.fold(0, 3, 1, [tile, one_tile(b, memory, F32)], lambda _, pair: pair[::-1])


@pytest.mark.parametrize("misuse", [_use_after_update, _update_on_every_trip, _swap])
def test_a_tile_that_would_need_copying_is_refused(misuse):
    b, memory = start()
    vector = b.load(scalable(F32, 4), memory)
    misuse(b, memory, one_tile(b, memory, F32), lambda x: b.outer_product(vector, vector, x))
    with pytest.raises(UnsupportedError, match="needs a copy of a tile"):
        finish(b)


def _gather(b, memory):
    b.load(scalable(F32, 4), b.offset(memory, b.load(scalable(I64, 4), memory)))


@pytest.mark.parametrize(
    ("streaming", "emit", "reason"),
    [
        (True, _gather, "gathers or scatters while streaming"),
        (True, lambda b, x: b.load(Type(F32, (4,)), x), "fixed length while streaming"),
        (True, lambda b, x: b.call("free", [x]), "calls a function while streaming"),
        (True, lambda b, x: b.math_call("exp", b.load(Type(F64), x)), "calls a function"),
        (True, lambda b, x: -one_tile(b, x, F32), "holds a tile"),
        (False, lambda b, x: b.load(scalable(F32, 4), x), "illegal outside streaming mode"),
        (False, lambda b, x: b.scaled(4), "illegal outside streaming mode"),
    ],
)
def test_the_verifier_knows_what_each_mode_lacks(streaming, emit, reason):
    b, memory = start(streaming)
    emit(b, memory)
    with pytest.raises(MalformedFunctionError, match=reason):
        finish(b)
