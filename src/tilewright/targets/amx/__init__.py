"""Intel's Advanced Matrix Extensions, which multiply tiles of bytes. B lies as for VNNI."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir.dtypes import I8, I16, I32, SIGNED, U8, U16, U32, DType
from tilewright.ir.sizes import Size, known_le
from tilewright.records import record
from tilewright.targets.amx.unit import ROW_BYTES, SIDE, TileRegisters
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction, Shape
from tilewright.vector.ir import Operand, Type, Value
from tilewright.vector.strips import DEEPEST, PanelBlock, Strip, StripInstruction
from tilewright.vector.tiles import Contraction, TileHolder

_WORDS = Type(U32, (SIDE,))


def _mnemonic(left: DType, right: DType) -> str:
    return f"tdpb{''.join('s' if x in SIGNED else 'u' for x in (left, right))}d"


@record
class TileProduct(StripInstruction):
    """Of bytes: up to 2 by 2 tiles of sums, from two tiles of A and two of B in each trip."""

    fewest_rows, fewest_steps, runs_apart = SIDE, SIDE, True

    def heights(self, width: int) -> tuple[int, ...]:
        return 2 * SIDE, SIDE

    def panel_width(self, columns: Size) -> int:
        return SIDE if known_le(columns, SIDE) else 2 * SIDE

    def contract(self, b: Builder, unit: TileHolder, x: Contraction) -> Values:
        assert isinstance(unit, TileRegisters)
        return unit.contract(b, x, self._mnemonic_at)

    def _mnemonic_at(self, row: int, column: int) -> str:
        return self.mnemonic

    def multiply(
        self, b: Builder, strip: Strip, block: PanelBlock, arranged: Values, to: Value
    ) -> None:
        whole = block.depth & -SIDE
        sums: Values = [b.constant(0, Type(I32, (strip.height, block.width)))]
        sums = b.fold(0, whole, SIDE, sums, partial(self._trip, b, strip, block, None))
        rest = partial(self._trip, b, strip, block, block.depth - whole)
        b.write_tile(b.fold(whole, block.depth, SIDE, sums, rest)[0], to, block.width)

    def _trip(
        self,
        b: Builder,
        strip: Strip,
        block: PanelBlock,
        last: Value | None,
        k: Value,
        sums: Values,
    ) -> Values:
        """`last` counts the steps, if they are fewer than a tile's."""
        height, width = sums[0].type.shape
        read = partial(b.read_tile, frozen=True)
        bounds: list[list[Operand]] = [[height, last], [last, width]] if last else [[], []]
        left = read(Type(U32, (height, SIDE)), strip.at(b, 0, k), strip.strides[0], bounds[0])
        right = read(Type(U32, (SIDE, width)), block.at(b, k), block.width, bounds[1])
        total = b.contract(left, right, sums[0], [], self.name)
        strip.meanwhile(k, SIDE)
        return [total]


