"""Arm's Scalable Matrix Extension, whose outer products add to tiles in the ZA array."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import dtypes
from tilewright.ir.dtypes import F16, F32, F64, I8, I32, U8, DType
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.ir.sizes import Size
from tilewright.records import record
from tilewright.targets.arm import NEON
from tilewright.targets.sme.slices import GRANULE
from tilewright.targets.sme.unit import MatrixUnit
from tilewright.targets.target import Position, keeps_rows, swaps_rows_and_columns
from tilewright.vector import ir
from tilewright.vector.builder import Builder
from tilewright.vector.instructions import ProductInstruction, Shape
from tilewright.vector.ir import Value

BLOCK_SIDE = 32
"""Blocks have sides of this multiple, which four tiles cover at 512 bits."""


def absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """A swapped A is what outer products want.

    A swapped B would be transposed by NEON for every block of rows, while the matrix unit waits.
    """
    if position in (Position.OPERAND_B, Position.ELSEWHERE):
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


@record
class OuterProduct(ProductInstruction):
    intrinsic: str = ""

    @property
    def height(self) -> int:
        return BLOCK_SIDE

    def panel_width(self, columns: Size) -> int:
        return BLOCK_SIDE

    def takes(self, format: NumberFormat) -> bool:
        """Only weights that need no decoding."""
        plain = Coding(8 * self.right.itemsize, format.block, native=self.right)
        return super().takes(format) and format.coding == plain

    def emit(self, b: Builder, total: Value, left: Value, right: Value, *masks: Value) -> Value:
        return b.perform(ir.OnTile(self.intrinsic), [total, *masks, left, right], [total.type])[0]


def _product(
    result: DType, left: DType, right: DType, name: str, block: int = 0, speed: float = 1
) -> OuterProduct:
    """Streaming mode has no gather, so A must lie by columns."""
    side, ways = GRANULE // result.itemsize, result.itemsize // left.itemsize
    return OuterProduct(
        result,
        left,
        right,
        shape=Shape(side, side, ways),
        tile=(2 * side, 2 * side),
        mnemonic=name.partition(".")[0],
        feature="f64f64" if result == F64 else "sme",
        unit=MatrixUnit,
        ways=ways,
        left_by_columns=True,
        block=block,
        speed=speed,
        intrinsic=f"llvm.aarch64.sme.{name}",
    )


class _Products:
    """Made on demand, so that other targets need not import bf16."""

    def __iter__(self) -> Iterator[ProductInstruction]:
        yield _product(F32, dtypes.BF16, dtypes.BF16, "mopa.wide.nxv8bf16")
        # Long blocks, as each leaves the matrix unit to be scaled.
        yield _product(F32, F16, F16, "mopa.wide.nxv8f16", block=512, speed=1.5)
        yield _product(F32, F32, F32, "mopa.nxv4f32")
        yield _product(I32, I8, I8, "smopa.wide.nxv16i8", block=128, speed=2)
        yield _product(I32, U8, U8, "umopa.wide.nxv16i8")
        yield _product(I32, I8, U8, "sumopa.wide.nxv16i8")
        yield _product(I32, U8, I8, "usmopa.wide.nxv16i8")
        yield _product(F64, F64, F64, "mopa.nxv2f64")
        yield from NEON.products


SME = replace(
    NEON,
    baseline="aarch64-sme",
    # Not SVE, which Apple's CPUs have only while streaming.
    features=NEON.features | {"dotprod", "sme"},
    extensions=NEON.extensions | {"f64f64"},
    products=_Products(),
    absorbs_transpose=absorbs_transpose,
)
