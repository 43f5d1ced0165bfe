"""Tiles in SME's ZA array, where a piece is one of the square tiles of its element type.

A side of a piece is one scalable vector, so every offset is scaled by the vector length. Pieces
stay values of 2-D type here. `allocation` then gives each its number.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.ir.dtypes import BOOL, I32
from tilewright.targets.sme import mode
from tilewright.targets.sme.allocation import ZaAllocator
from tilewright.targets.sme.slices import GRANULE, LONGEST_VECTOR, slice_instruction
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction
from tilewright.vector.ir import Function, Type, Value
from tilewright.vector.tiles import Factor, TileAccess, TileHolder, TileLine, piece_offsets


class MatrixUnit(TileHolder):
    streams = True

    def piece(self, tile: Type) -> Type:
        return Type(tile.dtype, (_side(tile),) * 2, scalable=True)

    def splat(self, b: Builder, scalar: Value, piece: Type) -> Value:
        known = scalar.constant
        is_zero = known is not None and not any(np.array(known, piece.dtype).tobytes())
        fresh = b.perform(ir.NewTile(zeroed=is_zero), [], [piece])
        if is_zero:
            return fresh[0]
        side, size = _side(piece), piece.dtype.itemsize
        bits = b.bitcast(scalar, np.dtype(f"u{size}"))
        row = b.splat(bits, Type(bits.dtype, (side,), scalable=True))
        write = ir.OnTile(f"llvm.aarch64.sme.write.horiz.nxv{side}i{8 * size}")

        def fill(i: Value, tiles: Values) -> Values:
            return b.perform(write, [*tiles, b.convert(i, I32), _mask(b, side), row], [piece])

        return b.fold(0, b.scaled(side), 1, fresh, fill)[0]

    def read(self, b: Builder, source: TileAccess) -> Values:
        """One loop loads a slice of every piece. A masked element is loaded as 0."""
        piece = self.piece(source.type)
        load, place = self._slices(b, "ld1", source)
        offsets = piece_offsets(source.type, piece)
        fresh = [b.perform(ir.NewTile(), [], [piece])[0] for _ in offsets]

        def advance(i: Value, tiles: Values) -> Values:
            return [
                b.perform(load, [*place(i, *offset), tile, b.convert(i, I32)], [piece])[0]
                for offset, tile in zip(offsets, tiles, strict=True)
            ]

        return b.fold(0, b.scaled(_side(piece)), 1, fresh, advance)

    def write(self, b: Builder, pieces: Values, destination: TileAccess) -> None:
        """One loop stores a slice of every piece."""
        piece = self.piece(destination.type)
        store, place = self._slices(b, "st1", destination)
        count = b.scaled(_side(piece))
        if bounds := _bounds(b, destination):
            count = b.min(count, bounds[destination.transposed])
        with b.loop(0, count) as i:
            for offset, tile in zip(piece_offsets(destination.type, piece), pieces, strict=True):
                b.perform(store, [*place(i, *offset), tile, b.convert(i, I32)])

    def _slices(
        self, b: Builder, verb: str, where: TileAccess
    ) -> tuple[ir.OnTile, Callable[[Value, int, int], Values]]:
        """The instruction, and the mask and address of slice `i` of the piece at a row and column.

        A slice is contiguous in memory, so in a transposed transfer it is a column of its piece.
        """

        def place(i: Value, row: int, column: int) -> Values:
            major, minor = (column, row) if where.transposed else (row, column)
            return _run(b, where, b.scaled(major) + i, minor, _side(where.type))

        return slice_instruction(verb, where.type, where.transposed), place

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
        piece, side = self.piece(tile), _side(tile)
        offsets = piece_offsets(tile, piece)
        ways = instruction.ways

        def parts(axis: int, factor: Factor) -> dict[int, tuple[Value, Value]]:
            """The mask and the factors for the pieces at each offset along an axis."""
            found = {}
            for start in range(0, tile.shape[axis], side):
                count = (bounds[axis] - b.scaled(start)) * ways if bounds else None
                mask = _mask(b, side * ways, count)
                found[start] = mask, _part(b, factor, start, side, ways)
            return found

        lefts, rights = parts(0, column), parts(1, row)
        sums: list[Value] = []
        for (i, j), total in zip(offsets, pieces, strict=True):
            masks, factors = zip(lefts[i], rights[j], strict=True)
            sums.append(instruction.emit(b, total, *factors, *masks))
        return sums

    def finish(self, function: Function) -> Function:
        ZaAllocator(function).allocate()
        return replace(function, attributes=mode.ATTRIBUTES, support=mode.SUPPORT)


def _bounds(b: Builder, where: TileAccess) -> Values:
    """Those of the transfer, within its fixed sides, which the pieces may exceed."""
    tile = where.type
    if tile.is_scaled(0) and tile.is_scaled(1):
        return where.bounds
    sides = [b.scaled(n) if tile.is_scaled(i) else b.constant(n) for i, n in enumerate(tile.shape)]
    return [
        bound if tile.is_scaled(axis) or bound is sides[axis] else b.min(bound, sides[axis])
        for axis, bound in enumerate(where.bounds)
    ] or sides


def _side(tile: Type) -> int:
    return GRANULE // tile.dtype.itemsize


def _mask(b: Builder, lanes: int, count: Value | None = None) -> Value:
    """The first `count` lanes, where `count` may be negative, or else all of them."""
    type = Type(BOOL, (lanes,), scalable=True)
    if count is None:
        return b.constant(True, type)
    return b.emit(ir.FirstLanes(), [b.max(count, 0)], type)


def _run(
    b: Builder, where: TileAccess, major: Value, minor: int, lanes: int
) -> tuple[Value, Value]:
    """The mask and the address of contiguous elements, from the scalable offset `minor` on."""
    start, count = b.scaled(minor), None
    if bounds := _bounds(b, where):
        majors, minors = bounds[::-1] if where.transposed else bounds
        count = b.select(major < majors, minors - start, 0)
    address = b.offset(where.address, major * where.stride + start, where.type.dtype)
    return _mask(b, lanes, count), address


def _part(b: Builder, factor: Factor, start: int, side: int, ways: int) -> Value:
    if isinstance(factor, Value):
        type = Type(factor.dtype, (side * ways,), scalable=True)
        return b.emit(ir.Part(start * ways), [factor], type)

    def load(part: TileLine) -> Value:
        source, line = part.source, part.line
        if line.axis != source.transposed:
            return _gathered(b, part, start, side)
        mask, address = _run(b, source, b.constant(line.position), start, side)
        return b.load(Type(source.type.dtype, (side,), scalable=True), address, mask)

    return factor.part(b, load)


def _gathered(b: Builder, part: TileLine, start: int, lanes: int) -> Value:
    """Streaming mode has no gather, so a line across the rows in memory goes through the stack."""
    source, dtype, line = part.source, part.source.type.dtype, part.line
    first, count, buffer = b.scaled(start), b.scaled(lanes), b.reserve(LONGEST_VECTOR)
    if bounds := _bounds(b, source):
        within = b.min(count, bounds[1 - line.axis] - first)
        count = b.select(bounds[line.axis] > line.position, within, 0)
    with b.loop(0, count) as i:
        address = b.offset(source.address, (first + i) * source.stride + line.position, dtype)
        b.store(b.load(Type(dtype), address), b.offset(buffer, i, dtype))
    return b.load(Type(dtype, (lanes,), scalable=True), buffer, _mask(b, lanes, count))
