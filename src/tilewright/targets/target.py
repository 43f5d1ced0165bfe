"""A target is a frozen value. Passes ask what it can do, and never test its name."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import TypeAlias

import numpy as np

from tilewright.ir.dtypes import F32, HALF_FLOATS, I8, INTEGERS, U8, DType, working_type
from tilewright.ir.formats import NumberFormat
from tilewright.ir.sizes import Size
from tilewright.records import record
from tilewright.runtime.cpu import TRIPLES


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


@record
class ProductInstruction:
    """A way to add products of `left` and `right` to sums of type `result`."""

    result: DType
    left: DType
    right: DType
    feature: str | None = None
    intrinsic: str | None = None
    """LLVM's name for the instruction, unless it is a plain multiply-add."""
    accumulates: bool = True
    """Whether the instruction adds to the sums itself."""
    scalable: bool = False
    """Whether it runs in a matrix unit, whose size is only known at run time."""
    join_halves: str | None = None
    """If it gives two 16-bit sums in each lane, the instruction that adds those, times ones."""
    halves: bool = False
    """Whether those are joined only at the end of a block, and not at each step."""
    block: int = 0
    """How many steps of K at most share a scale, if floats may be narrowed for it."""
    speed: float = 1
    """That of such a scaled product, over f32's."""

    @staticmethod
    def plain(dtype: DType) -> "ProductInstruction":
        return ProductInstruction(dtype, dtype, dtype)

    @property
    def ways(self) -> int:
        """How many steps of K it takes at once."""
        return self.result.itemsize // self.left.itemsize

    def loads(self, stored: DType) -> bool:
        """Whether a B of this type can stay as it is in memory, and be widened as it is loaded."""
        return stored in (self.right, I8, U8) or stored in HALF_FLOATS


def _holds(wide: DType, narrow: DType) -> bool:
    if {wide, narrow} <= INTEGERS:
        return np.can_cast(working_type(narrow), wide)
    return wide == narrow


MATRIX_BLOCK = 32
"""Matrix units get blocks with sides of this multiple, which four tiles cover at 512 bits."""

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
    """The rows, and registers in a row, of the accumulator that a matmul keeps in registers."""
    byte_lookup: str
    """LLVM's name for the instruction that picks each byte from a table of sixteen."""
    multiplies_by_lane: bool = False
    """Whether an FMA takes one factor from a lane of a register, and not from a broadcast load."""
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

    def products_into(self, result: DType) -> list[ProductInstruction]:
        return [x for x in self.products if x.feature in self.features and x.result == result]

    def product(
        self, result: DType, left: DType, right: DType, pairs_fit: bool = False
    ) -> ProductInstruction:
        """The best product whose operands hold every value of `left` and of `right`.

        `pairs_fit` promises that the products of two neighbours along K add up within 16 bits.
        """
        for product in self.products_into(result):
            holds = _holds(product.left, left) and _holds(product.right, right)
            is_exact = not product.join_halves or (pairs_fit and not product.halves)
            if product.ways == 1 or (holds and is_exact):
                return product
        return ProductInstruction.plain(result)

    @property
    def scaled_products(self) -> list[ProductInstruction]:
        """Those that floats may be narrowed for, the fastest first."""
        found = (x for x in self.products if x.block and x.feature in self.features)
        return sorted(found, key=lambda product: -product.speed)

    def product_for(self, format: NumberFormat) -> ProductInstruction:
        wanted = (format.left, format.right, format.halves)
        found = (x for x in self.scaled_products if (x.left, x.right, x.halves) == wanted)
        return next(found) if format.narrows_left else self.product(F32, F32, F32)

    def block_height(self, product: ProductInstruction) -> int:
        """The multiple of rows that wastes nothing."""
        # A separate addition needs registers for the products on their way to it.
        return (
            MATRIX_BLOCK if product.scalable else self.product_tile[0] - (not product.accumulates)
        )

    def panel_width(self, dtype: DType, columns: Size) -> int:
        """The widest panel of B that the registers allow, unless a narrower one wastes less."""
        if any(product.scalable for product in self.products_into(dtype)):
            return MATRIX_BLOCK
        lanes, most = self.lanes(dtype), self.product_tile[1]
        if not isinstance(columns, int):
            return max(2 * lanes, min(16, most * lanes))

        def cost(registers: int) -> float:
            # Each step of K loads a column of A whatever the width.
            return (registers + 0.3) * -(-columns // (registers * lanes))

        return lanes * min(range(most, 0, -1), key=cost)
