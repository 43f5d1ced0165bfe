"""Arm's `smmla` and its kin, which multiply two rows of eight bytes by two such columns."""

from functools import partial

from tilewright.ir.dtypes import I32, I64, U32, U64
from tilewright.records import record
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction, Shape
from tilewright.vector.ir import Type, Value
from tilewright.vector.strips import DEEPEST, PanelBlock, Strip, StripInstruction

LANES = 4
_WORDS, _HALVES = Type(I32, (LANES,)), Type(I64, (2,))
_FENCE = ir.Fence("w")


@record
class SquareProduct(StripInstruction):
    """A register holds 2 by 2 sums, and an operand two steps of each of two rows or columns.

    Shuffles take the pipes that multiply. So B is put in that order once, and decoded with it.
    """

    fewest_rows, fewest_steps, decodes = 12, 4, True

    @staticmethod
    def of(dot: ProductInstruction, mnemonic: str) -> "SquareProduct":
        return SquareProduct.beside(dot, Shape(2, 2, 8), (6, 16), mnemonic=mnemonic, feature="i8mm")

    def arrange(self, b: Builder, block: PanelBlock) -> Values:
        """Steps beyond the block repeat its last, as A has zeros there."""

        def stored(k: Value, j: int) -> Values:
            steps = (b.min(k + i, block.depth - 1) if i else k for i in range(LANES))
            return [b.load(_WORDS, block.at(b, step, j)) for step in steps]

        pairs = PanelBlock(
            b.reserve(DEEPEST * block.width * I32.itemsize), block.width, block.depth
        )
        with b.loop(0, block.depth, LANES) as k:
            for j in range(0, block.width, LANES):
                steps = [b.bitcast(x, I32) for x in (block.decoded or stored)(k, j)]
                for i in (0, 2):
                    for half, zipped in enumerate(_zips(b, *steps[i : i + 2])):
                        b.store(zipped, pairs.at(b, k, i * block.width + 2 * j + half * LANES))
        return (pairs.address,)

    def multiply(
        self, b: Builder, strip: Strip, block: PanelBlock, arranged: Values, to: Value
    ) -> None:
        pairs, across = PanelBlock(arranged[0], block.width, block.depth), block.width // 2

        def add(k: Value, more: int, lefts: Values, sums: Values) -> Values:
            """Two steps."""
            added = list(sums)
            for j in range(across):
                right = b.load(_WORDS, pairs.at(b, k, more * block.width + j * LANES))
                for i, left in enumerate(lefts):
                    added[i * across + j] = self._square(b, added[i * across + j], left, right)
                b.perform(_FENCE, added[j::across])
            return added

        def whole_steps(count: int, k: Value, sums: Values) -> Values:
            strip.meanwhile(k, count)
            for first in range(0, count, LANES):
                zipped = []
                for i in range(0, strip.height, 2):
                    rows = (strip.load(b, _HALVES, row, k + first) for row in (i, i + 1))
                    zipped.append(_zips(b, *rows))
                    b.perform(_FENCE, zipped[-1])
                halves = zip(*zipped, strict=True)
                for more, lefts in zip((first, first + 2), halves, strict=True):
                    sums = add(k, more, lefts, sums)
            return sums

        def last_steps(k: Value, sums: Values) -> Values:
            """Two, or one and zeros."""
            second = b.min(k + 1, block.depth - 1)
            kept = b.bitcast(b.select(second > k, -1, 0), U64)
            rows = []
            for i in range(strip.height):
                low, high = (
                    b.convert(b.load(Type(U32), strip.at(b, i, x)), U64) for x in (k, second)
                )
                rows.append(b.splat(low | high << 32 & kept, Type(U64, (1,))))
            lefts = [b.shuffle(x, y, (0, 1)) for x, y in zip(rows[::2], rows[1::2], strict=True)]
            return add(k, 0, lefts, sums)

        sums: Values = [b.constant(0, _WORDS)] * (strip.height // 2 * across)
        done = b.constant(0)
        for count in 2 * LANES, LANES:
            sums = b.fold(done, block.depth & -count, count, sums, partial(whole_steps, count))
            done = block.depth & -count
        if not block.decoded:
            sums = b.fold(done, block.depth, 2, sums, last_steps)
        for place in range(0, len(sums), 2):
            i, j = divmod(place, across)
            squares = (b.bitcast(x, I64) for x in sums[place : place + 2])
            for row, values in enumerate(_zips(b, *squares), 2 * i):
                b.store(b.bitcast(values, I32), b.offset(to, row * block.width + 2 * j, I32))

    def _square(self, b: Builder, total: Value, left: Value, right: Value) -> Value:
        factors = b.bitcast(left, self.left), b.bitcast(right, self.right)
        intrinsic = ir.Intrinsic(f"llvm.aarch64.neon.{self.mnemonic}.v4i32.v16i8")
        return b.emit(intrinsic, [total, *factors], total.type)


def _zips(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """The lanes of the two in turn: from their first halves, and from their second."""
    (count,) = x.type.shape
    lanes = [i + side for i in range(count) for side in (0, count)]
    return b.shuffle(x, y, lanes[:count]), b.shuffle(x, y, lanes[count:])
