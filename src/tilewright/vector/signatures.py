"""What each op takes and gives. The builder cannot get this wrong, but written text can."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir.dtypes import BOOL
from tilewright.vector import ir
from tilewright.vector.ir import INDEX, POINTER, Block, Type
from tilewright.vector.printer import op_name

ARITHMETIC = {
    **dict.fromkeys(["neg", "abs", "sqrt", "floor", "ceil", "round"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "rem", "min", "max"], 2),
    **dict.fromkeys(["and", "or", "xor", "shl", "shr"], 2),
    "fma": 3,
}
"""With the number of their operands."""

COMPARISONS = ("eq", "ne", "lt", "le")


def check_signature(
    op: ir.Op, operands: list[Type], results: list[Type], blocks: Sequence[Block]
) -> None:
    takes_blocks = isinstance(op, ir.For | ir.If)
    if bool(blocks) != takes_blocks or not _fits(op, operands, results, blocks):
        name = op.name if isinstance(op, ir.Arith | ir.Compare) else op_name(type(op))
        with_blocks = " with these blocks" * (takes_blocks or bool(blocks))
        raise Error(f"{name} cannot take {operands} and give {results}{with_blocks}")


def _is_place(operands: list[Type]) -> bool:
    return operands in ([POINTER, INDEX], [POINTER, INDEX, INDEX, INDEX])


def _spans(vector: Type, tile: Type, axis: int) -> bool:
    """Whether its bytes are those of one side of the tile."""
    return len(vector.shape) == 1 and vector.reinterpreted(tile.dtype) == tile.side(axis)


def _passes(block: Block, arguments: list[Type], results: list[Type]) -> bool:
    return [[x.type for x in xs] for xs in (block.arguments, block.results)] == [arguments, results]


def _fits(op: ir.Op, operands: list[Type], results: list[Type], blocks: Sequence[Block]) -> bool:
    match op, operands, results:
        case ir.Arith(name), _, [result]:
            return operands == [result] * ARITHMETIC.get(name, -1)
        case ir.Compare(), [a, b], [result]:
            return a == b and result == a.of(BOOL)
        case ir.Select(), [condition, a, b], [result]:
            return a == b == result and condition in (Type(BOOL), a.of(BOOL))
        case ir.Convert(), [x], [result]:
            return x.of(result.dtype) == result
        case ir.Bitcast(), [x], [result]:
            return x.reinterpreted(result.dtype) == result
        case ir.Splat(), [x], [result]:
            return x == Type(result.dtype) != result
        case ir.ReadTile(), _, [tile]:
            return tile.is_tile and _is_place(operands)
        case ir.ReadRows(), _, [tile]:
            return tile.is_tile and not tile.scalable and operands == [POINTER] * tile.shape[0]
        case ir.ReadPanels(), [_, _, *_], [tile] if tile.is_tile and not tile.scalable:
            panels = len(operands) - 1
            return operands == [INDEX, *[POINTER] * panels] and tile.shape[1] % panels == 0
        case ir.WriteTile(), [tile, *place], []:
            return tile.is_tile and _is_place(place)
        case ir.Line(0 | 1 as axis, int(position)), [tile], [line] if tile.is_tile:
            return line == tile.side(1 - axis) and 0 <= position < tile.shape[axis]
        case ir.Spread(0 | 1 as axis), [line], [tile]:
            return tile.is_tile and line == tile.side(1 - axis)
        case ir.OuterProduct(), [column, row, tile, *bounds], [result] if tile.is_tile:
            sides_fit = _spans(column, tile, 0) and _spans(row, tile, 1)
            return sides_fit and result == tile and bounds in ([], [INDEX] * 2)
        case ir.Stack(), [_, *_], [tile] if tile.is_tile:
            return operands == [tile.side(1)] * tile.shape[0] and not tile.is_scaled(0)
        case ir.Contract(str()), [a, b, tile, *bounds], [result] if a.is_tile and b.is_tile:
            words = b.reinterpreted(a.dtype)
            inner = a.side(1) == words.side(0) and not a.is_scaled(1)
            sides = [a.side(0).of(tile.dtype), words.side(1).of(tile.dtype)]
            outer = tile.is_tile and sides == [tile.side(0), tile.side(1)]
            return inner and outer and result == tile and bounds in ([], [INDEX] * 2, [INDEX] * 3)
        case ir.For(), _, _:
            passes = [_passes(block, [INDEX, *results], results) for block in blocks]
            return operands == [INDEX, INDEX, INDEX, *results] and passes == [True]
        case ir.If(), _, _:
            passes = [_passes(block, [], results) for block in blocks]
            return operands == [Type(BOOL)] and passes == [True, True]
        case ir.Arith() | ir.Line() | ir.Spread() | ir.OuterProduct() | ir.Contract(), _, _:
            return False
        case ir.ReadTile() | ir.ReadRows() | ir.ReadPanels() | ir.WriteTile(), _, _:
            return False
        case ir.NewTile() | ir.Stack(), _, _:
            return False
        case ir.Compare() | ir.Select() | ir.Convert() | ir.Bitcast() | ir.Splat(), _, _:
            return False
    plain = not any(x.is_tile for x in (*operands, *results))
    return plain and (len(results) == 1 or not op.pure)
