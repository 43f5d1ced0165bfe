"""64-bit Arm."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import dtypes
from tilewright.ir.dtypes import F16, F32, F64, I8, I32, U8
from tilewright.targets.target import (
    Position,
    ProductInstruction,
    Target,
    keeps_rows,
    swaps_rows_and_columns,
)


def neon_absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """By-lane FMAs load A along its rows, so a swapped A would be read an element at a time."""
    if position in (Position.OPERAND_A, Position.ELSEWHERE):
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


def sme_absorbs_transpose(permutation: tuple[int, ...], position: Position) -> bool:
    """A swapped A is what outer products want.

    A swapped B would be transposed by NEON for every block of rows, while the matrix unit waits.
    """
    if position in (Position.OPERAND_B, Position.ELSEWHERE):
        return keeps_rows(permutation)
    return keeps_rows(permutation) or swaps_rows_and_columns(permutation)


NEON = Target(
    baseline="aarch64-neon",
    architecture="aarch64",
    features=frozenset({"neon"}),
    extensions=frozenset({"dotprod", "i8mm"}),
    vector_bytes=16,
    product_tile=(5, 4),
    byte_lookup="llvm.aarch64.neon.tbl1.v16i8",
    multiplies_by_lane=True,
    products=(
        ProductInstruction(
            I32, I8, I8, "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", block=64, speed=3
        ),
        ProductInstruction(I32, U8, U8, "dotprod", "llvm.aarch64.neon.udot.v4i32.v16i8"),
        ProductInstruction(I32, U8, I8, "i8mm", "llvm.aarch64.neon.usdot.v4i32.v16i8"),
        ProductInstruction(
            I32, I8, U8, "i8mm", "llvm.aarch64.neon.usdot.v4i32.v16i8", block=64, speed=2.9
        ),
    ),
    absorbs_transpose=neon_absorbs_transpose,
)


class _OuterProducts:
    """Made on demand, so that other targets need not import bf16."""

    def __iter__(self) -> Iterator[ProductInstruction]:
        names = {
            (F32, dtypes.BF16, dtypes.BF16): "mopa.wide.nxv8bf16",
            (F32, F16, F16): "mopa.wide.nxv8f16",
            (F32, F32, F32): "mopa.nxv4f32",
            (I32, I8, I8): "smopa.wide.nxv16i8",
            (I32, U8, U8): "umopa.wide.nxv16i8",
            (I32, I8, U8): "sumopa.wide.nxv16i8",
            (I32, U8, I8): "usmopa.wide.nxv16i8",
        }
        # Long blocks, as each leaves the matrix unit to be scaled.
        scaled = {(F32, F16, F16): (512, 1.5), (I32, I8, I8): (128, 2.0)}
        for types, name in names.items():
            intrinsic, (block, speed) = f"llvm.aarch64.sme.{name}", scaled.get(types, (0, 1.0))
            yield ProductInstruction(
                *types, "sme", intrinsic, scalable=True, block=block, speed=speed
            )
        yield ProductInstruction(
            F64, F64, F64, "f64f64", "llvm.aarch64.sme.mopa.nxv2f64", scalable=True
        )


SME = replace(
    NEON,
    baseline="aarch64-sme",
    features=NEON.features | {"sme"},  # Not SVE, which Apple's CPUs have only while streaming.
    extensions=NEON.extensions | {"f64f64"},
    products=_OuterProducts(),
    absorbs_transpose=sme_absorbs_transpose,
)
