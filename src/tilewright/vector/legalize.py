"""Splits tiles into the pieces that the target holds in one register.

A tile becomes a row-major list of pieces, through splats, reads, writes, outer products, loops and
branches. What a piece is, and what each op does to one, is left to a `Unit`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from tilewright.errors import UnsupportedError
from tilewright.records import record
from tilewright.targets import ProductInstruction, Target
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Block, Function, Instruction, Type, Value


@record
class TileAccess:
    """Where a tile lies in memory: the operands of a `ReadTile` or a `WriteTile`."""

    type: Type
    address: Value
    stride: Value
    bounds: Values
    transposed: bool


@record
class TileLine:
    """A row or a column of a frozen read, of which each user loads the part that it needs."""

    source: TileAccess
    line: ir.Line
    type: Type

    def part(self, b: Builder, load: Callable[["TileLine"], Value]) -> Value:
        return load(self)


@record
class ComputedLine:
    """An elementwise op on such lines and on scalars, which waits for its user too."""

    op: ir.Convert | ir.Bitcast | ir.Arith | ir.Intrinsic
    operands: tuple["Factor", ...]
    type: Type

    def part(self, b: Builder, load: Callable[[TileLine], Value]) -> Value:
        parts = [x if isinstance(x, Value) else x.part(b, load) for x in self.operands]
        if isinstance(self.op, ir.Arith):
            return b.arith(self.op.name, *parts)
        if isinstance(self.op, ir.Intrinsic):
            return b.emit(self.op, parts, parts[0].type)
        convert = b.convert if isinstance(self.op, ir.Convert) else b.bitcast
        return convert(parts[0], self.type.dtype)


Factor = Value | TileLine | ComputedLine


class Unit(Protocol):
    """The part of a machine that holds tiles."""

    def piece(self, tile: Type) -> Type:
        """The 2-D type that `tile` is cut into."""

    def register(self, piece: Type) -> Type:
        """The type that holds a piece."""

    def splat(self, b: Builder, scalar: Value, piece: Type) -> Value:
        """A new piece, in the type that holds it, with `scalar` in every element."""

    def read(self, b: Builder, source: TileAccess) -> Values: ...

    def write(self, b: Builder, pieces: Values, destination: TileAccess) -> None: ...

    def spread(self, b: Builder, line: Factor, axis: int, tile: Type) -> Values: ...

    def outer_product(
        self,
        b: Builder,
        op: ir.OuterProduct,
        column: Factor,
        row: Factor,
        pieces: Values,
        tile: Type,
        bounds: Values,
    ) -> Values: ...


def piece_offsets(tile: Type, piece: Type) -> list[tuple[int, int]]:
    """The row and column at which each piece starts.

    A fixed side gets as many scalable pieces as the shortest vectors need, and masks do the rest.
    """
    for axis, (side, part) in enumerate(zip(tile.shape, piece.shape, strict=True)):
        is_masked = piece.scalable and not tile.is_scaled(axis)
        if not is_masked and (side % part or tile.is_scaled(axis) != piece.scalable):
            raise UnsupportedError(f"the tile {tile} is no multiple of the target's {piece}")
    rows, columns = (range(0, tile.shape[axis], piece.shape[axis]) for axis in (0, 1))
    return [(row, column) for row in rows for column in columns]


def product_for(
    target: Target, op: ir.OuterProduct, column: Factor, row: Factor, tile: Type
) -> ProductInstruction:
    """The target's instruction for an outer product of exactly these types."""
    wanted = (column.type.dtype, row.type.dtype, tile.scalable, op.halves)
    for product in (*target.products_into(tile.dtype), ProductInstruction.plain(tile.dtype)):
        if (product.left, product.right, product.scalable, product.halves) == wanted:
            return product
    raise UnsupportedError(
        f"{target.baseline} has no outer product of {column.type} and {row.type} into {tile}"
    )


def _holds_tiles(block: Block) -> bool:
    for instruction in block.instructions:
        for value in instruction.operands + instruction.results:
            if value.type.is_tile:
                return True
        if instruction.blocks and any(map(_holds_tiles, instruction.blocks)):
            return True
    return False


def legalize(function: Function, unit: Unit) -> Function:
    if not _holds_tiles(function.body):
        return function
    b = Builder({}, function.name, [x.type for x in function.body.arguments])
    b.finish(*_Splitter(b, unit).copy(function.body, b.arguments))
    return replace(function, body=b.function.body)


