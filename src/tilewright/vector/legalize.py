"""Splits tiles into the pieces that a machine holds them in.

A tile becomes a row-major list of pieces, through splats, reads, writes, products, loops and
branches. What a piece is, and what each op does to one, is left to a `TileHolder`. A contraction
goes whole to its instruction.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction
from tilewright.vector.ir import Block, Function, Instruction, Type, Value
from tilewright.vector.tiles import (
    ComputedLine,
    Contraction,
    Factor,
    TileAccess,
    TileHolder,
    TileLine,
    piece_offsets,
)


def legalize(function: Function, unit: TileHolder) -> Function:
    b = Builder({}, function.name, [x.type for x in function.body.arguments])
    unit.begin(b)
    b.finish(*_Splitter(b, unit).copy(function.body, b.arguments))
    return unit.finish(replace(function, body=b.function.body))


class _Splitter:
    def __init__(self, b: Builder, unit: TileHolder) -> None:
        self.b, self.unit = b, unit
        self.pieces: dict[Value, Values] = {}
        self.frozen: dict[Value, TileAccess] = {}
        self.lines: dict[Value, TileLine | ComputedLine] = {}
        self.stacks: dict[Value, list[Factor]] = {}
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
            elif value in self.stacks:
                raise UnsupportedError(f"the stack {value.type} can only be contracted")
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

    def _instruction(
        self, left: Type, right: Type, tile: Type, name: str = ""
    ) -> ProductInstruction:
        """The one of that name, or else the best for exactly these types."""
        machine, types = self.unit.machine, (left.dtype, right.dtype)
        for x in (*machine.instructions, machine.multiply_add(tile.dtype)):
            is_wanted = x.name == name if name else (x.left, x.right) == types
            is_wanted &= bool(name) or x.is_exact(*types, pairs_fit=True)
            if is_wanted and x.result == tile.dtype and isinstance(self.unit, x.unit):
                return x
        what = f"instruction {name}" if name else f"outer product of {left} and {right}"
        raise UnsupportedError(f"{machine.baseline} has no {what} into {tile}")

    def _contracted(
        self, name: str, left: Value, right: Value, tile: Value, *rest: Value
    ) -> Values:
        steps, bounds = range(left.type.shape[1]), self._flat(rest)
        columns = [self._line(left, ir.Line(1, k)) for k in steps]
        rows = self.stacks.get(right) or [self._line(right, ir.Line(0, k)) for k in steps]
        sources = self.frozen.get(left), self.frozen.get(right)
        whole = Contraction(columns, rows, sources, tile.type, self._flat([tile]), bounds)
        instruction = self._instruction(left.type, right.type, tile.type, name)
        return instruction.contract(self.b, self.unit, whole)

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
            case ir.ReadRows():
                first, *_ = rows = self._flat(operands)
                self.frozen[results[0]] = TileAccess(
                    results[0].type, first, b.constant(0), (), False, rows
                )
            case ir.ReadPanels():
                stride, *panels = self._flat(operands)
                self.frozen[results[0]] = TileAccess(
                    results[0].type, panels[0], stride, (), False, panels=panels
                )
            case ir.WriteTile(transposed):
                destination = self._transfer(operands[0].type, operands[1:], transposed)
                unit.write(b, self._flat(operands[:1]), destination)
            case ir.Splat() if results[0].type.is_tile:
                (self.splats[results[0]],) = self._flat(operands)
            case ir.Splat():
                (self.repeated[results[0]],) = scalar = self._flat(operands)
                self._define(results, [b.emit(op, scalar, results[0].type)])
            case ir.Reserve(nbytes, alignment):
                self._define(results, [b.reserve(nbytes, alignment)])
            case ir.Line():
                self.lines[results[0]] = self._line(operands[0], op)
            case ir.Stack():
                self.stacks[results[0]] = list(map(self._factor, operands))
            case ir.Contract(name):
                self._define(results, self._contracted(name, *operands))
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
                product = self._instruction(column.type, row.type, results[0].type)
                sums = unit.outer_product(b, product, column, row, pieces, results[0].type, bounds)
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
