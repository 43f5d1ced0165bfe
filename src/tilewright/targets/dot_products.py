"""Instructions that multiply narrow integers within each 32-bit lane."""

from typing import Any, Self

from tilewright.ir.dtypes import I32, SIGNED, DType
from tilewright.records import record
from tilewright.vector import ir
from tilewright.vector.builder import Builder
from tilewright.vector.instructions import ProductInstruction, Shape
from tilewright.vector.ir import Value

FEWEST_SUMS = 12


@record
class DotProduct(ProductInstruction):
    """Each lane of the sums gains the dot product of two words."""

    intrinsic: str = ""

    @classmethod
    def of(
        cls,
        left: DType,
        right: DType,
        lanes: int,
        registers: tuple[int, int],
        mnemonic: str,
        feature: str,
        intrinsic: str,
        **more: Any,
    ) -> Self:
        """`registers` counts the rows of the sums, and the registers in a row."""
        ways = I32.itemsize // left.itemsize
        sizes = Shape(1, lanes, ways), (registers[0], registers[1] * lanes)
        return cls(
            I32, left, right, *sizes, mnemonic, feature, ways=ways, intrinsic=intrinsic, **more
        )

    def cost(self, width: int, columns: int) -> float:
        """A tile with too few sums waits for each one's last result."""
        idle = max(FEWEST_SUMS / self.tile[0] - width / self.shape.n, 0)
        return super().cost(width, columns) + idle * -(-columns // width)

    def emit(self, b: Builder, total: Value, left: Value, right: Value, *masks: Value) -> Value:
        return b.emit(ir.Intrinsic(self.intrinsic), [total, *in_order(left, right)], total.type)


def in_order(left: Value, right: Value) -> list[Value]:
    """Instructions take an unsigned factor first, and otherwise the one from a lane last."""
    return sorted([right, left], key=lambda factor: factor.dtype in SIGNED)
