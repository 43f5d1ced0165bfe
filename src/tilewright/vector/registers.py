"""Tiles in ordinary vector registers, where a piece is part of one row."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Type, Value
from tilewright.vector.tiles import Factor, Machine, TileAccess, TileHolder, TileLine, piece_offsets

if TYPE_CHECKING:
    from tilewright.vector.instructions import ProductInstruction

CROWDED = 24
"""So many sums leave too few registers for LLVM to load ahead."""


class Registers(TileHolder):
    computes = True

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._rows: dict[tuple[Value, Type], Value] = {}

    def piece(self, tile: Type) -> Type:
        return Type(tile.dtype, (1, min(self.machine.lanes(tile.dtype), tile.shape[1])))

    def register(self, piece: Type) -> Type:
        return Type(piece.dtype, piece.shape[1:])

    def splat(self, b: Builder, scalar: Value, piece: Type) -> Value:
        return b.splat(scalar, piece)

    def read(self, b: Builder, source: TileAccess) -> Values:
        if source.transposed and self._has_square_blocks(source.type):
            return self._transposed(b, self.read(b, _flipped(source)), source.type)
        type = self.register(self.piece(source.type))
        return [b.load(type, address, mask) for address, mask in self._places(b, source)]

    def write(self, b: Builder, pieces: Values, destination: TileAccess) -> None:
        if destination.transposed and self._has_square_blocks(destination.type):
            destination = _flipped(destination)
            pieces = self._transposed(b, pieces, destination.type)
        for piece, (address, mask) in zip(pieces, self._places(b, destination), strict=True):
            b.store(piece, address, mask)

    def _has_square_blocks(self, tile: Type) -> bool:
        """Then shuffles transpose it. Any other transposed tile is gathered or scattered."""
        side = self.piece(tile).shape[1]
        is_even = tile.shape[0] % side == 0 and side.bit_count() == 1
        return is_even and side == min(self.machine.lanes(tile.dtype), tile.shape[0])

    def _places(self, b: Builder, where: TileAccess) -> list[tuple[Value, Value | None]]:
        """The address and the mask of each piece."""
        offsets = piece_offsets(where.type, self.piece(where.type))
        masks = self._masks(b, where.type, where.bounds)
        addresses = [_element(b, where, *at) for at in offsets]
        if where.transposed:
            lanes = b.step(self.piece(where.type).shape[1]) * where.stride
            addresses = [b.offset(address, lanes, where.type.dtype) for address in addresses]
        return list(zip(addresses, masks, strict=True))

    def _masks(self, b: Builder, tile: Type, bounds: Values) -> list[Value | None]:
        piece = self.piece(tile)
        return [
            b.step(piece.shape[1]) < b.select(bounds[0] > row, bounds[1] - column, 0)
            if bounds
            else None
            for row, column in piece_offsets(tile, piece)
        ]

    def _transposed(self, b: Builder, pieces: Values, result: Type) -> Values:
        """Transposes square blocks of registers in place, by swapping ever larger quarters."""
        side = self.piece(result).shape[1]
        across = result.shape[0] // side
        placed: dict[tuple[int, int], Value] = {}
        for top in range(0, result.shape[1], side):
            for block in range(across):
                rows = [pieces[(top + i) * across + block] for i in range(side)]
                for bit in (1 << i for i in range(side.bit_length() - 1)):
                    for i in (i for i in range(side) if not i & bit):
                        rows[i], rows[i | bit] = b.swap_quarters(rows[i], rows[i | bit], bit)
                placed |= {(block * side + i, top): row for i, row in enumerate(rows)}
        return [placed[offset] for offset in piece_offsets(result, self.piece(result))]

    def spread(self, b: Builder, line: Factor, axis: int, tile: Type) -> Values:
        piece = self.piece(tile)
        offsets, width = piece_offsets(tile, piece), piece.shape[1]
        if axis == 0:
            parts = {j: self.part(b, line, j, width, 1) for j in range(0, tile.shape[1], width)}
        else:
            parts = {i: self.repeated(b, line, i, width, 1) for i in range(tile.shape[0])}
        return [parts[offset[1 - axis]] for offset in offsets]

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
        """A row of multiply-adds or dot products for each element of the column."""
        width, ways = self.piece(tile).shape[1], instruction.ways
        parts = [self.part(b, row, j, width, ways) for j in range(0, tile.shape[1], width)]
        sums: list[Value] = []
        for i in range(tile.shape[0]):
            factor = self.repeated(b, column, i, width, ways)
            for part in parts:
                sums.append(instruction.emit(b, pieces[len(sums)], factor, part))
            if self.machine.fence and len(pieces) >= CROWDED:
                b.perform(ir.Fence(self.machine.fence), sums[-len(parts) :])
        return [
            b.select(mask, new, old) if mask else new
            for mask, new, old in zip(self._masks(b, tile, bounds), sums, pieces, strict=True)
        ]

    def part(self, b: Builder, row: Factor, start: int, width: int, ways: int) -> Value:
        """The row's factors for `width` lanes from `start` on."""
        if isinstance(row, Value):
            return b.shuffle(row, row, range(start * ways, (start + width) * ways))

        def load(line: TileLine) -> Value:
            source, address = line.source, _line_element(b, line, start)
            if line.line.axis != source.transposed:
                address = b.offset(address, b.step(width) * source.stride, source.type.dtype)
            within = _within(b, line, b.step(width) + start) if source.bounds else None
            return b.load(Type(source.type.dtype, (width,)), address, within)

        return row.part(b, load)

    def repeated(self, b: Builder, column: Factor, i: int, width: int, ways: int) -> Value:
        """The column's factors for row `i`, once for each of `width` lanes."""
        if isinstance(column, Value):
            return b.shuffle(column, column, [*range(i * ways, (i + 1) * ways)] * width)
        return column.part(
            b, lambda line: b.splat(self._scalar(b, line, i), Type(line.type.dtype, (width,)))
        )

    def _scalar(self, b: Builder, column: TileLine, i: int) -> Value:
        source = column.source
        if source.bounds:
            within = _within(b, column, b.step(1) + i)
            single = b.load(Type(source.type.dtype, (1,)), _line_element(b, column, i), within)
            return b.extract(single, 0)
        if not self.machine.multiplies_by_lane or column.line.axis != 1 or source.transposed:
            return b.load(Type(source.type.dtype), _line_element(b, column, i))
        # One load serves every column of the tile.
        key = (_element(b, source, i, 0), Type(source.type.dtype, source.type.shape[1:]))
        if key not in self._rows or not self._rows[key].block.open:
            self._rows[key] = b.load(key[1], key[0])
        return b.extract(self._rows[key], column.line.position)


def _flipped(where: TileAccess) -> TileAccess:
    type = replace(where.type, shape=where.type.shape[::-1])
    return replace(where, type=type, bounds=where.bounds[::-1], transposed=False)


def _element(b: Builder, where: TileAccess, row: int, column: int) -> Value:
    major, minor = (column, row) if where.transposed else (row, column)
    address, dtype = where.address, where.type.dtype
    if where.rows:
        return b.offset(where.rows[major], minor, dtype)
    if where.panels:
        panel, minor = divmod(minor, where.type.shape[1] // len(where.panels))
        address = where.panels[panel]
    if where.stride.constant is not None:
        return b.offset(address, where.stride.constant * major + minor, dtype)
    return b.offset(b.offset(address, where.stride * major, dtype), minor, dtype)


def _within(b: Builder, line: TileLine, lanes: Value) -> Value:
    """Which of these positions along a line lie within the bounds of its read."""
    bounds, axis = line.source.bounds, line.line.axis
    return lanes < b.select(bounds[axis] > line.line.position, bounds[1 - axis], 0)


def _line_element(b: Builder, line: TileLine, i: int) -> Value:
    position = line.line.position
    return _element(b, line.source, *((i, position) if line.line.axis else (position, i)))