class _Splitter:
    def __init__(self, b: Builder, unit: Unit) -> None:
        self.b, self.unit = b, unit
        self.pieces: dict[Value, Values] = {}
        self.frozen: dict[Value, TileAccess] = {}
        self.lines: dict[Value, TileLine | ComputedLine] = {}
        self.splats: dict[Value, Value] = {}
        """The element of each. A unit may change a piece in place, so every use gets its own."""
        self.repeated: dict[Value, Value] = {}
        """The element of each vector that is a splat."""

    def _types(self, values: Values) -> list[Type]:
        types = []
        for value in values:
            if value.type.is_tile:
                piece = self.unit.piece(value.type)
                types += [self.unit.register(piece)] * len(piece_offsets(value.type, piece))
            else:
                types.append(value.type)
        return types

    def _flat(self, values: Values) -> list[Value]:
        flat: list[Value] = []
        for value in values:
            if value.constant is not None and not value.type.is_tile:
                flat.append(self.b.constant(value.constant, value.type))
            elif value.constant is not None or value in self.splats:
                flat += self._splat(value)
            elif value in self.frozen:
                flat += self.unit.read(self.b, self.frozen[value])
            elif value in self.lines:
                raise UnsupportedError(f"the line {value.type} can only be a factor or be spread")
            else:
                flat += self.pieces[value]
        return flat

    def _element(self, splat: Value) -> Value:
        if splat in self.repeated:
            return self.repeated[splat]
        known = splat.constant
        if known is None and splat not in self.splats:
            raise UnsupportedError(f"a line can only be combined with a splat, not {splat.type}")
        return self.splats[splat] if known is None else self.b.constant(known, Type(splat.dtype))

    def _splat(self, tile: Value) -> Values:
        return [self.unit.splat(self.b, self._element(tile), x) for x in self._types([tile])]

    def _define(self, values: Values, flat: Values) -> None:
        for value in values:
            count = len(self._types([value]))
            self.pieces[value], flat = flat[:count], flat[count:]

    def copy(self, block: Block, arguments: Values) -> Values:
        self._define(block.arguments, arguments)
        for instruction in block.instructions:
            self._split(instruction)
        return self._flat(block.results)

    def _transfer(self, type: Type, operands: Values, transposed: bool) -> TileAccess:
        address, stride, *bounds = self._flat(operands)
        return TileAccess(type, address, stride, bounds, transposed)

    def _factor(self, value: Value) -> Factor:
        return self.lines[value] if value in self.lines else self._flat([value])[0]

    def _line(self, tile: Value, line: ir.Line) -> TileLine:
        if tile not in self.frozen:
            raise UnsupportedError(f"a line of {tile.type} can only be taken from a frozen read")
        return TileLine(self.frozen[tile], line, tile.type.side(1 - line.axis))

    def _contracted(self, left: Value, right: Value, tile: Value, *limits: Value) -> Values:
        """An outer product for each step. The mask of a step beyond the depth has no rows."""
        b, bounds = self.b, self._flat(limits)
        pieces: Values = self._flat([tile])
        for k in range(left.type.shape[1]):
            plane = [b.select(bounds[2] > k, bounds[0], 0), bounds[1]] if bounds else []
            factors = self._line(left, ir.Line(1, k)), self._line(right, ir.Line(0, k))
            pieces = self.unit.outer_product(
                b, ir.OuterProduct(), *factors, pieces, tile.type, plane
            )
        return pieces

    def _split(self, instruction: Instruction) -> None:
        b, unit, op = self.b, self.unit, instruction.op
        operands, results = instruction.operands, instruction.results
        match op:
            case ir.ReadTile(transposed, frozen):
                source = self._transfer(results[0].type, operands, transposed)
                if frozen:
                    self.frozen[results[0]] = source
                else:
                    self._define(results, unit.read(b, source))
            case ir.WriteTile(transposed):
                destination = self._transfer(operands[0].type, operands[1:], transposed)
                unit.write(b, self._flat(operands[:1]), destination)
            case ir.Splat() if results[0].type.is_tile:
                (self.splats[results[0]],) = self._flat(operands)
            case ir.Splat():
                (self.repeated[results[0]],) = scalar = self._flat(operands)
                self._define(results, [b.emit(op, scalar, results[0].type)])
            case ir.Line():
                self.lines[results[0]] = self._line(operands[0], op)
            case ir.Contract():
                self._define(results, self._contracted(*operands))
            case ir.Convert() | ir.Bitcast() | ir.Arith() | ir.Intrinsic() if (
                operands[0] in self.lines
            ):
                parts = (self.lines.get(x) or self._element(x) for x in operands)
                self.lines[results[0]] = ComputedLine(op, tuple(parts), results[0].type)
            case ir.Spread(axis):
                line = self._factor(operands[0])
                self._define(results, unit.spread(b, line, axis, results[0].type))
            case ir.OuterProduct():
                column, row = map(self._factor, operands[:2])
                pieces, bounds = self._flat(operands[2:3]), self._flat(operands[3:])
                sums = unit.outer_product(b, op, column, row, pieces, results[0].type, bounds)
                self._define(results, sums)
            case _ if op.pure:
                self._define(results, self._piecewise(op, operands, self._types(results)))
            case _:
                blocks = [self._nested(block) for block in instruction.blocks]
                flat = b.perform(op, self._flat(operands), self._types(results), blocks)
                self._define(results, flat)

    def _piecewise(self, op: ir.Op, operands: Values, types: Sequence[Type]) -> Values:
        parts = [self._flat([x]) * (1 if x.type.is_tile else len(types)) for x in operands]
        return [self.b.emit(op, [x[i] for x in parts], type) for i, type in enumerate(types)]

    def _nested(self, block: Block) -> Block:
        with self.b.nested(self._types(block.arguments)) as copy:
            copy.results = tuple(self.copy(block, copy.arguments))
        return copy
