"""A target is a frozen value. Passes ask what it can do, and never test its name."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.ir.sizes import Size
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


@dataclass(frozen=True)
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
    multiplies_by_lane: bool = False
    """Whether an FMA takes one factor from a lane of a register, and not from a broadcast load."""
    absorbs_transpose: TransposePolicy = absorbs_nothing
    system: str = "linux"

    @property
    def triple(self) -> str:
        return TRIPLES[self.architecture, self.system]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def panel_width(self, dtype: DType, columns: Size) -> int:
        """The widest panel of B that the registers allow, unless a narrower one wastes less."""
        lanes, most = self.lanes(dtype), self.product_tile[1]
        if not isinstance(columns, int):
            return 2 * lanes

        def cost(registers: int) -> float:
            # Each step of K loads a column of A whatever the width.
            return (registers + 0.3) * -(-columns // (registers * lanes))

        return lanes * min(range(most, 0, -1), key=cost)
