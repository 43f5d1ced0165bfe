"""The record of an instruction that multiplies. Targets list theirs, each with its emitter."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.ir.dtypes import HALF_FLOATS, I8, INTEGERS, U8, DType, short_name, working_type
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.ir.sizes import Size
from tilewright.records import record
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Value
from tilewright.vector.registers import Registers
from tilewright.vector.tiles import ComputedLine, Contraction, Factor, TileHolder


class Shape(NamedTuple):
    """One instruction adds an `m` by `k` matrix times a `k` by `n` one to its sums."""

    m: int
    n: int
    k: int


@record
class ProductInstruction:
    """A way to add products of `left` and `right` to sums of type `result`.

    This class is the plain multiply-add. A subclass overrides `emit`, or all of `contract` if
    its instruction is no outer product.
    """

    result: DType
    left: DType
    right: DType
    shape: Shape
    """On a unit that streams, `m` and `n` are multiplied by the vector length."""
    tile: tuple[int, int]
    """The rows and columns of sums that a microkernel holds at most, scaled likewise."""
    mnemonic: str = "fma"
    feature: str | None = None
    unit: type[TileHolder] = Registers
    """Where the sums live."""
    ways: int = 1
    """The layout of both operands: so many steps of K lie side by side, and are one *word*."""
    left_by_columns: bool = False
    """Whether the words in a column of A must be contiguous. Otherwise a row's may be."""
    block: int = 0
    """How many steps of K at most share a scale, if floats may be narrowed for it."""
    speed: float = 1
    """That of such a scaled product, over f32's."""

    @property
    def name(self) -> str:
        """No other instruction of its target has the same."""
        return ".".join([self.mnemonic, short_name(self.left), short_name(self.right)])

    @property
    def features(self) -> set[str | None]:
        """All that it needs."""
        return {self.feature}

    @property
    def is_plain(self) -> bool:
        return type(self) is ProductInstruction

    @property
    def reads_listed_rows(self) -> bool:
        """Whether each row of A may lie at an address of its own. A matrix unit needs a stride."""
        return self.unit is Registers

    @property
    def height(self) -> int:
        """The multiple of rows that wastes nothing."""
        return self.tile[0]

    @property
    def granule(self) -> int:
        """The multiple of rows that it takes the time of, however few there are."""
        return self.height if self.unit.streams else 1

    def panel_width(self, columns: Size) -> int:
        """The widest panel of B that the tile allows, unless a narrower one wastes less."""
        lanes, widest = self.shape.n, self.tile[1]
        if not isinstance(columns, int):
            return max(2 * lanes, min(16, widest))
        return min(range(widest, 0, -lanes), key=lambda x: self.cost(x, columns))

    def cost(self, width: int, columns: int) -> float:
        """Of a step of K in tiles so wide. Each loads a column of A whatever its width."""
        return (width / self.shape.n + 0.3) * -(-columns // width)

    def is_exact(self, left: DType, right: DType, pairs_fit: bool) -> bool:
        """Whether it serves for all values of these types.

        `pairs_fit` promises that the products of two neighbours along K add up within 16 bits.
        """
        return self.ways == 1 or (_holds(self.left, left) and _holds(self.right, right))

    def loads(self, stored: DType) -> bool:
        """Whether a B of this type can stay as it is in memory, and be widened as it is loaded."""
        return stored in (self.right, I8, U8) or stored in HALF_FLOATS

    def format(self, coding: Coding) -> NumberFormat:
        """The one in which it multiplies such weights."""
        return NumberFormat(self.left, self.right, coding)

    def takes(self, format: NumberFormat) -> bool:
        return self.format(format.coding) == replace(format, rotation=0)

    def emit(self, b: Builder, total: Value, left: Value, right: Value, *masks: Value) -> Value:
        """One instruction, on one piece of the sums."""
        return b.fma(left, right, total)

    def contract(self, b: Builder, unit: TileHolder, x: Contraction) -> Values:
        """All that a `contract` adds to its pieces. Here, an outer product for each step.

        A microkernel passes whole multiples of `shape.k` where it can, and single steps at the end.
        """
        pieces = x.pieces
        for step, (column, row) in enumerate(zip(x.columns, x.rows, strict=True)):
            factors = _as(column, self.left), _as(row, self.right)
            pieces = unit.outer_product(b, self, *factors, pieces, x.tile, x.plane(b, step))
        return pieces

    def joined(self, b: Builder, sums: Value) -> Value:
        """The tile of true sums, from the one that it has left at the end of a scaled block."""
        return sums


def _holds(wide: DType, narrow: DType) -> bool:
    if {wide, narrow} <= INTEGERS:
        return np.can_cast(working_type(narrow), wide)
    return wide == narrow


def _as(words: Factor, dtype: DType) -> Factor:
    if words.type.dtype == dtype:
        return words
    return ComputedLine(ir.Bitcast(), (words,), words.type.reinterpreted(dtype))