@record
class SplitProduct(TileProduct):
    """Of 16-bit integers. Each is a signed high byte and an unsigned low one.

    With A's high bytes above its low ones, and B's side by side, the 2 by 2 tiles are the four
    products of bytes. Shifted and added, they wrap exactly as the product of the whole does.

    A is split again for each panel, which takes many rows and long blocks to repay.
    """

    fewest_rows, fewest_steps = 2 * SIDE, 8 * SIDE

    def panel_width(self, columns: Size) -> int:
        return self.few_rows.panel_width(columns)

    def heights(self, width: int) -> tuple[int, ...]:
        return (SIDE,)

    def _mnemonic_at(self, row: int, column: int) -> str:
        return _mnemonic(U8 if row else I8, U8 if column else I8)

    def arrange(self, b: Builder, block: PanelBlock) -> Values:
        """Steps beyond the block repeat its last, as A has zeros there."""
        room = b.reserve(DEEPEST * block.width * I32.itemsize, ROW_BYTES)
        planes = PanelBlock(room, 2 * block.width, _halved(block.depth))
        with b.loop(0, planes.depth) as k:
            steps = [b.min(k + (k & -SIDE) + more, block.depth - 1) for more in (0, SIDE)]
            for j in range(0, block.width, SIDE):
                parts = _split(b, *(b.load(_WORDS, block.at(b, step, j)) for step in steps))
                for part, column in zip(parts, (2 * j, 2 * j + SIDE), strict=True):
                    b.store(part, planes.at(b, k, column))
        return (room,)

    def multiply(
        self, b: Builder, strip: Strip, block: PanelBlock, arranged: Values, to: Value
    ) -> None:
        depth, groups = _halved(block.depth), block.width // SIDE
        planes = self._split_rows(b, strip, block.depth)
        tile, row = Type(I32, (2 * SIDE, 2 * SIDE)), _WORDS.of(I32)
        quarters = PanelBlock(
            b.reserve(groups * 4 * SIDE * ROW_BYTES, ROW_BYTES), 2 * block.width, depth
        )

        def meanwhile(group: int, k: Value, count: int) -> None:
            """The trips of all the groups share the block's steps."""
            pace = -(-2 * count // groups)
            strip.meanwhile((depth * group + k) / count * pace, pace)

        for group in range(groups):
            left, column = replace(planes, meanwhile=partial(meanwhile, group)), 2 * SIDE * group
            right = replace(quarters, address=b.offset(arranged[0], column, I32))
            trip = partial(self._trip, b, left, right, None)
            (sums,) = b.fold(0, depth, SIDE, [b.constant(0, tile)], trip)
            b.write_tile(sums, quarters.at(b, 0, column), quarters.width)
        with b.loop(0, SIDE) as i:
            for j in range(0, block.width, SIDE):
                places = (quarters.at(b, i + x, 2 * j + y) for x in (0, SIDE) for y in (0, SIDE))
                high, high_low, low_high, low = (b.load(row, place) for place in places)
                joined = ((high << 8) + high_low + low_high << 8) + low
                b.store(joined, b.offset(to, i * block.width + j, I32))

    def _split_rows(self, b: Builder, strip: Strip, depth: Value) -> Strip:
        stride = DEEPEST // 2 + SIDE  # An odd number of cache lines.
        room = b.reserve(2 * SIDE * stride * I32.itemsize, ROW_BYTES)
        planes = Strip(room, (stride, 1), 2 * SIDE)
        with b.loop(0, _halved(depth), SIDE) as k, b.loop(0, SIDE) as i:
            steps = k * 2, k * 2 + SIDE
            words = (b.load(_WORDS, strip.at(b, i, x), b.step(SIDE) < depth - x) for x in steps)
            for part, row in zip(_split(b, *words), (i, i + SIDE), strict=True):
                b.store(part, planes.at(b, row, k))
        return planes


def _halved(depth: Value) -> Value:
    """The words of bytes that so many words of 16 bits make, in whole tiles."""
    return depth + (2 * SIDE - 1) >> 1 & -SIDE


def _split(b: Builder, first: Value, second: Value) -> tuple[Value, Value]:
    """The high bytes of two words, and their low bytes. A and B take them in the same order."""
    x, y = b.bitcast(first, U16), b.bitcast(second, U16)
    return x >> 8 | y & 0xFF00, x & 0xFF | y << 8


def beside(dots: Iterable[ProductInstruction]) -> Iterator[TileProduct]:
    """One for each of VNNI's products."""
    for dot in dots:
        is_split = dot.left == I16
        yield (SplitProduct if is_split else TileProduct).beside(
            dot,
            Shape(SIDE, SIDE, 4 * SIDE),
            (SIDE, dot.tile[1]) if is_split else (2 * SIDE, 2 * SIDE),
            mnemonic="tdpb" if is_split else _mnemonic(dot.left, dot.right),
            feature="amx",
            unit=TileRegisters,
        )
