"""64-bit Arm."""

from tilewright.ir.dtypes import I8, I32, U8
from tilewright.targets.target import Position, Product, Target, keeps_rows, swaps_rows_and_columns


def neon_absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """By-lane FMAs load A along its rows, so a swapped A would be read an element at a time."""
    if position in (Position.OPERAND_A, Position.ELSEWHERE):
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


NEON = Target(
    baseline="aarch64-neon",
    architecture="aarch64",
    features=frozenset({"neon"}),
    extensions=frozenset({"dotprod", "i8mm"}),
    vector_bytes=16,
    product_tile=(5, 4),
    multiplies_by_lane=True,
    products=(
        Product(I32, I8, I8, "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8"),
        Product(I32, U8, U8, "dotprod", "llvm.aarch64.neon.udot.v4i32.v16i8"),
        Product(I32, U8, I8, "i8mm", "llvm.aarch64.neon.usdot.v4i32.v16i8"),
        Product(I32, I8, U8, "i8mm", "llvm.aarch64.neon.usdot.v4i32.v16i8"),
    ),
    absorbs_transpose=neon_absorbs_transpose,
)
