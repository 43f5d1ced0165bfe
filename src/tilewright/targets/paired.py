"""Products of 16-bit integers past the multipliers' peak, on CPUs whose adders would stand idle.

Winograd's identity of 1968 trades a multiplication for two additions:

    a0·b0 + a1·b1 = (a0 + b1)·(a1 + b0) − a0·a1 − b0·b1

Summed over a block, the last two terms belong to one row and to one column, so they cost little.
Sums wrap, so it is exact if `a0 + b1` and `a1 + b0` fit 16 bits, which the format sees to.

Zen 4 has two pipes that multiply and two that only add. To fill all four, the first third of a
block is paired with the second, and the last is multiplied plainly.
"""

from dataclasses import replace

from tilewright.ir.dtypes import I16, I32, DType
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.records import record
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction
from tilewright.vector.ir import Operand, Type, Value
from tilewright.vector.strips import PanelBlock, Strip, StripInstruction


@record
class PairedSteps(StripInstruction):
    fewest_rows, fewest_steps, takes_columns = 18, 24, True

    registers: str = "v"
    """LLVM's letter for those that hold the sums, if one holds a whole vector."""

    @staticmethod
    def of(dot: ProductInstruction) -> "PairedSteps":
        shape, tile = dot.shape._replace(k=3 * dot.shape.k), (6, dot.tile[1])
        return PairedSteps.beside(
            dot, shape, tile, mnemonic="paired", feature="paired", speed=1.35 * dot.speed
        )

    def heights(self, width: int) -> tuple[int, ...]:
        return (self.height if width == self.tile[1] else self.few_rows.height,)

    def is_exact(self, left: DType, right: DType, pairs_fit: bool) -> bool:
        return False

    def format(self, coding: Coding) -> NumberFormat:
        format = super().format(coding)
        return replace(format, addable=self.suits(format))

    def arrange(self, b: Builder, block: PanelBlock) -> Values:
        """The term of each column."""
        third = block.depth / 3

        def add(k: Value, sums: Values) -> Values:
            factors = zip(sums, *(self._step(b, block, x) for x in (k, k + third)), strict=True)
            return [self.emit(b, *x) for x in factors]

        zeros = [b.constant(0, self._words)] * (block.width // self.shape.n)
        return [-x for x in b.fold(0, third, 1, zeros, add)]

    def multiply(
        self, b: Builder, strip: Strip, block: PanelBlock, arranged: Values, to: Value
    ) -> None:
        third, height, across = block.depth / 3, strip.height, len(arranged)
        terms = self._terms_of_rows(b, strip, third)

        def word(i: int, k: Value) -> Value:
            return b.bitcast(b.splat(strip.load(b, Type(I32), i, k), self._words), I16)

        def add(sums: list[Value], i: int, factors: list[tuple[Value, Value]]) -> None:
            for place, pair in enumerate(factors, i * across):
                sums[place] = self.emit(b, sums[place], *pair)
            if self.registers:
                b.perform(ir.Fence(self.registers), sums[i * across : (i + 1) * across])

        def three_steps(k: Value, carried: Values) -> Values:
            """A row's paired step is followed by another's plain one, to keep the pipes even."""
            strip.meanwhile(k * 3, 3)
            sums, steps = list(carried), (k, k + third, k + third * 2)
            first, second, plain = (self._step(b, block, x) for x in steps)
            for i in range(height):
                a0, a1 = word(i, steps[0]), word(i, steps[1])
                add(sums, i, [(a0 + b1, a1 + b0) for b0, b1 in zip(first, second, strict=True)])
                other = (i + height // 2) % height
                a2 = word(other, steps[2])
                add(sums, other, [(a2, b2) for b2 in plain])
            return sums

        def one_step(k: Value, carried: Values) -> Values:
            sums, rights = list(carried), self._step(b, block, k)
            for i in range(height):
                left = word(i, k)
                add(sums, i, [(left, right) for right in rights])
            return sums

        sums = b.fold(0, third, 1, [*arranged] * height, three_steps)
        for place, total in enumerate(b.fold(third * 3, block.depth, 1, sums, one_step)):
            term = b.load(Type(I32), b.offset(terms, place // across, I32))
            b.store(total - term, b.offset(to, place * self.shape.n, I32))

    @property
    def _words(self) -> Type:
        return Type(I32, (self.shape.n,))

    def _step(self, b: Builder, block: PanelBlock, k: Value) -> Values:
        columns = range(0, block.width, self.shape.n)
        return [b.bitcast(b.load(self._words, block.at(b, k, j)), I16) for j in columns]

    def _terms_of_rows(self, b: Builder, strip: Strip, third: Value) -> Value:
        """Their address. The lanes of a vector run along whichever way A is contiguous."""
        lanes, zero = self.shape.n, b.constant(0, self._words)
        terms = b.reserve(lanes * I32.itemsize)

        def add(total: Value, i: int, k: Value, count: Operand) -> Value:
            mask = b.step(lanes) < count
            words = (b.load(self._words, strip.at(b, i, x), mask) for x in (k, k + third))
            return self.emit(b, total, *(b.bitcast(x, I16) for x in words))

        def along_rows(k: Value, sums: Values) -> Values:
            return [add(total, i, k, third - k) for i, total in enumerate(sums)]

        if strip.strides[0] == 1:
            (sums,) = b.fold(0, third, 1, [zero], lambda k, x: [add(x[0], 0, k, strip.height)])
            b.store(sums, terms)
        else:
            for i, sums in enumerate(b.fold(0, third, lanes, [zero] * strip.height, along_rows)):
                b.store(b.combine_lanes(sums, Value.__add__), b.offset(terms, i, I32))
        return terms
