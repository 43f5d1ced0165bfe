"""Instructions that pay only for many rows, and the operands that their emitters get.

Each stands in for a dot product. It reads the same words and gives the same sums, so a kernel
may pick either by its number of rows, as it runs, and no bit changes.
"""

from collections.abc import Callable
from math import inf
from typing import Any, ClassVar, Self

from tilewright.ir.dtypes import I32
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.records import record
from tilewright.vector.builder import Builder, Values
from tilewright.vector.instructions import ProductInstruction, Shape
from tilewright.vector.ir import Operand, Type, Value

DEEPEST = 256
"""The most steps of K in a block. So many of a panel stay in the first cache."""


@record
class PanelBlock:
    """`depth` steps of a panel of B. Each is a row of `width` words."""

    address: Value
    width: int
    depth: Value
    decoded: Callable[[Value, int], Values] | None = None
    """If they are stored otherwise: a register for each of four steps, from a step and a column."""

    def at(self, b: Builder, step: Operand, column: Operand = 0) -> Value:
        return b.offset(b.offset(self.address, step * self.width, I32), column, I32)


@record
class Strip:
    """`height` rows of A, as deep as the block of B."""

    address: Value
    strides: tuple[Operand, Operand]
    """In words: from row to row, and from step to step. One of them is the number 1."""
    height: int
    meanwhile: Callable[[Value, int], None] = lambda step, count: None
    """Emits the work that may overlap `count` steps from `step` on. Each step must be in a call."""
    rows: Values = ()
    """The address of each, if they have no stride."""

    def at(self, b: Builder, row: Operand, step: Operand = 0) -> Value:
        start = b.offset(self.address, self.strides[0] * row, I32)
        if self.rows:
            assert isinstance(row, int)
            start = self.rows[row]
        return b.offset(start, self.strides[1] * step, I32)

    def load(self, b: Builder, type: Type, row: int, step: Value) -> Value:
        """The mask only keeps `step` one index for all rows. LLVM would step each address.

        The stride is in it so that LLVM cannot see that it clears nothing.
        """
        return b.load(type, self.at(b, row, step & (b.value(self.strides[0]) | 2 * DEEPEST - 1)))


@record(kw_only=True)
class StripInstruction(ProductInstruction):
    few_rows: ProductInstruction
    """The dot product."""

    fewest_rows: ClassVar[int]
    fewest_steps: ClassVar[int]
    """Of a block. With fewer of either, the dot product is faster."""
    decodes: ClassVar[bool] = False
    """Whether `arrange` takes a block that must be decoded."""
    takes_columns: ClassVar[bool] = False
    """Whether A may lie by columns."""
    runs_apart: ClassVar[bool] = False
    """Whether it leaves the vector pipes idle, to scale one strip while it multiplies the next."""

    @classmethod
    def beside(
        cls, dot: ProductInstruction, shape: Shape, tile: tuple[int, int], **more: Any
    ) -> Self:
        """It has the dot product's `speed`, unless told, so that passes choose as for that."""
        same: dict[str, Any] = {"ways": dot.ways, "block": dot.block, "speed": dot.speed}
        return cls(dot.result, dot.left, dot.right, shape, tile, few_rows=dot, **same | more)

    @property
    def features(self) -> set[str | None]:
        return {self.feature} | self.few_rows.features

    def heights(self, width: int) -> tuple[int, ...]:
        """Those of its strips, the tallest first. None exceeds `fewest_rows` but the first."""
        return (self.height,)

    @property
    def granule(self) -> int:
        return self.heights(self.tile[1])[-1]

    def cost(self, width: int, columns: int) -> float:
        return inf if width % self.few_rows.shape.n else self.few_rows.cost(width, columns)

    def format(self, coding: Coding) -> NumberFormat:
        return self.few_rows.format(coding)

    def suits(self, format: NumberFormat) -> bool:
        is_long = self.fewest_steps <= format.block // format.ways <= DEEPEST
        return is_long and (self.decodes or format.is_verbatim)

    def takes(self, format: NumberFormat) -> bool:
        return self.suits(format) and super().takes(format)

    def emit(self, b: Builder, total: Value, left: Value, right: Value, *masks: Value) -> Value:
        return self.few_rows.emit(b, total, left, right)

    def arrange(self, b: Builder, block: PanelBlock) -> Values:
        """What `multiply` needs of a block beyond its words. It is done once for all the strips."""
        return ()

    def multiply(
        self, b: Builder, strip: Strip, block: PanelBlock, arranged: Values, to: Value
    ) -> None:
        """Writes the sums of their product, row after row."""
        raise NotImplementedError
