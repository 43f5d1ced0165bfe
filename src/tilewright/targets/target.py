"""A target is a frozen value. Passes ask what it can do, and never test its name."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Self, TypeAlias

from tilewright.ir.dtypes import F32, DType
from tilewright.ir.formats import NumberFormat
from tilewright.ir.sizes import Size, known_le
from tilewright.records import record
from tilewright.runtime.cpu import TRIPLES
from tilewright.vector.instructions import ProductInstruction, Shape


class Position(Enum):
    """Where a transpose stands in relation to the kernel that might absorb it."""

    OPERAND_A = "operand A"
    OPERAND_B = "operand B"
    RESULT = "the result"
    ELSEWHERE = "an elementwise operand"


TransposePolicy: TypeAlias = Callable[[tuple[int, ...], Position], bool]


def absorbs_nothing(permutation: tuple[int, ...], position: Position) -> bool:
    return False


def keeps_rows(permutation: tuple[int, ...]) -> bool:
    """Whether the last axis stays last, as in a head transpose, so that only strides change."""
    return permutation[-1] == len(permutation) - 1


def swaps_rows_and_columns(permutation: tuple[int, ...]) -> bool:
    """Whether the last axis becomes the one before it, whatever happens to the others."""
    return permutation[-2:-1] == (len(permutation) - 1,)


FEW_ROWS = 8
"""So few leave most of a unit that streams idle, while the cores that share it wait."""

WIDEST_SPAN = 4
"""In vectors: lanes that read further apart are gathered."""


@record
class Target:
    baseline: str
    architecture: str
    features: frozenset[str]
    """By LLVM's names."""
    extensions: frozenset[str]
    """The features that may be added to the baseline."""
    vector_bytes: int
    product_tile: tuple[int, int]
    """The rows, and registers in a row, of the sums that plain multiply-adds keep."""
    byte_lookup: str
    """LLVM's name for the instruction that picks each byte from a table of sixteen."""
    multiplies_by_lane: bool = False
    """Whether an FMA takes one factor from a lane of a register, and not from a broadcast load."""
    fence: str = ""
    """LLVM's letter for its vector registers, if it spills a tile's sums without an `ir.Fence`."""
    tuning: str = ""
    """The CPU whose model LLVM schedules for, if not its generic one. It adds no instruction."""
    products: Iterable[ProductInstruction] = ()
    """Those beyond the plain multiply-add, best first. Each counts only if its feature is there."""
    absorbs_transpose: TransposePolicy = absorbs_nothing
    system: str = "linux"

    @property
    def triple(self) -> str:
        return TRIPLES[self.architecture, self.system]

    @property
    def name(self) -> str:
        """As `find_target` takes it."""
        return (
            "+".join([self.baseline, *sorted(self.features & self.extensions)]) + f"-{self.system}"
        )

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @cached_property
    def instructions(self) -> tuple[ProductInstruction, ...]:
        return tuple(x for x in self.products if x.features <= self.features)

    def for_rows(self, rows: Size) -> Self:
        """The target to ask for the instruction of a product with so many rows."""
        if not known_le(rows, FEW_ROWS):
            return self
        return replace(self, products=tuple(x for x in self.instructions if not x.unit.streams))

    def multiply_add(self, dtype: DType) -> ProductInstruction:
        lanes, (rows, registers) = self.lanes(dtype), self.product_tile
        shape, tile = Shape(1, lanes, 1), (rows, registers * lanes)
        return ProductInstruction(dtype, dtype, dtype, shape, tile)

    def product(
        self, result: DType, left: DType, right: DType, pairs_fit: bool = False
    ) -> ProductInstruction:
        """The best instruction that is exact for every value of `left` and of `right`."""
        found = (x for x in self.instructions if x.result == result)
        exact = (x for x in found if x.is_exact(left, right, pairs_fit))
        return next(exact, None) or self.multiply_add(result)

    @property
    def scaled_products(self) -> list[ProductInstruction]:
        """Those that floats may be narrowed for: any that streams, and then the fastest first."""
        found = (x for x in self.instructions if x.block)
        return sorted(found, key=lambda x: (not x.unit.streams, -x.speed))

    def product_for(self, format: NumberFormat) -> ProductInstruction:
        found = (x for x in self.scaled_products if x.takes(format))
        return next(found) if format.narrows_left else self.multiply_add(F32)
