"""64-bit Arm with NEON."""

from typing import Any

from tilewright.ir.dtypes import I8, U8, DType
from tilewright.targets.dot_products import DotProduct
from tilewright.targets.mmla import SquareProduct
from tilewright.targets.target import Position, Target, keeps_rows, swaps_rows_and_columns


def neon_absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """By-lane FMAs load A along its rows, so a swapped A would be read an element at a time."""
    if position in (Position.OPERAND_A, Position.ELSEWHERE):
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


_TILE = (5, 4)


def _dot(left: DType, right: DType, mnemonic: str, feature: str, **more: Any) -> DotProduct:
    intrinsic = f"llvm.aarch64.neon.{mnemonic}.v4i32.v16i8"
    return DotProduct.of(left, right, 4, _TILE, mnemonic, feature, intrinsic, **more)


_DOTS = (
    _dot(I8, I8, "sdot", "dotprod", block=384, speed=3),
    _dot(U8, U8, "udot", "dotprod"),
    _dot(U8, I8, "usdot", "i8mm"),
    _dot(I8, U8, "usdot", "i8mm", block=384, speed=2.9),
)

NEON = Target(
    baseline="aarch64-neon",
    architecture="aarch64",
    features=frozenset({"neon"}),
    extensions=frozenset({"dotprod", "i8mm"}),
    vector_bytes=16,
    product_tile=_TILE,
    byte_lookup="llvm.aarch64.neon.tbl1.v16i8",
    multiplies_by_lane=True,
    # The generic model is of an in-order core, for which loads are hoisted until sums spill.
    tuning="neoverse-n1",
    products=(*map(SquareProduct.of, _DOTS, ("smmla", "ummla", "usmmla")), *_DOTS),
    absorbs_transpose=neon_absorbs_transpose,
)
