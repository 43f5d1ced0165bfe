"""Tiles in AMX's eight registers: four hold sums, two hold pieces of A, and two pieces of B.

All are configured at their full size, 16 rows of 16 words, whatever is multiplied. So a thread
loads the configuration once, and no two tiles can disagree in shape, which would fault.
"""

import struct
from collections.abc import Callable

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import I8, I32
from tilewright.vector import ir
from tilewright.vector.allocation import Allocator, Family
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction
from tilewright.vector.ir import Function, Type, Value
from tilewright.vector.tiles import Contraction, Factor, TileAccess, TileHolder, piece_offsets

SIDE = 16
ROW_BYTES = SIDE * I32.itemsize

SUMS, LEFTS, RIGHTS = range(4), (4, 5), (6, 7)

CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[ROW_BYTES] * 8, *[SIDE] * 8)
"""The palette, then each register's bytes in a row, and then its rows."""

_ROW, _NUMBER = Type(I32, (SIDE,)), Type(I8)


class TileRegisters(TileHolder):
    computes = True  # The vector registers do, as they stay usable beside it.

    def begin(self, b: Builder) -> None:
        """Another library may have configured this thread. Looking takes a tenth of loading."""
        current, wanted = b.reserve(ROW_BYTES, ROW_BYTES), b.data(CONFIGURATION)
        _perform(b, "sttilecfg", current)
        with b.when(b.any(b.compare("ne", b.load(_ROW, current), b.load(_ROW, wanted)))):
            _perform(b, "ldtilecfg", wanted)

    def piece(self, tile: Type) -> Type:
        if tile.dtype != I32:
            raise UnsupportedError(f"AMX holds only sums of i32, not {tile}")
        return Type(I32, (SIDE, SIDE))

    def splat(self, b: Builder, scalar: Value, piece: Type) -> Value:
        if scalar.constant != 0:
            raise UnsupportedError("AMX can fill a tile only with 0")
        return b.perform(ir.NewTile(zeroed=True), [], [piece])[0]

    def read(self, b: Builder, source: TileAccess) -> Values:
        piece, load = self.piece(source.type), ir.OnTile("llvm.x86.tileloadd64")
        pieces: list[Value] = []
        for offset in piece_offsets(source.type, piece):
            fresh = b.perform(ir.NewTile(), [], [piece])
            pieces += b.perform(load, [*fresh, *_whole_rows(b, source, *offset)], [piece])
        return pieces

    def write(self, b: Builder, pieces: Values, destination: TileAccess) -> None:
        if destination.bounds:
            raise UnsupportedError("AMX writes only whole tiles")
        offsets = piece_offsets(destination.type, self.piece(destination.type))
        for piece, offset in zip(pieces, offsets, strict=True):
            _perform(b, "tilestored64", piece, *_whole_rows(b, destination, *offset))

    def outer_product(
        self,
        b: Builder,
        instruction: ProductInstruction,
        column: Factor,
        row: Factor,
        pieces: Values,
        tile: Type,
        bounds: Values,
    ) -> Values:
        raise UnsupportedError("AMX has no outer product")

    def contract(self, b: Builder, x: Contraction, mnemonic: Callable[[int, int], str]) -> Values:
        """`mnemonic` is for the piece at a row and a column.

        Tiles are not renamed, so a load waits for the products that read its register. Each
        comes as late as it can, where other products cover that wait.
        """
        left, right = x.sources
        if not (left and right) or x.bounds or len(x.rows) != SIDE or max(x.tile.shape) > 2 * SIDE:
            raise UnsupportedError(f"AMX adds {SIDE} steps from memory to at most 2 by 2 tiles")
        loaded, sums = set(), list[Value]()
        for (i, j), total in zip(piece_offsets(x.tile, self.piece(x.tile)), x.pieces, strict=True):
            operands = {LEFTS[i // SIDE]: (left, i, 0), RIGHTS[j // SIDE]: (right, 0, j)}
            for number, place in operands.items():
                if number not in loaded:
                    _perform(b, "tileloadd64", b.constant(number, _NUMBER), *_whole_rows(b, *place))
                    loaded.add(number)
            numbers = [b.constant(number, _NUMBER) for number in operands]
            product = ir.OnTile(f"llvm.x86.{mnemonic(i, j)}")
            sums += b.perform(product, [total, *numbers], [total.type])
        return sums

    def finish(self, function: Function) -> Function:
        _SumsAllocator(function).allocate()
        return function


class _SumsAllocator(Allocator):
    unit, number_type = "AMX", _NUMBER

    def place(self, family: Family, live: list[Family]) -> None:
        free = set(SUMS) - {x.number for x in live}
        if not free:
            raise UnsupportedError(f"{self.name} needs more than AMX's {len(SUMS)} tiles of sums")
        family.number = min(free)
        live.append(family)

    def zero(self, family: Family) -> None:
        _perform(self.b, "tilezero", self.b.constant(family.number, _NUMBER))


def _perform(b: Builder, name: str, *operands: Value) -> None:
    b.perform(ir.OnTile(f"llvm.x86.{name}"), operands)


def _whole_rows(b: Builder, where: TileAccess, row: int, column: int) -> tuple[Value, Value]:
    """The address and the pitch of a piece. AMX has no masks, so one with bounds is a copy."""
    if where.transposed:
        raise UnsupportedError("AMX cannot transpose a tile")
    address = b.offset(b.offset(where.address, where.stride * row, I32), column, I32)
    pitch = where.stride * I32.itemsize
    if not where.bounds:
        return address, pitch
    copy, (rows, columns) = b.reserve(SIDE * ROW_BYTES, ROW_BYTES), where.bounds
    count = b.max(b.min(rows - row, SIDE), 0)
    with b.loop(0, count) as i:
        words = b.load(_ROW, b.offset(address, i * pitch), b.step(SIDE) < columns - column)
        b.store(words, b.offset(copy, i * ROW_BYTES))
    with b.loop(count, SIDE) as i:
        b.store(b.constant(0, _ROW), b.offset(copy, i * ROW_BYTES))
    return copy, b.constant(ROW_BYTES)
